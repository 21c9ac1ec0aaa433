"""A pass over chunked rows, which sums their statistics and retains a bounded number of them.

Chunks are added in order, so the result does not depend on the number of workers.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Literal, NamedTuple, Protocol

import jax
import numpy as np
import scipy.sparse
from jax.typing import DTypeLike

from dpjax.data.chunked import compute_chunk_row_count, prefetch_items
from dpjax.data.scaling import Scaling
from dpjax.data.table import Matrix, is_sparse
from dpjax.families.base import ComponentModel
from dpjax.inference.vi.subsample import pad_natural_parameters
from dpjax.kernels.vi import svi
from dpjax.numerics.backend import round_up_size
from dpjax.runtime.compilation import compile_function
from dpjax.runtime.dataset import Dataset, compute_missing_mask, count_missing_inputs
from dpjax.runtime.threads import count_workers, map_in_threads, use_engine_settings

MAX_PREFETCHED_CHUNKS = 16
# The number of equal bins for the probability of each row's most probable component.
CERTAINTY_BIN_COUNT = 100
# 2³² divided by the golden ratio, which hashes evenly spaced indices to uniform values.
HASH_MULTIPLIER = np.uint32(2654435769)

_assign_rows = compile_function()(svi.assign_rows)


class RowChunk(NamedTuple):
    """Rows that were read together, with their indices in the source and their weights."""

    row_indices: np.ndarray
    values: Matrix
    weights: np.ndarray


class ChunkReader(Protocol):
    """Numeric rows of shape (row_count, input columns), which need not fit in memory."""

    @property
    def row_count(self) -> int: ...

    @property
    def values_per_row(self) -> int:
        """The number of values that are stored for each row."""

    @property
    def mean_weight(self) -> float:
        """The mean weight of a row, or an estimate of it."""

    def read_chunks(self) -> Generator[RowChunk]:
        """Yield the chunks in order."""

    def take_rows(self, row_indices: np.ndarray, /) -> RowChunk:
        """Read the rows with the given sorted indices."""


@dataclass(frozen=True)
class MemoryChunkReader:
    """A ``ChunkReader`` for a dense or sparse matrix in memory."""

    values: Matrix
    row_indices: np.ndarray | None = None  # reported by ``read_chunks``; 0, 1, … by default
    weights: np.ndarray | None = None

    @property
    def mean_weight(self) -> float:
        return 1.0 if self.weights is None else float(self.weights.mean())

    @property
    def row_count(self) -> int:
        return self.values.shape[0]

    @property
    def values_per_row(self) -> int:
        return (
            self.values.nnz // self.row_count + 1
            if is_sparse(self.values)
            else self.values.shape[1]
        )

    def read_chunks(self) -> Generator[RowChunk]:
        chunk_row_count = compute_chunk_row_count(self.values_per_row)
        for start in range(0, self.row_count, chunk_row_count):
            end = min(start + chunk_row_count, self.row_count)
            row_indices = (
                np.arange(start, end) if self.row_indices is None else self.row_indices[start:end]
            )
            weights = np.ones(end - start) if self.weights is None else self.weights[start:end]
            yield RowChunk(row_indices, self.values[start:end], weights)

    def take_rows(self, row_indices: np.ndarray) -> RowChunk:
        weights = np.ones(len(row_indices)) if self.weights is None else self.weights[row_indices]
        return RowChunk(row_indices, self.values[row_indices], weights)


def concatenate_chunks(chunks: Sequence[Matrix]) -> Matrix:
    """Concatenate dense or sparse arrays along the row axis."""
    if is_sparse(chunks[0]):
        return scipy.sparse.vstack(chunks, "csr")
    return np.concatenate(chunks)


class AccumulatedStatistics(NamedTuple):
    """Sums over rows, under one q(z)."""

    stats: np.ndarray  # (component_count, statistic_count)
    entropy: float | np.floating
    sizes: np.ndarray  # (component_count,): row counts by most probable component
    certainty_histogram: np.ndarray  # (CERTAINTY_BIN_COUNT + 1,): row counts by its probability
    missing: np.ndarray  # (column_count,): the number of missing values
    log_base: float  # the terms of the log density that depend on x alone

    def add_totals(self, other: "AccumulatedStatistics", sign: int = 1) -> "AccumulatedStatistics":
        """Add the sums of ``other``, or subtract them if ``sign`` is -1."""
        return jax.tree.map(lambda left, right: left + sign * right, self, other)


class RetainedRows(NamedTuple):
    """Rows in memory, with the output of ``svi.assign_rows`` for each."""

    row_indices: np.ndarray
    values: Matrix
    weights: np.ndarray
    component_index: np.ndarray
    probability: np.ndarray
    score: np.ndarray

    def select_rows(self, indices: np.ndarray) -> "RetainedRows":
        return RetainedRows(*(part[indices] for part in self))

    @property
    def sampling_priorities(self) -> np.ndarray:
        """Hashes of the row indices. The rows below any threshold are a uniform subsample."""
        return (self.row_indices.astype(np.uint32) + np.uint32(1)) * HASH_MULTIPLIER


class DataPassResult(NamedTuple):
    """The summed statistics and the retained rows of one pass."""

    natural_parameters: np.ndarray  # (component_count, statistic_count), which define q(z)
    dtype: DTypeLike
    total: AccumulatedStatistics
    retained_rows: RetainedRows  # sorted by sampling priority
    uniform_sample_count: int  # this many leading rows are a uniform subsample


class _RowReservoir:
    """Retains up to ``max_rows`` rows by each of three criteria.

    These are a uniform subsample, the rows of lowest likelihood, and an equal number from each
    component, which includes every row of a rare one.
    """

    def __init__(self, counts: np.ndarray, max_rows: int) -> None:
        self.counts, self.max_rows = counts.astype(np.float32), max_rows
        self.chunks: list[RetainedRows] = []
        self.thresholds = [np.inf] * 3

    def _compute_sort_keys(self, rows: RetainedRows) -> list[np.ndarray]:
        priorities = rows.sampling_priorities.astype(np.float32)
        return [
            priorities,
            rows.score,
            priorities * self.counts.take(rows.component_index),
        ]

    def filter_candidates(self, rows: RetainedRows) -> RetainedRows:
        below = [
            key < limit
            for key, limit in zip(self._compute_sort_keys(rows), self.thresholds, strict=True)
        ]
        return rows.select_rows(np.flatnonzero(below[0] | below[1] | below[2]))

    def add_rows(self, rows: RetainedRows) -> None:
        self.chunks.append(rows)
        if sum(len(chunk.row_indices) for chunk in self.chunks) > 6 * self.max_rows:
            self.chunks = [self.select_rows()]

    def select_rows(self) -> RetainedRows:
        rows, selected = RetainedRows(*map(concatenate_chunks, zip(*self.chunks, strict=True))), []
        for criterion, key in enumerate(self._compute_sort_keys(rows)):
            indices = np.argsort(key, kind="stable")[: self.max_rows]
            selected.append(indices)
            self.thresholds[criterion] = key[indices[-1]] if len(key) >= self.max_rows else np.inf
        return rows.select_rows(np.unique(np.concatenate(selected)))


@dataclass(frozen=True)
class RowAssigner:
    """Computes q(z) for any rows of one data set.

    Parameters
    ----------
    family : ComponentModel
        The component model.
    scaling : Scaling
        The standardization of the columns.
    device : jax.Device
        The device that computes the logits.
    log_base : callable
        Sums the terms of the rows' log densities that depend on x alone, given optional weights.
    """

    family: ComponentModel
    scaling: Scaling
    device: jax.Device
    log_base: Callable[[Matrix, np.ndarray | None], float] = lambda values, weights: 0.0

    def create_tiles(
        self,
        values: Matrix,
        padded_row_count: int,
        order: Literal["given", "quickest", "shuffled"],
        weights: np.ndarray | None = None,
    ) -> tuple[ComponentModel, Dataset]:
        """Prepare rows for a compiled pass.

        Parameters
        ----------
        values : array of shape (row_count, input columns)
            The rows, before standardization.
        padded_row_count : int
            The row count that sets the array shapes. If it is too small, a power of 2 is used.
        order : {"given", "quickest", "shuffled"}
            The row order of the ``Dataset``.
        weights : numpy.ndarray of shape (row_count,), optional
            The weight of each row.

        Returns
        -------
        tuple of (ComponentModel, Dataset)
            The family, configured for the missing values of these rows, and the tiled rows.
        """
        family = self.family.configure_missing_values(compute_missing_mask(values, self.scaling))
        row_count = values.shape[0]
        if row_count > padded_row_count:
            padded_row_count = 1 << (row_count - 1).bit_length()
        return family, Dataset(
            values,
            self.scaling,
            self.device,
            family,
            order,
            padded_row_count,
            weights=_omit_unit_weights(weights),
        )

    def assign_values(
        self,
        values: Matrix,
        natural_parameters: np.ndarray,
        dtype: DTypeLike,
        padded_row_count: int = 0,
        weights: np.ndarray | None = None,
    ) -> svi.RowAssignments:
        return assign_dataset(
            *self.create_tiles(values, padded_row_count, "quickest", weights),
            natural_parameters,
            dtype,
        )

    def sum_statistics(
        self,
        rows: RetainedRows,
        stats: np.ndarray,
        natural_parameters: np.ndarray,
        dtype: DTypeLike,
    ) -> AccumulatedStatistics:
        rounded = natural_parameters.astype(dtype).astype(float)
        weights = _omit_unit_weights(rows.weights)
        score, log_base = rows.score, self.log_base(rows.values, weights)
        log_base += self.scaling.compute_encoding_terms(rows.values).sum()
        if weights is not None:
            # The result adds the Jacobian of each row once.
            log_base += (weights - 1) @ self.scaling.compute_log_jacobian(rows.values)
            score = weights * score
        return AccumulatedStatistics(
            stats,
            score.sum(dtype=float) - (rounded * stats).sum(),
            np.bincount(rows.component_index, minlength=len(stats)),
            np.bincount(
                (rows.probability * CERTAINTY_BIN_COUNT).astype(np.intp),
                minlength=CERTAINTY_BIN_COUNT + 1,
            ),
            count_missing_inputs(rows.values, self.scaling),
            log_base,
        )

    def map_chunks[Result](
        self,
        chunks: ChunkReader,
        natural_parameters: np.ndarray,
        dtype: DTypeLike,
        function: Callable[[RetainedRows, np.ndarray], Result],
    ) -> Generator[Result]:
        """Assign each chunk's rows to components, while later chunks are being read.

        Parameters
        ----------
        chunks : ChunkReader
            The rows.
        natural_parameters : numpy.ndarray of shape (component_count, statistic_count)
            The logit coefficients that define q(z).
        dtype : dtype
            The floating-point type of the rows.
        function : callable
            Receives the assigned rows of a chunk and their summed statistics, in a worker thread.

        Yields
        ------
        object
            The result of ``function`` for each chunk, in order.
        """
        prefetch_count = min(2 * count_workers(self.device), MAX_PREFETCHED_CHUNKS)
        padded_row_count = min(
            compute_chunk_row_count(chunks.values_per_row), 1 << (chunks.row_count - 1).bit_length()
        )

        def process_chunk(chunk: RowChunk) -> Result:
            assignments = self.assign_values(
                chunk.values, natural_parameters, dtype, padded_row_count, chunk.weights
            )
            stats, *row_outputs = map(np.asarray, assignments)
            return function(RetainedRows(*chunk, *row_outputs), stats)

        with closing(prefetch_items(chunks.read_chunks(), prefetch_count)) as prefetched:
            while chunk_batch := list(islice(prefetched, prefetch_count)):
                yield from map_in_threads(self.device, process_chunk, chunk_batch)

    def run_data_pass(
        self,
        chunks: ChunkReader,
        natural_parameters: np.ndarray,
        counts: np.ndarray,
        dtype: DTypeLike,
        max_rows: int,
        advance: Callable[[int], None] = lambda rows: None,
    ) -> DataPassResult:
        """Sum the statistics of all rows, and retain some of the rows.

        Parameters
        ----------
        chunks, natural_parameters, dtype
            As in ``map_chunks``.
        counts : numpy.ndarray of shape (component_count,)
            The approximate row count of each component.
        max_rows : int
            The number of rows retained by each of the three criteria of ``_RowReservoir``.
        advance : callable
            Receives the row count of each completed chunk.

        Returns
        -------
        DataPassResult
            The sums and the retained rows.
        """
        reservoir, total = _RowReservoir(counts, max_rows), None

        def summarize_chunk(
            rows: RetainedRows, stats: np.ndarray
        ) -> tuple[AccumulatedStatistics, RetainedRows]:
            chunk_total = self.sum_statistics(rows, stats, natural_parameters, dtype)
            return chunk_total, reservoir.filter_candidates(rows)

        with closing(
            self.map_chunks(chunks, natural_parameters, dtype, summarize_chunk)
        ) as summaries:
            for chunk_total, rows in summaries:
                total = chunk_total if total is None else total.add_totals(chunk_total)
                reservoir.add_rows(rows)
                advance(int(chunk_total.sizes.sum()))
        assert total is not None
        retained = reservoir.select_rows()
        return DataPassResult(
            natural_parameters,
            dtype,
            total,
            retained.select_rows(np.argsort(retained.sampling_priorities)),
            min(max_rows, chunks.row_count),
        )

    def sum_discarded_rows(
        self, data_pass: DataPassResult, padded_row_count: int = 0
    ) -> AccumulatedStatistics:
        """Compute the sums over the rows that ``data_pass`` did not retain."""
        natural_parameters, dtype, total, retained, _ = data_pass
        assignments = self.assign_values(
            retained.values, natural_parameters, dtype, padded_row_count, retained.weights
        )
        stats = np.asarray(assignments.stats)
        return total.add_totals(self.sum_statistics(retained, stats, natural_parameters, dtype), -1)


def _omit_unit_weights(weights: np.ndarray | None) -> np.ndarray | None:
    """Return None for weights that are all 1, so that the unweighted compiled functions run."""
    return None if weights is None or (weights == 1).all() else weights


def assign_dataset(
    family: ComponentModel, data: Dataset, natural_parameters: np.ndarray, dtype: DTypeLike
) -> svi.RowAssignments:
    """Run ``svi.assign_rows``, and return host arrays in the original row order."""
    component_count = len(natural_parameters)
    capacity = round_up_size(component_count, 8)
    padded = pad_natural_parameters(natural_parameters, capacity).astype(dtype)
    with use_engine_settings(data.device):
        stats, *row_outputs = jax.device_get(_assign_rows(family, data.get_rows(dtype), padded))
    in_order = (data.to_user_order(np.array(part).reshape(1, -1))[0] for part in row_outputs)
    return svi.RowAssignments(stats[:component_count], *in_order)
