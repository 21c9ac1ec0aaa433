"""Splits of a component along the direction in which its rows are most bimodal.

k-means splits the direction of largest variance. Groups that differ in a direction of small
variance, such as shape among animals of all sizes, are found only after whitening.
"""

import numpy as np

from dpjax.inference.vi.subsample import Subsample

MIN_ROWS_PER_DIMENSION, MAX_DIMENSION_COUNT = 8, 64
PURSUIT_ITERATIONS = 12
# The best threshold explains this fraction of the variance of a Gaussian. In a sample, the best
# direction explains about OVERFIT_FACTOR * sqrt(dimension_count / row_count) more.
GAUSSIAN_EXPLAINED_FRACTION, OVERFIT_FACTOR = 2 / np.pi, 0.35


def find_bimodal_split(points: np.ndarray) -> np.ndarray | None:
    """Find the best 2-means partition of the whitened rows, if it is unlikely for a Gaussian.

    Parameters
    ----------
    points : numpy.ndarray of shape (dimension_count, row_count)
        The embedded rows of one component.

    Returns
    -------
    numpy.ndarray of bool, of shape (row_count,), or None
        The side of each row.
    """
    row_count = points.shape[1]
    if row_count < MIN_ROWS_PER_DIMENSION * 2:
        return None
    # An indicator is bimodal in every component.
    is_extreme = (points == points.min(1, keepdims=True)) | (points == points.max(1, keepdims=True))
    x = points[~is_extreme.all(1)]
    if not 0 < len(x) <= min(row_count // MIN_ROWS_PER_DIMENSION, MAX_DIMENSION_COUNT):
        return None
    x = x - x.mean(1, keepdims=True)
    _, singular_values, axes = np.linalg.svd(x, full_matrices=False)
    whitened = axes[singular_values > 1e-6 * singular_values[0]] * row_count**0.5
    # Lloyd's algorithm starts from the columns, the principal axes and the axes of the kurtosis.
    kurtosis = whitened * (whitened**2).sum(0) @ whitened.T
    sides = np.concatenate([x, whitened, np.linalg.eigh(kurtosis)[1].T @ whitened]) > 0
    for _ in range(PURSUIT_ITERATIONS):
        sums, counts = sides @ whitened.T, sides.sum(1, keepdims=True).clip(1, row_count - 1)
        upper, lower = sums / counts, -sums / (row_count - counts)
        threshold = (upper**2 - lower**2).sum(1, keepdims=True) / 2
        sides = (upper - lower) @ whitened > threshold
    explained = -(upper * lower).sum(1)
    excess = OVERFIT_FACTOR * (len(whitened) / row_count) ** 0.5
    is_bimodal = explained.max() > GAUSSIAN_EXPLAINED_FRACTION + excess
    return sides[explained.argmax()] if is_bimodal else None


def split_bimodal_components(
    sample: Subsample, natural_parameters: np.ndarray, stats: np.ndarray, max_components: int
) -> np.ndarray | None:
    """Propose to split each component for which ``find_bimodal_split`` finds a partition.

    Parameters
    ----------
    sample : Subsample
        The rows from which the new statistics are estimated.
    natural_parameters, stats : numpy.ndarray of shape (component_count, statistic_count)
        The logit coefficients and the summed statistics of each component.
    max_components : int
        The maximum number of components in the proposal.

    Returns
    -------
    numpy.ndarray of shape (proposed_count, statistic_count), or None
        The proposed statistics, or None if no component is split.
    """
    assignments = sample.assign_rows(natural_parameters)[0]
    labels, split_indices = np.full(len(assignments), -1), list[int]()
    for index in range(len(stats)):
        if len(stats) + len(split_indices) >= max_components:
            break
        rows = np.flatnonzero(assignments == index)
        if (sides := find_bimodal_split(sample.embedding[:, rows])) is not None:
            labels[rows] = 2 * len(split_indices) + sides
            split_indices.append(index)
    if not split_indices:
        return None
    return np.concatenate([np.delete(stats, split_indices, 0), sample.sum_statistics(labels)])
