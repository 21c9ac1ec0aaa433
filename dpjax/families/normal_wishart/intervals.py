"""The normal–inverse-Wishart model of columns whose values are intervals.

A rounded or censored value stands for a distribution q of latent values, with mean x and variance
v. The mean of the log density under q is η · T(x), if v is added to the statistic x². This is the
model of ``likelihood``, with a rounding variance that differs between rows, and it is conjugate.
"""

from dataclasses import dataclass, field, fields
from typing import Self

import jax
import numpy as np

from dpjax.families.normal_wishart.model import NormalWishart
from dpjax.families.normal_wishart.predictive import DensityParameters
from dpjax.families.protocols import ConditionalDistribution, StatisticFactors
from dpjax.numerics.backend import Array, get_namespace
from dpjax.numerics.random_sources import RandomSource


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class IntervalNormalWishart(NormalWishart):
    """A ``NormalWishart`` whose tiles have rows of variances after the rows of means.

    Attributes
    ----------
    interval_columns : tuple of int
        The column to which each row of variances belongs.
    """

    interval_columns: tuple[int, ...] = field(metadata={"static": True})

    @classmethod
    def from_model(cls, model: NormalWishart, interval_columns: tuple[int, ...]) -> Self:
        """Copy the prior of ``model``."""
        arguments = {item.name: getattr(model, item.name) for item in fields(model)}
        return cls(**arguments, interval_columns=interval_columns)

    @property
    def statistic_factors(self) -> StatisticFactors | None:
        return None

    @property
    def _uses_student_cache(self) -> bool:
        return False  # The cache assumes that every row has the same rounding variance.

    def compute_sufficient_statistics(self, x: Array) -> Array:
        xp, column_count = get_namespace(x), self.mean.size
        statistics = super().compute_sufficient_statistics(x[:column_count])
        if len(x) == column_count:
            return statistics
        square_indices = np.diagonal(self._statistic_layout.product_indices, 0, 1, 2).ravel()
        variance_indices = np.zeros(self.statistic_count, np.int32)
        variance_indices[square_indices[list(self.interval_columns)]] = 1 + np.arange(
            len(self.interval_columns)
        )
        variances = xp.concatenate([xp.zeros_like(x[:1]), x[column_count:]])
        return statistics + variances[variance_indices]

    def configure_missing_values(self, missing: np.ndarray) -> Self:
        return super().configure_missing_values(missing[: self.mean.size])

    def _integrate_missing_values(self, natural_parameters: Array, x: Array) -> Array:
        return super()._integrate_missing_values(natural_parameters, x[: self.mean.size])

    def sample_missing_values(
        self, random_source: RandomSource, natural_parameters: Array, x: Array, labels: Array
    ) -> Array:
        means, variances = x[: self.mean.size], x[self.mean.size :]
        means = super().sample_missing_values(random_source, natural_parameters, means, labels)
        return get_namespace(x).concatenate([means, variances])

    def _compute_diagonal_log_density(self, parameters: DensityParameters, x: Array) -> Array:
        return super()._compute_diagonal_log_density(parameters, x[: self.mean.size])

    def get_conditional_distribution(
        self,
        parameters: DensityParameters,
        x: np.ndarray,
        component_indices: np.ndarray,
        column_index: int,
    ) -> ConditionalDistribution:
        means = x[: self.mean.size]
        return super().get_conditional_distribution(
            parameters, means, component_indices, column_index
        )

    def sample_predictive(
        self,
        random_source: RandomSource,
        hyper: Array,
        stats: np.ndarray,
        component_indices: np.ndarray,
    ) -> np.ndarray:
        rows = super().sample_predictive(random_source, hyper, stats, component_indices)
        return np.pad(rows, [(0, 0), (0, len(self.interval_columns))])

    def compute_embedding(self, x: np.ndarray) -> np.ndarray:
        return super().compute_embedding(x[: self.mean.size])
