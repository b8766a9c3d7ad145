"""A hook that changes the activations at some positions, and by default spares attention sinks."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from fwh_mi.errors import require
from fwh_mi.geometry.edit import Change, Edit
from fwh_mi.geometry.site import Site
from fwh_mi.geometry.subspace import Subspace
from fwh_mi.hooks.attaching import SiteHook
from fwh_mi.hooks.passes import Pass
from fwh_mi.hooks.positions import Positions, Selection

SHORT_STEP = 0.03  # Of the activations' norm. The grammar's natural steps are over 0.1.


class ShortStepWarning(UserWarning):
    """A vector that has no units is too short to steer with."""


class EditHook(SiteHook):
    """`change` is the `Edit`, or the user's function, that it applies."""

    def __init__(
        self, site: Site, change: Change, positions: Positions, subspaces: Sequence[Subspace] = ()
    ) -> None:
        super().__init__(site, subspaces)
        require(all(s.site == site for s in subspaces), "the subspaces are at different sites")
        self.change, self.selection = change, None if positions is None else Selection(positions)
        self.raw_step: float | None = None
        """The length of a step that is in no factor's units."""
        self._unplaced = 0

    def run(self, x: Float[Tensor, "batch pos width"], now: Pass) -> Tensor:
        for subspace in self.subspaces:
            subspace.check_stream(x)
        self._warn_if_short(x)
        slots, chosen = self.place(x, now)
        changed = self._at(slots)(x)
        require(changed.shape == x.shape, "an edit must keep the shape of the activations")
        return torch.where(chosen.to(x.device)[..., None], changed, x)

    def place(
        self, x: Float[Tensor, "batch pos width"], now: Pass
    ) -> tuple[Int[Tensor, "batch pos"], Bool[Tensor, "batch pos"]]:
        """Each token's place among those edited, and whether it is one of them."""
        if self.selection is None:
            slots = now.positions()[:, now.start :]
            if not now.texts.seen_by_model:  # A resampling still needs a fresh draw for each.
                slots = slots + self._unplaced * (x.shape[1] == 1)
                self._unplaced = int(slots.max()) + 1
            return slots, ~self._sinks(x, now)
        return self.pick(self.selection, now)

    def pick(
        self, selection: Selection, now: Pass
    ) -> tuple[Int[Tensor, "batch pos"], Bool[Tensor, "batch pos"]]:
        columns, seen = selection.columns(now, now.texts.prompt), now.mask.shape[1]
        self.report(now, selection.missed(now, columns))
        slots = torch.full((len(columns), seen + 1), -1)  # The last takes those not there.
        slots.scatter_(1, columns % (seen + 1), torch.arange(columns.shape[1]).expand_as(columns))
        return slots[:, now.start : -1], slots[:, now.start : -1] >= 0

    def _at(self, slots: Int[Tensor, "batch pos"]) -> Change:
        edit = self.change
        if not isinstance(edit, Edit) or edit.offset.ndim < 3:
            return edit
        rows, count = edit.offset.shape[:2]
        require(rows in (1, len(slots)), f"there are {rows} values for a batch of {len(slots)}")
        return replace(edit, offset=edit.offset[torch.arange(rows)[:, None], slots % count])

    def _sinks(self, x: Float[Tensor, "batch pos width"], now: Pass) -> Bool[Tensor, "batch pos"]:
        texts, norms = now.texts, x.detach().float().norm(dim=-1)
        fitted = self.subspaces[0].sinks if self.subspaces else None
        norms, real = norms.cpu(), now.mask[:, now.start :]
        if self not in texts.memory:  # From the prompt, so that the cache makes no difference.
            prompt = norms.masked_fill(~real, torch.nan)
            usual = prompt.nanmedian(1).values
            if not texts.seen_by_model:  # Left padding may fill most of a row, but never its end.
                usual = usual.minimum(norms[:, -1])
            bar = self.site.sink_ratio * usual
            if fitted is not None:
                # If every token is above the fitted bar, the scale has changed: they are not sinks.
                rescaled = (~real | (norms > fitted.norm)).all(1) & (real.sum(1) > 1)
                bar = torch.where(rescaled, bar, fitted.norm)
            texts.memory[self] = bar
        sinks = norms > texts.memory[self][:, None]
        first = now.positions()[:, now.start :] == 0
        if fitted is not None:
            placed = texts.seen_by_model or texts.unknown_start is None
            return sinks | (first & fitted.first & placed)
        # A prompt of one token has no other to be measured against.
        return sinks if texts.prompt is None else sinks | (first & (texts.prompt == 1)[:, None])

    def _warn_if_short(self, x: Float[Tensor, "batch pos width"]) -> None:
        step, self.raw_step = self.raw_step, None
        if step and step < SHORT_STEP * (norm := float(x.detach().float().norm(dim=-1).median())):
            warnings.warn(
                f"this step is {step:.2g} long and the activations are {norm:.3g}, so it will do "
                "little. A probe's weights are not a step: study.calibrate gives them units",
                ShortStepWarning,
                stacklevel=2,
            )


class WholePatch(EditHook):
    """A donor for the first n tokens: column for column if it has the batch's shape."""

    def place(
        self, x: Float[Tensor, "batch pos width"], now: Pass
    ) -> tuple[Int[Tensor, "batch pos"], Bool[Tensor, "batch pos"]]:
        assert isinstance(self.change, Edit)
        count = self.change.offset.shape[1]
        require(
            count > 1 or now.mask.shape[1] == 1,
            "the donor holds one position; say where it goes, with `positions`",
        )
        laid_out = now.texts.memory.setdefault(self, now.mask).shape == self.change.offset.shape[:2]
        named = torch.ones(count, dtype=torch.bool) if laid_out else torch.arange(count)
        return self.pick(Selection(named), now)
