"""The elementary random variates of the processes, each a function of a JAX key."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from dpjax.numerics.backend import PyTree
from dpjax.numerics.random_sources import StreamRandomSource
from dpjax.numerics.streams import RandomStream
from dpjax.processes import checks

type Base = Callable[[jax.Array], PyTree]
"""A base distribution: ``base(key)`` draws one atom, an array or a pytree of arrays."""

# Above this rate, rounding in JAX's float32 acceptance test exceeds the normal expansion's error.
NORMAL_APPROXIMATION_RATE = 1e3


def create_random_source(key: jax.Array) -> StreamRandomSource:
    return StreamRandomSource(RandomStream.from_key(checks.require_key(key)))


def split_key(key: jax.Array, count: int = 2) -> jax.Array:
    return jax.random.split(checks.require_key(key), count)


def sample_exponential(key: jax.Array, size: int) -> jax.Array:
    return -jnp.log1p(-create_random_source(key).uniform((size,)))


def sample_arrival_times(key: jax.Array, size: int) -> jax.Array:
    """Sample the first ``size`` points of a Poisson process of rate 1."""
    return jnp.cumsum(sample_exponential(key, size))


@jax.jit
def sample_log_gamma(key: jax.Array, shapes: jax.Array) -> jax.Array:
    """Sample log G for G ~ Gamma(shapes, 1), elementwise. A shape of 0 gives -inf."""
    return create_random_source(key).log_gamma(shapes)


def sample_log_dirichlet(key: jax.Array, shapes: jax.Array) -> jax.Array:
    return jax.nn.log_softmax(sample_log_gamma(key, shapes))


def sample_log_beta(key: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """Sample v ~ Beta(a, b), and return (log v, log(1 - v)) on a new last axis.

    Both are computed from the log odds, so the logarithm nearer 0 keeps its relative precision.
    That matters when it is summed over many sticks, or converted to negative binomial odds.
    """
    draws = sample_log_gamma(key, jnp.stack(jnp.broadcast_arrays(a, b), axis=-1))
    return jax.nn.log_sigmoid(draws - draws[..., ::-1])


def compute_log_complement(log_p: jax.Array) -> jax.Array:
    """Compute log(1 - p) from log p, accurately for p near 0 and near 1."""
    return jnp.where(log_p > -1, jnp.log(-jnp.expm1(log_p)), jnp.log1p(-jnp.exp(log_p)))


def sample_categorical(key: jax.Array, size: int, log_weights: jax.Array) -> jax.Array:
    """Sample ``size`` indices in proportion to K weights, without an array of shape (size, K)."""
    # Summing from the end maps the small weights to uniforms near 0, whose resolution is highest.
    tail_sums = jnp.cumsum(jnp.exp(log_weights - log_weights.max())[::-1])
    return (
        len(tail_sums)
        - 1
        - jnp.searchsorted(tail_sums, create_random_source(key).uniform((size,)) * tail_sums[-1])
    )


@jax.jit
def sample_poisson(key: jax.Array, rates: jax.Array) -> jax.Array:
    """Sample Poisson counts as floats, so that large rates cannot overflow an integer type."""
    exact_key, approximate_key = split_key(key)
    exact_counts = jax.random.poisson(exact_key, jnp.minimum(rates, NORMAL_APPROXIMATION_RATE))
    z = create_random_source(approximate_key).normal(rates.shape)
    approximate_counts = jnp.round(rates * (1 + z / jnp.sqrt(rates)) + (z**2 - 1) / 6)
    return jnp.where(rates < NORMAL_APPROXIMATION_RATE, exact_counts, approximate_counts)


def sample_atoms(key: jax.Array, labels: jax.Array, base: Base) -> PyTree:
    """Sample one atom from ``base`` for each label. Equal labels get the same atom."""
    checks.require_callable("base", base, "base(key)")
    return jax.vmap(lambda label: base(jax.random.fold_in(key, label)))(labels)
