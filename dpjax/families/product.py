"""A product of component models over disjoint sets of columns.

    f(x | θ) = Π_j f_j(x_j | θ_j),    p(θ) = Π_j p_j(θ_j),

where x_j holds the columns of part j. T(x) is 1, followed by each T_j(x_j) without its leading 1.
The first entry of η is the sum of the first entries of the η_j.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import accumulate, pairwise
from operator import add
from typing import Self

import jax
import numpy as np

from dpjax.data.scaling import Scaling
from dpjax.families.base import ComponentModel
from dpjax.families.protocols import ConditionalDistribution, RowReducer, StatisticsFunction
from dpjax.families.ridgelines import GaussianBlock, PathPoints
from dpjax.numerics.backend import Array, PyTree, get_namespace
from dpjax.numerics.random_sources import HostRandomSource, RandomSource


def _sum_arrays(arrays: Iterable[Array]) -> Array:
    return reduce(add, arrays)


def _join_statistics(stats_by_part: Sequence[Array]) -> Array:
    """Concatenate the parts' statistics, keeping one copy of the row count."""
    return _concatenate_entries(stats_by_part[0][..., :1], stats_by_part)


def _join_natural_parameters(eta_by_part: Sequence[Array]) -> Array:
    """Concatenate the parts' natural parameters, summing their constants."""
    return _concatenate_entries(_sum_arrays(eta[..., :1] for eta in eta_by_part), eta_by_part)


def _concatenate_entries(first: Array, arrays: Sequence[Array]) -> Array:
    return get_namespace(first).concatenate([first, *(array[..., 1:] for array in arrays)], -1)


