"""Consistency between the reported labels and the mixture components that give them weight.

A row that is divided among three or more clusters adds least to the expected loss as a cluster of
its own, even if no draw has it alone. Such a cluster has no component, and so no weight.
"""

import numpy as np
from scipy import sparse

from dpjax.partitions.distances import match_components, relabel_by_size, split_into_batches


def match_shared_components(
    labels: np.ndarray, draws: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """Match components that are the same in every draw, as in a variational fit, to clusters.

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
    numpy.ndarray of shape (draws.max() + 1,)
        The cluster that most often holds most of each component's rows; -1 if it is always empty.
    """
    votes = match_components(labels, draws, weights) + 1
    return np.array([np.bincount(vote, vote > 0).argmax() - 1 for vote in votes.T])


def remove_unsupported_clusters(
    labels: np.ndarray,
    draws: np.ndarray,
    *,
    shared_components: bool,
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """Reassign the rows of each cluster that is not the most probable one for any of its rows.

    The probability of a cluster for a row is the fraction of draws in which the row's component is
    matched to that cluster. Each reassigned row joins its most probable remaining cluster.

    Parameters
    ----------
    labels : numpy.ndarray of shape (row_count,)
        Cluster of each row.
    draws : numpy.ndarray of shape (draw_count, row_count)
        Component index of each row in each draw.
    shared_components : bool
        Whether a component index means the same component in every draw.
    weights : numpy.ndarray of shape (row_count,), optional
        The positive integer multiplicity of each row. The default is 1.

    Returns
    -------
    numpy.ndarray of shape (row_count,)
        Labels numbered from 0 by decreasing cluster size.
    """
    while True:
        labels = relabel_by_size(labels, weights)
        if shared_components:
            matches = np.tile(match_shared_components(labels, draws, weights), (len(draws), 1))
        else:
            matches = match_components(labels, draws, weights)

        # A majority of the draws for one row confirms most clusters without a table of all votes.
        own_votes = np.zeros(len(labels), np.int32)
        for batch in split_into_batches(*draws.shape):
            offsets = np.arange(batch.start, batch.stop)[:, None] * matches.shape[1]
            own_votes += (matches.take(draws[batch] + offsets) == labels).sum(0, np.int32)
        is_supported = np.zeros(labels.max() + 1, bool)
        has_majority = 2 * own_votes > len(draws)
        is_supported[labels[has_majority]] = True
        # The largest cluster always remains, so that every row has a cluster to join.
        is_supported[0] = True
        if is_supported.all():
            return labels

        row_indices = np.flatnonzero(~is_supported[labels])
        clusters = np.take_along_axis(matches, draws[:, row_indices], axis=1)
        votes = _count_votes(clusters, len(is_supported))
        is_most_probable = own_votes[row_indices] == votes.max(axis=1).toarray()
        supporting_rows = row_indices[is_most_probable]
        is_supported[labels[supporting_rows]] = True
        if is_supported.all():
            return labels

        current_labels = labels[row_indices]
        is_reassigned, remaining = ~is_supported[current_labels], np.flatnonzero(is_supported)
        choices = votes[is_reassigned][:, remaining].argmax(axis=1)
        labels[row_indices[is_reassigned]] = remaining[choices]


def _count_votes(clusters: np.ndarray, cluster_count: int) -> sparse.csr_array:
    """Counts (row_count, cluster_count) of the entries of ``clusters`` (draw_count, row_count)."""
    draw_count, row_count = clusters.shape
    coordinates = np.tile(np.arange(row_count), draw_count), clusters.ravel()
    return sparse.csr_array(
        (np.ones(clusters.size, np.int32), coordinates), shape=(row_count, cluster_count)
    )
