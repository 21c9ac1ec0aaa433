"""The interface between kernels and priors on the mixture weights."""

from collections.abc import Iterable
from typing import ClassVar, Protocol

import jax
import numpy as np

from dpjax.errors import InputError
from dpjax.numerics.backend import Array
from dpjax.numerics.random_sources import RandomSource

type Parameter = Array | np.float64
"""A field of a weight model: a NumPy scalar or array on the host, and a JAX array when traced."""

# Replaces a Beta or Dirichlet shape of zero, such as that of the last of finitely many sticks.
MIN_SHAPE = 1e-30
DIRICHLET_ONLY_MESSAGE = (
    "This method requires prior=dpjax.DirichletProcess(). "
    "For other priors, use method='slice', 'collapsed' or 'vi'."
)


class WeightModel(Protocol):
    """A prior on mixture weights, as a pytree.

    ``alpha`` is the state of the prior that a chain carries. Its shape is (...), or (..., 2) with a
    discount. Methods that update ``alpha`` accept no leading batch axes. Subclasses inherit the
    default implementations.
    """

    # Whether the remainder after any stick follows the same process, as for the Dirichlet process.
    is_memoryless: ClassVar[bool] = True
    # The values of ``fit``'s ``method`` that do not support this prior.
    unsupported_methods: ClassVar[tuple[str, ...]] = ()

    @property
    def max_components(self) -> Array | np.integer | int:
        """The largest number of components with positive prior probability."""
        return 2**31 - 1

    @property
    def has_learned_discount(self) -> bool:
        """Whether the discount σ has a hyperprior."""
        return False

    def get_initial_alpha(self) -> Parameter:
        """Return the value of ``alpha`` at which inference starts."""

    def get_traced_values[A: Array](self, alpha: A) -> dict[str, A]:
        """Split the state of the prior into the scalars that are recorded in traces.

        Parameters
        ----------
        alpha : Array
            State of the prior.

        Returns
        -------
        dict of str to Array
            Values of shape (...) by trace name. The key "alpha" is always present.
        """
        return {"alpha": alpha}

    def estimate_alpha_bound(self, cluster_count: int, row_count: int) -> float:
        """Estimate a value that α rarely exceeds, which is used to select the capacity.

        Parameters
        ----------
        cluster_count : int
            Approximate number of clusters.
        row_count : int
            Number of rows.

        Returns
        -------
        float
            The approximate upper bound.
        """

    # Partition representation: a row joins cluster k with the weight n_k - σ, or starts a new one.

    def get_discount[A: Array](self, alpha: A) -> A:
        """Return the discount σ.

        Parameters
        ----------
        alpha : Array
            State of the prior.

        Returns
        -------
        Array of shape (...)
            σ, which is negative if the number of components is finite.
        """

    def compute_new_cluster_weight[A: Array](self, alpha: A, cluster_count: Array) -> A:
        """Compute the unnormalized weight α + σ t of a new cluster.

        Parameters
        ----------
        alpha : Array
            State of the prior.
        cluster_count : Array of shape (..., J)
            Numbers t of existing clusters.

        Returns
        -------
        Array of shape (..., J)
            The weight for each t.
        """

    def compute_partition_shapes[A: Array](self, alpha: A, counts: A) -> tuple[A, A]:
        """Compute the Dirichlet posterior of the weights given a partition.

        Parameters
        ----------
        alpha : Array
            State of the prior.
        counts : Array of shape (..., capacity)
            Row count of each component.

        Returns
        -------
        cluster_shapes : Array of shape (..., capacity)
            Shape parameter of each component, which is 0 if it is empty.
        remainder_shape : Array of shape (...)
            Shape parameter of the total weight of all empty components.
        """

    def compute_log_split_ratio(
        self, alpha: jax.Array, counts: jax.Array, cluster_count: jax.Array, row_count: jax.Array
    ) -> jax.Array:
        """Compute the log prior ratio for splitting one cluster into two.

        The ratio may marginalize ``alpha``, so `resample_given_partition` must follow a move that
        uses it.

        Parameters
        ----------
        alpha : Array
            State of the prior.
        counts : jax.Array of shape (2,)
            Row counts of the two clusters.
        cluster_count : jax.Array of shape ()
            Number of clusters when the two are merged.
        row_count : jax.Array of shape ()
            Total number of rows.

        Returns
        -------
        jax.Array of shape ()
            log p(split partition) - log p(merged partition).
        """

    def resample_given_partition(
        self, random_source: RandomSource, alpha: jax.Array, counts: jax.Array, row_count: jax.Array
    ) -> jax.Array:
        """Apply an MCMC update of ``alpha`` given a partition, with the weights integrated out.

        Parameters
        ----------
        random_source : RandomSource
            Source of random variates.
        alpha : Array
            State of the prior.
        counts : jax.Array of shape (capacity,)
            Row count of each component.
        row_count : jax.Array of shape ()
            Total number of rows.

        Returns
        -------
        jax.Array
            The new ``alpha``.
        """

    # Stick-breaking representation, with the sticks in label order.

    def compute_stick_shapes[A: Array](self, alpha: Array, counts: A) -> A:
        """Compute the Beta posteriors of the sticks, given the counts in label order.

        Parameters
        ----------
        alpha : Array
            State of the prior.
        counts : Array of shape (..., capacity)
            Row count of each component.

        Returns
        -------
        Array of shape (..., capacity, 2)
            The two shape parameters of each stick.
        """

    def compute_log_label_prior[A: Array](self, alpha: Array, counts: A) -> A:
        """Compute log p(labels | alpha) with the sticks integrated out, for labels in stick order.

        Parameters
        ----------
        alpha : Array
            State of the prior.
        counts : Array of shape (..., capacity)
            Row count of each component.

        Returns
        -------
        Array of shape (..., capacity)
            The term of each stick.
        """

    def fit_alpha[A: Array](self, alpha: A, counts: A, active: Array) -> tuple[A, A]:
        """Optimize the variational factor q(alpha).

        Parameters
        ----------
        alpha : Array
            State of the prior.
        counts : Array of shape (capacity,)
            Expected row count of each component.
        active : Array of shape (capacity,)
            Mask of the components within the truncation.

        Returns
        -------
        alpha : Array
            E[alpha] under the optimal factor.
        penalty : Array of shape (3,)
            Its ELBO terms: a constant, a term per component and a term per row (see
            ``kernels.vi.cavi``).
        """

    def sample_approximate_alpha(
        self,
        random_source: RandomSource,
        alpha: np.ndarray,
        counts: np.ndarray,
        cluster_count: np.ndarray,
    ) -> np.ndarray:
        """Sample ``alpha`` from a variational fit, on the host.

        Parameters
        ----------
        random_source : RandomSource
            Source of random variates.
        alpha : Array
            State of the prior.
        counts : numpy.ndarray of shape (truncation,)
            Expected row count of each active component.
        cluster_count : numpy.ndarray of shape (...)
            Number of clusters in each sampled partition.

        Returns
        -------
        numpy.ndarray
            One value of ``alpha`` for each partition.
        """

    # The remaining methods are available only if ``is_memoryless`` is true.

    def sample_prior_sticks[A: Array](self, alpha: Array, uniform: A) -> A:
        """Sample sticks from the prior by the inverse CDF.

        Parameters
        ----------
        alpha : Array
            State of the prior.
        uniform : Array of shape (K,)
            Uniform variates.

        Returns
        -------
        Array of shape (K, 2)
            The pairs (log v, log(1 - v)).

        Raises
        ------
        InputError
            If the prior is not memoryless.
        """
        raise InputError(DIRICHLET_ONLY_MESSAGE)

    def sample_truncated_stick[A: Array](
        self, alpha: Array, low: Array, high: Array, uniform: A
    ) -> A:
        """Sample one stick from the prior, restricted to low < log(1 - v) < high.

        Parameters
        ----------
        alpha : Array
            State of the prior.
        low : Array of shape ()
            Lower bound.
        high : Array of shape ()
            Upper bound.
        uniform : Array of shape ()
            Uniform variate.

        Returns
        -------
        Array of shape (2,)
            The pair (log v, log(1 - v)).

        Raises
        ------
        InputError
            If the prior is not memoryless.
        """
        raise InputError(DIRICHLET_ONLY_MESSAGE)

    def resample_alpha[A: Array](
        self, random_source: RandomSource, alpha: A, stick_count: Array, log_remainder: Array
    ) -> A:
        """Sample α given the remainder after a number of weights.

        Parameters
        ----------
        random_source : RandomSource
            Source of random variates.
        alpha : Array
            State of the prior.
        stick_count : Array
            Number of instantiated weights.
        log_remainder : Array
            Logarithm of one minus their sum.

        Returns
        -------
        Array
            The new ``alpha``.

        Raises
        ------
        InputError
            If the prior is not memoryless.
        """
        raise InputError(DIRICHLET_ONLY_MESSAGE)


