"""What the three commands share: flags in, one line and an exit code out."""

import ctypes
import gc
import io
import os
import platform
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr

import tyro

from fwh_mi.errors import DivergedError, InputError, printable

BAD_INPUT, NOT_CONVERGED, INTERRUPTED = 2, 3, 130
# Read as torch loads. A thread that spins for as long as it does by default keeps the one that it
# waits for off the only free core.
BRIEF_SPINNING = {"GOMP_SPINCOUNT": "3000", "KMP_BLOCKTIME": "1"}
# glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD. By default it hands a freed tensor's pages back,
# and the next tensor waits for fresh ones. An old glibc refuses the last, and keeps the one before.
REUSE_MEMORY = ((-1, 2**29), (-3, 2**25), (-3, 2**26))


def run[Flags](
    name: str, flags: type[Flags], command: Callable[[Flags], int], argv: Sequence[str] | None
) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows pipes cannot hold every character.
        sys.stdout.reconfigure(errors="replace")
    tune_process()
    try:
        return command(_parse(name, flags, argv))
    except KeyboardInterrupt:
        return _fail("interrupted; the same command goes on from here", INTERRUPTED)
    except DivergedError as error:
        return _fail(error, NOT_CONVERGED)
    except (InputError, OSError) as error:
        return _fail(error, BAD_INPUT)


def tune_process() -> None:
    """Savings that a command may make, as it has the process to itself, and a library may not."""
    for variable, value in BRIEF_SPINNING.items():
        os.environ.setdefault(variable, value)
    # A full search for garbage walks all that torch and transformers import, so make it rare.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    if platform.libc_ver()[0] == "glibc":
        for option, size in REUSE_MEMORY:
            ctypes.CDLL(None).mallopt(option, size)


def _parse[Flags](name: str, flags: type[Flags], argv: Sequence[str] | None) -> Flags:
    style = (tyro.conf.OmitArgPrefixes, tyro.conf.FlagCreatePairsOff, tyro.conf.UseAppendAction)
    try:
        with redirect_stderr(io.StringIO()) as complaint:
            return tyro.cli(flags, prog=f"python -m fwh_mi.{name}", args=argv, config=style)
    except SystemExit as stop:
        if not stop.code:
            raise
        # tyro draws its complaint as a titled box; the first panel holds the cause.
        panel = re.split(r"[╰─]{20,}", complaint.getvalue().strip().partition("\n")[2])[0]
        raise InputError(" ".join(re.sub(r"\x1b\[[\d;]*m|[│─]", "", panel).split())) from None


def _fail(cause: object, code: int) -> int:
    print(f"error: {printable(cause)}", file=sys.stderr)
    return code
