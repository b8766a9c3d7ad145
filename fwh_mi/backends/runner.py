"""Running one design through one model, by the fastest routes that give the model's own results."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fwh_mi.backends.inspection import Snapshot, refuse_non_finite, require_summed
from fwh_mi.backends.plain import Plain
from fwh_mi.backends.prefixes import batches
from fwh_mi.backends.protocol import Backend, Caching, Resume, Weigh
from fwh_mi.backends.sharing import Shared
from fwh_mi.backends.state import device_of, measuring, users_hooks
from fwh_mi.data.design import Design
from fwh_mi.errors import InputError, require, require_memory
from fwh_mi.geometry.edit import Change
from fwh_mi.geometry.site import Site

TOLERANCE = 2e-3  # The largest relative error of any vector.


class Runner:
    """The shortcut is first run beside the plain pass, on a few of the design's own rows."""

    def __init__(self, backend: Backend, design: Design, sites: Sequence[Site]) -> None:
        _require_fit(backend, design, sites)
        self.backend, self.design, self.sites = backend, design, list(sites)
        self.end, self.plain = Site.after(backend.facts.layers), Plain(backend)
        self.taken: dict[str, str] = {}
        """The route that each job has taken so far."""
        self._snapshot = Snapshot(backend)
        # A user's hook may depend on the shape of a batch, which the shortcut changes.
        self._shared = None if users_hooks(backend) else Shared(backend)
        lengths = design.scored_at.maximum(design.positions.amax(1))
        sets = next((f.sets for f in design.factors.values()), lengths.argsort()[None, -2:])
        alike = sets[lengths[sets].amax(1).argmax(), :2]  # The longest, likely to share a prefix.
        self._sample = torch.cat([alike, lengths.argmin()[None]])

    def require_unchanged(self) -> None:
        changed = " and ".join(self._snapshot.differences(Snapshot(self.backend)))
        require(
            not changed,
            f"the model's {changed} have changed since this study was made; make a new Study",
        )

    def read_all(self) -> dict[Site, Float[Tensor, "row read _width"]]:
        design, width = self.design, self.backend.facts.d_model
        needed: float = 4 * design.positions.numel() * width * (len(self.sites) + 1)
        needed += 150 * width**2 * len(design.factors) ** 0.5
        require_memory("this study", needed, "use fewer pairs or sets, or one layer")
        return self.read(design.tokens, design.positions, self.sites, design.starts)

    @torch.no_grad()
    def read(
        self,
        tokens: Int[Tensor, "row pos"],
        positions: Int[Tensor, "row read"],
        sites: list[Site],
        starts: Int[Tensor, " row"] | None = None,
    ) -> dict[Site, Float[Tensor, "row read _width"]]:
        """Activations at `positions`, or their means from `starts` on, as float32 on the CPU."""
        found: dict[Site, Tensor] = {}
        with measuring(self.backend):
            for rows in batches(tokens, positions.amax(1) + 1):
                where, weights = positions[rows], None
                if starts is not None:
                    columns = torch.arange(int(starts[rows].min()), int(where.max()) + 1)
                    inside = (columns >= starts[rows, None]) & (columns <= where)
                    where, weights = columns.minimum(where), (inside / inside.sum(1, True))[:, None]
                for site, x in self._reading.read(tokens[rows], where, sites).items():
                    if site not in found:
                        found[site] = torch.empty(*positions.shape, x.shape[-1])
                    self.require_finite(x, tokens[rows])
                    x = x.float().cpu()
                    found[site][rows] = x if weights is None else weights @ x
        return found

    def prepare(
        self, tokens: Int[Tensor, "row pos"], positions: Int[Tensor, "row read"], depth: int
    ) -> Resume:
        """Rows that can be run on from an edit at `positions`. Call it while `measuring`."""
        resume = None
        if depth < self.backend.facts.layers:
            route = self._resuming if _follow_a_prefix(positions) else self.plain
            resume = route.prepare(tokens, positions, depth)

        def run(rows: Tensor, site: Site, stream: Tensor, change: Change) -> Tensor:
            stream = self._placed(stream)
            if resume is None or site == self.end:
                return change(stream)
            final = resume(rows, site, stream, change)
            self.require_finite(final, tokens[rows])
            return final

        return run

    def logits(
        self, final: Float[Tensor, "n read d_model"], columns: Int[Tensor, " out"] | None = None
    ) -> Float[Tensor, "n read out"]:
        return self._scoring.logits(self._placed(final), columns).float()

    def weighing(self, weights: Float[Tensor, "n read vocab"]) -> Weigh:
        weigh = self._weighing.weighing(self._placed(weights))
        return lambda final, rows: weigh(self._placed(final), rows)

    def require_finite(self, x: Float[Tensor, "row ..."], tokens: Int[Tensor, "row pos"]) -> None:
        """`x` came from these rows."""
        finite = x.detach().flatten(1).sum(1).isfinite().cpu()
        if not finite.all():
            refuse_non_finite(self.backend, tokens[~finite][:1])

    def _placed(self, x: Tensor) -> Tensor:
        weights = self.backend.embedding()
        return x.to(weights.device, torch.promote_types(weights.dtype, torch.float32))

    @cached_property
    def _reading(self) -> Plain:
        tokens, positions = self.design.tokens[self._sample], self.design.positions[self._sample]

        def read(route: Plain) -> list[Tensor]:
            return list(map(route.read(tokens, positions, self.sites).__getitem__, self.sites))

        return self._choose("reading", read)

    @cached_property
    def _resuming(self) -> Plain:
        tokens, positions = self.design.tokens[self._sample], self.design.positions[self._sample]
        if not self.design.in_place or not _follow_a_prefix(positions):
            ends = self.design.scored_at[self._sample, None].clamp(min=1)
            positions = ends + torch.arange(1 - min(3, int(ends.min())), 1)
        site = min(self.sites, key=lambda site: site.depth)
        site = Site.after(0) if site == self.end else site
        entry, rows = Site.after(site.depth), torch.tensor([2, 0])
        with torch.no_grad():
            stream = self._reading.read(tokens[rows], positions[rows], [entry])[entry]

        def resumed(route: Plain) -> list[Tensor]:
            resume = route.prepare(tokens, positions, site.depth)
            # Twice, since a cache that the first run had changed would show in the second.
            runs = range(1 if route is self.plain else 2)
            return [resume(rows, site, stream, lambda x: (x + x.flip(0)) / 2) for _ in runs][-1:]

        return self._choose("resuming", resumed)

    @cached_property
    @torch.no_grad()
    def _scoring(self) -> Plain:
        row, finals = self._sample[2], []
        tokens = self.design.tokens[row, None, : self.design.positions[row].max() + 1]
        with self.backend.attached([(self.end, lambda x, hook: finals.append(x[:, -1:]))]):
            logits = self.backend.forward(tokens.to(device_of(self.backend)))[:, -1:]
        self.require_finite(finals[-1], tokens)
        require(not logits.isnan().any(), "the model's logits are not finite")
        columns = torch.tensor([logits.shape[-1] - 1, 0, 1])

        def scored(route: Plain) -> list[Tensor]:
            return [route.logits(finals[-1]), route.logits(finals[-1], columns)]

        return self._choose("scoring", scored, [logits, logits[..., columns]])

    @cached_property
    def _weighing(self) -> Plain:
        generator = torch.Generator().manual_seed(0)
        final = self._placed(torch.randn(1, 4, self.backend.facts.d_model, generator=generator))
        logits = self.logits(final).detach()
        weights = logits - logits.mean(-1, keepdim=True)
        return self._choose("weighing", lambda route: [route.weighing(weights)(final, slice(None))])

    @torch.no_grad()
    def _choose(
        self,
        job: str,
        run: Callable[[Plain], list[Tensor]],
        expected: list[Tensor] | None = None,
    ) -> Plain:
        """The first route whose `run` gives what is expected: by default, the plain pass's."""
        able = job != "resuming" or isinstance(self.backend, Caching)
        routes = [self._shared] if self._shared and able else []
        if expected is None and routes:
            expected = run(self.plain)
        for route in [*routes, self.plain]:
            unchecked = route is self.plain and job != "scoring"
            if unchecked or (expected and _gives(run, route, expected)):
                self.taken[job] = route.name
                return route
        raise InputError(
            "this model's logits do not follow from its last block's output alone, so "
            "interventions cannot be scored on it"
        )


