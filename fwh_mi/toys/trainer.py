"""The training recipe and its state. The same steps follow whether or not it was interrupted."""

import copy
import json
import math
import time
from collections.abc import Iterator
from itertools import islice, repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from fwh_mi import storage
from fwh_mi.backends.devices import training_dtype
from fwh_mi.errors import DivergedError
from fwh_mi.results import Recipe, Step
from fwh_mi.settings import Training
from fwh_mi.toys.build import LARGE_TABLE_ROWS, initial_scales, new_network
from fwh_mi.toys.gap import Gap, GapMeter
from fwh_mi.toys.gradient import Batch, backpropagate, make_batch
from fwh_mi.toys.muon import Muon
from fwh_mi.worlds.world import World

# Peak rates at d_model 120. They shrink with width as the initial weights do.
MUON_RATE, ADAM_RATE = 1e-2, 2e-3  # A faster unembedding spreads the stream over more dimensions.
MUON_DECAY = 0.3  # Clears out the random start, which about halves the steps needed.
# A head with fewer outputs than the stream has dimensions is blind to the rest, so no loss clears
# the random start out of them. Decay on the head makes the factors grow until they drown it.
HEAD_DECAY = 0.004
WARM_UP = 10
ANNEAL_BELOW = 0.2  # Rates fall with the root of the worst factor's open gap, once under this.
ROUND = 50  # Steps between measurements.
VALIDATION_TOKENS = 2048
FEWEST_TOKENS = 500  # Likely ones, as counted by the target's perplexity, in a share of a head.
TRAINING, VALIDATION, TEST, COLUMNS = range(4)


class Pace(NamedTuple):
    """The part of the recipe that depends on the kind of input table."""

    embedding_rate: float
    muon_momentum: float = 0.9
    adam_momentum: float = 0.9
    average_over: float = 0.1  # The model is a running average over about this share of its steps.


# A joint table's row is seen rarely, so it must move far when it is. A factored one's is not.
FACTORED, JOINT = Pace(1e-3), Pace(1e-2)
# With a large table a shorter memory saves a transformer a third of its steps. It slows an LSTM.
LARGE_JOINT = Pace(7e-3, muon_momentum=0.8, adam_momentum=0.7, average_over=0.05)


def stream(seed: int, purpose: int, index: int = 0) -> torch.Generator:
    state = np.random.SeedSequence([seed, purpose, index]).generate_state(1)
    return torch.Generator().manual_seed(int(state[0]))


