"""The one object that users hold: a model, a design and a site."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from fwh_mi.analysis import causal, estimators, patching, probing
from fwh_mi.analysis.audit import audit, probe_weights
from fwh_mi.analysis.readings import Readings
from fwh_mi.analysis.results import Audit, Curves, Matrix, Table
from fwh_mi.analysis.trials import Bench, draw_pairs
from fwh_mi.design import Design
from fwh_mi.errors import require, require_memory, require_range, require_type
from fwh_mi.geometry import moments
from fwh_mi.geometry.angles import overlap, overlap_matrix
from fwh_mi.geometry.subspace import Subspace
from fwh_mi.hooks.reading import require_sites
from fwh_mi.hooks.replay import Prefixes, blocks_before, read_sites

RIDGE_PATH = (1e-6, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)


class Study:
    """Where `model` writes and reads each factor of `design`.

    The site is `blocks.{layer}.hook_resid_post`, by default of the last block. Subspaces are
    fitted on one part of the design and scored on the other. Methods that take `subspaces` accept
    `{factor: Subspace, vectors or fitted scikit-learn probe}`, and default to `encode()`.
    Interventions use at most `pairs` held-out pairs a factor. `activations` saves the forward pass
    if the site has been read already.
    """

    def __init__(
        self,
        model: Any,
        design: Design,
        layer: int | None = None,
        *,
        site: str | None = None,
        pairs: int | None = None,
        seed: int = 0,
        activations: Float[Tensor, "row read d_model"] | None = None,
    ) -> None:
        _require_match(model, design)
        require(layer is None or site is None, "give a layer or a site, not both")
        last = model.cfg.n_layers - 1
        require_range("layer", layer or 0, 0, last)
        self.model, self.design, self.seed = model, design, seed
        self.site = site or f"blocks.{last if layer is None else layer}.hook_resid_post"
        self.pairs = pairs or max(32, min(256, 1024 // design.positions.shape[1]))
        require_range("pairs", self.pairs, 2, 10**6)
        x = _read(model, design, [self.site])[self.site] if activations is None else activations
        self.readings = Readings(model, design, self.site, x)
        self.factors = list(design.factors)

    @classmethod
    def by_layer(
        cls, model: Any, design: Design, pairs: int = 64, seed: int = 0
    ) -> Iterator["Study"]:
        """A study of every layer, from one pass through the model."""
        _require_match(model, design)
        sites = [f"blocks.{n}.hook_resid_post" for n in range(model.cfg.n_layers)]
        found, bench = _read(model, design, sites), Bench(model, design, 1, pairs, seed)
        for site in sites:
            study = cls(
                model, design, site=site, pairs=pairs, seed=seed, activations=found.pop(site)
            )
            study.bench = bench
            yield study

    @cached_property
    def bench(self) -> Bench:
        return Bench(self.model, self.design, blocks_before(self.site), self.pairs, self.seed)

    def encode(self, estimator: str | None = None, rank: int | None = None) -> dict[str, Subspace]:
        """Where the model writes each factor: by vary_one(_wide), mean_difference or patching.

        The default is mean_difference for pairs with a consistent direction. Otherwise it is
        vary_one; in a world, widened for a factor that spreads beyond its own dimension.
        """
        known = estimators.ENCODE | {"patching": self._patching}
        require(estimator in (None, *known), f"an encode estimator is one of {', '.join(known)}")
        chosen = {name: estimator or self._default(name, rank) for name in self.factors}
        return {name: self._fit(name, how, known[how], rank) for name, how in chosen.items()}

    def decode(
        self, estimator: str = "ridge", rank: int | None = None, penalty: float | None = None
    ) -> dict[str, Subspace]:
        """Where a probe reads each factor: by ridge or ols. pattern is ridge made into a writer.

        `penalty` is in units of the activations' mean variance; by default it is cross-validated.
        """
        known = estimators.DECODE
        require(estimator in known, f"a decode estimator is one of {', '.join(known)}")
        require(
            penalty is None or (estimator == "ridge" and penalty >= 0),
            "only ridge takes a penalty, from 0 up",
        )
        fit = known[estimator] if penalty is None else partial(estimators.ridge, penalty=penalty)
        return {name: self._fit(name, estimator, fit, rank) for name in self.factors}

    def calibrate(self, subspaces: Any) -> dict[str, Subspace]:
        """Anyone's subspaces, with this study's mean for `ablate` and units for `steer`.

        Directions are turned to point towards higher values, so from side a to side b.
        """
        if not isinstance(subspaces, Mapping):
            name = subspaces.origin.factor if isinstance(subspaces, Subspace) else None
            require(
                name or len(self.factors) == 1, f"say which factor: {{{self.factors[0]!r}: ...}}"
            )
            subspaces = {name or self.factors[0]: subspaces}
        require(subspaces, "no subspaces were given")
        calibrated = {}
        for name, given in subspaces.items():
            self._require_factor(name)
            if not isinstance(given, Subspace):
                is_probe = hasattr(given, "predict")
                given = Subspace(
                    probe_weights(given, self.readings) if is_probe else given, self.site
                )
            require(
                given.site == self.site, f"{name}'s subspace is at {given.site}, not {self.site}"
            )
            given.check_stream(self.readings.raw(torch.arange(2)))
            calibrated[name] = self.readings.subspace(
                name, given.basis, given.origin.estimator or "given"
            )
        return calibrated

    def activations(self, factor: str, held_out: bool = False) -> tuple[Tensor, Tensor]:
        """Activations [n, d_model] and the factor's values [n, value], to fit your own probe."""
        self._require_factor(factor)
        values = self.design.factors[factor].values
        rows = (self.design.held_out == held_out) & values[:, 0, 0].isfinite()
        return self.readings.x[rows].flatten(0, 1), values[rows].flatten(0, 1)

    @cached_property
    def variances(self) -> Float[Tensor, " d_model"]:
        """Principal variances of the activations, each distinct prefix counted once."""
        x = self.readings.x.flatten(0, 1)
        return moments.Spectrum.of(moments.Moments.over(x, self.distinct).xx).variances

    @cached_property
    def distinct(self) -> Tensor:
        """One flattened reading for each distinct prefix."""
        positions = self.design.positions
        prefixes = Prefixes.of(self.design.tokens, positions.amax(1) + 1)
        node = prefixes.node.gather(1, positions).flatten()
        last = torch.full((len(prefixes.place),), -1)
        last.scatter_reduce_(0, node, torch.arange(len(node)), "amax")
        return last[last >= 0]

    def dims(self, share: float = 0.95) -> int:
        """The fewest principal components that hold `share` of the variance."""
        require(0 < share < 1, "share must lie between 0 and 1")
        return moments.dims(self.variances, share)

    def r2(self) -> dict[str, float]:
        """Held-out R² of the cross-validated ridge probe on the whole stream."""
        readings = self.readings
        return {name: readings.moments(name)[1].r2(readings.probe(name)) for name in self.factors}

    def overlap(self, subspaces: Any = None) -> Matrix:
        """Mean squared principal cosine between each two factors' subspaces."""
        found = self._given(subspaces)
        return _matrix("Overlap", overlap_matrix(list(found.values())), found, "factor", "factor")

    def e1(self, subspaces: Any = None) -> Table:
        """The change in each factor's R² when the subspaces are forced orthogonal."""
        change = probing.e1(self.readings, self._given(subspaces), self.seed)
        return Table("Change in R² under forced orthogonalization", pd.DataFrame({"e1": change}))

    def e4(self, subspaces: Any = None, refit: bool = False) -> Matrix:
        """The fall in each factor's R² when each subspace is ablated, with probes frozen or not."""
        found = self._given(subspaces)
        title = f"E4: fall in R² of the {'refitted' if refit else 'frozen'} probe"
        return _matrix(title, probing.e4(self.readings, found, refit), found, "ablated", "read")

    def swap(self, subspaces: Any = None) -> Matrix:
        """Swap on the diagonal; off it, the collateral on each other factor."""
        found = self._given(subspaces)
        cells = pd.DataFrame(float("nan"), index=list(found), columns=self.factors)
        results = causal.swaps(self.bench, self.readings, list(found.items()))
        for name, (swap, effect) in zip(found, results, strict=True):
            cells.loc[name, self.bench.outputs.names] = (
                effect.moved.sum(0) / effect.before.sum()
            ).numpy()
            cells.loc[name, name] = swap.swap
        return Matrix(
            "Swap and collateral", cells.rename_axis(index="patched", columns="prediction")
        )

    def audit(self, subspaces: Any = None) -> Audit:
        """Whether each subspace is safe to steer with, beside its repair and two controls."""
        rows, repaired = audit(
            self.bench, self.readings, self._given(subspaces), self.encode(), self.seed
        )
        frame = pd.DataFrame(rows).set_index(["factor", "subspace"])
        return Audit(f"Audit at {self.site}, held out, with 95% intervals", frame, repaired)

    def ridge_path(self, penalties: Sequence[float] = RIDGE_PATH) -> Curves:
        """The ridge probe's R², overlap with the encode subspace, and swap, at each penalty."""
        writes = self.encode()
        path = [(p, n, s) for p in penalties for n, s in self.decode(penalty=p).items()]
        swaps = causal.swaps(self.bench, self.readings, [(n, s) for _, n, s in path])
        rows = []
        for (penalty, name, read), (swap, _) in zip(path, swaps, strict=True):
            fit, test = self.readings.moments(name)
            scores = test.r2(fit.probe(penalty)), overlap(read, writes[name]), swap.swap
            rows.append((name, penalty, *scores))
        frame = pd.DataFrame(rows, columns=["factor", "penalty", "r2", "overlap", "swap"])
        return Curves("Ridge path", frame.set_index(["factor", "penalty"]))

    def steering(
        self, subspaces: Any = None, strengths: Sequence[float] = causal.STRENGTHS
    ) -> Curves:
        """Effect and collateral of steering towards the donor's value.

        Strength 1 is as long a step as the encode subspace's natural one. Effect 1 is all the way.
        """
        rows = causal.steering_curve(
            self.bench, self.readings, self._given(subspaces), self.encode(), strengths
        )
        frame = pd.DataFrame(rows, columns=["factor", "strength", "effect", "collateral"])
        return Curves("Steering", frame.set_index(["factor", "strength"]))

    def flips(self, subspaces: Any = None) -> Table:
        """How often the preferred answer flips under each patch, a random step and a full patch."""
        require(self.bench.outputs.answers, "flips needs pairs with answer_a and answer_b")
        rows = causal.flips(self.bench, self.readings, self._given(subspaces), self.seed)
        frame = pd.DataFrame(rows).pivot_table("flipped", ["patched", "with"], "answer", sort=False)
        return Table("Share of held-out rows whose preferred answer flips", frame)

    def patching_map(self, factor: str, span: int = 8, pairs: int = 24) -> Matrix:
        """Swap when one whole vector is patched, by layer and by position from the end."""
        self._require_factor(factor)
        drawn = draw_pairs(self.design, factor, True, pairs, self.seed)
        span = max(1, min(span, int(self.design.positions[drawn.base].max())))
        scores = patching.patching_map(self.bench.outputs, factor, drawn, span)
        frame = pd.DataFrame(scores.numpy(), ["embed", *range(len(scores) - 1)], range(-span, 0))
        return Matrix(
            f"Where {factor} is carried",
            frame.rename_axis(index="layer", columns="position from the end"),
        )

    def __repr__(self) -> str:
        return f"Study({self.model.cfg.model_name} at {self.site}; {self.design})"

    def _given(self, subspaces: Any) -> dict[str, Subspace]:
        return self.encode() if subspaces is None else self.calibrate(subspaces)

    def _require_factor(self, name: str) -> None:
        require(name in self.factors, f"no factor {name!r}; there are {', '.join(self.factors)}")

    def _fit(self, name: str, label: str, fit: estimators.Estimator, rank: int | None) -> Subspace:
        rank = estimators.own_rank(self.readings, name) if rank is None else rank
        require_range("rank", rank, 1, self.readings.x.shape[-1])
        return self.readings.subspace(name, fit(self.readings, name, rank), label)

    def _patching(self, readings: Readings, name: str, rank: int) -> Float[Tensor, "d_model k"]:
        return patching.patching(readings, self.bench.outputs, name, rank, self.seed)

    def _default(self, name: str, rank: int | None) -> str:
        readings = self.readings
        if self.design.factors[name].sides:
            usable = readings.directed[name] and (rank or 0) <= estimators.own_rank(readings, name)
            return "mean_difference" if usable else "vary_one"
        return "vary_one_wide" if rank is None and self._needs_widening else "vary_one"

    @cached_property
    def _needs_widening(self) -> bool:
        readings = self.readings
        own = {name: estimators.own_rank(readings, name) for name in self.factors}
        return any(estimators.vary_one_wide(readings, n, k).shape[1] > k for n, k in own.items())


def _require_match(model: Any, design: Design) -> None:
    require(hasattr(model, "hook_dict"), "give a TransformerLens model first, such as run.model")
    require_type(design, Design, "a design from world.vary_one(), grammar or read_pairs")
    design.check(model)


def _read(model: Any, design: Design, sites: list[str]) -> dict[str, Tensor]:
    require_sites(model, sites)
    length, width = int(design.positions.max()) + 1, model.cfg.d_model
    require(
        length <= model.cfg.n_ctx,
        f"the design has {length} positions and the model {model.cfg.n_ctx}; shorten it",
    )
    needed = (
        4 * design.positions.numel() * width * (len(sites) + 2)
        + 150 * width**2 * len(design.factors) ** 0.5
    )
    require_memory("this study", needed, "use fewer pairs or sets, or one layer")
    return read_sites(model, design.tokens, design.positions, sites)


def _matrix(
    title: str, values: Tensor, names: Mapping[str, Any], rows: str, columns: str
) -> Matrix:
    frame = pd.DataFrame(values.numpy(), list(names), list(names))
    return Matrix(title, frame.rename_axis(index=rows, columns=columns))
