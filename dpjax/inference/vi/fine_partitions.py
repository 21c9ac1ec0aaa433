"""Fits that start from many small clusters.

On a lattice of clusters or on parallel curves, a few splits at a time gain nothing until nearly all
are found.
"""

from collections.abc import Iterator

import numpy as np

from dpjax.inference.vi import birth_moves, merge_moves
from dpjax.inference.vi.requests import Request, SearchCoroutine
from dpjax.inference.vi.subsample import Subsample
from dpjax.kernels.row_pass.rows import Model
from dpjax.kernels.vi import cavi
from dpjax.runtime.capacity import MIN_CAPACITY, select_capacity

ASCENT_ITERATIONS = 15
# The most that optimization gains, in nats per cluster, from a partition and after one ascent.
MAX_INITIAL_GAIN, MAX_DELETION_GAIN = 4.0, 2.0


def compute_partition_bound(state: cavi.VariationalState, model: Model) -> float:
    """Compute the ELBO plus the log number of equivalent orders of the components.

    q covers one order of the sticks. Its posterior probability given the partition is that of
    size-biased sampling, Π_k n_k / Σ_{j ≥ k} n_j. The ELBO therefore understates the evidence for
    K similar components by up to log K!, which matters between fits of very different K.
    """
    counts = np.sort(np.asarray(state.stats[:, 0]))
    counts = counts[counts >= 1]
    return float(cavi.compute_elbo(state, model) + np.log(counts.cumsum() / counts).sum())


def iterate_fine_states(
    sample: Subsample, model: Model, cluster_counts: range, rng: np.random.Generator
) -> Iterator[cavi.VariationalState]:
    """Yield a farthest-point partition of ``sample`` for each capacity in ``cluster_counts``."""
    seed_labels = birth_moves.iterate_seed_labels(sample.embedding, rng, farthest=True)
    for cluster_count, labels in zip(range(1, cluster_counts.stop), seed_labels, strict=False):
        if cluster_count in cluster_counts and cluster_count == select_capacity(cluster_count):
            stats = merge_moves.sort_by_size(sample.sum_statistics(labels))
            yield cavi.create_state(stats, np.int32(len(stats)), model)


def optimize_fine_state(
    state: cavi.VariationalState, model: Model, row_count: int, threshold: float
) -> SearchCoroutine[cavi.VariationalState | None]:
    """Ascend, and delete the smallest components while ``compute_partition_bound`` increases.

    Merges are not tried, because they compare ELBOs.

    Parameters
    ----------
    state : VariationalState
        A state from ``iterate_fine_states``.
    model : Model
        The weight prior and the component model.
    row_count : int
        The number of rows that each iteration uses.
    threshold : float
        The bound that the result must exceed.

    Returns
    -------
    generator
        A coroutine that returns the best state, or None if it does not exceed ``threshold``.
    """
    best, best_bound = state, compute_partition_bound(state, model)
    if best_bound + MAX_INITIAL_GAIN * MIN_CAPACITY < threshold:
        return None
    best_bound = -np.inf
    while True:
        for _ in range(ASCENT_ITERATIONS):
            state, _ = yield Request(merge_moves.prune_components(state), row_count)
        if (bound := compute_partition_bound(state, model)) <= best_bound:
            break
        best, best_bound = merge_moves.prune_components(state), bound
        if len(best.stats) <= 2 or bound + MAX_DELETION_GAIN * len(best.stats) < threshold:
            break
        state = merge_moves.replace_statistics(best, np.asarray(best.stats)[:-2])
    return best if best_bound > threshold else None
