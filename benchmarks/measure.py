"""Timing, and the record of one comparison."""

import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple


class Result(NamedTuple):
    work: str
    value: float | None  # dpjax's, once compiled
    unit: str  # a rate, where more is better, ends in "/s"
    peer: str = ""
    peer_value: float | None = None
    compile_seconds: float | None = None  # what the first call took beyond a later one
    quality: str = ""
    failed: bool = False  # a check of correctness, not of speed

    @property
    def speedup(self) -> float | None:
        if not self.value or not self.peer_value:
            return None
        return (self.value / self.peer_value) ** (1 if self.unit.endswith("/s") else -1)


def time_call[Value](
    function: Callable[..., Value], *arguments: Any, **options: Any
) -> tuple[float, Value]:
    start = time.perf_counter()
    value = function(*arguments, **options)
    return time.perf_counter() - start, value


def time_warm_and_compilation[Value](
    function: Callable[[], Value], repeats: int = 3
) -> tuple[float, float, Value]:
    """The best of ``repeats`` later calls, and what the first call took beyond it."""
    first, value = time_call(function)
    best = min(time_call(function)[0] for _ in range(repeats))
    return best, max(first - best, 0), value


def read_peak_memory() -> float:
    """Read this process's peak resident bytes, on Linux."""
    # Unlike `getrusage`, this figure is not inherited from the parent process.
    return 1024 * float(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def time_per_step(
    run: Callable[[int], Any], base_count: int, extra_count: int, repeats: int = 3
) -> tuple[float, float]:
    """Seconds per step, with setup canceled between two run lengths; and compile seconds."""
    short_seconds, compile_seconds, _ = time_warm_and_compilation(lambda: run(base_count), repeats)
    long_seconds = min(time_call(run, base_count + extra_count)[0] for _ in range(repeats))
    return (long_seconds - short_seconds) / extra_count, compile_seconds


def run_in_new_process[Value](
    function: Callable[..., Value], *arguments: Any, cores: int | None = None
) -> Value:
    """Run ``function`` in a new process, pinned to ``cores`` cores (on Linux) if that is given."""
    allowed = os.sched_getaffinity(0) if cores else None
    if allowed:
        os.sched_setaffinity(0, sorted(allowed)[:cores])
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(function, *arguments).result()
    finally:
        if allowed:
            os.sched_setaffinity(0, allowed)
