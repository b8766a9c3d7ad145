"""What the models with TransformerLens's hook points have in common."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from traceback import walk_stack
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from fwh_mi.backends.protocol import Hook, Inputs, Model, Observer
from fwh_mi.backends.state import watching
from fwh_mi.data.design import Reader
from fwh_mi.data.tokens import opens_turns
from fwh_mi.errors import require


def attached(model: Model, layers: int, hooks: Sequence[Hook]) -> AbstractContextManager[object]:
    known = model.hook_dict  # A bridge would ignore a name that it lacks.
    for name, _ in hooks:
        require(name in known, f"the model has no site {name!r}; its blocks are 0 to {layers - 1}")
    return model.hooks(fwd_hooks=list(hooks))


@contextmanager
def attached_to_bridge(bridge: Model, layers: int, hooks: Sequence[Hook]) -> Iterator[None]:
    """A bridge's `resid_mid` is only the MLP's input, so an edit there is also added after it."""
    with ExitStack() as stack:
        carried = [
            (name, _carried(bridge, name, function, stack) if "resid_mid" in name else function)
            for name, function in hooks
        ]
        stack.enter_context(attached(bridge, layers, carried))
        yield


def called_by_bridge() -> bool:
    """For a hook that has no model to ask. A bridge's hook points may be just like any other's."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(None))
    return any(name.startswith("transformer_lens.model_bridge") for name in callers)


def _carried(
    bridge: Model, name: str, function: Callable[..., Tensor | None], stack: ExitStack
) -> Callable[..., Tensor | None]:
    steps: list[Tensor] = []

    def edit(x: Tensor, hook: object) -> Tensor | None:
        result = function(x, hook=hook)
        steps[:] = [] if result is None else [result - x]
        return result

    def add_step(_: object, args: tuple[Tensor, ...]) -> Tensor | None:
        return args[0] + steps.pop() if steps else None

    if (after := bridge.hook_dict.get(name.replace("resid_mid", "resid_post"))) is not None:
        stack.enter_context(after.register_forward_pre_hook(add_step))
    return edit


@contextmanager
def watching_bridge(
    bridge: Model, watch: Callable[[Observer], AbstractContextManager[object]], observe: Observer
) -> Iterator[None]:
    """A bridge pads texts on the right without a mask, so their lengths are noted first.

    `watch` watches the model inside it.
    """
    masks: list[Tensor | None] = []

    @contextmanager
    def noting_lengths(given: dict[str, Any]) -> Iterator[None]:
        source, options = given["input"], (given.get("prepend_bos"), given.get("padding_side"))
        masks.append(
            padded(bridge, source, *options)[1] if isinstance(source, str | list) else None
        )
        try:
            yield
        finally:
            masks.pop()

    def with_lengths(inputs: Inputs) -> AbstractContextManager[None]:
        unmasked = masks and inputs.mask is None and inputs.past == 0
        return observe(inputs._replace(mask=masks[-1]) if unmasked else inputs)

    with watching(bridge, noting_lengths), watch(with_lengths):
        yield


def reader(model: Model) -> Reader:
    cfg, tokenizer = model.cfg, model.tokenizer
    bos = bool(cfg.default_prepend_bos) and getattr(tokenizer, "bos_token_id", None) is not None
    codes = getattr(getattr(model, "embed", None), "codes", None)
    world = codes and (codes.alphabets, codes.seed)
    return Reader(tokenizer, cfg.n_ctx, bos and not opens_turns(tokenizer), cfg.d_vocab, world)


def pads(model: Model) -> tuple[int, ...]:
    pad = getattr(model.tokenizer, "pad_token_id", None)
    return () if pad is None else (pad,)


def generate(
    model: Model, tokens: Int[Tensor, "batch pos"], count: int
) -> Int[Tensor, "batch longer"]:
    return model.generate(tokens, max_new_tokens=count, do_sample=False, verbose=False)


def padded(
    model: Model, texts: str | list[str], bos: bool | None = None, side: str | None = None
) -> tuple[Int[Tensor, "batch pos"], Bool[Tensor, "batch pos"]]:
    """The texts as the model would pad them, and a mask from each one's own length."""
    options = {"prepend_bos": bos, "padding_side": side}
    tokens = model.to_tokens(texts, **options)
    alone = [texts] if isinstance(texts, str) else texts
    lengths = torch.tensor([model.to_tokens(text, **options).shape[1] for text in alone])
    mask = (torch.arange(tokens.shape[1]) < lengths[:, None]).to(tokens.device)
    return tokens, mask.flip(1) if (side or model.tokenizer.padding_side) == "left" else mask
