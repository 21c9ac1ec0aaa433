"""A linear classifier from a few labeled rows, and class proportions from unlabeled rows."""

from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax, softmax

# Estimates use at most this many rows of a table, and as many labeled rows.
MAX_SAMPLE_ROWS = 8192
EM_ITERATIONS = 30
# The prior standard deviation of an intercept. That of a standardized slope is 1.
INTERCEPT_SD = 5.0
TINY = 1e-30


class LinearDiscriminant(NamedTuple):
    """Multinomial logistic regression, in units of the spread within mixture components.

    Attributes
    ----------
    means : numpy.ndarray of shape (component_count, dimension)
        The mean of each component, from which missing coordinates are imputed.
    center, scale : numpy.ndarray of shape (dimension,)
        The overall mean, and the pooled standard deviation within the components.
    coefficients : numpy.ndarray of shape (dimension + 1, class_count)
        The slopes, followed by the intercepts.
    """

    means: np.ndarray
    center: np.ndarray
    scale: np.ndarray
    coefficients: np.ndarray

    def build_design(self, points: np.ndarray, memberships: np.ndarray) -> np.ndarray:
        """Standardize ``points`` (row_count, dimension), and append the intercept's column."""
        imputed = memberships @ (self.means - self.center)
        standardized = np.where(np.isnan(points), imputed, points - self.center) / self.scale
        return np.column_stack([standardized, np.full(len(points), INTERCEPT_SD)])

    def compute_logits(self, points: np.ndarray, memberships: np.ndarray) -> np.ndarray:
        """Compute log p(x | class) up to a term in x, of shape (row_count, class_count)."""
        return self.build_design(points, memberships) @ self.coefficients


def select_real_columns(standardized: np.ndarray, supports: tuple[str, ...]) -> np.ndarray:
    """Select and transpose the real columns of a tile, to the shape (row_count, dimension)."""
    return standardized[np.flatnonzero(np.array(supports) == "real")].T


def fit_discriminant(
    labeled: tuple[np.ndarray, np.ndarray],
    indicators: np.ndarray,
    sample: tuple[np.ndarray, np.ndarray],
) -> LinearDiscriminant:
    """Find the posterior mode of the coefficients under independent standard normal priors.

    Parameters
    ----------
    labeled, sample : tuple of numpy.ndarray
        The labeled rows, and a uniform sample of all rows. Each has coordinates of shape
        (row_count, dimension), with NaN for missing values, and component probabilities of shape
        (row_count, component_count).
    indicators : numpy.ndarray of shape (labeled_count, class_count)
        The one-hot class of each labeled row.

    Returns
    -------
    LinearDiscriminant
        Its logits exclude the class frequencies of the labeled rows.
    """
    from scipy.optimize import minimize

    (points, memberships), is_observed = sample, ~np.isnan(sample[0])
    counts = memberships.T @ is_observed
    totals = counts.sum(0) + TINY
    center = np.nan_to_num(points).T @ memberships.sum(1) / totals
    centered = np.where(is_observed, points - center, 0)
    offsets = memberships.T @ centered / (counts + TINY)
    variance = (centered**2).T @ memberships.sum(1) / totals
    within = np.maximum(variance - (counts * offsets**2).sum(0) / totals, 1e-6 * variance)
    shape = len(center) + 1, indicators.shape[1]
    scale = np.where(within > 0, np.sqrt(within), 1)
    discriminant = LinearDiscriminant(center + offsets, center, scale, np.zeros(shape))
    design, log_counts = discriminant.build_design(*labeled), np.log(indicators.sum(0) + TINY)

    def compute_loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        log_probabilities = log_softmax(design @ flat.reshape(shape) + log_counts, axis=1)
        gradient = design.T @ (np.exp(log_probabilities) - indicators)
        return flat @ flat / 2 - (indicators * log_probabilities).sum(), flat + gradient.ravel()

    result = minimize(compute_loss, np.zeros(shape).ravel(), jac=True, method="L-BFGS-B")
    return discriminant._replace(coefficients=result.x.reshape(shape))


def combine_evidence(weights: np.ndarray, log_densities: np.ndarray) -> np.ndarray:
    """Normalize ``weights * exp(log_densities)`` over the classes, which are the last axis."""
    return softmax(np.log(weights + TINY) + log_densities, axis=-1)


def estimate_proportions(support: np.ndarray, log_densities: np.ndarray) -> np.ndarray:
    """Estimate the class proportions of unlabeled rows by EM.

    Parameters
    ----------
    support : numpy.ndarray of shape (row_count, class_count)
        The probability that each class is possible for each row.
    log_densities : numpy.ndarray of shape (row_count, class_count)
        log p(x | class), up to a term in x.

    Returns
    -------
    numpy.ndarray of shape (class_count,)
        Positive proportions that sum to 1.
    """
    counts, row_weights = np.ones(support.shape[1]), support.max(1)
    for _ in range(EM_ITERATIONS):
        counts = 1 + row_weights @ combine_evidence(support * counts, log_densities)
    return counts / counts.sum()
