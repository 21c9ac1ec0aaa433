import jax
import numpy as np
import numpyro
import pytest
from numpyro import distributions as dist
from numpyro.diagnostics import effective_sample_size
from scipy import integrate, special, stats

from benchmarks.reference.enumeration import enumerate_partitions
from dpjax import processes
from tests.processes import (
    MAX_STANDARD_ERRORS,
    assert_distribution,
    assert_enumeration,
    parametrize_precision,
)

pytestmark = parametrize_precision
ALPHAS, DISCOUNTS = np.array([[0.5], [3.0]]), np.array([0.0, 0.3, 0.6])


def test_stick_breaking_broadcasts_and_its_first_weight_is_beta(run):
    def sample_and_evaluate(key, alphas):
        distribution = processes.StickBreaking(1, alphas, DISCOUNTS)
        weights = distribution.sample(key, (2000,))
        assert (distribution.batch_shape, distribution.event_shape) == ((2, 3), (2,))
        return weights, distribution.log_prob(weights), distribution.support(weights)

    weights, density, supported = run(sample_and_evaluate, np.zeros(2, np.uint32), ALPHAS)
    assert weights.shape == (2000, 2, 3, 2) and supported.all()
    for i, j in np.ndindex(2, 3):
        shapes = np.array([1 - DISCOUNTS[j], ALPHAS[i, 0] + DISCOUNTS[j]])
        assert_distribution(weights[:, i, j, 0], stats.beta(*shapes))
        expected = np.log(weights[:, i, j]) @ (shapes - 1) - special.betaln(*shapes)
        assert density[:, i, j] == pytest.approx(expected, abs=run.tolerance)


def test_restaurant_sums_to_one_over_all_labelings_and_passes_through_jit(run):
    labelings = np.array(list(np.ndindex(3, 3, 3)))

    def sample_and_evaluate(key, distribution):
        return distribution.expand((5000, 2)).sample(key), distribution.log_prob(labelings[:, None])

    with jax.enable_x64(run.x64):
        distribution = processes.ChineseRestaurant(
            3, np.array([-0.2, 2.0]), 0.4, validate_args=False
        )
    draws, log_values = run(sample_and_evaluate, np.zeros(2, np.uint32), distribution)
    assert np.isfinite(log_values).sum() == 2 * len(enumerate_partitions(3))
    for case in (0, 1):
        assert_enumeration(run, draws[:, case], labelings, log_values[:, case])


def assert_chain_mean(chains, expected):
    error = chains.std() / effective_sample_size(chains) ** 0.5
    assert abs(chains.mean() - expected) < MAX_STANDARD_ERRORS * error < 0.15 * expected


@pytest.mark.long
def test_nuts_recovers_exact_posteriors_with_both_distributions(run):
    counts, labels = np.array([9, 4, 0, 2]), np.array([0, 0, 1, 0, 2, 1, 0, 3, 0, 0])

    def model():
        weights = numpyro.sample("weights", processes.StickBreaking(3, 2.0, 0.25))
        numpyro.sample("counts", dist.Multinomial(15, weights), obs=counts)
        alpha = numpyro.sample("alpha", dist.Gamma(2.0, 1.0))
        discount = numpyro.sample("discount", dist.Uniform())
        with numpyro.plate("restaurants", 2):
            distribution = processes.ChineseRestaurant(10, alpha, discount)
            numpyro.sample("labels", distribution, obs=np.stack([labels, labels]))

    with jax.enable_x64(run.x64):
        options = {"num_chains": 2, "chain_method": "vectorized", "progress_bar": False}
        mcmc = numpyro.infer.MCMC(
            numpyro.infer.NUTS(model), num_warmup=500, num_samples=3000, **options
        )
        mcmc.run(jax.random.key(0))
        draws = jax.tree.map(np.asarray, mcmc.get_samples(group_by_chain=True))
    assert_chain_mean(draws["weights"][..., 0], 9.75 / 18)
    assert_chain_mean(draws["weights"][..., 1], 8.25 / 18 * 4.75 / 9.25)

    def posterior(d, a):
        seats = special.poch(1 - d, 5) * (1 - d) / special.poch(a + 1, 9)
        return a * np.exp(-a) * (1e4 * (a + d) * (a + 2 * d) * (a + 3 * d) * seats) ** 2

    moments = [lambda d, a: 1, lambda d, a: a, lambda d, a: d]
    total, alpha, discount = (
        integrate.dblquad(lambda d, a, f=f: f(d, a) * posterior(d, a), 0, 40, 0, 1)[0]
        for f in moments
    )
    assert_chain_mean(draws["alpha"], alpha / total)
    assert_chain_mean(draws["discount"], discount / total)
