"""Encoding of NumPyro's built-in distributions by name and constructor arguments."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from dpjax.errors import InputError


def _find_distribution(name: str) -> Callable[..., object] | None:
    """Find a NumPyro distribution class, or a function such as Binomial that selects one."""
    from numpyro import distributions

    constructor = getattr(distributions, name, None)
    if inspect.isfunction(constructor):
        return constructor if name[0].isupper() else None
    constructor = constructor or getattr(distributions.distribution, name, None)
    return (
        constructor
        if isinstance(constructor, type) and issubclass(constructor, distributions.Distribution)
        else None
    )


def encode_distribution(value: Any) -> dict[str, Any] | None:
    """Describe a NumPyro distribution or distribution class.

    Parameters
    ----------
    value : object
        Any value that is being saved.

    Returns
    -------
    dict or None
        The arguments of `decode_distribution`, or None if ``value`` is neither a distribution nor
        callable.

    Raises
    ------
    InputError
        If ``value`` is user-defined, or does not store its constructor arguments.
    """
    distributions = sys.modules.get("numpyro.distributions")
    is_instance = distributions is not None and isinstance(value, distributions.Distribution)
    if not (is_instance or callable(value)):
        return None
    constructor: Any = type(value) if is_instance else value
    name = getattr(constructor, "__name__", type(constructor).__name__)
    if _find_distribution(name) is not constructor:
        raise InputError(
            f"Cannot save Custom's {name!r}: a file holds no code, so only NumPyro's own "
            "distributions can be saved."
        )
    if not is_instance:
        return {"name": name, "arguments": None}
    parameters = inspect.signature(constructor.__init__).parameters  # type: ignore[misc]
    # Parameters that default to None are alternative parameterizations, so only one is saved.
    optional_keys = [key for key in parameters if parameters[key].default is None]
    keys = [key for key in list(parameters)[1:] if key not in {*optional_keys[1:], "validate_args"}]
    if not all(hasattr(value, key) for key in keys):
        raise InputError(
            f"Cannot save the prior {name}: it does not keep its arguments. "
            "Use a plain one, such as LogNormal."
        )
    return {"name": name, "arguments": {key: getattr(value, key) for key in keys}}


def decode_distribution(name: str, arguments: dict[str, Any] | None) -> object:
    """Restore the value that `encode_distribution` described.

    Parameters
    ----------
    name : str
        A name in ``numpyro.distributions``.
    arguments : dict or None
        The constructor's keyword arguments, or None for the class itself.

    Returns
    -------
    object
        The distribution or its class.

    Raises
    ------
    InputError
        If NumPyro has no such distribution.
    """
    if (constructor := _find_distribution(name)) is None:
        raise InputError(f"it holds a {name!r}, which this NumPyro does not have.")
    return constructor if arguments is None else constructor(**arguments)
