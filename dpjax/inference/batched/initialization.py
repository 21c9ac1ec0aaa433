"""Nearest-seed partitions of all data sets of a batch."""

from collections.abc import Iterator
from itertools import count, islice

import numpy as np

from dpjax.inference.batched.batch import Batch

# Restarts cycle through these. The first uses the farthest rows, which finds small clusters.
INITIAL_CLUSTER_COUNTS = (16, 12, 8, 4)


def get_max_components(batch: Batch) -> int:
    """Get the maximum number of components that the prior allows."""
    return int(batch.problems[0].model.prior.max_components)


def compute_max_seed_counts(batch: Batch) -> np.ndarray:
    """Compute each data set's seed limit, which leaves enough rows to estimate covariances."""
    return np.clip(batch.row_counts // (batch.columns + 2), 1, get_max_components(batch))


def iterate_seed_labels(batch: Batch, rng: np.random.Generator | None) -> Iterator[np.ndarray]:
    """Run ``birth_moves.iterate_seed_labels`` on every data set.

    All data sets use the same random numbers, so that no result depends on the index in the batch.

    Parameters
    ----------
    batch : Batch
        The data sets.
    rng : numpy.random.Generator or None
        Draws k-means++ seeds. With None, each seed is the farthest row.

    Yields
    ------
    numpy.ndarray of shape (dataset_count, padded_row_count)
        The index of each row's nearest seed, after each new seed.
    """
    row_counts, max_seed_counts = batch.row_counts, compute_max_seed_counts(batch)
    dataset_indices, max_row_count = np.arange(len(row_counts)), row_counts.max()
    labels = np.zeros((len(row_counts), batch.padded_row_count), np.int16)
    embeddings = batch.embeddings[..., :max_row_count].swapaxes(0, 1).copy()
    is_row = np.arange(max_row_count) < row_counts[:, None]
    distance = np.where(is_row, np.float32(np.inf), np.float32(0))
    seed = (row_counts * (rng.uniform() if rng else 0)).astype(int)
    for seed_index in count():
        seed_distance = np.zeros_like(distance)
        seed_distance[seed_index >= max_seed_counts] = np.inf
        for x in embeddings:
            seed_distance += np.square(x - x[dataset_indices, seed, None])
        np.putmask(labels[:, :max_row_count], seed_distance < distance, seed_index)
        np.minimum(distance, seed_distance, out=distance)
        yield labels
        if rng is None:
            seed = distance.argmax(1)
        else:
            cumulative = distance.cumsum(1)
            seed = (cumulative >= rng.uniform() * cumulative[:, -1:]).argmax(1)


def create_initial_labels(batch: Batch, restart: int, seed: int) -> np.ndarray:
    """Create the labels, (dataset_count, padded_row_count), that initialize a restart."""
    rng = np.random.default_rng([seed, restart]) if restart else None
    return next(
        islice(
            iterate_seed_labels(batch, rng),
            INITIAL_CLUSTER_COUNTS[restart % len(INITIAL_CLUSTER_COUNTS)] - 1,
            None,
        )
    )
