"""The IBP sampler and ELBO, checked against exact enumeration and by Geweke's test."""

from itertools import combinations_with_replacement, product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import dpjax
from benchmarks.reference.known_cases import Z_LIMIT
from dpjax.kernels.row_pass.rows import Model, Rows
from dpjax.latent_features import fitting
from dpjax.latent_features.mcmc_kernel import IBPSampler, unpack_assignments
from dpjax.latent_features.model import LinearGaussianIBP
from dpjax.processes import indian_buffet, indian_buffet_log_prob
from tests.marks import long_but

X = np.array([[1.9, -0.4], [1.5, 1.1], [-0.2, 1.3]])
FIXED = {"alpha": 0.8, "noise": 0.5, "feature_scale": 1.2}
MAX_FEATURE_COUNT = 14


def enumerate_classes(n, max_feature_count):
    """The non-empty columns, and how often each is in each left-ordered class."""
    columns = np.array(list(product([0, 1], repeat=n))[1:])
    chosen = np.array(
        list(combinations_with_replacement(range(len(columns) + 1), max_feature_count))
    )
    return columns, (chosen[..., None] == np.arange(len(columns))).sum(1)


def compute_log_prior(columns, copies, alpha):
    n, m = columns.shape[1], columns.sum(1)
    return stats.poisson.logpmf(copies, alpha * special.beta(m, n - m + 1)).sum(1)


def enumerate_posterior(x, max_feature_count, alpha, noise, feature_scale, offset_scale=0.0):
    """Each class's K, Z Zᵀ and log p(x, class); and a bound on log p(x, K > most)."""
    (n, d), (columns, copies) = x.shape, enumerate_classes(len(x), max_feature_count)
    shared = np.einsum("ch,hi,hj->cij", copies, columns, columns)
    covariance = noise**2 * np.eye(n) + feature_scale**2 * shared + offset_scale**2
    squares = (np.linalg.inv(covariance) * (x @ x.T)).sum((1, 2))
    log_joint = -(d * np.linalg.slogdet(2 * np.pi * covariance)[1] + squares) / 2
    tail = stats.poisson.logsf(max_feature_count, alpha * (1 / np.arange(1, n + 1)).sum())
    # No class's covariance is smaller than the empty one's.
    tail -= d / 2 * np.linalg.slogdet(2 * np.pi * (noise**2 * np.eye(n) + offset_scale**2))[1]
    return copies.sum(1), shared, log_joint + compute_log_prior(columns, copies, alpha), tail


def center_rows(x, offset):
    """The rows about the offset's prior mean, and its prior's scale."""
    if offset is not None:
        return x - offset, 0.0
    x = x - np.median(x, 0)
    return x, 30 * np.sqrt(np.mean(x**2))


def test_the_enumerated_prior_is_the_ibp(float64):
    columns, copies = enumerate_classes(3, 4)
    for counts, expected in list(zip(copies, compute_log_prior(columns, copies, 0.8), strict=True))[
        :300:60
    ]:
        z = np.zeros((3, 4), int)
        z[:, : counts.sum()] = columns.repeat(counts, 0).T
        assert indian_buffet_log_prob(z, 0.8) == pytest.approx(expected)


@pytest.mark.parametrize("offset", long_but([None], [None, 0.0]))
def test_the_sampler_matches_enumeration(offset, monkeypatch):
    recorded_states, matching = [], fitting.FeatureMatching
    monkeypatch.setattr(
        fitting, "FeatureMatching", lambda *args: recorded_states.append(args[1]) or matching(*args)
    )
    post = dpjax.fit_features(X, offset=offset, chains=64, warmup=100, draws=400, **FIXED)
    x, offset_scale = center_rows(X, offset)
    count, shared, log_joint, tail = enumerate_posterior(
        x, MAX_FEATURE_COUNT, **FIXED, offset_scale=offset_scale
    )
    assert tail - special.logsumexp(log_joint) < np.log(1e-5)

    def compute_test_functions(count, shared):
        pairs = shared[..., *np.triu_indices(3)]
        events = [count[..., None] == np.arange(6), pairs == 0, pairs == 1]
        return np.concatenate([*events, pairs, count[..., None]], -1)

    z = np.unpackbits(recorded_states[0].labels[:, :, 0, :, :3], -2, bitorder="little")[
        :, :, 1:
    ].astype(int)
    assert (z.any(-1).sum(-1) == post.num_features).all()
    actual = compute_test_functions(post.num_features, z.swapaxes(-1, -2) @ z).mean(1)
    expected = special.softmax(log_joint) @ compute_test_functions(count, shared)
    errors = (actual.mean(0) - expected)[expected > 0.02] / actual.std(0, ddof=1)[expected > 0.02]
    assert abs(errors).max() * np.sqrt(len(actual)) < Z_LIMIT
    assert (post.noise == pytest.approx(0.5)) and post.assignments.shape == (3, len(post.features))


