"""Many small data sets in one call, compared with loops over scikit-learn and over ``fit``."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import dpjax
from benchmarks.measure import Result, time_call, time_warm_and_compilation
from benchmarks.peers import scikit
from benchmarks.reference.synthetic import simulate_gaussian_clusters

HELD_OUT, PEER_COMPONENTS = 500, 10


def run(
    sets: int, rows: list[int], columns: int, clusters: list[int], peer_sets: int, sampled_sets: int
) -> Iterator[Result]:
    """``rows`` and ``clusters`` are ranges. Loops are timed on ``peer_sets``, and scaled up."""
    rng = np.random.default_rng(0)
    sizes, counts = (rng.integers(low, high + 1, sets).tolist() for low, high in (rows, clusters))
    datasets = [
        simulate_gaussian_clusters(sizes[i] + HELD_OUT, columns, counts[i], i)[0]
        for i in range(sets)
    ]
    train, test = [x[HELD_OUT:] for x in datasets], [x[:HELD_OUT] for x in datasets]
    events: list[str] = []

    def record_event(event: str, duration_secs: float, **kwargs: str | int) -> None:
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)

    def count_compilations() -> int:
        """Compiled since the last call."""
        count = sum(name.endswith("jaxpr_to_mlir_module_duration") for name in events)
        events.clear()
        return count

    def fit_with_labels() -> list[dpjax.Posterior]:
        posteriors = dpjax.fit_many(train, method="vi")
        _ = [posterior.labels for posterior in posteriors]
        return posteriors

    seconds, compile_seconds, posteriors = time_warm_and_compilation(fit_with_labels)
    compiled, peer_indices = count_compilations(), range(peer_sets)
    scikit.fit(train[0], PEER_COMPONENTS)
    peer, fitted = time_call(lambda: [scikit.fit(train[i], PEER_COMPONENTS) for i in peer_indices])

    def compute_densities(posteriors: list[Any]) -> np.ndarray:
        return np.array([posteriors[i].log_density(test[i]).mean() for i in peer_indices])

    dpjax_value = compute_densities(posteriors)
    density_gain = dpjax_value - [
        scikit.compute_log_density(fitted[i], test[i]).mean() for i in peer_indices
    ]
    error = density_gain.std(ddof=1) / peer_sets**0.5
    yield Result(
        f"VI with labels on {sets:,} data sets of {rows[0]} to {rows[1]} rows, d {columns}",
        seconds,
        "s",
        f"scikit-learn, cap {PEER_COMPONENTS}, timed on {peer_sets}",
        peer * sets / peer_sets,
        compile_seconds,
        f"held-out density {density_gain.mean():+.3f} ± {error:.3f} nats per row; "
        f"{compiled} compiled functions",
        failed=bool(density_gain.mean() < 0),
    )

    fresh = dpjax.fit_many(train[:peer_sets], method="vi")
    scoring_seconds = time_call(compute_densities, fresh)[0] / peer_sets
    yield Result(
        "log_density of one result",
        scoring_seconds,
        "s",
        quality=f"{count_compilations()} compiled functions",
    )
    labeling_seconds = time_call(lambda: [posterior.labels for posterior in fresh])[0] / peer_sets
    yield Result(
        "labels of one result",
        labeling_seconds,
        "s",
        quality=f"{count_compilations()} compiled functions",
    )

    # Cut to one size, so that the loop over `fit` compiles once.
    truncated = [x[: rows[0]] for x in train[:sampled_sets]]
    dpjax.fit(truncated[0]), dpjax.fit_many(truncated[:2])
    loop, loop_results = time_call(lambda: [dpjax.fit(x) for x in truncated])
    seconds, sampled = time_call(dpjax.fit_many, truncated)
    passed = [sum(posterior.converged for posterior in each) for each in (sampled, loop_results)]
    quality = f"{passed[0]} converged; in the loop, {passed[1]}"
    description = f"Slice sampling of {sampled_sets} data sets of {rows[0]} rows"
    yield Result(description, seconds, "s", "a loop over fit", loop, quality=quality)
