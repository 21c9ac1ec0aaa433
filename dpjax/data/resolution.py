"""Lower bounds on the resolution of columns that share one covariance matrix.

Rows that satisfy an exact linear relation have a singular scatter matrix, so their likelihood is
unbounded when the covariance's scale is learned. A positive resolution bounds it.
"""

import numpy as np

from dpjax.data.redundancy import SPARE_ROWS, TOLERANCE

MAX_SAMPLE_ROWS = 2048
# A relation must hold in this fraction of the distinct complete rows.
INLIER_FRACTION = 0.75
# The largest resolution of a column that others determine, in units of its occupied length.
MAX_DEPENDENT_RESOLUTION = 0.1
MAX_CONCENTRATION_STEPS, MIN_LOG_DETERMINANT_DECREASE = 20, 0.1


def compute_min_resolution(rows: np.ndarray) -> np.ndarray:
    """Compute the finest resolution at which each column is modeled.

    It is ``TOLERANCE`` times the column's occupied length. A column that is a linear combination
    of earlier columns in most rows gets the median absolute residual of the other rows instead,
    up to ``MAX_DEPENDENT_RESOLUTION`` times that length. At a finer resolution the learned scale
    would follow the relation's width rather than the clusters', and distinct clusters would merge.

    Parameters
    ----------
    rows : numpy.ndarray of shape (row_count, column_count)
        A random sample of the standardized rows, with NaN for missing values.

    Returns
    -------
    numpy.ndarray of shape (column_count,)
        Positive resolutions, in the units of ``rows``.
    """
    lengths = np.array([_compute_occupied_length(column) for column in rows.T])
    resolution = np.full(len(lengths), TOLERANCE)
    rows = rows[~np.isnan(rows).any(1)] / lengths
    # A projection identifies duplicate rows much faster than a lexicographic sort.
    rows = rows[np.unique(rows @ np.cos(np.arange(len(lengths))), return_index=True)[1]]
    inlier_count = int(INLIER_FRACTION * len(rows))
    if inlier_count < len(lengths) + SPARE_ROWS:
        return resolution * lengths

    inlier_indices = _select_inlier_indices(rows, inlier_count)
    rows = rows - rows[inlier_indices].mean(0)
    inliers = rows[inlier_indices]
    residual_norms = abs(np.linalg.qr(inliers, mode="r").diagonal())
    is_independent = residual_norms > TOLERANCE * np.sqrt(inlier_count)
    # A column that is constant among the inliers has ties, and so a resolution of its own.
    for column in np.flatnonzero(~is_independent & (inliers.std(0) > TOLERANCE)):
        slopes = np.linalg.lstsq(inliers[:, is_independent], inliers[:, column])[0]
        residuals = abs(rows[:, column] - rows[:, is_independent] @ slopes)
        outlier_residuals = residuals[residuals > 10 * TOLERANCE]
        median_residual = np.median(outlier_residuals) if len(outlier_residuals) else np.inf
        resolution[column] = min(median_residual, MAX_DEPENDENT_RESOLUTION)
    return resolution * lengths


def _compute_occupied_length(column: np.ndarray) -> float:
    """Multiply the number of distinct values by their median nearest-neighbor distance.

    This is about the sum of the clusters' standard deviations, however far apart the clusters are.
    """
    spacings = np.diff(np.unique(column[~np.isnan(column)]))
    if not len(spacings):
        return 1.0
    nearest = np.minimum(np.append(spacings, np.inf), np.append(np.inf, spacings))
    return len(nearest) * float(np.sort(nearest)[len(spacings) // 2])


def _select_inlier_indices(rows: np.ndarray, inlier_count: int) -> np.ndarray:
    """Minimize the covariance determinant by concentration steps (Rousseeuw and Van Driessen)."""
    indices, previous_log_determinant = np.arange(len(rows)), np.inf
    for _ in range(MAX_CONCENTRATION_STEPS):
        centered = rows - rows[indices].mean(0)
        _, singular_values, axes = np.linalg.svd(centered[indices], full_matrices=False)
        deviations = np.maximum(singular_values / np.sqrt(len(indices)), TOLERANCE)
        distances = ((centered @ axes.T / deviations) ** 2).sum(1)
        indices = np.argpartition(distances, inlier_count)[:inlier_count]
        log_determinant = 2 * np.log(deviations).sum()
        if previous_log_determinant - log_determinant < MIN_LOG_DETERMINANT_DECREASE:
            break
        previous_log_determinant = log_determinant
    return indices
