"""Random binary trees: Kingman's coalescent and the Dirichlet diffusion tree."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from dpjax._utils.validation import check_count
from dpjax.processes import checks, variates
from dpjax.processes.checks import Scalar
from dpjax.processes.labeling import find_roots, relabel
from dpjax.processes.special import compute_log_beta


class Tree(NamedTuple):
    """A binary tree with n leaves, in the layout of SciPy's ``linkage``.

    The leaves are the nodes 0 to n - 1, at height 0. Row i of each field describes the internal
    node n + i. Children precede their parent, so the root is last.

    Attributes
    ----------
    children : jax.Array of shape (n - 1, 2)
        Indices of the two children.
    log_heights : jax.Array of shape (n - 1,)
        Log height of the node.
    sizes : jax.Array of shape (n - 1,)
        Number of leaves below the node.
    """

    children: jax.Array
    log_heights: jax.Array
    sizes: jax.Array

    @property
    def heights(self) -> jax.Array:
        """The heights of the internal nodes, with shape (n - 1,)."""
        return jnp.exp(self.log_heights)


def cut_tree(tree: Tree, height: Scalar) -> jax.Array:
    """Partition the leaves of a tree by cutting it at a height.

    Parameters
    ----------
    tree : Tree
        A tree with n leaves.
    height : float
        Nonnegative height. Leaves whose common ancestor is below it share a block.

    Returns
    -------
    jax.Array of shape (n,)
        Labels from 0, in order of first appearance.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    height = checks.require_array("height", height, 0, "at least 0", lambda x: x >= 0)
    parents, n = _compute_parents(tree), len(tree.sizes) + 1
    is_merged = tree.log_heights[parents - n] < jnp.log(height)
    return relabel(find_roots(jnp.where(is_merged, parents, jnp.arange(len(parents))))[:n])


def _compute_parents(tree: Tree) -> jax.Array:
    """Compute the parent of each of the 2 n - 1 nodes. The root is its own parent."""
    n = len(checks.require_log_weights("The tree's log_heights", tree.log_heights)) + 1
    nodes = jnp.arange(2 * n - 1)
    return nodes.at[tree.children].set(nodes[n:, None])


def kingman_coalescent(key: jax.Array, n: int) -> Tree:
    """Sample a tree from Kingman's coalescent.

    Each pair of lineages merges at rate 1, so the expected height of the root is 2 (1 - 1/n).

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    n : int
        Number of leaves, at least 2.

    Returns
    -------
    Tree
        The tree, with its internal nodes in order of increasing height.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    return _sample_coalescent(key, check_count("n", n, 2))


@partial(jax.jit, static_argnums=1)
def _sample_coalescent(key: jax.Array, n: int) -> Tree:
    waits_key, pairs_key = variates.split_key(key)
    lineage_counts = jnp.arange(n, 1, -1)
    heights = jnp.cumsum(
        variates.sample_exponential(waits_key, n - 1)
        / (lineage_counts * (lineage_counts - 1.0) / 2)
    )
    pair_indices = jax.random.randint(
        pairs_key, (n - 1, 2), 0, jnp.stack([lineage_counts, lineage_counts - 1], axis=1)
    )

    # The first ``lineage_count`` rows of ``lineages`` are the (node, size) of those that remain.
    def merge_lineages(
        lineages: jax.Array, step: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        lineage_count, (first, second) = step
        second += second >= first
        low, high = jnp.minimum(first, second), jnp.maximum(first, second)
        left, right, last = lineages[jnp.stack([low, high, lineage_count - 1])]
        merged = jnp.stack([2 * n - lineage_count, left[1] + right[1]])
        lineages = lineages.at[jnp.stack([low, high])].set(jnp.stack([merged, last]))
        return lineages, jnp.stack([left[0], right[0], merged[1]])

    leaves = jnp.stack([jnp.arange(n), jnp.ones(n, int)], axis=1)
    _, rows = jax.lax.scan(merge_lineages, leaves, (lineage_counts, pair_indices))
    return Tree(rows[:, :2], jnp.log(heights), rows[:, 2])


def kingman_coalescent_log_prob(tree: Tree) -> jax.Array:
    """Compute the log density of a tree under `kingman_coalescent`.

    Parameters
    ----------
    tree : Tree
        A tree with n leaves.

    Returns
    -------
    jax.Array of shape ()
        Log density of the merges and their heights: -Σ_k C(k, 2) t_k, where t_k is the time during
        which there are k lineages.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    heights = jnp.sort(
        jnp.exp(checks.require_log_weights("The tree's log_heights", tree.log_heights))
    )
    # Summation by parts: a merge among k lineages removes k - 1 pairs.
    return -(heights * jnp.arange(len(heights), 0, -1)).sum()