def _restrict_reducer(reduce_rows: RowReducer, columns: tuple[int, ...]) -> RowReducer:
    """Return a reducer whose tiles hold only ``columns``."""
    return lambda function: reduce_rows(lambda x, labels: function(x[np.array(columns)], labels))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Product(ComponentModel):
    """The component model of ``Columns``. ``hyper`` and the atoms have one entry per part.

    Attributes
    ----------
    parts : tuple of ComponentModel
    columns : tuple of tuple of int
        The column indices of each part.
    """

    parts: tuple[ComponentModel, ...]
    columns: tuple[tuple[int, ...], ...] = field(metadata={"static": True})

    @property
    def statistic_count(self) -> int:
        return 1 + sum(part.statistic_count - 1 for part in self.parts)

    @property
    def has_latent_values(self) -> bool:
        return any(part.has_latent_values for part in self.parts)

    @property
    def is_conjugate(self) -> bool:
        return all(part.is_conjugate for part in self.parts)

    @property
    def has_fixed_support(self) -> bool:
        return all(part.has_fixed_support for part in self.parts)

    @property
    def scratch_size(self) -> int:
        return sum(part.scratch_size for part in self.parts)

    def _zip_parts(self, *values_by_part: Iterable[PyTree]) -> Iterator[tuple[PyTree, ...]]:
        """Yield each part, followed by its entry of each argument."""
        return zip(self.parts, *values_by_part, strict=True)

    def _split_columns(self, x: Array) -> list[Array]:
        return [x[np.array(columns)] for columns in self.columns]

    def _join_columns(self, tiles: Sequence[Array]) -> Array:
        order = np.argsort(np.concatenate(self.columns))
        return get_namespace(tiles[0]).concatenate(tiles)[order]

    def _split_entries(self, array: Array, later_first_entry: Array) -> list[Array]:
        """Split the last axis. Every part but the first starts with ``later_first_entry``."""
        xp = get_namespace(array)
        boundaries = accumulate((part.statistic_count - 1 for part in self.parts), initial=1)
        return [
            xp.concatenate(
                [array[..., :1] if start == 1 else later_first_entry, array[..., start:end]], -1
            )
            for start, end in pairwise(boundaries)
        ]

    def _split_statistics(self, stats: Array) -> list[Array]:
        """Split ``stats`` so that every part has the row count."""
        return self._split_entries(stats, stats[..., :1])

    def _zip_tile(self, natural_parameters: Array, x: Array) -> Iterator[tuple[PyTree, ...]]:
        """Yield each part with its η and its columns. Only the first η has the constant."""
        eta_by_part = self._split_entries(natural_parameters, 0 * natural_parameters[..., :1])
        return self._zip_parts(eta_by_part, self._split_columns(x))

    def _zip_posterior(self, hyper: PyTree, stats: Array) -> Iterator[tuple[PyTree, ...]]:
        """Yield each part with its ``hyper`` and its ``stats``."""
        return self._zip_parts(hyper, self._split_statistics(stats))

    def _zip_reducers(self, stats: Array, reduce_rows: RowReducer) -> Iterator[tuple[PyTree, ...]]:
        """Yield each part with its ``stats`` and a reducer over its columns."""
        reducers = [_restrict_reducer(reduce_rows, columns) for columns in self.columns]
        return self._zip_parts(self._split_statistics(stats), reducers)

    def compute_sufficient_statistics(self, x: Array) -> Array:
        items = self._zip_parts(self._split_columns(x))
        return _join_statistics(
            [part.compute_sufficient_statistics(tile).T for part, tile in items]
        ).T

    def compute_logits(self, natural_parameters: Array, x: Array) -> Array:
        items = self._zip_tile(natural_parameters, x)
        return _sum_arrays(part.compute_logits(*args) for part, *args in items)

    def compute_expected_statistics(
        self, natural_parameters: Array, x: Array
    ) -> tuple[Array, StatisticsFunction]:
        items = self._zip_tile(natural_parameters, x)
        results = [part.compute_expected_statistics(*args) for part, *args in items]

        def sum_statistics(responsibilities: Array) -> Array:
            return _join_statistics([function(responsibilities) for _, function in results])

        return _sum_arrays(logits for logits, _ in results), sum_statistics

    def sum_statistics_by_label(
        self, natural_parameters: Array, x: jax.Array, labels: jax.Array
    ) -> Array:
        items = self._zip_tile(natural_parameters, x)
        return _join_statistics(
            [part.sum_statistics_by_label(*args, labels) for part, *args in items]
        )

    def configure_missing_values(self, missing: np.ndarray) -> Self:
        items = self._zip_parts(self._split_columns(missing))
        parts = tuple(part.configure_missing_values(mask) for part, mask in items)
        return replace(self, parts=parts)

    def sample_missing_values(
        self, random_source: RandomSource, natural_parameters: Array, x: Array, labels: Array
    ) -> Array:
        if not self.has_latent_values:
            return x
        items = self._zip_tile(natural_parameters, x)
        return self._join_columns(
            [part.sample_missing_values(random_source, *args, labels) for part, *args in items]
        )

    def compute_log_marginal(self, hyper: PyTree, stats: Array) -> Array:
        items = self._zip_posterior(hyper, stats)
        return _sum_arrays(part.compute_log_marginal(*args) for part, *args in items)

    def compute_expected_natural_parameters(self, hyper: PyTree, stats: Array) -> Array:
        items = self._zip_posterior(hyper, stats)
        return _join_natural_parameters(
            [part.compute_expected_natural_parameters(*args) for part, *args in items]
        )

    def sample_atoms(self, random_source: RandomSource, hyper: PyTree, stats: Array) -> PyTree:
        items = self._zip_posterior(hyper, stats)
        return tuple(part.sample_atoms(random_source, *args) for part, *args in items)

    def compute_natural_parameters(self, atoms: PyTree) -> Array:
        return _join_natural_parameters(
            [part.compute_natural_parameters(*args) for part, *args in self._zip_parts(atoms)]
        )

    def initialize_hyperparameters(self, stats: Array) -> PyTree:
        items = self._zip_parts(self._split_statistics(stats))
        return tuple(part.initialize_hyperparameters(*args) for part, *args in items)

    def resample_hyperparameters(
        self, random_source: RandomSource, hyper: PyTree, atoms: PyTree, stats: Array
    ) -> PyTree:
        items = self._zip_parts(hyper, atoms, self._split_statistics(stats))
        return tuple(part.resample_hyperparameters(random_source, *args) for part, *args in items)

    def optimize_hyperparameters(
        self, hyper: PyTree, stats: Array, active: Array
    ) -> tuple[PyTree, Array]:
        items = self._zip_posterior(hyper, stats)
        results = [part.optimize_hyperparameters(*args, active) for part, *args in items]
        means, penalties = zip(*results, strict=True)
        return means, _sum_arrays(penalties)

    def initialize_parameters(
        self, random_source: RandomSource, stats: Array, reduce_rows: RowReducer
    ) -> Array:
        items = self._zip_reducers(stats, reduce_rows)
        return _join_statistics(
            [part.initialize_parameters(random_source, *args) for part, *args in items]
        )

    def resample_parameters(
        self, random_source: RandomSource, stats: Array, reduce_rows: RowReducer
    ) -> Array:
        items = self._zip_reducers(stats, reduce_rows)
        return _join_statistics(
            [part.resample_parameters(random_source, *args) for part, *args in items]
        )

    def _compute_part_caches(self, hyper: PyTree, stats: Array) -> list[Array]:
        return [
            part.compute_predictive_cache(part_hyper, part_stats.T)
            for part, part_hyper, part_stats in self._zip_posterior(hyper, stats.T)
        ]

    def compute_predictive_cache(self, hyper: PyTree, stats: Array) -> Array:
        return get_namespace(stats).concatenate(self._compute_part_caches(hyper, stats))

    def compute_log_predictive(
        self, hyper: PyTree, stats: Array, cache: Array, row_statistics: Array
    ) -> Array:
        shapes = jax.eval_shape(self._compute_part_caches, hyper, stats)
        boundaries = np.cumsum([len(shape) for shape in shapes])
        caches = get_namespace(cache).split(cache, boundaries[:-1])
        items = self._zip_parts(
            hyper, self._split_statistics(stats.T), caches, self._split_statistics(row_statistics)
        )
        return _sum_arrays(
            part.compute_log_predictive(part_hyper, part_stats.T, *args)
            for part, part_hyper, part_stats, *args in items
        )

    def compute_collapsed_logits(
        self, hyper: PyTree, stats: Array, x: Array, labels: Array
    ) -> tuple[Array, Array]:
        items = self._zip_parts(hyper, self._split_statistics(stats), self._split_columns(x))
        log_marginals, logits = zip(
            *(part.compute_collapsed_logits(*args, labels) for part, *args in items), strict=True
        )
        return _sum_arrays(log_marginals), _sum_arrays(logits)

    def unconstrain_atoms(self, atoms: PyTree) -> PyTree:
        return tuple(part.unconstrain_atoms(*args) for part, *args in self._zip_parts(atoms))

    def constrain_atoms(self, hyper: PyTree, unconstrained: PyTree) -> tuple[PyTree, Array]:
        items = self._zip_parts(hyper, unconstrained)
        atoms, log_priors = zip(
            *(part.constrain_atoms(*args) for part, *args in items), strict=True
        )
        return atoms, _sum_arrays(log_priors)

    def compute_predictive_parameters(
        self, random_source: RandomSource, hyper: PyTree, stats: Array
    ) -> PyTree:
        items = self._zip_posterior(hyper, stats)
        return tuple(
            part.compute_predictive_parameters(random_source, *args) for part, *args in items
        )

    def compute_likelihood_parameters(self, atoms: PyTree) -> PyTree:
        items = self._zip_parts(atoms)
        return tuple(part.compute_likelihood_parameters(*args) for part, *args in items)

    def log_density(self, parameters: PyTree, x: Array) -> Array:
        items = self._zip_parts(parameters, self._split_columns(x))
        return _sum_arrays(part.log_density(*args) for part, *args in items)

    def get_conditional_distribution(
        self, parameters: PyTree, x: np.ndarray, component_indices: np.ndarray, column_index: int
    ) -> ConditionalDistribution:
        part_index = [column_index in columns for columns in self.columns].index(True)
        columns = self.columns[part_index]
        return self.parts[part_index].get_conditional_distribution(
            parameters[part_index], x[list(columns)], component_indices, columns.index(column_index)
        )

    def adapt_statistics(
        self, random_source: RandomSource, hyper: PyTree, stats: np.ndarray
    ) -> np.ndarray:
        items = self._zip_posterior(hyper, stats)
        adapted = [part.adapt_statistics(random_source, *args) for part, *args in items]
        return np.asarray(_join_statistics(adapted))

    def compute_log_completion(self, given: np.ndarray, joint: np.ndarray) -> np.ndarray | float:
        items = self._zip_parts(self._split_columns(given), self._split_columns(joint))
        return sum(part.compute_log_completion(*args) for part, *args in items)

    def sample_predictive(
        self,
        random_source: HostRandomSource,
        hyper: PyTree,
        stats: np.ndarray,
        component_indices: np.ndarray,
    ) -> np.ndarray:
        tiles = [
            part.sample_predictive(random_source, *args, component_indices).T
            for part, *args in self._zip_posterior(hyper, stats)
        ]
        return np.asarray(self._join_columns(tiles)).T

    def describe_atoms(self, atoms: PyTree, scaling: Scaling) -> dict[str, np.ndarray]:
        """Merge the parameters of the parts.

        A key with a colon belongs to one part. Other arrays span all columns, with NaN where the
        parameter does not apply. Columns of different parts have zero covariance.
        """
        column_count = len(scaling.column_indices)
        parameters: dict[str, np.ndarray] = {}
        covariance_blocks = []
        for part, part_atoms, tile_rows in self._zip_parts(atoms, self.columns):
            # The auxiliary rows of encoded columns have no parameters of their own.
            if not (columns := tuple(row for row in tile_rows if row < column_count)):
                continue
            part_scaling = scaling.select_columns(list(columns))
            for name, values in part.describe_atoms(part_atoms, part_scaling).items():
                if name == "covariance":
                    covariance_blocks.append((np.array(columns), values))
                elif ":" in name:
                    parameters[name] = values
                else:
                    undefined = np.full((*values.shape[:-1], column_count), np.nan)
                    parameters.setdefault(name, undefined)[..., columns] = values
        if covariance_blocks:
            sd = parameters["sd"]
            sd_products = sd[..., :, None] * sd[..., None, :]
            covariance = sd_products * np.eye(column_count)
            for indices, values in covariance_blocks:
                covariance[..., indices[:, None], indices] = values
            parameters["covariance"] = covariance
        return parameters

    def compute_log_heights(
        self, hyper: PyTree, stats: np.ndarray, points: PathPoints, natural_parameters: np.ndarray
    ) -> np.ndarray:
        eta_by_part = self._split_entries(natural_parameters, 0 * natural_parameters[:, :1])
        items = self._zip_parts(hyper, self._split_statistics(stats), eta_by_part)
        heights = (part.compute_log_heights(*args, points, eta) for part, *args, eta in items)
        return np.asarray(_sum_arrays(heights))

    def find_gaussian_block(self, hyper: PyTree, stats: np.ndarray) -> GaussianBlock | None:
        items = self._zip_parts(self.columns, hyper, self._split_statistics(stats))
        blocks = [
            block._replace(columns=np.array(columns)[block.columns])
            for part, columns, *args in items
            if (block := part.find_gaussian_block(*args))
        ]
        return max(blocks, key=lambda block: len(block.columns), default=None)

    def compute_embedding(self, x: np.ndarray) -> np.ndarray:
        items = self._zip_parts(self._split_columns(x))
        return np.concatenate([part.compute_embedding(tile) for part, tile in items])
