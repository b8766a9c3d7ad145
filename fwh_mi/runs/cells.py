"""Running a sweep's cells, here or on Dask. A cell is keyed by all that decides its result."""

import gc
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, no_type_check

from fwh_mi import storage
from fwh_mi.backends.loading import load_model
from fwh_mi.errors import InputError
from fwh_mi.results import AxesResults, ToyResults
from fwh_mi.runs.axes_study import study_axes
from fwh_mi.runs.grids import Point
from fwh_mi.runs.toy_study import study_toy
from fwh_mi.settings import METHOD, Analysis, Training
from fwh_mi.toys.run import describe
from fwh_mi.toys.training import NotConvergedWarning, train
from fwh_mi.worlds.specs import make_world, world_from_spec

type Outcome = ToyResults | AxesResults | BaseException


class Cell(NamedTuple):
    point: Point
    config: storage.Json  # Plain data, with a user's operators inside, so no disk is shared.
    key: str

    @classmethod
    def of(cls, point: Point) -> "Cell":
        config = describe(make_world(point.toy[0]), point.toy[1]) if point.toy else point.values
        return cls(point, config, storage.fingerprint(METHOD | config))

    def path(self, out: Path) -> Path:
        return out / "cells" / f"{self.key}.json"

    def __str__(self) -> str:
        return f"{self.key}  {self.point.label()}"


def compute(config: storage.Json, folder: Path | None, device: str) -> ToyResults | AxesResults:
    if "training" not in config:
        model = load_model(config["model"], device)
        return study_axes(model, layer=config["layer"], seed=config["seed"]).results
    world, settings = world_from_spec(config["world"]), Training(**config["training"])
    with warnings.catch_warnings(action="ignore", category=NotConvergedWarning):
        run = train(world, settings, out=folder, device=device)
    return study_toy(run, Analysis(), thorough=False).results


def run_cells(
    cells: list[Cell], out: Path, device: str, scheduler: str | None, log: Callable[[str], None]
) -> dict[str, Outcome]:
    """Each key's results, or what it raised. A failed cell is tried again by the next command."""
    outcomes: dict[str, Outcome] = {
        cell.key: storage.read_json(cell.path(out), "results")
        for cell in cells
        if cell.path(out).exists()
    }
    todo = list({cell.key: cell for cell in cells if cell.key not in outcomes}.values())
    log(f"{len(outcomes)} cells finished, {len(todo)} to run")
    finished = _on_dask(todo, device, scheduler, log) if scheduler else _here(todo, device, out)
    for count, (cell, outcome) in enumerate(finished, 1):
        if isinstance(outcome, dict):
            storage.write_json(cell.path(out), "results", outcome)
            # As a later command will see it.
            outcome = storage.read_json(cell.path(out), "results")
        outcomes[cell.key] = outcome
        log(f"[{count}/{len(todo)}] {cell}: {status(outcome)}")
    return outcomes


def status(outcome: Outcome) -> str:
    return (
        str(outcome.get("status", "done")) if isinstance(outcome, dict) else f"FAILED: {outcome!r}"
    )


def _here(cells: list[Cell], device: str, out: Path) -> Iterator[tuple[Cell, Outcome]]:
    for cell in cells:
        outcome: Outcome
        try:
            outcome = compute(cell.config, cell.path(out).with_suffix(""), device)
        except Exception as error:
            outcome = error.with_traceback(None)
        gc.collect()  # A model refers to itself, and the commands seldom search for such garbage.
        yield cell, outcome


@no_type_check
def _portable(method: dict[str, int], device: str) -> Callable[..., object]:
    """A task that travels as code, so that no scheduler needs this package, and any worker that
    lacks it or has another method says so."""

    @no_type_check
    def compute_cell(config):  # noqa: ANN001, ANN202
        try:
            from fwh_mi import settings
            from fwh_mi.runs import cells
        except ImportError as error:
            raise RuntimeError(
                f"a worker cannot import fwh_mi; install it there ({error})"
            ) from None
        if method != settings.METHOD:
            raise RuntimeError(
                f"a worker has {settings.METHOD}, not {method}; install this fwh_mi there"
            )
        return cells.compute(config, None, device)

    return compute_cell


def _on_dask(
    cells: list[Cell], device: str, address: str, log: Callable[[str], None]
) -> Iterator[tuple[Cell, Outcome]]:
    try:
        from distributed import Client, as_completed
    except ImportError as error:
        raise InputError("--scheduler needs Dask; install this package's dask extra") from error
    try:
        client = Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"no Dask scheduler answers at {address}; start one, or drop --scheduler"
        ) from error
    with client:
        if cells and not client.nthreads():
            log(f"The scheduler at {address} has no workers. Waiting for one; Ctrl-C stops.")
        task = _portable(dict(METHOD), device)
        futures = {client.submit(task, cell.config, pure=False): cell for cell in cells}
        for future in as_completed(futures, loop=client.loop):
            outcome: Outcome
            try:
                outcome = future.result()
            except Exception as error:
                outcome = error
            yield futures[future], outcome
