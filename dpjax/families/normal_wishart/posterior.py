"""The normal–inverse-Wishart posterior, the update of its scale, and its NUTS coordinates.

With n rows of mean x̄ and scatter S, and Δ = x̄ - m, the posterior of a block given κ has

    κₙ = κ + n,    νₙ = ν + n,    mₙ = x̄ - (κ / κₙ) Δ,    Ψₙ = A + g ΔΔᵀ,

where A = Ψ + S + n D and g = κ n / κₙ. One Cholesky factor L of A therefore serves every κ: with
v = L⁻¹ Δ and h = 1 / (1 + g |v|²), |Ψₙ| = |A| / h and Ψₙ⁻¹ = L⁻ᵀ (I - g h vvᵀ) L⁻¹.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.families.normal_wishart.likelihood import (
    LOG_2,
    LOG_PI,
    GaussianAtoms,
    NormalWishartLikelihood,
    build_statistic_layout,
)
from dpjax.numerics import linalg
from dpjax.numerics.backend import Array, digamma, gammaln, get_namespace
from dpjax.numerics.gamma import compute_gamma_factor
from dpjax.numerics.random_sources import RandomSource


class PosteriorTerms(NamedTuple):
    """The quantities of the module docstring. An axis of length J indexes the values of κ."""

    df: Array  # (..., capacity): νₙ
    sample_mean: Array  # (..., capacity, B, b): x̄
    whitener: Array  # (..., capacity, B, b, b): L⁻¹
    whitened_offset: Array  # (..., capacity, B, b): v
    kappa: Array  # (..., capacity, 1, J): κₙ
    shrinkage: Array  # (..., capacity, 1, J): κ / κₙ
    offset_weight: Array  # (..., capacity, 1, J): g
    determinant_ratio: Array  # (..., capacity, B, J): h
    kappa_probabilities: Array  # (..., capacity, B, J): p(κ | rows)
    log_evidence: Array  # (..., capacity): Σ_blocks log Σ_κ p(κ) (κ / κₙ)^(b/2) h^(νₙ/2)


def append_axes(x: Array, axis_count: int) -> Array:
    """Append ``axis_count`` axes of length 1."""
    return x[(..., *[None] * axis_count)]


def _sum_log_determinants(triangular: Array) -> Array:
    """Sum the log determinants of triangular blocks (..., B, b, b) over the blocks."""
    return get_namespace(triangular).log(linalg.get_diagonal(triangular)).sum((-2, -1))


def sample_kappa_indicator(random_source: RandomSource, posterior: PosteriorTerms) -> Array:
    """Draw each block's κ by inversion, as a one-hot array of shape (..., capacity, B, J)."""
    probabilities = posterior.kappa_probabilities
    uniforms, kappa_count = random_source.uniform(probabilities.shape[:-1]), probabilities.shape[-1]
    if kappa_count == 1:
        return probabilities
    cumulative = linalg.matmul(probabilities, np.triu(np.ones((kappa_count, kappa_count))))
    index = (cumulative[..., :-1] <= uniforms[..., None]).sum(-1, keepdims=True)
    return (index == np.arange(kappa_count)).astype(probabilities.dtype)


def compute_precision_root(posterior: PosteriorTerms, kappa_weights: Array) -> GaussianAtoms:
    """Compute R with Rᵀ R = Ψₙ⁻¹, R mₙ and log |R|.

    If ``kappa_weights`` is not one-hot, the result matches the weighted means over κ of Ψₙ⁻¹,
    Ψₙ⁻¹ mₙ and log |R|.
    """
    xp, ratio = get_namespace(kappa_weights), posterior.determinant_ratio
    h, v, whitener = (kappa_weights * ratio).sum(-1), posterior.whitened_offset, posterior.whitener
    downdate = (kappa_weights * posterior.offset_weight * ratio).sum(-1) / (1 + xp.sqrt(h))
    shrinkage = (kappa_weights * posterior.shrinkage * ratio).sum(-1) / xp.sqrt(h)
    root = whitener - linalg.outer(downdate[..., None] * v, linalg.matvec(whitener.mT, v))
    log_det = _sum_log_determinants(whitener) + (kappa_weights * xp.log(ratio)).sum((-2, -1)) / 2
    shift = linalg.matvec(root, posterior.sample_mean) - shrinkage[..., None] * v
    return GaussianAtoms(root, shift, log_det)


