"""Counter-based random bits from Threefry-2x32 (Salmon et al. 2011).

The counter is a component index or a row index. The output equals that of JAX's generator, but the
rounds are unrolled. On CPU, ``jax.random`` compiles a loop for every draw and every split, and
those loops would dominate the cost of a small sweep.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.numerics.backend import Array, apply_optimization_barrier

ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
PARITY, ODD_MULTIPLIER = np.uint32(0x1BD11BDA), np.uint32(0x9E3779B1)
# A fixed key for draws that affect only proposals and initializations.
FIXED_KEY_DATA = np.zeros(2, np.uint32)


@jax.jit
def threefry(
    key0: jax.Array, key1: jax.Array, x0: jax.Array, x1: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Apply twenty Threefry rounds to the uint32 counters (x0, x1) with the key (key0, key1)."""
    keys = (key0, key1, key0 ^ key1 ^ PARITY)
    x0, x1 = x0 + key0, x1 + key1
    for group in range(1, 6):
        for bits in ROTATIONS[(group - 1) % 2]:
            x0 += x1
            x1 = ((x1 << bits) | (x1 >> (32 - bits))) ^ x0
        x0, x1 = x0 + keys[group % 3], x1 + (keys[(group + 1) % 3] + group)
    return x0, x1


class RandomStream(NamedTuple):
    """A Threefry key. Distinct keys give independent streams, however similar they are.

    Parameters
    ----------
    first : Array of shape () or numpy.uint32
        First uint32 value of the key.
    second : Array of shape () or numpy.uint32
        Second uint32 value of the key.
    """

    first: Array | np.uint32
    second: Array | np.uint32

    @classmethod
    def from_key(cls, key: Array) -> "RandomStream":
        """Create a stream from a JAX key.

        Parameters
        ----------
        key : Array
            A typed key, or its two uint32 values.

        Returns
        -------
        RandomStream
            A stream whose key is a hash of ``key``.
        """
        key_data = jax.random.key_data(key)
        return cls(
            *apply_optimization_barrier(
                threefry(key_data[0], key_data[1], np.uint32(0), np.uint32(0))
            )
        )

    def derive_child(self, index: Array | int) -> "RandomStream":
        """Derive an independent stream.

        Parameters
        ----------
        index : Array of shape () or int
            Index of the child.

        Returns
        -------
        RandomStream
            The child stream, which is the same for the same ``index``.
        """
        return RandomStream(
            self.second, self.first * ODD_MULTIPLIER + jnp.asarray(index + 1).astype(jnp.uint32)
        )

    def generate_bits(self, counter: Array) -> tuple[jax.Array, jax.Array]:
        """Generate 64 random bits for each counter.

        Parameters
        ----------
        counter : Array
            Integer positions in the stream.

        Returns
        -------
        tuple of jax.Array
            Two uint32 arrays with the shape of ``counter``.
        """
        return threefry(self.first, self.second, counter.astype(jnp.uint32), np.uint32(0))

    def generate_leading_bits(self, size: int) -> tuple[jax.Array, jax.Array]:
        """Call `generate_bits` with the counters from 0 to ``size - 1``."""
        return self.generate_bits(jnp.arange(size, dtype=jnp.uint32))


def convert_to_uniform(bits: jax.Array) -> jax.Array:
    """Convert random bits to uniform variates.

    Parameters
    ----------
    bits : jax.Array
        Random uint32 values.

    Returns
    -------
    jax.Array
        Float32 values strictly between 0 and 1, with a resolution of 31 bits near 0.
    """
    return jnp.minimum((_extract_high_bits(bits, 31) + 0.5) * 2.0**-31, 1 - 2.0**-24)


def standard_normal(bits: jax.Array) -> jax.Array:
    """Convert random bits to standard normal variates by the inverse CDF.

    Parameters
    ----------
    bits : jax.Array
        Random uint32 values.

    Returns
    -------
    jax.Array
        Finite float32 values with the shape of ``bits``.
    """
    return 2**0.5 * jax.lax.erf_inv((_extract_high_bits(bits, 24) - (2.0**23 - 0.5)) * 2.0**-23)


def _extract_high_bits(bits: jax.Array, bit_count: int) -> jax.Array:
    # CPUs have vector instructions to convert signed integers, but not unsigned ones.
    return (bits >> (32 - bit_count)).astype(jnp.int32).astype(jnp.float32)


def derive_key_data(seed: int, *path: int) -> np.ndarray:
    """Derive the data of a key from a seed, on the host.

    Parameters
    ----------
    seed : int
        The user's seed.
    *path : int
        Indices that identify the key. Different paths give independent keys.

    Returns
    -------
    numpy.ndarray of shape (2,)
        The two uint32 values of the key.
    """
    return np.random.SeedSequence(seed, spawn_key=path).generate_state(2)
