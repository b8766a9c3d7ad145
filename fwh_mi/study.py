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
    """Where `model` writes and reads each factor of `design`.

    `model` is a HookedTransformer, a TransformerBridge or a Hugging Face causal model. The site is
    `blocks.{layer}.hook_resid_post`, by default of the last block, or any `site` but `hook_embed`
    and `resid_mid`. Subspaces are fitted on one part of the design and scored on the other.
    Methods that take `subspaces` accept `{factor: Subspace, vectors or fitted scikit-learn probe}`,
    and default to `encode()`. Interventions use at most `pairs` held-out pairs a factor.
    `activations` saves the forward pass if the site has been read already.

    A study refuses to answer while the model's weights, parts or hooks differ from what it read.

        >>> study = Study(model, grammar(model), layer=9)
        >>> study.audit(study.decode())
    """

    @current
    def overlap(self, subspaces: object = None) -> Matrix:
        """Mean squared principal cosine between each two factors' subspaces."""
        found = self._given(subspaces)
        return _matrix("Overlap", overlap_matrix(list(found.values())), found, "factor", "factor")

    @current
    def cosines(self, subspaces: object = None) -> Matrix:
        """Signed cosines between directions, each of which points from side a to side b."""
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
        """The change in each factor's R² when the subspaces are forced orthogonal."""
        change = probing.e1(self.readings, self._given(subspaces), self.seed)
        return Table("Change in R² under forced orthogonalization", pd.DataFrame({"e1": change}))

    @current
    def e4(self, subspaces: object = None, refit: bool = False) -> Matrix:
        """The fall in each factor's R² when each subspace is ablated, with probes frozen or not."""
        found = self._given(subspaces)
        title = f"E4: fall in R² of the {'refitted' if refit else 'frozen'} probe"
        return _matrix(title, probing.e4(self.readings, found, refit), found, "ablated", "read")

    @current
    def ablation(self, subspaces: object = None) -> Matrix:
        """E4 by behaviour: the model's own loss on each factor when each subspace is ablated.

        1 means that all it knew of that factor's prediction is lost, and 0 that none is.
        """
        require(self.bench.predictions.names, "ablation needs a world, or texts with answers")
        frame = causal.ablation_losses(self.bench, self.readings, self._given(subspaces))
        return Matrix("Share of each prediction that ablation destroys", frame)

    @current
    def swap(self, subspaces: object = None) -> Matrix:
        """Swap on the diagonal; off it, the collateral on each other factor."""
        found = self._given(subspaces)
        effects = causal.swaps(self.bench, self.readings, list(found.items()))
        frame = causal.swap_matrix(self.bench, dict(zip(found, effects, strict=True)))
        return Matrix("Swap and collateral", frame)

    @current
    def audit(self, subspaces: object = None) -> Audit:
        """Whether each subspace is safe to steer with, beside its repair and its controls.

        Each verdict starts with pass, fail, confounded, unscored, unclear or no evidence.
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
        findings = audit(self.bench, self.readings, audited, refits, self.readouts_of(writes))
        return Audit.of(self.site, findings)

    @current
    def ridge_path(self, penalties: Sequence[float] = RIDGE_PATH) -> Curves:
        """The ridge probe's R², overlap with the encode subspace, and swap, at each penalty."""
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
        """Effect and collateral of steering towards the donor's value.

        Strength 1 is as long a step as the encode subspace's natural one. Effect 1 is all the way.
        """
        found = self._given(subspaces)
        writes = self.encode(factors=found)
        rows = causal.steering_curve(self.bench, self.readings, found, writes, strengths)
        return Curves("Steering", pd.DataFrame(rows).set_index(["factor", "strength"]))

    @current
    def flips(self, subspaces: object = None) -> Table:
        """How often the preferred answer flips under each patch, a random step and a full patch."""
        require(
            self.bench.predictions.asked,
            "flips needs answers: answer_a and answer_b for pairs, or answer for examples",
        )
        rows = causal.flips(self.bench, self.readings, self._given(subspaces), self.seed)
        frame = pd.DataFrame(rows).rename(columns={"edit": "with"})
        frame = frame.pivot_table("flipped", ["patched", "with"], "answer", sort=False)
        return Table("Share of held-out rows whose preferred answer flips", frame)

    @current
    def transfer(self, target: "Study", subspaces: object = None) -> Table:
        """How this study's subspaces fare in `target`, a study of another design or layer.

        Factors are matched by name, unless each study has only one. `cosine` and `overlap` are with
        the target's own encode subspace. `r2`, `accuracy` and `auc` are those of a probe that is
        fitted here, inside the subspace, and then frozen; an AUC under 0.5 means that it reads the
        target backwards. `swap` is that of patching the subspace there, beside the target's own.

            >>> affirmative.transfer(negated, affirmative.decode())
        """
        require_type(target, Study, "a Study as the target")
        found = self._given(subspaces)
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
        """Swap when one whole vector is patched, by layer and by position from the end."""
        drawn = draw_pairs(self.design, self.design.names([factor])[0], True, pairs, self.seed)
        span = max(1, min(span, int(self.design.scored_at[drawn.base].max())))
        scores = patching.patching_map(self.runner, factor, drawn, span)
        frame = pd.DataFrame(scores.numpy(), ["embed", *range(len(scores) - 1)], range(-span, 0))
        frame = frame.rename_axis(index="layer", columns="position from the end")
        return Matrix(f"Where {factor} is carried", frame)


def _matrix(title: str, values: Tensor, names: Iterable[str], rows: str, columns: str) -> Matrix:
    frame = pd.DataFrame(values.numpy(), list(names), list(names))
    return Matrix(title, frame.rename_axis(index=rows, columns=columns))