class NormalWishartPosterior(NormalWishartLikelihood):
    """The methods of ``ParameterPosterior``, ``HyperparameterUpdates`` and NUTS."""

    def _compute_moments(self, stats: Array) -> tuple[Array, Array]:
        """Return x̄, which is m for an empty component, and S + n D."""
        xp, count = get_namespace(stats), append_axes(stats[..., 0], 2)
        total = stats[..., 1 : 1 + self.mean.size].reshape(*stats.shape[:-1], *self.mean.shape)
        sample_mean = xp.where(count > 1e-30, total / xp.maximum(count, 1e-30), self.mean)
        products = stats[..., self._statistic_layout.product_indices]
        scatter = products - linalg.outer(total, sample_mean)
        rounding_scatter = linalg.embed_diagonal(count * self.rounding)
        return sample_mean, scatter + rounding_scatter

    def _get_prior_scale(self, hyper: Array) -> Array:
        """Return Ψ, of shape (..., 1, B, b, b)."""
        scale = linalg.embed_diagonal(hyper) if self.scale is None else self.scale
        return scale[..., None, :, :, :]

    def _compute_prior_log_det(self, hyper: Array) -> Array:
        """Return log |Ψ|, summed over the blocks."""
        if self.scale is None:
            return get_namespace(hyper).log(hyper).sum((-2, -1))
        return -2 * _sum_log_determinants(linalg.invert_cholesky_factor(self.scale))

    def _compute_posterior(self, hyper: Array, stats: Array) -> PosteriorTerms:
        xp, count, df = get_namespace(stats), append_axes(stats[..., 0], 2), self.df + stats[..., 0]
        sample_mean, scatter = self._compute_moments(stats)
        whitener = linalg.invert_cholesky_factor(self._get_prior_scale(hyper) + scatter)
        offset = linalg.matvec(whitener, sample_mean - self.mean)
        kappa = self.kappas + count
        shrinkage = self.kappas / kappa
        ratio = 1 / (1 + shrinkage * count * (offset**2).sum(-1, keepdims=True))
        logits = self.mean.shape[1] * xp.log(shrinkage) + append_axes(df, 2) * xp.log(ratio)
        logits = self.log_kappa_prior + logits / 2
        max_logit = logits.max(-1, keepdims=True)
        weights = xp.exp(logits - max_logit) if len(self.kappas) > 1 else xp.ones_like(max_logit)
        total = weights.sum(-1, keepdims=True)
        return PosteriorTerms(
            df=df,
            sample_mean=sample_mean,
            whitener=whitener,
            whitened_offset=offset,
            kappa=kappa,
            shrinkage=shrinkage,
            offset_weight=shrinkage * count,
            determinant_ratio=ratio,
            kappa_probabilities=weights / total,
            log_evidence=(max_logit + xp.log(total)).sum((-2, -1)),
        )

    def _compute_gamma_shapes(self, df: Array) -> Array:
        """Return (df - j) / 2 for j < b, on a new last axis."""
        return (append_axes(df, 1) - np.arange(self.mean.shape[1], dtype=float)) / 2

    def _compute_expected_atoms(self, posterior: PosteriorTerms) -> GaussianAtoms:
        """Return atoms whose log density is E[log f(x | θ)]; ``log_det`` absorbs the constants."""
        block_count, block_size = self.mean.shape
        df, weights = posterior.df, posterior.kappa_probabilities
        root, shift, log_det = compute_precision_root(posterior, weights)
        moments = [
            (weights * posterior.determinant_ratio * posterior.shrinkage**power).sum(-1)
            for power in range(3)
        ]
        # μ varies between the values of κ, and around mₙ given κ.
        shrinkage_scatter = moments[2] - moments[1] ** 2 / moments[0]
        between_kappas = ((posterior.whitened_offset**2).sum(-1) * shrinkage_scatter).sum(-1)
        mean_variance = (weights / posterior.kappa).sum((-2, -1))
        uncertainty = df * between_kappas + block_size * mean_variance
        log_chi_squares = (digamma(self._compute_gamma_shapes(df)) + LOG_2).sum(-1)
        log_det += (block_count * log_chi_squares - uncertainty) / 2
        scale = get_namespace(df).sqrt(df)
        return GaussianAtoms(root * append_axes(scale, 3), shift * append_axes(scale, 2), log_det)

    def compute_log_marginal(self, hyper: Array, stats: Array) -> Array:
        return self._integrate_posterior(hyper, stats, self._compute_posterior(hyper, stats))

    def _integrate_posterior(self, hyper: Array, stats: Array, posterior: PosteriorTerms) -> Array:
        prior_shapes = self._compute_gamma_shapes(get_namespace(stats).asarray(self.df))
        log_gamma_ratios = gammaln(self._compute_gamma_shapes(posterior.df)) - gammaln(prior_shapes)
        return (
            self.mean.shape[0] * log_gamma_ratios.sum(-1)
            - self.mean.size / 2 * LOG_PI * stats[..., 0]
            + self.df / 2 * self._compute_prior_log_det(hyper)[..., None]
            + posterior.df * _sum_log_determinants(posterior.whitener)
            + posterior.log_evidence
        )

    def compute_expected_natural_parameters(self, hyper: Array, stats: Array) -> Array:
        atoms = self._compute_expected_atoms(self._compute_posterior(hyper, stats))
        return self.compute_natural_parameters(atoms)

    def sample_atoms(
        self, random_source: RandomSource, hyper: Array, stats: Array
    ) -> GaussianAtoms:
        """Draw κ, then W = U R by the Bartlett decomposition, with U upper triangular."""
        xp, block_size = get_namespace(stats), self.mean.shape[1]
        posterior = self._compute_posterior(hyper, stats)
        indicator = sample_kappa_indicator(random_source, posterior)
        root, shift, log_det = compute_precision_root(posterior, indicator)
        shapes = self._compute_gamma_shapes(posterior.df)[..., None, :]
        log_diagonal = (random_source.log_gamma(xp.broadcast_to(shapes, shift.shape)) + LOG_2) / 2
        # The normals form a symmetric matrix: U uses its upper triangle, and μ its diagonal.
        normals = random_source.normal((*shift.shape[:-1], block_size * (block_size + 1) // 2))
        indices = build_statistic_layout(1, block_size).product_indices[0] - (1 + block_size)
        normals = normals[..., indices]
        bartlett = linalg.embed_diagonal(xp.exp(log_diagonal))
        if block_size > 1:
            bartlett += xp.triu(normals, 1)
        kappa = (indicator * posterior.kappa).sum(-1, keepdims=True)
        return GaussianAtoms(
            linalg.square_matmul(bartlett, root),
            linalg.matvec(bartlett, shift) + linalg.get_diagonal(normals) / xp.sqrt(kappa),
            log_diagonal.sum((-2, -1)) + log_det,
        )

    def initialize_hyperparameters(self, stats: Array) -> Array:
        """Return the pooled variance within the components, or 1 if each has at most one row."""
        xp, count = get_namespace(stats), stats[:, 0]
        scatter = linalg.get_diagonal(self._compute_moments(stats)[1]).sum(0)
        df = count.sum() - (count > 0).sum()
        return xp.where(df >= 1, xp.maximum(scatter / xp.maximum(df, 1), 1e-14), 1.0)

    def _compute_scale_posterior(self, atoms: GaussianAtoms, mask: Array) -> tuple[Array, Array]:
        """Return the Gamma shape and rates of ψ given the atoms that ``mask`` selects."""
        xp = get_namespace(atoms.shift)
        precisions = xp.where(append_axes(mask, 2), (atoms.whitener**2).sum(-2), 0).sum(0)
        return 1 + mask.sum() * self.df / 2, 1 + precisions / 2

    def resample_hyperparameters(
        self, random_source: RandomSource, hyper: Array, atoms: GaussianAtoms, stats: Array
    ) -> Array:
        if self.scale is not None:
            return hyper
        xp = get_namespace(stats)
        shape, rates = self._compute_scale_posterior(atoms, stats[:, 0] > 0)
        return xp.exp(random_source.log_gamma(xp.broadcast_to(shape, rates.shape))) / rates

    def optimize_hyperparameters(
        self, hyper: Array, stats: Array, active: Array
    ) -> tuple[Array, Array]:
        xp = get_namespace(stats)
        if self.scale is not None:
            return hyper, xp.zeros(3)
        atoms = self._compute_expected_atoms(self._compute_posterior(hyper, stats))
        shape, rates = self._compute_scale_posterior(atoms, active)
        mean, jensen_gap, kl = compute_gamma_factor(shape, rates, 1.0, 1.0)
        per_component = self.df / 2 * mean.size * jensen_gap
        return mean, xp.stack([-kl.sum(), per_component, xp.zeros_like(jensen_gap)])

    def unconstrain_atoms(self, atoms: GaussianAtoms) -> tuple[Array, Array, Array]:
        """Return μ, l and U, where W = diag(exp l) (I + U) and U is strictly lower triangular."""
        precision = linalg.square_matmul(atoms.whitener.mT, atoms.whitener)
        root = linalg.invert_cholesky_factor(precision)
        covariance = linalg.square_matmul(root.mT, root)
        mean = linalg.matvec(covariance, linalg.matvec(atoms.whitener.mT, atoms.shift))
        whitener = linalg.invert_cholesky_factor(covariance)
        scales = linalg.get_diagonal(whitener)
        return mean, jnp.log(scales), jnp.tril(whitener / scales[..., None], -1)

    def constrain_atoms(
        self, hyper: Array, unconstrained: tuple[Array, Array, Array]
    ) -> tuple[GaussianAtoms, Array]:
        """Sum out κ. With the Jacobian, exp l_j has the exponent ν - b + 2j for j = 1, …, b."""
        (mean, log_scales, lower), block_size = unconstrained, self.mean.shape[1]
        whitener = jnp.exp(log_scales)[..., None] * (jnp.tril(lower, -1) + np.eye(block_size))
        squared_distance = (linalg.matvec(whitener, mean - self.mean) ** 2).sum(-1, keepdims=True)
        log_normals = (block_size * jnp.log(self.kappas) - self.kappas * squared_distance) / 2
        log_mean_prior = jax.nn.logsumexp(self.log_kappa_prior + log_normals, -1)
        trace = (linalg.square_matmul(whitener, self._get_prior_scale(hyper)) * whitener).sum(-1)
        exponents = self.df - block_size + 2 * np.arange(1.0, block_size + 1)
        log_prior = ((exponents * log_scales - trace / 2).sum(-1) + log_mean_prior).sum(-1)
        atoms = GaussianAtoms(whitener, linalg.matvec(whitener, mean), log_scales.sum((-2, -1)))
        return atoms, log_prior
