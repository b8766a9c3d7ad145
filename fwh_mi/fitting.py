"""The part of `Study` that reads a design and finds subspaces in it."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial, wraps
from typing import Concatenate, Self

from jaxtyping import Float
from torch import Tensor

from fwh_mi.backends.inspection import fingerprint
from fwh_mi.backends.prefixes import distinct
from fwh_mi.backends.protocol import Model
from fwh_mi.backends.registry import backend_of
from fwh_mi.backends.runner import Runner
from fwh_mi.backends.state import differentiable
from fwh_mi.data.design import Design, require_design
from fwh_mi.errors import NoEvidenceWarning, require, require_range
from fwh_mi.estimators import linear
from fwh_mi.estimators.evidence import Evidence
from fwh_mi.estimators.foreign import probe_weights
from fwh_mi.estimators.linear import Estimator
from fwh_mi.estimators.readings import Readings
from fwh_mi.geometry import moments
from fwh_mi.geometry.site import Site
from fwh_mi.geometry.subspace import Subspace
from fwh_mi.scores import patching
from fwh_mi.scores.bench import Bench, draw_pairs, tokens_rerun
from fwh_mi.scores.confounds import Confounds


def current[Kind: Fitting, **Arguments, Result](
    method: Callable[Concatenate[Kind, Arguments], Result],
) -> Callable[Concatenate[Kind, Arguments], Result]:
    @wraps(method)
    def checked(study: Kind, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with study.unchanged():
            return method(study, *args, **kwargs)

    return checked


class Fitting:
    def __init__(
        self,
        model: Model,
        design: Design,
        layer: int | None = None,
        *,
        site: str | None = None,
        pairs: int | None = None,
        seed: int = 0,
        activations: Float[Tensor, "row read width"] | None = None,
    ) -> None:
        backend = backend_of(model)
        require_design(design)
        where = Site.chosen(
            backend.facts.layers, layer, site, design.default_layer(backend.facts.layers)
        )
        runner = Runner(backend, design, [where])
        x = (
            runner.read_all()[where]
            if activations is None
            else activations.detach().float().cpu().clone()
        )
        self._start(model, runner, where, x, pairs, seed)

    def _start(
        self, model: Model, runner: Runner, site: Site, x: Tensor, pairs: int | None, seed: int
    ) -> None:
        design, facts = runner.design, runner.backend.facts
        self.model, self.design, self.site, self.seed = model, design, site, seed
        self.runner, self.factors, self._checked = runner, list(design.factors), False
        self.pairs = pairs or max(32, min(256, 1024 // tokens_rerun(design)))
        require_range("pairs", self.pairs, 2, 10**6)
        centre = facts.ignores_mean and site.centrable
        self.readings = Readings(
            design, site, x, centre, facts.name, fingerprint(runner.backend, site), seed
        )

    @classmethod
    def by_layer(
        cls,
        model: Model,
        design: Design,
        pairs: int = 64,
        seed: int = 0,
        layers: Iterable[int] | None = None,
    ) -> Iterator[Self]:
        """A study of every layer, or of each of `layers`, in order, from one pass through the
        model.

        `pairs` and `seed` are as for `Study`.

            >>> [study.r2() for study in Study.by_layer(model, design)]
        """
        backend = backend_of(model)
        require_design(design)
        chosen = range(backend.facts.layers) if layers is None else sorted(set(layers))
        require(chosen, "name at least one layer")
        for layer in chosen:
            require_range("layer", layer, 0, backend.facts.layers - 1)
        runner = Runner(backend, design, [Site.after(n + 1) for n in chosen])
        found, bench = runner.read_all(), None
        for site in runner.sites:
            study = cls.__new__(cls)
            study._start(model, runner, site, found.pop(site), pairs, seed)
            bench = study.bench = bench or study.bench  # The first layer's serves every later one.
            yield study

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Check the model once for a block of calls, each of which would otherwise check it."""
        before = self._checked
        if not before:
            self.runner.require_unchanged()
        self._checked = True
        try:
            with differentiable(self.runner.backend):
                yield
        finally:
            self._checked = before

    @cached_property
    def confounds(self) -> Confounds:
        return Confounds(self.runner, self.readings)

    @cached_property
    def bench(self) -> Bench:
        drawn = {n: draw_pairs(self.design, n, True, self.pairs, self.seed) for n in self.factors}
        return Bench(self.runner, self.site.depth, drawn)

    @current
    def evidence(self) -> dict[str, Evidence]:
        """For each factor, a permutation test of whether its labels are in the activations at all.

        Each result has `p`, and `found`, which is true if p is 0.01 or less.
        """
        return {name: self.readings.evidence(name) for name in self.factors}

    @current
    def encode(
        self,
        estimator: str | Estimator | None = None,
        rank: int | None = None,
        *,
        factors: Iterable[str] | None = None,
    ) -> dict[str, Subspace]:
        """Where the model writes each factor, or each of `factors`.

        `estimator` is vary_one, vary_one_wide, mean_difference, patching, sign_free, or your own
        function of a `Sample` and a rank. The default is mean_difference for texts, and vary_one in
        a world. `rank` defaults to the factor's own: 1 for pairs, and k - 1 for k values. Labels of
        which there is no evidence bring a warning.

            >>> tense = study.encode()["tense"]
        """
        known = linear.ENCODE | {"patching": partial(patching.patching, self.runner, self.readings)}
        found = {
            name: self._fit(name, estimator or self._default(name), known, rank)
            for name in self.design.names(factors)
        }
        if estimator is None and (absent := [n for n in found if not self.readings.directed(n)]):
            message = f"no evidence of {', '.join(absent)} at {self.site}: the direction is noise"
            warnings.warn(message, NoEvidenceWarning, stacklevel=3)
        return found

    @current
    def decode(
        self,
        estimator: str | Estimator = "ridge",
        rank: int | None = None,
        penalty: float | None = None,
        *,
        factors: Iterable[str] | None = None,
    ) -> dict[str, Subspace]:
        """Where a linear probe reads each factor, or each of `factors`.

        `estimator` is ridge, ols, pattern (ridge made into a writer) or your own function, and
        `rank` is as for `encode`. `penalty` is ridge's, in units of the activations' mean variance;
        by default it is cross-validated.
        """
        require(
            penalty is None or (estimator == "ridge" and penalty >= 0),
            "only ridge takes a penalty, from 0 up",
        )
        known = linear.DECODE | {"ridge": partial(linear.ridge, penalty=penalty)}
        return {
            name: self._fit(name, estimator, known, rank) for name in self.design.names(factors)
        }

    @current
    def calibrate(self, subspaces: object) -> dict[str, Subspace]:
        """Anyone's subspaces, with this study's mean for `ablate` and units for `steer`.

        Directions are turned to point towards higher values, so from side a to side b. One from
        another model must be `transferred()` first, and keeps that model in its origin.
        """
        if not isinstance(subspaces, Mapping):
            several = isinstance(subspaces, list | tuple) and any(
                isinstance(s, Subspace) for s in subspaces
            )
            require(
                not several, f"give a dict of subspaces, not a list: {{{self.factors[0]!r}: ...}}"
            )
            name = subspaces.origin.factor if isinstance(subspaces, Subspace) else None
            require(
                name or len(self.factors) == 1, f"say which factor: {{{self.factors[0]!r}: ...}}"
            )
            subspaces = {name or self.factors[0]: subspaces}
        require(subspaces, "no subspaces were given")
        return {
            name: self._calibrated(name, subspaces[name]) for name in self.design.names(subspaces)
        }

    @current
    def activations(self, factor: str, held_out: bool = False) -> tuple[Tensor, Tensor]:
        """Activations [n, width] and `factor`'s values [n, value], to fit a probe of your own.

        They are of the fitting rows or, with `held_out`, of the others.

            >>> x, y = study.activations("tense")
        """
        sample = (self.readings.test if held_out else self.readings.fit)[
            self.design.names([factor])[0]
        ]
        rows = sample.regression.rows
        return sample.x[rows].flatten(0, 1), sample.values[rows].flatten(0, 1)

    @cached_property
    def variances(self) -> Float[Tensor, " width"]:
        """Principal variances of the activations, each distinct prefix counted once."""
        x, rows = self.readings.x.flatten(0, 1), distinct(self.design.tokens, self.design.positions)
        return moments.Moments.over(x, rows).spectrum.variances

    @current
    def dims(self, share: float = 0.95) -> int:
        """The fewest principal components that hold `share` of the activations' variance."""
        require(0 < share < 1, "share must lie between 0 and 1")
        return moments.dims(self.variances, share)

    @current
    def r2(self) -> dict[str, float]:
        """Each factor's held-out R², for a cross-validated ridge probe on the whole stream."""
        return {n: test.pooled.r2(self.readings.probe(n)) for n, test in self.readings.test.items()}

    def __repr__(self) -> str:
        return f"Study({self.readings.origin.model} at {self.site}; {self.design})"

    def _given(self, subspaces: object) -> dict[str, Subspace]:
        return self.encode() if subspaces is None else self.calibrate(subspaces)

    def _calibrated(self, name: str, given: object) -> Subspace:
        if hasattr(given, "predict"):
            given = probe_weights(given, self.readings.x[:, -1])
        subspace = given if isinstance(given, Subspace) else Subspace(given, self.site)
        return self.confounds.marked(self.readings.calibrated(name, subspace))

    def _fit(
        self,
        name: str,
        estimator: str | Estimator,
        known: Mapping[str, Estimator],
        rank: int | None,
    ) -> Subspace:
        require(
            callable(estimator) or estimator in known,
            f"the estimator is a function, or one of {', '.join(known)}",
        )
        sample = self.readings.fit[name]
        rank = sample.rank if rank is None else rank
        require_range("rank", rank, 1, sample.x.shape[-1])
        if isinstance(estimator, str):
            return self._checked_subspace(name, known[estimator](sample, rank), estimator)
        vectors = Subspace(estimator(sample, rank), self.site)
        vectors.check_stream(sample.x[:2])
        return self._checked_subspace(name, vectors.basis, getattr(estimator, "__name__", "given"))

    def _checked_subspace(self, name: str, vectors: Tensor, estimator: str) -> Subspace:
        return self.confounds.marked(self.readings.subspace(name, vectors, estimator))

    def _default(self, name: str) -> str:
        labelled = self.design.text or self.design.factors[name].sides
        return "mean_difference" if labelled else "vary_one"
