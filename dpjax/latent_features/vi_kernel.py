"""Mean-field inference for the linear-Gaussian Indian buffet model.

q has K features, with independent z_ik ~ Bernoulli(ν_ik). Each has one anchor row, whose ν is 1,
so that no column is empty and the IBP probability applies without truncation. With q(A) and
the Beta factors of the frequencies at their optimum,

    ELBO = log p(X | E[stats]) + Σ_k log α B(m_k, n - m_k + 1) - α H_n - log K! + H[q(Z)] + penalty,

at the means of ``hyper``. The penalty accounts for their uncertainty, as in ``kernels.vi.cavi``.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.kernels.row_pass.rows import Rows, Tile, reduce_tiles
from dpjax.latent_features.model import (
    LinearGaussianIBP,
    LogOddsField,
    compute_harmonic_number,
    compute_log_rates,
    compute_row_stats,
    compute_squared_error,
    get_cross_products,
)
from dpjax.numerics.backend import Array, apply_optimization_barrier, digamma, gammaln
from dpjax.numerics.gamma import compute_gamma_factor
from dpjax.numerics.linalg import matmul

# Finite, and within the float32 exponent range of a TPU's emulated float64.
PADDING_LOG_ODDS = -1e30


class PassResult(NamedTuple):
    """The result of one pass over the rows."""

    probabilities: Array  # ν: (tiles, capacity, width)
    stats: Array  # the expected statistics
    entropy: Array  # (capacity,)
    max_log_odds: Array  # (capacity,): the highest log odds of any row
    anchors: Array  # (capacity,): that row


def update_assignments(
    rows: Rows,
    probabilities: Array,
    field: LogOddsField,
    anchors: Array,
    active_count: Array | np.int32,
) -> PassResult:
    """Update ν for every row, one component at a time.

    Parameters
    ----------
    rows : Rows
        The standardized rows.
    probabilities : array of shape (tile_count, capacity, width)
        The current ν.
    field : LogOddsField
        The expected log odds, padded to the capacity.
    anchors : array of shape (capacity,)
        The row whose ν is fixed at 1 for each component, or -1.
    active_count : int32 scalar
        The number of components in use, including the offset, which is not updated.

    Returns
    -------
    PassResult
        The new ν and the sums over all rows.
    """
    capacity = len(anchors)

    def process_tile(result: PassResult, tile: Tile) -> PassResult:
        base_log_odds = matmul(field.weights, tile.x) + field.bias[:, None]

        def update_component(k: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            z, entropy, max_log_odds, best_rows = carry
            log_odds = apply_optimization_barrier(
                jnp.where(
                    tile.valid, base_log_odds[k] - matmul(field.coupling[k], z), PADDING_LOG_ODDS
                )
            )
            is_free = tile.row_indices != anchors[k]
            min_odds = apply_optimization_barrier(jnp.exp(-abs(log_odds)))
            probability = jnp.where(is_free & (log_odds < 0), min_odds, 1) / jnp.where(
                is_free, 1 + min_odds, 1
            )
            row_entropy = jnp.log(1 + min_odds) + abs(log_odds) * min_odds / (1 + min_odds)
            row = jnp.where(log_odds == log_odds.max(), tile.row_indices, -1).max()
            return (
                z.at[k].set(probability),
                entropy.at[k].add(row_entropy.sum(where=is_free)),
                max_log_odds.at[k].max(log_odds.max()),
                best_rows.at[k].set(jnp.where(log_odds.max() > max_log_odds[k], row, best_rows[k])),
            )

        z, *sums = jax.lax.fori_loop(
            1, active_count, update_component, (tile.get_slice(result.probabilities), *result[2:])
        )
        return PassResult(
            tile.set_slice(result.probabilities, z),
            result.stats + compute_row_stats(z, z, tile.x),
            *sums,
        )

    zeros = jnp.zeros((capacity, 2 + rows.tiles.shape[1] + capacity))
    result = reduce_tiles(
        rows,
        process_tile,
        PassResult(probabilities, zeros, zeros[:, 0], zeros[:, 0] - jnp.inf, anchors),
    )
    return result._replace(stats=compute_expected_stats(result.stats))


def compute_expected_stats(stats: Array) -> Array:
    """Convert sums over ν to expected statistics, using E[z²] = ν rather than ν²."""
    capacity, width = stats.shape
    variance = stats[:, :1] - stats
    return stats + np.eye(capacity, width, width - capacity) * variance


class Factors(NamedTuple):
    """The factors of q other than q(Z), given ν."""

    hyper: np.ndarray  # means
    shape: np.ndarray  # of their Gamma factors
    values: np.ndarray  # E[A]
    covariance: np.ndarray  # (K, K), of each column of A
    bound: float  # the ELBO minus H[q(Z)]


def optimize_factors(ibp: LinearGaussianIBP, stats: np.ndarray, hyper: np.ndarray) -> Factors:
    """Update q(A), the Gamma factors, and q(A) again. ``stats`` must have no empty component."""
    mean, root, _ = ibp.compute_value_posterior(stats, hyper)
    covariance = mean.shape[1] * root.T @ root
    error = compute_squared_error(stats, mean) + (get_cross_products(stats)[1] * covariance).sum()
    shape, rate = ibp.compute_hyper_posterior(
        stats, error, (mean[1:] ** 2).sum() + covariance[1:, 1:].trace()
    )
    means, log_mean_gap, kl = compute_gamma_factor(shape, rate, ibp.shape, ibp.rate)
    hyper = np.where(ibp.learned, means, hyper)
    mean, root, bound = ibp.compute_value_posterior(stats, hyper)
    bound += ((shape - ibp.shape) * log_mean_gap - kl).sum(where=ibp.learned)
    bound += compute_log_rates(stats, hyper[0]).sum() - hyper[0] * compute_harmonic_number(
        stats[0, 0]
    )
    shape, mean, covariance = np.asarray(shape), np.asarray(mean), np.asarray(root.T @ root)
    return Factors(hyper, shape, mean, covariance, float(bound - gammaln(len(stats))))


def compute_expected_field(factors: Factors, counts: np.ndarray) -> LogOddsField:
    """Compute the expected log odds under q, given the expected ``counts`` (K,) of rows."""
    log_odds = digamma(counts) - digamma(counts[0] - counts + 1)
    covariance = factors.values.shape[1] * factors.covariance
    return LogOddsField.from_values(factors.values, factors.hyper[1], log_odds, covariance)
