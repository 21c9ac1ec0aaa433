"""The result of a fit whose rows were never all in memory."""

import os
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import numpy as np
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from dpjax._utils.files import write_atomically
from dpjax.data import conversion
from dpjax.data.chunked import StreamedFile, stream_file
from dpjax.data.scaling import Scaling
from dpjax.data.scan import find_chunk_indices, report_file_row_numbers, select_rows
from dpjax.data.weights import separate_chunk_weights
from dpjax.errors import InputError
from dpjax.inference.streaming.data_pass import (
    CERTAINTY_BIN_COUNT,
    RetainedRows,
    RowAssigner,
    RowChunk,
)
from dpjax.inference.streaming.driver import StreamingResult
from dpjax.kernels.row_pass.constants import INACTIVE_LOGIT
from dpjax.kernels.row_pass.rows import Model
from dpjax.partitions.hierarchy import Hierarchy
from dpjax.posterior.clusters import Clusters, describe_clusters
from dpjax.posterior.description import FeatureTotals, RowGroups
from dpjax.posterior.representations import VariationalRepresentation
from dpjax.posterior.result import MAX_COCLUSTERING_ROWS, Draws, Posterior
from dpjax.posterior.summary import Summary

if TYPE_CHECKING:
    import xarray

# For plots, the result retains this many rows per cluster in addition to a uniform sample.
RETAINED_ROWS_PER_CLUSTER = 20
DEFAULT_DRAW_COUNT = 64


@dataclass(frozen=True)
class FileChunkReader:
    """A ``ChunkReader`` for a file, which validates each chunk's values as it reads them.

    ``weights`` is the name of a column or one value per row, and ``weight_scale`` multiplies it.
    """

    file: StreamedFile
    scaling: Scaling
    has_column_names: bool
    weights: str | np.ndarray | None = None
    weight_scale: float = 1.0
    mean_weight: float = 1.0

    @property
    def row_count(self) -> int:
        return self.file.row_count

    @property
    def values_per_row(self) -> int:
        return len(self.scaling.names)

    def read_chunks(self, selected_rows: np.ndarray | None = None) -> Generator[RowChunk]:
        columns = [
            *self.scaling.columns,
            *([self.weights] if isinstance(self.weights, str) else []),
        ]
        with closing(self.file.read_chunks(columns if self.has_column_names else None)) as chunks:
            for start, chunk in chunks:
                indices = (
                    np.arange(len(chunk))
                    if selected_rows is None
                    else find_chunk_indices(selected_rows, start, len(chunk))
                )
                if len(indices):
                    rows = chunk if selected_rows is None else select_rows(chunk, indices)
                    with report_file_row_numbers(row_indices := start + indices):
                        rows, weights = separate_chunk_weights(rows, row_indices, self.weights)
                        values = conversion.convert_new_rows(
                            rows, self.scaling, self.has_column_names
                        )
                    yield RowChunk(row_indices, values, self.weight_scale * weights)

    def take_rows(self, row_indices: np.ndarray) -> RowChunk:
        return RowChunk(*map(np.concatenate, zip(*self.read_chunks(row_indices), strict=True)))


def _rank_within_labels(labels: np.ndarray) -> np.ndarray:
    """Count, for each row, the earlier rows with the same label."""
    order, ranks = np.argsort(labels, kind="stable"), np.empty(len(labels), int)
    ranks[order] = np.arange(len(labels)) - labels[order].searchsorted(labels[order])
    return ranks


