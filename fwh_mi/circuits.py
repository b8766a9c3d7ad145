"""The part of `Study` that asks who writes a factor and who reads it."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

import pandas as pd
import torch

from fwh_mi.backends.state import measuring
from fwh_mi.errors import InputError, require, require_range
from fwh_mi.estimators.gradients import Responses
from fwh_mi.estimators.linear import per_value
from fwh_mi.fitting import Fitting, current
from fwh_mi.geometry.angles import angle
from fwh_mi.geometry.dictionary import spanning
from fwh_mi.geometry.subspace import Subspace, as_float64
from fwh_mi.scores import levers
from fwh_mi.scores.batch import has_target
from fwh_mi.scores.tables import Levers, Matches, Table, Writers
from fwh_mi.scores.writers import writers

READOUT_PAIRS, LEVER_PAIRS = 64, 400
SPANNED, MOST_ENTRIES = 0.9, 128


class Unread(InputError):
    """The gradient is zero, as at an earlier token in the last block."""


class Circuits(Fitting):
    @current
    def readout(self, *, factors: Iterable[str] | None = None) -> dict[str, Subspace]:
        """What the later layers respond to, for each factor or each of `factors`.

        It is the mean gradient, at this site, of the log-odds of the donor's answer against the
        base's. A design with no behaviour to score is refused.

            >>> overlap(study.readout()["tense"], study.decode()["tense"])
        """
        for name in (names := self.design.names(factors)):
            if name not in self._readouts:
                sample = self.readings.fit[name]
                with measuring(self.runner.backend):
                    batch = levers.fitting_batch(
                        self.runner, self.readings, name, READOUT_PAIRS, self.seed
                    )
                    found = self._responding(name, levers.responses(batch, self.readings))
                vectors = per_value(sample, sample.rank, found.reads())
                self._readouts[name] = self._checked_subspace(name, vectors, "readout")
        return {name: self._readouts[name] for name in names}

    @current
    def angles(self, probes: object = None) -> Table:
        """Degrees between where each factor is written, probed and read by the model.

        `probes` defaults to the ridge probes. A patch moves the answer only as far as its subspace
        catches both the write and the readout, so a probe that is far from either cannot steer.
        """
        probes = self.decode() if probes is None else self.calibrate(probes)
        writes, reads = self.encode(factors=probes), self.readout(factors=probes)
        rows = {
            name: (
                angle(writes[name], probe),
                angle(probe, reads[name]),
                angle(writes[name], reads[name]),
            )
            for name, probe in probes.items()
        }
        columns = ["write to probe", "probe to readout", "write to readout"]
        return Table("Angles in degrees", pd.DataFrame(list(rows.values()), list(rows), columns))

    @current
    def lever(
        self, rank: int | None = None, *, factors: Iterable[str] | None = None, refine: bool = True
    ) -> Levers:
        """For each factor, or each of `factors`, the subspace of `rank` that moves the answer most.

        It is found in closed form and, with `refine`, by six gradient steps. It is what distributed
        alignment search looks for, and is no evidence of where the model writes. The result's
        `table` has its held-out effect beside the encode subspace's and the whole vector's. One
        that beats the whole vector pushes where the model reads but does not write, and is flagged.

            >>> study.lever().table
        """
        found, rows, readings = {}, {}, self.readings
        for name in self.design.names(factors):
            size = readings.fit[name].rank if rank is None else rank
            require_range("rank", size, 1, readings.x.shape[-1])
            with measuring(self.runner.backend):
                batch = levers.fitting_batch(self.runner, readings, name, LEVER_PAIRS, self.seed)
                basis = self._responding(name, levers.responses(batch, readings)).lever(size)
                basis = levers.refined(batch, readings, basis, self.seed) if refine else basis
            found[name] = self._checked_subspace(name, basis, "lever")
            write = self.encode(factors=name)[name]
            rows[name] = levers.judged(self.bench, readings, found[name], write)
        return Levers(found, pd.DataFrame(list(rows.values()), list(rows)))

    @current
    def writers(self, subspaces: object = None, confirm: int = 5) -> Writers:
        """Each head's and MLP's share of the held-out change in `subspaces`, largest first.

        With the embedding's, the shares sum to 1. They count direct writes only. So the `confirm`
        largest also get the `swap` of patching their whole output from the donor.

            >>> study.writers().frame.loc["number"].head()
        """
        require_range("confirm", confirm, 0, 10**4)
        frames = {
            name: pd.DataFrame(writers(self.runner, found, self.bench.pairs[name], confirm))
            for name, found in self._given(subspaces).items()
        }
        frame = pd.concat(
            {n: f.set_index("name") for n, f in frames.items()}, names=["factor", "part"]
        )
        return Writers(f"Who writes each factor at {self.site}", frame)

    @current
    def match(self, vectors: object, subspaces: object = None, top: int = 5) -> Matches:
        """The `top` entries of a dictionary for each of `subspaces`, by the share that is inside.

        `vectors` is [entry, width], as a sparse autoencoder's decoder is. `needed` says how many
        entries it takes to span 90% of each subspace, beside the count for a random subspace, and
        `spans` holds what they span. An entry or a span can go to `audit`.

            >>> best = study.match(sae.W_dec).frame.loc["tense"].index[0]
            >>> study.audit({"tense": sae.W_dec[best]})
        """
        entries, width = as_float64(vectors, "vectors").detach().float(), self.readings.x.shape[-1]
        require(
            entries.ndim == 2 and entries.shape[1] == width and len(entries),
            f"vectors must be [entry, {width}], not {list(entries.shape)}; each row is an entry",
        )
        require_range("top", top, 1, 10**9)
        if self.readings.origin.weight_processing == "centred":
            entries = entries - entries.mean(1, keepdim=True)
        entries = torch.nn.functional.normalize(entries)
        generator = torch.Generator().manual_seed(self.seed)
        frames, needed, spans = {}, {}, {}
        for name, found in self._given(subspaces).items():
            inside, best = (
                (entries @ found.basis.float()).square().sum(1).topk(min(top, len(entries)))
            )
            frames[name] = pd.DataFrame({"overlap": inside.numpy()}, best.numpy())
            control = Subspace(torch.randn(found.basis.shape, generator=generator), self.site)
            (chosen, spanned), (_, chance) = (
                spanning(entries, s.basis, SPANNED, MOST_ENTRIES) for s in (found, control)
            )
            counts = (len(s) if s and s[-1] >= SPANNED else None for s in (spanned, chance))
            needed[name] = (*counts, max(spanned, default=0))
            if chosen:
                spans[name] = self._checked_subspace(name, entries[chosen].T, "dictionary")
        counted = pd.DataFrame(
            list(needed.values()), list(needed), ["entries", "for a random one", "spanned"]
        )
        title = (
            f"To span {SPANNED:.0%} of each subspace (n/a: over {MOST_ENTRIES} entries, or never)"
        )
        frame = pd.concat(frames, names=["factor", "entry"])
        return Matches("The nearest entries", frame, Table(title, counted.astype(float)), spans)

    @cached_property
    def _readouts(self) -> dict[str, Subspace]:
        return {}

    def readouts_of(self, names: Iterable[str]) -> dict[str, Subspace]:
        """As `readout`, but a factor that has none is left out, and not refused."""
        found: dict[str, Subspace] = {}
        for name in names:
            if has_target(self.design, name):
                with suppress(Unread):
                    found |= self.readout(factors=name)
        return found

    def _responding(self, name: str, found: Responses) -> Responses:
        if not found.reads().any():
            raise Unread(f"nothing that follows {self.site} responds to it where {name} is read")
        return found
