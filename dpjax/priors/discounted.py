"""The computations that Pitman–Yor and finite mixtures share.

A partition of n rows into t clusters of sizes n_k has the probability

    Π_{0<j<t} (α + j σ) Π_k (1 - σ)_{n_k - 1} / (α + 1)_{n - 1},

where (x)_m is the rising factorial. K components with Dirichlet(γ, …, γ) weights correspond to α =
K γ and σ = -γ.
"""

from typing import ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.numerics.backend import Array, gammaln, get_namespace, get_special_functions, log_beta
from dpjax.numerics.random_sources import RandomSource
from dpjax.priors.base import MIN_SHAPE, Parameter, WeightModel
from dpjax.processes.sticks import compute_expected_log_sticks, compute_tail_counts

METROPOLIS_STEPS = 6


class DiscountedWeights(WeightModel):
    """A `WeightModel` whose stick k = 1, 2, … is Beta(``_compute_first_shape``, α + k σ)."""

    is_memoryless: ClassVar[bool] = False
    # The label swaps and tail sticks of these methods assume identically distributed sticks.
    unsupported_methods: ClassVar[tuple[str, ...]] = ("walker", "kgw")

    def _compute_first_shape(self, alpha: Array) -> Array:
        """Compute the first Beta shape of every stick, which is γ = -σ in a finite mixture."""
        return -self.get_discount(alpha)

    def _get_concentration(self, alpha: Array) -> Array:
        return self.compute_new_cluster_weight(alpha, np.zeros(1))[..., 0]

    def compute_partition_shapes[A: Array](self, alpha: A, counts: A) -> tuple[A, A]:
        xp, occupied = get_namespace(counts), counts > 0
        cluster_count = occupied.sum(-1, keepdims=True, dtype=float)
        remainder_shapes = self.compute_new_cluster_weight(alpha, cluster_count)[..., 0]
        return cast(
            tuple[A, A],
            (xp.where(occupied, counts - self.get_discount(alpha)[..., None], 0), remainder_shapes),
        )

    def compute_log_split_ratio(
        self, alpha: jax.Array, counts: jax.Array, cluster_count: jax.Array, row_count: jax.Array
    ) -> jax.Array:
        discount = self.get_discount(alpha)
        size_terms = gammaln(jnp.maximum(counts, 1) - discount).sum() - gammaln(
            counts.sum() - discount
        )
        return (
            self._compute_log_new_cluster_weight(alpha, cluster_count, row_count)
            + size_terms
            - gammaln(1 - discount)
        )

    def _compute_log_new_cluster_weight(
        self, alpha: jax.Array, cluster_count: jax.Array, row_count: jax.Array
    ) -> jax.Array:
        return jnp.log(self.compute_new_cluster_weight(alpha, cluster_count[None])[0])

    def compute_stick_shapes[A: Array](self, alpha: Array, counts: A) -> A:
        xp = get_namespace(counts)
        remainder_shapes = xp.maximum(
            self.compute_new_cluster_weight(alpha, np.arange(1.0, counts.shape[-1] + 1)), MIN_SHAPE
        )
        return xp.stack(
            [
                self._compute_first_shape(alpha)[..., None] + counts,
                remainder_shapes + compute_tail_counts(counts),
            ],
            -1,
        )

    def compute_log_label_prior[A: Array](self, alpha: Array, counts: A) -> A:
        prior_shapes = self.compute_stick_shapes(
            alpha, get_namespace(counts).zeros(counts.shape[-1])
        )
        return log_beta(self.compute_stick_shapes(alpha, counts)) - log_beta(prior_shapes)


