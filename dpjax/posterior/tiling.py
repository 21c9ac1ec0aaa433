"""Tells the valleys between populations from the ripples of Gaussians that tile one shape.

Gaussians that tile a ring leave valleys as deep as that between two species of iris. The rows
differ: along the line from one tile to the next they are uniform, with a negative excess kurtosis.
That flatness, pooled over each region of touching components, sets the depth that a valley needs.
"""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.special import softmax

from dpjax.families.ridgelines import GaussianBlock, solve_systems
from dpjax.runtime.dataset import Dataset

MAX_SAMPLE_ROWS, MAX_SAMPLE_VALUES = 16_384, 1 << 23
# Components touch if the valley between them is no deeper than MAX_RIPPLE_DEPTH. Without a valley
# of MIN_DEPTH, a split is never supported.
MIN_DEPTH, MAX_RIPPLE_DEPTH = 0.1, 4.0
# A region's flatness is shrunk to zero by PRIOR_ROWS rows, and no edge counts more than this many.
PRIOR_ROWS, MAX_EDGE_ROWS = 300, 200
# Each unit of flatness raises the threshold by RIPPLE_SLOPE, and by RIPPLE_SDS standard deviations
# times the log number of components in the region, as the deepest of many ripples is deeper.
RIPPLE_SLOPE, RIPPLE_SDS = 5.0, 3.0
# The mean and the standard deviation of _compute_damped_hermite(z) for z ~ N(0, 1).
HERMITE_MEAN, HERMITE_SD = 0.27217, 2.1369


def _compute_damped_hermite(z: np.ndarray) -> np.ndarray:
    """Compute the Hermite polynomial of the kurtosis, damped so that outliers have no effect."""
    squares = np.minimum(z**2, 400)
    damping: np.ndarray = np.exp(squares * -0.25)
    return damping * np.polyval([1, -6, 3], squares)


def find_spanning_edges(first: np.ndarray, second: np.ndarray, length: np.ndarray) -> np.ndarray:
    """Find the indices of a minimum spanning tree among distinct edges with ``first < second``."""
    order, node_count = np.argsort(length, kind="stable"), second.max() + 1
    ranks = sparse.csr_array(
        (np.arange(1.0, len(order) + 1), (first[order], second[order])), (node_count, node_count)
    )
    return order[csgraph.minimum_spanning_tree(ranks).data.astype(int) - 1]


def _sum_flatness(
    block: GaussianBlock, data: Dataset, sizes: np.ndarray, first: np.ndarray, second: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the flatness along each edge, and the number of sampled rows that it rests on."""
    row_cost = len(sizes) + block.precision[0].size
    sample_size = min(data.row_count, MAX_SAMPLE_ROWS, max(MAX_SAMPLE_VALUES // row_cost, 64))
    rows = np.sort(np.random.default_rng(0).choice(data.row_count, sample_size, replace=False))
    x = data.take_fitted_rows(rows)[block.columns]
    is_complete = ~np.isnan(x).any(0)
    x, rows = x[:, is_complete], rows[is_complete]
    logits = np.asarray(block.compute_logits(x))
    responsibilities = softmax(logits + np.log(sizes)[:, None], axis=0)
    if data.weights is not None:
        responsibilities *= data.weights[rows]
    precision = block.precision
    means = solve_systems(precision, block.linear)
    covariance = 1 / precision if precision.ndim == 2 else np.linalg.inv(precision)
    # Fisher's discriminant direction.
    direction = solve_systems(covariance[first] + covariance[second], means[second] - means[first])
    projections, totals, counts = direction @ x, np.zeros(len(first)), np.zeros(len(first))
    for end in (first, second):
        variance = (direction * solve_systems(precision[end], direction)).sum(1, keepdims=True)
        center = (direction * means[end]).sum(1, keepdims=True)
        residuals: np.ndarray = projections - center
        hermite = _compute_damped_hermite(residuals * variance**-0.5)
        totals += (responsibilities[end] * (HERMITE_MEAN - hermite)).sum(1)
        counts += responsibilities[end].sum(1)
    return totals / (HERMITE_SD * np.maximum(counts, 1)), counts


def compute_thresholds(
    block: GaussianBlock | None,
    data: Dataset,
    sizes: np.ndarray,
    edges: tuple[np.ndarray, np.ndarray],
    peak: np.ndarray,
    saddle: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the depth that a ripple may have on each edge.

    Parameters
    ----------
    block : GaussianBlock or None
        The Gaussian part of the components. Without one, nothing is a ripple.
    data : Dataset
        The fitted rows, of which a sample of bounded size is read.
    sizes, peak : numpy.ndarray of shape (component_count,)
        The row count of each component, and the log height of the mixture at its center.
    edges : tuple of two numpy.ndarray of shape (edge_count,)
        The components of each edge.
    saddle : numpy.ndarray of shape (edge_count,)
        The least log height on each edge.

    Returns
    -------
    threshold, threshold_sds : numpy.ndarray of shape (edge_count,)
        As in ``partitions.hierarchy.Valleys``.
    """
    first, second = edges
    depth = np.minimum(peak[first], peak[second]) - saddle
    touching = find_spanning_edges(first, second, -saddle)
    touching = touching[depth[touching] < MAX_RIPPLE_DEPTH]
    ripples = touching[depth[touching] > MIN_DEPTH]
    if block is None or not len(ripples):
        return np.full(len(first), MIN_DEPTH), np.zeros(len(first))
    graph = sparse.csr_array(
        (np.ones(len(touching)), (first[touching], second[touching])), (len(sizes), len(sizes))
    )
    region_count, region = csgraph.connected_components(graph, directed=False)
    flatness, counts = _sum_flatness(block, data, sizes, first[ripples], second[ripples])
    counts, ripple_regions = np.minimum(counts, MAX_EDGE_ROWS), region[first[ripples]]
    totals = np.bincount(ripple_regions, counts * flatness, region_count)
    pooled = totals / (np.bincount(ripple_regions, counts, region_count) + PRIOR_ROWS)
    flatness = np.maximum(pooled, 0)
    sds = RIPPLE_SDS * flatness * np.log(np.bincount(region))
    flatness, sds = (np.maximum(x[region[first]], x[region[second]]) for x in (flatness, sds))
    return MIN_DEPTH + RIPPLE_SLOPE * flatness, sds
