"""A command's output folder: one writer at a time, and no finished run or user's file lost."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from fwh_mi import storage
from fwh_mi.errors import InputError, require
from fwh_mi.geometry.subspace import Subspace
from fwh_mi.hooks.export import export
from fwh_mi.results import Tuned
from fwh_mi.runs import ledger
from fwh_mi.storage import CHECKPOINT, CONFIG, MODEL, REPORT, RESULTS


class Work(NamedTuple):
    run: Path  # For the configuration and the model.
    reports: Path  # For all else. It moves in once it holds results.json.

    @property
    def finished(self) -> bool:
        return ledger.is_whole(self.run)


@contextmanager
def run_folder(out: Path, config: Mapping[str, object], overwrite: bool) -> Iterator[Work]:
    """Where to work. `out` may hold this same run already, unfinished or finished.

    A replacement is built apart, and moves in only once it is whole.
    """
    with storage.locked(out):
        ledger.publish(out)
        storage.remove_partial_files(out)
        staging = out / ledger.STAGING
        work = Work(out, staging)
        if not storage.holds(out / CONFIG, "run"):
            for name in (CONFIG, MODEL, CHECKPOINT, REPORT, RESULTS, "figures", "subspaces"):
                require(
                    not (out / name).exists(),
                    f"{out} holds no run, and its {name} is not ours to replace; choose another "
                    "--out",
                )
        elif changed := _differences(out, config):
            advice = "choose another --out, or pass --overwrite"
            require(overwrite, f"{out} holds a run with other {', '.join(changed)}; {advice}")
            work = Work(staging, staging)
        elif overwrite and (
            storage.holds(out / RESULTS, "results") or (out / ledger.LEDGER).exists()
        ):
            work = Work(staging, staging)
        else:
            ledger.require_own_settings(out)
        if not work.finished:
            ledger.require_free(out, [REPORT, RESULTS], ledger.written(out))
            resumable = (
                work.run == staging
                and (staging / CONFIG).exists()
                and not _differences(staging, config)
            )
            if staging.exists() and not resumable:
                shutil.rmtree(staging)
        if not (work.run / CONFIG).exists():
            storage.write_json(work.run / CONFIG, "run", config)
        try:
            yield work
        except InputError:
            if not any((work.run / name).exists() for name in (MODEL, CHECKPOINT, RESULTS)):
                (work.run / CONFIG).unlink()  # Nothing was made, so a corrected command may come.
            raise
        ledger.publish(out)


@contextmanager
def sweep_folder(out: Path) -> Iterator[Path]:
    """Where to write a sweep's report, which replaces only that sweep's last one."""
    require(
        not storage.holds(out / CONFIG, "run"), f"{out} holds a run; choose another --out or name"
    )
    ledger.publish(out)
    ledger.require_free(out, [REPORT, RESULTS], ledger.written(out))
    shutil.rmtree(out / ledger.STAGING, ignore_errors=True)
    yield out / ledger.STAGING
    ledger.publish(out)


def save_subspaces(folder: Path, subspaces: Mapping[str, Subspace]) -> None:
    for name, subspace in subspaces.items():
        subspace.save(folder / f"{storage.file_stem(name)}.safetensors")


def save_steering(
    folder: Path,
    tuning: Mapping[str, Tuned],
    subspaces: Mapping[str, Mapping[str, Subspace]],
    endings: Sequence[str],
) -> None:
    """Each recommended vector, in each format."""
    for name, tuned in tuning.items():
        if (best := tuned["best"]) and best["works"]:
            for ending in endings:
                path = folder / f"{storage.file_stem(name)}.{ending}"
                export(subspaces[f"layer-{best['layer']}"][name], path, best["by"])


def _differences(folder: Path, wanted: Mapping[str, object]) -> list[str]:
    stored = storage.read_json(folder / CONFIG, "run")
    return [f"{key} settings" for key in wanted if stored.get(key) != wanted[key]]