class StreamedRepresentation(VariationalRepresentation):
    """A variational state given all rows; ``data`` and ``partitions`` cover the retained rows."""

    def __init__(
        self,
        model: Model,
        assigner: RowAssigner,
        result: StreamingResult,
        file: StreamedFile | None,
        draws: int | None,
        seed: int,
    ) -> None:
        self.natural_parameters, dtype, total, retained, self.uniform_sample_count = (
            result.data_pass
        )
        self.file, self.use_float64 = file, bool(dtype == np.float64)
        self.certainty_histogram = total.certainty_histogram
        # A component is a cluster only if it is the most probable one for some row.
        order = np.argsort(-total.sizes, kind="stable")
        occupied_order = order[: np.count_nonzero(total.sizes)]
        self.sizes = total.sizes[occupied_order]
        self.cluster_indices = np.where(total.sizes > 0, np.argsort(order), -1).astype(
            np.min_scalar_type(-len(self.sizes))
        )
        is_plotted = _rank_within_labels(retained.component_index) < RETAINED_ROWS_PER_CLUSTER
        is_plotted[: self.uniform_sample_count] = True
        retained = retained.select_rows(np.flatnonzero(is_plotted))
        self.retained_labels = self.cluster_indices[retained.component_index].astype(int)
        self.retained_certainty = retained.probability

        observed_counts, scale = self.sizes.sum() - total.missing, assigner.scaling.scale
        log_constant = float(total.log_base - observed_counts @ np.log(scale))
        scaling = replace(assigner.scaling, missing=total.missing, log_constant=log_constant)
        family, data = replace(assigner, scaling=scaling).create_tiles(retained.values, 0, "given")
        data.get_rows(dtype)
        super().__init__(
            model._replace(family=family), data, result.fit, draws or DEFAULT_DRAW_COUNT, seed
        )

    def _compute_cluster_counts(self) -> np.ndarray:
        """Draw the cluster count of all rows, which the retained rows underestimate.

        A component that is not a cluster has a small probability in each of many rows, so its
        row count is approximately Poisson distributed.
        """
        expected_counts = self.stats[0, self.cluster_indices < 0, 0]
        rows = np.random.default_rng([self._seed, 1]).poisson(
            expected_counts, (1, self._draw_count, len(expected_counts))
        )
        return len(self.sizes) + np.count_nonzero(rows, axis=-1)


class RetainedRowPosterior(Posterior):
    """A streamed fit as plots see it: its clusters, with the labels of the retained rows only.

    Parameters
    ----------
    posterior : StreamedPosterior
        The fit, whose representation is shared.
    """

    _representation: StreamedRepresentation

    def __init__(self, posterior: "StreamedPosterior") -> None:
        representation = posterior._representation
        super().__init__(
            representation,
            posterior._method,
            posterior._loss,
            posterior._has_column_names,
            posterior._seed,
        )
        self.clusters = posterior.clusters
        self._streamed, self._level = posterior, posterior._level
        self._leaf_sizes, self._shared_leaves = posterior._leaf_sizes, posterior._shared_leaves
        self._cluster_count, self._leaf_clusters = (
            posterior._cluster_count,
            posterior._leaf_clusters,
        )
        self.component_labels = representation.retained_labels
        if not self._is_merged:
            self.certainty = representation.retained_certainty

    def _get_tree(self) -> Hierarchy:
        return self._streamed._get_tree()

    def _get_row_groups(self) -> RowGroups:
        """Weight the retained rows of each leaf so that they represent all of its rows."""
        leaves = self.component_labels
        weights = self._leaf_sizes[leaves] / np.bincount(leaves)[leaves]
        return RowGroups(leaves, len(self._leaf_sizes), weights)

    def select_plot_rows(self, max_rows: int, min_rows_per_cluster: int) -> np.ndarray:
        """Select a uniform sample of at most ``max_rows`` rows, plus rows of the small clusters."""
        sample_size = min(max_rows, self._representation.uniform_sample_count)
        is_selected = _rank_within_labels(self.labels) < min(
            min_rows_per_cluster, max_rows / len(self.clusters)
        )
        is_selected[:sample_size] = True
        return np.flatnonzero(is_selected)

    def _count_uncertain_rows(self, level: float) -> int:
        """Count among all rows of the fit; for merged components, estimate from the sample."""
        if self._is_merged:
            sample = self.certainty[: self._representation.uniform_sample_count]
            return round(np.mean(sample < level) * self._leaf_sizes.sum())
        bin_count = round(level * CERTAINTY_BIN_COUNT)
        return int(self._representation.certainty_histogram[:bin_count].sum())


class LabeledChunk(NamedTuple):
    """Consecutive rows of a file, with the members of the same names for each."""

    row_indices: np.ndarray
    component_labels: np.ndarray
    certainty: np.ndarray
    outlier_scores: np.ndarray


