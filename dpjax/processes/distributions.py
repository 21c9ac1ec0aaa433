"""NumPyro distributions. ``dpjax.processes`` imports this module only when one is accessed."""

import math
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from numpy.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import promote_shapes, validate_sample

from dpjax._utils.validation import check_count
from dpjax.errors import InputError
from dpjax.processes import checks, variates
from dpjax.processes.partitions import chinese_restaurant, partition_log_prob
from dpjax.processes.weights import Weights, stick_breaking, stick_breaking_log_prob


class _OrderOfAppearance(constraints.ParameterFreeConstraint):
    """Labels that start at 0, each at most one more than the largest before it."""

    is_discrete = True
    event_dim = 1

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = jnp.asarray(x)
        steps = jnp.diff(jax.lax.cummax(x, axis=x.ndim - 1))
        return (x[..., 0] == 0) & (steps <= 1).all(-1) & ((x >= 0) & (x % 1 == 0)).all(-1)

    def feasible_like(self, prototype: jax.Array) -> jax.Array:
        return jnp.zeros_like(prototype)


class _PitmanYorDistribution(Distribution):
    """A distribution on vectors, whose ``alpha`` and ``discount`` broadcast to the batch shape."""

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {  # type: ignore[misc]
        "alpha": constraints.greater_than(-1.0),
        "discount": constraints.unit_interval,
    }
    pytree_aux_fields = ("n",)
    extra_entry_count = 0

    def __init__(
        self,
        n: int,
        alpha: ArrayLike,
        discount: ArrayLike = 0.0,
        *,
        validate_args: bool | None = None,
    ) -> None:
        self.n = check_count("n", n)
        self.alpha, self.discount = promote_shapes(
            *checks.require_pitman_yor(alpha, discount, ndim=None)
        )
        batch_shape = jnp.broadcast_shapes(self.alpha.shape, self.discount.shape)
        super().__init__(batch_shape, (n + self.extra_entry_count,), validate_args=validate_args)

    def _sample_batch(
        self, function: Callable[..., jax.Array], key: jax.Array, sample_shape: tuple[int, ...]
    ) -> jax.Array:
        shape = (*sample_shape, *self.batch_shape)
        flat_parameters = (jnp.broadcast_to(x, shape).ravel() for x in (self.alpha, self.discount))
        draws = jax.vmap(function)(variates.split_key(key, math.prod(shape)), *flat_parameters)
        return draws.reshape(self.shape(sample_shape))

    def _compute_batch_log_prob(
        self, function: Callable[..., jax.Array], value: jax.Array
    ) -> jax.Array:
        if value.shape[-1:] != self.event_shape:
            raise InputError(
                f"value has shape {value.shape}, which must end in {self.event_shape}."
            )
        shape = jnp.broadcast_shapes(value.shape[:-1], self.batch_shape)
        flat_parameters = (jnp.broadcast_to(x, shape).ravel() for x in (self.alpha, self.discount))
        values = jnp.broadcast_to(value, shape + self.event_shape).reshape(-1, *self.event_shape)
        return jax.vmap(function)(values, *flat_parameters).reshape(shape)


class StickBreaking(_PitmanYorDistribution):
    """The NumPyro distribution of the first n `stick_breaking` weights and their remainder.

    A sample is a point of the simplex, with the event shape (n + 1,). A weight that underflows is
    returned as the smallest normal floating-point number.

    Parameters
    ----------
    n : int
        Number of sticks.
    alpha : array_like
        Concentration α, greater than ``-discount``.
    discount : array_like
        Discount σ, at least 0 and below 1. It broadcasts with ``alpha`` to the batch shape.
    validate_args : bool, optional
        Whether NumPyro validates parameters and samples.
    """

    support = constraints.simplex
    extra_entry_count = 1

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        def sample_one(key: jax.Array, alpha: jax.Array, discount: jax.Array) -> jax.Array:
            return jax.nn.softmax(stick_breaking(key, self.n, alpha, discount).joined())

        weights = self._sample_batch(sample_one, key, sample_shape)
        return jnp.maximum(weights, jnp.finfo(weights.dtype).tiny)

    @validate_sample
    def log_prob(self, value: ArrayLike) -> jax.Array:
        def compute_log_prob(
            log_weights: jax.Array, alpha: jax.Array, discount: jax.Array
        ) -> jax.Array:
            return stick_breaking_log_prob(
                Weights(log_weights[:-1], log_weights[-1]), alpha, discount
            )

        return self._compute_batch_log_prob(compute_log_prob, jnp.log(jnp.asarray(value)))


class ChineseRestaurant(_PitmanYorDistribution):
    """The NumPyro distribution of the labels that `chinese_restaurant` samples.

    The event shape is (n,). Labels start at 0 and are numbered in order of first appearance. Other
    numberings are outside the support, so apply `relabel` to them first.

    Parameters
    ----------
    n : int
        Number of items.
    alpha : array_like
        Concentration α, greater than ``-discount``.
    discount : array_like
        Discount σ, at least 0 and below 1. It broadcasts with ``alpha`` to the batch shape.
    validate_args : bool, optional
        Whether NumPyro validates parameters and samples.
    """

    support = _OrderOfAppearance()

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        def sample_one(key: jax.Array, alpha: jax.Array, discount: jax.Array) -> jax.Array:
            return chinese_restaurant(key, self.n, alpha, discount)

        return self._sample_batch(sample_one, key, sample_shape)

    @validate_sample
    def log_prob(self, value: ArrayLike) -> jax.Array:
        log_prob = self._compute_batch_log_prob(partition_log_prob, jnp.asarray(value).astype(int))
        return jnp.where(self.support(value), log_prob, -jnp.inf)
