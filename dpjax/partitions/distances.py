"""Compare partitions of the same rows through their contingency tables.

``draws`` holds component indices, which are not comparable across draws, and ``labels`` holds
cluster indices. Both are non-negative integers and need not be consecutive.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dpjax.errors import InputError

# Array elements per batch: enough to amortize Python's overhead, and few enough to stay in cache.
BATCH_ELEMENTS = 1 << 18


class Loss(NamedTuple):
    """A distance d(a, b) = [Σ_j f(n_j) + Σ_k f(n_k) − 2 Σ_jk f(n_jk)] / scale(n).

    n_jk rows lie in cluster j of a and cluster k of b; n_j and n_k are the cluster sizes.
    f is `term`, which is convex and has f(0) = f(1) = 0.
    """

    term: Callable[[np.ndarray], np.ndarray]
    scale: Callable[[int], float]


def _compute_entropy_term(size: np.ndarray) -> np.ndarray:
    clipped: np.ndarray = np.maximum(size, 1.0)
    log_size: np.ndarray = np.log(clipped)
    return size * log_size


_LOSSES = {
    "vi": Loss(_compute_entropy_term, lambda row_count: row_count),
    "binder": Loss(
        lambda size: size * (size - 1.0), lambda row_count: max(row_count * (row_count - 1), 1)
    ),
}


def get_loss(name: str) -> Loss:
    """Return the loss function called ``name``.

    Parameters
    ----------
    name : {"vi", "binder"}
        The variation of information or Binder's loss.

    Returns
    -------
    Loss
        The terms that define the distance.

    Raises
    ------
    InputError
        If ``name`` is unknown.
    """
    if name not in _LOSSES:
        raise InputError(f"Unknown loss {name!r}. Use {' or '.join(map(repr, _LOSSES))}.")
    return _LOSSES[name]


def split_into_batches(
    count: int, elements_per_item: int, limit: int = BATCH_ELEMENTS
) -> Iterator[slice]:
    """Split ``range(count)`` into consecutive slices of bounded size.

    Parameters
    ----------
    count : int
        Number of items.
    elements_per_item : int
        Array elements that one item needs.
    limit : int, optional
        Maximum number of elements per slice. A slice always has at least one item.

    Returns
    -------
    Iterator[slice]
        Slices in increasing order.
    """
    step = max(1, limit // max(elements_per_item, 1))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def select_evenly_spaced(count: int, max_count: int) -> np.ndarray:
    """Select evenly spaced indices from ``range(count)``.

    Parameters
    ----------
    count : int
        Number of items.
    max_count : int
        Maximum number of indices.

    Returns
    -------
    numpy.ndarray of shape (min(count, max_count),)
        Increasing indices, starting at 0.
    """
    selected_count = min(count, max_count)
    return np.arange(selected_count) * count // selected_count


def relabel_by_size(labels: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Renumber clusters from 0 by decreasing size. Ties are ordered by their first row.

    Parameters
    ----------
    labels : numpy.ndarray of shape (row_count,)
        Cluster of each row.
    weights : numpy.ndarray of shape (row_count,), optional
        The positive integer multiplicity of each row. The default is 1.

    Returns
    -------
    numpy.ndarray of shape (row_count,)
        The new labels, as int32.
    """
    sizes = np.bincount(labels, weights)
    first_row = np.full(len(sizes), len(labels))
    for batch in split_into_batches(len(labels), 1):
        np.minimum.at(first_row, labels[batch], np.arange(batch.start, batch.stop))
    order: np.ndarray = np.lexsort((first_row, -sizes))
    ranks: np.ndarray = np.argsort(order)
    return ranks.astype(np.int32)[labels]


class _Contingency(NamedTuple):
    """The nonzero entries of contingency tables, sorted by draw, component and cluster."""

    draw: np.ndarray
    component: np.ndarray
    cluster: np.ndarray
    size: np.ndarray


