"""A design's activations at one site: each factor's sample, and subspaces that know their units."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fwh_mi.data.design import Design
from fwh_mi.errors import require
from fwh_mi.estimators.evidence import Evidence, evidence
from fwh_mi.estimators.regression import Regression
from fwh_mi.estimators.sample import Celled, Observational, Sample
from fwh_mi.geometry.fingerprint import Fingerprint
from fwh_mi.geometry.moments import Affine
from fwh_mi.geometry.site import Site
from fwh_mi.geometry.subspace import Origin, Sinks, Subspace, Units, is_centred

COMMON = 0.1  # The share of rows at which a token's own effect is taken out.


def _common_tokens(design: Design, name: str) -> Float[Tensor, "row read token"]:
    """1 where a row is read at a token that is common, and that goes with several values."""
    factor, tokens = design.factors[name], design.tokens.gather(1, design.positions)
    rows = factor.sets.unique()
    read, values = tokens[rows].flatten(), factor.values[rows].flatten(0, 1)
    kinds, counts = read.unique(return_counts=True)
    common = kinds[(counts >= COMMON * len(read)) & (counts < len(read))].tolist()
    mixed = [token for token in common if len(values[read == token].unique(dim=0)) > 1]
    return (tokens[..., None] == torch.tensor(mixed)).double()


class Readings:
    """With `centre`, each vector's mean is taken out of `x`, in place."""

    def __init__(
        self,
        design: Design,
        site: Site,
        x: Float[Tensor, "row read width"],
        centre: bool = False,
        model: str | None = None,
        fingerprint: Fingerprint | None = None,
        seed: int = 0,
    ) -> None:
        norms = x.norm(dim=-1).flatten().double().sort().values
        require(norms.isfinite().all(), f"the model's activations at {site} are not finite")
        self.design, self.site, self.fingerprint, self.seed = design, site, fingerprint, seed
        usual, largest = (float(norms[int(share * len(norms))]) for share in (0.5, 0.99))
        first = (
            design.text
            and int((design.positions if design.starts is None else design.starts).min()) > 0
        )
        self.sinks = Sinks(max(1.5 * largest, site.sink_ratio * usual), first)
        self._means = x.mean(-1, keepdim=True) * centre
        self.x = x.sub_(self._means)
        processing = "centred" if is_centred(x[:64]) else "raw"
        self.origin = Origin(model, weight_processing=processing, bos=design.bos)
        self._evidence: dict[str, Evidence] = {}
        self.patches: dict[object, dict[tuple[str, bytes], Any]] = {}

    def raw(self, rows: Int[Tensor, " n"]) -> Float[Tensor, "n read width"]:
        """As the model holds them."""
        return self.x[rows] + self._means[rows]

    @cached_property
    def fit(self) -> dict[str, Sample]:
        return self._samples(held_out=False)

    @cached_property
    def test(self) -> dict[str, Sample]:
        return self._samples(held_out=True)

    def evidence(self, name: str) -> Evidence:
        if name not in self._evidence:
            self._evidence[name] = evidence([self.fit[name], self.test[name]], self.seed)
        return self._evidence[name]

    def varies(self, name: str) -> bool:
        return bool(self.fit[name].within.xx.trace() > 0)

    def probe(self, name: str) -> Affine:
        """The cross-validated ridge probe."""
        return self.fit[name].pooled.probe(self.fit[name].penalty)

    def subspace(self, name: str, vectors: Float[Tensor, "width k"], estimator: str) -> Subspace:
        """With the mean and units of the fitting rows. Columns point towards higher values."""
        require(
            self.varies(name),
            f"{name} changes nothing at {self.site} where it is read; try a later layer",
        )
        require(
            vectors.any(),
            f"the sides of {name!r} cancel exactly, as when each pair is there in both orders; "
            'turn them with `orient`, or ask for encode("sign_free")',
        )
        sample, origin = self.fit[name], replace(self.origin, factor=name, estimator=estimator)
        found = Subspace(vectors.detach(), self.site, sample.pooled.x_mean, origin=origin)
        gain = sample.slope @ found.basis
        signs = torch.where(gain.gather(0, gain.abs().argmax(0, keepdim=True)) < 0, -1.0, 1.0)
        found.basis = found.basis * signs
        found.sinks = self.sinks
        found.fingerprint = self.fingerprint
        found.levels = self.design.factors[name].levels or self.design.factors[name].sides
        directed = estimator != "sign_free" and self.directed(name)
        found.units = Units(sample.pooled.y_mean, gain * signs) if directed else None
        return found

    def calibrated(self, name: str, given: Subspace) -> Subspace:
        """Someone's subspace, with this site's mean and units. Its origin stays true."""
        require(given.site == self.site, f"{name}'s subspace is at {given.site}, not {self.site}")
        given.check_stream(self.raw(torch.arange(2)))
        if self.fingerprint is not None:
            given.check_model(str(self.origin.model), self.fingerprint)
        found = self.subspace(name, given.basis, given.origin.estimator or "given")
        found.basis = given.basis * (given.basis * found.basis).sum(0).sign()  # Bit for bit.
        source = given.origin
        if source.model is not None:
            moved = given.fingerprint is None or source.calibrated_on is not None
            here = self.origin.model if moved else None
            found.origin = replace(found.origin, model=source.model, calibrated_on=here)
        return found

    def directed(self, name: str) -> bool:
        """False if the labels were tested and show no sign of being there."""
        tested = self.design.text or self.design.factors[name].sides
        return not tested or self.evidence(name).found

    def _samples(self, held_out: bool) -> dict[str, Sample]:
        design, alike = self.design, dict[bytes, dict[str, Tensor]]()
        for name, factor in design.factors.items():
            known = factor.values[:, 0, 0].isfinite()
            alike.setdefault(known.numpy().tobytes(), {})[name] = factor.values
        samples: dict[str, Sample] = {}
        for values in alike.values():
            known = next(iter(values.values()))[:, 0, 0].isfinite()
            rows = (known & (design.held_out == held_out)).nonzero()[:, 0]
            shared = Regression(self.x, values, design.groups, rows)
            for name in values:
                factor, sets = design.factors[name], design.sets(name, held_out)
                parts = self.x, factor.values, sets, design.groups, name, shared
                if factor.cells is not None:
                    samples[name] = Celled(*parts, cells=factor.cells)
                elif factor.covariates is not None:
                    samples[name] = Observational(*parts, covariates=factor.covariates)
                else:
                    samples[name] = Sample(*parts)
                if design.text and design.starts is None:
                    samples[name].tokens = _common_tokens(design, name)
        return {name: samples[name] for name in design.factors}
