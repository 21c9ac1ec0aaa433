"""The moments in the data's units of encoded columns whose latent values are jointly Gaussian.

With t standard normal, expand x_j = decode(μ_j + σ_j t) in the orthonormal Hermite polynomials,
with coefficients a_jn. Mehler's formula then gives Cov(x_i, x_j) = Σ_{n ≥ 1} ρ_ijⁿ a_in a_jn.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermevander
from scipy.special import ndtr

from dpjax.data.encoding import Encoding

HERMITE_TERM_COUNT = 8
NODES = np.linspace(-6.5, 6.5, 66)
NODE_WEIGHTS = np.exp(-(NODES**2) / 2) / np.exp(-(NODES**2) / 2).sum()
_NORMS = np.sqrt([math.factorial(degree) for degree in range(1, HERMITE_TERM_COUNT + 1)])
_PROJECTION = NODE_WEIGHTS[:, None] * hermevander(NODES, HERMITE_TERM_COUNT)[:, 1:] / _NORMS


class ColumnMoments(NamedTuple):
    """The moments of one column, with the batch shape of its latent mean."""

    mean: np.ndarray
    variance: np.ndarray
    coefficients: np.ndarray  # (..., HERMITE_TERM_COUNT): a_n from n = 1


def compute_column_moments(
    encoding: Encoding, mean: np.ndarray, sd: np.ndarray, probabilities: np.ndarray | None
) -> ColumnMoments:
    """Compute the moments of a column.

    Parameters
    ----------
    encoding : Encoding
        The column's type.
    mean, sd : numpy.ndarray of shape (...)
        The parameters of its latent Gaussian.
    probabilities : numpy.ndarray of shape (..., point_mass_count), or None
        The probability of each point mass.

    Returns
    -------
    ColumnMoments
    """
    compute = _sum_over_levels if len(encoding.levels) else _integrate_by_quadrature
    moments = compute(encoding, mean[..., None], sd[..., None])
    if probabilities is None:
        return moments
    share = np.maximum(1 - probabilities.sum(-1), 0)
    masses = np.array(encoding.point_masses)
    total_mean = share * moments.mean + probabilities @ masses
    variance = share * (moments.variance + (moments.mean - total_mean) ** 2)
    variance += (probabilities * (masses - total_mean[..., None]) ** 2).sum(-1)
    return ColumnMoments(total_mean, variance, share[..., None] * moments.coefficients)


def _integrate_by_quadrature(encoding: Encoding, mean: np.ndarray, sd: np.ndarray) -> ColumnMoments:
    # Without rounding, the integrand is continuous.
    values = replace(encoding, step=0.0).decode(mean + sd * NODES)
    total_mean = values @ NODE_WEIGHTS
    values -= total_mean[..., None]
    return ColumnMoments(total_mean, values**2 @ NODE_WEIGHTS, values @ _PROJECTION)


def _sum_over_levels(encoding: Encoding, mean: np.ndarray, sd: np.ndarray) -> ColumnMoments:
    scores, levels = (encoding.knots[1] - mean) / sd, encoding.levels
    probabilities = np.diff(ndtr(scores), prepend=0.0, append=1.0)
    total_mean = probabilities @ levels
    variance = (probabilities * (levels - total_mean[..., None]) ** 2).sum(-1)
    scores = np.clip(scores, -30, 30)
    heights = np.diff(levels) * np.exp(-(scores**2) / 2) / math.sqrt(2 * math.pi)
    terms = heights[..., None] * hermevander(scores, HERMITE_TERM_COUNT - 1)
    return ColumnMoments(total_mean, variance, terms.sum(-2) / _NORMS)


def compute_covariance(
    correlation: np.ndarray, coefficients: np.ndarray, variance: np.ndarray
) -> np.ndarray:
    """Sum Mehler's series. The exact ``variance`` on the diagonal keeps it positive semidefinite.

    Parameters
    ----------
    correlation : numpy.ndarray of shape (..., column_count, column_count)
        The latent correlations.
    coefficients : numpy.ndarray of shape (..., column_count, HERMITE_TERM_COUNT)
    variance : numpy.ndarray of shape (..., column_count)

    Returns
    -------
    numpy.ndarray of shape (..., column_count, column_count)
    """
    covariance = np.zeros_like(correlation)
    for term in np.moveaxis(coefficients, -1, 0)[::-1]:
        products = term[..., :, None] * term[..., None, :]
        covariance = correlation * (covariance + products)
    diagonal = np.arange(variance.shape[-1])
    covariance[..., diagonal, diagonal] = variance
    return covariance
