"""The commands as users run them, from a cold start."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil

from benchmarks.timing import Rows, Timing, versus

WHOLE = (
    "toy --factors 5",
    "toy --factors 7",
    "toy --factors 16",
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
        run = _command(command)
        yield [f"`{command}`", f"{run.seconds:.0f} s", f"{run.peak / 1e9:.1f} GB"]


def release(folder: str) -> Rows:
    """Beside the same commands in `folder`, which holds the source of an earlier release."""
    for command in (*(f"toy --factors 8 --seed {n}" for n in range(3)), "gpt2_axes --layer 9"):
        yield versus(f"`{command}`", "that release", _command(command), _command(command, folder))


def busy() -> Rows:
    for command in ("toy --factors 3", "gpt2_axes --model EleutherAI/pythia-70m"):
        alone = _command(command).seconds
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
            try:
                shared = _command(command).seconds
            finally:
                spinner.kill()
        yield [
            f"`{command}`",
            f"{alone:.0f} s",
            f"{shared:.0f} s beside a busy core",
            f"{shared / alone:.1f}x",
        ]


def _command(command: str, folder: str | None = None) -> Timing:
    with tempfile.TemporaryDirectory() as out:
        arguments = *f"fwh_mi.{command}".split(), "--out", out, "--device", "cpu"
        return _python(0, "-m", *arguments, folder=folder)


def _python(code: int, *arguments: str, folder: str | None = None) -> Timing:
    start, peak, quiet = time.perf_counter(), 0, subprocess.DEVNULL
    with psutil.Popen(
        [sys.executable, *arguments], stdout=quiet, stderr=quiet, cwd=folder
    ) as child:
        while child.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, child.memory_info().rss)
            time.sleep(0.01)
    assert child.returncode == code, f"python {' '.join(arguments)} exited {child.returncode}"
    return Timing(time.perf_counter() - start, peak, None)
