"""Type aliases for the arguments and return values of the result classes."""

import os
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

if TYPE_CHECKING:
    import pandas as pd

type Matrix = np.ndarray | sparse.csr_array
"""Numeric rows of shape (row_count, column_count), with categories as codes."""

type TableLike = (
    ArrayLike
    | pd.DataFrame
    | pd.Series
    | sparse.sparray
    | sparse.spmatrix
    | Mapping[Any, Any]
    | Sequence[object]
    | os.PathLike[str]
)
"""Rows in any form that ``dpjax.fit`` accepts."""

type GroupIds = ArrayLike | Sequence[Hashable] | Hashable
"""A group id for each row, the name of the column that contains them, or one id for all rows."""
