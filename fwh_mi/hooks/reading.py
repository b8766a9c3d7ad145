"""Reading activations from a live model, and leaving it as it was found."""

from collections.abc import MutableMapping, Sequence
from contextlib import suppress

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fwh_mi.backends.plain import Done, at
from fwh_mi.backends.protocol import Hook, Model
from fwh_mi.backends.registry import backend_of, reader_of
from fwh_mi.backends.state import device_of, evaluating
from fwh_mi.data.layout import encode
from fwh_mi.errors import require
from fwh_mi.geometry.site import Site
from fwh_mi.hooks.attaching import SiteHook, attached
from fwh_mi.hooks.passes import Pass
from fwh_mi.hooks.positions import Positions, Selection


class Capture(SiteHook):
    def __init__(self, site: Site, into: MutableMapping[str, Tensor], positions: Positions) -> None:
        super().__init__(site)
        self.into, self.selection = into, None if positions is None else Selection(positions)
        mask = self.selection.mask if self.selection else None
        require(
            mask is None or len(mask.sum(1).unique()) == 1,
            "to be captured as one tensor, every row of a mask must mark as many tokens",
        )

    def run(self, x: Float[Tensor, "batch pos width"], now: Pass) -> None:
        texts, selection = now.texts, self.selection
        require(not texts.reordered, "beam search reorders its rows, so capture cannot follow them")
        require(texts.unknown_start is None, str(texts.unknown_start))
        earlier = texts.memory.get(self, x)[:, : now.start if self in texts.memory else 0]
        require(
            earlier.shape[1] == now.start,
            "the model's cache holds tokens that capture did not see; attach it before them",
        )
        whole = texts.memory[self] = torch.cat([earlier, x], 1)
        if selection is None:
            self.into[self.site] = whole.clone()  # The user may change it in place.
            return
        ends = texts.prompt if selection.count is None else now.mask.sum(1)
        columns = selection.columns(now, ends)
        self.report(now, selection.missed(now, columns))
        if (columns >= 0).all():
            self.into[self.site] = at(whole, columns)
        else:
            self.into.pop(self.site, None)  # Generation may reach them yet.


def capture(site: str, into: MutableMapping[str, Tensor], *, positions: Positions = None) -> Hook:
    """Store the site's activations as `into[site]`, [batch, pos, width], at every forward pass.

    During generation they cover the whole text so far, and negative positions count from its end.
    """
    return Capture(Site(site), into, positions).pair()


def activations(
    model: Model,
    tokens: Int[Tensor, "batch pos"] | str | Sequence[str],
    sites: str | Sequence[str],
    *,
    positions: Positions = None,
    hooks: Sequence[Hook] = (),
    attention_mask: Tensor | None = None,
) -> dict[str, Float[Tensor, "batch n _width"]]:
    """Capture many sites in one pass, under `hooks`, and stop once the last has been read.

    `tokens` may be texts. Padded tokens need their `attention_mask`. The result has a graph only
    if something given to a hook needs a gradient.

        >>> activations(model, ["The boat", "The old ferry"], site, positions=-1)[site]
    """
    backend, wanted = backend_of(model), [sites] if isinstance(sites, str) else list(sites)
    if not isinstance(tokens, Tensor):
        texts = [tokens] if isinstance(tokens, str) else list(tokens)
        require(
            texts and all(isinstance(t, str) for t in texts), "give a tensor of tokens, or texts"
        )
        rows = [torch.tensor(row) for row in encode(reader_of(model), texts)]
        tokens = pad_sequence(rows, batch_first=True)
        attention_mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    require(tokens.ndim == 2, "tokens must be [batch, pos], as model.to_tokens gives")
    require(
        attention_mask is None or attention_mask.shape == tokens.shape,
        "attention_mask must have the shape of the tokens",
    )
    length, most = tokens.shape[1], backend.facts.context
    require(length <= most, f"the input has {length} tokens and the model takes {most}")
    found: dict[str, Tensor] = {}

    def stop(activation: Tensor, hook: object) -> None:
        if found.keys() >= set(wanted):
            raise Done

    readers = [capture(site, found, positions=positions) for site in wanted]
    stops, device = [(name, stop) for name, _ in readers], device_of(backend)
    mask = None if attention_mask is None else attention_mask.to(device).bool()
    with evaluating(backend), attached(backend, [*hooks, *readers, *stops]), suppress(Done):
        backend.forward(tokens.to(device), mask)
    return found
