"""Where to compute, and in what precision to train there."""

import os

import torch

from fwh_mi.errors import InputError


def pick_device(name: str = "auto") -> str:
    if name == "auto":  # Never MPS, on which TransformerLens can be silently wrong.
        return "cuda" if torch.cuda.is_available() else "cpu"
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
        # The question is private to torch, and float32 is right everywhere.
        has_them = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
        native = device == "cpu" and allowed and has_them()
    return torch.bfloat16 if native else torch.float32
