"""Where to compute, and in what precision to train there."""

import os

import torch

from fwh_mi.errors import InputError


def pick_device(name: str = "auto") -> str:
    if name == "auto":
        has_mps = torch.backends.mps.is_available()
        return "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    try:
        torch.zeros(1, device=name).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"the device {name!r} is not available; use auto or cpu") from error
    return name


def training_dtype(device: str) -> torch.dtype:
    """bfloat16 only where it has instructions of its own; emulated, it is slower than float32."""
    if device.startswith("cuda"):
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        cap = os.environ.get("ONEDNN_MAX_CPU_ISA", os.environ.get("DNNL_MAX_CPU_ISA", "")).upper()
        allowed = cap in ("", "ALL", "DEFAULT") or any(x in cap for x in ("BF16", "FP16", "AMX"))
        native = device == "cpu" and allowed and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32
