"""Changing a model's state for a while, and putting it back."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import wraps
from inspect import signature
from typing import Any

import torch
from torch import nn

from fwh_mi.backends.precision import HALF, Float32
from fwh_mi.backends.protocol import Backend
from fwh_mi.errors import require

# Hooks that these libraries put on a model for their own bookkeeping.
_BOOKKEEPERS = ("transformers.", "transformer_lens.model_bridge.", "accelerate.")
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
_unwatched = ContextVar("unwatched", default=False)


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


def watching(
    module: nn.Module, around: Callable[[dict[str, Any]], AbstractContextManager[object]]
) -> AbstractContextManager[None]:
    """Run each call of `module.forward` inside `around(its arguments by name)`.

    A torch hook would not do, since TransformerLens's `generate` calls `forward` itself.
    """
    forward = module.forward
    parameters = signature(forward)

    @wraps(forward)
    def watched(*args: Any, **kwargs: Any) -> Any:
        if _unwatched.get():
            return forward(*args, **kwargs)
        with around(kwargs | parameters.bind(*args, **kwargs).arguments):
            return forward(*args, **kwargs)

    return overriding(module, "forward", watched)


def unwatched() -> AbstractContextManager[object]:
    """For a pass of our own, which is of no text that hooks should keep track of."""
    return _unwatched.set(True)


def uncompiled() -> AbstractContextManager[object]:
    """Compiled code does not notice a new hook, and would run without it."""
    if "torch._dynamo" not in sys.modules:  # Then nothing is compiled, and it is slow to import.
        return nullcontext()
    return torch.compiler.set_stance("force_eager")


@contextmanager
def evaluating(backend: Backend) -> Iterator[None]:
    """Dropout off and weights frozen, so that a graph is built only for a hook that needs one."""
    with ExitStack() as stack, uncompiled():
        cfg, dtype = getattr(backend.roots[0], "cfg", None), backend.embedding().dtype
        if getattr(cfg, "dtype", dtype) != dtype:  # `model.bfloat16()` does not tell the config.
            stack.enter_context(overriding(cfg, "dtype", dtype))
        for module in modules_of(backend):
            if module.training:
                stack.enter_context(overriding(module, "training", False))
            for weight in module._parameters.values():
                if weight is None or weight.is_inference():
                    continue
                if weight.requires_grad and weight.is_leaf:
                    stack.callback(weight.requires_grad_)
                    weight.requires_grad_(False)
        yield


@contextmanager
def measuring(backend: Backend) -> Iterator[None]:
    """`evaluating`, and in float32 at least. Every figure is computed under it."""
    with ExitStack() as stack, evaluating(backend):
        if backend.embedding().dtype in HALF:
            stack.enter_context(Float32())
            for config in (vars(module).get("config") for module in modules_of(backend)):
                if "flash" in str(getattr(config, "_attn_implementation", "")):  # Half only.
                    stack.enter_context(overriding(config, "_attn_implementation_internal", "sdpa"))
        yield


def differentiable(backend: Backend) -> AbstractContextManager[object]:
    """Out of inference mode, in which no gradient could be taken, unless the weights are of it."""
    return torch.inference_mode(backend.embedding().is_inference())


def require_gradients(backend: Backend) -> None:
    require(
        not backend.embedding().is_inference(),
        "this needs gradients, and the model was made in torch.inference_mode(); load it outside",
    )


@contextmanager
def without_hooks(backend: Backend) -> Iterator[None]:
    """The model alone: no hook of the user's fires, and none learns of the pass."""
    with ExitStack() as stack, unwatched():
        for module in modules_of(backend):
            for name in _HOOK_TABLES:
                if table := vars(module)[name]:
                    kept = OrderedDict(item for item in table.items() if is_bookkeeping(item[1]))
                    stack.enter_context(overriding(module, name, kept))
        yield


def users_hooks(backend: Backend) -> list[object]:
    everywhere = nn.modules.module
    tables = [everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks]
    tables += [vars(module)[name] for module in modules_of(backend) for name in _HOOK_TABLES]
    return [hook for table in tables for hook in table.values() if not is_bookkeeping(hook)]


def is_bookkeeping(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(_BOOKKEEPERS)


def device_of(backend: Backend) -> torch.device:
    return backend.embedding().device


def modules_of(backend: Backend) -> list[nn.Module]:
    seen: set[nn.Module] = set()
    return [module for root in backend.roots for _, module in root.named_modules(seen)]