ROW_COUNT, COLUMN_COUNT, CAPACITY = 5, 2, 24
IBP = LinearGaussianIBP(
    np.ones(3), np.ones(3, bool), np.array([6.0, 4, 4]), np.array([6.0, 2, 4]), 0.7
)
KERNEL = IBPSampler()


def create_rows(x):
    """Two tiles, the second with padding."""
    return Rows(jnp.pad(x, [(0, 3), (0, 0)], "edge").reshape(2, 4, -1).swapaxes(1, 2), ROW_COUNT)


def get_assignments(state):
    return jnp.concatenate([unpack_assignments(tile) for tile in state.labels], 1)[1:, :ROW_COUNT]


@jax.jit
def run_sweeps(keys, z, hyper, x, ibp, moves):
    def run_sweep(key, z, hyper, x):
        model, rows = Model(ibp, None), create_rows(x)
        state = KERNEL.init(key, model, rows, z, CAPACITY)._replace(alpha=hyper)
        state, info = KERNEL.step(key, state, model, rows, moves)
        recounted = KERNEL.init(key, model, rows, get_assignments(state), CAPACITY).stats
        return (
            get_assignments(state),
            state.alpha,
            info.overflow,
            abs(recounted - state.stats).max(),
        )

    return jax.vmap(run_sweep)(keys, z, hyper, x)


def compute_geweke_error(ibp, moves, replicates=4000):
    """Replicates start from the joint distribution, and alternate sweeps with fresh data. The
    largest drift of a function's mean, in standard errors of independent paired differences."""
    rng, keys = np.random.default_rng(0), jax.random.split(jax.random.key(0), (9, replicates))
    hyper = rng.gamma(IBP.shape, 1 / IBP.rate, (replicates, 3))
    z, overflow = jax.jit(
        jax.vmap(lambda k, a: indian_buffet(k, ROW_COUNT, a, capacity=CAPACITY - 1))
    )(keys[0], hyper[:, 0])
    z = np.asarray(z).swapaxes(1, 2)

    def draw_rows():
        values = (
            rng.normal(size=(replicates, CAPACITY - 1, COLUMN_COUNT))
            / hyper[:, 2, None, None] ** 0.5
        )
        noise = (
            rng.normal(size=(replicates, ROW_COUNT, COLUMN_COUNT)) / hyper[:, 1, None, None] ** 0.5
        )
        offset = rng.normal(0, IBP.offset_scale, (replicates, 1, COLUMN_COUNT))
        return z.swapaxes(1, 2) @ values + noise + offset

    def compute_test_functions(x):
        sizes, differing = z.sum(2), (z[:, :, 0] != z[:, :, 4]).sum(1)
        count, distance = (sizes > 0).sum(1), np.log(((x[:, 0] - x[:, 4]) ** 2).sum(1))
        by_size = (sizes[..., None] == np.arange(1, ROW_COUNT + 1)).sum(1)
        mixed = count * hyper[:, 0], differing * distance, distance * np.log(hyper[:, 1])
        logs = np.log(hyper)
        return np.column_stack(
            [count, count**2, by_size, z.sum(1), differing, logs, logs**2, *mixed]
        )

    before = compute_test_functions(draw_rows())
    for sweep_keys in keys[1:]:
        assert not overflow.any()
        x = draw_rows()
        z, hyper, overflow, drift = map(np.asarray, run_sweeps(sweep_keys, z, hyper, x, ibp, moves))
        assert drift.max() < 1e-9
    change = compute_test_functions(x) - before
    return np.max(abs(change.mean(0)) / change.std(0) * np.sqrt(replicates))


@pytest.mark.long
@pytest.mark.parametrize("moves", [0, 6])
def test_geweke(moves, float64):
    assert compute_geweke_error(IBP, moves) < Z_LIMIT


@pytest.mark.long
def test_geweke_detects_an_injected_error(float64):
    assert compute_geweke_error(IBP._replace(offset_scale=0.35), 0) > Z_LIMIT


