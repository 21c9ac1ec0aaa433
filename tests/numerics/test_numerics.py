import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry2x32_p
from scipy import special, stats

from benchmarks.reference.known_cases import Z_LIMIT
from dpjax.families import missing_values
from dpjax.kernels.row_pass.rows import sample_categorical
from dpjax.numerics import linalg, segments, stirling
from dpjax.numerics.random_sources import StreamRandomSource
from dpjax.numerics.streams import RandomStream, convert_to_uniform, standard_normal, threefry
from dpjax.processes.sticks import log_stick_weights, sample_sticks

DRAW_COUNT = 200_000


def create_random_source(key):
    return StreamRandomSource(RandomStream.from_key(key))


sample_log_gamma = jax.jit(lambda key, shape: create_random_source(key).log_gamma(shape))


def test_threefry_matches_jax():
    keys_and_counters = np.random.default_rng(0).integers(2**32, size=(4, 100), dtype=np.uint32)
    np.testing.assert_array_equal(
        threefry(*keys_and_counters), threefry2x32_p.bind(*map(jnp.asarray, keys_and_counters))
    )


def test_extreme_bits_stay_finite():
    bits = jnp.array([0, 2**32 - 1], jnp.uint32)
    assert 0 < convert_to_uniform(bits)[0] < convert_to_uniform(bits)[1] < 1
    low, high = standard_normal(bits)
    assert -6 < low == -high < -5


@pytest.mark.parametrize("shape", [0.05, 0.5, 1.0, 2.5, 40.0, 1e7])
def test_gamma_variates_follow_the_gamma_distribution(shape, float64):
    draws = np.exp(np.asarray(sample_log_gamma(jax.random.key(0), jnp.full(DRAW_COUNT, shape))))
    assert stats.kstest(draws, stats.gamma(shape).cdf).pvalue > 1e-4


def test_variates_keep_their_values_when_the_capacity_grows():
    shapes = jnp.linspace(0.1, 5, 96).reshape(48, 2)
    key = jax.random.key(1)
    np.testing.assert_allclose(
        sample_log_gamma(key, shapes)[:8], sample_log_gamma(key, shapes[:8]), rtol=1e-5
    )


@pytest.mark.parametrize("shapes", [(1, 1e-3), (1, 0.1), (1e6, 1)])
def test_float32_sticks_never_reach_one(shapes):
    sticks = np.asarray(
        sample_sticks(
            create_random_source(jax.random.key(2)), jnp.full((DRAW_COUNT, 2), jnp.array(shapes))
        )
    )
    log_complements = sticks[:, 1].astype(float)
    expected = special.digamma(shapes[1]) - special.digamma(sum(shapes))
    assert (
        abs(log_complements.mean() - expected) < Z_LIMIT * log_complements.std() / DRAW_COUNT**0.5
    )
    weights, remainder = log_stick_weights(sticks.reshape(-1, 50, 2))
    assert np.isfinite(remainder).all()
    np.testing.assert_allclose(np.exp(weights).sum(1) + np.exp(remainder), 1, rtol=1e-5)


@pytest.mark.parametrize("capacity", [5, 120])
def test_sample_categorical_follows_the_weights_and_skips_zeros(capacity):
    weights = np.zeros(capacity, np.float32)
    weights[[1, 3]] = 1, 3
    uniform = np.linspace(0, 1, 4001, dtype=np.float32)
    labels = jax.jit(sample_categorical)(np.tile(weights[:, None], 4001), uniform)
    assert np.bincount(labels).tolist() == [0, 1000, 0, 3001]


@pytest.mark.parametrize("size", [1, 2, 5])
def test_inverse_cholesky_factor_matches_numpy(size, float64):
    root = np.random.default_rng(3).normal(size=(2, 3, size, 2 * size))
    matrices = root @ root.mT
    expected = np.linalg.inv(np.linalg.cholesky(matrices))
    for actual in (
        linalg.invert_cholesky_factor(matrices),
        jax.jit(jax.vmap(linalg.invert_cholesky_factor))(matrices),
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-10)


@pytest.mark.parametrize("name", ["gammaln", "digamma"])
def test_stirling_series_agree_with_scipy(name, float64):
    x = np.r_[np.geomspace(1e-200, 1e200, 401), np.linspace(0.01, 30, 3000)]
    actual = getattr(stirling, name)(jnp.asarray(x))
    np.testing.assert_allclose(actual, getattr(special, name)(x), rtol=1e-14, atol=3e-14)


def test_implementations_of_sum_by_label_agree(float64):
    rng, capacity = np.random.default_rng(0), 8
    x, labels = rng.normal(size=(3, 4096)), rng.integers(capacity + 1, size=4096).astype(np.int32)
    labels[labels == 3] = 4
    expected = (labels == np.arange(capacity)[:, None]) @ (x**2).T
    for implementation in (
        segments.sum_by_scatter,
        segments.sum_by_product,
        segments.sum_by_sorting,
    ):
        actual = jax.jit(implementation, static_argnums=(0, 3))(jnp.square, x, labels, capacity)
        np.testing.assert_allclose(actual, expected)


@pytest.mark.parametrize(("few", "by_pattern"), [(0, False), (2, False), (0, True)])
def test_missing_value_integrals_and_moments_match_closed_forms(few, by_pattern, float64):
    rng, column_count, capacity, row_count = np.random.default_rng(0), 5, 3, 40
    root, linear = (
        rng.normal(size=(capacity, column_count, 9)),
        rng.normal(size=(capacity, column_count)),
    )
    precision, responsibilities = root @ root.mT, rng.random((capacity, row_count))
    x = rng.normal(size=(column_count, row_count))
    x[rng.random(x.shape) < np.linspace(0, 1, row_count)] = np.nan
    volume, first, second = np.zeros((capacity, row_count)), 0 * linear, 0 * precision
    for k, row in np.ndindex(capacity, row_count):
        is_missing, observed = np.isnan(x[:, row]), np.nan_to_num(x[:, row])
        covariance, filled = np.zeros((column_count, column_count)), observed.copy()
        covariance[np.ix_(is_missing, is_missing)] = block = np.linalg.inv(
            precision[k][np.ix_(is_missing, is_missing)]
        )
        slope = linear[k] - precision[k] @ observed
        filled += covariance @ slope
        volume[k, row] = (slope @ covariance @ slope + np.linalg.slogdet(2 * np.pi * block)[1]) / 2
        first[k] += responsibilities[k, row] * (filled - observed)
        second[k] += responsibilities[k, row] * (
            np.outer(filled, filled) + covariance - np.outer(observed, observed)
        )

    @jax.jit
    def compute_moments(linear, precision, x):
        plan = missing_values.Plan(column_count, few, by_pattern)
        value, pullback = jax.vjp(
            lambda h, p: missing_values.compute_log_volume(h, p, x, plan), linear, precision
        )
        by_linear, by_precision = pullback(responsibilities)
        return value, by_linear, -by_precision - by_precision.mT

    for actual, expected in zip(
        compute_moments(linear, precision, x), (volume, first, second), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-10)