def _require_fit(backend: Backend, design: Design, sites: Sequence[Site]) -> None:
    facts, length = backend.facts, int(max(design.positions.max(), design.scored_at.max())) + 1
    design.check(backend.reader())
    require(
        length <= facts.context,
        f"the design has {length} positions and the model {facts.context}; shorten it",
    )
    for site in sites:
        require(
            site.kind not in ("embed", "resid_mid"),
            f"a study cannot be made at {site}; use hook_resid_pre or hook_resid_post",
        )
        require(
            (site.head or -1) < facts.heads, f"the heads at {site.hook} are 0 to {facts.heads - 1}"
        )
    with backend.attached([(site.hook, lambda x, hook: None) for site in sites]):
        pass  # It refuses a site that the model lacks.
    require_summed(backend, sites)


def _follow_a_prefix(positions: Int[Tensor, "row read"]) -> bool:
    """Whether the positions end each row, after tokens that need be computed only once."""
    return bool((positions.diff() == 1).all() and positions.min() > 0)


def _gives(run: Callable[[Plain], list[Tensor]], route: Plain, expected: list[Tensor]) -> bool:
    try:
        found = run(route)
    except Exception:  # An architecture that cannot take a shortcut may raise anything.
        return False
    return all(
        a.shape == b.shape
        and ((a.float() - b.float()).norm(dim=-1) <= TOLERANCE * b.float().norm(dim=-1)).all()
        for a, b in zip(found, expected, strict=True)
    )
