"""The Gaussian likelihood of B blocks of b columns, in exponential family form.

T(x) = (1, x, the products x_i x_j with i ≤ j within each block). With Σ⁻¹ = Wᵀ W and d = B b,

    η · T(x) = log |W| - |W x - W μ|² / 2 - tr(Σ⁻¹ D) / 2 - (d / 2) log 2π,

which is the mean of the log density over a rounding error of covariance D.
"""

from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

from dpjax.families.base import prepend_one, zero_missing_values
from dpjax.families.gaussian_likelihood import GaussianLikelihood
from dpjax.families.missing_values import LOG_2PI
from dpjax.families.protocols import StatisticFactors
from dpjax.numerics import linalg
from dpjax.numerics.backend import Array, get_namespace
from dpjax.numerics.random_sources import RandomSource

LOG_PI, LOG_2 = float(np.log(np.pi)), float(np.log(2))


class GaussianAtoms(NamedTuple):
    """N(μ, Σ), represented as W x ~ N(shift, I), so that Σ⁻¹ = Wᵀ W and shift = W μ."""

    whitener: Array  # (..., capacity, B, b, b): W
    shift: Array  # (..., capacity, B, b)
    log_det: Array  # (..., capacity): log |W|, summed over the blocks


class StatisticLayout(NamedTuple):
    """The order of the statistics: T(x) = y[left] * y[right], with y = (1, x)."""

    left: np.ndarray  # (statistic_count,)
    right: np.ndarray  # (statistic_count,)
    product_indices: np.ndarray  # (B, b, b): the index in T(x) of each block's x_i x_j


@cache
def build_statistic_layout(block_count: int, block_size: int) -> StatisticLayout:
    """Build the layout for ``block_count`` blocks of ``block_size`` columns."""
    column_count = block_count * block_size
    i, j = np.triu_indices(block_size)
    block_starts = 1 + block_size * np.arange(block_count)[:, None]
    left = np.concatenate([np.zeros(1 + column_count, int), (block_starts + i).ravel()])
    right = np.concatenate([np.arange(1 + column_count), (block_starts + j).ravel()])
    product_indices = np.empty((block_count, block_size, block_size), np.int32)
    upper_indices = np.arange(1 + column_count, len(left)).reshape(block_count, -1)
    product_indices[:, i, j] = product_indices[:, j, i] = upper_indices
    return StatisticLayout(left.astype(np.int32), right.astype(np.int32), product_indices)


@dataclass(frozen=True)
class NormalWishartLikelihood(GaussianLikelihood):
    """The fields of the model, and its computations on tiles.

    Attributes
    ----------
    mean : array of shape (B, b)
        The prior mean m.
    kappas, log_kappa_prior : array of shape (J,)
        The values of κ and their log prior probabilities.
    df : scalar
        The degrees of freedom ν.
    scale : array of shape (B, b, b), or None
        The scale matrix Ψ. None means that Ψ = diag(ψ) is learned.
    rounding : array of shape (B, b)
        The diagonal of D.
    tight_probability : scalar
        ε of ``component_scales``, which affects only the results of a fit.
    """

    mean: Array
    kappas: Array
    log_kappa_prior: Array
    df: Array | np.float64
    scale: Array | None
    rounding: Array
    tight_probability: Array | np.float64 = field(default=np.float64(0), kw_only=True)

    @property
    def _statistic_layout(self) -> StatisticLayout:
        return build_statistic_layout(*self.mean.shape)

    @property
    def _is_diagonal(self) -> bool:
        return self.mean.shape[0] > 1

    @property
    def statistic_count(self) -> int:
        return len(self._statistic_layout.left)

    @property
    def scratch_size(self) -> int:
        return 0 if self._is_diagonal else super().scratch_size

    @property
    def statistic_factors(self) -> StatisticFactors | None:
        if self.has_latent_values:
            return None
        layout = self._statistic_layout
        return StatisticFactors(prepend_one, layout.left, layout.right)

    def compute_sufficient_statistics(self, x: Array) -> Array:
        x = zero_missing_values(x) if self.has_latent_values else x
        if self.mean.shape[1] == 1:
            return prepend_one(x, x * x)
        layout, y = self._statistic_layout, prepend_one(x)
        return y[layout.left] * y[layout.right]

    def _pack_quadratic(self, whitener: Array, shift: Array, constant: Array | float) -> Array:
        """Return the η for which η · T(x) = constant - |W x - shift|² / 2."""
        i, j = np.triu_indices(self.mean.shape[1])
        precision = linalg.square_matmul(whitener.mT, whitener)
        intercept = constant - (shift**2).sum((-2, -1)) / 2
        linear = linalg.matvec(whitener.mT, shift)
        coefficients = np.where(i == j, -0.5, -1.0)
        quadratic = precision[..., i, j] * coefficients
        parts = [intercept, linear, quadratic]
        flat_parts = [part.reshape(*shift.shape[:-2], -1) for part in parts]
        return get_namespace(shift).concatenate(flat_parts, axis=-1)

    def compute_natural_parameters(self, atoms: GaussianAtoms) -> Array:
        rounding_trace = ((atoms.whitener**2).sum(-2) * self.rounding).sum((-2, -1))
        constant = atoms.log_det - (self.mean.size * (LOG_2 + LOG_PI) + rounding_trace) / 2
        return self._pack_quadratic(atoms.whitener, atoms.shift, constant)

    def _unpack_natural_parameters(self, natural_parameters: Array) -> tuple[Array, Array]:
        """Return the linear term and the precision, of which a diagonal model has the diagonal."""
        column_count = self.mean.size
        linear = natural_parameters[:, 1 : 1 + column_count]
        if self._is_diagonal:
            return linear, -2 * natural_parameters[:, 1 + column_count :]
        factors = -(1 + np.eye(column_count, dtype=natural_parameters.dtype))[None]
        product_indices = self._statistic_layout.product_indices[0]
        return linear, natural_parameters[:, product_indices] * factors

    def _integrate_missing_values(self, natural_parameters: Array, x: Array) -> Array:
        if not self._is_diagonal:
            return super()._integrate_missing_values(natural_parameters, x)
        linear, precision = self._unpack_natural_parameters(natural_parameters)
        log_integrals = (linear**2 / precision - get_namespace(x).log(precision) + LOG_2PI) / 2
        return linalg.matmul(log_integrals, (x != x).astype(x.dtype))

    def sample_missing_values(
        self, random_source: RandomSource, natural_parameters: Array, x: Array, labels: Array
    ) -> Array:
        if not (self._is_diagonal and self.has_latent_values):
            return super().sample_missing_values(random_source, natural_parameters, x, labels)
        linear, precision = self._unpack_natural_parameters(natural_parameters)
        linear, precision = linear[labels].T, precision[labels].T
        noise = random_source.normal(x.shape) * precision**0.5
        draws = (linear + noise) / precision
        return get_namespace(x).where(x == x, x, draws.astype(x.dtype))
