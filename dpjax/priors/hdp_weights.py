"""The weight model of the hierarchical Dirichlet process.

With each group's own weights integrated out, n_jk rows of group j in cluster k have probability

    Π_j Γ(α) / Γ(α + n_j) × Π_jk Γ(α β_k + n_jk) / Γ(α β_k).

Each factor of the last product is a polynomial in α β_k, whose power m_jk is the number of
*tables* in the Chinese restaurant franchise. Given the table counts, β and γ have the posterior of
a Dirichlet process whose observations are the tables.

The state ``alpha`` has the shape (..., 2) and holds α and γ.
"""

from dataclasses import dataclass
from typing import NamedTuple, cast

import jax
import numpy as np

from dpjax.numerics.backend import Array, digamma, gammaln, get_namespace
from dpjax.numerics.random_sources import RandomSource
from dpjax.priors.base import ConjugateWeightModel, Parameter
from dpjax.processes.sticks import compute_expected_log_sticks, log_stick_weights

# The lower bound on α β_k for late sticks. Its reciprocal is finite in float32.
MIN_WEIGHT = 1e-30


def compute_log_rising_factorials[A: Array](shapes: Array, counts: A) -> A:
    """Compute each component's term of log p(labels | α, β).

    Parameters
    ----------
    shapes : Array of shape (capacity,)
        The Dirichlet shapes a_k = α β_k.
    counts : Array of shape (capacity, group_count)
        Row count n_jk of each component in each group.

    Returns
    -------
    Array of shape (capacity,)
        Σ_j log(Γ(a_k + n_jk) / Γ(a_k)).
    """
    posterior_shapes = shapes[:, None] + counts
    return cast(A, (gammaln(posterior_shapes) - gammaln(shapes)[:, None]).sum(1))


def compute_expected_table_counts[A: Array](shapes: Array, counts: A) -> A:
    """Compute the expected number of tables of each component.

    Parameters
    ----------
    shapes : Array of shape (capacity,)
        The Dirichlet shapes a_k = α β_k.
    counts : Array of shape (capacity, group_count)
        Row count n_jk of each component in each group.

    Returns
    -------
    Array of shape (capacity,)
        E[Σ_j m_jk], the derivative of `compute_log_rising_factorials` with respect to log a_k.
    """
    a = shapes[:, None]
    digamma_difference = digamma(a + counts) - digamma(a)
    table_counts = a * digamma_difference
    return (
        get_namespace(table_counts)
        .where(counts > 0, get_namespace(table_counts).maximum(table_counts, 0), 0)
        .sum(1)
    )


def approximate_log_cluster_prior[A: Array](shapes: Array, counts: A) -> A:
    """Approximate each cluster's term of log p(labels) by Laplace's method in log β_k.

    The result is used only to rank proposals.

    Parameters
    ----------
    shapes : Array of shape (capacity,)
        The Dirichlet shapes a_k = α β_k.
    counts : Array of shape (capacity, group_count)
        Row count n_jk of each component in each group.

    Returns
    -------
    Array of shape (capacity,)
        The approximate terms, excluding log γ.
    """
    xp = get_namespace(counts)
    table_counts = xp.maximum(compute_expected_table_counts(shapes, counts), 1)
    return compute_log_rising_factorials(shapes, counts) + xp.log(2 * xp.pi / table_counts) / 2


