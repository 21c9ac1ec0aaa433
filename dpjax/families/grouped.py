"""A conjugate component model for grouped rows, whose tiles have the group as a last column.

For a row x of group j, and a component with weight π_j in that group,

    η · T(x) = η_inner · T_inner(x) + log π_j,    T(x) = (T_inner(x), the indicators of j, 0).

The last entry of ``stats`` is not a sum over rows. It holds the component's table count in the
Chinese restaurant franchise (``priors.hdp_weights``), which is therefore resized, merged and stored
with the component.
"""

from dataclasses import dataclass, field, replace
from typing import Protocol, Self, cast, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from dpjax.families.base import ComponentModel
from dpjax.families.protocols import RowReducer, StatisticsFunction
from dpjax.numerics.backend import Array, PyTree, get_namespace
from dpjax.numerics.indicators import (
    add_indicator_counts,
    add_indicator_responsibilities,
    sum_indicator_entries,
)
from dpjax.numerics.random_sources import RandomSource
from dpjax.numerics.sparse import SparseTile


@runtime_checkable
class IndicatorModel(Protocol):
    """The additional members of a model whose statistics are indicators of categories."""

    @property
    def has_high_cardinality(self) -> bool: ...

    def get_indicator_indices(self, x: Array) -> Array: ...

    def compute_natural_parameters_at_mean(self, stats: Array, dtype: DTypeLike) -> Array: ...


