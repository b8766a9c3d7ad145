"""Training a toy until every factor has converged, and its geometry has settled."""

import math
import time
import warnings
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from fwh_mi import storage
from fwh_mi.backends.devices import pick_device
from fwh_mi.errors import require, require_type
from fwh_mi.results import Step
from fwh_mi.settings import Training, validated
from fwh_mi.storage import CHECKPOINT, MODEL
from fwh_mi.toys.build import build_model
from fwh_mi.toys.gap import Gap
from fwh_mi.toys.run import Record, Run, claim, describe, load_run
from fwh_mi.toys.trainer import TEST, Trainer
from fwh_mi.worlds.world import World

# Gap closed in total and for the worst factor. Stopping asks for a little more, on validation
# data, so that the test data agree.
CONVERGED, STOP = (0.99, 0.95), (0.993, 0.98)
SETTLED, SETTLING_ROUNDS = 1.05, 4  # Within 5%, over 200 steps.
TEST_TOKENS = 16_384
SECONDS_BETWEEN_CHECKPOINTS = 30


class NotConvergedWarning(UserWarning):
    """The step budget ran out first."""


@torch.inference_mode(False)
def train(
    world: World,
    settings: Training | None = None,
    *,
    out: str | Path | None = None,
    device: str = "auto",
    **changes: object,
) -> Run:
    """Train a toy on `world` until it has converged and settled, and return the `Run`.

    Keywords set the fields of `settings`: arch, head, targets, d_model, n_layers, context,
    init_scale, head_decay, steps (a budget), batch and seed. With `out` the run is saved there, and
    the same call resumes it or, once finished, loads it. `device` is auto, cpu, cuda or mps. It
    warns if the budget runs out first.

        >>> run = train(World.standard(5), d_model=64, out="runs/five")
    """
    require_type(world, World, "a World")
    known = vars(settings or Training())
    for name in changes:
        require(name in known, f"no setting {name!r}; there are {', '.join(known)}")
    settings = validated(Training, known | changes)
    settings = Training(**describe(world, settings)["training"])
    folder, device = None if out is None else Path(out), pick_device(device)
    with storage.locked(folder) if folder else nullcontext():
        if folder:
            claim(folder, world, settings)
        if folder and (folder / MODEL).exists():
            run = load_run(folder, device)
        else:
            run = _finish(_fit(Trainer(world, settings, device), folder and folder / CHECKPOINT))
            if folder:
                run.save(folder)
        if folder and storage.holds(folder / CHECKPOINT, "checkpoint"):
            (folder / CHECKPOINT).unlink()
    if not run.training.converged:
        warnings.warn(repr(run), NotConvergedWarning, stacklevel=2)
    return run


def _meets(gap: Gap, levels: tuple[float, float]) -> bool:
    return gap.total >= levels[0] and min(gap.per_factor) >= levels[1]


def settled(curve: list[Step]) -> bool:
    """Whether the stream's effective dimension has stopped moving. It needs no factor's labels."""
    recent = [step.get("spread", math.nan) for step in curve[-1 - SETTLING_ROUNDS :]]
    return len(recent) > SETTLING_ROUNDS and all(max(recent) <= SETTLED * each for each in recent)


def finished(trainer: Trainer) -> bool:
    return _meets(trainer.gap, STOP) and settled(trainer.curve)


def _fit(trainer: Trainer, checkpoint: Path | None) -> Trainer:
    if checkpoint and checkpoint.exists():
        trainer.restore(checkpoint)
    console, saved = Console(stderr=True), time.monotonic()
    columns = (
        TextColumn("Gap closed"),
        BarColumn(20),
        TextColumn("{task.description}"),
        TimeElapsedColumn(),
    )
    shown = console.is_terminal or (console.is_jupyter and find_spec("ipywidgets"))
    with Progress(*columns, console=console, transient=True, disable=not shown) as bar:
        task = bar.add_task("", total=1)
        while trainer.step < trainer.settings.steps and not finished(trainer):
            trainer.advance()
            gap = trainer.gap
            text = f"{gap.total:.1%}, worst factor {min(gap.per_factor):.1%}, step {trainer.step:,}"
            bar.update(task, completed=max(0, gap.total), description=text)
            if checkpoint and time.monotonic() - saved > SECONDS_BETWEEN_CHECKPOINTS:
                trainer.save(checkpoint)
                saved = time.monotonic()
    return trainer


def _finish(trainer: Trainer) -> Run:
    meter = trainer.meter_on(TEST, TEST_TOKENS)
    gap = meter(trainer.model)
    record = Record(
        converged=_meets(gap, CONVERGED),
        gap_closed=gap.total,
        gap_closed_per_factor=gap.per_factor,
        steps=trainer.step,
        seconds=trainer.seconds,
        chance_loss=meter.chance_loss,
        bayes_loss=trainer.world.bayes_loss(trainer.settings.context),
        curve=trainer.curve,
        recipe=trainer.recipe(),
    )
    world, settings = trainer.world, trainer.settings
    model = build_model(world, settings, trainer.model.state_dict(), trainer.device)
    return Run(model, world, settings, record)
