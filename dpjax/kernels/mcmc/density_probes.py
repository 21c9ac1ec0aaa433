"""The sampled mixture density at a few fixed rows, from which its convergence is diagnosed."""

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.families.protocols import RowLikelihood
from dpjax.kernels.row_pass.rows import Rows, gather_rows
from dpjax.numerics.backend import Array

# Each probe averages a different set of rows. One average would miss densities that differ but fit
# equally well.
PROBE_COUNT, ROWS_PER_PROBE = 4, 8


def compute_probe_densities(
    family: RowLikelihood, rows: Rows, natural_parameters: Array, log_weights: Array
) -> jax.Array:
    """Average log Σ_k w_k f(x | θ_k), without the base measure, over the rows of each probe.

    Parameters
    ----------
    family : RowLikelihood
        The component family.
    rows : Rows
        The tiled data. Evenly spaced rows are assigned to the probes in turn.
    natural_parameters : array of shape (capacity, statistic_count)
        η(θ_k).
    log_weights : array of shape (capacity,)
        log w_k, which is -∞ for a component to omit.

    Returns
    -------
    jax.Array of shape (PROBE_COUNT,)
        The mean log densities.
    """
    row_count, count = jnp.asarray(rows.row_count), PROBE_COUNT * ROWS_PER_PROBE
    fractions = (np.arange(count) + 0.5) / count
    indices = (fractions * rows.sum_across_shards(row_count).astype(float)).astype(jnp.int32)
    indices -= rows.sum_earlier_shards(row_count).astype(jnp.int32)
    is_local = (indices >= 0) & (indices < row_count)
    x = gather_rows(rows, jnp.where(is_local, indices, 0))
    logits = family.compute_logits(natural_parameters.astype(rows.tiles.dtype), x)
    log_weights = log_weights[:, None].astype(logits.dtype)
    logits = jnp.where(log_weights > -jnp.inf, logits + log_weights, -jnp.inf)
    log_densities = jnp.where(is_local, jax.nn.logsumexp(logits, 0), 0).astype(float)
    return rows.sum_across_shards(log_densities).reshape(ROWS_PER_PROBE, PROBE_COUNT).mean(0)
