"""Detection of text columns, and encoding of their categories as integers."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from dpjax.data.parsing import MISSING_NUMBER, detect_quantities, format_location
from dpjax.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

type Category = bool | int | float | str


def _normalize_category(value: object) -> Category:
    """Convert to a built-in type, such that 2, 2.0 and "2" have the same text, as in a file."""
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, bool | int | float) else str(value)


def find_categories(column: pd.Series) -> tuple[Category, ...]:
    """List the categories of a column.

    Parameters
    ----------
    column : pandas.Series
        Values of any scalar type.

    Returns
    -------
    tuple
        The categories that a pandas ``Categorical`` declares, in its order. For another type, the
        distinct values in sorted order.
    """
    is_declared = hasattr(column.dtype, "categories")
    labels = map(
        _normalize_category, column.dtype.categories if is_declared else column.dropna().unique()
    )
    distinct = tuple({str(label): label for label in labels}.values())
    return (
        distinct if is_declared else tuple(sorted(distinct, key=lambda x: (isinstance(x, str), x)))
    )


def encode_categories(column: pd.Series, categories: tuple[Category, ...]) -> np.ndarray:
    """Replace each value of a column with its index in ``categories``.

    Parameters
    ----------
    column : pandas.Series
        Values of any scalar type.
    categories : tuple
        The result of `find_categories`, possibly for other rows.

    Returns
    -------
    numpy.ndarray of shape (row_count,)
        Codes, with ``len(categories)`` for an unknown category and NaN for a missing value.
    """
    codes, distinct = column.factorize()
    code_by_label = {str(label): code for code, label in enumerate(categories)}
    return np.array(
        [
            *(code_by_label.get(str(_normalize_category(x)), len(categories)) for x in distinct),
            np.nan,
        ]
    )[codes]


def is_text(column: pd.Series, name: str) -> bool:
    """Return whether most values of a column are text rather than numbers.

    Parameters
    ----------
    column : pandas.Series
        The values.
    name : str
        The column's name, for the error message.

    Returns
    -------
    bool
        False if all values are numbers or missing.

    Raises
    ------
    InputError
        If most values are numbers or quantities, but some cannot be converted.
    """
    import pandas as pd

    if column.dtype.kind in "biuf":
        return False
    present = column.notna().to_numpy()
    codes, distinct = column.factorize()
    is_textual = pd.isna(pd.to_numeric(np.asarray(distinct, object), errors="coerce"))
    invalid_rows = np.flatnonzero(np.append(is_textual, False)[codes])
    if not len(invalid_rows):
        return False
    values = [str(value) for value in column.iloc[invalid_rows[:: len(invalid_rows) // 1000 + 1]]]
    is_word = ~np.array(detect_quantities(values))
    # A marker such as NA or "none" is evidence for neither numbers nor text.
    marker_count = np.mean([x.strip().lower() in MISSING_NUMBER for x in values]) * len(
        invalid_rows
    )
    if is_word.mean() * len(invalid_rows) > (present.sum() - marker_count) / 2:
        return True
    header_hint = " A file has one header line; --header-line says which." * int(
        invalid_rows[0] < 3 and is_word[0]
    )
    location = format_location(int(invalid_rows[0]), name)
    raise InputError(
        f"{values[0][:60]!r} in {location} is not a plain number; "
        f"correct it, or leave the column out.{header_hint}"
    )
