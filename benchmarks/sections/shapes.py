"""The memory of one process that fits tables of many different shapes."""

import gc
import itertools
from collections.abc import Iterator
from pathlib import Path

import psutil

import dpjax
from benchmarks.measure import Result
from benchmarks.reference.synthetic import simulate_gaussian_clusters
from dpjax.runtime import compilation

# Growth after the cache has filled, as a fraction of the growth per shape while it fills.
MAX_RELATIVE_GROWTH = 0.25


def _measure_process() -> tuple[int, int]:
    """Resident bytes and memory maps, on Linux."""
    gc.collect()
    return psutil.Process().memory_info().rss, Path("/proc/self/maps").read_bytes().count(b"\n")


def run(shapes: int, max_executables: int | None = None) -> Iterator[Result]:
    """``max_executables`` replaces the default limit, so that a short run reaches it."""
    limit = compilation.MAX_LOADED_EXECUTABLES = (
        max_executables or compilation.MAX_LOADED_EXECUTABLES
    )
    compilation.MAX_RETAINED_TRACES = 2 * limit
    # Each pair of a column count and a truncation compiles a function of its own.
    pairs = itertools.product(range(4, 4 + shapes), range(2, 12))
    measurements = []
    for truncation, column_count in itertools.islice(pairs, shapes):
        x, _ = simulate_gaussian_clusters(200, column_count, 2, seed=truncation)
        method = dpjax.VI(truncation, moves=False, max_iter=2)
        dpjax.fit(x, family=dpjax.families.DiagonalGaussian(), method=method, chains=1)
        measurements.append(_measure_process())
    first, full, middle, last = (measurements[i] for i in (0, limit - 1, shapes // 2, -1))
    for index, (name, unit, scale) in enumerate(
        [("Memory", "MB", 1e6), ("Memory maps", "maps", 1)]
    ):
        filling = (full[index] - first[index]) / (limit - 1) / scale
        later = (last[index] - middle[index]) / (shapes - 1 - shapes // 2) / scale
        yield Result(
            f"{name} after {shapes:,} shapes",
            last[index] / scale,
            unit,
            quality=f"{filling:+.1f} for each of the first {limit}, and {later:+.1f} for each in "
            "the second half",
            failed=later > MAX_RELATIVE_GROWTH * filling,
        )
