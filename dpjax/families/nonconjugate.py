"""The component model of ``Custom``: x ~ f(x | θ) and θ ~ p(θ), without sufficient statistics.

θ has B blocks of P unconstrained coordinates (``families.parameters``), and a component stores it
in its ``stats``. After the row count n come four sections, each an ``Expansion`` packed into
B (1 + P + P²) entries:

    section   stats                                    natural parameters
    0         Σ log f(x | θ), gradient and Hessian     1 for the value, otherwise 0
    1         n times the same for log p(θ)            0
    2         n times θ and the precision of q(θ)      0
    3         0                                        θ and the precision of q(θ)

The factor n makes every section additive over rows, and η · stats is the log-likelihood, as for
any family. Under VI, q(θ) = N(θ, precision⁻¹). Under a sampler, the precision is 0.

Samplers update θ by Metropolis–Hastings with a Newton proposal. VI takes expectations under q at
2P points, and one natural-gradient step per iteration. Rprop fits new components.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.data.scaling import Scaling
from dpjax.errors import InputError
from dpjax.families.base import TYPICAL_CAPACITY, ComponentModel
from dpjax.families.expansions import Expansion, compute_expansion, compute_newton_step
from dpjax.families.parameters import ColumnDistribution, ParameterizedDistribution
from dpjax.families.protocols import RowReducer, StatisticsFunction
from dpjax.families.ridgelines import PathPoints
from dpjax.numerics import linalg
from dpjax.numerics.backend import Array, PyTree, get_namespace
from dpjax.numerics.random_sources import RandomSource
from dpjax.numerics.segments import sum_by_label

INITIAL_CANDIDATE_COUNT, RPROP_STEP_COUNT = 16, 60
# A KL divergence is the mean over this many rows, in which no log density ratio is below the limit.
DIVERGENCE_ROW_COUNT, MIN_LOG_RATIO = 32, -50.0
SECTION_COUNT = 4
LIKELIHOOD_SECTION, PRIOR_SECTION, STATE_SECTION, NATURAL_SECTION = range(SECTION_COUNT)


def _compute_log_normal(value: Array, mean: Array, precision: Array) -> Array:
    """Compute log N(value | mean, precision⁻¹), up to a constant."""
    log_scale = jnp.log(linalg.get_diagonal(linalg.invert_cholesky_factor(precision))).sum(-1)
    weighted_residual = linalg.matvec(precision, value - mean)
    return -log_scale - ((value - mean) * weighted_residual).sum(-1) / 2


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NonconjugateModel(ComponentModel):
    """The component model of ``Custom``. The atoms are θ, of shape (..., capacity, B, P).

    Attributes
    ----------
    model : ParameterizedDistribution
        The likelihood and the prior.
    center, scale : array of shape (B, P)
        The median of the prior, and its scale, which bounds a Newton step.
    is_support_fixed : bool
        The value of ``has_fixed_support``.
    """

    model: ParameterizedDistribution
    center: Array
    scale: Array
    is_support_fixed: bool = field(metadata={"static": True})

    @property
    def _block_entry_count(self) -> int:
        parameter_count = self.center.shape[1]
        return 1 + parameter_count + parameter_count**2

    @property
    def statistic_count(self) -> int:
        return 1 + SECTION_COUNT * len(self.center) * self._block_entry_count

    @property
    def is_conjugate(self) -> bool:
        return False

    @property
    def has_fixed_support(self) -> bool:
        return self.is_support_fixed

    @property
    def scratch_size(self) -> int:
        return 16 * TYPICAL_CAPACITY * self.center.shape[1] * len(self.model.default_values)

    def configure_missing_values(self, missing: np.ndarray) -> Self:
        if self.model.is_multivariate and (missing.any(0) != missing.all(0)).any():
            raise InputError(
                "A Custom distribution of whole rows cannot integrate out a missing cell. Remove "
                "the incomplete rows, or use a univariate distribution or a built-in family."
            )
        return self

    def _pack_sections(self, first_entry: Array, sections: dict[int, Expansion]) -> Array:
        """Pack ``first_entry`` and ``sections`` on a last axis, with zeros for the others."""
        xp, shape = get_namespace(first_entry), (*first_entry.shape, len(self.center))
        parts = [first_entry[..., None]]
        for index in range(SECTION_COUNT):
            packed = xp.zeros((*shape, self._block_entry_count))
            if index in sections:
                packed = xp.concatenate([leaf.reshape(*shape, -1) for leaf in sections[index]], -1)
            parts.append(packed.reshape(*first_entry.shape, -1))
        return xp.concatenate(parts, -1)

    def _unpack_section(self, packed: Array, index: int) -> Expansion:
        block_count, size = self.center.shape
        sections = packed[..., 1:].reshape(*packed.shape[:-1], SECTION_COUNT, block_count, -1)
        entries = sections[..., index, :, :]
        matrix = entries[..., 1 + size :].reshape(*entries.shape[:-1], size, size)
        return Expansion(entries[..., 0], entries[..., 1 : 1 + size], matrix)

    def _pack_statistics(
        self, count: Array, likelihood: Expansion, prior: Expansion, q: Expansion
    ) -> Array:
        ones = get_namespace(count).ones_like(count)
        per_row = self._pack_sections(ones, {PRIOR_SECTION: prior, STATE_SECTION: q})
        totals = self._pack_sections(0 * count, {LIKELIHOOD_SECTION: likelihood})
        return count[:, None] * per_row + totals

    def _pack_natural_parameters(self, theta: Array, precision: Array) -> Array:
        ones = get_namespace(theta).ones_like(theta[..., 0])
        sections = {
            LIKELIHOOD_SECTION: Expansion(ones, 0 * theta, 0 * precision),
            NATURAL_SECTION: Expansion(0 * ones, theta, precision),
        }
        return self._pack_sections(0 * ones[..., 0], sections)

    def _unpack_statistics(self, stats: Array) -> tuple[Expansion, Expansion]:
        """Return the log posterior's expansion, and q, which approximates the prior if n = 0."""
        xp, count = get_namespace(stats), stats[..., :1]
        per_row, is_occupied = stats / xp.maximum(count, 1e-30), count[..., None] > 1e-30
        likelihood = self._unpack_section(stats, LIKELIHOOD_SECTION)
        prior = self._unpack_section(per_row, PRIOR_SECTION)
        zero, theta, precision = self._unpack_section(per_row, STATE_SECTION)
        prior_precision = linalg.embed_diagonal(self.scale**-2)
        q = Expansion(
            zero,
            xp.where(is_occupied, theta, self.center),
            xp.where(is_occupied[..., None], precision, prior_precision),
        )
        return Expansion(*map(xp.add, likelihood, prior)), q

    def compute_logits(self, natural_parameters: Array, x: Array) -> Array:
        theta = self._unpack_section(natural_parameters, NATURAL_SECTION).vector
        return natural_parameters[:, :1].astype(x.dtype) + self.log_density(theta, x)

    def compute_expected_statistics(
        self, natural_parameters: Array, x: Array
    ) -> tuple[Array, StatisticsFunction]:
        q = self._unpack_section(natural_parameters, NATURAL_SECTION)
        root, parameter_count = linalg.invert_cholesky_factor(q.matrix), self.center.shape[1]
        offsets = jnp.moveaxis(root, -2, 0) * parameter_count**0.5
        offsets = jnp.concatenate([offsets, -offsets])

        def average_over_points(values: Array, gradients: Array) -> Expansion:
            # By Price's theorem, the mean Hessian is E[gradient (precision offset)ᵀ].
            gradients = jnp.nan_to_num(gradients)
            hessian = linalg.outer(gradients, linalg.matvec(q.matrix[None], offsets)).mean(0)
            return Expansion(values.mean(0), gradients.mean(0), (hessian + hessian.mT) / 2)

        points = q.vector[None] + offsets
        terms, likelihood_pullback = jax.vjp(
            lambda theta: self.model.log_likelihood(theta[:, :, None], x), points
        )
        log_prior, prior_pullback = jax.vjp(self.model.log_prior, points)

        def sum_statistics(responsibilities: Array) -> Array:
            weights = jnp.broadcast_to(responsibilities.astype(float)[None, ..., None], terms.shape)
            values, gradients = (weights * terms).sum(2), likelihood_pullback(weights)[0]
            likelihood = average_over_points(values, gradients)
            prior = average_over_points(log_prior, prior_pullback(jnp.ones_like(log_prior))[0])
            count = responsibilities.sum(1).astype(float)
            return self._pack_statistics(count, likelihood, prior, q)

        return (natural_parameters[:, :1] + terms.mean(0).sum(-1)).astype(x.dtype), sum_statistics

    def _sum_log_likelihood(self, theta: Array, x: jax.Array, labels: jax.Array) -> jax.Array:
        """Sum the log-likelihood over the rows of each component, giving shape (capacity, B)."""
        terms = self.model.log_likelihood(theta[jnp.minimum(labels, len(theta) - 1)], x)
        return sum_by_label(lambda values: values, terms.T, labels, len(theta))

    def sum_statistics_by_label(
        self, natural_parameters: Array, x: jax.Array, labels: jax.Array
    ) -> Array:
        q = self._unpack_section(natural_parameters.astype(float), NATURAL_SECTION)
        count = sum_by_label(lambda tile: jnp.ones_like(tile[:1]), x, labels, len(q.vector))
        likelihood = compute_expansion(
            lambda theta: self._sum_log_likelihood(theta, x, labels), q.vector
        )
        prior = compute_expansion(self.model.log_prior, q.vector)
        return self._pack_statistics(count[:, 0], likelihood, prior, q)

    def _compute_statistics_at(self, theta: Array, reduce_rows: RowReducer) -> Array:
        eta = self.compute_natural_parameters(theta)
        return reduce_rows(lambda x, labels: self.sum_statistics_by_label(eta, x, labels))

    def _sample_prior(self, random_source: RandomSource, batch_shape: tuple[int, ...]) -> Array:
        uniforms = random_source.uniform((*batch_shape, 2))
        return self.model.map_batch(ParameterizedDistribution.sample_prior, batch_shape, uniforms)

    def initialize_parameters(
        self, random_source: RandomSource, stats: Array, reduce_rows: RowReducer
    ) -> Array:
        """Optimize θ from the best of several prior draws, and set q by a Laplace approximation."""
        import optax

        def compute_log_posterior(theta: jax.Array) -> Array:
            log_likelihood = reduce_rows(partial(self._sum_log_likelihood, theta))
            return log_likelihood + self.model.log_prior(theta)

        def compute_gradient(theta: jax.Array) -> jax.Array:
            tile_gradient = jax.grad(lambda *args: self._sum_log_likelihood(*args).sum())
            likelihood_gradient = reduce_rows(partial(tile_gradient, theta))
            prior_gradient = jax.grad(lambda theta: self.model.log_prior(theta).sum())(theta)
            return jnp.nan_to_num(likelihood_gradient + prior_gradient)

        draws = self._sample_prior(random_source, (INITIAL_CANDIDATE_COUNT,))
        draws = jnp.broadcast_to(draws[:, None], (len(draws), len(stats), *self.center.shape))
        best_indices = jax.lax.map(compute_log_posterior, draws).argmax(0)
        theta = jnp.take_along_axis(draws, best_indices[None, ..., None], 0)[0]
        if not self.has_fixed_support:
            return self._compute_statistics_at(theta, reduce_rows)
        optimizer = optax.rprop(0.05, min_step_size=1e-12, max_step_size=1.0)

        def take_rprop_step(_: int, carry: tuple[jax.Array, PyTree]) -> tuple[jax.Array, PyTree]:
            theta, state = carry
            step, state = optimizer.update(-compute_gradient(theta), state)
            return theta + step * self.scale[None], state

        initial_carry = theta, optimizer.init(theta)
        theta = jax.lax.fori_loop(0, RPROP_STEP_COUNT, take_rprop_step, initial_carry)[0]
        stats = self._compute_statistics_at(theta, reduce_rows)
        count = stats[:, 0]
        _, precision = compute_newton_step(self._unpack_statistics(stats)[0], count, self.scale)
        increment = Expansion(0 * theta[..., 0], 0 * theta, precision)
        per_row = self._pack_sections(0 * count, {STATE_SECTION: increment})
        total_increment = stats[:, :1] * per_row
        return stats + total_increment

    def resample_parameters(
        self, random_source: RandomSource, stats: Array, reduce_rows: RowReducer
    ) -> Array:
        """Propose θ' ~ N(θ + (1 - ρ) step, (1 - ρ²) precision⁻¹) in each block, with ρ random."""
        count, shape = stats[:, 0], (len(stats), *self.center.shape)
        # ρ is usually small. Its occasional values near 1 suit posteriors far from Gaussian.
        rho = 1 - jnp.exp(-6 * random_source.uniform(shape[:-1]) ** 3)[..., None]

        def build_proposal(stats: Array) -> tuple[Array, Array, tuple[Array, Array]]:
            """Return θ, its log posterior, and the mean and precision of the proposal from θ."""
            log_posterior, q = self._unpack_statistics(stats)
            step, precision = compute_newton_step(log_posterior, count, self.scale)
            precision /= (1 - rho**2)[..., None]
            return q.vector, log_posterior.value, (q.vector + (1 - rho) * step, precision)

        theta, log_posterior, (mean, precision) = build_proposal(stats)
        root = linalg.invert_cholesky_factor(precision)
        proposed_theta = mean + linalg.matvec(root.mT, random_source.normal(shape))
        proposed_stats = self._compute_statistics_at(proposed_theta, reduce_rows)
        _, proposed_log_posterior, reverse_proposal = build_proposal(proposed_stats)
        log_ratio = (
            proposed_log_posterior
            - log_posterior
            + _compute_log_normal(theta, *reverse_proposal)
            - _compute_log_normal(proposed_theta, mean, precision)
        )
        accepted = (jnp.log(random_source.uniform(shape[:-1])) < log_ratio) & (count > 0)[:, None]
        mask = jnp.tile(jnp.repeat(accepted, self._block_entry_count, 1), (1, SECTION_COUNT))
        entries = jnp.where(mask, proposed_stats[:, 1:], stats[:, 1:])
        return jnp.asarray(stats).at[:, 1:].set(entries)

    def compute_log_marginal(self, hyper: PyTree, stats: Array) -> Array:
        """Compute the lower bound E_q[log f + log p] + H[q] on the log marginal likelihood."""
        xp, (log_posterior, q) = get_namespace(stats), self._unpack_statistics(stats)
        scales = linalg.get_diagonal(linalg.invert_cholesky_factor(q.matrix))
        entropy = xp.log(scales) + np.log(2 * np.pi * np.e) / 2
        return xp.where(stats[..., 0] > 1e-30, (log_posterior.value + entropy.sum(-1)).sum(-1), 0)

    def compute_expected_natural_parameters(self, hyper: PyTree, stats: Array) -> Array:
        """Pack q after one natural-gradient step."""
        xp, (log_posterior, q) = get_namespace(stats), self._unpack_statistics(stats)
        step, precision = compute_newton_step(log_posterior, stats[..., 0], self.scale)
        precision = xp.where(stats[..., 0, None, None, None] > 1e-30, precision, q.matrix)
        return self._pack_natural_parameters(q.vector + step, precision)

    def sample_atoms(self, random_source: RandomSource, hyper: PyTree, stats: Array) -> Array:
        xp, q = get_namespace(stats), self._unpack_statistics(stats)[1]
        # A sampler stores a precision of 0, because its θ is already a posterior draw.
        is_variational = q.matrix[..., :1, :1] > 0
        precision = xp.where(is_variational, q.matrix, np.eye(q.vector.shape[-1]))
        root = xp.where(is_variational, linalg.invert_cholesky_factor(precision).mT, 0)
        offset = linalg.matvec(root, random_source.normal(q.vector.shape))
        prior_draws = self._sample_prior(random_source, stats.shape[:-1])
        return xp.where(stats[..., 0, None, None] > 1e-30, q.vector + offset, prior_draws)

    def compute_natural_parameters(self, atoms: Array) -> Array:
        return self._pack_natural_parameters(atoms, 0 * linalg.embed_diagonal(atoms))

    def constrain_atoms(self, hyper: PyTree, unconstrained: Array) -> tuple[Array, Array]:
        return unconstrained, self.model.log_prior(unconstrained).sum(-1)

    def compute_predictive_parameters(
        self, random_source: RandomSource, hyper: PyTree, stats: Array
    ) -> Array:
        return self.sample_atoms(random_source, hyper, stats)

    def compute_likelihood_parameters(self, atoms: Array) -> Array:
        return atoms

    def log_density(self, parameters: Array, x: Array) -> Array:
        return self.model.log_likelihood(parameters[:, None], x).sum(-1).astype(x.dtype)

    def get_conditional_distribution(
        self, parameters: Array, x: np.ndarray, component_indices: np.ndarray, column_index: int
    ) -> ColumnDistribution:
        # This call rejects the partly observed rows of a multivariate distribution.
        self.configure_missing_values(np.isnan(x))
        return ColumnDistribution(self.model, parameters[component_indices], column_index)

    def sample_predictive(
        self,
        random_source: RandomSource,
        hyper: PyTree,
        stats: np.ndarray,
        component_indices: np.ndarray,
    ) -> np.ndarray:
        theta = self.sample_atoms(random_source, hyper, stats[component_indices, 0])
        uniforms = random_source.uniform((len(theta), 2))
        return self.model.map_batch(
            ParameterizedDistribution.sample_row, component_indices.shape, theta, uniforms
        )

    def describe_atoms(self, atoms: Array, scaling: Scaling) -> dict[str, np.ndarray]:
        def map_atoms(method: Callable[..., PyTree]) -> PyTree:
            return self.model.map_batch(method, atoms.shape[:-2], atoms)

        suffix = f":{scaling.columns[0]}" if self.model.is_multivariate else ""
        values = map_atoms(ParameterizedDistribution.constrain_parameters)
        parameters = {name + suffix: value for name, value in values.items()}
        try:
            mean, variance = map_atoms(ParameterizedDistribution.compute_moments)
        except NotImplementedError:
            return parameters
        return {"mean": mean, "sd": np.sqrt(variance)} | parameters

    def compute_log_heights(
        self, hyper: PyTree, stats: np.ndarray, points: PathPoints, natural_parameters: np.ndarray
    ) -> np.ndarray:
        """Interpolate the unconstrained parameters, and estimate the divergence from draws."""
        theta = points.interpolate_values(np.asarray(self._unpack_statistics(stats)[1].vector))
        theta = np.repeat(theta.reshape(-1, *theta.shape[2:]), DIVERGENCE_ROW_COUNT, 0)
        # All points share their random numbers, so that the heights vary smoothly.
        uniforms = np.random.default_rng(0).random((DIVERGENCE_ROW_COUNT, 2))
        uniforms = np.resize(uniforms, (len(theta), 2))
        sample_row = ParameterizedDistribution.sample_row
        x = self.model.map_batch(sample_row, (len(theta),), theta, uniforms).T
        evaluated = self._unpack_section(natural_parameters, NATURAL_SECTION).vector
        with jax.enable_x64(True):
            own = np.asarray(self.model.log_likelihood(theta, x)).sum(-1)
            log_ratios = np.asarray(self.log_density(evaluated, x)) - own
        log_ratios = np.fmax(log_ratios, MIN_LOG_RATIO)
        mean_ratios = log_ratios.reshape(len(evaluated), -1, DIVERGENCE_ROW_COUNT).mean(2)
        return natural_parameters[:, :1] + mean_ratios.clip(max=0)

    def compute_embedding(self, x: np.ndarray) -> np.ndarray:
        x = np.where(x == x, x, self.model.default_values[:, None])
        lower, median, upper = np.quantile(x, [0.16, 0.5, 0.84], axis=1, keepdims=True)
        scale: np.ndarray = np.where(upper > lower, upper - lower, 1)
        return np.arcsinh((x - median) / scale)
