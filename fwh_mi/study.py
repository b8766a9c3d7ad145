"""The one object that users hold: a model, a design and a site."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import pandas as pd
import torch
from torch import Tensor

from fwh_mi.circuits import Circuits
from fwh_mi.errors import require, require_type
from fwh_mi.estimators import linear
from fwh_mi.fitting import current
from fwh_mi.geometry.angles import overlap, overlap_matrix
from fwh_mi.geometry.subspace import Subspace
from fwh_mi.scores import causal, patching, probing
from fwh_mi.scores.audit import audit
from fwh_mi.scores.bench import draw_pairs
from fwh_mi.scores.tables import Audit, Curves, Matrix, Table
from fwh_mi.scores.transfer import transfer

RIDGE_PATH = (1e-6, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)


class Study(Circuits):
    """Where `model` writes and reads each factor of `design`, at one site.

    `model` is a HookedTransformer, a TransformerBridge or a Hugging Face causal model. `design`
    comes from `grammar`, `read_pairs`, `read_examples` or `world.vary_one()`. The site is the
    output of block `layer`, or any `site` but `hook_embed` and `resid_mid`. The default is the last
    layer of a toy, three quarters of the depth for texts, and a quarter for spans.
    Interventions use at most `pairs` held-out pairs per factor. `seed` fixes all sampling.
    `activations` saves the forward pass if the site has been read already.

    Find subspaces with `encode` (where the model writes), `decode` (where a probe reads) and
    `readout` (where the model reads). They are fitted on one part of the design. Score them on the
    other part with `audit`, `swap`, `steering`, `overlap` and the rest. Wherever a method takes
    `subspaces`, give `{factor: Subspace, vectors or fitted scikit-learn probe}`; the default is
    `encode()`. Tables show themselves in Jupyter, and have `to_frame()`; matrices and curves also
    have `plot()`.

    To patch a subspace is to give one input (the base) the coordinates there of another (the
    donor), which differs in one factor. Swap is how far that moves the base's prediction to the
    donor's: 1 is all the way. Collateral is what it moves in the other factors' predictions.

    A study refuses to answer while the model's weights, parts or hooks differ from what it read.

        >>> study = Study(model, grammar(model), layer=9)
        >>> study.audit(study.decode())
    """

    @current
    def overlap(self, subspaces: object = None) -> Matrix:
        """A matrix of the overlap between each two of `subspaces`.

        Overlap is the mean squared cosine of the principal angles: 0 if they are orthogonal, and 1
        if one holds the other.
        """
        found = self._given(subspaces)
        return _matrix("Overlap", overlap_matrix(list(found.values())), found, "factor", "factor")

    @current
    def cosines(self, subspaces: object = None) -> Matrix:
        """A matrix of signed cosines between `subspaces`, which must each be one direction.

        Each points from side a to side b, so -1 is one line with the labels reversed.
        """
        found = self._given(subspaces)
        for name, subspace in found.items():
            require(
                subspace.rank == 1 and subspace.units,
                f"{name} has no one direction, so its cosines have no sign; use overlap",
            )
        directions = torch.cat([subspace.basis for subspace in found.values()], 1)
        cosines = _matrix("Signed cosine", directions.T @ directions, found, "factor", "factor")
        return replace(cosines, signed=True)

    @current
    def e1(self, subspaces: object = None) -> Table:
        """A table of the change in each factor's R² when `subspaces` are forced orthogonal.

        R² is that of a probe refitted inside the subspace. The change is 0 if they were orthogonal
        already, and negative if factors relied on directions that they share.
        """
        change = probing.e1(self.readings, self._given(subspaces), self.seed)
        return Table("Change in R² under forced orthogonalization", pd.DataFrame({"e1": change}))

    @current
    def e4(self, subspaces: object = None, refit: bool = False) -> Matrix:
        """A matrix of the fall in each factor's R² (columns) when each of `subspaces` is ablated.

        The probes stay as they were, unless `refit`. A good probe cancels the other factors, so a
        diagonal here does not show that the subspaces are apart; see `overlap` and `ablation`.
        """
        found = self._given(subspaces)
        title = f"E4: fall in R² of the {'refitted' if refit else 'frozen'} probe"
        return _matrix(title, probing.e4(self.readings, found, refit), found, "ablated", "read")

    @current
    def ablation(self, subspaces: object = None) -> Matrix:
        """A matrix of the model's own loss on each factor (columns) when `subspaces` are ablated.

        1 means that all it knew of that factor's prediction is lost, and 0 that none is.
        """
        require(self.bench.predictions.names, "ablation needs a world, or texts with answers")
        frame = causal.ablation_losses(self.bench, self.readings, self._given(subspaces))
        return Matrix("Share of each prediction that ablation destroys", frame)

    @current
    def swap(self, subspaces: object = None) -> Matrix:
        """A matrix with a row for each of `subspaces`, patched from held-out donors.

        The diagonal is swap: 1 if the patch brings the donor's prediction, and 0 if it does
        nothing. The rest is collateral, on each other factor that has a prediction of its own.

            >>> study.swap(study.decode()).plot()
        """
        found = self._given(subspaces)
        effects = causal.swaps(self.bench, self.readings, list(found.items()))
        frame = causal.swap_matrix(self.bench, dict(zip(found, effects, strict=True)))
        return Matrix("Swap and collateral", frame)

    @current
    def isolation(self, subspaces: object = None) -> Matrix:
        """A matrix of each factor's swap (columns) when each of `subspaces` is patched from that
        factor's own donors.

        The diagonal is swap. Off it, 0 means that the subspace holds nothing of the other factor,
        and 1 that it holds all of it. Collateral cannot show that, since a donor brings only the
        factor in which it differs.

            >>> study.isolation(study.decode()).plot()
        """
        frame = causal.isolation(self.bench, self.readings, self._given(subspaces))
        return Matrix("Isolation: swap from each factor's donors", frame)

    @current
    def audit(self, subspaces: object = None) -> Audit:
        """A table of whether each of `subspaces` is safe to steer with, beside three controls.

        The controls are its repair (itself times the activations' covariance), the encode subspace
        and a random one. Each verdict starts with pass, fail, confounded, unscored, unclear or no
        evidence. The result's `passed` is `{factor: bool}`, and `repaired` holds the better of each
        subspace and its repair.

            >>> audit = study.audit({"tense": LogisticRegression().fit(x, y)})
            >>> audit.passed, audit.repaired["tense"]
        """
        given: dict[str, Subspace | None] = dict.fromkeys(self.factors)
        if isinstance(subspaces, Mapping) and subspaces:  # None asks for the encode subspace.
            names = self.design.names(subspaces)
            given = {
                n: None if subspaces[n] is None else self._calibrated(n, subspaces[n])
                for n in names
            }
        elif subspaces is not None:
            given = {**self.calibrate(subspaces)}
        writes = self.encode(factors=[name for name in given if self.readings.evidence(name).found])
        refits = {name: (found, linear.refitter(found)) for name, found in writes.items()}
        audited = {name: given[name] or writes.get(name) for name in given}
        findings = audit(self.bench, self.confounds, audited, refits, self.readouts_of(writes))
        return Audit.of(self.site, findings)

    @current
    def ridge_path(self, penalties: Sequence[float] = RIDGE_PATH) -> Curves:
        """Curves of the ridge probe's R², overlap with the encode subspace, and swap.

        `penalties` are in units of the activations' mean variance.
        """
        writes, readings = self.encode(), self.readings
        path = [(p, n, s) for p in penalties for n, s in self.decode(penalty=p).items()]
        swaps = causal.swaps(self.bench, readings, [(n, s) for _, n, s in path])
        rows = []
        for (penalty, name, read), effect in zip(path, swaps, strict=True):
            r2 = readings.test[name].pooled.r2(readings.fit[name].pooled.probe(penalty))
            rows.append((name, penalty, r2, overlap(read, writes[name]), effect.swap))
        frame = pd.DataFrame(rows, columns=["factor", "penalty", "r2", "overlap", "swap"])
        return Curves("Ridge path", frame.set_index(["factor", "penalty"]))

    @current
    def steering(
        self, subspaces: object = None, strengths: Sequence[float] = causal.STRENGTHS
    ) -> Curves:
        """Curves of the effect and collateral of steering `subspaces` towards each donor's value.

        Of `strengths`, 1 is as long a step as the model's own change. Effect 1 is all the way to
        the donor's prediction.
        """
        found = self._given(subspaces)
        writes = self.encode(factors=found)
        rows = causal.steering_curve(self.bench, self.readings, found, writes, strengths)
        return Curves("Steering", pd.DataFrame(rows).set_index(["factor", "strength"]))

    @current
    def flips(self, subspaces: object = None) -> Table:
        """A table of how often each factor's preferred answer flips when `subspaces` are patched.

        Beside each is a random step of the same length, and a patch of the whole vector.
        """
        require(
            self.bench.predictions.asked,
            "flips needs answers: answer_a and answer_b for pairs, or answer for examples",
        )
        rows = causal.flips(self.bench, self.readings, self._given(subspaces), self.seed)
        frame = pd.DataFrame(rows).rename(columns={"edit": "with"})
        frame = frame.pivot_table("flipped", ["patched", "with"], "answer", sort=False)
        return Table("Share of held-out rows whose preferred answer flips", frame)

    @current
    def transfer(self, target: Study, subspaces: object = None) -> Table:
        """How this study's subspaces fare in `target`, a study of another design or layer.

        Factors are matched by name, unless each study has only one. `cosine` and `overlap` are with
        the target's own encode subspace. `r2`, `accuracy` and `auc` are those of a probe that is
        fitted here, inside the subspace, and then frozen; an AUC under 0.5 means that it reads the
        target backwards. `swap` is that of patching the subspace there, beside the target's own.

            >>> affirmative.transfer(negated, affirmative.decode())
        """
        require_type(target, Study, "a Study as the target")
        found = self._given(subspaces)
        given = subspaces if isinstance(subspaces, Mapping) else dict.fromkeys(found, subspaces)
        for name, subspace in given.items():
            if isinstance(subspace, Subspace) and subspace.fingerprint is None:
                found[name] = found[name].transferred()
        alone = len(self.factors) == len(target.factors) == 1
        names = {
            n: target.factors[0] if alone else n for n in found if alone or n in target.factors
        }
        require(names, f"the target has none of these factors; it has {', '.join(target.factors)}")
        own = target.encode(factors=names.values())
        rows = {
            name: transfer(self.readings, found[name], target.readings, target.bench, own[theirs])
            for name, theirs in names.items()
        }
        frame = pd.DataFrame(list(rows.values()), list(rows)).rename_axis("factor")
        return Table(f"Transfer from {self.site} to the target's held-out rows", frame)

    @current
    def patching_map(self, factor: str, span: int = 8, pairs: int = 24) -> Matrix:
        """A matrix of `factor`'s swap when one whole vector is patched, by layer and position.

        It covers the last `span` tokens, on up to `pairs` held-out pairs. `trace` is far quicker.
        """
        drawn = draw_pairs(self.design, self.design.names([factor])[0], True, pairs, self.seed)
        span = max(1, min(span, int(self.design.scored_at[drawn.base].max())))
        scores = patching.patching_map(self.runner, factor, drawn, span)
        frame = pd.DataFrame(scores.numpy(), ["embed", *range(len(scores) - 1)], range(-span, 0))
        frame = frame.rename_axis(index="layer", columns="position from the end")
        return Matrix(f"Where {factor} is carried", frame)


def _matrix(title: str, values: Tensor, names: Iterable[str], rows: str, columns: str) -> Matrix:
    frame = pd.DataFrame(values.numpy(), list(names), list(names))
    return Matrix(title, frame.rename_axis(index=rows, columns=columns))
