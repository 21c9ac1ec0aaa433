"""Per-feature computations of the linear-Gaussian Indian buffet model, for NumPy and JAX.

    x_i ~ N(Σ_k z_ik a_k, σ² I),   a_k ~ N(0, τ² I),   Z ~ IBP(α)

K is the capacity, d the column count and n the row count. Component 0 is the offset: every row
has it, and its prior has a separate scale. ``hyper`` is (α, 1/σ², 1/τ²). ``stats``, of shape
(K, 2 + d + K), is Σ_i z_ik (1, |x_i|², x_i, z_i). Its first column therefore counts the rows of
each component, and an empty component has a row and a column of zeros.
"""

from typing import NamedTuple, Self, cast

import numpy as np

from dpjax.numerics.backend import Array, digamma, gammaln, get_namespace
from dpjax.numerics.linalg import get_diagonal, invert_cholesky_factor, matmul

MAX_FEATURES = 254
TOO_MANY_FEATURES_MESSAGE = (
    f"The fit needs more than {MAX_FEATURES} features at once, which is the limit. Outlying rows "
    "each take a feature, and continuous variation takes many: remove the outliers, fix a larger "
    "noise, or lower alpha."
)


def compute_row_stats(z_subset: Array, z: Array, x: Array) -> Array:
    """Compute the rows of ``stats`` for ``z_subset``, a subset of z (K, n), given x (d, n)."""
    sums = [z_subset.sum(1)[:, None], (z_subset * (x * x).sum(0)[None]).sum(1)[:, None]]
    return get_namespace(x).concatenate([*sums, matmul(z_subset, x.T), matmul(z_subset, z.T)], 1)


def get_cross_products(stats: Array) -> tuple[Array, Array]:
    """Return ZᵀX (K, d) and ZᵀZ (K, K)."""
    return stats[:, 2 : -len(stats)], stats[:, -len(stats) :]


def get_feature_mask(stats: Array) -> Array:
    """Return a mask (K,) of the components that contain a feature, which excludes the offset."""
    return (stats[:, 0] > 0) & (np.arange(len(stats)) > 0)


def compute_harmonic_number(n: Array) -> Array:
    return digamma(n + 1) + np.euler_gamma


def compute_log_rates(stats: Array, alpha: Array) -> Array:
    """Compute the log rates (K,): a column of Z with m ones has the rate α B(m, n - m + 1)."""
    xp, n = get_namespace(stats), stats[0, 0]
    m = xp.clip(stats[:, 0], 1, n)
    log_beta = gammaln(m) + gammaln(n - m + 1) - gammaln(n + 1)
    return xp.where(get_feature_mask(stats), xp.log(alpha) + log_beta, 0)


def compute_squared_error(stats: Array, values: Array) -> Array:
    """Compute |X - Z A|², where A is ``values`` (K, d)."""
    cross, gram = get_cross_products(stats)
    coefficients = matmul(gram, values) - 2 * cross
    error = stats[0, 1] + (values * coefficients).sum()
    return get_namespace(stats).maximum(error, 0)


def compute_normal_log_density(value_count: Array, precision: Array, squares: Array) -> Array:
    """Compute the log density of centered normal values from their count and sum of squares."""
    return (
        value_count * get_namespace(squares).log(precision / (2 * np.pi)) - precision * squares
    ) / 2


class ValuePosterior(NamedTuple):
    """Given Z, the columns of A are independent, and share the covariance rootᵀ root."""

    mean: Array  # (K, d)
    root: Array  # (K, K)
    log_evidence: Array  # log p(X | Z, σ, τ)


class LinearGaussianIBP(NamedTuple):
    """The priors of the model. Each array of shape (3,) has one entry per element of ``hyper``."""

    start: Array  # the initial values, which stay fixed unless learned
    learned: Array
    shape: Array  # of the Gamma priors
    rate: Array
    offset_scale: (
        Array | float
    )  # the prior standard deviation of the offset; 0 fixes it at the origin

    def get_initial_alpha(self) -> Array:
        return self.start

    def get_traced_values[A: Array](self, hyper: A) -> dict[str, A]:
        values = {"alpha": hyper[0], "noise": hyper[1] ** -0.5, "feature_scale": hyper[2] ** -0.5}
        return cast(dict[str, A], values)

    def compute_value_posterior(self, stats: Array, hyper: Array) -> ValuePosterior:
        """Compute the conditional distribution of A given ``stats`` and ``hyper``.

        With S the diagonal matrix of prior standard deviations, the covariance of each column is
        S (I + S ZᵀZ S / σ²)⁻¹ S.
        """
        xp, (cross, gram), precision = get_namespace(stats), get_cross_products(stats), hyper[1]
        scale = xp.where(
            np.arange(len(stats)) == 0,
            self.offset_scale,
            get_feature_mask(stats) * hyper[2] ** -0.5,
        )
        inverse = invert_cholesky_factor(
            np.eye(len(stats)) + precision * scale[:, None] * gram * scale[None]
        )
        root = inverse * scale[None]
        whitened, column_count = matmul(root, cross), cross.shape[1]
        squares = stats[0, 1] - precision * (whitened**2).sum()
        log_evidence = compute_normal_log_density(stats[0, 0] * column_count, precision, squares)
        log_evidence += column_count * xp.log(get_diagonal(inverse)).sum()
        return ValuePosterior(precision * matmul(root.T, whitened), root, log_evidence)

    def compute_hyper_posterior(
        self, stats: Array, error: Array, squared_norm: Array
    ) -> tuple[Array, Array]:
        """Compute the Gamma shapes and rates of ``hyper``, given |X - Z A|² and |A[1:]|²."""
        xp, n, column_count = (
            get_namespace(stats),
            stats[0, 0],
            get_cross_products(stats)[0].shape[1],
        )
        feature_count = get_feature_mask(stats).sum(dtype=float)
        shape = xp.stack([feature_count, n * column_count / 2, feature_count * column_count / 2])
        return self.shape + shape, self.rate + xp.stack(
            [compute_harmonic_number(n), error / 2, squared_norm / 2]
        )


class LogOddsField(NamedTuple):
    """The log odds of z_k, given a row's other features, are (weights x + bias - coupling z)_k."""

    weights: Array  # (K, d)
    bias: Array  # (K,)
    coupling: Array  # (K, K), with a zero diagonal

    @classmethod
    def from_values(
        cls,
        values: Array,
        precision: Array | float,
        log_odds: Array,
        covariance: Array | float = 0.0,
    ) -> Self:
        """Create the log odds from E[A] = ``values`` and ``covariance`` = E[A Aᵀ] - E[A] E[A]ᵀ."""
        products = matmul(values, values.T) + covariance
        second_moment = cast(Array, precision * products)
        bias = log_odds - get_diagonal(second_moment) / 2
        off_diagonal = 1 - np.eye(len(values))
        return cls(precision * values, bias, second_moment * off_diagonal)
