"""Partitions in which no cluster contains rows of two known classes."""

from collections.abc import Callable

import numpy as np

from dpjax.partitions.discriminant import (
    MAX_SAMPLE_ROWS,
    combine_evidence,
    estimate_proportions,
    fit_discriminant,
)
from dpjax.partitions.distances import match_components, relabel_by_size, select_evenly_spaced


def find_cluster_classes(labels: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Find the most frequent known class of each cluster.

    Parameters
    ----------
    labels : numpy.ndarray of shape (row_count,)
        The cluster of each row.
    codes : numpy.ndarray of shape (row_count,)
        The class of each row, or -1 if it is unknown.

    Returns
    -------
    numpy.ndarray of shape (labels.max() + 1,)
        A class, or -1 for a cluster without labeled rows.
    """
    counts = _count_classes(labels, codes)
    return np.where(counts.any(1), counts.argmax(1), -1)


def estimate_cluster_classes(
    labels: np.ndarray, codes: np.ndarray, read_points: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Find, among the known classes in each cluster, the one that probably has most of its rows.

    A majority of the labeled rows would favor rare classes, if each class has as many labels.

    Parameters
    ----------
    labels, codes : numpy.ndarray of shape (row_count,)
        As in ``find_cluster_classes``.
    read_points : callable
        Maps row indices to real coordinates of shape (selected_count, dimension).

    Returns
    -------
    numpy.ndarray of shape (labels.max() + 1,)
        A class, or -1 for a cluster without labeled rows.
    """
    counts, known_rows = _count_classes(labels, codes), np.flatnonzero(codes >= 0)
    if (np.count_nonzero(counts, axis=1) < 2).all():
        return find_cluster_classes(labels, codes)
    labeled_rows = known_rows[select_evenly_spaced(len(known_rows), MAX_SAMPLE_ROWS)]
    labeled, sample = (
        (read_points(rows), (labels[rows, None] == np.arange(len(counts))).astype(float))
        for rows in (labeled_rows, select_evenly_spaced(len(labels), MAX_SAMPLE_ROWS))
    )
    indicators = (codes[labeled_rows, None] == np.arange(counts.shape[1])).astype(float)
    logits = fit_discriminant(labeled, indicators, sample).compute_logits(*sample)
    probabilities = combine_evidence(estimate_proportions(np.ones_like(logits), logits), logits)
    scores = counts * (sample[1].T @ probabilities + 1)
    return np.where(counts.any(1), scores.argmax(1), -1)


def _count_classes(labels: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Count the labeled rows: (cluster_count, class_count)."""
    is_known = codes >= 0
    counts = np.zeros((int(labels.max()) + 1, int(codes.max()) + 1), np.int64)
    np.add.at(counts, (labels[is_known], codes[is_known]), 1)
    return counts


def separate_classes(
    labels: np.ndarray,
    codes: np.ndarray,
    draws: np.ndarray | None = None,
    classes: np.ndarray | None = None,
) -> np.ndarray:
    """Move each labeled row out of a cluster of another class.

    Parameters
    ----------
    labels, codes : numpy.ndarray of shape (row_count,)
        As in ``find_cluster_classes``.
    draws : numpy.ndarray of shape (draw_count, row_count), optional
        Posterior partitions. A moved row joins the cluster of its own class to which they most
        often assign it. The other moved rows form a new cluster for each old cluster and class.
    classes : numpy.ndarray of shape (cluster_count,), optional
        The class of each cluster. The default is that of ``find_cluster_classes``.

    Returns
    -------
    numpy.ndarray of shape (row_count,)
        ``labels`` if no row moves, and otherwise labels numbered by decreasing cluster size.
    """
    classes = find_cluster_classes(labels, codes) if classes is None else classes
    moved_rows = np.flatnonzero((codes >= 0) & (codes != classes[labels]))
    if not len(moved_rows):
        return labels
    separated, moved_codes = labels.astype(np.int64), codes[moved_rows]
    separated[moved_rows] += len(classes) * (1 + moved_codes.astype(np.int64))
    if draws is not None:
        candidates = np.take_along_axis(match_components(labels, draws), draws[:, moved_rows], 1)
        for row, code, clusters in zip(moved_rows, moved_codes, candidates.T, strict=True):
            if len(clusters := clusters[(clusters >= 0) & (classes[clusters] == code)]):
                separated[row] = np.bincount(clusters).argmax()
    return relabel_by_size(np.unique(separated, return_inverse=True)[1])
