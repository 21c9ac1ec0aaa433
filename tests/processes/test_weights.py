import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from dpjax import processes
from dpjax.processes.special import compute_log_rising_factorial, invert_exponential_integral
from tests.processes import (
    assert_distribution,
    assert_mean,
    assert_same_distribution,
    parametrize_precision,
)

GOLOMB_DICKMAN = 0.6243299885


def compute_stick_fractions(weights):
    """The sticks v_k of weights in stick order."""
    return weights / (1 - np.cumsum(weights, axis=1) + weights)


@parametrize_precision
def test_sticks_are_beta_have_their_density_and_are_unchanged_by_size_biasing(run):
    def sample_once(key, alpha, discount):
        first, second = jax.random.split(key)
        weights = processes.stick_breaking(first, 200, alpha, discount)
        order = processes.size_biased_permutation(second, weights.log_weights)
        head = processes.Weights(weights.log_weights[:3], jax.nn.logsumexp(weights.joined()[3:]))
        return weights, order, processes.stick_breaking_log_prob(head, alpha, discount)

    (log_values, log_remainder), order, density = run.sample_batch(sample_once, 2000, 3.0, 0.2)
    weights, distributions = np.exp(log_values), [stats.beta(0.8, 3 + 0.2 * k) for k in (1, 2, 3)]
    assert weights.sum(1) + np.exp(log_remainder) == pytest.approx(1, abs=run.tolerance)
    sticks = compute_stick_fractions(weights[:, :3])
    biased = compute_stick_fractions(np.take_along_axis(weights, order[:, :3], 1))
    for k, distribution in enumerate(distributions):
        assert_distribution(sticks[:, k], distribution)
        assert_distribution(biased[:, k], distribution)
    assert (order[:, 0] != 0).mean() > 0.5
    jacobian = np.log(sticks / weights[:, :3]).sum(1)
    expected = (
        sum(distribution.logpdf(sticks[:, k]) for k, distribution in enumerate(distributions))
        + jacobian
    )
    assert density == pytest.approx(expected, abs=50 * run.tolerance)


@parametrize_precision
def test_remainder_keeps_its_distribution_at_extreme_concentrations_and_stops_at_tolerance(run):
    alphas, tolerances = np.array([1e-3, 1e8, 2.0]), np.array([0, 0, 1e-3])

    def sample_once(key, alphas, tolerances):
        return jax.vmap(lambda a, t: processes.stick_breaking(key, 50, a, tolerance=t))(
            alphas, tolerances
        )

    log_values, log_remainder = run.sample_batch(sample_once, 2000, alphas, tolerances)
    for case in (0, 1):
        assert_distribution(-log_remainder[:, case] * alphas[case], stats.gamma(50))
    # -log(remainder) is a Poisson process of rate α, stopped on passing -log(tolerance).
    assert_mean(np.isfinite(log_values[:, 2]).sum(1), 1 + 2 * np.log(1e3))
    assert_distribution(np.log(1e-3) - log_remainder[:, 2], stats.expon(scale=1 / 2))


@parametrize_precision
def test_ranked_weights_are_sorted_gem_and_give_gem_when_size_biased(run):
    alphas = np.array([1.0, 4.0, 300.0, 0.01])

    def sample_once(key, alphas):
        first, second = jax.random.split(key)
        ranked = jax.vmap(lambda alpha: processes.poisson_dirichlet(first, 60, alpha))(alphas)
        return ranked, processes.size_biased_permutation(second, ranked.log_weights[1])

    (log_values, log_remainder), order = run.sample_batch(sample_once, 500, alphas)
    assert np.isfinite(log_values).all() and (np.diff(log_values) <= 0).all()
    assert_mean(np.exp(log_values[:, 0, 0]), GOLOMB_DICKMAN)
    for sticks in compute_stick_fractions(
        np.exp(np.take_along_axis(log_values[:, 1], order[:, :3], 1))
    ).T:
        assert_distribution(sticks, stats.beta(1, 4))
    # At α = 300 the 60 largest leave most of the mass, so this tests the remainder.
    sticks = np.random.default_rng(1).beta(1, 300, (1000, 2500))
    gem = -np.sort(-sticks * np.cumprod(1 - sticks, axis=1) / (1 - sticks))
    assert_same_distribution(np.exp(log_values[:, 2, 0]), gem[:, 0])
    assert_same_distribution(np.exp(log_remainder[:, 2]), 1 - gem[:, :60].sum(1))


@parametrize_precision
def test_special_functions_keep_their_precision(run):
    y, x = np.geomspace(1e-15, 300, 400), np.geomspace(1e-3, 1e12, 400)

    def compute(y, x):
        return invert_exponential_integral(y), compute_log_rising_factorial(x, jnp.float32(3))

    log_roots, rising = run(compute, y, x)
    assert special.exp1(np.exp(log_roots)) == pytest.approx(y, rel=run.tolerance, abs=0)
    assert rising == pytest.approx(np.log(x * (x + 1) * (x + 2)), abs=run.tolerance)


@pytest.mark.parametrize(("alpha", "discount"), [(2, 0), (2, 1e-7), (0.1, 0), (-0.2, 0.4)])
def test_truncation_level_is_the_minimum_that_meets_the_bound(alpha, discount):
    level = processes.truncation_level(1e-2, alpha, discount, rows=50)
    rests = alpha + discount * np.arange(1, level + 1)
    missed = 50 * np.cumprod(rests / (rests + 1 - discount))
    assert missed[-1] <= 1e-2 < missed[-2]
