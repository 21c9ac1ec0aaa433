"""Splits the time of a call into host work, compilation, transfers and kernels, on any device.

Every transfer and compiled call is made explicit and awaited, so the total is somewhat above that
of a call without the profiler. Host work is the time in which no thread does anything else.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import jax
import numpy as np

from dpjax.runtime import compilation

# Time in which threads are in several phases counts for the first of them.
PHASES = ("compilation", "kernels", "transfers", "host work")


@dataclass
class Profile:
    """The seconds of each phase, the bytes of each transfer, and the waits for the device."""

    seconds: dict[str, float] = field(default_factory=dict)
    bytes_to_device: list[int] = field(default_factory=list)
    bytes_to_host: list[int] = field(default_factory=list)
    synchronization_count: int = 0


@contextmanager
def profile_call() -> Iterator[Profile]:
    """Profile the calls of dpjax in the block. ``Profile.seconds`` is set when it ends."""
    profile, state, lock = Profile(), threading.local(), threading.Lock()
    intervals: list[tuple[str, float, float]] = []
    device_put, wait, get_executable = (
        jax.device_put,
        jax.block_until_ready,
        compilation.get_executable,
    )

    def time_phase(phase: str, function: Callable[[], Any]) -> Any:
        if getattr(state, "is_timing", False):
            return function()
        start, state.is_timing = time.perf_counter(), True
        try:
            return wait(function())
        finally:
            state.is_timing = False
            intervals.append((phase, start, time.perf_counter()))

    def list_sizes(tree: Any, array_type: type[Any]) -> list[int]:
        leaves: list[Any] = jax.tree.leaves(tree)
        return [leaf.nbytes for leaf in leaves if isinstance(leaf, array_type)]

    def count_synchronization() -> None:
        with lock:
            profile.synchronization_count += getattr(state, "has_pending_call", False)
        state.has_pending_call = False

    def put_arrays(tree: Any, *arguments: Any, **options: Any) -> Any:
        profile.bytes_to_device.extend(list_sizes(tree, np.ndarray))
        return time_phase("transfers", lambda: device_put(tree, *arguments, **options))

    def wrap_fetch(fetch: Callable[..., Any], takes_tree: bool) -> Callable[..., Any]:
        def fetch_arrays(value: Any, *arguments: Any, **options: Any) -> Any:
            is_fetch = takes_tree or isinstance(value, jax.Array)
            if not is_fetch or getattr(state, "is_timing", False):
                return fetch(value, *arguments, **options)
            count_synchronization()
            profile.bytes_to_host.extend(list_sizes(value, jax.Array))
            return time_phase("transfers", lambda: fetch(value, *arguments, **options))

        return fetch_arrays

    def wait_for_arrays(tree: Any) -> Any:
        count_synchronization()
        return wait(tree)

    def get_timed_executable(*arguments: Any) -> compilation.Executable:
        start = time.perf_counter()
        executable = get_executable(*arguments)
        # A lookup in memory takes microseconds, and is host work.
        if (end := time.perf_counter()) - start > 1e-3:
            intervals.append(("compilation", start, end))

        def call_timed(*leaves: Any) -> list[jax.Array]:
            on_device = put_arrays(leaves)
            state.has_pending_call = True
            return time_phase("kernels", lambda: executable.call(*on_device))

        return executable._replace(call=call_timed)

    with ExitStack() as stack:
        for module, name, replacement in [
            (compilation, "get_executable", get_timed_executable),
            (jax, "device_put", put_arrays),
            (jax, "block_until_ready", wait_for_arrays),
            (jax, "device_get", wrap_fetch(jax.device_get, True)),
            (np, "asarray", wrap_fetch(np.asarray, False)),
            (np, "array", wrap_fetch(np.array, False)),
        ]:
            stack.enter_context(mock.patch.object(module, name, replacement))
        start = time.perf_counter()
        yield profile
        intervals.append(("host work", start, time.perf_counter()))
    profile.seconds = attribute_seconds(intervals)


def attribute_seconds(intervals: list[tuple[str, float, float]]) -> dict[str, float]:
    """Divide the union of the (phase, start, end) intervals among ``PHASES``."""
    events = [(start, 1, phase) for phase, start, _ in intervals]
    events += [(end, -1, phase) for phase, _, end in intervals]
    seconds, depths, previous = dict.fromkeys(PHASES, 0.0), dict.fromkeys(PHASES, 0), 0.0
    for now, change, phase in sorted(events):
        if active := [name for name in PHASES if depths[name]]:
            seconds[active[0]] += now - previous
        depths[phase], previous = depths[phase] + change, now
    return seconds