class ConjugateWeightModel(WeightModel, Protocol):
    """A memoryless `WeightModel` whose variational factor q(α) has a closed form."""

    def optimize_alpha[A: Array](
        self, alpha: A, stick_count: Array, log_remainder: Array
    ) -> tuple[A, A]:
        """Optimize q(α) given the expected log remainder after a number of weights.

        Parameters
        ----------
        alpha : Array
            State of the prior.
        stick_count : Array
            Number of instantiated weights.
        log_remainder : Array of shape ()
            Expected logarithm of one minus their sum.

        Returns
        -------
        alpha : Array of shape ()
            E[α].
        penalty : Array of shape (3,)
            Minus the KL divergence, E[log α] - log E[α], and 0. All are 0 if α is fixed.
        """


class Prior(Protocol):
    """The user's specification of a prior on mixture weights."""

    def bind(self) -> WeightModel:
        """Create the `WeightModel` that the kernels use."""


def check_prior_support(
    prior: WeightModel, method: str, methods: Iterable[str], labels: np.ndarray | None
) -> None:
    """Check that a method and initial labels are compatible with a prior.

    Parameters
    ----------
    prior : WeightModel
        The prior.
    method : str
        Name of the requested method.
    methods : iterable of str
        Names of all methods, from which the error message lists alternatives.
    labels : numpy.ndarray of shape (row_count,) or None
        Initial labels, numbered from 0.

    Raises
    ------
    InputError
        If the prior does not support ``method``, or allows fewer components than ``labels`` has.
    """
    if method in prior.unsupported_methods:
        supported_methods = ", ".join(
            repr(name) for name in methods if name not in prior.unsupported_methods
        )
        raise InputError(
            f"method={method!r} cannot fit this prior. Use one of {supported_methods}."
        )
    if labels is not None and labels.max() >= prior.max_components:
        raise InputError(
            f"init has {labels.max() + 1:,} clusters, and the prior allows at most "
            f"{prior.max_components:,}. Merge clusters, or omit init."
        )
