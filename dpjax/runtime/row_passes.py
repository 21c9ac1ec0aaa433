"""The choice between the plain and the fused row pass."""

import os

import jax

from dpjax.errors import InputError
from dpjax.kernels.row_pass.rows import RowPass

ROW_PASS_VARIABLE = "DPJAX_ROW_PASS"
HOPPER_CAPABILITY = "9.0"


def select_row_pass(device: jax.Device) -> RowPass:
    """Select the row pass that ``DPJAX_ROW_PASS`` names; ``auto`` is the plain pass.

    Parameters
    ----------
    device : jax.Device
        The device that holds the rows.

    Raises
    ------
    InputError
        If the variable is not ``auto``, ``plain`` or ``fused``, or is ``fused`` and ``device`` is
        not a Hopper GPU.
    """
    name = os.environ.get(ROW_PASS_VARIABLE) or "auto"
    if name not in ("auto", "plain", "fused"):
        raise InputError(f"{ROW_PASS_VARIABLE} must be 'auto', 'plain' or 'fused', not {name!r}.")
    if name != "fused":
        return RowPass()
    if not supports_fused_pass(device):
        raise InputError(
            f"{ROW_PASS_VARIABLE}='fused' needs a Hopper GPU, such as an H100 or H200, but the "
            f"device is {device.device_kind!r}."
        )
    return create_fused_pass(device)


def create_fused_pass(device: jax.Device) -> RowPass:
    """Create the fused row pass for a ``device`` that supports it."""
    from dpjax.kernels.row_pass.fused import FusedRowPass  # Pallas is slow to import.

    return FusedRowPass(device.core_count)


def supports_fused_pass(device: jax.Device) -> bool:
    """Check whether ``device`` has the tensor-core instructions that the fused kernel uses."""
    return getattr(device, "compute_capability", None) == HOPPER_CAPABILITY
