"""What the models with TransformerLens's hook points have in common."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from fwh_mi.backends.protocol import Hook, Model
from fwh_mi.data.design import Reader
from fwh_mi.errors import require


def attached(model: Model, layers: int, hooks: Sequence[Hook]) -> AbstractContextManager[object]:
    known = model.hook_dict  # A bridge would ignore a name that it lacks.
    for name, _ in hooks:
        require(name in known, f"the model has no site {name!r}; its blocks are 0 to {layers - 1}")
    return model.hooks(fwd_hooks=list(hooks))


def reader(model: Model) -> Reader:
    cfg, tokenizer = model.cfg, model.tokenizer
    bos = bool(cfg.default_prepend_bos) and getattr(tokenizer, "bos_token_id", None) is not None
    codes = getattr(getattr(model, "embed", None), "codes", None)
    return Reader(tokenizer, cfg.n_ctx, bos, cfg.d_vocab, codes and (codes.alphabets, codes.seed))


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
