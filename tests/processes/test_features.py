import itertools

import jax
import numpy as np
import pytest
from scipy import special, stats

from dpjax import processes
from tests.processes import (
    assert_distribution,
    assert_enumeration,
    assert_frequencies,
    assert_mean,
    parametrize_precision,
)

pytestmark = parametrize_precision


def enumerate_multisets(max_value, columns):
    """List the two-row matrices with entries up to ``max_value``, ignoring column order."""
    kinds = list(np.ndindex(max_value + 1, max_value + 1))
    return np.array(list(itertools.combinations_with_replacement(kinds, columns))).swapaxes(1, 2)


def encode_columns(matrices, columns):
    """Encode matrices so that column order and all but one empty column are ignored."""
    capped = np.minimum(matrices, 99).astype(int)
    return np.sort(np.pad(100 * capped[:, 0] + capped[:, 1], [(0, 0), (1, 0)]))[:, -columns - 1 :]


def test_buffet_matches_its_probabilities_and_reports_overflow(run):
    def sample_once(key, *parameters):
        return [processes.indian_buffet(key, 2, *parameters, capacity=size) for size in (14, 2)]

    (dishes, overflow), (truncated, cut) = run.sample_batch(sample_once, 10000, 0.6, 2.0, 0.3)
    matrices = enumerate_multisets(1, 16)
    log_values = run.map_batch(
        lambda z: processes.indian_buffet_log_prob(z, 0.6, 2.0, 0.3), matrices
    )
    assert_enumeration(run, encode_columns(dishes, 14), encode_columns(matrices, 14), log_values)
    assert not overflow.any() and (truncated == dishes[..., :2]).all()
    assert (cut == dishes[..., 2].any(1)).all() and cut.any()


@pytest.mark.long
def test_buffet_has_alpha_times_a_harmonic_number_of_dishes(run):
    def sample_once(key, alpha):
        return processes.indian_buffet(key, 30, alpha, capacity=40)

    dishes, overflow = run.sample_batch(sample_once, 2000, 3.0)
    assert not overflow.any()
    assert_mean(dishes.any(1).sum(1), 3 * (1 / np.arange(1, 31)).sum())
    assert_mean(dishes.sum(2)[:, [0, 15, 29]], 3)


@pytest.mark.long
def test_rows_of_a_beta_process_match_their_marginal_probabilities(run):
    def sample_once(key, alpha, c):
        keys = jax.random.split(key, 3)
        log_values = processes.beta_process(keys[0], 25, alpha, c).log_weights
        counts = processes.negative_binomial_process(keys[2], 2, log_values, 0.7)
        return processes.bernoulli_process(keys[1], 2, log_values), counts

    def compute_log_prob(z):
        counts = processes.beta_negative_binomial_log_prob(z, 0.4, 2.0, 0.7)
        return processes.indian_buffet_log_prob(z, 0.4, 2.0), counts

    matrices = enumerate_multisets(3, 3)
    binary = matrices.max((1, 2)) < 2
    (features, counts), (buffet, log_values) = (
        run.sample_batch(sample_once, 5000, 0.4, 2.0),
        run.map_batch(compute_log_prob, matrices),
    )
    assert_frequencies(
        encode_columns(features, 3), encode_columns(matrices[binary], 3), np.exp(buffet[binary])
    )
    assert_frequencies(encode_columns(counts, 3), encode_columns(matrices, 3), np.exp(log_values))


def test_rows_of_a_gamma_process_match_their_marginal_probabilities(run):
    def sample_once(key, alpha, rate):
        first, second = jax.random.split(key)
        weights = processes.gamma_process(first, 20, alpha, rate)
        return weights.joined(), processes.poisson_process(second, 2, weights.log_weights)

    joined, counts = run.sample_batch(sample_once, 5000, 0.8, 1.5)
    matrices = enumerate_multisets(3, 3)
    exact = np.exp(run.map_batch(lambda x: processes.gamma_poisson_log_prob(x, 0.8, 1.5), matrices))
    assert_distribution(np.exp(joined).sum(1), stats.gamma(0.8, scale=1 / 1.5))
    assert_frequencies(encode_columns(counts, 3), encode_columns(matrices, 3), exact)
    # Every matrix with a total of at most 3 is listed, and the total is negative binomial.
    by_total = np.bincount(matrices.sum((1, 2)), exact)[:4]
    assert by_total == pytest.approx(stats.nbinom(0.8, 1.5 / 3.5).pmf(range(4)), abs=run.tolerance)


