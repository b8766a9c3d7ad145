"""Moving a command's files into a folder, so that it replaces only what it wrote itself.

Files are made in `STAGING`, and move in once `results.json` is among them. The folder's ledger
holds the hash of each, so a file that a user has added or changed is never taken for ours.
"""

import hashlib
import html
import re
import shutil
from contextlib import suppress
from pathlib import Path

from fwh_mi import storage
from fwh_mi.errors import require
from fwh_mi.storage import CHECKPOINT, CONFIG, MODEL, REPORT, RESULTS

LEDGER, STAGING, MOVING = ".fwh_mi.json", ".fwh_mi.staging", ".fwh_mi.moving"
TRAINED = {CONFIG: "run", MODEL: "model", CHECKPOINT: "checkpoint"}
_OUR_PAGE = "td.short { white-space: nowrap; }"


def publish(out: Path) -> None:
    """Safe to repeat, so a command that was killed midway is completed by the next."""
    staging, moving = out / STAGING, out / MOVING
    if (staging / RESULTS).exists() and not moving.exists():
        new, old = [name for name in _files(staging) if name != LEDGER], written(out)
        _record(out, old, _ledger(out).get("run"))
        if CONFIG in new:  # Another run, so the model goes too.
            old += [name for name, kind in TRAINED.items() if storage.holds(out / name, kind)]
        require_free(out, new, old)
        _record(
            staging,
            [name for name in new if name not in TRAINED],
            _settings(staging) or _settings(out),
        )
        for name in sorted(old, key=lambda name: name != RESULTS):
            (out / name).unlink()
            for folder in Path(name).parents[:-1]:
                with suppress(OSError):  # It stays while anything is in it.
                    (out / folder).rmdir()
        staging.replace(moving)
    if moving.exists():
        left = sorted(_files(moving), key=lambda name: (name != LEDGER, name == RESULTS))
        require_free(out, left, [LEDGER])
        for name in left:
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (moving / name).replace(out / name)
        shutil.rmtree(moving)


def is_whole(out: Path) -> bool:
    """Whether a finished run is here, with every file as it was written."""
    files = _ledger(out).get("files", {})
    return RESULTS in files and files.keys() == set(written(out))


def require_own_settings(out: Path) -> None:
    require(
        _ledger(out).get("run") in (None, _settings(out)),
        f"{out / CONFIG} was changed after these results were made; pass --overwrite to run again",
    )


def _ledger(out: Path) -> storage.Json:
    return storage.read_json(out / LEDGER, "ledger") if (out / LEDGER).exists() else {}


def _settings(folder: Path) -> str | None:
    if not storage.holds(folder / CONFIG, "run"):
        return None
    return storage.fingerprint(storage.read_json(folder / CONFIG, "run"))


def require_free(out: Path, names: list[str], ours: list[str]) -> None:
    for name in set(names) - set(ours):
        blocked = [out / folder for folder in Path(name).parents if (out / folder).is_file()]
        for path in blocked + [out / name] * ((out / name).exists() or (out / name).is_symlink()):
            require(
                False, f"{path} is not as fwh_mi wrote it, so it is kept; move it and run again"
            )


def written(out: Path) -> list[str]:
    """The reports, figures and subspaces here that a command wrote, and no one has changed."""
    if not (out / LEDGER).exists():
        return [name for name in _named_by_results(out) if (out / name).is_file()]
    hashes = storage.read_json(out / LEDGER, "ledger")["files"]
    inside = [name for name in hashes if ".." not in Path(name).parts and not Path(name).anchor]
    return [n for n in inside if (out / n).is_file() and _hash(out / n) == hashes[n]]


def _named_by_results(out: Path) -> list[str]:
    """Format 1 kept no ledger, but its results name the subspaces and its page the figures."""
    kind = next((k for k in ("results", "sweep") if storage.holds(out / RESULTS, k)), None)
    if kind is None:
        return []
    results, names = storage.read_json(out / RESULTS, kind), [RESULTS]
    layers = [f"layer-{depth['layer']}/" for depth in results.get("by_layer", [])]
    for factor in results.get("axes") or results.get("world", {}).get("factors", []):
        names += [f"subspaces/{at}{storage.file_stem(factor)}.safetensors" for at in ["", *layers]]
    page = (out / REPORT).read_text("utf-8", "replace") if (out / REPORT).is_file() else ""
    if _OUR_PAGE in page:
        stems = [storage.slug(html.unescape(h)) for h in re.findall('<img alt="([^"]*)"', page)]
        names += [REPORT, *(f"figures/{stem}.{end}" for stem in stems for end in ("png", "pdf"))]
    return names


def _record(folder: Path, names: list[str], run: str | None) -> None:
    files = {name: _hash(folder / name) for name in names}
    storage.write_json(folder / LEDGER, "ledger", {"files": files, "run": run})


def _files(folder: Path) -> list[str]:
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != storage.LOCK)
    return [path.relative_to(folder).as_posix() for path in files if path.suffix != ".partial"]


def _hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
