"""Gaussian components that share one covariance and differ in their means.

    x ~ N(μ, Σ),    μ ~ N(m, Σ₀).

The coordinates y = basis x turn Σ₀ into the identity and Σ into diag(1 / λ). There the columns are
independent, and T(x) = (1, y, y²). With n rows, and m expressed in the same coordinates,

    μ_j | rows ~ N((m_j + λ_j Σ y_j) / τ_j, 1 / τ_j),    τ_j = 1 + n λ_j.

λ is either fixed, or learned under λ_j ~ Gamma(PRECISION_SHAPE, PRECISION_RATE).
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from dpjax.data.scaling import Scaling, compute_robust_scaling
from dpjax.data.table import Support, Table
from dpjax.errors import InputError
from dpjax.families.base import prepend_one, zero_missing_values
from dpjax.families.gaussian_likelihood import GaussianLikelihood
from dpjax.families.missing_values import LOG_2PI, compute_conditional_moments
from dpjax.families.protocols import ConditionalDistribution, StatisticFactors
from dpjax.families.units import standardize_covariance, standardize_mean
from dpjax.numerics import linalg
from dpjax.numerics.backend import Array, get_namespace
from dpjax.numerics.gamma import compute_gamma_factor
from dpjax.numerics.random_sources import RandomSource

PRECISION_SHAPE, PRECISION_RATE = 1.0, 0.01


@dataclass(frozen=True)
class GaussianLocation:
    """Gaussian components with a shared covariance.

        x ~ N(μ, covariance),    μ ~ N(mean, mean_covariance).

    Arguments are in the units of the data and are held fixed. Each covariance is a positive
    definite matrix of shape (column_count, column_count), its diagonal, or a multiple of the
    identity. ``fit`` validates the arguments against the columns.

    Parameters
    ----------
    covariance : float or array_like, optional
        The covariance within a component. By default, a diagonal matrix is learned, which
        requires a diagonal ``mean_covariance``.
    mean : float or array_like of shape (column_count,), optional
        The prior mean of μ. The default is the median of each column.
    mean_covariance : float or array_like, optional
        The prior covariance of μ. The default is diagonal, and holds the mean squared distance of
        each column from its median.
    """

    covariance: ArrayLike | None = None
    mean: ArrayLike | None = None
    mean_covariance: ArrayLike | None = None
    support: ClassVar[Support] = "real"

    def compute_scaling(self, table: Table) -> Scaling:
        """Standardize the columns robustly. See ``Family.compute_scaling``."""
        return compute_robust_scaling(table, learn_scale=self.covariance is None)

    def bind(self, scaling: Scaling, table: Table) -> "NormalMeans":
        """Validate the arguments and diagonalize both covariances. See ``Family.bind``."""
        prior = np.diag((scaling.deviation / scaling.scale) ** 2)
        if self.mean_covariance is not None:
            prior = standardize_covariance("mean_covariance", self.mean_covariance, scaling)
        if self.covariance is None and np.count_nonzero(prior) > len(prior):
            raise InputError(
                "covariance=None requires a diagonal mean_covariance. Pass covariance too, or "
                "remove the off-diagonal entries of mean_covariance."
            )
        basis, precision = np.linalg.inv(np.linalg.cholesky(prior)), None
        if self.covariance is not None:
            covariance = standardize_covariance("covariance", self.covariance, scaling)
            variances, eigenvectors = np.linalg.eigh(basis @ covariance @ basis.T)
            basis, precision = eigenvectors.T @ basis, 1 / variances
        return NormalMeans(
            basis=basis,
            log_det=np.linalg.slogdet(basis)[1],
            mean=basis @ standardize_mean(self.mean, scaling),
            precision=precision,
            rounding=basis**2 @ scaling.rounding_variance,
        )


class LocationAtoms(NamedTuple):
    """μ and λ in the coordinates y, each of shape (..., capacity, column_count)."""

    mean: Array
    precision: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NormalMeans(GaussianLikelihood):
    """The component model of ``GaussianLocation``. ``hyper`` is λ, of shape (..., column_count).

    Attributes
    ----------
    basis : array of shape (column_count, column_count)
    log_det : scalar
        log |basis|, the log Jacobian of y.
    mean : array of shape (column_count,)
        The prior mean of μ, in the coordinates y.
    precision : array of shape (column_count,), or None
        λ, or None if it is learned.
    rounding : array of shape (column_count,)
        The variance of the rounding error in y.
    """

    basis: Array
    log_det: Array
    mean: Array
    precision: Array | None
    rounding: Array

    @property
    def statistic_count(self) -> int:
        return 1 + 2 * len(self.mean)

    def compute_sufficient_statistics(self, x: Array) -> Array:
        x = zero_missing_values(x) if self.has_latent_values else x
        y = linalg.matmul(self.basis.astype(x.dtype), x)
        return prepend_one(y, y * y)

    @property
    def statistic_factors(self) -> StatisticFactors | None:
        if self.has_latent_values:
            return None
        indices = np.arange(1, len(self.mean) + 1)
        return StatisticFactors(
            lambda x: self.compute_sufficient_statistics(x)[: 1 + len(indices)],
            np.concatenate([[0], 0 * indices, indices]),
            np.concatenate([[0], indices, indices]),
        )

    def _unpack_natural_parameters(self, natural_parameters: Array) -> tuple[Array, Array]:
        basis, column_count = self.basis.astype(natural_parameters.dtype), len(self.mean)
        precisions = -2 * natural_parameters[:, None, 1 + column_count :]
        weighted_basis = precisions * basis.T[None]
        linear = linalg.matmul(natural_parameters[:, 1 : 1 + column_count], basis)
        return linear, linalg.matmul(weighted_basis, basis)

    def _unpack_statistics(self, stats: Array) -> tuple[Array, Array, Array]:
        """Return n, Σ y and Σ y², the last including the rounding variance."""
        count, column_count = stats[..., :1], len(self.mean)
        rounding_terms = count * self.rounding
        squares = stats[..., 1 + column_count :] + rounding_terms
        return count, stats[..., 1 : 1 + column_count], squares

    def _compute_posterior(self, hyper: Array, stats: Array) -> tuple[LocationAtoms, Array]:
        """Return the atoms at the posterior mean, and the posterior variance of μ."""
        count, total, _ = self._unpack_statistics(stats)
        precision = get_namespace(stats).broadcast_to(hyper[..., None, :], total.shape)
        variance = 1 / (1 + count * precision)
        return LocationAtoms((self.mean + precision * total) * variance, precision), variance

    def _sum_squared_residuals(self, mean: Array, stats: Array) -> Array:
        """Return Σ (y - mean)² over the rows of each component."""
        count, total, squares = self._unpack_statistics(stats)
        cross_terms, mean_squares = 2 * mean * total, count * mean**2
        return squares - cross_terms + mean_squares

    def _pack_gaussian(self, atoms: LocationAtoms, extra_variance: Array | float) -> Array:
        """Return the η of log N(y | atoms) - λ · extra_variance / 2, as a density of x."""
        xp, (mean, precision) = get_namespace(atoms.mean), atoms
        second_moment = mean**2 + extra_variance
        quadratic = precision * second_moment
        terms = xp.log(precision) - LOG_2PI - quadratic
        constant = terms.sum(-1, keepdims=True) / 2 + self.log_det
        return xp.concatenate([constant, precision * mean, -precision / 2], axis=-1)

    def compute_log_marginal(self, hyper: Array, stats: Array) -> Array:
        atoms, variance = self._compute_posterior(hyper, stats)
        log_likelihood = (self.compute_natural_parameters(atoms) * stats).sum(-1)
        terms = get_namespace(stats).log(variance) - (atoms.mean - self.mean) ** 2
        return log_likelihood + terms.sum(-1) / 2

    def compute_expected_natural_parameters(self, hyper: Array, stats: Array) -> Array:
        atoms, variance = self._compute_posterior(hyper, stats)
        return self._pack_gaussian(atoms, variance + self.rounding)

    def sample_atoms(
        self, random_source: RandomSource, hyper: Array, stats: Array
    ) -> LocationAtoms:
        atoms, variance = self._compute_posterior(hyper, stats)
        offset = random_source.normal(variance.shape) * variance**0.5
        return atoms._replace(mean=atoms.mean + offset)

    def compute_natural_parameters(self, atoms: LocationAtoms) -> Array:
        return self._pack_gaussian(atoms, self.rounding)

    def _compute_precision_posterior(self, residuals: Array, stats: Array) -> tuple[Array, Array]:
        """Return the Gamma shape and rates of λ given each component's squared residuals."""
        rate = PRECISION_RATE + get_namespace(stats).maximum(residuals.sum(0), 0) / 2
        return PRECISION_SHAPE + stats[:, 0].sum() / 2, rate

    def initialize_hyperparameters(self, stats: Array) -> Array:
        xp = get_namespace(stats)
        if self.precision is not None:
            return xp.asarray(self.precision)
        count, total, _ = self._unpack_statistics(stats)
        residuals = self._sum_squared_residuals(total / xp.maximum(count, 1), stats)
        shape, rate = self._compute_precision_posterior(residuals, stats)
        return shape / rate

    def resample_hyperparameters(
        self, random_source: RandomSource, hyper: Array, atoms: LocationAtoms, stats: Array
    ) -> Array:
        if self.precision is not None:
            return hyper
        xp, residuals = get_namespace(stats), self._sum_squared_residuals(atoms.mean, stats)
        shape, rate = self._compute_precision_posterior(residuals, stats)
        return xp.exp(random_source.log_gamma(xp.broadcast_to(shape, rate.shape))) / rate

    def optimize_hyperparameters(
        self, hyper: Array, stats: Array, active: Array
    ) -> tuple[Array, Array]:
        xp = get_namespace(stats)
        if self.precision is not None:
            return hyper, xp.zeros(3)
        atoms, variance = self._compute_posterior(hyper, stats)
        uncertainty = stats[:, :1] * variance
        residuals = self._sum_squared_residuals(atoms.mean, stats) + uncertainty
        shape, rate = self._compute_precision_posterior(residuals, stats)
        mean, jensen_gap, kl = compute_gamma_factor(shape, rate, PRECISION_SHAPE, PRECISION_RATE)
        per_row = len(self.mean) * jensen_gap / 2
        return mean, xp.stack([-kl.sum(), xp.zeros_like(jensen_gap), per_row])

    def unconstrain_atoms(self, atoms: LocationAtoms) -> Array:
        return atoms.mean

    def constrain_atoms(self, hyper: Array, unconstrained: Array) -> tuple[LocationAtoms, Array]:
        mean = unconstrained
        atoms = LocationAtoms(mean, get_namespace(mean).broadcast_to(hyper, mean.shape))
        return atoms, -((mean - self.mean) ** 2).sum(-1) / 2

    def _compute_predictive_atoms(self, hyper: Array, stats: Array) -> LocationAtoms:
        """Return the Gaussian of the next row, whose variance is 1 / λ + 1 / τ."""
        atoms, variance = self._compute_posterior(hyper, stats)
        return atoms._replace(precision=1 / (1 / atoms.precision + variance))

    def compute_predictive_cache(self, hyper: Array, stats: Array) -> Array:
        atoms = self._compute_predictive_atoms(hyper, stats.T.astype(float))
        return self.compute_likelihood_parameters(atoms).T.astype(stats.dtype)

    def compute_log_predictive(
        self, hyper: Array, stats: Array, cache: Array, row_statistics: Array
    ) -> Array:
        # The rounding term is omitted: the shared covariance makes it equal for all components.
        return (cache * row_statistics[:, None, None]).sum(0)

    def compute_predictive_parameters(
        self, random_source: RandomSource, hyper: Array, stats: Array
    ) -> Array:
        return self.compute_likelihood_parameters(self._compute_predictive_atoms(hyper, stats))

    def compute_likelihood_parameters(self, atoms: LocationAtoms) -> Array:
        return self._pack_gaussian(atoms, 0.0)

    def log_density(self, parameters: Array, x: Array) -> Array:
        return self.compute_logits(parameters, x)

    def get_conditional_distribution(
        self, parameters: Array, x: np.ndarray, component_indices: np.ndarray, column_index: int
    ) -> ConditionalDistribution:
        from scipy.stats import norm

        mean, variance, _ = compute_conditional_moments(
            *self._unpack_natural_parameters(parameters), x, component_indices, column_index
        )
        return norm(mean, np.sqrt(variance))

    def sample_predictive(
        self,
        random_source: RandomSource,
        hyper: Array,
        stats: np.ndarray,
        component_indices: np.ndarray,
    ) -> np.ndarray:
        atoms = self._compute_predictive_atoms(hyper, stats)
        mean, precision = (leaf[component_indices, 0] for leaf in atoms)
        y = np.asarray(mean + random_source.normal(mean.shape) / np.sqrt(precision))
        return y @ np.linalg.inv(self.basis).T

    def describe_atoms(self, atoms: LocationAtoms, scaling: Scaling) -> dict[str, np.ndarray]:
        inverse_basis = np.linalg.inv(self.basis)
        root = scaling.scale[:, None] * inverse_basis / np.sqrt(atoms.precision)[..., None, :]
        return {
            "mean": scaling.unstandardize(np.asarray(atoms.mean) @ inverse_basis.T),
            "sd": np.linalg.norm(root, axis=-1),
            "covariance": root @ root.mT,
        }
