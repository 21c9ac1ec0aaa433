"""Detection of redundant columns: constants, and linear combinations of earlier columns.

Every cluster has zero variance in such a direction, so a learned scale would converge to zero.
"""

from functools import lru_cache

import numpy as np

from dpjax.data.table import Table, map_chunks
from dpjax.numerics.backend import Array, get_namespace

# A combination holds in every row to within the resolutions plus this many scales.
TOLERANCE = 1e-5
# Its residual is also at most this fraction of the variation, as a coarse resolution can exceed
# all of a column's variation.
MAX_RESIDUAL_FRACTION = 1e-3
# Unless the rows outnumber the columns by this many, some combination fits by chance.
SPARE_ROWS = 10
MAX_EIGENVALUE_COLUMNS, MAX_COLUMNS = 64, 1024


def find_redundant_columns(
    table: Table,
    sample: np.ndarray,
    center: np.ndarray,
    scale: np.ndarray,
    resolution: np.ndarray,
    is_constant: np.ndarray,
) -> dict[int, str]:
    """Find the columns to exclude from a Gaussian model.

    Parameters
    ----------
    table : Table
        Dense rows.
    sample : numpy.ndarray of shape (sample_size, column_count)
        A uniform sample of the rows.
    center, scale, resolution : numpy.ndarray of shape (column_count,)
        As in ``Scaling``.
    is_constant : numpy.ndarray of bool, of shape (column_count,)
        Whether each column has only one value.

    Returns
    -------
    dict of int to str
        The reason for excluding each column, by column index.
    """
    reasons = {int(column): "constant" for column in np.flatnonzero(is_constant)}
    varying = np.flatnonzero(~is_constant)
    if not 1 < len(varying) <= MAX_COLUMNS:
        return reasons
    # Differences of unit length weigh the shape within clusters as much as a distant cluster or
    # a gross outlier, which would otherwise make all columns look alike.
    sample = sample[:, varying][~np.isnan(sample[:, varying]).any(1)]
    rows = sample[_sample_row_indices(len(sample))]
    differences = np.diff(rows, axis=0) / scale[varying]
    lengths = np.linalg.norm(differences, axis=1)
    directions = differences[lengths > 0] / lengths[lengths > 0, None]
    scatter = directions.T @ directions
    variation = scatter.diagonal().copy()
    # The smallest eigenvalue bounds all residual variations, so most tables stop here.
    if (
        len(scatter) <= MAX_EIGENVALUE_COLUMNS
        and np.linalg.eigvalsh(scatter)[0] > 2 * MAX_RESIDUAL_FRACTION * variation.max()
    ):
        return reasons
    distinct_count = len(np.unique(rows @ np.cos(np.arange(rows.shape[1]))))
    if distinct_count < len(varying) + SPARE_ROWS:
        return reasons
    # Row j of `residual` gives the residual of column j, regressed on earlier retained columns.
    residual = np.eye(len(varying))
    for j, column in enumerate(varying):
        weights = np.zeros(len(center))
        weights[varying] = residual[j] / scale[varying]
        tolerance = abs(weights) @ resolution + TOLERANCE
        if variation[j] == 0:
            continue
        if scatter[j, j] < MAX_RESIDUAL_FRACTION * variation[j] and _is_constant_combination(
            table, center, weights, tolerance
        ):
            predictor_names = [
                table.names[p] for p in varying[:j][abs(residual[j, :j]) > MAX_RESIDUAL_FRACTION]
            ]
            reasons[int(column)] = (
                f"a linear combination of {', '.join(map(repr, predictor_names))}"
            )
        elif scatter[j, j] > TOLERANCE**2 * variation[j]:
            slopes = scatter[j + 1 :, j] / scatter[j, j]
            residual[j + 1 :] -= np.outer(slopes, residual[j])
            scatter[j + 1 :, j + 1 :] -= np.outer(slopes, scatter[j, j + 1 :])
    return reasons


@lru_cache(512)
def _sample_row_indices(row_count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(row_count)[:4096].astype(np.int32)


def _is_constant_combination(
    table: Table, center: np.ndarray, weights: np.ndarray, tolerance: float
) -> bool:
    """Return whether weights · x varies by at most ``tolerance`` over the rows that define it."""
    is_used = np.flatnonzero(weights)
    low, high = map_chunks(
        _compute_combination_range, table.values, is_used, center[is_used], weights[is_used]
    )
    return high.max() - low.min() <= tolerance


def _compute_combination_range(
    x: Array, column_indices: Array, center: Array, weights: Array
) -> tuple[Array, Array]:
    xp, combined = get_namespace(x), (x[:, column_indices] - center) @ weights
    is_defined = combined == combined
    return xp.where(is_defined, combined, np.inf).min(), xp.where(
        is_defined, combined, -np.inf
    ).max()
