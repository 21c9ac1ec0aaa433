import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.cluster import hierarchy

from dpjax import processes
from tests.processes import (
    assert_distribution,
    assert_enumeration,
    assert_frequencies,
    assert_mean,
    parametrize_precision,
)

pytestmark = parametrize_precision


def compute_clade_masks(tree):
    """Each node's leaves as a bit mask: (draws, 2 n - 1)."""
    draws, merges = tree.sizes.shape
    masks = np.tile(1 << np.arange(2 * merges + 1), (draws, 1))
    for row in range(merges):
        masks[:, merges + 1 + row] = np.take_along_axis(masks, tree.children[:, row], 1).sum(1)
    assert (np.bitwise_count(masks[:, merges + 1 :]) == tree.sizes).all()
    return masks


def enumerate_merge_histories(blocks):
    """Every order in which the blocks can merge, as the masks that are formed."""
    if len(blocks) == 1:
        return [[]]
    pairs = itertools.combinations(blocks, 2)
    return [
        [a + b, *log_remainder]
        for a, b in pairs
        for log_remainder in enumerate_merge_histories(blocks - {a, b} | {a + b})
    ]


def test_coalescent_has_uniform_histories_exponential_waits_and_their_density(run):
    def sample_once(key):
        tree = processes.kingman_coalescent(key, 5)
        return tree, processes.kingman_coalescent_log_prob(tree), processes.cut_tree(tree, 0.4)

    tree, density, labels = run.sample_batch(sample_once, 10000)
    heights, rates = np.exp(tree.log_heights), np.array([10, 6, 3, 1])
    waits = np.diff(heights, prepend=0)
    assert_mean(heights[:, -1], 2 * (1 - 1 / 5))
    assert_distribution((waits * rates).ravel(), stats.expon)
    assert_frequencies(
        compute_clade_masks(tree)[:, 5:],
        enumerate_merge_histories({1, 2, 4, 8, 16}),
        np.full(180, 1 / 180),
    )
    expected = stats.expon(scale=1 / rates).logpdf(waits).sum(1) - np.log(180)
    assert density == pytest.approx(expected, abs=run.tolerance)
    assert_mean(labels[:, 0] == labels[:, 3], 1 - np.exp(-0.4))
    assert (labels.max(1) == (heights > 0.4).sum(1)).all()


def test_diffusion_tree_matches_its_sequential_definition(run):
    def sample_once(key, alpha):
        tree, locations = processes.diffusion_tree(key, 4, alpha, dimensions=2)
        return tree, locations, processes.diffusion_tree_log_prob(tree, alpha)

    tree, locations, density = run.sample_batch(sample_once, 10000, 1.5)
    masks = compute_clade_masks(tree)[:, 4:]
    assert hierarchy.is_valid_linkage(
        np.c_[tree.children[0], np.exp(tree.log_heights[0]), tree.sizes[0]]
    )
    # Any two points diverge as the first two do, at the rate α / (1 - t).
    for pair in (0b0011, 0b1010):
        assert_distribution(
            np.exp(np.where(masks & pair == pair, tree.log_heights, 0).min(1)), stats.beta(1.5, 1)
        )
    assert_distribution(locations[:, 3, 1], stats.norm)
    assert_mean(locations[:, 0] * locations[:, 3], 1 / 2.5)
    assert_mean(locations[:, 0, 0] * locations[:, 0, 1], 0)
    # A shape has probability Π B(l, r) / H_{m-1}: 1/11 if balanced and 2/33 if not.
    shapes = np.unique(np.sort(enumerate_merge_histories({1, 2, 4, 8})), axis=0)
    probabilities = np.where(np.bitwise_count(shapes).sum(1) == 8, 1 / 11, 2 / 33)
    assert_frequencies(np.sort(masks), shapes, probabilities)
    # Given the shape, each decrement of the log height is exponential with rate α H_{m-1}.
    is_child = tree.children[:, None] == np.arange(4, 7)[:, None, None]
    log_height_decrements = (is_child.any(3) * tree.log_heights[:, None]).sum(2) - tree.log_heights
    rates = 1.5 * np.array([0, 1, 3 / 2, 11 / 6])[tree.sizes - 1]
    assert_distribution((log_height_decrements * rates).ravel(), stats.expon)
    expected = (np.log(rates) - rates * log_height_decrements - tree.log_heights).sum(1)
    expected += np.log(np.where(tree.sizes.sum(1) == 8, 1 / 11, 2 / 33))
    assert density == pytest.approx(expected, abs=run.tolerance)


@pytest.mark.long
def test_large_trees_keep_their_distribution(run):
    def sample_once(key):
        tree, locations = processes.diffusion_tree(key, 100_000, 0.05)
        return processes.kingman_coalescent(key, 100_000), tree, locations

    coalescent, diffusion, locations = run.sample_batch(sample_once, 30)
    assert_mean(np.exp(coalescent.log_heights[:, -1]), 2)
    assert_mean((coalescent.sizes == 2).sum(1), 100_000 / 3)
    assert_mean(locations[:, :100_000, 0].var(1), 0.05 / 1.05)
    for tree in (coalescent, diffusion):
        assert np.isfinite(tree.log_heights).all()
        assert (np.sort(tree.children.reshape(30, -1)) == np.arange(199_998)).all()


def test_graphs_from_a_block_graphon_match_their_probabilities(run):
    def graphon(u, v):
        return jnp.where(v < 0.5, 1.0, jnp.where(u < 0.5, 0.1, 0.6))

    upper = np.zeros((8, 3, 3), int)
    upper[:, *np.triu_indices(3, 1)] = list(np.ndindex(2, 2, 2))
    graphs, blocks = upper + upper.swapaxes(1, 2), np.array(list(np.ndindex(2, 2, 2))) / 2 + 0.25

    def compute_log_prob(graph):
        log_values = jax.vmap(lambda u: processes.exchangeable_graph_log_prob(graph, u, graphon))(
            blocks
        )
        return jax.nn.logsumexp(log_values, b=1 / 8)

    draws, positions = run.sample_batch(
        lambda key: processes.exchangeable_graph(key, 3, graphon), 10000
    )
    log_values = run.map_batch(compute_log_prob, np.concatenate([graphs, upper[1:]]))
    assert_enumeration(run, draws, [*graphs, *upper[1:]], log_values)
    assert_mean(draws[:, 0, 2], (1 + 0.1 + 0.1 + 0.6) / 4)
    assert draws[positions.max(1) < 0.5, 0, 1].all()