def diffusion_tree(
    key: jax.Array, n: int, alpha: Scalar, *, dimensions: int = 1
) -> tuple[Tree, jax.Array]:
    """Sample from Neal's Dirichlet diffusion tree.

    Each of n points is a standard Brownian motion from the origin over 0 ≤ t ≤ 1. A point follows
    the path of the earlier points, and selects a branch in proportion to the number that took it.
    It diverges from a path of m points at the rate α / (m (1 - t)).

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    n : int
        Number of leaves, at least 2.
    alpha : float
        Divergence rate α > 0.
    dimensions : int
        Dimension of the Brownian motion.

    Returns
    -------
    tree : Tree
        The tree. A divergence at time t has the height 1 - t.
    locations : jax.Array of shape (2 n - 1, dimensions)
        Location of each node. The first n are the data.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    n, dimensions = check_count("n", n, 2), check_count("dimensions", dimensions)
    return _sample_diffusion_tree(key, n, dimensions, checks.require_positive("alpha", alpha))


@partial(jax.jit, static_argnums=(1, 2))
def _sample_diffusion_tree(
    key: jax.Array, n: int, dimensions: int, alpha: jax.Array
) -> tuple[Tree, jax.Array]:
    # From the root down: m points diverge at the rate α H_{m-1} in -log(1 - t), and the size j
    # of one child has probability ∝ 1/j. A subtree occupies contiguous rows and contiguous leaves.
    variates_key, leaves_key = variates.split_key(key)
    random_source, harmonic = (
        variates.create_random_source(variates_key),
        _compute_harmonic_numbers(n),
    )
    leaves = jax.random.permutation(leaves_key, n)

    def split_subtree(
        subtrees: jax.Array, step: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        row, uniform = step
        start, size = subtrees[row]
        left_size = jnp.searchsorted(harmonic, uniform * harmonic[size - 1]).clip(1, size - 1)
        starts, sizes = (
            jnp.stack([start, start + left_size]),
            jnp.stack([left_size, size - left_size]),
        )
        rows = jnp.where(sizes > 1, row - jnp.stack([1, left_size]), n)
        subtrees = subtrees.at[rows].set(jnp.stack([starts, sizes], axis=1), mode="drop")
        return subtrees, jnp.where(sizes > 1, n + rows, leaves[starts])

    initial_subtrees = jnp.zeros((n - 1, 2), int).at[-1, 1].set(n)
    steps = (jnp.arange(n - 1), random_source.uniform((n - 1,)))
    subtrees, children = jax.lax.scan(split_subtree, initial_subtrees, steps, reverse=True)
    log_height_ratios = jnp.log(random_source.uniform((n - 1,))) / (
        alpha * harmonic[subtrees[:, 1] - 1]
    )
    parents = _compute_parents(Tree(children, log_height_ratios, subtrees[:, 1]))
    log_height_ratios = jnp.append(jnp.full(n, -jnp.inf), log_height_ratios)
    log_heights = _sum_from_root(log_height_ratios, parents)
    variances = jnp.exp(log_heights[parents].at[-1].set(0)) * -jnp.expm1(log_height_ratios)
    displacements = jnp.sqrt(variances)[:, None] * random_source.normal((2 * n - 1, dimensions))
    return Tree(children, log_heights[n:], subtrees[:, 1]), _sum_from_root(displacements, parents)


def _sum_from_root(values: jax.Array, parents: jax.Array) -> jax.Array:
    """Add to each node's value the values of all its ancestors, by pointer jumping."""
    sentinel = len(parents)

    def jump_pointers(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        sums, ancestors = carry
        next_ancestors = ancestors.at[ancestors].get(mode="fill", fill_value=sentinel)
        return sums + sums.at[ancestors].get(mode="fill", fill_value=0), next_ancestors

    start = (values, parents.at[-1].set(sentinel))
    return jax.lax.while_loop(lambda carry: (carry[1] < sentinel).any(), jump_pointers, start)[0]


def diffusion_tree_log_prob(tree: Tree, alpha: Scalar) -> jax.Array:
    """Compute the log density of a tree under `diffusion_tree`, with locations integrated out.

    A node at height h that divides m points into l and r contributes the factor (α / h) (h / h′)^(α
    H_{m-1}) B(l, r), where h′ is the height of its parent, or 1 for the root.

    Parameters
    ----------
    tree : Tree
        A tree with n leaves.
    alpha : float
        Divergence rate α > 0.

    Returns
    -------
    jax.Array of shape ()
        Log density of the topology and the heights, or -inf if a node is above its parent.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    alpha, parents, n = (
        checks.require_positive("alpha", alpha),
        _compute_parents(tree),
        len(tree.sizes) + 1,
    )
    log_heights = jnp.asarray(tree.log_heights)
    log_height_ratios = log_heights - log_heights[parents[n:] - n].at[-1].set(0)
    child_sizes = jnp.append(jnp.ones(n), tree.sizes)[tree.children]
    waiting_terms = (
        jnp.log(alpha)
        - log_heights
        + alpha * _compute_harmonic_numbers(n)[tree.sizes - 1] * log_height_ratios
    )
    log_prob = (waiting_terms + compute_log_beta(child_sizes[:, 0], child_sizes[:, 1])).sum()
    return jnp.where((log_height_ratios <= 0).all(), log_prob, -jnp.inf)


def _compute_harmonic_numbers(n: int) -> jax.Array:
    """Compute H_0, …, H_{n-1}."""
    return jnp.append(0.0, jnp.cumsum(1 / jnp.arange(1.0, n)))
