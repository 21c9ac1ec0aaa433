"""A pseudorandom permutation that needs no sort: swap-or-not (Hoang, Morris and Rogaway 2012).

Each round pairs x with (key - x) mod n, and a hash of the pair decides whether they swap. A round
is an involution for any n, so every index is computed independently.
"""

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.numerics.backend import Array

# Two indices take the same decisions in all rounds with probability 2^-ROUND_COUNT.
ROUND_COUNT = 32
HASH_MULTIPLIERS = np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)


def create_round_keys(count: int) -> np.ndarray:
    """Create the fixed keys, of shape (ROUND_COUNT,), of a permutation of ``count`` indices."""
    return np.random.default_rng(0).integers(count, size=ROUND_COUNT, dtype=np.int32)


def permute_indices(padded_count: int, count: Array, round_keys: Array) -> jax.Array:
    """Permute ``range(count)``.

    Parameters
    ----------
    padded_count : int
        The length of the result, at least ``count``.
    count : array of shape ()
        The number of indices, at most 2³⁰.
    round_keys : array of shape (ROUND_COUNT,)
        The result of ``create_round_keys``.

    Returns
    -------
    jax.Array of shape (padded_count,)
        The permutation in int32, followed by repetitions of its last entry.
    """

    def run_round(x: jax.Array, keys: tuple[Array, Array]) -> tuple[jax.Array, None]:
        partner = keys[0] - x
        partner = jnp.where(partner < 0, partner + count, partner)
        bits = (jnp.maximum(x, partner).astype(jnp.uint32) ^ keys[1]) * HASH_MULTIPLIERS[0]
        bits = (bits ^ (bits >> 15)) * HASH_MULTIPLIERS[1]
        return jnp.where(bits.astype(jnp.int32) < 0, partner, x), None

    indices = jnp.minimum(jnp.arange(padded_count, dtype=jnp.int32), count - 1)
    salts = np.arange(ROUND_COUNT, dtype=np.uint32) * np.uint32(0x9E3779B1)
    return jax.lax.scan(run_round, indices, (round_keys, salts), unroll=8)[0]
