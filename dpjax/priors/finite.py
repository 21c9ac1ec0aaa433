"""Priors with finitely many components, whose number is either known or random."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from dpjax._utils.validation import check_between, check_count
from dpjax.errors import InputError
from dpjax.numerics.backend import (
    Array,
    apply_optimization_barrier,
    gammaln,
    get_namespace,
    get_special_functions,
    take_unchecked,
)
from dpjax.numerics.random_sources import RandomSource
from dpjax.priors.base import MIN_SHAPE, Parameter
from dpjax.priors.discounted import DiscountedWeights, LearnedWeights
from dpjax.priors.hyperpriors import Gamma, compute_gamma_quadrature

MAX_COMPONENTS, MAX_CANDIDATE_COUNT = 10**6, 4096
DEFAULT_CANDIDATE_COUNT, DEFAULT_DECAY = 1000, 0.9
# Represents log 0. It is finite, so that differences of log probabilities are never NaN.
LOG_ZERO = -1e30


@dataclass(frozen=True)
class FiniteMixture:
    """A symmetric Dirichlet prior on the weights of a known number of components.

    The weights are w ~ Dirichlet(alpha / components, …, alpha / components). Some components may be
    empty, so ``components`` is an upper bound on the number of clusters.

    Parameters
    ----------
    components : int
        Number of components, from 1 to 1,000,000.
    alpha : float or Gamma, default 1.0
        Positive total concentration, or a `Gamma` hyperprior to infer it. ``alpha=components``
        makes the weights uniform on the simplex.

    Raises
    ------
    InputError
        If ``components`` or ``alpha`` is out of range.

    Examples
    --------
    >>> import dpjax
    >>> dpjax.FiniteMixture(3, alpha=3.0)
    FiniteMixture(components=3, alpha=3.0)
    """

    components: int
    alpha: float | Gamma = 1.0

    def __post_init__(self) -> None:
        check_count("components", self.components, 1, MAX_COMPONENTS)
        if not isinstance(self.alpha, Gamma):
            check_between("alpha (if not a dpjax.Gamma)", self.alpha)

    def bind(self) -> "FiniteWeights":
        """Create the weight model that the kernels use."""
        components = np.float64(self.components)
        if not isinstance(self.alpha, Gamma):
            return FiniteWeights(components, np.float64(self.alpha), None, None, None)
        shape, rate = np.float64(self.alpha.shape), np.float64(self.alpha.rate)
        nodes, log_mass = compute_gamma_quadrature(self.alpha, 256)
        return FiniteWeights(components, self.alpha.start, (shape, rate), nodes, log_mass)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FiniteWeights(LearnedWeights):
    """The `WeightModel` of ``FiniteMixture``."""

    components: Parameter
    start: Parameter
    hyperprior: tuple[Parameter, Parameter] | None
    nodes: Array | None
    log_mass: Array | None

    @property
    def max_components(self) -> Array | np.integer | int:
        return self.components.astype(np.int32)

    def estimate_alpha_bound(self, cluster_count: int, row_count: int) -> float:
        return float(min(self.start * (1 if self.nodes is None else 2), self.components / 8))

    def get_discount[A: Array](self, alpha: A) -> A:
        return cast(A, -alpha / self.components)

    def compute_new_cluster_weight[A: Array](self, alpha: A, cluster_count: Array) -> A:
        return cast(
            A, (alpha / self.components)[..., None] * (self.components - cluster_count).clip(0)
        )

    def _propose_alpha(self, alpha: jax.Array, step: jax.Array) -> jax.Array:
        return alpha * jnp.exp(step)

    def _compute_log_hyperprior(self, alpha: jax.Array) -> jax.Array:
        assert self.hyperprior is not None
        return self.hyperprior[0] * jnp.log(alpha) - self.hyperprior[1] * alpha

    def _compute_log_normalizer(self, alpha: Array, stick_count: Array) -> Array:
        remainder_shape = self.compute_new_cluster_weight(alpha, stick_count[None])[..., 0].clip(
            MIN_SHAPE
        )
        return (
            stick_count * gammaln(self._compute_first_shape(alpha))
            + gammaln(remainder_shape)
            - gammaln(alpha)
        )


@dataclass(frozen=True)
class MixtureOfFiniteMixtures:
    """A finite mixture with a prior on its number of components K (Miller and Harrison 2018).

    Given K, the weights are w ~ Dirichlet(alpha, …, alpha).

    Parameters
    ----------
    components : sequence of float, optional
        The probabilities P(K = 1), P(K = 2), …, up to a constant factor, with at most 4,096
        entries. The default is P(K = k) ∝ 0.9^k for k ≤ 1,000, whose mean is 10.
    alpha : float, default 1.0
        Positive concentration of each component. Unlike the ``alpha`` of `FiniteMixture`, it is not
        divided by K.

    Raises
    ------
    InputError
        If ``alpha`` is not positive, or ``components`` is not a sequence of finite, nonnegative
        numbers with a positive sum.

    Examples
    --------
    >>> import dpjax
    >>> dpjax.MixtureOfFiniteMixtures([0, 1, 1])  # K is 2 or 3, with equal probability.
    MixtureOfFiniteMixtures(components=(0.0, 1.0, 1.0), alpha=1.0)
    """

    components: Sequence[float] | None = None
    alpha: float = 1.0

    def __post_init__(self) -> None:
        check_between("alpha", self.alpha)
        if self.components is None:
            return
        try:
            probabilities = np.asarray(self.components, float)
        except (TypeError, ValueError):
            probabilities = np.zeros(0)
        is_valid = (
            probabilities.ndim == 1
            and np.isfinite(probabilities).all()
            and (probabilities >= 0).all()
        )
        if not (is_valid and probabilities.any() and len(probabilities) <= MAX_CANDIDATE_COUNT):
            raise InputError(
                f"components must list P(K = 1), P(K = 2), …: at most {MAX_CANDIDATE_COUNT:,} "
                "numbers, none negative and not all zero. "
                f"It is {reprlib.repr(self.components)}. "
                "For a known K, use dpjax.FiniteMixture."
            )
        object.__setattr__(self, "components", tuple(probabilities.tolist()))

    def bind(self) -> "UnknownFiniteWeights":
        """Create the weight model that the kernels use."""
        masses = self.components or DEFAULT_DECAY ** np.arange(DEFAULT_CANDIDATE_COUNT)
        probabilities = np.trim_zeros(np.array(masses) / np.max(masses), "b")
        with np.errstate(divide="ignore"):
            log_prior = np.log(probabilities / probabilities.sum()).clip(LOG_ZERO)
        return UnknownFiniteWeights(np.float64(self.alpha), log_prior)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class UnknownFiniteWeights(DiscountedWeights):
    """The `WeightModel` of `MixtureOfFiniteMixtures`, whose state ``alpha`` is K.

    With t clusters in n rows, p(K | partition) ∝ p(K) K! / (K - t)! / (γ K)_n. Split–merge moves
    marginalize K. Otherwise a split would require an empty component, which is improbable for large
    n.

    VI also marginalizes K. Labels in the first T components have the probability Σ_{K≥T} p(K) / (γ
    K)_n × Π_k (γ)_{n_k}, and q(z) does not depend on K.

    Parameters
    ----------
    concentration : Parameter
        Concentration γ of each component.
    log_prior : Array of shape (candidate_count,)
        log p(K) for K = 1, 2, ….
    """

    unsupported_methods: ClassVar[tuple[str, ...]] = ("walker", "kgw", "blocked", "nuts")

    concentration: Parameter
    log_prior: Array

    @property
    def max_components(self) -> Array | np.integer | int:
        return len(self.log_prior)

    @property
    def _candidate_counts(self) -> np.ndarray:
        return np.arange(1.0, len(self.log_prior) + 1)

    def get_initial_alpha(self) -> Parameter:
        return np.float64(len(self.log_prior))

    def get_traced_values[A: Array](self, alpha: A) -> dict[str, A]:
        return cast(
            dict[str, A], {"alpha": self.concentration + 0 * alpha, "num_components": alpha}
        )

    def estimate_alpha_bound(self, cluster_count: int, row_count: int) -> float:
        return 1.0

    def get_discount[A: Array](self, alpha: A) -> A:
        return cast(A, 0 * alpha - self.concentration)

    def compute_new_cluster_weight[A: Array](self, alpha: A, cluster_count: Array) -> A:
        return cast(A, self.concentration * (alpha[..., None] - cluster_count).clip(0))

    def _compute_log_inverse_rising_factorial(self, components: Array, row_count: Array) -> Array:
        total = self.concentration * components
        return gammaln(total) - gammaln(total + row_count)

    def _compute_log_joint(self, cluster_count: Array, row_count: Array) -> Array:
        """Compute the log terms (..., candidate_count) of Miller and Harrison's V_n(t)."""
        xp, candidates = get_namespace(cluster_count), self._candidate_counts
        log_factorial = gammaln(np.append(0, candidates) + 1)
        empty_counts = (candidates - cluster_count[..., None]).astype(np.int32)
        terms = apply_optimization_barrier(
            self.log_prior
            + log_factorial[1:]
            + self._compute_log_inverse_rising_factorial(candidates, row_count)
        )
        return xp.where(
            empty_counts >= 0, terms - take_unchecked(log_factorial, empty_counts.clip(0)), LOG_ZERO
        )

    def _compute_component_count_pmf(self, cluster_count: Array, row_count: Array) -> Array:
        terms = self._compute_log_joint(cluster_count, row_count)
        weights = get_namespace(terms).exp(terms - terms.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    def _compute_log_new_cluster_weight(
        self, alpha: jax.Array, cluster_count: jax.Array, row_count: jax.Array
    ) -> jax.Array:
        log_merged, log_split = jax.nn.logsumexp(
            self._compute_log_joint(cluster_count + np.arange(2.0), row_count), axis=-1
        )
        return jnp.log(self.concentration) + log_split - log_merged

    def resample_given_partition(
        self, random_source: RandomSource, alpha: jax.Array, counts: jax.Array, row_count: jax.Array
    ) -> jax.Array:
        cluster_count = apply_optimization_barrier((counts > 0).sum(dtype=float))
        cumulative = self._compute_component_count_pmf(cluster_count, row_count).cumsum()
        threshold = apply_optimization_barrier(random_source.uniform(()) * cumulative[-1])
        return 1 + (cumulative < threshold).sum(dtype=float)

    def fit_alpha[A: Array](self, alpha: A, counts: A, active: Array) -> tuple[A, A]:
        xp, row_count, stick_count = get_namespace(counts), counts.sum(), active.sum(dtype=float)
        candidates = self._candidate_counts
        # Every K gives the same ELBO. This one gives the remainder its weight under p(K | t).
        mean = (
            stick_count
            + (
                self._compute_component_count_pmf(stick_count, row_count)
                * (candidates - stick_count).clip(0)
            ).sum()
        )
        terms = self.log_prior + self._compute_log_inverse_rising_factorial(candidates, row_count)
        terms = xp.where(candidates >= stick_count - np.arange(2.0)[:, None], terms, LOG_ZERO)
        log_current, log_merged = get_special_functions(terms).logsumexp(terms, axis=-1)
        penalty = (
            log_current
            - self._compute_log_inverse_rising_factorial(mean, row_count)
            - (log_current - log_merged) * stick_count
        )
        return mean, xp.stack([penalty, log_current - log_merged, 0 * penalty])

    def sample_approximate_alpha(
        self,
        random_source: RandomSource,
        alpha: np.ndarray,
        counts: np.ndarray,
        cluster_count: np.ndarray,
    ) -> np.ndarray:
        draws = np.empty(cluster_count.shape)
        for count in np.unique(cluster_count):
            cumulative = self._compute_component_count_pmf(
                np.asarray(count, float), counts.sum()
            ).cumsum()
            has_count = cluster_count == count
            thresholds = random_source.uniform((has_count.sum(),)) * cumulative[-1]
            draws[has_count] = 1 + cumulative.searchsorted(thresholds)
        return draws
