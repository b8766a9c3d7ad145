"""Versioned JSON and safetensors files, written atomically."""

import hashlib
import json
import math
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

lazy from filelock import FileLock, Timeout
lazy from safetensors import SafetensorError, safe_open
lazy from safetensors.torch import save
lazy from torch import Tensor

from fwh_mi.errors import InputError, require

FORMAT_VERSION = 3
CONFIG, MODEL, CHECKPOINT = "config.json", "model.safetensors", "checkpoint.safetensors"
RESULTS, REPORT, LOCK = "results.json", "report.html", ".fwh_mi.lock"
type Json = Any  # Whatever a file turns out to hold.


def fingerprint(content: Json) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]


def file_stem(name: str) -> str:
    """A plain name as it is; any other made safe on every file system, and kept distinct."""
    safe = re.sub(r"[^\w\-]", "_", name, flags=re.ASCII)[:80]
    reserved = re.fullmatch(r"(?i)con|prn|aux|nul|com\d|lpt\d|", safe)
    return safe if safe == name and not reserved else f"{safe}-{fingerprint(name)[:6]}"


def slug(heading: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", heading.lower()).strip("-")


def stamp(folder: str) -> str | None:
    """Changes when a local folder's files do, so that a retrained model is a new study."""
    path = Path(folder).expanduser()
    files = sorted(file for file in path.iterdir() if file.is_file()) if path.is_dir() else []
    return fingerprint([(f.name, f.stat().st_mtime_ns) for f in files]) if files else None


def require_writable(folder: Path) -> None:
    """Without creating anything."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    require(
        existing.is_dir() and os.access(existing, os.W_OK),
        f"cannot write to {folder}: {existing} is not a writable folder; choose another --out",
    )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One process at a time. The lock is the system's, so it ends however the process does."""

    require_writable(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = FileLock(folder.resolve() / LOCK, timeout=0, is_singleton=True).acquire()
    except Timeout as error:
        raise InputError(
            f"another command is using {folder}; wait, or choose another --out"
        ) from error
    except OSError as error:
        raise InputError(
            f"cannot write to {folder}: {error.strerror}; choose another --out"
        ) from error
    with held:
        yield


def write_bytes(path: Path, data: bytes) -> None:
    """The file holds all of `data` or what it held before, whatever happens midway."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def remove_partial_files(folder: Path) -> None:
    """What `write_bytes` leaves if it is killed."""
    for partial in folder.glob(f".{'[0-9a-f]' * 32}.partial"):
        partial.unlink()


def write_json(path: Path, kind: str, content: Mapping[str, object]) -> None:
    write_bytes(path, (json.dumps(_stamped(kind, content), indent=1) + "\n").encode())


def read_json(path: Path, kind: str) -> Json:
    with reading(path, kind):
        return _unstamped(path, kind, json.loads(path.read_bytes()))


def holds(path: Path, kind: str) -> bool:
    """Whether this is a file of ours, of that kind, in any format."""

    with suppress(OSError, ValueError, AttributeError, SafetensorError):
        if path.suffix == ".json":
            return json.loads(path.read_bytes()).get("fwh_mi") == kind
        with safe_open(path, "np") as file:
            return file.metadata().get("fwh_mi") == kind
    return False


def require_replaceable(path: Path, kind: str, ours: bool | None = None) -> None:
    """Refuse to write over a file of another kind, such as a model's weights."""
    require(
        not path.is_file()
        or not path.stat().st_size
        or (holds(path, kind) if ours is None else ours),
        f"{path} is not a {kind} file, so it is kept; choose another name",
    )


def write_tensors(
    path: Path, kind: str, tensors: Mapping[str, Tensor], metadata: Mapping[str, object]
) -> None:
    """Metadata that is not text is stored as JSON."""

    header = {
        key: value if isinstance(value, str) else json.dumps(value)
        for key, value in _stamped(kind, metadata).items()
    }
    plain = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    write_bytes(path, save(plain, header))


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, str]]:

    with reading(path, kind, SafetensorError), safe_open(path, "pt") as file:
        metadata = _unstamped(path, kind, file.metadata() or {})
        return {name: file.get_tensor(name).clone() for name in file.keys()}, metadata  # noqa: SIM118


@contextmanager
def reading(path: Path, kind: str, *also: type[Exception]) -> Iterator[None]:
    """Turn what a missing, cut or foreign file raises into one line that names it."""
    damage: tuple[type[Exception], ...] = (ValueError, KeyError, TypeError, RuntimeError, *also)
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or 'no such file'}") from error
    except damage as error:
        cause = " ".join(str(error).split())[:120]
        raise InputError(f"{path} is damaged or is not a {kind} file ({cause})") from error


def _stamped(kind: str, content: Mapping[str, object]) -> Json:
    return {"fwh_mi": kind, "format_version": FORMAT_VERSION, **_without_nan(dict(content))}


def _unstamped(path: Path, kind: str, content: Json) -> Json:
    require(
        isinstance(content, dict) and content.get("fwh_mi") == kind,
        f"{path} is not a {kind} file of fwh_mi",
    )
    version = int(content["format_version"])
    require(
        version <= FORMAT_VERSION,
        f"{path} has format {version} and this fwh_mi reads up to {FORMAT_VERSION}; upgrade fwh_mi",
    )
    if version == 1 and kind == "run" and "training" in content:  # It lacked two settings.
        content["training"] = content["training"] | {"arch": "transformer", "head_decay": None}
    return {key: value for key, value in content.items() if key not in ("fwh_mi", "format_version")}


def _without_nan(value: object) -> Json:
    """JSON has no NaN, so a figure that is undefined is stored as null."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