def get_group_indices(x: Array | SparseTile) -> Array:
    """Return the group of each row, of shape (1, width)."""
    return (x.pointers if isinstance(x, SparseTile) else x)[-1:].astype(jnp.int32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GroupedComponentModel(ComponentModel):
    """A wrapper that adds group weights to a model, with the methods that the HDP kernels use.

    Attributes
    ----------
    inner : ComponentModel
        The conjugate model of the other columns.
    groups : int
        The number of groups.
    """

    inner: ComponentModel
    groups: int = field(metadata={"static": True})

    @property
    def statistic_count(self) -> int:
        return self.inner.statistic_count + self.groups + 1

    @property
    def has_latent_values(self) -> bool:
        return self.inner.has_latent_values

    @property
    def scratch_size(self) -> int:
        return self.inner.scratch_size

    @property
    def has_only_indicators(self) -> bool:
        """Whether ``get_indicator_indices`` also covers the inner model, as for a vocabulary."""
        return isinstance(self.inner, IndicatorModel) and self.inner.has_high_cardinality

    def configure_missing_values(self, missing: np.ndarray) -> Self:
        return replace(self, inner=self.inner.configure_missing_values(missing))

    def split_statistics[A: Array](self, stats: A) -> tuple[A, A, A]:
        """Split statistics or natural parameters on their last axis.

        Parameters
        ----------
        stats : array of shape (..., statistic_count)

        Returns
        -------
        inner_stats : array of shape (..., inner.statistic_count)
        group_counts : array of shape (..., groups)
        table_counts : array of shape (...)
        """
        boundary = self.inner.statistic_count
        parts = stats[..., :boundary], stats[..., boundary:-1], stats[..., -1]
        return cast(tuple[A, A, A], parts)

    @staticmethod
    def join_statistics(
        inner_stats: Array, group_counts: Array, table_counts: Array | int = 0
    ) -> Array:
        """Invert ``split_statistics``. The result has the dtype of ``inner_stats``."""
        xp = get_namespace(inner_stats)
        last_entry = xp.zeros_like(inner_stats[..., 0]) + table_counts
        group_counts = group_counts.astype(inner_stats.dtype)
        return xp.concatenate([inner_stats, group_counts, last_entry[..., None]], -1)

    @staticmethod
    def get_inner_tile(x: PyTree) -> PyTree:
        """Return the dense or sparse tile ``x`` without its group column."""
        return x._replace(pointers=x.pointers[:-1]) if isinstance(x, SparseTile) else x[:-1]

    def get_indicator_indices(self, x: Array) -> Array:
        """Return the indices in T(x) of each row's indicators.

        Parameters
        ----------
        x : array of shape (column_count + 1, width)

        Returns
        -------
        integer array of shape (indicator_count, width)
            The inner model's indices if ``has_only_indicators``, followed by the group's.
        """
        group_indices = self.inner.statistic_count + get_group_indices(x)
        if not (isinstance(self.inner, IndicatorModel) and self.has_only_indicators):
            return group_indices
        inner_indices = self.inner.get_indicator_indices(self.get_inner_tile(x))
        return jnp.concatenate([inner_indices, group_indices])

    def compute_logits(self, natural_parameters: Array, x: Array) -> Array:
        indicator_terms = sum_indicator_entries(natural_parameters, self.get_indicator_indices(x))
        if self.has_only_indicators:
            return natural_parameters[:, :1] + indicator_terms
        inner_eta = self.split_statistics(natural_parameters)[0]
        return self.inner.compute_logits(inner_eta, self.get_inner_tile(x)) + indicator_terms

    def compute_expected_statistics(
        self, natural_parameters: Array, x: Array
    ) -> tuple[Array, StatisticsFunction]:
        inner_eta, log_weights, _ = self.split_statistics(natural_parameters)
        logits, sum_inner_statistics = self.inner.compute_expected_statistics(
            inner_eta, self.get_inner_tile(x)
        )

        def sum_statistics(responsibilities: Array) -> Array:
            group_counts = add_indicator_responsibilities(
                jnp.zeros_like(log_weights), get_group_indices(x), responsibilities
            )
            return self.join_statistics(sum_inner_statistics(responsibilities), group_counts)

        return logits + sum_indicator_entries(log_weights, get_group_indices(x)), sum_statistics

    def sample_missing_values(
        self, random_source: RandomSource, natural_parameters: Array, x: Array, labels: Array
    ) -> Array:
        if not self.has_latent_values:
            return x
        inner_eta = self.split_statistics(natural_parameters)[0]
        values = self.inner.sample_missing_values(random_source, inner_eta, x[:-1], labels)
        return jnp.concatenate([values, x[-1:]])

    def sum_statistics_by_label(
        self, natural_parameters: Array, x: jax.Array, labels: jax.Array
    ) -> Array:
        empty_stats = jnp.zeros(natural_parameters.shape)
        return self.add_statistics(empty_stats, natural_parameters, x, labels)

    def add_statistics(
        self, stats: jax.Array, natural_parameters: Array, x: jax.Array, labels: jax.Array
    ) -> jax.Array:
        if self.has_only_indicators:
            # The padding adds index 0, which is the row count.
            indices = jnp.pad(self.get_indicator_indices(x), [(1, 0), (0, 0)])
            return add_indicator_counts(stats, indices, labels)
        inner_eta = self.split_statistics(natural_parameters)[0]
        increment = self.inner.sum_statistics_by_label(inner_eta, self.get_inner_tile(x), labels)
        inner_stats = self.split_statistics(stats)[0] + increment
        stats = jax.lax.dynamic_update_slice(stats, inner_stats, (0, 0))
        return add_indicator_counts(stats, self.get_indicator_indices(x), labels)

    def initialize_parameters(
        self, random_source: RandomSource, stats: Array, reduce_rows: RowReducer
    ) -> Array:
        """Set the table counts to their minimum: one for each group that uses the component."""
        table_counts = (self.split_statistics(stats)[1] > 0).sum(1, dtype=stats.dtype)
        return jnp.asarray(stats).at[:, -1].set(table_counts)

    def initialize_hyperparameters(self, stats: Array) -> PyTree:
        return self.inner.initialize_hyperparameters(self.split_statistics(stats)[0])

    def compute_expected_natural_parameters(self, hyper: PyTree, stats: Array) -> Array:
        """Use equal group weights, which suffices for sampling missing values."""
        inner_stats, group_counts, _ = self.split_statistics(stats)
        inner_eta = self.inner.compute_expected_natural_parameters(hyper, inner_stats)
        return self.join_statistics(inner_eta, 0 * group_counts)

    def compute_smoothed_natural_parameters(
        self, hyper: PyTree, stats: Array, alpha: Array, dtype: DTypeLike
    ) -> Array:
        """Compute natural parameters for proposals, from the logs of mean probabilities.

        Expected log probabilities would exclude a group or level from every component in which its
        count is near zero.

        Parameters
        ----------
        hyper : pytree
            The hyperparameters of the inner model.
        stats : array of shape (capacity, statistic_count)
        alpha : scalar
            The concentration within a group.
        dtype : dtype
            The dtype of the result.

        Returns
        -------
        array of shape (capacity, statistic_count)
            The group weights in it are not normalized.
        """
        xp, (inner_stats, group_counts, _) = get_namespace(stats), self.split_statistics(stats)
        if isinstance(self.inner, IndicatorModel):
            eta = self.inner.compute_natural_parameters_at_mean(inner_stats, dtype)
        else:
            eta = self.inner.compute_expected_natural_parameters(hyper, inner_stats).astype(dtype)
        prior_counts = alpha * (inner_stats[:, :1] + 0.5) / (inner_stats[:, 0].sum() + 1)
        shapes = group_counts + prior_counts
        return self.join_statistics(eta, xp.log(shapes.astype(dtype)))

    def log_density(self, parameters: tuple[PyTree, Array], x: Array) -> Array:
        """Take the inner model's parameters, and log weights (capacity, any number of groups)."""
        inner_parameters, log_weights = parameters
        row_log_weights = sum_indicator_entries(log_weights, get_group_indices(x))
        return self.inner.log_density(inner_parameters, self.get_inner_tile(x)) + row_log_weights
