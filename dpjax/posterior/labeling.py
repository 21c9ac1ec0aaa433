"""Assigns the fitted rows to clusters, and matches components to those clusters."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from dpjax.data.scaling import Scaling
from dpjax.numerics.backend import resize_axis
from dpjax.partitions import distances
from dpjax.partitions.dense_search import can_search_densely, find_dense_point_estimate
from dpjax.partitions.labeling import match_shared_components, remove_unsupported_clusters
from dpjax.partitions.point_estimate import find_point_estimate
from dpjax.posterior.predictive import Predictive
from dpjax.posterior.representations import PosteriorRepresentation
from dpjax.posterior.types import Matrix
from dpjax.runtime.patterns import RowPatterns

# Partition summaries read as many evenly spaced draws as MAX_LABELS allows, within these limits.
MIN_PARTITIONS, MAX_PARTITIONS, MAX_LABELS = 32, 2000, 4_000_000
# The maximum number of cluster probabilities in memory at once.
MAX_PROBABILITIES = 1 << 24
# The approximate limit on row_count² × draw_count for a co-clustering matrix.
MAX_COMPARISONS = 10**10


def has_discrete_columns(scaling: Scaling) -> bool:
    """Test whether any column has a family of categories or counts."""
    return any(support != "real" for support in scaling.supports)


class RowLabeler:
    """Summarizes the stored partitions of a fit.

    Methods that take ``fitted`` use it in place of the partitions if it is not None. It is the
    predictive for the fitted rows, with the values of those rows.

    Parameters
    ----------
    representation : PosteriorRepresentation
        The fitted states and their partitions.
    """

    def __init__(self, representation: PosteriorRepresentation) -> None:
        self._representation = representation

    @property
    def partitions(self) -> np.ndarray:
        """The stored partitions of all chains, of shape (draw_count, row_count)."""
        return self._representation.partitions.reshape(-1, self._representation.data.row_count)

    @cached_property
    def partition_sample(self) -> np.ndarray:
        """An odd number of evenly spaced ``partitions``."""
        return self._select_draws(self.partitions)

    def _select_draws(self, draws: np.ndarray) -> np.ndarray:
        draw_count, row_count = len(draws), self._representation.data.row_count
        count = min(
            draw_count, int(np.clip(MAX_LABELS // row_count, MIN_PARTITIONS, MAX_PARTITIONS))
        )
        # With an even count, rows that tie between two clusters would form clusters of their own.
        count -= 1 - count % 2
        if count < draw_count - 1:
            return draws[distances.select_evenly_spaced(draw_count, count)]
        return draws[:count]  # A slice avoids a copy.

    @cached_property
    def _patterns(self) -> RowPatterns | None:
        """``partition_sample`` compressed, if the device provides it and it determines labels."""
        if self.requires_predictive:
            return None
        patterns = getattr(self._representation, "patterns", None)
        return patterns and replace(patterns, draws=self._select_draws(patterns.draws))

    @property
    def requires_predictive(self) -> bool:
        """Whether the predictive must replace q(z) in the labels and their certainty.

        q(z) scores a discrete value by E[log p], which for a rare value is far below log E[p]. It
        is then certain that the row belongs with the other rows that have the value.
        """
        is_variational = self._representation.elbo is not None
        return is_variational and has_discrete_columns(self._representation.data.scaling)

    def estimate_labels(self, loss: str, fitted: tuple[Predictive, Matrix] | None) -> np.ndarray:
        """Compute ``Posterior.component_labels`` under ``loss``."""
        if patterns := self._patterns:
            draws, sizes = patterns.draws, patterns.sizes
            labels = find_point_estimate(draws, loss, weights=sizes)
            return patterns.expand_values(
                remove_unsupported_clusters(labels, draws, shared_components=True, weights=sizes)
            )
        is_shared = len(self._representation.stats) == 1
        is_dense = is_shared and can_search_densely(self.partition_sample, loss)
        search = find_dense_point_estimate if is_dense else find_point_estimate
        labels = search(self.partition_sample, loss)
        if fitted is not None:
            batches = self._iterate_probabilities(labels, *fitted)
            labels = np.concatenate([probabilities.argmax(1) for _, probabilities in batches])
        return remove_unsupported_clusters(
            labels, self.partition_sample, shared_components=is_shared
        )

    def compute_certainty(
        self, labels: np.ndarray, fitted: tuple[Predictive, Matrix] | None
    ) -> np.ndarray:
        """Compute the probability that each row belongs to its cluster in ``labels``."""
        if patterns := self._patterns:
            pattern_labels = labels[patterns.representative_rows]
            return patterns.expand_values(
                distances.compute_certainty(pattern_labels, patterns.draws, patterns.sizes)
            )
        if fitted is None:
            return distances.compute_certainty(labels, self.partition_sample)
        certainty = np.empty(len(labels))
        for batch, probabilities in self._iterate_probabilities(labels, *fitted):
            certainty[batch] = probabilities[np.arange(len(probabilities)), labels[batch]]
        return certainty

    @staticmethod
    def compute_coclustering(draws: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
        """Compute the co-clustering matrix of ``row_indices`` in evenly spaced ``draws``."""
        count = max(MAX_COMPARISONS // max(len(row_indices), 1) ** 2, MIN_PARTITIONS)
        draw_indices = distances.select_evenly_spaced(len(draws), count)
        return distances.compute_coclustering(draws[np.ix_(draw_indices, row_indices)])

    def match_components(self, labels: np.ndarray, states: np.ndarray) -> np.ndarray:
        """Find the cluster with most of each component's rows, or -1: (len(states), capacity)."""
        state_count, capacity = self._representation.stats.shape[:2]
        if state_count > 1:
            matches = distances.match_components(labels, self.partitions[states])
        elif patterns := self._patterns:
            pattern_labels = labels[patterns.representative_rows]
            shared = match_shared_components(pattern_labels, patterns.draws, patterns.sizes)
            matches = np.tile(shared, (len(states), 1))
        else:
            shared = match_shared_components(labels, self.partition_sample)
            matches = np.tile(shared, (len(states), 1))
        return np.asarray(resize_axis(matches + 1, capacity, 1)) - 1

    def _iterate_probabilities(
        self, labels: np.ndarray, predictive: Predictive, values: Matrix
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield batches of rows with their ``predict_proba``, without its last column."""
        matches = self.match_components(labels, predictive.states)
        cluster_count = int(labels.max()) + 1
        for batch in distances.split_into_batches(
            len(labels), cluster_count + 1, MAX_PROBABILITIES
        ):
            batch_predictive = predictive.select_rows(np.arange(batch.start, batch.stop))
            probabilities = batch_predictive.compute_membership(
                values[batch], matches, cluster_count, "shares", novel=True
            )
            yield batch, probabilities[:, :-1]
