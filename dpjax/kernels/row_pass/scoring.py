"""Passes over the rows under fixed components: sampled labels, densities and memberships."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.families.base import ComponentModel
from dpjax.kernels.row_pass.rows import (
    LABEL_DTYPE,
    Rows,
    Tile,
    compute_softmax,
    reduce_tiles,
    sample_categorical,
)
from dpjax.numerics.backend import Array, PyTree, apply_optimization_barrier, take_unchecked
from dpjax.numerics.linalg import matmul
from dpjax.numerics.streams import RandomStream


class BlockedMixture(NamedTuple):
    """Weighted components in blocks, which are scored one block at a time to limit memory.

    Attributes
    ----------
    log_weight : array of shape (block_count, capacity)
        Log weight of each component.
    parameters : PyTree
        Parameters for the family's ``log_density``, with the same leading shape.
    cluster : array of shape (block_count, capacity) or None
        Cluster index of each component. Only memberships need it.
    """

    log_weight: Array
    parameters: PyTree
    cluster: Array | None


def sample_labels(
    key: Array, family: ComponentModel, rows: Rows, natural_parameters: Array, draw_count: int
) -> jax.Array:
    """Sample partitions in which the rows are independent, with P(z = k) ∝ exp(η_k · T(x)).

    The draws of a row are stratified, so their frequencies are accurate to 1 / draw_count. Each row
    visits the strata with its own random stride, so that the rows are not correlated.

    Parameters
    ----------
    key : jax.Array
        Random key.
    family : ComponentModel
        The component family.
    rows : Rows
        The tiled data.
    natural_parameters : array of shape (capacity, statistic_count)
        η, with the log weights in the constant term.
    draw_count : int
        Number of partitions.

    Returns
    -------
    jax.Array of shape (tile_count, draw_count, width)
        Component indices.
    """
    dtype, stream = rows.tiles.dtype, RandomStream.from_key(key)
    natural_parameters = natural_parameters.astype(dtype)
    strides = np.flatnonzero(np.gcd(np.arange(draw_count), draw_count) == 1).astype(np.uint32)
    draw_indices = jnp.arange(draw_count, dtype=jnp.uint32)[:, None]

    def sample_tile(labels: jax.Array, tile: Tile) -> jax.Array:
        logits = family.compute_expected_statistics(natural_parameters, tile.x)[0]
        start, stride_uniform = tile.sample_uniforms(stream)
        stride = take_unchecked(strides, (stride_uniform * len(strides)).astype(jnp.int32))
        uniform = (
            start[None] + (draw_indices * stride[None] % draw_count).astype(dtype) / draw_count
        )
        max_logit = logits.max(0)[None]
        operands = jnp.exp(logits - max_logit), uniform - jnp.floor(uniform)
        sampled = sample_categorical(*apply_optimization_barrier(operands), unroll=4)
        return tile.set_slice(labels, sampled)

    return reduce_tiles(
        rows, sample_tile, jnp.zeros((len(rows.tiles), draw_count, rows.width), LABEL_DTYPE)
    )


def score_tiles(
    family: ComponentModel, rows: Rows, mixture: BlockedMixture, output: str, cluster_count: int = 0
) -> jax.Array:
    """Score every row under a fixed mixture.

    Parameters
    ----------
    family : ComponentModel
        The component family.
    rows : Rows
        The tiled data.
    mixture : BlockedMixture
        The components.
    output : {"density", "blocks", "shares", "best", "components"}
        Respectively: the log density, the log density under each block alone, the probability of
        each cluster, the most probable cluster, and each component's log weight plus log density.
    cluster_count : int, optional
        Number of clusters, for "shares" and "best".

    Returns
    -------
    jax.Array of shape (tile_count, ..., width)
        The requested output.
    """

    def compute_log_joint(x: Array, block: BlockedMixture) -> Array:
        return family.log_density(block.parameters, x) + block.log_weight[:, None]

    def normalize_block(x: Array, block: BlockedMixture) -> tuple[jax.Array, jax.Array]:
        return compute_softmax(compute_log_joint(x, block))

    def compute_memberships(x: Array) -> Array:
        def add_block(
            carry: tuple[jax.Array, jax.Array], block: BlockedMixture
        ) -> tuple[tuple[jax.Array, jax.Array], None]:
            responsibilities, log_normalizer = normalize_block(x, block)
            assert block.cluster is not None
            is_member = block.cluster[None] == jnp.arange(cluster_count, dtype=jnp.int32)[:, None]
            log_total = jnp.logaddexp(carry[1], log_normalizer)
            earlier = carry[0] * jnp.exp(carry[1] - log_total)[None]
            later = (
                matmul(is_member.astype(x.dtype), responsibilities)
                * jnp.exp(log_normalizer - log_total)[None]
            )
            return (earlier + later, log_total), None

        initial = (
            jnp.zeros((cluster_count, rows.width), x.dtype),
            jnp.full(rows.width, -jnp.inf, x.dtype),
        )
        return jax.lax.scan(add_block, initial, mixture)[0][0]

    def evaluate_tile(x: Array) -> Array:
        if output == "components":
            return jax.lax.map(lambda block: compute_log_joint(x, block), mixture).reshape(
                -1, rows.width
            )
        if output in ("shares", "best"):
            return (
                compute_memberships(x)
                if output == "shares"
                else compute_argmax(compute_memberships(x))
            )
        block_densities = jax.lax.map(lambda block: normalize_block(x, block)[1], mixture)
        return block_densities if output == "blocks" else compute_softmax(block_densities)[1]

    tile_result = jax.eval_shape(evaluate_tile, rows.view_columns(rows.tiles[0]))
    zeros = jnp.zeros((len(rows.tiles), *tile_result.shape), tile_result.dtype)
    return reduce_tiles(
        rows, lambda result, tile: tile.set_slice(result, evaluate_tile(tile.x)), zeros
    )


def compute_argmax(values: Array) -> jax.Array:
    """Compute ``argmax`` over the first axis as two reductions, which XLA vectorizes on CPU."""
    index = jnp.arange(len(values), dtype=values.dtype)[:, None]
    return jnp.where(values == values.max(0)[None], index, len(values)).min(0).astype(jnp.int32)
