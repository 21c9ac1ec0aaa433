"""log Γ and its derivative for positive numbers, by Stirling's series.

JAX's versions also accept negative numbers, and take several times as long to run and to compile.
Below 10, Γ(x + 10) = Γ(x) x (x + 1) … (x + 9) shifts x to where the series' error is 1e-15.
"""

import math

import jax
import jax.numpy as jnp

SHIFT = 10
# B_2j / 2j, for the Bernoulli numbers B.
SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)


def _shift_argument(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the shifted x, the product x (x + 1) … (x + 9), and the product's derivative."""
    x = x.astype(jnp.result_type(x, 1.0))
    is_small = x < SHIFT
    small = jnp.where(is_small, x, 1)
    # (x + j)(x + 9 - j) = u + j (9 - j).
    u = product = small * (small + (SHIFT - 1))
    slope = jnp.ones_like(u)
    for j in range(1, SHIFT // 2):
        factor = u + j * (SHIFT - 1 - j)
        product, slope = product * factor, slope * factor + product
    slope *= 2 * small + (SHIFT - 1)
    return (
        jnp.where(is_small, x + SHIFT, x),
        jnp.where(is_small, product, 1),
        jnp.where(is_small, slope, 0),
    )


def _evaluate_polynomial(coefficients: list[float], x: jax.Array) -> jax.Array:
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


@jax.jit
def gammaln(x: jax.Array) -> jax.Array:
    """Compute log Γ(x) elementwise, for x ≥ 0."""
    z, product, _ = _shift_argument(x)
    series = (
        _evaluate_polynomial([term / (2 * j + 1) for j, term in enumerate(SERIES)], 1 / (z * z)) / z
    )
    return (z - 0.5) * jnp.log(z) - z + math.log(2 * math.pi) / 2 + series - jnp.log(product)


@jax.jit
def digamma(x: jax.Array) -> jax.Array:
    """Compute ψ(x), the derivative of log Γ(x), elementwise, for x > 0."""
    z, product, slope = _shift_argument(x)
    inverse = 1 / z
    series = inverse * (0.5 + inverse * _evaluate_polynomial(list(SERIES), inverse * inverse))
    return jnp.log(z) - series - slope / product