class ConcentrationFactors(NamedTuple):
    """The variational factors q(α) and q(γ), stacked on the first axis.

    Parameters
    ----------
    mean : Array of shape (2,)
        E[α] and E[γ].
    penalty : Array of shape (2, 3)
        The penalties from ``optimize_alpha``.
    evidence : Array of shape (2, 2)
        The ``stick_count`` and ``log_remainder`` from which it computed each factor.
    """

    mean: Array
    penalty: Array
    evidence: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class HDPWeights:
    """The weight model of `HierarchicalDirichletProcess`.

    In VI, q(β) is the posterior of the shared process given table counts, which need not be
    integers. Methods named like those of `WeightModel` have the same meaning.

    Parameters
    ----------
    within : ConjugateWeightModel
        The process within each group, with the concentration α.
    shared : ConjugateWeightModel
        The process of the shared weights β, with the concentration γ.
    """

    within: ConjugateWeightModel
    shared: ConjugateWeightModel

    def get_initial_alpha(self) -> Parameter:
        alpha = self.within.get_initial_alpha()
        return get_namespace(alpha).stack([alpha, self.shared.get_initial_alpha()])

    def get_traced_values[A: Array](self, alpha: A) -> dict[str, A]:
        return cast(dict[str, A], {"alpha": alpha[..., 0], "gamma": alpha[..., 1]})

    def estimate_alpha_bound(self, cluster_count: int, row_count: int) -> float:
        return self.shared.estimate_alpha_bound(cluster_count, row_count)

    def _compute_expected_log_weights(
        self, factors: ConcentrationFactors, table_counts: Array, active: Array
    ) -> tuple[Array, Array]:
        sticks = compute_expected_log_sticks(
            self.shared.compute_stick_shapes(factors.mean[1], table_counts)
        )
        return log_stick_weights(get_namespace(sticks).where(active[:, None], sticks, 0))

    def compute_shapes[A: Array](
        self, factors: ConcentrationFactors, table_counts: A, active: Array
    ) -> A:
        """Compute the effective Dirichlet shapes of the groups' weights.

        Parameters
        ----------
        factors : ConcentrationFactors
            The factors q(α) and q(γ).
        table_counts : Array of shape (capacity,)
            Table counts that determine q(β).
        active : Array of shape (capacity,)
            Mask of the components within the truncation.

        Returns
        -------
        Array of shape (capacity,)
            exp E[log α β_k], and at least ``MIN_WEIGHT``.
        """
        xp, log_weight = (
            get_namespace(table_counts),
            self._compute_expected_log_weights(factors, table_counts, active)[0],
        )
        return xp.maximum(factors.mean[0] * xp.exp(factors.penalty[0, 1] + log_weight), MIN_WEIGHT)

    def compute_bound[A: Array](
        self, factors: ConcentrationFactors, table_counts: Array, counts: A, active: Array
    ) -> A:
        """Compute the weight model's terms of the ELBO.

        The bound applies Jensen's inequality three times: log(Γ(a + n) / Γ(a)) is convex in log a
        for integer n, and convex in n, and log(Γ(α) / Γ(α + n_j)) is convex in α.

        Parameters
        ----------
        factors : ConcentrationFactors
            The factors q(α) and q(γ).
        table_counts : Array of shape (capacity,)
            Table counts that determine q(β).
        counts : Array of shape (capacity, group_count)
            Row count n_jk of each component in each group.
        active : Array of shape (capacity,)
            Mask of the components within the truncation.

        Returns
        -------
        Array of shape ()
            A lower bound on E[log p(labels | α, β)], minus the KL divergences of β, α and γ.
        """
        xp, (alpha, gamma) = get_namespace(counts), factors.mean
        terms: Array = compute_log_rising_factorials(
            self.compute_shapes(factors, table_counts, active), counts
        )
        shared_terms = (
            self.shared.compute_log_label_prior(gamma, table_counts) + factors.penalty[1, 1]
        )
        terms += shared_terms
        log_weights = self._compute_expected_log_weights(factors, table_counts, active)[0]
        terms -= table_counts * log_weights
        group_term = (gammaln(alpha) - gammaln(alpha + counts.sum(0))).sum()
        return xp.where(active, terms, 0).sum() + group_term + factors.penalty[:, 0].sum()

    def update_factors[A: Array](
        self, factors: ConcentrationFactors, table_counts: Array, counts: A, active: Array
    ) -> tuple[ConcentrationFactors, A]:
        """Apply one fixed-point iteration toward the stationary point of `compute_bound`.

        Parameters
        ----------
        factors : ConcentrationFactors
            The factors q(α) and q(γ).
        table_counts : Array of shape (capacity,)
            Table counts that determine q(β).
        counts : Array of shape (capacity, group_count)
            Row count n_jk of each component in each group.
        active : Array of shape (capacity,)
            Mask of the components within the truncation.

        Returns
        -------
        factors : ConcentrationFactors
            Updated q(α) and q(γ).
        table_counts : Array of shape (capacity,)
            Updated table counts.
        """
        xp, (alpha, gamma) = get_namespace(counts), factors.mean
        table_counts = compute_expected_table_counts(
            self.compute_shapes(factors, table_counts, active), counts
        )
        slope = (digamma(alpha) - digamma(alpha + counts.sum(0))).sum()
        log_remainder = self._compute_expected_log_weights(factors, table_counts, active)[1]
        evidence = xp.array([[table_counts.sum(), slope], [active.sum(dtype=float), log_remainder]])
        updates = (
            self.within.optimize_alpha(alpha, *evidence[0]),
            self.shared.optimize_alpha(gamma, *evidence[1]),
        )
        mean, penalty = (xp.stack(pair) for pair in zip(*updates, strict=True))
        return ConcentrationFactors(mean, penalty, evidence), table_counts

    def sample_concentrations(
        self, random_source: RandomSource, factors: ConcentrationFactors, draw_count: int
    ) -> np.ndarray:
        """Sample α and γ from their variational factors, on the host.

        Parameters
        ----------
        random_source : RandomSource
            Source of random variates.
        factors : ConcentrationFactors
            The factors q(α) and q(γ).
        draw_count : int
            Number of draws.

        Returns
        -------
        numpy.ndarray of shape (draw_count, 2)
            The pairs (α, γ).
        """
        levels, ones = (self.within, self.shared), np.ones(draw_count)
        return np.column_stack(
            [
                level.resample_alpha(random_source, mean * ones, stick_count * ones, slope)
                for level, mean, (stick_count, slope) in zip(
                    levels, factors.mean, factors.evidence, strict=True
                )
            ]
        )
