"""Tiles of sparse rows, which point into the nonzero entries of the whole data set."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.numerics.backend import Array, reduce_batch_max, take_unchecked

# The offset of a row's first entry is stored as two digits in this base, each exact in float32.
OFFSET_BASE = 1 << 16
POINTER_COUNT = 3


class SparseEntries(NamedTuple):
    """The nonzero entries of a data set, in row-major order.

    Parameters
    ----------
    columns : Array of shape (nonzero_count,)
        Column index of each entry.
    values : Array of shape (nonzero_count,)
        Value of each entry.
    """

    columns: Array
    values: Array


class SparseTile(NamedTuple):
    """A tile of sparse rows, with the ``dtype`` and ``shape`` of its pointers.

    Parameters
    ----------
    pointers : Array of shape (POINTER_COUNT, width)
        The result of `build_pointers` for the rows of the tile, as floats.
    entries : SparseEntries
        Entries of the whole data set.
    """

    pointers: Array
    entries: SparseEntries

    @property
    def dtype(self) -> np.dtype:
        return self.pointers.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pointers.shape


def build_pointers(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Encode each row's range of entries as integers that float32 represents exactly.

    Parameters
    ----------
    starts : numpy.ndarray of shape (row_count,)
        Offset of each row's first entry.
    ends : numpy.ndarray of shape (row_count,)
        Offset after each row's last entry.

    Returns
    -------
    numpy.ndarray of shape (POINTER_COUNT, row_count)
        The high and low digits of ``starts``, and the entry count of each row.
    """
    return np.stack([*np.divmod(starts, OFFSET_BASE), ends - starts])


def reduce_entries[Carry](
    x: Array | SparseTile,
    update_carry: Callable[[Carry, jax.Array, Array], Carry],
    carry: Carry,
) -> Carry:
    """Reduce over the first entry of every row, then the second entry, and so on.

    Parameters
    ----------
    x : Array of shape (column_count, width) or SparseTile
        One tile of rows. Every value of a dense tile is an entry.
    update_carry : callable
        Called as ``update_carry(carry, columns, values)`` with arrays of shape (width,). The value
        is 0 for a row that has no more entries.
    carry : PyTree
        Initial carry.

    Returns
    -------
    PyTree
        Final carry.
    """
    if not isinstance(x, SparseTile):
        zeros = jnp.zeros(x.shape[1], jnp.int32)
        columns_and_values = jnp.arange(len(x), dtype=jnp.int32), x
        return jax.lax.scan(
            lambda carry, entry: (update_carry(carry, zeros + entry[0], entry[1]), None),
            carry,
            columns_and_values,
        )[0]
    high, low, length = x.pointers.astype(jnp.int32)

    def process_entry(entry_index: jax.Array, carry: Carry) -> Carry:
        has_entry = entry_index < length
        columns, values = (
            take_unchecked(
                jnp.asarray(array), jnp.where(has_entry, high * OFFSET_BASE + low + entry_index, 0)
            )
            for array in x.entries
        )
        return update_carry(carry, columns, jnp.where(has_entry, values, 0).astype(x.dtype))

    return jax.lax.fori_loop(jnp.int32(0), reduce_batch_max(length.max()), process_entry, carry)
