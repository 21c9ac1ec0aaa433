"""The Dirichlet process prior on weights."""

from dataclasses import dataclass
from typing import cast

import jax
import numpy as np

from dpjax._utils.validation import check_between
from dpjax.numerics.backend import Array, gammaln, get_namespace, log_beta
from dpjax.numerics.gamma import compute_gamma_factor
from dpjax.numerics.random_sources import RandomSource
from dpjax.priors.base import ConjugateWeightModel, Parameter
from dpjax.priors.hyperpriors import Gamma
from dpjax.processes.sticks import compute_expected_log_sticks, compute_tail_counts, create_stick


@dataclass(frozen=True)
class DirichletProcess:
    """The Dirichlet process prior on mixture weights.

    The weights are w_k = v_k Π_{j<k} (1 - v_j), where v_k ~ Beta(1, alpha).

    Parameters
    ----------
    alpha : float or Gamma, default 1.0
        Positive concentration, or a `Gamma` hyperprior to infer it. Among n rows, the expected
        number of clusters is about alpha log(1 + n / alpha).

    Raises
    ------
    InputError
        If ``alpha`` is neither a positive number nor a `Gamma`.

    Examples
    --------
    >>> import dpjax
    >>> dpjax.DirichletProcess(alpha=dpjax.Gamma(2.0, 4.0))
    DirichletProcess(alpha=Gamma(shape=2.0, rate=4.0))
    """

    alpha: float | Gamma = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.alpha, Gamma):
            check_between("alpha (if not a dpjax.Gamma)", self.alpha)

    def bind(self) -> "DirichletWeights":
        """Create the weight model that the kernels use."""
        if isinstance(self.alpha, Gamma):
            shape, rate = np.float64(self.alpha.shape), np.float64(self.alpha.rate)
            return DirichletWeights(self.alpha.start, (shape, rate))
        return DirichletWeights(np.float64(self.alpha), None)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DirichletWeights(ConjugateWeightModel):
    """The `WeightModel` of `DirichletProcess`.

    M weights with the remainder r have a density ∝ α^M r^α, both in stick order and on partitions.
    Under a Gamma(a, b) hyperprior, therefore, α | M, r ~ Gamma(a + M, b - log r).

    Parameters
    ----------
    start : Parameter
        Fixed or initial value of α.
    hyperprior : tuple of Parameter, or None
        The shape a and the rate b, or None if α is fixed.
    """

    start: Parameter
    hyperprior: tuple[Parameter, Parameter] | None

    def get_initial_alpha(self) -> Parameter:
        return self.start

    def estimate_alpha_bound(self, cluster_count: int, row_count: int) -> float:
        if self.hyperprior is None:
            return float(self.start)
        shape, rate = self.hyperprior[0] + cluster_count + 1, self.hyperprior[1]
        return float((shape + 3 * shape**0.5) / (rate + np.log1p(row_count / cluster_count) / 2))

    def get_discount[A: Array](self, alpha: A) -> A:
        return cast(A, 0 * alpha)

    def compute_new_cluster_weight[A: Array](self, alpha: A, cluster_count: Array) -> A:
        return alpha[..., None] + get_namespace(cluster_count).zeros_like(cluster_count)

    def compute_stick_shapes[A: Array](self, alpha: Array, counts: A) -> A:
        second_shapes = alpha[..., None] + compute_tail_counts(counts)
        return get_namespace(counts).stack([1 + counts, second_shapes], axis=-1)

    def compute_partition_shapes[A: Array](self, alpha: A, counts: A) -> tuple[A, A]:
        return counts, alpha

    def sample_prior_sticks[A: Array](self, alpha: Array, uniform: A) -> A:
        return create_stick(get_namespace(uniform).log(uniform) / alpha)

    def sample_truncated_stick[A: Array](
        self, alpha: Array, low: Array, high: Array, uniform: A
    ) -> A:
        xp = get_namespace(uniform)
        # (1 - v)^α is uniform.
        log_power = xp.logaddexp(alpha * low + xp.log1p(-uniform), alpha * high + xp.log(uniform))
        return create_stick(xp.minimum(log_power / alpha, -1e-30))

    def compute_log_split_ratio(
        self, alpha: jax.Array, counts: jax.Array, cluster_count: jax.Array, row_count: jax.Array
    ) -> jax.Array:
        return get_namespace(counts).log(alpha) + gammaln(counts).sum() - gammaln(counts.sum())

    def resample_alpha[A: Array](
        self, random_source: RandomSource, alpha: A, stick_count: Array, log_remainder: Array
    ) -> A:
        if self.hyperprior is None:
            return alpha
        shape, rate = self.hyperprior
        return get_namespace(alpha).exp(random_source.log_gamma(shape + stick_count)) / (
            rate - log_remainder
        )

    def resample_given_partition(
        self, random_source: RandomSource, alpha: jax.Array, counts: jax.Array, row_count: jax.Array
    ) -> jax.Array:
        if self.hyperprior is None:
            return alpha
        log_remainder_variate, log_occupied_variate = random_source.log_gamma(
            get_namespace(counts).stack([alpha, row_count])
        )
        log_remainder = log_remainder_variate - get_namespace(counts).logaddexp(
            log_remainder_variate, log_occupied_variate
        )
        return self.resample_alpha(
            random_source, alpha, (counts > 0).sum(dtype=float), log_remainder
        )

    def _compute_expected_log_remainder(
        self, alpha: Array, counts: Array, active: Array | bool
    ) -> Array:
        log_complements = compute_expected_log_sticks(self.compute_stick_shapes(alpha, counts))[
            :, 1
        ]
        return get_namespace(log_complements).where(active, log_complements, 0).sum()

    def fit_alpha[A: Array](self, alpha: A, counts: A, active: Array) -> tuple[A, A]:
        log_remainder = self._compute_expected_log_remainder(alpha, counts, active)
        return self.optimize_alpha(alpha, active.sum(dtype=float), log_remainder)

    def sample_approximate_alpha(
        self,
        random_source: RandomSource,
        alpha: np.ndarray,
        counts: np.ndarray,
        cluster_count: np.ndarray,
    ) -> np.ndarray:
        log_remainder, ones = (
            self._compute_expected_log_remainder(alpha, counts, True),
            np.ones(cluster_count.shape),
        )
        return self.resample_alpha(random_source, alpha * ones, len(counts) * ones, log_remainder)

    def optimize_alpha[A: Array](
        self, alpha: A, stick_count: Array, log_remainder: Array
    ) -> tuple[A, A]:
        xp = get_namespace(log_remainder)
        if self.hyperprior is None:
            return alpha, xp.zeros(3)
        shape, rate = self.hyperprior
        mean, jensen_gap, kl = compute_gamma_factor(
            shape + stick_count, rate - log_remainder, shape, rate
        )
        return cast(tuple[A, A], (mean, xp.stack([-kl, jensen_gap, xp.zeros_like(kl)])))

    def compute_log_label_prior[A: Array](self, alpha: Array, counts: A) -> A:
        shapes = self.compute_stick_shapes(alpha, counts)
        return log_beta(shapes) + get_namespace(counts).log(alpha)[..., None]
