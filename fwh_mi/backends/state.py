"""A model's state: changing it for a while, and telling whether someone else has."""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain

import torch
from jaxtyping import Float
from torch import Tensor, nn

from fwh_mi.backends.protocol import Backend

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Hooks that these libraries put on a model for their own bookkeeping.
_BOOKKEEPERS = ("transformers.", "transformer_lens.model_bridge.", "accelerate.")
_REBUILT_BUFFERS = ("rotary", "inv_freq", "mask")  # A model grows these as its inputs do.


@contextmanager
def overriding(owner: object, name: str, value: object) -> Iterator[None]:
    """Shadow an attribute or a method of one object, and then put back what was there."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


@contextmanager
def evaluating(backend: Backend) -> Iterator[None]:
    """Dropout off and weights frozen, so that a graph is built only for a hook that needs one."""
    with ExitStack() as stack:
        cfg, dtype = getattr(backend.roots[0], "cfg", None), backend.embedding().dtype
        if getattr(cfg, "dtype", dtype) != dtype:  # `model.bfloat16()` does not tell the config.
            stack.enter_context(overriding(cfg, "dtype", dtype))
        for module in _modules(backend):
            if module.training:
                stack.enter_context(overriding(module, "training", False))
            for weight in module._parameters.values():
                if weight is not None and weight.requires_grad and weight.is_leaf:
                    stack.callback(weight.requires_grad_)
                    weight.requires_grad_(False)
        yield


def device_of(backend: Backend) -> torch.device:
    return backend.embedding().device


def users_hooks(backend: Backend) -> list[object]:
    everywhere = nn.modules.module
    tables = [everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks]
    for module in _modules(backend):
        tables += [module._forward_hooks, module._forward_pre_hooks]
    hooks = (hook for table in tables for hook in table.values())
    return [h for h in hooks if not str(getattr(h, "__module__", "")).startswith(_BOOKKEEPERS)]


def fingerprint(backend: Backend) -> Float[Tensor, " n"]:
    """The depth and a corner of the embedding: the same through every class, loader and dtype."""
    table = backend.embedding().detach()
    rows = table[torch.arange(4) * 97 % min(len(table), 1000)].cpu().double()
    corner = (rows - rows.mean(1, keepdim=True))[:, :16].flatten()
    depth = torch.tensor([backend.facts.layers])
    return torch.cat([depth, nn.functional.normalize(corner, dim=0)])


class Snapshot:
    """The weights, parts, settings and hooks of a model at one time."""

    def __init__(self, backend: Backend) -> None:
        modules = _modules(backend)
        held = [getattr(root, name, None) for root in backend.roots for name in ("cfg", "config")]
        self.parts = [*modules, *map(type, modules), *chain.from_iterable(map(_settings, modules))]
        self.settings = [
            (name, value)
            for config in filter(None, held)
            for name, value in vars(config).items()
            if isinstance(value, float | str)
        ]
        self.hooks = users_hooks(backend)
        # By content, since an edit through `.data` leaves no other trace.
        tensors = {id(t): t for module in modules for t in _tensors(module)}
        self.weights = [_checksum(tensor) for tensor in tensors.values()]

    def differences(self, other: "Snapshot") -> list[str]:
        return [name for name, value in vars(self).items() if value != vars(other)[name]]


def _modules(backend: Backend) -> list[nn.Module]:
    seen: set[nn.Module] = set()
    return [module for root in backend.roots for _, module in root.named_modules(seen)]


def _settings(module: nn.Module) -> list[object]:
    """Such as an activation function, a replaced `forward` or a scale."""
    return [
        value
        for name, value in vars(module).items()
        if not name.startswith("_") and (callable(value) or isinstance(value, float))
    ]


def _tensors(module: nn.Module) -> Iterable[Tensor]:
    buffers = [
        buffer
        for name, buffer in module._buffers.items()
        if not any(word in name for word in _REBUILT_BUFFERS)
    ]
    found = (*module._parameters.values(), *buffers)
    return (tensor for tensor in found if tensor is not None and not tensor.is_meta)


def _checksum(tensor: Tensor) -> int:
    """Integer sums are exact, so this does not depend on the number of threads."""
    bits = tensor.detach().view(_INTEGERS[tensor.element_size()])
    sums = (
        bits
        if bits.ndim < 2
        else bits.sum(bits.stride().index(min(bits.stride())), dtype=bits.dtype)
    )
    return zlib.crc32(sums.cpu().numpy().tobytes())
