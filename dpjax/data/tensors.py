"""Import of PyTorch, CuPy and other tensors through DLPack, without a copy."""

from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.errors import InputError

# The device type of host memory in the DLPack protocol.
DLPACK_CPU = 1


def import_tensor(data: Any) -> Any:
    """Convert a DLPack tensor to an array on the same device.

    Parameters
    ----------
    data : object
        Any input of ``fit``.

    Returns
    -------
    object
        A NumPy or JAX array if ``data`` is a tensor, and otherwise ``data``.

    Raises
    ------
    InputError
        If JAX does not support the tensor's device, type or strides.
    """
    is_tensor = hasattr(type(data), "__dlpack__") and hasattr(data, "ndim")
    if not is_tensor or isinstance(data, np.ndarray | jax.Array):
        return data
    if getattr(data, "requires_grad", False):
        data = data.detach()
    errors = BufferError, RuntimeError, TypeError, ValueError
    if data.__dlpack_device__()[0] == DLPACK_CPU:
        with suppress(*errors):  # NumPy has no bfloat16.
            return np.from_dlpack(data)
    try:
        with jax.enable_x64(True):
            return jnp.from_dlpack(data)
    except errors as error:
        raise InputError(
            f"JAX cannot import the {type(data).__name__} through DLPack: {error}. "
            "Make it contiguous, or copy it to the CPU."
        ) from None


def get_host_dtype(dtype: np.dtype) -> np.dtype:
    """Get the NumPy type for values of ``dtype``: float32 for bfloat16 and the 8-bit floats."""
    is_extended_float = not issubclass(dtype.type, np.floating) and jnp.issubdtype(
        dtype, jnp.floating
    )
    return np.dtype(np.float32) if is_extended_float else dtype
