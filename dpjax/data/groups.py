"""Encoding of each row's group, from ids of any type or from a column of the table."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpjax.data.frames import convert_to_pandas
from dpjax.data.table import (
    Categories,
    TableData,
    convert_to_table,
    find_column,
    get_column_names,
    is_frame,
    load_data,
)
from dpjax.errors import InputError

MAX_GROUPS = 100_000


@dataclass(frozen=True)
class Groups:
    """The groups of the fitted rows.

    Attributes
    ----------
    ids : tuple
        The distinct group ids as built-in types, ordered like a column's categories.
    codes : numpy.ndarray of shape (row_count,)
        Each row's index into ``ids``.
    column : str or None
        The column that contained the ids, if any.
    """

    ids: tuple[Any, ...]
    codes: np.ndarray
    column: str | None

    @property
    def sizes(self) -> np.ndarray:
        """The row count of each group, of shape (group_count,)."""
        return np.bincount(self.codes, minlength=len(self.ids))

    def find_codes(self, groups: Any, data: TableData, row_count: int) -> np.ndarray:
        """Encode the groups of new rows.

        Parameters
        ----------
        groups : array-like or scalar
            An id for each row, the name of a column of ``data``, or one id for all rows.
        data : pandas.DataFrame, numpy.ndarray or sparse matrix
            The new rows.
        row_count : int
            The number of new rows.

        Returns
        -------
        numpy.ndarray of shape (1,) or (row_count,)
            Indices into ``ids``, with ``len(ids)`` for a group that was not fitted.

        Raises
        ------
        InputError
            If the column is absent, or the number of ids differs from ``row_count``.
        """
        if isinstance(groups, str) and is_frame(data) and groups.strip() in get_column_names(data):
            groups = data.iloc[:, get_column_names(data).index(groups.strip())]
        elif isinstance(groups, str) and groups == self.column and groups not in self.ids:
            raise InputError(f"x has no column {groups!r}; add it, or give groups as ids.")
        elif _is_scalar(groups) or (isinstance(groups, tuple) and str(groups) in self.ids):
            groups, row_count = [groups], 1
        codes = _encode_groups(groups, row_count, {"groups": self.ids})[0]
        return np.nan_to_num(codes, nan=len(self.ids)).astype(np.int32)


def extract_groups(data: Any, groups: Any) -> tuple[TableData, Groups]:
    """Separate the group ids from the data.

    Parameters
    ----------
    data : object
        Any input of `load_data`.
    groups : array-like of shape (row_count,) or str
        An id for each row, or the name of the column that contains them.

    Returns
    -------
    pandas.DataFrame, numpy.ndarray or sparse matrix
        The data without that column.
    Groups
        The encoded ids.

    Raises
    ------
    InputError
        If a row has no group, or there are more than ``MAX_GROUPS`` groups.
    """
    data, column = load_data(data), None
    names = get_column_names(data)
    if isinstance(groups, str):
        if not is_frame(data):
            raise InputError(
                f"groups={groups!r} names a column, but the data have no column names. "
                "Give one id for each row."
            )
        column = find_column(groups, names)
        if len(names) == 1:
            raise InputError(f"The data have only the groups' column, {column!r}; add others.")
        groups = data.iloc[:, names.index(column)]
        data = data.iloc[:, [index for index, name in enumerate(names) if name != column]]
    codes, ids = _encode_groups(groups, data.shape[0], None)
    if len(missing_indices := np.flatnonzero(np.isnan(codes))):
        raise InputError(
            f"Data row {missing_indices[0]} (counting from 0) has no group; give every row one, "
            "or leave such rows out."
        )
    if len(ids) > MAX_GROUPS:
        raise InputError(
            f"There are {len(ids):,} groups; the limit is {MAX_GROUPS:,}. Merge the small groups."
        )
    return data, Groups(ids, codes.astype(np.int32), column)


def _is_scalar(groups: object) -> bool:
    return isinstance(groups, str | bytes) or not np.iterable(groups)


def _encode_groups(
    groups: Any, row_count: int, known_categories: Categories | None
) -> tuple[np.ndarray, tuple[Any, ...]]:
    import pandas as pd

    groups = convert_to_pandas(groups)
    is_unordered = isinstance(groups, Mapping | set | frozenset)
    if _is_scalar(groups) or is_unordered or getattr(groups, "ndim", 1) != 1:
        raise InputError(f"groups must be a sequence of one id a row, shape ({row_count},).")
    ids = pd.Series(np.asarray(groups) if hasattr(groups, "devices") else groups)
    if len(ids) != row_count:
        raise InputError(f"groups has {len(ids):,} ids for {row_count:,} rows; give one a row.")
    if isinstance(ids.dtype, pd.CategoricalDtype):
        ids = ids.cat.remove_unused_categories()
    try:
        table = convert_to_table(
            ids.to_frame("groups"), {"groups": "category"}, categories=known_categories
        )
    except TypeError:
        raise InputError("groups must hold single values, such as numbers or text.") from None
    return table.values[:, 0], table.categories["groups"]
