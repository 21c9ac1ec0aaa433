import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from dpjax import processes
from tests.processes import (
    assert_distribution,
    assert_mean,
    assert_same_distribution,
    parametrize_precision,
)

pytestmark = parametrize_precision
DATA = np.array([0.1, 0.35, 0.35, 0.9])


@pytest.mark.parametrize(
    "process",
    [
        processes.dirichlet_process,
        pytest.param(processes.ranked_dirichlet_process, marks=pytest.mark.long),
    ],
)
def test_random_measure_follows_the_dirichlet_process(run, process):
    def sample_base(key):
        u = jax.random.uniform(key)
        return {"uniform": u, "bernoulli": u < 0.3, "cauchy": jnp.tan(np.pi * (u - 0.5))}

    def sample_once(key, alpha):
        first, second = jax.random.split(key)
        measure = process(first, 50, alpha, sample_base)
        uniform = measure._replace(atoms=measure.atoms["uniform"])
        means = [
            measure.mean(lambda atom, name=name: atom[name]) for name in ("bernoulli", "cauchy")
        ]
        rows = uniform.sample(second, 2)
        return uniform.cdf(np.array([0.2, 0.7])), *means, uniform.mean(), rows

    cdf, bernoulli, cauchy, mean, rows = run.sample_batch(sample_once, 4000, 2.5)
    # Dirichlet(α 0.2, α 0.5, α 0.3) is these two independent Betas.
    second = (cdf[:, 1] - cdf[:, 0]) / (1 - cdf[:, 0])
    assert_distribution(cdf[:, 0], stats.beta(0.5, 2))
    assert_distribution(second, stats.beta(1.25, 0.75))
    assert_mean(cdf[:, 0] * second, 0.2 * 1.25 / 2)
    assert_distribution(bernoulli, stats.beta(0.75, 1.75))
    assert_distribution(cauchy, stats.cauchy)
    assert_distribution(rows[:, 0], stats.uniform)
    assert_mean(rows[:, 0] == rows[:, 1], 1 / 3.5)
    # P = V δ_Z + (1 - V) P′ in distribution, seen through the mean.
    generator, (mean, other) = np.random.default_rng(1), np.split(mean, 2)
    v, z = generator.beta(1, 2.5, len(mean)), generator.random(len(mean))
    assert_same_distribution(mean, v * z + (1 - v) * other)


def test_posterior_has_its_mean_beta_marginals_and_quantiles(run):
    def sample_once(key, alpha, data):
        measure = processes.dirichlet_process_posterior(key, 40, alpha, jax.random.uniform, data)
        return measure.mean(), measure.cdf(0.35), measure.quantile(0.4), measure.remainder

    mean, cdf, quantile, remainder = run.sample_batch(sample_once, 4000, 2.0, DATA)
    assert_mean(mean, (2 * 0.5 + DATA.sum()) / 6)
    assert_distribution(cdf, stats.beta(0.7 + 3, 1.3 + 1))
    assert_mean(quantile <= 0.3, stats.beta(0.6 + 1, 1.4 + 3).sf(0.4))
    assert remainder.max() < 1e-3


def test_distribution_functions_are_beta_and_their_bands_cover(run):
    x = np.array([0.6, 0.35, 0.05, 0.2, 1.0])

    def sample_once(key, alpha):
        return processes.posterior_cdf(key, x, alpha, lambda x: x, DATA)

    def compute_bands(curves):
        return [processes.cdf_band(curves, 0.8, simultaneous=flag) for flag in (False, True)]

    curves = run.sample_batch(sample_once, 4000, 2.0)
    assert (curves[:, -1] == 1).all()
    curves = curves[:, :-1]
    shapes = 2 * x[:-1] + (x[:-1, None] >= DATA).sum(1)
    for column, shape in zip(curves.T, shapes, strict=True):
        assert_distribution(column, stats.beta(shape, 6 - shape))
    (lower, upper), (low, high) = run(compute_bands, curves)
    assert ((lower <= curves) & (curves <= upper)).mean(0) == pytest.approx(0.8, abs=1e-3)
    assert (curves < lower).mean(0) == pytest.approx(0.1, abs=1e-3)
    assert ((low <= curves) & (curves <= high)).all(1).mean() == pytest.approx(0.8, abs=1e-3)


def test_polya_tree_of_halving_shapes_is_a_dirichlet_process_before_and_after_data(run):
    shapes, data = np.repeat([3.0, 1.5, 0.75], [2, 4, 8]).reshape(-1, 2), np.append(DATA, 1.0)

    def sample_once(key, shapes):
        return processes.polya_tree(key, processes.polya_tree_update(shapes, data))

    masses = np.exp(run.sample_batch(sample_once, 4000, shapes))
    for bin_index, count in enumerate(np.histogram(data, 8, (0, 1))[0]):
        assert_distribution(masses[:, bin_index], stats.beta(0.75 + count, 11 - 0.75 - count))


def test_polya_tree_marginal_is_normalized_and_matches_its_urn(run):
    def density(data):
        return processes.polya_tree_log_marginal(processes.polya_tree_prior(2, 0.5), data)

    pairs = (np.array(list(np.ndindex(4, 4))) + 0.5) / 4
    densities = np.exp(run.map_batch(density, pairs))
    assert densities.mean() == pytest.approx(1, abs=run.tolerance)
    assert densities[0] == pytest.approx(4 * (1.5 / 2) * (3 / 5), abs=run.tolerance)