def _build_contingency(
    labels: np.ndarray, draws: np.ndarray, weights: np.ndarray | None = None
) -> _Contingency:
    """Cross-tabulate each draw with ``labels``, which is one partition or one per draw."""
    shape = (len(draws), int(draws.max()) + 1, int(labels.max()) + 1)
    keys = draws.astype(np.int64)
    keys += np.arange(len(draws))[:, None] * shape[1]
    keys *= shape[2]
    keys += labels
    key_weights = None if weights is None else np.tile(weights, len(draws))
    # bincount is faster than sorting unless the tables are much larger than the data.
    if np.prod(shape) <= 2 * keys.size:
        sizes = np.bincount(keys.ravel(), key_weights)
        occupied = np.flatnonzero(sizes)
        sizes = sizes[occupied]
    elif weights is None:
        occupied, sizes = np.unique(keys, return_counts=True)
    else:
        occupied, key_indices = np.unique(keys.ravel(), return_inverse=True)
        sizes = np.bincount(key_indices, key_weights)
    draw, component, cluster = np.unravel_index(occupied, shape)
    return _Contingency(draw, component, cluster, sizes)


def _compute_margin(entries: _Contingency, indices: np.ndarray) -> np.ndarray:
    """Compute each entry's marginal total; ``indices`` is its component or its cluster."""
    groups = entries.draw * (indices.max() + 1) + indices
    if groups.max() > 16 * len(groups):
        groups = np.unique(groups, return_inverse=True)[1]
    return np.bincount(groups, entries.size)[groups]


def compute_distances(labels: np.ndarray, draws: np.ndarray, loss: str = "vi") -> np.ndarray:
    """Compute the distance from ``labels`` to each draw.

    Parameters
    ----------
    labels : numpy.ndarray of shape (row_count,) or (draw_count, row_count)
        One partition, or one for each draw.
    draws : numpy.ndarray of shape (draw_count, row_count)
        Component index of each row in each draw.
    loss : {"vi", "binder"}, default "vi"
        "vi" is H(a | b) + H(b | a) in nats. "binder" is the fraction of pairs of rows that are in
        the same cluster in exactly one of the two partitions.

    Returns
    -------
    numpy.ndarray of shape (draw_count,)
        The distances.
    """
    term, scale = get_loss(loss)
    totals = np.empty(len(draws))
    for batch in split_into_batches(*draws.shape):
        entries = _build_contingency(labels if labels.ndim == 1 else labels[batch], draws[batch])
        # Summing per entry makes the distance between equal partitions exactly zero.
        component, cluster, joint = (
            term(size) / size
            for size in (
                _compute_margin(entries, entries.component),
                _compute_margin(entries, entries.cluster),
                entries.size,
            )
        )
        totals[batch] = np.bincount(entries.draw, entries.size * (component + cluster - 2 * joint))
    return totals / scale(draws.shape[1])


