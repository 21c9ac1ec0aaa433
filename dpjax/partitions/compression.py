"""Sampled partitions, compressed for the search in ``point_estimate``, whose notation this uses.

Rows that share a component in every draw form a pattern. The cost is concave in the number of a
pattern's rows that move between two clusters, so an optimum never splits a pattern.
"""

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from dpjax.partitions.distances import BATCH_ELEMENTS, Loss, split_into_batches

# These limit the number of clusters in the tables, unless a draw has more.
TABLE_BUDGET = 20_000_000  # components × clusters
_SWEEP_BUDGET = 500_000_000  # size × clusters
# f is tabulated unless the rows outnumber the entries of `components` by this factor.
_ROWS_PER_ENTRY = 8
SPARSE_BATCH_ELEMENTS = 8 * BATCH_ELEMENTS


def hash_columns(values: np.ndarray) -> np.ndarray:
    """Compute a random linear hash of each column modulo 2⁶⁴; collisions are negligibly rare."""
    multipliers = np.random.default_rng(0).integers(2**64, size=len(values), dtype=np.uint64)
    return np.einsum("i,ij->j", multipliers, values, dtype=np.uint64, casting="unsafe")


def _sort_unique(keys: np.ndarray) -> np.ndarray:
    keys = np.sort(keys)
    is_new: np.ndarray = keys[1:] != keys[:-1]
    return keys[np.append(True, is_new)]


