"""Sources of random variates: a `RandomStream` inside kernels, a NumPy generator outside them."""

import itertools
import math
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.numerics import gamma
from dpjax.numerics.backend import Array, apply_optimization_barrier
from dpjax.numerics.streams import RandomStream, convert_to_uniform, standard_normal


class RandomSource(Protocol):
    """The interface through which code that serves both JAX and NumPy draws random variates."""

    def uniform(self, shape: tuple[int, ...]) -> Array:
        """Sample uniform variates.

        Parameters
        ----------
        shape : tuple of int
            Shape of the result.

        Returns
        -------
        Array
            Independent values strictly between 0 and 1.
        """

    def normal(self, shape: tuple[int, ...]) -> Array:
        """Sample standard normal variates.

        Parameters
        ----------
        shape : tuple of int
            Shape of the result.

        Returns
        -------
        Array
            Independent N(0, 1) values.
        """

    def log_gamma(self, shape: Array | float) -> Array:
        """Sample the logarithms of Gamma variates.

        Parameters
        ----------
        shape : Array or float
            Shape parameters a.

        Returns
        -------
        Array
            log G for G ~ Gamma(a, 1), elementwise.
        """


class StreamRandomSource:
    """A `RandomSource` for traced code, which consumes one child stream per call.

    An array whose first axis indexes components keeps its leading values when the capacity grows,
    so a sweep can be replayed at a larger capacity.

    Parameters
    ----------
    stream : RandomStream
        Parent of the streams that are consumed.
    """

    def __init__(self, stream: RandomStream) -> None:
        self._children = map(stream.derive_child, itertools.count())

    def next_stream(self) -> RandomStream:
        """Consume and return the next child stream."""
        return next(self._children)

    def _generate_bits(self, shape: tuple[int, ...]) -> jax.Array:
        return self.next_stream().generate_leading_bits(math.prod(shape))[0]

    def uniform(self, shape: tuple[int, ...]) -> jax.Array:
        return convert_to_uniform(self._generate_bits(shape)).astype(float).reshape(shape)

    def normal(self, shape: tuple[int, ...]) -> jax.Array:
        normals = apply_optimization_barrier(standard_normal(self._generate_bits(shape)))
        return normals.astype(float).reshape(shape)

    def log_gamma(self, shape: Array | float) -> jax.Array:
        return gamma.sample_log_gamma(self.next_stream(), jnp.asarray(shape, float))


class HostRandomSource:
    """A `RandomSource` that returns NumPy arrays.

    Parameters
    ----------
    generator : numpy.random.Generator
        Generator that each call advances.
    """

    def __init__(self, generator: np.random.Generator) -> None:
        self.generator = generator

    def uniform(self, shape: tuple[int, ...]) -> np.ndarray:
        return self.generator.uniform(2.0**-64, 1, shape)

    def normal(self, shape: tuple[int, ...]) -> np.ndarray:
        return self.generator.standard_normal(shape)

    def log_gamma(self, shape: Array | float) -> np.ndarray:
        log_boost = np.log(self.uniform(np.shape(shape))) / shape
        return np.log(self.generator.standard_gamma(shape + 1)) + log_boost


class MedianRandomSource(HostRandomSource):
    """A source whose uniforms are all 0.5, so that inverse-CDF sampling returns the median."""

    def uniform(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.full(shape, 0.5)


class MeanRandomSource(MedianRandomSource):
    """Returns each variate's mean, so that a draw is a smooth function of the statistics."""

    def normal(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.zeros(shape)

    def log_gamma(self, shape: Array | float) -> np.ndarray:
        return np.log(np.asarray(shape))


def convert_to_keys(uniforms: Array) -> jax.Array:
    """Convert uniform variates to JAX keys, for samplers that require a key.

    Parameters
    ----------
    uniforms : Array of shape (..., 2)
        Values between 0 and 1.

    Returns
    -------
    jax.Array of shape (...)
        Threefry keys.
    """
    key_data = jnp.asarray((uniforms * 2.0**32).astype(np.uint32))
    return jax.random.wrap_key_data(key_data, impl="threefry2x32")


def sample_true_index(mask: Array, uniform: Array) -> jax.Array:
    """Sample uniformly among the indices at which a mask is true.

    Parameters
    ----------
    mask : Array of shape (n,)
        Boolean mask.
    uniform : Array of shape ()
        Uniform variate between 0 and 1.

    Returns
    -------
    jax.Array of shape ()
        The sampled index, or n if no entry is true.
    """
    rank = jnp.floor(uniform * mask.sum().astype(uniform.dtype)).astype(jnp.int32)
    return (jnp.cumsum(mask, dtype=jnp.int32) <= rank).sum(dtype=jnp.int32)
