"""Padded sizes of the component arrays, and the memory budget for stored draws."""

from dpjax.errors import InputError
from dpjax.kernels.row_pass.constants import MAX_CAPACITY, MAX_CAPACITY_MESSAGE
from dpjax.numerics.backend import round_up_size

DRAW_BUDGET_BYTES = 200 << 20
# This many draws are stored whatever their size, because the diagnostics need them.
MIN_STORED_DRAWS = 4

MIN_CAPACITY = 32


def select_capacity(truncation: int) -> int:
    """Select the capacity for a variational truncation, from 32, 48, 64, 96, and so on.

    The spacing balances the number of compiled functions against the number of unused components.

    Parameters
    ----------
    truncation : int
        Number of active components.

    Returns
    -------
    int
        The smallest capacity in the sequence that is at least ``truncation``.
    """
    step = 1 << max((truncation - 1).bit_length() - 2, 0)
    return max(MIN_CAPACITY, -(-truncation // step) * step)


def round_up_capacity(component_count: float) -> int:
    """Round a sampler's component count up, so that similar counts share a compiled function.

    Parameters
    ----------
    component_count : float
        Number of components that are needed.

    Returns
    -------
    int
        A multiple of 8.

    Raises
    ------
    InputError
        If ``component_count`` exceeds ``MAX_CAPACITY``.
    """
    if component_count > MAX_CAPACITY:
        raise InputError(MAX_CAPACITY_MESSAGE)
    return round_up_size(int(component_count), 8)
