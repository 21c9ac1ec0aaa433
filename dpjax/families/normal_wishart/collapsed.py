"""The normal–inverse-Wishart predictive density for collapsed Gibbs sampling.

The next row adds its own rounding variance D to Ψₙ. In each block, the ratio of marginal
likelihoods is therefore a mixture over κ of Student t kernels,

    m(stats + T(x)) / m(stats) ∝ Σ_κ exp(c) (1 + |W x - W mₙ|²)^(-(νₙ + 1) / 2),

    Wᵀ W = (κₙ / (κₙ + 1)) (Ψₙ + D)⁻¹,
    exp(c) = p(κ | rows) |W| (|Ψₙ| / |Ψₙ + D|)^(νₙ / 2) Γ((νₙ + 1) / 2) / Γ((νₙ + 1 - b) / 2).

The cache holds (νₙ + 1) / 2, followed by c, W mₙ and W for each κ and block.

Proposals for many rows at once average over κ instead, and treat D to first order. With
q = (x - mₙ)ᵀ Ψₙ⁻¹ (x - mₙ), and s = 1 for a new row or -1 for one of the component's own,

    log p(x | the other rows) ≈ c(s) - ((s νₙ + 1) / 2) log(1 + s q κₙ / (κₙ + s)).
"""

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.families.normal_wishart.likelihood import LOG_PI
from dpjax.families.normal_wishart.posterior import (
    NormalWishartPosterior,
    append_axes,
    compute_precision_root,
)
from dpjax.numerics import linalg
from dpjax.numerics.backend import Array, apply_optimization_barrier, cast_floats, gammaln


def _compute_gamma_ratio(a: jax.Array, block_size: int) -> jax.Array:
    """Compute (Γ(a + b / 2) / Γ(a))^(1 / b), without a logarithm if b is 1 or 2."""
    if block_size > 2:
        return jnp.exp((gammaln(a + block_size / 2) - gammaln(a)) / block_size)
    if block_size == 2:
        return jnp.sqrt(a)
    # Γ(z + 3/4)² / Γ(z + 1/4)² = z + 1 / 32z - 9 / 2048z³ + 153 / 65536z⁵, to 1e-9 from z = 6.
    z = a + 5.75
    inverse = 1 / z
    numerator: jax.Array | float = 1.0
    denominator: jax.Array | float = 1.0
    for j in range(6):
        numerator = numerator * ((a + j) * inverse)
        denominator = denominator * ((a + j + 0.5) * inverse)
    square = inverse * inverse
    series = 1 + square * (1 / 32 + square * (-9 / 2048 + square * (153 / 65536)))
    return jnp.sqrt(z * series) * numerator / denominator


def _compute_log_det(triangular: jax.Array) -> jax.Array:
    """Compute the log determinants of triangular matrices, unrolled over the diagonal."""
    first, *others = (jnp.log(triangular[..., j, j]) for j in range(triangular.shape[-1]))
    return sum(others, first)


