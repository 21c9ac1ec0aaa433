"""Tiled data with a last column of integer codes, such as the group of each row."""

import numpy as np
from jax.typing import DTypeLike

from dpjax.numerics.backend import Array, get_namespace
from dpjax.runtime.dataset import Dataset
from dpjax.runtime.threads import use_engine_settings


class ExtendedDataset(Dataset):
    """The rows of a ``Dataset``, in the same order, with one more column in each tile.

    Parameters
    ----------
    data : Dataset
        The rows without that column.
    codes : numpy.ndarray of shape (row_count,)
        The value of each row, in the user's order.
    """

    def __init__(self, data: Dataset, codes: np.ndarray) -> None:
        vars(self).update(vars(data), _rows=None, _sharded_rows=None)
        self._source, self._codes = data, data.to_engine_order(codes)

    def take_rows(self, row_indices: np.ndarray | slice) -> np.ndarray:
        return np.concatenate([self._source.take_rows(row_indices), self._codes[None, row_indices]])

    def _build_tiles(self, dtype: DTypeLike) -> Array:
        tiles = self._source._build_tiles(dtype)
        column = np.zeros(self.tiles * self.width, dtype)
        column[: self.row_count] = self._codes
        with use_engine_settings(self.device):
            return get_namespace(tiles).concatenate([tiles, column.reshape(len(tiles), 1, -1)], 1)


class GroupedDataset(ExtendedDataset):
    """The rows of a ``Dataset``, with their groups as a last column.

    Parameters
    ----------
    data : Dataset
        The ungrouped rows.
    groups : numpy.ndarray of shape (row_count,)
        Group index of each row, in the user's order.
    row_cost : int, default 0
        The value for ``estimate_row_cost`` to return.
    """

    def __init__(self, data: Dataset, groups: np.ndarray, row_cost: int = 0) -> None:
        super().__init__(data, groups)
        self.row_cost = row_cost

    def estimate_row_cost(self, statistic_count: int) -> int:
        """Return ``row_cost``: indicators are looked up, so ``statistic_count`` is irrelevant."""
        return self.row_cost
