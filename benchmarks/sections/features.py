"""Whether default fits recover four overlapping patterns, on fresh data, and how fast."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import dpjax
from benchmarks.measure import Result, time_call
from benchmarks.reference.patterns import generate_images, has_recovered_patterns

FIRST_SEED = 1000


def run(fits: list[dict[str, Any]]) -> Iterator[Result]:
    for fit in fits:
        yield _measure_recovery(**fit)


def _measure_recovery(rows: int, sets: int, **options: Any) -> Result:
    """``options`` go to ``fit_features``. The first set is fitted twice, to time compilation."""
    first = time_call(dpjax.fit_features, generate_images(rows, FIRST_SEED)[0], **options)[0]
    times, recovered_count, converged = [], 0, 0
    for seed in range(FIRST_SEED, FIRST_SEED + sets):
        x, z = generate_images(rows, seed)
        seconds, posterior = time_call(dpjax.fit_features, x, **options)
        times.append(seconds)
        recovered_count += has_recovered_patterns(posterior.features, posterior.assignments, z)
        converged += posterior.converged
    return Result(
        ", ".join([f"Latent features, n {rows:,}", *(f"{k} {v}" for k, v in options.items())]),
        float(np.median(times)),
        "s",
        compile_seconds=max(first - times[0], 0),
        quality=f"{recovered_count} of {sets} recovered; {converged} converged",
        failed=bool(recovered_count < 0.9 * sets),
    )