class StreamedPosterior(Posterior):
    """A ``Posterior`` of bounded size. Members with an entry for each row read the file again."""

    _representation: StreamedRepresentation

    @cached_property
    def clusters(self) -> Clusters:
        representation, states = self._representation, np.zeros(1, int)
        labels = np.arange(self._cluster_count)
        collected = describe_clusters(
            representation,
            labels,
            states,
            self._match_components(states),
            self._create_random_source(0),
        )
        return replace(
            collected, size=np.bincount(self._leaf_clusters, representation.sizes).astype(int)
        )

    def summary(self) -> Summary:
        return Summary(super().summary(), rows=int(self._representation.sizes.sum()))

    @cached_property
    def _leaf_sizes(self) -> np.ndarray:
        return self._representation.sizes

    @cached_property
    def _shared_leaves(self) -> np.ndarray:
        return self._representation.cluster_indices.astype(int)

    @cached_property
    def _fitted_totals(self) -> list[FeatureTotals]:
        return self._plot_posterior._fitted_totals

    @cached_property
    def component_labels(self) -> np.ndarray:
        """The most probable component of each row: (row_count,), in the smallest signed dtype."""
        dtype = self._representation.cluster_indices.dtype
        return self._collect_row_values("component_labels", dtype)

    @cached_property
    def certainty(self) -> np.ndarray:
        """The probability of each row's cluster in ``labels``: (row_count,), in float32."""
        return self._collect_row_values("certainty", np.float32)

    @cached_property
    def outlier_scores(self) -> np.ndarray:
        """``score_outliers`` of each row of the file: (row_count,), in float32."""
        return self._collect_row_values("outlier_scores", np.float32)

    def label_chunks(
        self, path: str | os.PathLike[str] | None = None
    ) -> Generator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Label the rows of a file, one chunk at a time and in order.

        Parameters
        ----------
        path : str or path-like, optional
            A Parquet or .npy file with the fitted columns. The default is the fitted file.

        Yields
        ------
        row_indices, labels, certainty : numpy.ndarray of shape (chunk_row_count,)
            Each row's index in the file, its cluster, and the probability of that cluster.

        Raises
        ------
        InputError
            If the file is unreadable or has an invalid value, or the fitted file has changed.
        """
        chunks = self._label_file(path, {"certainty"})
        return (
            (chunk.row_indices, self._map_leaves(chunk.component_labels), chunk.certainty)
            for chunk in chunks
        )

    def _label_file(
        self, path: str | os.PathLike[str] | None, fields: set[str]
    ) -> Generator[LabeledChunk]:
        """Label each chunk of a file. Of the probabilities, only those in ``fields`` are valid."""
        representation = self._representation
        if path is None:
            file = self._get_file()
        else:
            file = stream_file(path, columns=self.columns if self._has_column_names else None)
        assigner = RowAssigner(
            representation.model.family, representation.data.scaling, representation.data.device
        )

        # These members are computed here, so that the worker threads only read them.
        merged = None
        if "certainty" in fields and self._is_merged:
            merged = self._predictive, self._predictive_matches
        if "outlier_scores" in fields:
            self._get_tree()

        def label_chunk(rows: RetainedRows, stats: np.ndarray) -> LabeledChunk:
            leaves = representation.cluster_indices[rows.component_index]
            certainty, outlier_scores = rows.probability, np.zeros(0)
            if merged:
                probabilities = merged[0].compute_membership(
                    rows.values, merged[1], self._cluster_count, "shares", novel=False
                )
                certainty = probabilities[np.arange(len(leaves)), self._map_leaves(leaves)]
            if "outlier_scores" in fields:
                outlier_scores = self._compute_outlier_scores(self._outlier_predictive, rows.values)
            return LabeledChunk(rows.row_indices, leaves, certainty, outlier_scores)

        # New rows must not be assigned to a component that is not a cluster.
        masked_parameters = representation.natural_parameters.copy()
        masked_parameters[representation.cluster_indices < 0, 0] = INACTIVE_LOGIT
        return assigner.map_chunks(
            FileChunkReader(file, representation.data.scaling, self._has_column_names),
            representation.natural_parameters if path is None else masked_parameters,
            np.float64 if representation.use_float64 or path is not None else np.float32,
            label_chunk,
        )

    def write_labels(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the label of each row to a CSV file, one chunk at a time.

        Parameters
        ----------
        path : str or path-like
            The output file, which has the format of the command's ``labels.csv``.
        overwrite : bool, default False
            Whether to replace an existing file.
        """
        import pyarrow
        import pyarrow.csv

        chunks = self._label_file(None, {"certainty", "outlier_scores"})
        options = pyarrow.csv.WriteOptions(include_header=False)
        with (
            write_atomically(path, overwrite) as temporary_path,
            open(temporary_path, "wb") as file,
            closing(chunks),
        ):
            file.write(b"row,cluster,probability,component,outlier_score\n")
            for row_indices, leaves, certainty, outlier_scores in chunks:
                columns = [row_indices, self._map_leaves(leaves), certainty.astype(float).round(4)]
                columns += [leaves, outlier_scores.round(4)]
                pyarrow.csv.write_csv(pyarrow.table(columns, list("rcpko")), file, options)

    def coclustering(self, rows: ArrayLike | slice | None = None) -> np.ndarray:
        """Compute the probability that each pair of the file's ``rows`` shares a cluster."""
        representation = self._representation
        row_indices, inverse = np.unique(
            _resolve_row_indices(rows, self._get_file().row_count), return_inverse=True
        )
        values = (
            FileChunkReader(self._get_file(), representation.data.scaling, self._has_column_names)
            .take_rows(row_indices)
            .values
        )
        responsibilities = self._predictive.compute_cluster_probabilities(values)[inverse]
        if self._is_merged:
            clusters = np.append(self._predictive_matches[0], -1)[self._predictive.component_index]
            responsibilities = responsibilities @ (
                clusters[:, None] == np.arange(self._cluster_count)
            )
        return np.where(inverse[:, None] == inverse, 1.0, responsibilities @ responsibilities.T)

    @property
    def data(self) -> NoReturn:
        _raise_unavailable("data", "Read the rows from their source.")

    @property
    def fitted_weights(self) -> NoReturn:
        _raise_unavailable("fitted_weights", "Their total is in summary()['weights'].")

    @cached_property
    def draws(self) -> Draws:
        _raise_unavailable("draws", "The weights and parameters are in clusters.")

    def credible_ball(self, level: float = 0.95) -> NoReturn:
        _raise_unavailable("credible_ball", "Use certainty, or fit a sample of the rows.")

    def to_datatree(self, *, log_likelihood: bool = False) -> "xarray.DataTree":
        if log_likelihood:
            _raise_unavailable("log_likelihood", "Compare models by log_density on held-out rows.")
        return super().to_datatree()

    @cached_property
    def _plot_posterior(self) -> Posterior:
        return RetainedRowPosterior(self)

    def _get_file(self) -> StreamedFile:
        if self._representation.file is None:
            raise InputError("partial_fit does not keep its rows. Label them with predict.")
        self._representation.file.check_unchanged()
        return self._representation.file

    def _collect_row_values(self, field: str, dtype: DTypeLike) -> np.ndarray:
        collected = np.empty(self._get_file().row_count, dtype)
        for chunk in self._label_file(None, {field}):
            collected[chunk.row_indices] = getattr(chunk, field)
        return collected


def _resolve_row_indices(rows: ArrayLike | slice | None, row_count: int) -> np.ndarray:
    """Compute ``np.arange(row_count)[rows]`` without allocating the full range."""
    if rows is None or isinstance(rows, slice):
        rows = range(row_count)[rows or slice(None)][: MAX_COCLUSTERING_ROWS + 1]
    indices = np.atleast_1d(rows)
    if indices.dtype == bool and indices.shape == (row_count,):
        indices = np.flatnonzero(indices)
    if indices.ndim > 1 or not 0 < len(indices) <= MAX_COCLUSTERING_ROWS:
        raise InputError(
            f"rows must be a list of 1 to {MAX_COCLUSTERING_ROWS:,} indices, "
            f"not of shape {indices.shape}."
        )
    if indices.dtype.kind not in "iu" or indices.min() < -row_count or indices.max() >= row_count:
        raise InputError(f"rows must index the file's {row_count:,} rows.")
    return indices.astype(int) % row_count


def _raise_unavailable(member: str, remedy: str) -> NoReturn:
    raise InputError(f"{member} needs every row in memory, and this fit was streamed. {remedy}")
