"""Special functions in forms that are accurate in float32."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

# From this argument up, three terms of Stirling's series have an error below 1e-12.
STIRLING_THRESHOLD = 20.0


def compute_log_rising_factorial(x: jax.Array, steps: jax.Array) -> jax.Array:
    """Compute log Γ(x + steps) - log Γ(x) elementwise, without cancellation at large x."""

    def compute_correction(z: jax.Array) -> jax.Array:
        return (1 / 12 - (1 / 360 - 1 / (1260 * z**2)) / z**2) / z

    large_x = jnp.where(x < STIRLING_THRESHOLD, STIRLING_THRESHOLD, x)
    leading = (large_x - 0.5) * jnp.log1p(steps / large_x) + steps * (jnp.log(large_x + steps) - 1)
    series = leading + compute_correction(large_x + steps) - compute_correction(large_x)
    return jnp.where(x < STIRLING_THRESHOLD, gammaln(x + steps) - gammaln(x), series)


def compute_log_beta(a: jax.Array, b: jax.Array) -> jax.Array:
    """Compute log B(a, b) elementwise, without cancellation if one argument is large."""
    smaller = jnp.minimum(a, b)
    return gammaln(smaller) - compute_log_rising_factorial(jnp.maximum(a, b), smaller)


def compute_log_exponential_integral(log_x: jax.Array) -> jax.Array:
    """Compute log E₁(x) from log x, where E₁(x) = ∫ₓ^∞ e⁻ᵗ / t dt."""
    x = jnp.exp(log_x)
    terms = jnp.array([(-1) ** (k + 1) / (k * math.factorial(k)) for k in range(20, 0, -1)])
    series = x * jnp.polyval(terms, x) - np.euler_gamma - log_x
    fraction = jax.lax.fori_loop(-60, 0, lambda k, tail: x - 2 * k - 1 - k**2 / tail, x + 121)
    return jnp.where(x < 1.5, jnp.log(series), -x - jnp.log(fraction))


def invert_exponential_integral(y: jax.Array) -> jax.Array:
    """Solve E₁(x) = y, and return log x.

    log E₁ is concave in log x, so Newton's method converges.
    """

    def apply_newton_step(_: int, log_x: jax.Array) -> jax.Array:
        value = compute_log_exponential_integral(log_x)
        return log_x + (value - jnp.log(y)) * jnp.exp(value + jnp.exp(log_x))

    initial_log_x = jnp.where(y > 0.3, -np.euler_gamma - y, jnp.log(-jnp.log(y)))
    return jax.lax.fori_loop(0, 7, apply_newton_step, initial_log_x)