class LearnedWeights(DiscountedWeights):
    """A discounted model in which α or σ may have a continuous, nonconjugate hyperprior.

    Samplers apply random-walk Metropolis steps to the partition probability. The variational factor
    is free-form, and is integrated by quadrature.

    Parameters
    ----------
    start : Parameter
        Fixed or initial value of ``alpha``.
    nodes : Array of shape (node_count, ...) or None
        Quadrature nodes, or None if no parameter has a hyperprior.
    log_mass : Array of shape (node_count,) or None
        Log prior mass of each node.
    """

    start: Parameter
    nodes: Array | None
    log_mass: Array | None

    def _propose_alpha(self, alpha: jax.Array, step: jax.Array) -> jax.Array:
        """Add ``step`` to ``alpha`` in unconstrained coordinates."""
        raise NotImplementedError

    def _compute_log_hyperprior(self, alpha: jax.Array) -> jax.Array:
        """Compute the log hyperprior density in unconstrained coordinates, up to a constant."""
        raise NotImplementedError

    def _compute_log_normalizer(self, alpha: Array, stick_count: Array) -> Array:
        """Compute Σ_k log B(first shape, α + k σ) over the first ``stick_count`` sticks."""
        raise NotImplementedError

    def get_initial_alpha(self) -> Parameter:
        return self.start

    def resample_given_partition(
        self, random_source: RandomSource, alpha: jax.Array, counts: jax.Array, row_count: jax.Array
    ) -> jax.Array:
        if self.nodes is None:
            return alpha
        cluster_count, earlier_counts = (
            (counts > 0).sum(dtype=float),
            np.arange(1.0, len(counts) + 1),
        )

        def compute_log_posterior(alpha: jax.Array) -> jax.Array:
            concentration, discount = self._get_concentration(alpha), self.get_discount(alpha)
            new_cluster_terms = jnp.log(
                jnp.where(
                    earlier_counts < cluster_count,
                    self.compute_new_cluster_weight(alpha, earlier_counts),
                    1,
                )
            )
            size_terms = gammaln(jnp.maximum(counts, 1) - discount) - gammaln(1 - discount)
            normalizer_term = gammaln(concentration + 1) - gammaln(concentration + row_count)
            return (
                (new_cluster_terms + size_terms).sum()
                + normalizer_term
                + self._compute_log_hyperprior(alpha)
            )

        def apply_metropolis_step(
            carry: tuple[jax.Array, jax.Array], variates: tuple[jax.Array, jax.Array]
        ) -> tuple[tuple[jax.Array, jax.Array], None]:
            proposal = self._propose_alpha(carry[0], variates[0])
            log_density = compute_log_posterior(proposal)
            is_accepted = (jnp.log(variates[1]) < log_density - carry[1]) & jnp.isfinite(
                log_density
            )
            return (
                jnp.where(is_accepted, proposal, carry[0]),
                jnp.where(is_accepted, log_density, carry[1]),
            ), None

        # Random step sizes cover a wide range of prior and posterior scales.
        shape = (METROPOLIS_STEPS, *alpha.shape)
        steps = random_source.normal(shape) * 4 * jnp.exp(-5 * random_source.uniform(shape) ** 2)
        variates = jnp.asarray(steps), jnp.asarray(random_source.uniform((METROPOLIS_STEPS,)))
        return jax.lax.scan(apply_metropolis_step, (alpha, compute_log_posterior(alpha)), variates)[
            0
        ][0]

    def _compute_log_factor(
        self, alpha: Array, counts: Array, active: Array
    ) -> tuple[Array, Array]:
        """Compute log q and the log normalizer at each node, given the factors of the sticks."""
        assert self.nodes is not None and self.log_mass is not None
        xp, stick_numbers = get_namespace(counts), np.arange(1.0, len(counts) + 1)
        sticks = compute_expected_log_sticks(self.compute_stick_shapes(alpha, counts))
        is_random = active & (self.compute_new_cluster_weight(alpha, stick_numbers) > 0)
        log_fractions, log_complements = xp.where(is_random[:, None], sticks, 0).T
        log_normalizer = self._compute_log_normalizer(self.nodes, active.sum(dtype=float))
        log_q = (
            self.log_mass - log_normalizer
            + self._compute_first_shape(self.nodes) * log_fractions.sum()
            + self._get_concentration(self.nodes) * log_complements.sum()
            + self.get_discount(self.nodes) * (stick_numbers * log_complements).sum()
        )  # fmt: skip
        return log_q - get_special_functions(log_q).logsumexp(log_q), log_normalizer

    def fit_alpha[A: Array](self, alpha: A, counts: A, active: Array) -> tuple[A, A]:
        xp = get_namespace(counts)
        if self.nodes is None:
            return alpha, xp.zeros(3)
        log_q, log_normalizer = self._compute_log_factor(alpha, counts, active)
        q = xp.exp(log_q)
        # Averaging offsets from one node keeps a fixed parameter exactly unchanged.
        mean = self.nodes[0] + (q * (self.nodes - self.nodes[:1]).T).sum(-1)
        assert self.log_mass is not None
        penalty = (q * (self.log_mass - log_q - log_normalizer)).sum()
        penalty += self._compute_log_normalizer(mean, active.sum(dtype=float))
        return mean, penalty * np.array([1.0, 0, 0])

    def sample_approximate_alpha(
        self,
        random_source: RandomSource,
        alpha: np.ndarray,
        counts: np.ndarray,
        cluster_count: np.ndarray,
    ) -> np.ndarray:
        if self.nodes is None:
            return np.full((*cluster_count.shape, *np.shape(alpha)), alpha)
        cumulative = np.exp(
            self._compute_log_factor(alpha, counts, np.ones(len(counts), bool))[0]
        ).cumsum()
        return np.asarray(self.nodes)[
            cumulative.searchsorted(random_source.uniform(cluster_count.shape) * cumulative[-1])
        ]