def group_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the group index of each key, and the index of one key of each group of equal keys."""
    # The inverse of np.unique needs an argsort, which takes several times the time and memory.
    batch_keys = [_sort_unique(keys[batch]) for batch in split_into_batches(len(keys), 1)]
    candidates: np.ndarray = np.concatenate(batch_keys)
    distinct = _sort_unique(candidates)
    groups, representatives = np.empty(len(keys), np.int32), np.empty(len(distinct), np.intp)
    for batch in split_into_batches(len(keys), 1):
        groups[batch] = np.searchsorted(distinct, keys[batch])
        representatives[groups[batch]] = np.arange(batch.start, batch.stop)
    return groups, representatives


class Patterns:
    """The draws as P weighted patterns in U weighted distinct partitions, with M components in all.

    Parameters
    ----------
    draws : numpy.ndarray of shape (draw_count, row_count)
        Component index of each row in each draw.
    representative_rows : numpy.ndarray of shape (P,)
        Index of one row of each pattern.
    weights : numpy.ndarray of shape (P,)
        Number of rows in each pattern.
    loss : Loss
        The loss to minimize.
    table_budget : int
        Limit on M × ``max_clusters``, unless a draw has more clusters than that allows.

    Attributes
    ----------
    components : numpy.ndarray of shape (P, U)
        Each pattern's component in each distinct draw, numbered consecutively.
    offsets : numpy.ndarray of shape (U,)
        Added to a draw's components, these number all components from 0 to M − 1.
    probabilities : numpy.ndarray of shape (M,)
        p_m.
    min_cost : float
        The cost at which the expected loss would be zero.
    read_count : int
        Number of entries of ``components`` that have been read.
    """

    def __init__(
        self,
        draws: np.ndarray,
        representative_rows: np.ndarray,
        weights: np.ndarray,
        loss: Loss,
        table_budget: int,
    ) -> None:
        components, hashes = _renumber_components(draws, representative_rows)
        group_of_draw, distinct = group_keys(hashes)
        repeats = np.bincount(group_of_draw)
        order = np.argsort(-repeats, kind="stable")
        self.components = components.take(distinct[order], axis=1)
        component_counts = self.components.max(axis=0).astype(np.int32) + 1
        self.offsets = np.cumsum(component_counts, dtype=np.int32) - component_counts
        self.probabilities = np.repeat(repeats[order] / len(draws), component_counts)
        self.weights = weights
        self.size = self.components.size
        self.read_count = 0
        self._loss, self._terms = loss, None
        # A lookup is several times faster than a logarithm, if the table is not the larger cost.
        if (row_count := int(weights.sum())) <= max(_ROWS_PER_ENTRY * self.size, BATCH_ELEMENTS):
            self._terms = np.empty(row_count + 2)
            for batch in split_into_batches(len(self._terms), 1):
                self._terms[batch] = loss.term(np.arange(batch.start, batch.stop))
        budget_limit = min(table_budget // len(self.probabilities), _SWEEP_BUDGET // self.size)
        self.max_clusters = max(
            int(component_counts.max()) + 2, min(budget_limit, len(weights) + 1)
        )
        all_patterns = np.arange(len(weights))
        component_sizes = self.tabulate_counts(
            all_patterns, np.zeros_like(all_patterns)[None], weights[None], 1
        )
        self.min_cost = -float(
            self.probabilities[component_sizes.indices] @ self.compute_term(component_sizes.data)
        )

    def compute_term(self, size: np.ndarray) -> np.ndarray:
        """Compute f(size). Sizes outside 0 to n + 1, which only rejected moves have, may clip."""
        if self._terms is None:
            return self._loss.term(np.maximum(size, 0.0))
        return self._terms.take(size, mode="clip")

    def compute_increment(self, size: np.ndarray, added: np.ndarray | int = 1) -> np.ndarray:
        """Compute f(size + added) − f(size)."""
        size = size.astype(np.intp, copy=False)
        return self.compute_term(size + added) - self.compute_term(size)

    def build_incidence(self, patterns: np.ndarray, dtype: DTypeLike) -> sparse.csr_array:
        """Build the (len(patterns), M) indicator matrix of the components of each pattern."""
        columns = (self.components[patterns] + self.offsets).ravel()
        self.read_count += columns.size
        row_starts = np.arange(0, columns.size + 1, len(self.offsets), dtype=np.int32)
        return sparse.csr_array(
            (np.ones(columns.size, dtype), columns, row_starts),
            shape=(len(patterns), len(self.probabilities)),
        )

    def tabulate_counts(
        self, patterns: np.ndarray, groups: np.ndarray, amounts: np.ndarray, group_count: int
    ) -> sparse.csr_array:
        """Add ``amounts[r, i]`` to ``groups[r, i]`` in every component of ``patterns[i]``.

        The result has shape (group_count, M).
        """
        total = None
        for batch in split_into_batches(len(patterns), len(self.offsets), SPARSE_BATCH_ELEMENTS):
            entries = amounts[:, batch].T.astype(np.int32).ravel()
            column_starts = np.arange(0, entries.size + 1, len(groups), dtype=np.int32)
            membership = sparse.csc_array(
                (entries, groups[:, batch].T.astype(np.int32).ravel(), column_starts),
                shape=(group_count, batch.stop - batch.start),
            )
            batch_total = membership.tocsr() @ self.build_incidence(patterns[batch], np.int32)
            total = batch_total if total is None else total + batch_total
        return total


def _renumber_components(draws: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number each draw's components in order of first appearance among ``rows``.

    Returns the components, of shape (P, draw_count), and a hash of each draw.
    """
    width = int(draws.max()) + 1
    components = np.empty((len(rows), len(draws)), np.min_scalar_type(width - 1))
    for batch in split_into_batches(len(draws), max(len(rows), width)):
        count = batch.stop - batch.start
        keys: np.ndarray = draws[batch].take(rows, axis=1) + width * np.arange(count)[:, None]
        first: np.ndarray = np.full(count * width, len(rows))
        row_indices: np.ndarray = np.tile(np.arange(len(rows)), count)
        np.minimum.at(first, keys.ravel(), row_indices)
        ranks = first.reshape(count, width).argsort(axis=1).argsort(axis=1)
        components[:, batch] = ranks.astype(components.dtype).take(keys).T
    return components, hash_columns(components)
