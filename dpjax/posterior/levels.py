"""``HierarchicalResult``: the members of a ``Posterior`` that select a level of its hierarchy."""

import copy
import warnings
from abc import abstractmethod
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from dpjax._utils.text import format_count
from dpjax._utils.validation import check_count
from dpjax.errors import InputError
from dpjax.numerics.random_sources import HostRandomSource
from dpjax.partitions import distances
from dpjax.partitions.classes import find_cluster_classes, separate_classes
from dpjax.partitions.hierarchy import Hierarchy
from dpjax.posterior.base import BaseResult
from dpjax.posterior.clusters import compute_cluster_statistics
from dpjax.posterior.description import (
    Description,
    FeatureTotals,
    RowGroups,
    sum_extra_columns,
    sum_fitted_columns,
)
from dpjax.posterior.labeling import RowLabeler
from dpjax.posterior.predictive import Predictive
from dpjax.posterior.representations import PosteriorRepresentation
from dpjax.posterior.summary import Summary
from dpjax.posterior.types import Matrix, TableLike
from dpjax.posterior.valleys import estimate_hierarchy, select_draw_states

if TYPE_CHECKING:
    import pandas as pd

type Level = bool | int
"""False for the components, True for the level that the data support, or a cluster count."""

HIERARCHY_STREAM = 8
# The cached members that ``cut`` keeps. It discards all others.
LEVEL_INDEPENDENT_MEMBERS = frozenset(
    {
        "component_labels",
        "outlier_scores",
        "_labeler",
        "_leaf_sizes",
        "_shared_leaves",
        "_fitted_totals",
        "_predictive",
        "_class_model",
    }
)


def resolve_level(merge: object, cluster_count: object, merges_by_default: bool) -> Level:
    """Validate ``fit``'s ``merge`` and ``cluster_count``, and combine them."""
    if not isinstance(merge, bool | np.bool_ | None):
        raise InputError(f"merge must be True, False or None, not {merge!r}.")
    if cluster_count is None:
        return merges_by_default if merge is None else bool(merge)
    if merge is not None and not merge:
        raise InputError(
            f"cluster_count={cluster_count!r} merges components, so it cannot be used with "
            "merge=False. Omit one of them."
        )
    return check_count("cluster_count", cluster_count)