class NormalWishartCollapsed(NormalWishartPosterior):
    """The methods of ``CollapsedPredictive``."""

    @property
    def _uses_student_cache(self) -> bool:
        """Whether one product per κ costs less than the default's one factorization for all κ."""
        return len(self.kappas) == 1 or self.mean.shape[1] <= linalg.MAX_ELEMENTWISE_SIZE

    def compute_predictive_cache(self, hyper: Array, stats: Array) -> Array:
        if not self._uses_student_cache:
            return super().compute_predictive_cache(hyper, stats)
        model, hyper = jax.tree.map(lambda leaf: leaf.astype(stats.dtype), (self, hyper))
        block_size, kappas = self.mean.shape[1], model.kappas[:, None, None, None]
        # The axes are κ, block, component and chain, followed by those within a block.
        sample_mean, scatter = model._compute_moments(stats.T)
        scale = (model._get_prior_scale(hyper) + scatter).swapaxes(0, 2)[None]
        offset = (sample_mean - model.mean[None, None]).swapaxes(0, 2)[None]
        sample_mean, count = sample_mean.swapaxes(0, 2)[None], stats[:1, None]
        df, kappa = model.df + count, kappas + count
        scale += append_axes(kappas * count / kappa, 2) * linalg.outer(offset, offset)
        rounding = linalg.embed_diagonal(model.rounding)[None, :, None, None]
        root = linalg.invert_cholesky_factor(scale + rounding)
        whitener = root * append_axes(jnp.sqrt(kappa / (kappa + 1)), 2)
        shift = linalg.matvec(whitener, sample_mean - append_axes(kappas / kappa, 1) * offset)

        gamma_ratio = _compute_gamma_ratio((df + 1 - block_size) / 2, block_size)
        constant = _compute_log_det(whitener * append_axes(gamma_ratio, 2))
        if self.scale is None or len(kappas) > 1:
            log_scale_term = df * _compute_log_det(linalg.invert_cholesky_factor(scale))
            log_prior = append_axes(model.log_kappa_prior, 3)
            logits = log_prior + block_size / 2 * jnp.log(kappas / kappa) + log_scale_term
            constant += jax.nn.log_softmax(logits, 0) + df * _compute_log_det(root) - log_scale_term
        parts = (
            (df + 1) / 2,
            constant,
            *(jnp.moveaxis(part, (2, 3), (-2, -1)) for part in (shift, whitener)),
        )
        return jnp.concatenate([part.reshape(-1, *stats.shape[1:]) for part in parts])

    def compute_log_predictive(
        self, hyper: Array, stats: Array, cache: Array, row_statistics: Array
    ) -> Array:
        if not self._uses_student_cache:
            return super().compute_log_predictive(hyper, stats, cache, row_statistics)
        (block_count, block_size), kappa_count = self.mean.shape, len(self.kappas)
        boundaries = 1 + kappa_count * block_count * np.array([0, 1, 1 + block_size])
        exponent, *parts = jnp.split(cache, boundaries)
        constant, shift, whitener = (
            part.reshape(kappa_count, block_count, *[block_size] * axis_count, *cache.shape[1:])
            for axis_count, part in enumerate(parts)
        )
        x = row_statistics[1 : 1 + self.mean.size].reshape(1, block_count, 1, block_size, 1, 1)
        squared_distance = (((whitener * x).sum(3) - shift) ** 2).sum(2)
        terms = constant - exponent[None] * jnp.log(1 + squared_distance)
        return (jax.nn.logsumexp(terms, 0) if kappa_count > 1 else terms[0]).sum(0)

    def compute_collapsed_logits(
        self, hyper: Array, stats: Array, x: Array, labels: Array
    ) -> tuple[Array, Array]:
        (block_count, block_size), count = self.mean.shape, stats[:, 0]
        posterior = self._compute_posterior(hyper, stats)
        log_marginals = self._integrate_posterior(hyper, stats, posterior)
        weights, df = posterior.kappa_probabilities, posterior.df
        root, shift, log_det = apply_optimization_barrier(
            compute_precision_root(posterior, weights)
        )
        signs = np.array([[1.0], [-1.0]])
        kappa = jnp.exp((weights * jnp.log(posterior.kappa)).sum(-1).mean(-1))
        factors = kappa[None] / (kappa[None] + signs)
        half_df = (df[None] + (signs + 1) / 2) / 2
        constants = gammaln(half_df) - gammaln(half_df - block_size / 2)
        constants = block_count * (constants - block_size / 2 * (LOG_PI - signs * jnp.log(factors)))
        constants += (log_det - df / 2 * ((root**2).sum(-2) * self.rounding).sum((-2, -1)))[None]
        # A row alone has the prior predictive density, where the formula would cancel.
        is_alone = (signs < 0) & (count < 1.5)[None]
        terms = (
            jnp.where(is_alone, log_marginals[None], constants),
            jnp.where(is_alone, 0, (signs * df[None] + 1) / 2),
            jnp.where(is_alone, 0, signs * factors),
        )
        is_member = labels[None] == np.arange(len(stats), dtype=np.int32)[:, None]
        constant, exponent, factor = (
            jnp.where(is_member, term[1, :, None], term[0, :, None])
            for term in apply_optimization_barrier(cast_floats(terms, x.dtype))
        )
        if block_size == 1:
            root, shift = cast_floats((root, shift), x.dtype)
            squares = (root[..., 0] * x[None, :block_count] - shift) ** 2
        else:
            form = apply_optimization_barrier(
                -2 * self._pack_quadratic(root, shift, 0.0).astype(x.dtype)
            )
            squares = linalg.matmul(form, self.compute_sufficient_statistics(x))[:, None]
        squares = jnp.maximum(apply_optimization_barrier(squares), 0)
        ratios = jnp.maximum(1 + factor[:, None] * squares, 1e-6)
        return log_marginals, constant - exponent * jnp.log(ratios).sum(1)
