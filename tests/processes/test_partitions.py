import itertools

import jax
import numpy as np
import pytest
from scipy import special, stats

from benchmarks.reference.enumeration import enumerate_partitions
from dpjax import processes
from tests.processes import (
    assert_distribution,
    assert_enumeration,
    assert_frequencies,
    assert_mean,
    parametrize_precision,
)

pytestmark = parametrize_precision
PARTITIONS_OF_FIVE = enumerate_partitions(5)
PARTITION_PAIRS = np.array(list(itertools.product(enumerate_partitions(4), repeat=2)))


def compute_pitman_probabilities(partitions, alpha, discount=0.0):
    """Pitman's formula."""
    actual = []
    for sizes in map(np.bincount, partitions):
        tables = np.prod(alpha + discount * np.arange(1, len(sizes)))
        seats = special.poch(1 - discount, sizes - 1).prod()
        actual.append(tables * seats / special.poch(alpha + 1, sizes.sum() - 1))
    return np.array(actual)


def relabel_rows(rows):
    first = (rows[:, :, None] == rows[:, None, :]).argmax(2)
    return np.take_along_axis(np.cumsum(first == np.arange(rows.shape[1]), 1) - 1, first, 1)


def test_restaurant_matches_its_probabilities_and_its_number_of_tables(run):
    alphas, discounts = np.array([[1.5, 1.0, -0.3, 0.0], [0.0, 0.4, 0.6, 0.5]])

    def sample_once(key, *parameters):
        return jax.vmap(lambda a, d: processes.chinese_restaurant(key, 5, a, d))(*parameters)

    def compute_exact_values(alpha, discount):
        compute_log_prob = jax.vmap(
            lambda labels: processes.partition_log_prob(labels, alpha, discount)
        )
        mean = processes.expected_num_clusters(5, alpha, discount)
        solved = processes.alpha_for_num_clusters(5, mean, discount)
        return (
            compute_log_prob(7 - 3 * PARTITIONS_OF_FIVE),
            processes.num_clusters_pmf(5, alpha, discount, most=3),
            mean,
            solved,
        )

    draws = run.sample_batch(sample_once, 10000, alphas, discounts)
    log_values, (pmf, beyond), means, solved = run.map_batch(
        compute_exact_values, alphas, discounts
    )
    assert solved == pytest.approx(alphas, abs=run.tolerance)
    for case, exact in enumerate(
        map(compute_pitman_probabilities, [PARTITIONS_OF_FIVE] * 4, alphas, discounts)
    ):
        assert np.exp(log_values[case]) == pytest.approx(exact, rel=run.tolerance)
        assert_enumeration(run, draws[:, case], PARTITIONS_OF_FIVE, log_values[case])
        tables = np.bincount(PARTITIONS_OF_FIVE.max(1) + 1, exact)
        expected = [*tables[:4], tables[4:].sum(), tables @ np.arange(6)]
        assert [*pmf[case], beyond[case], means[case]] == pytest.approx(expected, abs=run.tolerance)


@pytest.mark.long
def test_cluster_count_grows_logarithmically_or_as_a_power(run):
    discounts, sizes = np.array([0, 0.5]), np.array([500, 5000])

    def sample_once(key, discounts):
        labels = jax.vmap(lambda d: processes.chinese_restaurant(key, 5000, 3.0, d))(discounts)
        return [labels[:, :n].max(1) + 1 for n in sizes], (labels == 0).mean(1, float)

    (early, late), first_table = run.sample_batch(sample_once, 150, discounts)
    gained = (late - early).T
    assert_mean(gained[0], 3 * np.log(5002.5 / 502.5))
    assert_mean(
        gained[1], special.gamma(4) / (0.5 * special.gamma(3.5)) * np.diff((sizes + 2.75) ** 0.5)
    )
    assert_distribution(first_table[:, 0], stats.beta(1, 3))


def test_prior_on_number_of_clusters_is_precise_for_a_million_rows(run):
    n = 10**6

    def compute_exact_values(alpha):
        means = [processes.expected_num_clusters(n, alpha, d) for d in (0.0, 0.5)]
        return processes.num_clusters_pmf(n, alpha, most=30), means

    (pmf, beyond), means = run(compute_exact_values, 0.5)
    exact = 0.5 * (special.digamma(n + 0.5) - special.digamma(0.5))
    assert means == pytest.approx(
        [exact, special.poch(n + 0.5, 0.5) * np.pi**0.5 - 1], rel=run.tolerance
    )
    assert pmf.sum() + beyond == pytest.approx(1, abs=run.tolerance)
    assert pmf @ np.arange(31) + 31 * beyond == pytest.approx(exact, rel=run.tolerance)


@pytest.mark.long
def test_singleton_count_matches_its_mean_for_a_million_rows(run):
    labels = run.sample_batch(lambda key: processes.chinese_restaurant(key, 10**6, 50.0, 0.5), 20)
    sizes = [np.bincount(row) for row in labels]
    # The probability of a singleton equals the probability that the last row starts a cluster.
    mean = 100 * (special.poch(10**6 + 49, 0.5) / special.poch(50, 0.5) - 1)
    assert_mean([(row == 1).sum() for row in sizes], 10**6 * (50 + 0.5 * mean) / (10**6 + 49))


def test_polya_urn_matches_its_probabilities(run):
    balls, sequences = np.array([0.5, 2.0, 1.0]), np.array(list(np.ndindex(3, 3, 3, 3)))
    draws = run.sample_batch(lambda key, balls: processes.polya_urn(key, 4, balls), 10000, balls)
    log_values = run.map_batch(
        lambda colors: processes.polya_urn_log_prob(colors, balls), sequences
    )
    assert_enumeration(run, draws, sequences, log_values)


