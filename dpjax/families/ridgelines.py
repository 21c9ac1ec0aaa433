"""Paths between components, along which the height of a mixture is evaluated in NumPy.

Every mode and saddle point of two Gaussians lies on their ridgeline (Ray and Lindsay 2005),

    x(t) = argmax_x (1 - t) log f_a(x) + t log f_b(x),    0 ≤ t ≤ 1,

where component k has the log height log f_k(x(t)). Discrete rows have no continuous path, so other
families use a path of distributions q_t from f_a to f_b, and the log height -KL(q_t ‖ f_k). For
Gaussians of equal covariance, the two definitions differ by a constant. The log heights of the
parts of a ``Product`` add.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dpjax.numerics.backend import Array


class PathPoints(NamedTuple):
    """Points on the paths between pairs of components.

    Attributes
    ----------
    first, second : numpy.ndarray of shape (pair_count,)
        The components at t = 0 and at t = 1.
    fraction : numpy.ndarray of shape (pair_count, point_count)
        The values of t.
    """

    first: np.ndarray
    second: np.ndarray
    fraction: np.ndarray

    def interpolate_values(self, values: np.ndarray) -> np.ndarray:
        """Interpolate ``values`` (component_count, ...) to (pair_count, point_count, ...)."""
        fraction = self.fraction.reshape(*self.fraction.shape, *[1] * (values.ndim - 1))
        start, end = values[self.first, None], values[self.second, None]
        return (1 - fraction) * start + fraction * end

    def interpolate_statistics(self, stats: np.ndarray) -> np.ndarray:
        """Interpolate mean statistics linearly, and row counts geometrically; one row per point."""
        counts = stats[:, :1]
        log_counts = self.interpolate_values(np.log(counts))
        mean_stats = self.interpolate_values(stats / counts)
        path_stats: np.ndarray = np.exp(log_counts) * mean_stats
        return path_stats.reshape(-1, stats.shape[1])


class GaussianBlock(NamedTuple):
    """The Gaussian part of some components, under their expected natural parameters.

    Attributes
    ----------
    columns : numpy.ndarray of shape (d,)
        Its rows of a tile.
    linear : numpy.ndarray of shape (component_count, d)
        The precision times the mean.
    precision : numpy.ndarray of shape (component_count, d, d), or (component_count, d) if diagonal
    compute_logits : callable
        Maps complete values (d, width) to log densities (component_count, width).
    """

    columns: np.ndarray
    linear: np.ndarray
    precision: np.ndarray
    compute_logits: Callable[[np.ndarray], Array]

    def compute_ridgelines(self, points: PathPoints) -> np.ndarray:
        """Compute x(t), of shape (d, pair_count * point_count)."""
        means = solve_systems(self.precision, self.linear)
        offset = means[points.second] - means[points.first]
        subscripts = "pi,pi,pi->p" if self.precision.ndim == 2 else "pi,pij,pj->p"

        def compute_distances(components: np.ndarray) -> np.ndarray:
            squares: np.ndarray = np.einsum(subscripts, offset, self.precision[components], offset)
            return np.sqrt(squares)[:, None] + 1e-12

        # With this change of variable, t = 1/2 is equally many standard deviations from both means.
        odds: np.ndarray = points.fraction * compute_distances(points.first)
        complement: np.ndarray = (1 - points.fraction) * compute_distances(points.second)
        path = points._replace(fraction=odds / (odds + complement))
        precision, linear = map(path.interpolate_values, (self.precision, self.linear))
        return solve_systems(precision, linear).reshape(-1, len(self.columns)).T


def solve_systems(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Solve for ``vectors`` (..., d), with ``matrices`` (..., d, d) or their diagonals (..., d)."""
    if matrices.ndim == vectors.ndim:
        return vectors / matrices
    return np.linalg.solve(matrices, vectors[..., None])[..., 0]
