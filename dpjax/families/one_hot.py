"""Categorical variables that the table encodes as groups of mutually exclusive 0/1 columns.

The model is that of ``categories``, with one level per column, and one more for a row of zeros if
the data have such rows. If missing values leave several levels possible, the fit treats the
variable as missing, and the predictive density sums over those levels.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import ClassVar

import jax
import numpy as np

from dpjax.data.one_hot_groups import OneHotGroup
from dpjax.data.reductions import sum_present_values
from dpjax.data.scaling import Scaling, create_identity_scaling
from dpjax.data.table import Support, Table
from dpjax.families.base import zero_missing_values
from dpjax.families.categories import (
    CategoricalDistribution,
    DirichletCategories,
    LevelLogProbabilities,
)
from dpjax.numerics.backend import Array, PyTree, get_namespace
from dpjax.numerics.linalg import matmul
from dpjax.numerics.random_sources import HostRandomSource

MIN_PROBABILITY = 1e-30


@dataclass(frozen=True)
class OneHot:
    """The family of the columns in ``groups``, with the default prior of ``Categorical``."""

    groups: Sequence[OneHotGroup]
    support: ClassVar[Support] = "binary"

    def compute_scaling(self, table: Table) -> Scaling:
        """Leave the values unscaled. See ``Family.compute_scaling``."""
        scaling = create_identity_scaling(table, self.support)
        return replace(scaling, one_hot_groups=tuple(group.names for group in self.groups))

    def bind(self, scaling: Scaling, table: Table) -> "OneHotCategories":
        """Create the model. See ``Family.bind``."""
        one_counts, row_count = sum_present_values(table.values, 0), table.values.shape[0]
        level_counts, indicator_columns = [], []
        for names, has_reference in self.groups:
            indices = [table.names.index(name) for name in names]
            counts = one_counts[indices]
            reference_count = max(row_count - scaling.missing[indices].max() - counts.sum(), 0)
            level_counts.append(np.append(counts, [reference_count] * has_reference))
            indicator_columns += indices + [-1] * has_reference
        model = DirichletCategories.from_counts(level_counts)
        arguments = {item.name: getattr(model, item.name) for item in fields(model)}
        return OneHotCategories(
            **arguments, indicator_columns=np.array(indicator_columns, np.int32)
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class OneHotCategories(DirichletCategories):
    """The component model of ``OneHot``. Each column of its base class is a group.

    Attributes
    ----------
    indicator_columns : integer array of shape (level_count,)
        The column of the tile that indicates each level, or -1 for a row of zeros.
    """

    indicator_columns: Array

    @property
    def has_high_cardinality(self) -> bool:
        return False

    def _sum_by_group(self, values: Array) -> Array:
        """Sum ``values`` (level_count, width) over the levels of each level's group."""
        membership = self.level_columns[None] == np.arange(self._column_count)[:, None]
        return matmul(membership.astype(values.dtype), values)[self.level_columns]

    def _find_possible_levels(self, x: Array) -> Array:
        """Return 1 where the observed values allow a level, of shape (level_count, width)."""
        xp = get_namespace(x)
        # The reference level has no column, which is equivalent to a missing value.
        values = xp.where(self.indicator_columns[:, None] >= 0, x[self.indicator_columns], np.nan)
        ones = zero_missing_values(values)
        return ((values != 0) & (self._sum_by_group(ones) == ones)).astype(x.dtype)

    def _compute_indicators(self, x: Array) -> Array:
        is_possible = self._find_possible_levels(x)
        return is_possible * (self._sum_by_group(is_possible) == 1)

    def log_density(self, parameters: LevelLogProbabilities, x: Array) -> Array:
        xp, is_possible = get_namespace(x), self._find_possible_levels(x)
        probabilities, terms = xp.exp(parameters.seen), []
        for group in range(self._column_count):
            mask = is_possible * (self.level_columns == group)[:, None]
            log_total = xp.log(matmul(probabilities, mask) + MIN_PROBABILITY)
            terms.append(xp.where(mask.any(0)[None], log_total, parameters.unseen[:, group, None]))
        return sum(terms[1:], terms[0])

    def get_conditional_distribution(
        self,
        parameters: LevelLogProbabilities,
        x: np.ndarray,
        component_indices: np.ndarray,
        column_index: int,
    ) -> CategoricalDistribution:
        level = int(np.argmax(self.indicator_columns == column_index))
        is_in_group = np.asarray(self.level_columns == self.level_columns[level])
        weights = np.exp(parameters.seen)[component_indices] * self._find_possible_levels(x).T
        p = weights[:, level] / np.maximum(weights @ is_in_group, MIN_PROBABILITY)
        return CategoricalDistribution(np.column_stack([1 - p, p]))

    def _get_indicated_levels(self) -> np.ndarray:
        """Return the level that each column of a tile indicates."""
        order = np.argsort(self.indicator_columns)
        return order[np.count_nonzero(self.indicator_columns < 0) :]

    def sample_predictive(
        self,
        random_source: HostRandomSource,
        hyper: PyTree,
        stats: np.ndarray,
        component_indices: np.ndarray,
    ) -> np.ndarray:
        codes = super().sample_predictive(random_source, hyper, stats, component_indices)
        levels = self._get_indicated_levels()
        return (codes[:, self.level_columns[levels]] == self.level_codes[levels]).astype(float)

    def describe_atoms(self, atoms: Array, scaling: Scaling) -> dict[str, np.ndarray]:
        p = np.exp(atoms[..., self._get_indicated_levels()])
        return {"mean": p, "sd": np.sqrt(p * np.maximum(1 - p, 0))}

    def compute_embedding(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(self._compute_indicators(x))