class HierarchicalResult(BaseResult):
    """A mixture whose components are the leaves of a hierarchy, viewed at one of its levels."""

    _representation: PosteriorRepresentation
    _loss: str
    _level: Level = False
    # Not a cached property, so that saving does not compute it.
    _tree: Hierarchy | None = None
    # The columns of the command's --describe.
    _extra_totals: tuple[FeatureTotals, ...] = ()

    @abstractmethod
    def _get_fitted_predictive(self) -> tuple[Predictive, Matrix]:
        """Return the predictive for the fitted rows, and the rows' values."""

    @abstractmethod
    def _create_random_source(self, stream_index: int) -> HostRandomSource:
        """Create an independent random source."""

    @cached_property
    def component_labels(self) -> np.ndarray:
        """The component of each row, of shape (row_count,), numbered from 0 by decreasing size.

        This is the partition with the least posterior expected loss, except that a row that the
        loss would isolate only because it is ambiguous joins its most probable component.
        """
        fitted = self._get_fitted_predictive() if self._labeler.requires_predictive else None
        labels = self._labeler.estimate_labels(self._loss, fitted)
        if known := self._representation.data.known_labels:
            return separate_classes(labels, known.codes, self._labeler.partition_sample)
        return labels

    @cached_property
    def labels(self) -> np.ndarray:
        """The cluster of each row, of shape (row_count,), numbered from 0 by decreasing size.

        Each cluster consists of one or more of the components in ``component_labels``.
        """
        return self._map_leaves(self.component_labels)

    @cached_property
    def certainty(self) -> np.ndarray:
        """The probability that each row belongs to its cluster in ``labels``: (row_count,)."""
        fitted = self._get_fitted_predictive() if self._labeler.requires_predictive else None
        return self._labeler.compute_certainty(self.labels, fitted)

    @property
    def hierarchy(self) -> np.ndarray:
        """The merges of the components, as a SciPy linkage matrix (component_count - 1, 4).

        Leaf k is component k of ``component_labels``. Heights increase with the depth of the
        valley between two groups, and with the size of the smaller group.
        """
        return self._get_tree().linkage.copy()

    @property
    def split_support(self) -> np.ndarray:
        """For each row of ``hierarchy``, the posterior probability of a valley between its groups.

        A ripple between Gaussians that tile one shape does not count as a valley.
        """
        return self._get_tree().support.copy()

    def cut(self, cluster_count: int | None = None) -> Self:
        """Select another level of ``hierarchy``, without refitting.

        Parameters
        ----------
        cluster_count : int, optional
            The number of clusters. The default is the level that the data support.

        Returns
        -------
        Posterior
            A result with the same density, and with labels, clusters and predictions at that level.

        Raises
        ------
        InputError
            If ``cluster_count`` is not a positive integer, exceeds the number of components, or is
            less than the number of known classes.

        Examples
        --------
        >>> import dpjax
        >>> posterior = dpjax.fit(dpjax.datasets.path("faithful"), method="vi")
        >>> len(posterior.clusters), len(posterior.cut(1).clusters)
        (2, 1)
        """
        level = resolve_level(True, cluster_count, True)
        if known := self._representation.data.known_labels:
            known.check_cluster_count(cluster_count)
        if level > len(self._leaf_sizes):
            raise InputError(self._format_excess_message(level))
        self._get_tree()
        result = copy.copy(self)
        for name in vars(self).keys() - LEVEL_INDEPENDENT_MEMBERS:
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(result, name)
        result._level = level
        return result

    def describe(self, extra_columns: TableLike | None = None) -> "pd.DataFrame":
        """Tabulate what distinguishes each cluster from the whole table.

        Parameters
        ----------
        extra_columns : DataFrame, Series, dict or array_like, optional
            Columns that were not fitted, such as outcomes, with one row for each fitted row.

        Returns
        -------
        pandas.DataFrame
            A row for each cluster, and the row "all". The columns are a one-line "description",
            "rows", their "fraction", the mean of each numeric column, and the proportion of each
            of a column's 20 most frequent categories. For a streamed fit, the fitted columns are
            estimated from the retained rows.

        Raises
        ------
        InputError
            If ``extra_columns`` does not have one row for each fitted row.

        Examples
        --------
        >>> import dpjax
        >>> posterior = dpjax.fit(dpjax.datasets.path("faithful"), method="vi")
        >>> posterior.describe()["eruptions"].round(1).to_dict()
        {0: 4.3, 1: 2.0, 'all': 3.5}
        """
        extra = () if extra_columns is None else self._sum_extra_columns(extra_columns)
        return self._build_description(extra).build_frame()

    def _sum_extra_columns(self, extra_columns: TableLike) -> tuple[FeatureTotals, ...]:
        return tuple(sum_extra_columns(extra_columns, self._get_row_groups()))

    def _build_description(self, extra: tuple[FeatureTotals, ...] = ()) -> Description:
        names = {feature.column for feature in extra}
        stored = [feature for feature in self._extra_totals if feature.column not in names]
        return Description(
            self._fitted_totals, [*stored, *extra], self._leaf_clusters, self._leaf_sizes
        )

    def _get_row_groups(self) -> RowGroups:
        data = self._representation.data
        # A streamed fit has the weights of its retained rows only.
        is_weighted = (data.weight_summary or {}).get("stated")
        has_weights = is_weighted and data.row_count == len(self.component_labels)
        weights = data.weights if has_weights else None
        return RowGroups(self.component_labels, len(self._leaf_sizes), weights)

    @cached_property
    def _fitted_totals(self) -> list[FeatureTotals]:
        data = self._representation.data
        return sum_fitted_columns(
            data.observed, data.scaling.columns, data.scaling.categories, self._get_row_groups()
        )

    def _add_components(self, summary: Summary) -> Summary:
        """List the components of each cluster of ``summary``."""
        for index, cluster in enumerate(summary["clusters"]):
            cluster["components"] = np.flatnonzero(self._leaf_clusters == index).tolist()
        return summary

    def _set_level(self, level: Level) -> Self:
        """Set the level of a new fit. Too large a count is no reason to discard the fit."""
        self._level = level
        if not isinstance(level, bool) and level > len(self._leaf_sizes):
            warnings.warn(self._format_excess_message(level), stacklevel=3)
        return self

    def _format_excess_message(self, cluster_count: int) -> str:
        return (
            f"cluster_count={cluster_count} exceeds the "
            f"{format_count(len(self._leaf_sizes), 'component')} of the fit, and a cluster is one "
            "or more components. For more components, fit with a larger concentration alpha."
        )

    @cached_property
    def _labeler(self) -> RowLabeler:
        return RowLabeler(self._representation)

    @cached_property
    def _leaf_sizes(self) -> np.ndarray:
        return np.bincount(self.component_labels)

    @property
    def _leaf_classes(self) -> np.ndarray | None:
        """The known class of each leaf, or -1. No level joins two classes."""
        known = self._representation.data.known_labels
        return find_cluster_classes(self.component_labels, known.codes) if known else None

    def _get_tree(self) -> Hierarchy:
        if self._tree is None:
            self._tree = self._estimate_tree(self._leaf_classes)
        return self._tree

    def _estimate_tree(self, leaf_classes: np.ndarray | None) -> Hierarchy:
        states = select_draw_states(self._representation)
        return estimate_hierarchy(
            self._representation,
            states,
            self._match_leaves(states),
            len(self._leaf_sizes),
            self._sum_leaf_rows,
            self._create_random_source(HIERARCHY_STREAM),
            leaf_classes,
        )

    def _sum_leaf_rows(self, leaves: np.ndarray) -> np.ndarray:
        return compute_cluster_statistics(self._representation, self.component_labels, leaves)

    @cached_property
    def _cluster_count(self) -> int:
        if self._level is True:
            return self._get_tree().default_count
        return min(self._level or len(self._leaf_sizes), len(self._leaf_sizes))

    @cached_property
    def _leaf_clusters(self) -> np.ndarray:
        """The cluster of each leaf."""
        if not self._is_merged:
            return np.arange(len(self._leaf_sizes))
        return self._get_tree().assign_leaves(self._cluster_count, self._leaf_sizes)

    @property
    def _is_merged(self) -> bool:
        return self._cluster_count < len(self._leaf_sizes)

    def _map_leaves(self, leaves: np.ndarray) -> np.ndarray:
        """Replace leaf indices with cluster indices of the same dtype, and keep -1."""
        if not self._is_merged:
            return leaves
        return np.append(self._leaf_clusters, -1).astype(leaves.dtype).take(leaves)

    def _match_leaves(self, states: np.ndarray) -> np.ndarray:
        """Return the leaf of each component, or -1: (len(states), capacity)."""
        if len(self._representation.stats) > 1:
            return self._labeler.match_components(self.component_labels, states)
        return np.tile(self._shared_leaves, (len(states), 1))

    @cached_property
    def _shared_leaves(self) -> np.ndarray:
        """The leaf of each component of a variational fit."""
        return self._labeler.match_components(self.component_labels, np.zeros(1, int))[0]

    def _match_components(self, states: np.ndarray) -> np.ndarray:
        """Return the cluster of each component, or -1: (len(states), capacity)."""
        return self._map_leaves(self._match_leaves(states))

    @cached_property
    def _cluster_draws(self) -> np.ndarray:
        """A sample of the partitions, in which the components of each merged cluster are joined."""
        draws = self._labeler.partition_sample
        if not self._is_merged:
            return draws
        clusters = self._map_leaves(distances.match_components(self.component_labels, draws))
        is_joined = (np.bincount(self._leaf_clusters) > 1)[clusters] & (clusters >= 0)
        own_indices = self._cluster_count + np.arange(clusters.shape[1])
        indices = np.where(is_joined, clusters, own_indices).astype(np.int16)
        return np.take_along_axis(indices, draws, 1)

    def _compute_outlier_scores(self, predictive: Predictive, values: Matrix) -> np.ndarray:
        """Compute the probability of a background leaf or a new component: (row_count,)."""
        is_background = np.append(self._get_tree().is_background, True)
        matches = np.where(is_background[self._match_leaves(predictive.states)], -1, 0)
        probabilities = predictive.compute_membership(values, matches, 1, "shares", novel=True)
        return np.asarray(probabilities[:, 1], np.float64)
