"""A command's output folder: one writer at a time, and no finished run lost."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fwh_mi import storage
from fwh_mi.errors import InputError, require

CONFIG, RESULTS, STAGING = "config.json", "results.json", ".replacement"
# In the order in which a replacement moves in. results.json marks a run as finished.
OWNED = (
    *(CONFIG, "checkpoint.safetensors", "model.safetensors"),
    *("subspaces", "figures", "report.html", RESULTS),
)


@contextmanager
def run_folder(out: Path, config: Mapping[str, Any], overwrite: bool) -> Iterator[Path]:
    """The folder to work in. It may hold this same run already, unfinished or finished.

    A replacement is built apart, and moves in only once it is whole.
    """
    with storage.locked(out):
        _move_in(out)
        for folder in (out, out / "figures", out / "subspaces"):
            storage.remove_partial_files(folder)
        taken = any((out / name).exists() for name in OWNED)
        work = out
        resumable = _is_same_run(out, config) and not (out / RESULTS).exists()
        if taken and overwrite and not resumable:
            work = out / STAGING
            if work.exists() and not _is_same_run(work, config):
                shutil.rmtree(work)
        elif taken:
            advice = "choose another --out, or pass --overwrite"
            require(
                (out / CONFIG).exists(), f"{out} holds files that a run would replace; {advice}"
            )
            changed = _differences(storage.read_json(out / CONFIG, "run"), config)
            require(not changed, f"{out} holds a run with other {', '.join(changed)}; {advice}")
        if not (work / CONFIG).exists():
            storage.write_json(work / CONFIG, "run", config)
        try:
            yield work
        except InputError:
            if [path.name for path in work.iterdir() if path.name in OWNED] == [CONFIG]:
                # Nothing was made, so the corrected command may come here.
                (work / CONFIG).unlink()
            raise
        _move_in(out)


def finished_results(folder: Path) -> dict[str, Any] | None:
    return storage.read_json(folder / RESULTS, "results") if (folder / RESULTS).exists() else None


def save_subspaces(folder: Path, subspaces: Mapping[str, Any]) -> None:
    for name, subspace in subspaces.items():
        subspace.save(folder / f"{storage.file_stem(name)}.safetensors")


def _is_same_run(folder: Path, config: Mapping[str, Any]) -> bool:
    try:
        return not _differences(storage.read_json(folder / CONFIG, "run"), config)
    except InputError:
        return False


def _differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    return [f"{key} settings" for key in wanted if stored.get(key) != wanted[key]]


def _move_in(out: Path) -> None:
    """Safe to repeat, so a command that was killed midway is completed by the next."""
    staging = out / STAGING
    if not (staging / RESULTS).exists():
        return
    if (staging / CONFIG).exists():
        for name in reversed(OWNED):
            if (out / name).is_dir():
                shutil.rmtree(out / name)
            (out / name).unlink(missing_ok=True)
    for name in OWNED:
        if (staging / name).exists():
            (staging / name).replace(out / name)
    shutil.rmtree(staging)
