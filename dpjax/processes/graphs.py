"""Exchangeable random graphs, by the Aldous–Hoover construction."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from numpy.typing import ArrayLike

from dpjax._utils.validation import check_count
from dpjax.errors import InputError
from dpjax.processes import checks, variates

type Graphon = Callable[[jax.Array, jax.Array], jax.Array]
"""``graphon(u, v)``: the edge probability for positions u ≤ v in (0, 1)."""


def exchangeable_graph(key: jax.Array, n: int, graphon: Graphon) -> tuple[jax.Array, jax.Array]:
    """Sample an undirected graph from a graphon.

    Each vertex has a position u_i ~ Uniform(0, 1). Vertices i and j are adjacent with probability
    W(u_i, u_j), independently.

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    n : int
        Number of vertices.
    graphon : callable
        ``graphon(u, v)`` is the edge probability W(u, v) for two scalars. It is called with u ≤ v.

    Returns
    -------
    adjacency : jax.Array of shape (n, n)
        Symmetric Boolean matrix with a false diagonal.
    positions : jax.Array of shape (n,)
        The positions u_i.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    random_source = variates.create_random_source(key)
    positions = random_source.uniform((check_count("n", n),))
    upper = jnp.triu(
        random_source.uniform((n, n)) < _compute_edge_probabilities(graphon, positions), 1
    )
    return upper | upper.T, positions


def exchangeable_graph_log_prob(
    adjacency: ArrayLike, positions: ArrayLike, graphon: Graphon
) -> jax.Array:
    """Compute the log probability of a graph given the positions of its vertices.

    Parameters
    ----------
    adjacency : array_like of shape (n, n)
        Matrix of zeros and ones.
    positions : array_like of shape (n,)
        Vertex positions from 0 to 1.
    graphon : callable
        ``graphon(u, v)`` is the edge probability W(u, v) for two scalars. It is called with u ≤ v.

    Returns
    -------
    jax.Array of shape ()
        log P(adjacency | positions), or -inf if the matrix has self-loops or is not symmetric.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    edges = checks.require_binary("adjacency", adjacency) > 0
    probabilities = _compute_edge_probabilities(
        graphon, checks.require_unit_interval("positions", positions, 1)
    )
    if edges.shape != probabilities.shape:
        raise InputError(f"adjacency must have shape {probabilities.shape}, not {edges.shape}.")
    # Masking the arguments of the logarithms keeps the gradients finite.
    present, absent = jnp.triu(edges, 1), jnp.triu(~edges, 1)
    terms = jnp.log(jnp.where(present, probabilities, 1)) + jnp.log1p(
        -jnp.where(absent, probabilities, 0)
    )
    return jnp.where((edges == (present | present.T)).all(), terms.sum(), -jnp.inf)


def _compute_edge_probabilities(graphon: Graphon, positions: jax.Array) -> jax.Array:
    checks.require_callable("graphon", graphon, "graphon(u, v)")

    def compute_row(u: jax.Array) -> jax.Array:
        return jax.vmap(graphon)(jnp.minimum(u, positions), jnp.maximum(u, positions))

    return checks.require_unit_interval("The graphon's values", jax.vmap(compute_row)(positions), 2)
