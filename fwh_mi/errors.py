"""The package's exceptions, and checks that raise them."""

from contextlib import suppress
from numbers import Real
from pathlib import Path
from types import UnionType

import psutil
lazy from pydantic import ValidationError


class InputError(ValueError):
    """Bad input. The message is one line that names the cause and, where there is one, the cure."""


class DivergedError(RuntimeError):
    """Training reached a loss that is not finite."""


class NoEvidenceWarning(UserWarning):
    """A direction was fitted to labels that cannot be told from chance."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_type(value: object, kind: type | UnionType, wanted: str) -> None:
    require(isinstance(value, kind), f"expected {wanted}, not a {type(value).__name__}")


def require_range(name: str, value: float, low: float, high: float) -> None:
    require_type(value, Real, f"a number for {name}")
    require(not isinstance(value, bool), f"{name} is {str(value).lower()}; give a number")
    require(low <= value <= high, f"{name} is {value}; give a value from {low:,} to {high:,}")


def require_memory(job: str, needed: float, remedy: str, limit: float | None = None) -> None:
    """Refuse a job whose estimated bytes exceed `limit`: by default, what this process may have."""
    limit = memory_limit() if limit is None else limit
    require(
        needed <= limit,
        f"{job} needs about {needed / 1e9:,.1f} GB of memory and {limit / 1e9:.1f} GB is "
        f"available; {remedy}",
    )


def memory_limit(root: Path = Path("/")) -> float:
    """The least of the machine's memory, `ulimit -v`, and a container's or a Slurm job's cap."""
    process, limits = psutil.Process(), [psutil.virtual_memory().total]
    if hasattr(psutil, "RLIMIT_AS"):
        cap = process.rlimit(psutil.RLIMIT_AS)[0]
        if cap != psutil.RLIM_INFINITY:
            limits.append(max(0, cap - process.memory_info().vms))
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for level in (group, *group.parents):  # A cap on any group above this one binds it too.
            for file in (f"{level}/memory.max", f"memory/{level}/memory.limit_in_bytes"):
                with suppress(OSError, ValueError):  # Absent, or "max".
                    limits.append(int((root / "sys/fs/cgroup" / file).read_text()))
    return min(limits)


def printable(text: object) -> str:
    """On one line, and with nothing that a terminal would act on."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def shortened(text: object, most: int) -> str:
    """Printable, and without its middle if it is too long."""
    plain = printable(text)
    return plain if len(plain) <= most else f"{plain[: most // 2]}…{plain[1 - most // 2 :]}"


def first_problem(error: ValidationError) -> str:
    """A pydantic error as one line."""
    # A misspelt key also leaves one missing, but only the first says what was typed.
    problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    where, what = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
    what = "no such key" if problem["type"] == "extra_forbidden" else what
    return f"{where}: {what}" if where else what
