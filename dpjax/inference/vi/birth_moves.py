"""Proposals for new clusters, made on the host from a bounded sample of the rows."""

from collections.abc import Iterator

import numpy as np

from dpjax.inference.vi.subsample import Subsample

LLOYD_ITERATIONS = 3


def iterate_seed_labels(
    x: np.ndarray, rng: np.random.Generator, farthest: bool
) -> Iterator[np.ndarray]:
    """Add seeds one at a time, until every row coincides with a seed.

    Parameters
    ----------
    x : numpy.ndarray of shape (dimension, row_count)
        The embedded rows.
    rng : numpy.random.Generator
        Draws the seeds.
    farthest : bool
        Whether each later seed is the farthest row, instead of a k-means++ draw.

    Yields
    ------
    numpy.ndarray of shape (row_count,)
        The index of each row's nearest seed. The same array is updated and yielded each time.
    """
    labels, distance = np.zeros(x.shape[1], np.int32), np.full(x.shape[1], np.inf)
    x = x - x.mean(1, keepdims=True)
    squares = np.einsum("ij,ij->j", x, x)
    seed = rng.integers(x.shape[1])
    for seed_index in range(x.shape[1]):
        seed_distance = np.maximum(squares + squares[seed] - (2 * x[:, seed]) @ x, 0)
        seed_distance[seed] = 0
        labels[seed_distance < distance] = seed_index
        np.minimum(distance, seed_distance, out=distance)
        yield labels
        if farthest:
            seed = distance.argmax()
        else:
            cumulative = distance.cumsum()
            seed = cumulative.searchsorted(rng.uniform() * cumulative[-1])
        if distance[seed] == 0:
            return


def run_k_means(x: np.ndarray, cluster_count: int, rng: np.random.Generator) -> np.ndarray:
    """Label the columns of ``x`` by k-means, with at most ``cluster_count`` clusters."""
    *_, (_, labels) = zip(
        range(cluster_count), iterate_seed_labels(x, rng, farthest=False), strict=False
    )
    x = x - x.mean(1, keepdims=True)
    for _ in range(LLOYD_ITERATIONS):
        membership = labels[:, None] == np.flatnonzero(np.bincount(labels))
        centers = x @ (membership / membership.sum(0))
        labels = (x.T @ centers - (centers**2).sum(0) / 2).argmax(1)
    return labels


def split_components(
    sample: Subsample,
    natural_parameters: np.ndarray,
    stats: np.ndarray,
    max_components: int,
    split_type: str,
    rng: np.random.Generator,
) -> np.ndarray:
    """Propose new components by splitting the current ones, preferring those with more scatter.

    Parameters
    ----------
    sample : Subsample
        The rows from which the new statistics are estimated.
    natural_parameters, stats : numpy.ndarray of shape (component_count, statistic_count)
        The logit coefficients and the summed statistics of each component.
    max_components : int
        The maximum number of components in the proposal.
    split_type : {"binary", "multiway", "tail"}
        2-means on many components, k-means on a few, or separation of each component's tail, which
        k-means cannot find.
    rng : numpy.random.Generator
        Draws the components and their splits.

    Returns
    -------
    numpy.ndarray of shape (proposed_count, statistic_count)
        The proposed statistics. A component that is not split keeps its exact statistics.
    """
    assignments, logits = sample.assign_rows(natural_parameters)
    points = sample.embedding
    members = [np.flatnonzero(assignments == cluster) for cluster in range(len(stats))]
    scatter = np.array([len(rows) and points[:, rows].var(1).sum() * len(rows) for rows in members])
    scatter = scatter * rng.exponential(size=len(stats)) ** 2
    split_counts = np.ones(len(stats), int)
    if split_type == "multiway":
        for _ in range(max_components - len(stats)):
            split_counts[(scatter / split_counts).argmax()] += 1
    else:
        split_counts[np.argsort(-scatter)[: max_components - len(stats)]] = 2

    def split_rows(rows: np.ndarray, cluster_count: int) -> np.ndarray:
        x = points[:, rows]
        if split_type != "tail":
            return run_k_means(x, cluster_count, rng)
        # The tail is the rows of lowest likelihood, or one extreme of a column.
        extreme = [-logits[rows], x[rng.integers(len(x))] * rng.choice([-1, 1])][rng.integers(2)]
        return extreme > np.quantile(extreme, rng.uniform(0.6, 0.95))

    split_counts = np.minimum(split_counts, [(len(rows) + 1) // 2 for rows in members])
    labels, is_unsplit = np.full(len(assignments), -1), split_counts < 2
    for cluster in np.flatnonzero(~is_unsplit):
        labels[members[cluster]] = (
            labels.max() + 1 + split_rows(members[cluster], split_counts[cluster])
        )
    return (
        stats
        if is_unsplit.all()
        else np.concatenate([stats[is_unsplit], sample.sum_statistics(labels)])
    )
