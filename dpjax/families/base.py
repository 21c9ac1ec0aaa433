"""The base class of component models, with the defaults of ``families.protocols``."""

from typing import ClassVar, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.data.scaling import Scaling
from dpjax.data.table import Matrix, Support, Table
from dpjax.families.protocols import (
    CollapsedPredictive,
    ComponentGeometry,
    ConditionalDistribution,
    HyperparameterUpdates,
    LatentValues,
    NonconjugateUpdates,
    ParameterPosterior,
    ParameterSummary,
    PosteriorPredictive,
    ProposalEmbedding,
    RowLikelihood,
    RowReducer,
    StatisticFactors,
    StatisticsFunction,
    UnconstrainedParameters,
)
from dpjax.families.ridgelines import GaussianBlock, PathPoints
from dpjax.numerics.backend import Array, PyTree, cast_floats, get_namespace
from dpjax.numerics.linalg import matmul
from dpjax.numerics.random_sources import HostRandomSource, MedianRandomSource, RandomSource
from dpjax.numerics.segments import sum_by_label

# The capacity that estimates of ``scratch_size`` assume.
TYPICAL_CAPACITY = 64


class ComponentModel(
    RowLikelihood,
    LatentValues,
    ParameterPosterior,
    HyperparameterUpdates,
    NonconjugateUpdates,
    CollapsedPredictive,
    UnconstrainedParameters,
    PosteriorPredictive,
    ParameterSummary,
    ProposalEmbedding,
    ComponentGeometry,
):
    """A likelihood and a parameter prior for standardized rows.

    ``families.protocols`` documents every method. A subclass is a frozen dataclass, registered as
    a pytree, that implements the methods which raise ``NotImplementedError``. The defaults suit a
    conjugate family without latent values or learned hyperparameters.
    """

    # Required methods. They are not abstract, because the models of grouped rows need only some.

    @property
    def statistic_count(self) -> int:
        raise NotImplementedError

    def compute_sufficient_statistics(self, x: Array) -> Array:
        raise NotImplementedError

    def compute_log_marginal(self, hyper: PyTree, stats: Array) -> Array:
        raise NotImplementedError

    def compute_expected_natural_parameters(self, hyper: PyTree, stats: Array) -> Array:
        raise NotImplementedError

    def sample_atoms(self, random_source: RandomSource, hyper: PyTree, stats: Array) -> PyTree:
        raise NotImplementedError

    def compute_natural_parameters(self, atoms: PyTree) -> Array:
        raise NotImplementedError

    def constrain_atoms(self, hyper: PyTree, unconstrained: PyTree) -> tuple[PyTree, Array]:
        raise NotImplementedError

    def compute_predictive_parameters(
        self, random_source: RandomSource, hyper: PyTree, stats: Array
    ) -> PyTree:
        raise NotImplementedError

    def compute_likelihood_parameters(self, atoms: PyTree) -> PyTree:
        raise NotImplementedError

    def log_density(self, parameters: PyTree, x: Array) -> Array:
        raise NotImplementedError

    def get_conditional_distribution(
        self, parameters: PyTree, x: np.ndarray, component_indices: np.ndarray, column_index: int
    ) -> ConditionalDistribution:
        raise NotImplementedError

    def sample_predictive(
        self,
        random_source: HostRandomSource,
        hyper: PyTree,
        stats: np.ndarray,
        component_indices: np.ndarray,
    ) -> np.ndarray:
        raise NotImplementedError

    def describe_atoms(self, atoms: PyTree, scaling: Scaling) -> dict[str, np.ndarray]:
        raise NotImplementedError

    # Defaults, in the order of the protocols.

    @property
    def scratch_size(self) -> int:
        return 0

    def sum_log_base_measure(self, values: Matrix, weights: np.ndarray | None = None) -> float:
        """Sum log h(x), which η · T(x) omits, over the rows ``values`` with their ``weights``."""
        return 0.0

    @property
    def statistic_factors(self) -> StatisticFactors | None:
        return None

    def compute_logits(self, natural_parameters: Array, x: Array) -> Array:
        return matmul(natural_parameters, self.compute_sufficient_statistics(x))

    def compute_expected_statistics(
        self, natural_parameters: Array, x: Array
    ) -> tuple[Array, StatisticsFunction]:
        if self.has_latent_values:
            logits, pullback = jax.vjp(lambda eta: self.compute_logits(eta, x), natural_parameters)
            return logits, lambda responsibilities: pullback(responsibilities)[0]
        row_statistics = self.compute_sufficient_statistics(x)
        logits = matmul(natural_parameters, row_statistics)
        return logits, lambda responsibilities: matmul(responsibilities, row_statistics.T)

    def sum_statistics_by_label(
        self, natural_parameters: Array, x: jax.Array, labels: jax.Array
    ) -> Array:
        return sum_by_label(self.compute_sufficient_statistics, x, labels, len(natural_parameters))

    def add_statistics(
        self, stats: jax.Array, natural_parameters: Array, x: jax.Array, labels: jax.Array
    ) -> jax.Array:
        return stats + self.sum_statistics_by_label(natural_parameters, x, labels)

    @property
    def has_latent_values(self) -> bool:
        return False

    def configure_missing_values(self, missing: np.ndarray) -> Self:
        return self

    def sample_missing_values(
        self, random_source: RandomSource, natural_parameters: Array, x: Array, labels: Array
    ) -> Array:
        return x

    @property
    def is_conjugate(self) -> bool:
        return True

    @property
    def has_fixed_support(self) -> bool:
        return True

    def initialize_hyperparameters(self, stats: Array) -> PyTree:
        return ()

    def resample_hyperparameters(
        self, random_source: RandomSource, hyper: PyTree, atoms: PyTree, stats: Array
    ) -> PyTree:
        return hyper

    def optimize_hyperparameters(
        self, hyper: PyTree, stats: Array, active: Array
    ) -> tuple[PyTree, Array]:
        return hyper, get_namespace(stats).zeros(3)

    def initialize_parameters(
        self, random_source: RandomSource, stats: Array, reduce_rows: RowReducer
    ) -> Array:
        return stats

    def resample_parameters(
        self, random_source: RandomSource, stats: Array, reduce_rows: RowReducer
    ) -> Array:
        return stats

    def compute_predictive_cache(self, hyper: PyTree, stats: Array) -> Array:
        return self.compute_log_marginal(hyper, stats.T.astype(float)).T[None]

    def compute_log_predictive(
        self, hyper: PyTree, stats: Array, cache: Array, row_statistics: Array
    ) -> Array:
        stats_with_row = stats.T + row_statistics[None, None]
        return self.compute_log_marginal(hyper, stats_with_row).T - cache[0]

    def compute_collapsed_logits(
        self, hyper: PyTree, stats: Array, x: Array, labels: Array
    ) -> tuple[Array, Array]:
        medians = MedianRandomSource(np.random.default_rng(0))
        parameters = self.compute_predictive_parameters(medians, hyper, stats)
        logits = self.log_density(cast_floats(parameters, x.dtype), x)
        # A difference of two predictive densities, so that the base measure cancels.
        own_stats, row_statistics = stats[labels], self.compute_sufficient_statistics(x).T
        neighbors = jnp.stack([own_stats - row_statistics, own_stats + row_statistics])
        log_marginals = self.compute_log_marginal(hyper, stats)
        correction = 2 * log_marginals[labels] - self.compute_log_marginal(hyper, neighbors).sum(0)
        is_member = labels[None] == np.arange(len(stats), dtype=np.int32)[:, None]
        return log_marginals, logits + jnp.where(is_member, correction[None].astype(x.dtype), 0)

    def unconstrain_atoms(self, atoms: PyTree) -> PyTree:
        return atoms

    def adapt_statistics(
        self, random_source: RandomSource, hyper: PyTree, stats: np.ndarray
    ) -> np.ndarray:
        return stats

    def compute_log_completion(self, given: np.ndarray, joint: np.ndarray) -> np.ndarray | float:
        return 0.0

    def compute_embedding(self, x: np.ndarray) -> np.ndarray:
        return np.nan_to_num(x)

    def compute_log_heights(
        self, hyper: PyTree, stats: np.ndarray, points: PathPoints, natural_parameters: np.ndarray
    ) -> np.ndarray:
        path_stats = points.interpolate_statistics(stats)
        mean_stats: np.ndarray = path_stats / path_stats[:, :1]
        path_parameters = np.asarray(self.compute_expected_natural_parameters(hyper, path_stats))
        own_logits: np.ndarray = (path_parameters * mean_stats).sum(1)
        return natural_parameters @ mean_stats.T - own_logits

    def find_gaussian_block(self, hyper: PyTree, stats: np.ndarray) -> GaussianBlock | None:
        return None


