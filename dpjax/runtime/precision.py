"""The fallback from float32 to float64 rows, for clusters that float32 cannot resolve."""

from collections.abc import Callable

import numpy as np
from jax.typing import DTypeLike

from dpjax.errors import InputError
from dpjax.numerics.precision import PrecisionLostError

PRECISION_LOST_MESSAGE = (
    "Some clusters are over a million of their own standard deviations from the center of the "
    "data, which float64 cannot resolve. Check the data for codes such as 99999999, or fit distant "
    "groups separately."
)


def promote_dtype(dtype: DTypeLike) -> np.dtype:
    """Select the floating-point type to retry with after a loss of precision.

    Parameters
    ----------
    dtype : dtype
        The type of the rows that lost precision.

    Returns
    -------
    numpy.dtype
        float64.

    Raises
    ------
    InputError
        If ``dtype`` is already float64.
    """
    if np.dtype(dtype) == np.float64:
        raise InputError(PRECISION_LOST_MESSAGE)
    return np.dtype(np.float64)


def run_with_precision_fallback[T](
    function: Callable[[np.dtype], T], initial_dtype: DTypeLike
) -> T:
    """Call a function, and call it again with float64 if it loses precision in float32.

    Parameters
    ----------
    function : callable
        Takes the dtype of the rows. ``PrecisionLostError``, a failed factorization and an invalid
        NumPy operation all count as a loss of precision.
    initial_dtype : dtype
        The type to try first: float32, or float64 if the rows are known to need it.

    Returns
    -------
    object
        The result of the first call that does not lose precision.

    Raises
    ------
    InputError
        If the call with float64 loses precision.
    """
    dtype = np.dtype(initial_dtype)
    while True:
        try:
            with np.errstate(invalid="raise"):
                return function(dtype)
        except (PrecisionLostError, np.linalg.LinAlgError, FloatingPointError):
            pass
        dtype = promote_dtype(dtype)
