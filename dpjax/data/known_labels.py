"""Encoding of the classes that are known for some rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpjax.data.table import TableData, convert_to_table, mask_empty_text
from dpjax.data.weights import separate_row_values
from dpjax.errors import InputError

MAX_CLASSES = 1000
UNKNOWN_CLASS = -1


@dataclass(frozen=True)
class KnownLabels:
    """The known classes of the rows.

    Attributes
    ----------
    classes : tuple
        The distinct classes as built-in types, ordered like a column's categories.
    codes : numpy.ndarray of shape (row_count,)
        Each row's index into ``classes``, or -1 if its class is unknown.
    """

    classes: tuple[Any, ...]
    codes: np.ndarray

    def check_cluster_count(self, cluster_count: int | None) -> None:
        """Raise ``InputError`` if ``cluster_count`` clusters would have to join two classes."""
        if cluster_count is not None and cluster_count < len(self.classes):
            raise InputError(
                f"cluster_count={cluster_count} is less than the {len(self.classes)} classes of "
                "known_labels, and no cluster may join two classes."
            )

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """Convert indices to classes, and keep -1. Only integer classes give an integer array."""
        are_integers = all(type(value) is int for value in self.classes)
        return np.array([*self.classes, UNKNOWN_CLASS], None if are_integers else object)[codes]


def extract_known_labels(data: Any, known_labels: Any) -> tuple[TableData, KnownLabels]:
    """Separate the known labels from the data.

    Parameters
    ----------
    data : object
        Any input of ``load_data``.
    known_labels : array_like of shape (row_count,) or str
        A class for each row, or the name of the column that contains them. A missing value, empty
        text or -1 marks an unknown class.

    Returns
    -------
    pandas.DataFrame, numpy.ndarray or sparse matrix
        The data without that column.
    KnownLabels
        The encoded classes.

    Raises
    ------
    InputError
        If the shape is wrong, no row has a class, or there are more than ``MAX_CLASSES``.
    """
    import pandas as pd

    data, values = separate_row_values(data, known_labels, "known_labels")
    row_count = data.shape[0]
    is_sequence = np.iterable(values) and not isinstance(values, Mapping | set | frozenset | bytes)
    if not is_sequence or getattr(values, "ndim", 1) != 1 or len(values) != row_count:
        actual = getattr(values, "shape", (len(values),)) if is_sequence else repr(values)[:60]
        raise InputError(
            f"known_labels must have one label per row, shape ({row_count},), not {actual}."
        )
    column = mask_empty_text(
        pd.Series(np.asarray(values) if hasattr(values, "devices") else values)
    )
    try:
        is_known = (column.notna() & ~column.isin([UNKNOWN_CLASS, str(UNKNOWN_CLASS)])).to_numpy()
        if not is_known.any():
            raise InputError("known_labels is missing or -1 in every row. Label some, or omit it.")
        known = column[is_known]
        if isinstance(known.dtype, pd.CategoricalDtype):
            known = known.cat.remove_unused_categories()
        elif known.dtype.kind == "f" and (known % 1 == 0).all():
            known = known.astype(np.int64)  # Missing values made the integers floats.
        table = convert_to_table(known.to_frame("classes"), {"classes": "category"})
    except TypeError:
        raise InputError("known_labels must hold single values, such as numbers or text.") from None
    classes = table.categories["classes"]
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"known_labels has {len(classes):,} classes; the limit is {MAX_CLASSES:,}."
        )
    codes = np.full(row_count, UNKNOWN_CLASS, np.int16)
    codes[is_known] = table.values[:, 0]
    return data, KnownLabels(classes, codes)
