"""Checks and timings of JAX's first device: every family, prior and method, and GPU peers."""

import os
from collections.abc import Iterator

from benchmarks.device import checks, timings
from benchmarks.device.runner import Task, run_tasks
from benchmarks.measure import Result
from benchmarks.peers.accelerated import time_peer_iteration

# Each process takes about 600 MB of a GPU for its context.
MAX_CHECK_PROCESSES = 12


def run(
    shape: list[int],
    timed_methods: list[str],
    whole_fits: bool,
    galaxy_chains: int,
    galaxy_draws: int,
    peers: list[str],
    enumerations: list[list[str]],
    comparisons: list[list[str]],
    distances: list[float],
    timeout: float,
) -> Iterator[Result]:
    # Several processes share the device's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    # The checks spend their time compiling, so they run side by side; timings run alone.
    tasks = [Task(checks.check_against_cpu, dict(workload=w, method=m)) for w, m in comparisons]
    tasks += [Task(checks.check_enumeration, dict(method=m, case=c)) for m, c in enumerations]
    tasks += [Task(checks.check_precision, dict(distance=distance)) for distance in distances]
    yield from run_tasks(tasks, min(os.cpu_count() or 1, MAX_CHECK_PROCESSES), timeout)

    tasks = [Task(timings.time_steps, dict(shape=shape, method=m)) for m in timed_methods]
    tasks.append(Task(timings.profile_whole_fit, dict(shape=shape)))
    if whole_fits:
        tasks.append(Task(timings.time_whole_fit, dict(shape=shape)))
        tasks.append(Task(timings.time_galaxy, dict(chains=galaxy_chains, draws=galaxy_draws)))
    iteration_times = []
    for result in run_tasks(tasks, 1, timeout):
        if result.work.startswith("VI iteration") and result.unit == "ms" and result.value:
            iteration_times.append(result.value)
        yield result

    os.environ["SCIPY_ARRAY_API"] = "1"  # scikit-learn requires it for CUDA tensors.
    tasks = [Task(time_peer_iteration, dict(peer=peer, shape=shape)) for peer in peers]
    for result in run_tasks(tasks, 1, timeout):
        # A peer's failure, such as running out of memory, says nothing of this device.
        yield Result(
            "VI iteration, fastest pass",
            min(iteration_times, default=None),
            "ms",
            result.work,
            result.value,
            quality=result.quality,
        )
