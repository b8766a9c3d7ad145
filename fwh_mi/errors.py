"""The package's exceptions, and checks that raise them."""

from numbers import Real
from typing import TYPE_CHECKING, Any

import psutil

if TYPE_CHECKING:
    from pydantic import ValidationError


class InputError(ValueError):
    """Bad input. The message is one line that names the cause and, where there is one, the cure."""


class DivergedError(RuntimeError):
    """Training reached a loss that is not finite."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_type(value: object, kind: Any, wanted: str) -> None:
    require(isinstance(value, kind), f"expected {wanted}, not a {type(value).__name__}")


def require_range(name: str, value: float, low: float, high: float) -> None:
    require_type(value, Real, f"a number for {name}")
    require(low <= value <= high, f"{name} is {value}; give a value from {low:,} to {high:,}")


def require_memory(job: str, needed: float, remedy: str) -> None:
    """Refuse a job whose estimated bytes exceed the machine's memory or the process's cap."""
    process, limit = psutil.Process(), psutil.virtual_memory().total
    if hasattr(psutil, "RLIMIT_AS"):
        cap = process.rlimit(psutil.RLIMIT_AS)[0]
        if cap != psutil.RLIM_INFINITY:
            limit = min(limit, max(0, cap - process.memory_info().vms))
    require(
        needed <= limit,
        f"{job} needs about {needed / 1e9:,.1f} GB of memory and {limit / 1e9:.1f} GB is "
        f"available; {remedy}",
    )


def printable(text: object) -> str:
    """On one line, and with nothing that a terminal would act on."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def shortened(text: object, most: int) -> str:
    """Printable, and without its middle if it is too long."""
    plain = printable(text)
    return plain if len(plain) <= most else f"{plain[: most // 2]}…{plain[1 - most // 2 :]}"


def first_problem(error: "ValidationError") -> str:
    """A pydantic error as one line."""
    problem = error.errors()[0]
    where, what = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
    return f"{where}: {what}" if where else what