def test_hoppes_urn_gives_ewens_partitions_and_uniform_parents(run):
    colors, parents = run.sample_batch(lambda key, a: processes.hoppe_urn(key, 5, a), 10000, 1.5)
    assert_frequencies(
        colors, PARTITIONS_OF_FIVE, compute_pitman_probabilities(PARTITIONS_OF_FIVE, 1.5)
    )
    assert_frequencies(parents[:, 4], range(5), np.array([1, 1, 1, 1, 1.5]) / 5.5)
    assert (np.take_along_axis(colors, parents, 1) == colors).all()


def test_blackwell_macqueen_urn_has_crp_ties_and_the_base_marginal(run):
    def sample_once(key, alpha):
        return processes.blackwell_macqueen_urn(key, 5, alpha, jax.random.uniform, 0.3)

    values = run.sample_batch(sample_once, 5000, 1.5)
    assert_frequencies(
        relabel_rows(values),
        PARTITIONS_OF_FIVE,
        compute_pitman_probabilities(PARTITIONS_OF_FIVE, 1.5, 0.3),
    )
    assert_distribution(values[:, 4], stats.uniform)


def test_paintbox_assigns_the_remainder_to_singletons(run):
    weights = processes.Weights(np.array([np.log(0.5), -np.inf, np.log(0.2)]), np.log(0.3))
    draws = run.sample_batch(lambda key, w: processes.paintbox(key, 3, w), 10000, weights)
    two, three = 0.5**2 + 0.2**2, 0.5**3 + 0.2**3
    exact = np.array([three, *[two - three] * 3, 1 - 3 * two + 2 * three])
    assert_frequencies(draws, enumerate_partitions(3), exact)


@pytest.mark.parametrize("by_sticks", [pytest.param(False, marks=pytest.mark.long), True])
def test_mixture_partitions_follow_the_crp_at_any_truncation(run, by_sticks):
    def sample_once(key, alpha, discount):
        model = (key, 5, alpha, jax.random.normal, lambda k, mean: mean + jax.random.normal(k))
        if by_sticks:
            return processes.stick_mixture(*model, discount, sticks=2)
        return processes.restaurant_mixture(*model, discount), None

    (data, labels, atoms), weights = run.sample_batch(sample_once, 10000, 1.5, 0.4)
    assert_frequencies(
        relabel_rows(labels),
        PARTITIONS_OF_FIVE,
        compute_pitman_probabilities(PARTITIONS_OF_FIVE, 1.5, 0.4),
    )
    assert_distribution(data[:, 4], stats.norm(0, 2**0.5))
    assert_distribution((data - atoms)[:, 4], stats.norm)
    assert_mean(data[:, 0] * data[:, 1], 0.6 / 2.5)
    if by_sticks:
        assert_mean((labels[:, 4] == 1) - np.exp(weights.log_weights[:, 1]), 0)


def test_fragmenting_and_coagulating_are_dual(run):
    alpha, outer, inner = 0.7, 0.6, 0.5

    def sample_once(key):
        keys = jax.random.split(key, 4)
        coarse = processes.chinese_restaurant(keys[0], 4, alpha, outer * inner)
        fine = processes.chinese_restaurant(keys[1], 4, alpha, outer)
        split = processes.fragment(keys[2], coarse, -outer * inner, outer)
        return (coarse, split), (processes.coagulate(keys[3], fine, alpha / outer, inner), fine)

    def compute_log_prob(coarse, fine):
        split = processes.fragment_log_prob(fine, coarse, -outer * inner, outer)
        return split, processes.coagulate_log_prob(coarse, fine, alpha / outer, inner)

    split, merged = run.map_batch(
        compute_log_prob, 5 - PARTITION_PAIRS[:, 0], -PARTITION_PAIRS[:, 1]
    )
    downwards = split + np.log(
        compute_pitman_probabilities(PARTITION_PAIRS[:, 0], alpha, outer * inner)
    )
    upwards = merged + np.log(compute_pitman_probabilities(PARTITION_PAIRS[:, 1], alpha, outer))
    assert downwards == pytest.approx(upwards, abs=run.tolerance)
    for pairs in run.sample_batch(sample_once, 10000):
        assert_enumeration(run, np.stack(pairs, 1), PARTITION_PAIRS, downwards)


@pytest.mark.parametrize(
    ("name", "within", "between"),
    [
        ("restaurant_franchise", 1 / 2.5 + (1.5 / 2.5) / 1.7, 1 / 1.7),
        ("nested_dirichlet_process", 1 / 2.5, 1 / (2.5 * 1.7)),
    ],
)
def test_grouped_rows_match_their_probabilities(run, name, within, between):
    groups = np.array([7, 2, 7, 7]) if name == "restaurant_franchise" else np.array([7, 2, 7, 4])
    simulate, compute_log_prob = getattr(processes, name), getattr(processes, f"{name}_log_prob")
    draws = np.stack(run.sample_batch(simulate, 10000, groups, 1.5, 0.7), 1)
    log_values = run.map_batch(
        lambda pair: compute_log_prob(*pair, groups, 1.5, 0.7), PARTITION_PAIRS
    )
    assert_enumeration(run, draws, PARTITION_PAIRS, log_values)
    assert_mean(draws[:, 1, [2, 1]] == draws[:, 1, :1], [within, between])
