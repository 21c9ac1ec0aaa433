"""Small data sets of one structure, stacked on a device, and functions mapped over them."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from dpjax.kernels.row_pass.rows import Model, Rows
from dpjax.numerics.backend import Array, PyTree, index_tree, stack_trees
from dpjax.runtime.compilation import compile_function
from dpjax.runtime.dataset import Dataset
from dpjax.runtime.threads import map_in_threads

# A data set is padded to one of these row counts. A pass stops after the last tile in use.
PADDED_ROW_COUNTS, TILE_WIDTH = (64, 512, 2048), 64
# Limits on one batch. Data sets with more sufficient statistics gain nothing from batching.
MAX_DATASET_COUNT, MAX_VALUE_COUNT, MAX_STATISTIC_COUNT = 512, 1 << 21, 256
# The total capacity of the items under one ``vmap``. On CPU their logits should stay in cache.
CPU_TOTAL_CAPACITY, ACCELERATOR_TOTAL_CAPACITY = 256, 8192
# A capacity so large that each item has its own call.
UNBATCHED_CAPACITY = 1 << 30


class Problem(NamedTuple):
    """One data set with its model and its optional initial labels."""

    model: Model
    data: Dataset
    has_column_names: bool
    init: np.ndarray | None


def get_padded_row_count(row_count: int) -> int:
    """Get the padded row count of a data set in a batch, or 0 if it has too many rows."""
    return next((limit for limit in PADDED_ROW_COUNTS if row_count <= limit), 0)


def compute_structure_key(problem: Problem) -> Hashable:
    """Compute a key that is equal for problems that can share compiled functions."""
    leaves, tree = jax.tree.flatten(problem.model)
    shapes = tuple(np.shape(leaf) for leaf in leaves)
    return (
        tree,
        shapes,
        problem.data.columns,
        get_padded_row_count(problem.data.row_count),
        problem.init is None,
    )


def compute_max_dataset_count(problem: Problem) -> int:
    """Compute the maximum number of data sets in a batch with the structure of ``problem``."""
    value_count = get_padded_row_count(problem.data.row_count) * max(
        problem.model.family.statistic_count // 4, problem.data.columns
    )
    return int(np.clip(MAX_VALUE_COUNT // value_count, 1, MAX_DATASET_COUNT))


class Batch:
    """Data sets that are fitted together.

    Every array shape follows from their common structure, so the arithmetic on one data set does
    not depend on the others in its batch.

    Parameters
    ----------
    problems : sequence of Problem
        The data sets, all with the same ``structure``.
    """

    def __init__(self, problems: Sequence[Problem]) -> None:
        self.problems, first = problems, problems[0].data
        self.device, self.columns = first.device, first.columns
        self.padded_row_count = get_padded_row_count(first.row_count)
        self.row_counts = np.array([problem.data.row_count for problem in problems], np.int32)
        self._values = [problem.data.take_rows(slice(None)) for problem in problems]
        self._device_arrays: dict[DTypeLike, PyTree] = {}

    def _pad_arrays(self, arrays: Sequence[np.ndarray], dtype: DTypeLike) -> np.ndarray:
        """Pad each array by repeating its last row, as zeros may be outside the support."""
        padded = np.empty((len(arrays), len(arrays[0]), self.padded_row_count), dtype)
        for destination, x in zip(padded, arrays, strict=True):
            destination[:, : x.shape[1]], destination[:, x.shape[1] :] = x, x[:, -1:]
        return padded

    @cached_property
    def embeddings(self) -> np.ndarray:
        """The embedded rows, of shape (dataset_count, dimension, padded_row_count)."""
        pairs = zip(self.problems, self._values, strict=True)
        return self._pad_arrays(
            [problem.model.family.compute_embedding(x) for problem, x in pairs], np.float32
        )

    def _get_device_arrays(self, dtype: DTypeLike) -> PyTree:
        if dtype not in self._device_arrays:
            tiles = self._pad_arrays(self._values, dtype)
            tiles = tiles.reshape(*tiles.shape[:2], -1, TILE_WIDTH).swapaxes(1, 2)
            arrays = (
                stack_trees([problem.model for problem in self.problems]),
                tiles,
                self.row_counts,
            )
            indices = np.minimum(
                np.arange(compute_max_dataset_count(self.problems[0])), len(tiles) - 1
            )
            self._device_arrays[dtype] = jax.device_put(index_tree(arrays, indices), self.device)
        return self._device_arrays[dtype]

    def count_items_per_call(self, capacity: int) -> int:
        """Count the items of this capacity that share one ``vmap``."""
        budget = CPU_TOTAL_CAPACITY if self.device.platform == "cpu" else ACCELERATOR_TOTAL_CAPACITY
        return max(
            budget // (capacity * -(-self.problems[0].model.family.statistic_count // 32)), 1
        )

    def map_function(
        self,
        function: Callable[..., PyTree],
        dtype: DTypeLike,
        capacity: int,
        dataset_indices: np.ndarray,
        items: tuple[PyTree, ...],
        shared: tuple[PyTree, ...] = (),
        static: tuple[Hashable, ...] = (),
    ) -> PyTree:
        """Evaluate ``function(model, rows, *item, *shared, *static)`` for each item.

        Parameters
        ----------
        function : callable
            A function that JAX can trace.
        dtype : dtype
            The floating-point type of the rows.
        capacity : int
            The components per item, which set the number of items per call.
        dataset_indices : numpy.ndarray of shape (item_count,)
            The data set of each item.
        items : tuple of PyTree
            Arguments with a leading axis of length ``item_count``.
        shared, static : tuple
            Traced and compile-time arguments that are the same for all items.

        Returns
        -------
        PyTree
            The results on the host, with a leading axis of length ``item_count``.
        """
        stacked = self._get_device_arrays(dtype)
        item_count = len(dataset_indices)
        items_per_call = self.count_items_per_call(capacity)
        indices = np.minimum(
            np.arange(-(-item_count // items_per_call) * items_per_call), item_count - 1
        )
        padded = index_tree((dataset_indices.astype(np.int32), items), indices)

        def run_calls(starts: range) -> list[PyTree]:
            parts = (index_tree(padded, slice(start, start + items_per_call)) for start in starts)
            return [
                jax.tree.map(np.asarray, _map_items(function, static, stacked, *part, shared))
                for part in parts
            ]

        # The worker pool raises other workers' errors and Ctrl-C here.
        [results] = map_in_threads(self.device, run_calls, [range(0, item_count, items_per_call)])
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:item_count], *results)


@compile_function(0, 1)
def _map_items(
    function: Callable[..., PyTree],
    static: tuple[Hashable, ...],
    stacked: PyTree,
    dataset_indices: Array,
    items: PyTree,
    shared: PyTree,
) -> PyTree:
    def apply_function(dataset: PyTree, item: PyTree) -> PyTree:
        model, tiles, row_count = dataset
        return function(model, Rows(tiles, row_count), *item, *shared, *static)

    return jax.vmap(apply_function)(index_tree(stacked, dataset_indices), items)
