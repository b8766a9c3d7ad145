"""Time and peak memory of one job, in a process of its own."""

import ctypes
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from typing import Any, NamedTuple

import psutil

Job = Callable[[], Any]
Rows = Iterator[list[str]]


class Timing(NamedTuple):
    seconds: float
    peak: float  # Bytes of resident memory above what was held at the start.
    value: Any


def timed(job: Job) -> Timing:
    with suppress(OSError, AttributeError, TypeError):  # Freed memory would hide the job's own.
        ctypes.CDLL(None).malloc_trim(0)
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.02):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    value = job()
    seconds = time.perf_counter() - start
    done.set()
    return Timing(seconds, max(*sizes, process.memory_info().rss) - sizes[0], value)


def apart(prepare: Callable[..., Job], *arguments: Any) -> Timing:
    """Time the job that `prepare` returns. A fresh process has no warm caches or spare memory."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_prepare_and_time, prepare, arguments).result()


def versus(job: str, peer: str, ours: Timing, theirs: Timing, capped: bool = False) -> list[str]:
    """A capped peer was stopped before it finished, so the ratio is a lower bound."""
    bound, ratio = "> " * capped, theirs.seconds / ours.seconds
    seconds = f"{ours.seconds:.3g} s", f"{bound}{theirs.seconds:.3g} s"
    memory = f"{ours.peak / 1e6:,.0f} / {theirs.peak / 1e6:,.0f}"
    return [job, peer, *seconds, f"{bound}{ratio:.1f}x", memory]


def _prepare_and_time(prepare: Callable[..., Job], arguments: tuple[Any, ...]) -> Timing:
    warnings.simplefilter("ignore")
    return timed(prepare(*arguments))