@pytest.mark.long
def test_an_overflowing_sweep_is_replayed_with_the_same_random_numbers(float64):
    model = Model(IBP._replace(start=np.array([3.0, 1, 1]), learned=np.zeros(3, bool)), None)
    rows = create_rows(np.random.default_rng(0).normal(size=(ROW_COUNT, COLUMN_COUNT)))
    step = jax.jit(lambda key, state: KERNEL.step(key, state, model, rows, 2))
    state, replays = KERNEL.init(None, model, rows, np.zeros((0, ROW_COUNT)), 8), 0
    for key in jax.random.split(jax.random.key(0), 300):
        large, info = step(key, KERNEL.grow(state, 32))
        assert not info.overflow
        small, info = step(key, state)
        replays += bool(info.overflow)
        expected = state if info.overflow else large
        for actual_leaf, expected_leaf in zip(
            KERNEL.grow(small, 32), KERNEL.grow(expected, 32), strict=True
        ):
            assert expected_leaf is None or np.allclose(actual_leaf, expected_leaf, 1e-9, 1e-9)
        state = small
    assert 20 < replays < 280


@pytest.mark.long
def test_the_driver_grows_until_the_features_fit():
    """With features of negligible scale, their number has its prior: Poisson(α H_n)."""
    post = dpjax.fit_features(X, alpha=7.0, noise=1.0, feature_scale=1e-3, chains=16, draws=200)
    means = post.num_features.mean(1)
    assert abs(means.mean() - 7 * 11 / 6) < Z_LIMIT * means.std(ddof=1) / 4
    assert post.num_features.max() > 16


@pytest.mark.parametrize("offset", [None, 0.0])
def test_the_elbo_is_below_the_evidence(offset):
    post = dpjax.fit_features(X, method="vi", offset=offset, **FIXED)
    x, offset_scale = center_rows(X, offset)
    evidence = special.logsumexp(enumerate_posterior(x, 8, **FIXED, offset_scale=offset_scale)[2])
    assert post.elbo[-1] < evidence and (np.diff(post.elbo) >= 0).all()


def simulate_low_noise_rows():
    rng = np.random.default_rng(0)
    return np.array([[1, 0], [1, 1], [0, 1]]) @ rng.normal(size=(2, 40)) + rng.normal(
        0, 0.1, (3, 40)
    )


def test_the_elbo_is_tight_where_one_matrix_has_all_the_weight():
    """The gap is log 2, because q covers one of the two orderings of the features."""
    x, options = simulate_low_noise_rows(), {"alpha": 0.8, "noise": 0.1, "feature_scale": 1.0}
    post = dpjax.fit_features(x, method="vi", offset=0, **options)
    log_joint = enumerate_posterior(x, 8, **options)[2]
    assert post.elbo[-1] == pytest.approx(log_joint.max() - np.log(2), abs=1e-3)
    assert post.elbo[-1] < special.logsumexp(log_joint)


def test_the_elbo_is_below_the_evidence_when_all_is_learned():
    """α is integrated out exactly, and the two precisions on a grid of their logarithms."""
    x, (columns, copies) = simulate_low_noise_rows(), enumerate_classes(3, 4)
    post, scale = dpjax.fit_features(x, method="vi", offset=0), np.sqrt(np.mean(x**2))
    count, total = copies.sum(1), 11 / 6
    prior = compute_log_prior(columns, copies, 1.0) + total
    prior += special.gammaln(count + 1) - (count + 1) * np.log(1 + total)
    sizes, axes = np.linalg.eigh(np.einsum("ch,hi,hj->cij", copies, columns, columns))
    squares = ((axes.swapaxes(1, 2) @ x / scale) ** 2).sum(2)
    step, terms = 0.1, []
    precisions = np.exp(np.arange(-3, 8, step))
    log_features = stats.gamma.logpdf(precisions, 1) + np.log(precisions * step)
    for precision in precisions:
        variance = 1 / precision + sizes / precisions[:, None, None]
        likelihood = -(40 * np.log(2 * np.pi * variance) + squares / variance).sum(2) / 2
        log_noise = stats.gamma.logpdf(precision, 0.01, scale=1e4) + np.log(precision * step)
        terms.append(likelihood + prior + log_features[:, None] + log_noise)
    by_class = special.logsumexp(terms, (0, 1)) - x.size * np.log(scale)
    assert post.elbo[-1] < special.logsumexp(by_class)
    # q(σ) counts all three rows as evidence, where the two features leave one.
    assert post.elbo[-1] == pytest.approx(by_class.max() - np.log(2) - np.log(3) / 2, abs=0.05)