def match_components(
    labels: np.ndarray, draws: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """Match each component of each draw to the cluster that holds most of its rows.

    Parameters
    ----------
    labels : numpy.ndarray of shape (row_count,)
        Cluster of each row.
    draws : numpy.ndarray of shape (draw_count, row_count)
        Component index of each row in each draw.
    weights : numpy.ndarray of shape (row_count,), optional
        The positive integer multiplicity of each row. The default is 1.

    Returns
    -------
    numpy.ndarray of shape (draw_count, draws.max() + 1)
        Cluster indices as int32, with -1 for an empty component. A tie goes to the lowest index.
    """
    matched = np.full((len(draws), int(draws.max()) + 1), -1, np.int32)
    for batch in split_into_batches(*draws.shape):
        entries = _build_contingency(labels, draws[batch], weights)
        components = entries.draw * matched.shape[1] + entries.component
        steps: np.ndarray = np.diff(components, prepend=-1)
        order: np.ndarray = np.lexsort((-entries.size, components))
        largest = order[np.flatnonzero(steps)]
        matched[batch][entries.draw[largest], entries.component[largest]] = entries.cluster[largest]
    return matched


def compute_certainty(
    labels: np.ndarray, draws: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """Compute the fraction of draws in which a row's component is matched to the row's cluster.

    Parameters
    ----------
    labels : numpy.ndarray of shape (row_count,)
        Cluster of each row.
    draws : numpy.ndarray of shape (draw_count, row_count)
        Component index of each row in each draw.
    weights : numpy.ndarray of shape (row_count,), optional
        The positive integer multiplicity of each row. The default is 1.

    Returns
    -------
    numpy.ndarray of shape (row_count,)
        Fractions from 0 to 1.
    """
    match_counts = np.zeros(len(labels), np.int32)
    for matched, draw in zip(match_components(labels, draws, weights), draws, strict=True):
        match_counts += matched.take(draw) == labels
    return match_counts / len(draws)


@dataclass(frozen=True)
class CredibleBall:
    """The smallest ball around a partition that contains a fraction ``level`` of the draws.

    Its bounds (Wade and Ghahramani 2018) are draws inside it, relabeled by decreasing cluster size.

    Attributes
    ----------
    level : float
        Lower bound on the posterior probability of the ball.
    radius : float
        Distance from the estimate to the boundary.
    coarsest : numpy.ndarray of shape (row_count,)
        The upper vertical bound: the farthest of the draws with the fewest clusters.
    finest : numpy.ndarray of shape (row_count,)
        The lower vertical bound: the farthest of the draws with the most clusters.
    farthest : numpy.ndarray of shape (row_count,)
        The horizontal bound: a draw on the boundary.
    """

    level: float
    radius: float
    coarsest: np.ndarray
    finest: np.ndarray
    farthest: np.ndarray


def compute_credible_ball(
    labels: np.ndarray, draws: np.ndarray, level: float = 0.95, loss: str = "vi"
) -> CredibleBall:
    """Compute the credible ball around ``labels``.

    Parameters
    ----------
    labels : numpy.ndarray of shape (row_count,)
        Cluster of each row.
    draws : numpy.ndarray of shape (draw_count, row_count)
        Component index of each row in each draw.
    level : float, default 0.95
        Minimum fraction of the draws inside the ball.
    loss : {"vi", "binder"}, default "vi"
        The variation of information or Binder's loss.

    Returns
    -------
    CredibleBall
        The radius and the bounds. Of draws that tie for a bound, the first is used.

    Raises
    ------
    InputError
        If ``level`` is not in (0, 1].
    """
    if not 0 < level <= 1:
        raise InputError(f"level must be above 0 and at most 1, such as 0.95; got {level}.")
    distance = compute_distances(labels, draws, loss)
    cumulative = np.arange(1, len(draws) + 1) / len(draws)
    radius = float(np.sort(distance)[np.searchsorted(cumulative, level)])
    # Equal distances can differ by rounding error, because the order of summation varies.
    inside = np.flatnonzero(distance <= radius * (1 + 1e-12))
    cluster_counts: np.ndarray = np.array([_count_clusters(draws[index]) for index in inside])

    def select_farthest(indices: np.ndarray) -> np.ndarray:
        farthest_index = distance[indices].argmax()
        return relabel_by_size(draws[indices[farthest_index]])

    return CredibleBall(
        level,
        radius,
        coarsest=select_farthest(inside[cluster_counts == cluster_counts.min()]),
        finest=select_farthest(inside[cluster_counts == cluster_counts.max()]),
        farthest=select_farthest(inside),
    )


def _count_clusters(labels: np.ndarray) -> int:
    sizes: np.ndarray = np.bincount(labels)
    return int(np.count_nonzero(sizes))


def compute_coclustering(draws: np.ndarray) -> np.ndarray:
    """Compute the fraction of draws in which each pair of rows shares a component.

    Parameters
    ----------
    draws : numpy.ndarray of shape (draw_count, row_count)
        Component index of each row in each draw. The caller limits ``row_count``.

    Returns
    -------
    numpy.ndarray of shape (row_count, row_count)
        The co-clustering matrix.
    """
    draw_count, row_count = draws.shape
    probabilities = np.zeros((row_count, row_count))
    for rows in split_into_batches(row_count, row_count):
        # A comparison takes one byte per pair of rows, so many draws fit in one batch.
        for batch in split_into_batches(
            draw_count, row_count * (rows.stop - rows.start), 16 * BATCH_ELEMENTS
        ):
            is_same = draws[batch, rows, None] == draws[batch, None, :]
            probabilities[rows] += is_same.sum(axis=0, dtype=np.min_scalar_type(len(is_same)))
    probabilities /= draw_count
    return probabilities
