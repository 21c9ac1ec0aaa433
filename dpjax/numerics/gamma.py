"""Gamma variates in log space, and Gamma factors of a variational posterior."""

from typing import cast

import jax
import jax.numpy as jnp

from dpjax.numerics.backend import Array, digamma, gammaln, get_namespace, reduce_batch_max
from dpjax.numerics.streams import RandomStream, convert_to_uniform, standard_normal


def sample_log_gamma(stream: RandomStream, shape: jax.Array) -> jax.Array:
    """Sample the logarithms of Gamma variates by the method of Marsaglia and Tsang (2000).

    With d = a - 1/3 and y = N(0, 1) / (3 √d), d (1 + y)³ is accepted with log probability 3 d
    (log(1 + y) - y + y²/2 - y³/3). A shape below 1 uses G(a) = G(a + 1) U^(1/a). The random bits of
    an element depend only on its flat index, not on the length of the first axis.

    Parameters
    ----------
    stream : RandomStream
        Stream of random bits.
    shape : jax.Array
        Shape parameters a.

    Returns
    -------
    jax.Array
        log G for G ~ Gamma(a, 1), elementwise. It is finite for every a > 0.
    """
    flat_shapes = shape.ravel()
    d = jnp.where(flat_shapes < 1, flat_shapes + 1, flat_shapes) - 1 / 3
    d_float32 = d.astype(jnp.float32)

    def propose_variates(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        iteration, accepted = carry
        normal_bits, uniform_bits = stream.derive_child(iteration).generate_leading_bits(
            len(flat_shapes)
        )
        y = standard_normal(normal_bits) * jax.lax.rsqrt(9 * d_float32)
        # The series avoids a cancellation that the factor d would magnify.
        series = y**4 * (-1 / 4 + y * (1 / 5 + y * (-1 / 6 + y * (1 / 7 + y * (-1 / 8 + y / 9)))))
        excess = jnp.where(abs(y) < 0.1, series, jnp.log(1 + y) - y + y**2 / 2 - y**3 / 3)
        # A NaN shape fails both comparisons, so it propagates and the loop ends.
        is_rejected = (y <= -1) | (
            jnp.log(convert_to_uniform(uniform_bits)) >= 3 * d_float32 * excess
        )
        return iteration + 1, jnp.where((accepted == -1) & ~is_rejected, y, accepted)

    def has_pending_variates(carry: tuple[jax.Array, jax.Array]) -> jax.Array:
        return reduce_batch_max((carry[1] == -1).any())

    _, y = jax.lax.while_loop(
        has_pending_variates, propose_variates, (jnp.uint32(0), jnp.full_like(d_float32, -1))
    )
    boost_bits = stream.generate_leading_bits(len(flat_shapes))[0]
    log_boost = jnp.log(convert_to_uniform(boost_bits)).astype(d.dtype) / flat_shapes
    draws = jnp.log(d * (1 + y.astype(d.dtype)) ** 3) + jnp.where(flat_shapes < 1, log_boost, 0)
    return draws.reshape(shape.shape)


def compute_gamma_factor[A: Array](
    shape: Array | float, rate: A, prior_shape: Array | float, prior_rate: Array | float
) -> tuple[A, A, A]:
    """Compute the ELBO terms of a variational factor q(x) = Gamma(shape, rate).

    Parameters
    ----------
    shape : Array or float
        Shape parameter of q. All four arguments broadcast.
    rate : Array
        Rate parameter of q.
    prior_shape : Array or float
        Shape parameter of the Gamma prior.
    prior_rate : Array or float
        Rate parameter of the Gamma prior.

    Returns
    -------
    mean : Array
        E[x].
    jensen_gap : Array
        E[log x] - log E[x].
    kl : Array
        KL(q ‖ prior).
    """
    xp = get_namespace(rate)
    kl: A = (
        (shape - prior_shape) * digamma(shape)
        - gammaln(shape)
        + gammaln(prior_shape)
        + prior_shape * xp.log(rate / prior_rate)
        + shape * (prior_rate / rate - 1)
    )
    return cast(A, shape / rate), digamma(shape) - xp.log(shape), kl
