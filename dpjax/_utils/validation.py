"""Validation of numeric arguments."""

import math
from numbers import Integral, Real

from dpjax.errors import InputError


def check_between(name: str, value: object, lower: float = 0, upper: float = math.inf) -> None:
    """Check that an argument is a real number in an open interval.

    Parameters
    ----------
    name : str
        Parameter name for the error message.
    value : object
        Argument to check. Booleans are rejected.
    lower : float
        Exclusive lower bound.
    upper : float
        Exclusive upper bound.

    Raises
    ------
    InputError
        If ``value`` is not a real number between ``lower`` and ``upper``.
    """
    if isinstance(value, bool) or not isinstance(value, Real) or not lower < float(value) < upper:
        limits = f"above {lower:g}" if upper == math.inf else f"between {lower:g} and {upper:g}"
        raise InputError(f"{name} must be a number {limits}, not {value!r}.")


def check_count(name: str, value: object, minimum: int = 1, maximum: float = math.inf) -> int:
    """Check that an argument is an integer in a closed interval.

    Parameters
    ----------
    name : str
        Parameter name for the error message.
    value : object
        Argument to check. Booleans are rejected.
    minimum : int
        Inclusive lower bound.
    maximum : float
        Inclusive upper bound.

    Returns
    -------
    int
        ``value`` as a Python integer.

    Raises
    ------
    InputError
        If ``value`` is not an integer from ``minimum`` to ``maximum``.
    """
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not minimum <= int(value) <= maximum
    ):
        limits = (
            f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum:,}"
        )
        raise InputError(f"{name} must be a whole number {limits}, not {value!r}.")
    return int(value)