class Family(Protocol):
    """The specification of a family that users pass to ``fit``, in the units of the data.

    Attributes
    ----------
    support : Support
        The kind of values that the columns must hold. The table is validated against it.
    """

    support: ClassVar[Support]

    def compute_scaling(self, table: Table) -> Scaling:
        """Compute the standardization of the family's columns.

        Parameters
        ----------
        table : Table
            The columns that the family models.

        Returns
        -------
        Scaling
            Its ``log_constant`` is the sum of the log base measure over the rows.
        """

    def bind(self, scaling: Scaling, table: Table) -> ComponentModel:
        """Create the component model, resolving the defaults that depend on the data.

        Parameters
        ----------
        scaling : Scaling
            The result of ``compute_scaling``.
        table : Table
            The same columns, in the units of the data.

        Returns
        -------
        ComponentModel
            Its hyperparameters are in standardized units.

        Raises
        ------
        InputError
            If the specification is invalid for these columns.
        """


def zero_missing_values(x: Array) -> Array:
    """Replace the missing values of ``x`` with 0."""
    return get_namespace(x).where(x == x, x, 0)


def prepend_one(*parts: Array) -> Array:
    """Concatenate 1 and ``parts`` on the first axis, to form sufficient statistics."""
    xp = get_namespace(parts[0])
    return xp.concatenate([xp.ones_like(parts[0][:1]), *parts])


def prepend_zero(*parts: Array) -> Array:
    """Concatenate 0 and ``parts`` on the last axis, to form natural parameters."""
    xp = jnp if any(isinstance(part, jax.Array) for part in parts) else np
    return xp.concatenate([xp.zeros_like(parts[0][..., :1]), *parts], axis=-1)