def test_negative_binomial_marginal_sums_to_a_poisson_number_of_columns(run):
    def compute_log_prob(x):
        return processes.beta_negative_binomial_log_prob(x, 0.4, 20.0, 0.7)

    log_values = run.map_batch(compute_log_prob, enumerate_multisets(60, 1))
    rate = 0.4 * 20 * (special.digamma(21.4) - special.digamma(20))
    actual = [np.exp(log_values[0]), np.exp(log_values[1:]).sum()]
    assert actual == pytest.approx(stats.poisson(rate).pmf([0, 1]), abs=run.tolerance)


@pytest.mark.long
def test_large_counts_keep_their_distribution(run):
    rates = np.array([900, 1100, 1e7, 1e11])
    counts = run(
        lambda key: processes.poisson_process(key, 100_000, np.log(rates)), jax.random.key(0)
    )
    # Float32 rounds the largest rate, held as a logarithm, by far more than its standard error.
    assert counts.mean(0) == pytest.approx(rates, rel=4.5 / (900 * 1e5) ** 0.5)
    assert_mean(counts[:, :2], rates[:2])
    assert_mean((counts - counts.mean(0)) ** 2, rates)


@pytest.mark.long
def test_hierarchical_beta_process_has_its_moments_remainder_included(run):
    def sample_once(key, groups):
        return [
            processes.hierarchical_beta_process(key, n, 3.0, 2.0, group_concentrations=groups)
            for n in (4, 80)
        ]

    groups = np.array([0.5, 9.0])
    (truncated, truncated_groups), (_, log_values) = run.sample_batch(sample_once, 2000, groups)
    assert_mean(np.exp(truncated_groups).sum(2) + np.exp(truncated.log_remainder)[:, None], 3)
    # E Σ b² = α / (1 + c), and E[p² | b] = b (c_j b + 1) / (c_j + 1).
    assert_mean(np.exp(log_values.sum(1)).sum(1), 1)
    assert_mean(np.exp(2 * log_values).sum(2), (groups + 3) / (groups + 1))


COUNTS = np.array([[1, 0, 0], [1, 0, 0], [4, 1, 0]])


@pytest.mark.parametrize(
    ("name", "arguments", "distributions", "unobserved_mass"),
    [
        ("beta_bernoulli", (COUNTS > 0, 3.0, 2.0), [stats.beta(3, 2), stats.beta(1, 4)], 6 / 5),
        (
            "beta_negative_binomial",
            (COUNTS, 3.0, 2.0, 0.5),
            [stats.beta(6, 3.5), stats.beta(1, 3.5)],
            6 / 3.5,
        ),
        ("gamma_poisson", (COUNTS, 3.0, 2.0), [stats.gamma(s, scale=1 / 5) for s in (6, 1)], 3 / 5),
    ],
)
def test_conjugate_updates(run, name, arguments, distributions, unobserved_mass):
    update = getattr(processes, f"{name}_posterior")
    observed, (log_values, log_remainder) = run.sample_batch(
        lambda key, *a: update(key, 5, *a), 4000, *arguments
    )
    for k, distribution in enumerate(distributions):
        assert_distribution(np.exp(observed[:, k]), distribution)
    assert (observed[:, 2] == -np.inf).all()
    assert_mean(np.exp(log_values).sum(1) + np.exp(log_remainder), unobserved_mass)


def test_feature_paintbox_matches_its_probabilities(run):
    intervals = np.array([[[0, 0.5], [0, 0]], [[0.4, 0.5], [0.7, 1]]])
    matrices = np.array(list(np.ndindex(2, 2, 2, 2))).reshape(-1, 2, 2)
    draws = run.sample_batch(
        lambda key, sets: processes.feature_paintbox(key, 2, sets), 5000, intervals
    )
    log_values = run.map_batch(
        lambda z: processes.feature_paintbox_log_prob(z, intervals), matrices
    )
    assert_enumeration(run, draws, matrices, log_values)
    assert np.exp(log_values[-1]) == pytest.approx(0.1**2, rel=run.tolerance)