class Trainer:
    def __init__(self, world: World, settings: Training, device: str) -> None:
        self.world, self.settings, self.device = world, settings, device
        self.dtype = training_dtype(device)
        self.live = new_network(world, settings).to(device)
        self.model = copy.deepcopy(self.live)
        self.live.embed.sparse = device == "cpu"
        self.scratch = torch.empty(0, dtype=self.dtype, device=device)
        table, factored = self.live.embed.W_E, self.live.embed.factored
        large = world.vocab_size > LARGE_TABLE_ROWS and settings.arch == "transformer"
        self.pace = FACTORED if factored else LARGE_JOINT if large else JOINT
        self.muon = Muon(self.live, self.dtype, self.pace.muon_momentum)
        taken = {id(weight) for weight in (table, *self.muon.weights)}
        rest = [weight for weight in self.live.parameters() if id(weight) not in taken]
        self.adam = torch.optim.Adam(
            [
                {"params": [table], "peak": self.pace.embedding_rate},
                {"params": rest, "peak": ADAM_RATE},
            ],
            betas=(self.pace.adam_momentum, 0.99),
            eps=1e-10,  # The learnable gap is small, and so are its gradients.
            fused=True,
        )
        seen = self.live.embed.outputs - (len(world.factors) if factored else 1)
        default = HEAD_DECAY * max(0, 1 - seen / settings.d_model)
        self.head_decay = default if settings.head_decay is None else settings.head_decay
        self.meter = self.meter_on(VALIDATION, VALIDATION_TOKENS)
        self.step, self.seconds = 0, 0.0
        self.curve: list[Step] = []
        self.gap = self._measure()

    def meter_on(self, purpose: int, tokens: int) -> GapMeter:
        length, generator = self.settings.context, stream(self.settings.seed, purpose)
        return GapMeter(
            self.world,
            self.world.sample(max(16, tokens // length), length, generator),
            self.live.embed.factored,
        )

    def advance(self) -> None:
        """Train for one round, then measure."""
        start, settings = time.perf_counter(), self.settings
        anneal = min(1, max(0, 1 - min(self.gap.per_factor)) / ANNEAL_BELOW) ** 0.5
        scale = anneal * (120 / settings.d_model) ** 0.5
        weights, averages = list(self.live.parameters()), list(self.model.parameters())
        decayed = [self.live.unembed.W_U, self.live.ln_final.w] if self.head_decay else []
        # Fresh memory of a table's size is slow, so their gradients are cleared in place.
        tables = [self.live.embed.W_E, self.live.unembed.W_U]
        cleared = [torch.empty_like(table) for table in tables]
        batches = islice(self._batches(), settings.steps - self.step)
        for batch, among in zip(batches, self._columns(), strict=False):
            for weight in weights:
                weight.grad = None
            for table, gradient in zip(tables, cleared, strict=True):
                table.grad = gradient.zero_()
            backpropagate(self.live, self.world.codes, batch, self.scratch, among)
            rate = scale * min(1, (self.step + 1) / WARM_UP)
            self.muon.step(rate * MUON_RATE, MUON_DECAY)
            for group in self.adam.param_groups:
                group["lr"] = rate * group["peak"]
            self.adam.step()
            with torch.no_grad():
                for weight in decayed:
                    weight.mul_(1 - self.head_decay * max(0.5, anneal))
                for average, weight in zip(averages, weights, strict=True):
                    average.lerp_(weight, 1 / (1 + self.pace.average_over * self.step))
            self.step += 1
        self.gap = self._measure()
        self.seconds += time.perf_counter() - start

    def recipe(self) -> Recipe:
        return {
            "Muon rate": MUON_RATE,
            "Muon decay": MUON_DECAY,
            "Adam rate": ADAM_RATE,
            "head decay": round(self.head_decay, 6),
            "embedding rate": self.pace.embedding_rate,
            "Muon momentum": self.pace.muon_momentum,
            "Adam momentum": self.pace.adam_momentum,
            "initial scales": initial_scales(self.world, self.settings),
            "precision": str(self.dtype).removeprefix("torch."),
            "device": self.device,
        }

    def save(self, path: Path) -> None:
        tensors = self._tensors() | {
            f"adam.{index}.{key}": value
            for index, state in self.adam.state_dict()["state"].items()
            for key, value in state.items()
        }
        storage.write_tensors(
            path, "checkpoint", tensors, {"curve": self.curve, "seconds": self.seconds}
        )

    @torch.no_grad()
    def restore(self, path: Path) -> None:
        tensors, metadata = storage.read_tensors(path, "checkpoint")
        with storage.reading(path, "checkpoint"):
            for name, tensor in self._tensors().items():
                tensor.copy_(tensors.pop(name))
            state: dict[int, dict[str, Tensor]] = {}
            for name, tensor in tensors.items():
                _, index, key = name.split(".")
                state.setdefault(int(index), {})[key] = tensor
            self.adam.load_state_dict(self.adam.state_dict() | {"state": state})
            self.curve, self.seconds = json.loads(metadata["curve"]), float(metadata["seconds"])
            last = self.curve[-1]
            self.step, self.gap = last["step"], Gap(last["gap"], last["per_factor"])

    def _tensors(self) -> dict[str, Tensor]:
        named = {"live": self.live.named_parameters(), "average": self.model.named_parameters()}
        named["muon"] = enumerate(self.muon.momenta)
        return {f"{kind}.{name}": tensor for kind, items in named.items() for name, tensor in items}

    def _batches(self) -> Iterator[Batch]:
        """One round's. They are drawn many at once, since the filter's cost is mostly per call."""
        settings, generator = self.settings, stream(self.settings.seed, TRAINING, self.step)
        width = 8 * (self.meter.left.shape[1] + self.meter.right.shape[1])
        together = max(1, min(ROUND, 2**25 // (settings.batch * settings.context * width)))
        for done in range(0, ROUND, together):
            subtokens = self.world.sample(
                min(together, ROUND - done) * settings.batch, settings.context, generator
            )
            many = make_batch(
                self.world, subtokens, self.live.embed.factored, settings.targets == "sampled"
            )
            yield from map(
                Batch, *(part.to(self.device).split(settings.batch) for part in many), strict=True
            )

    def _columns(self) -> Iterator[Int[Tensor, " token"] | None]:
        """For each step of a round, the tokens that a joint head is trained on, or None for all.

        A large head is most of a step's work. Finding a faint factor takes all of it, and refining
        one does not, so a random share is used: about that of the gap that is still open. A share
        must hold enough of the target's likely tokens, so a sharp one, or a label, needs them all.
        """
        size, generator = self.world.vocab_size, stream(self.settings.seed, COLUMNS, self.step)
        likely = math.exp(self.meter.bayes_loss)
        parts = int(1 / max(FEWEST_TOKENS / likely, 1 - self.gap.total))
        if parts < 2 or self.live.embed.factored or self.settings.targets == "sampled":
            yield from repeat(None)
        while True:
            yield from torch.randperm(size, generator=generator).tensor_split(parts)

    def _measure(self) -> Gap:
        gap = self.meter(self.model)
        if not math.isfinite(gap.total):
            raise DivergedError(
                f"the loss is not finite at step {self.step}; try another --init-scale or --seed"
            )
        self.curve.append(
            Step(step=self.step, gap=gap.total, per_factor=gap.per_factor, spread=gap.spread)
        )
        return gap
