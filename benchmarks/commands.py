"""The commands as users run them, from a cold start."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil

from benchmarks.timing import Rows, Timing, versus

WHOLE = (
    "toy --factors 3",
    "toy --factors 5",
    "toy --factors 7",
    "toy --factors 8",
    "toy --factors 16",
    "gpt2_axes --layer 9",
    "gpt2_axes --layer all",
)


def start_up() -> Rows:
    def best(code: int, *arguments: str) -> Timing:
        return min(_python(code, *arguments) for _ in range(5))

    torch = best(0, "-c", "import torch")
    for code, command in ((0, "toy --help"), (0, "gpt2_axes --help"), (2, "toy --factors 0")):
        ours = best(code, "-m", *f"fwh_mi.{command}".split())
        yield versus(f"`{command}`", "`import torch`", ours, torch)


def whole() -> Rows:
    for command in WHOLE:
        with tempfile.TemporaryDirectory() as out:
            run = _python(0, "-m", *f"fwh_mi.{command}".split(), "--out", out, "--device", "cpu")
        yield [f"`{command}`", f"{run.seconds:.0f} s", f"{run.peak / 1e9:.1f} GB"]


def _python(code: int, *arguments: str) -> Timing:
    start, peak, quiet = time.perf_counter(), 0, subprocess.DEVNULL
    with psutil.Popen([sys.executable, *arguments], stdout=quiet, stderr=quiet) as child:
        while child.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, child.memory_info().rss)
            time.sleep(0.01)
    assert child.returncode == code, f"python {' '.join(arguments)} exited {child.returncode}"
    return Timing(time.perf_counter() - start, peak, None)
