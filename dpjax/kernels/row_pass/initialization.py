"""The initial assignments and statistics that MCMC and variational kernels share."""

import jax
import jax.numpy as jnp

from dpjax.families.base import ComponentModel
from dpjax.kernels.row_pass.rows import LABEL_DTYPE, Rows, compute_label_statistics
from dpjax.numerics.backend import Array, resize_axis
from dpjax.numerics.streams import RandomStream


def initialize_assignments(
    key: Array, family: ComponentModel, rows: Rows, labels: Array, capacity: int
) -> tuple[jax.Array, Array]:
    """Tile the initial labels and sum the sufficient statistics of each component.

    Parameters
    ----------
    key : jax.Array
        Random key for the missing values.
    family : ComponentModel
        The component family.
    rows : Rows
        The tiled data.
    labels : array of shape (row_count,)
        Component index of each row, less than ``capacity``.
    capacity : int
        Length of the component arrays.

    Returns
    -------
    labels : jax.Array of shape (tile_count, width)
        The labels, padded to whole tiles.
    stats : jax.Array of shape (capacity, statistic_count)
        The sum of T(x) over the rows of each component.
    """
    tile_count, width = rows.label_shape
    padded = resize_axis(jnp.ravel(labels).astype(LABEL_DTYPE), tile_count * width, 0)
    labels = jnp.reshape(padded, (tile_count, width))
    return labels, compute_label_statistics(
        RandomStream.from_key(key).derive_child(0), family, rows, labels, capacity
    )
