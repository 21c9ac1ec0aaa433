"""The ELBO, and the moves that increase it."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn.metrics import adjusted_rand_score

import dpjax
from benchmarks.reference.enumeration import KAPPA_PRIOR, KAPPAS, NEAL, PLANE
from benchmarks.reference.known_cases import CASES, PRIOR_CASES, Z_LIMIT, get_exact_posterior
from benchmarks.reference.synthetic import simulate_gaussian_clusters
from dpjax.inference.vi import executor, merge_moves
from dpjax.kernels.row_pass import scoring
from dpjax.kernels.vi import cavi

FAITHFUL = pd.read_csv(dpjax.datasets.path("faithful"))


def assert_nondecreasing(elbo, roundoff=1e-11):
    assert len(elbo) > 1
    assert np.diff(elbo).min() >= -roundoff * abs(elbo[-1])


@pytest.mark.parametrize(
    "name", ["gaussian", "plane, learned alpha", "default, with ties", "default location"]
)
def test_elbo_rises_and_stays_below_the_evidence(name):
    case = CASES[name]
    for method in [*(dpjax.VI(t, moves=False, max_iter=40, tol=0) for t in (1, 2)), dpjax.VI()]:
        elbo = dpjax.fit(case.x, method=method, **case.options).elbo
        assert_nondecreasing(elbo)
        assert elbo[-1] < get_exact_posterior(name).log_evidence


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in PRIOR_CASES if "Custom" not in name])
def test_elbo_stays_below_the_evidence_under_other_priors(name):
    case = PRIOR_CASES[name]
    for method in (dpjax.VI(4, moves=False, max_iter=40, tol=0), dpjax.VI()):
        elbo = dpjax.fit(case.x, method=method, chains=1, **case.options).elbo
        assert_nondecreasing(elbo)
        assert elbo[-1] < get_exact_posterior(name).log_evidence


def test_elbo_of_one_component_equals_the_exact_log_joint():
    """With q(z) fixed and nothing else learned, q is the exact conditional posterior."""
    case = CASES["gaussian"]
    elbo = dpjax.fit(NEAL, method=dpjax.VI(1, moves=False), **case.options).elbo[-1]
    expected = get_exact_posterior("gaussian")
    # Given one cluster of 9 rows and α = 1, it is on the first stick with probability 9 / 10.
    assert elbo == pytest.approx(expected.log_evidence + np.log(expected.num_clusters[0] * 0.9))


def test_ascent_without_moves_runs_max_iter_iterations_in_float32():
    x, _ = simulate_gaussian_clusters(20_000, 2, 12, seed=0)
    post = dpjax.fit(x, method=dpjax.VI(truncation=16, moves=False, max_iter=30, tol=0), chains=2)
    assert len(post.elbo) == 30
    assert_nondecreasing(post.elbo, roundoff=np.finfo(np.float32).eps)


def test_an_unconverged_elbo_is_reported():
    post = dpjax.fit(FAITHFUL, method=dpjax.VI(truncation=8, moves=False, max_iter=3))
    assert not post.converged
    assert "max_iter" in str(post.summary())


@pytest.mark.long
def test_elbo_agrees_with_monte_carlo(float64):
    """Draws every factor of q, rebuilt from the responsibilities, and averages log p - log q."""
    prior, capacity, draw_count, rng = (
        dpjax.DirichletProcess(dpjax.Gamma(2, 3)),
        3,
        4000,
        np.random.default_rng(0),
    )
    model, rows = dpjax.prepare(PLANE, prior=prior)
    x, step = np.asarray(rows.tiles)[0, :, :6].T, jax.jit(dpjax.VI().step)
    state = dpjax.VI().init(jax.random.key(0), model, rows, np.array([0, 0, 0, 1, 1, 2]), capacity)
    state, info = step(state, model, rows)
    responsibilities = special.softmax(
        np.asarray(info.natural_parameters @ model.family.compute_sufficient_statistics(x.T)),
        axis=0,
    )
    counts, scale = responsibilities.sum(1), np.asarray(state.hyper[0])

    def sample_factor(q, p):
        value = q.rvs(size=draw_count, random_state=rng)
        return value, p(value) - q.logpdf(value)

    def create_gamma(shape, rate):
        return stats.gamma(shape, scale=1 / rate)

    alpha, total = sample_factor(
        create_gamma(2 + capacity, (2 + capacity) / state.alpha), create_gamma(2, 3).logpdf
    )
    psi = np.empty((draw_count, 2))
    for j in range(2):
        psi[:, j], term = sample_factor(
            create_gamma(1 + 2 * capacity, (1 + 2 * capacity) / scale[j]), create_gamma(1, 1).logpdf
        )
        total += term
    for k in range(capacity):
        tail_count = counts[k + 1 :].sum()
        v, term = sample_factor(
            stats.beta(1 + counts[k], state.alpha + tail_count), stats.beta(1, alpha).logpdf
        )
        total += term + counts[k] * np.log(v) + tail_count * np.log1p(-v)
        n, mean = counts[k], responsibilities[k] @ x / counts[k]
        gains = KAPPAS * n / (KAPPAS + n)
        scales = (
            np.diag(scale)
            + (responsibilities[k] * (x - mean).T) @ (x - mean)
            + gains[:, None, None] * np.outer(mean, mean)
        )
        probabilities = special.softmax(
            np.log(KAPPA_PRIOR * gains / n) - (4 + n) / 2 * np.linalg.slogdet(scales)[1]
        )
        for draw, j in enumerate(rng.choice(14, draw_count, p=probabilities)):
            sigma = stats.invwishart.rvs(4 + n, scales[j], random_state=rng)
            center, kappa = n * mean / (KAPPAS[j] + n), KAPPAS[j] + n
            mu = rng.multivariate_normal(center, sigma / kappa)
            total[draw] += (
                np.log(KAPPA_PRIOR[j] / probabilities[j])
                + stats.invwishart.logpdf(sigma, 4, np.diag(psi[draw]))
                - stats.invwishart.logpdf(sigma, 4 + n, scales[j])
                + stats.multivariate_normal.logpdf(mu, cov=sigma / KAPPAS[j])
                - stats.multivariate_normal.logpdf(mu, center, sigma / kappa)
                + responsibilities[k] @ stats.multivariate_normal.logpdf(x, mu, sigma)
                - n * np.trace(np.linalg.solve(sigma, np.diag(model.family.rounding[0]))) / 2
            )
    total += special.entr(responsibilities).sum()
    assert abs(total.mean() - cavi.compute_elbo(state, model)) < Z_LIMIT * total.std() / np.sqrt(
        draw_count
    )
    assert total.std() / np.sqrt(draw_count) < 0.05


def test_a_merge_is_scored_with_its_exact_entropy(float64):
    model, rows = dpjax.prepare(FAITHFUL)
    state = dpjax.VI().init(jax.random.key(0), model, rows, np.arange(272) % 2, 2)
    candidates = np.ones((1, 2), bool)
    state, info = jax.tree.map(np.asarray, jax.jit(dpjax.VI().step)(state, model, rows, candidates))
    merged = merge_moves.apply_merges(state, model, candidates, info.move_statistics, np.zeros(2))
    assert state.entropy > 100
    assert merged.entropy == pytest.approx(0, abs=1e-8)
    assert cavi.compute_elbo(merged, model) > cavi.compute_elbo(state, model)


def test_the_truncation_grows_from_one_and_finds_a_rare_cluster_in_sorted_rows():
    x, expected = simulate_gaussian_clusters(20_000, 10, 12, seed=1, imbalance=300)
    order = np.argsort(expected)
    post = dpjax.fit(x[order], method=dpjax.VI(truncation=1), chains=1)
    assert len(post.clusters) == 12
    assert adjusted_rand_score(expected[order], post.labels) >= 0.99
    assert_nondecreasing(post.elbo, roundoff=np.finfo(np.float32).eps)


def test_draws_from_q_treat_rows_independently():
    model, rows = dpjax.prepare(FAITHFUL)
    tiled_labels = scoring.sample_labels(
        jax.random.key(0), model.family, rows, np.zeros((2, 6)), 200
    )
    labels = np.asarray(tiled_labels)[0, :, :272]
    assert (abs(labels.sum(0) - 100) <= 1).all()
    # Independent draws would err by 0.5 / √200, and rows that moved in step by 0.29.
    agreement = (labels[:, 1:] == labels[:, :-1]).mean(0)
    assert np.median(abs(agreement - 0.5)) < 0.5 / 200**0.5


@pytest.mark.parametrize("centers", [(0, 12, 60), (0, 4, 8)])
def test_one_restart_does_not_fragment_large_clusters(centers):
    y = np.random.default_rng(0).normal(size=(3, 4000)) + np.array(centers)[:, None]
    widths = dpjax.fit(y.ravel(), method="vi", chains=1).clusters.parameters["sd"].value
    # Overlap costs a little of the information in 4,000 rows.
    np.testing.assert_allclose(widths, np.ones((3, 1)), atol=Z_LIMIT / np.sqrt(4000))


@pytest.mark.long
def test_separate_clusters_need_two_passes_over_a_large_table(monkeypatch):
    row_counts, run_batch = [], executor._run_batch

    def record_pass(batch, *arguments):
        result = run_batch(batch, *arguments)
        row_counts.extend([batch[0].row_count] * result.iteration_count.max())
        return result

    monkeypatch.setattr(executor, "_run_batch", record_pass)
    labels = np.arange(1 << 21) % 2
    x = np.random.default_rng(0).normal(12 * labels[:, None], size=(len(labels), 2))
    post = dpjax.fit(x, method="vi")
    assert post.converged and row_counts.count(len(x)) == 2
    assert_nondecreasing(post.elbo, roundoff=np.finfo(np.float32).eps)
    np.testing.assert_array_equal(post.labels, labels ^ post.labels[0])
