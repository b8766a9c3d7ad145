"""The model's own forward pass, stopped after the last site. Every shortcut must agree with it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fwh_mi.backends.protocol import Backend, Hook, Resume, Weigh
from fwh_mi.backends.state import device_of
from fwh_mi.errors import require
from fwh_mi.geometry.edit import Change
from fwh_mi.geometry.site import Site


class Done(Exception):
    """Ends a forward pass at its last site; `stop_at_layer` differs between model classes."""


def changing(site: Site, change: Change) -> Hook:
    return site.hook, lambda x, hook: site.put(x, change(site.take(x)))


def collect(
    backend: Backend, run: Callable[[], object], sites: Sequence[Site], hooks: Sequence[Hook] = ()
) -> dict[Site, Float[Tensor, "batch pos _width"]]:
    """What the sites hold in the pass that `run` starts, which goes no further than it must."""
    found: dict[Site, Tensor] = {}

    def note(site: Site, activation: Tensor, hook: object) -> Tensor | None:
        found[site] = site.take(activation)
        if len(found) == len(set(sites)):
            raise Done
        return activation.clone()  # Some models go on to add to it in place.

    readers = [(site.hook, lambda x, hook, site=site: note(site, x, hook)) for site in sites]
    with backend.attached([*hooks, *readers]), suppress(Done):
        run()
    require(found.keys() == set(sites), f"the model never reached {set(sites) - set(found)}")
    return found


def at(
    x: Float[Tensor, "row pos width"], positions: Int[Tensor, "row read"]
) -> Float[Tensor, "row read width"]:
    return x[torch.arange(len(x))[:, None], positions.cpu()]


class Plain:
    name = "the model's own pass"

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def read(
        self,
        tokens: Int[Tensor, "row pos"],
        positions: Int[Tensor, "row read"],
        sites: list[Site],
        hooks: Sequence[Hook] = (),
    ) -> dict[Site, Float[Tensor, "row read _width"]]:
        tokens, device = tokens[:, : positions.max() + 1], device_of(self.backend)
        mask = torch.arange(tokens.shape[1]) <= positions.amax(1, keepdim=True)
        run = partial(self.backend.forward, tokens.to(device), mask.to(device))
        return {s: at(x, positions) for s, x in collect(self.backend, run, sites, hooks).items()}

    def prepare(
        self, tokens: Int[Tensor, "row pos"], positions: Int[Tensor, "row read"], depth: int
    ) -> Resume:
        end = Site.after(self.backend.facts.layers)

        def resume(rows: Tensor, site: Site, stream: Tensor, change: Change) -> Tensor:
            where = positions[rows]

            def at_reads(x: Tensor) -> Tensor:
                index = where[..., None].expand(-1, -1, x.shape[-1]).to(x.device)
                return x.scatter(1, index, change(at(x, where)))

            return Plain.read(self, tokens[rows], where, [end], [changing(site, at_reads)])[end]

        return resume

    def logits(
        self, final: Float[Tensor, "n read d_model"], columns: Int[Tensor, " out"] | None = None
    ) -> Float[Tensor, "n read out"]:
        logits = self.backend.head(final)
        return logits if columns is None else logits[..., columns]

    def weighing(self, weights: Float[Tensor, "n read vocab"]) -> Weigh:
        return lambda final, rows: torch.linalg.vecdot(self.logits(final), weights[rows])
