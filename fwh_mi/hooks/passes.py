"""Where the tokens of a forward pass lie in their texts, from the model's mask and cache."""

import inspect
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from fwh_mi.backends.protocol import Backend, Inputs
from fwh_mi.errors import require

USE_APPLIED = "attach it with fwh_mi.hooks.applied, which sees the model's mask and cache"
_GIVE_MASK = "pass the texts themselves, or an attention_mask"


@dataclass(eq=False)
class Texts:
    """One batch of texts, through all the passes that extend it."""

    prompt: Int[Tensor, " batch"] | None
    """Each text's length before anything was generated, if that is known."""
    unknown_start: str | None = None
    """Why no position can be counted from the start, if none can."""
    unknown_end: str | None = None
    seen_by_model: bool = True
    """False for a plain pair, which sees nothing but activations."""
    generating: bool = False
    reordered: bool = False
    """Whether rows change places between passes, as in beam search."""
    memory: dict[object, Tensor] = field(default_factory=dict)
    """What each hook keeps from one pass to the next."""
    missed: dict[object, str] = field(default_factory=dict)
    """For each hook that has yet to reach its positions, what to say if it never does."""


class Pass(NamedTuple):
    texts: Texts
    mask: Bool[Tensor, "batch seen"]  # Real tokens, the cached ones included. On the CPU.
    start: int  # The first column that this pass holds.

    @classmethod
    def unseen(cls, rows: int, length: int, cause: str | None = None) -> Pass:
        """A pass known only by its shape. One of several tokens is taken to hold whole texts."""
        if cause is None and length == 1:
            cause = f"a hook cannot tell by itself where a single token lies; {USE_APPLIED}"
        end = f"a hook cannot tell by itself where padding starts; {USE_APPLIED}"
        texts = Texts(None, cause, end if rows > 1 else None, seen_by_model=False)
        return cls(texts, torch.ones(rows, length, dtype=torch.bool), 0)

    def positions(self) -> Int[Tensor, "batch seen"]:
        """Each token's place in its own text; -1 for padding."""
        return (self.mask.cumsum(1) - 1).masked_fill(~self.mask, -1)


def _seems_padded(padding: Bool[Tensor, "batch pos"]) -> bool:
    """One such token at the start of every row is BOS, and at the end of every row EOS."""
    runs = padding.cumprod(1).sum(1)
    return bool(runs.max() > 1 or runs.max() > runs.min())


class Tracker:
    """Follows a model's passes, and tells which of them continue the same texts."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._texts: Texts | None = None
        self._call: FrameType | None = None
        self._cache: object = None

    def begin(self, inputs: Inputs) -> Pass:
        if inputs.past is None:
            return Pass.unseen(*inputs.shape, "this model's cache or mask gives no positions")
        rows, length = inputs.shape
        ones = torch.ones(rows, inputs.past + length, dtype=torch.bool)
        mask = ones if inputs.mask is None else inputs.mask.cpu()
        call, beams = self._generation()
        # The first pass makes its own cache if it is given none.
        same_cache = inputs.past > 0 and (self._cache is None or self._cache is inputs.cache)
        continues = call is self._call and (call is not None or same_cache)
        if self._texts is None or not continues:
            self.finish()
            self._texts = self._new_texts(inputs, mask, call is not None, beams)
        self._call, self._cache = call, inputs.cache
        return Pass(self._texts, mask, inputs.past)

    def finish(self) -> None:
        texts, self._texts, self._call, self._cache = self._texts, None, None, None
        for complaint in texts.missed.values() if texts else ():
            require(False, complaint)

    def _new_texts(
        self, inputs: Inputs, mask: Bool[Tensor, "batch seen"], generating: bool, beams: bool
    ) -> Texts:
        require(
            not generating or mask[:, -1].all() or not mask[:, -1].any(),
            "some prompts end in padding, from which the model would go on; pad them on the left",
        )
        prompt = mask.sum(1) if generating or not inputs.past else None
        texts = Texts(prompt, generating=generating, reordered=beams)
        pads = self.backend.facts.pads
        if inputs.mask is None and inputs.tokens is not None and pads:
            # Padding often shares its id with BOS and EOS, so ids can only raise the doubt.
            padding = torch.isin(inputs.tokens.cpu(), torch.tensor(pads))
            if _seems_padded(padding):
                texts.unknown_start = f"some rows seem to start with padding; {_GIVE_MASK}"
            if _seems_padded(padding.flip(1)):
                texts.unknown_end = f"some rows seem to end in padding; {_GIVE_MASK}"
        return texts

    def _generation(self) -> tuple[FrameType | None, bool]:
        """The model's call of `generate` that this pass serves, and whether it searches beams.

        Without a cache, a step of generation looks just like a new text. The stack tells them
        apart, even if `generate` was bound before the hooks were attached.
        """
        frame, beams = inspect.currentframe(), False
        while frame is not None:
            name = frame.f_code.co_name
            beams |= name == "_beam_search"
            if name in ("generate", "generate_stream") and any(
                frame.f_locals.get("self") is root for root in self.backend.roots
            ):
                return frame, beams
            frame = frame.f_back
        return None, False
