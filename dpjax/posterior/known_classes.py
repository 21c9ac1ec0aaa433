"""``ClassResult``: the members of a ``Posterior`` that use the known labels of its fit."""

from abc import abstractmethod
from functools import cached_property
from typing import Any

import numpy as np

from dpjax.data.known_labels import KnownLabels
from dpjax.errors import InputError
from dpjax.inference.vi.subsample import compute_partition_statistics
from dpjax.numerics.random_sources import MedianRandomSource
from dpjax.partitions.classes import find_cluster_classes
from dpjax.partitions.discriminant import MAX_SAMPLE_ROWS, select_real_columns
from dpjax.partitions.distances import split_into_batches
from dpjax.posterior.classification import ClassModel, ScoredRows, fit_class_model
from dpjax.posterior.component_scores import score_components
from dpjax.posterior.levels import HierarchicalResult
from dpjax.posterior.predictive import Predictive
from dpjax.posterior.types import GroupIds, Matrix, TableLike

MAX_PROBABILITIES = 1 << 22
CLASS_STREAM = 9


class ClassResult(HierarchicalResult):
    """A mixture whose components may each have one known class."""

    @abstractmethod
    def _prepare_scoring(self, x: TableLike, groups: GroupIds) -> tuple[Predictive, Matrix]:
        """Return the predictive for the rows ``x`` in their ``groups``, and the rows' values."""

    @property
    def classes(self) -> tuple[Any, ...]:
        """The classes of ``known_labels``, in the order of their probabilities; or empty."""
        known = self._representation.data.known_labels
        return known.classes if known else ()

    @property
    def cluster_classes(self) -> np.ndarray:
        """The class of the labeled rows of each cluster, or -1: (cluster_count,).

        Raises
        ------
        InputError
            If the fit has no ``known_labels``.
        """
        known = self._get_known_labels()
        return known.decode(find_cluster_classes(self.labels, known.codes))

    def predict_class_proba(self, x: TableLike, *, groups: GroupIds = None) -> np.ndarray:
        """Compute the probability that each row has each known class.

        It does not depend on the level that ``cut`` selects.

        Parameters
        ----------
        x : array_like, DataFrame or path
            Rows, with NaN for missing values.
        groups : array_like, str or hashable, optional
            After a fit with groups: an id per row, the name of a column of ``x``, or one id.

        Returns
        -------
        numpy.ndarray of shape (row_count, class_count + 1)
            Rows that sum to 1, in the order of ``classes``. The last column is the probability of
            a cluster without labeled rows, or of a new cluster.

        Raises
        ------
        InputError
            If the fit has no ``known_labels``, or ``x`` does not match the fitted columns.
        """
        self._get_known_labels()
        return self._compute_class_probabilities(*self._prepare_scoring(x, groups))

    def predict_class(self, x: TableLike, *, groups: GroupIds = None) -> np.ndarray:
        """Predict the most probable known class of each row.

        Parameters
        ----------
        x : array_like, DataFrame or path
            Rows, with NaN for missing values.
        groups : array_like, str or hashable, optional
            After a fit with groups: an id per row, the name of a column of ``x``, or one id.

        Returns
        -------
        numpy.ndarray of shape (row_count,)
            Values of ``known_labels``, with -1 for a row of no known class.

        Raises
        ------
        InputError
            If the fit has no ``known_labels``, or ``x`` does not match the fitted columns.

        Examples
        --------
        >>> import dpjax
        >>> labels = ["long", "short"] + [None] * 270
        >>> posterior = dpjax.fit(dpjax.datasets.path("faithful"), known_labels=labels, method="vi")
        >>> posterior.predict_class([[4.4, 80], [2.0, 54], [50, 1000]]).tolist()
        ['long', 'short', -1]
        """
        return self._get_known_labels().decode(self.predict_class_proba(x, groups=groups).argmax(1))

    def _get_known_labels(self) -> KnownLabels:
        if (known := self._representation.data.known_labels) is None:
            raise InputError("This fit has no classes. Pass known_labels= to dpjax.fit.")
        return known

    def _classify_fitted_rows(self) -> np.ndarray:
        """Get the known class of each fitted row, or else its predicted class."""
        known = self._get_known_labels()
        predicted = self._compute_class_probabilities(*self._get_fitted_predictive()).argmax(1)
        return known.decode(np.where(known.codes >= 0, known.codes, predicted))

    def _compute_class_probabilities(self, predictive: Predictive, values: Matrix) -> np.ndarray:
        batches = split_into_batches(values.shape[0], len(self._leaf_sizes) + 1, MAX_PROBABILITIES)
        return np.concatenate(
            [
                self._class_model.compute_probabilities(
                    self._score_rows(predictive, values, np.arange(batch.start, batch.stop))
                )
                for batch in batches
            ]
        )

    def _score_rows(self, predictive: Predictive, values: Matrix, rows: np.ndarray) -> ScoredRows:
        values, matches = values[rows], self._match_leaves(predictive.states)
        memberships = predictive.select_rows(rows).compute_membership(
            values, matches, len(self._leaf_sizes), "shares", novel=True
        )
        last_state = np.array([len(self._representation.stats) - 1])
        medians = MedianRandomSource(self._create_random_source(CLASS_STREAM).generator)
        log_densities = score_components(
            self._representation, last_state, self._class_statistics[None], values, medians
        )
        scaling = self._representation.data.scaling
        points = select_real_columns(scaling.standardize(values), scaling.supports)
        return ScoredRows(points, memberships[:, :-1].astype(np.float64), log_densities[:, 0])

    @cached_property
    def _class_statistics(self) -> np.ndarray:
        """The statistics of the labeled rows of each class: (class_count, statistic_count)."""
        data, codes = self._representation.data, self._get_known_labels().codes
        rows = np.flatnonzero(codes >= 0)
        return compute_partition_statistics(
            self._representation.model.family,
            data,
            lambda batch: data.take_fitted_rows(rows[batch]),
            codes[rows].astype(int),
        )

    @cached_property
    def _class_model(self) -> ClassModel:
        codes, tree = self._get_known_labels().codes, self._get_tree()
        rng, weights = (
            self._create_random_source(CLASS_STREAM).generator,
            self._representation.data.weights,
        )
        labeled_rows, sample_rows = np.flatnonzero(codes >= 0), np.arange(len(codes))
        if len(labeled_rows) > MAX_SAMPLE_ROWS:
            labeled_rows = rng.choice(labeled_rows, MAX_SAMPLE_ROWS, replace=False)
        if len(codes) > MAX_SAMPLE_ROWS or weights is not None:
            probabilities = None if weights is None else weights / weights.sum()
            sample_rows = rng.choice(len(codes), MAX_SAMPLE_ROWS, p=probabilities)
        leaf_clusters = tree.assign_leaves(tree.default_count, self._leaf_sizes)
        cluster_classes = find_cluster_classes(leaf_clusters[self.component_labels], codes)
        free_tree = self._estimate_tree(None)
        predictive, values = self._get_fitted_predictive()
        return fit_class_model(
            self._score_rows(predictive, values, labeled_rows),
            codes[labeled_rows],
            self._score_rows(predictive, values, sample_rows),
            free_tree.assign_leaves(free_tree.default_count, self._leaf_sizes),
            cluster_classes[leaf_clusters],
            float(np.mean(codes >= 0)),
        )
