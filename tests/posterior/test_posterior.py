"""The members of Posterior, and the behavior of the MCMC driver."""

import json
import time

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import adjusted_rand_score

import dpjax
from benchmarks.reference.known_cases import CASES, Z_LIMIT, get_exact_posterior
from dpjax.inference.mcmc.draw_store import DrawStore
from dpjax.kernels.mcmc.sweep import SamplerState
from dpjax.runtime import scoring
from dpjax.runtime.threads import map_in_threads
from tests.fitting.test_defaults import TRUTH, X

FRAME = pd.DataFrame(X * [1, 100] + [0, 5000], columns=["a", "b"])
SHORT_RUN = {"warmup": 10, "draws": 30}


@pytest.fixture(scope="module", params=["slice", "vi"])
def posterior(request):
    return dpjax.fit(FRAME, method=request.param, draws=300)


def test_clusters_are_aligned_with_labels_in_the_datas_units(posterior):
    clusters = posterior.clusters
    assert (np.diff(clusters.size) <= 0).all()
    for k in range(3):
        rows = FRAME[posterior.labels == k]
        for name, expected in {
            "mean": rows.mean(),
            "sd": rows.std(),
            "covariance": rows.cov(),
        }.items():
            _, lower, upper = clusters.parameters[name]
            assert ((lower[k] < expected) & (expected < upper[k])).to_numpy().all()
        assert clusters.weight.lower[k] < len(rows) / 300 < clusters.weight.upper[k]


def test_draws_describe_their_partitions(posterior):
    draws = posterior.draws
    assert draws.weights.shape[:2] == posterior.num_clusters.shape == posterior.alpha.shape
    np.testing.assert_allclose(draws.weights.sum(-1) + draws.remainder, 1)
    assert len(np.unique(draws.partitions[-1, -1])) == posterior.num_clusters[-1, -1]
    row_means = draws.atoms["mean"][-1, -1][draws.partitions[-1, -1]]
    assert np.sqrt((((FRAME - row_means) / [1, 100]) ** 2).mean().mean()) < 1.2


def test_predictions_match_labels_and_outliers_get_no_cluster(posterior):
    probabilities = posterior.predict_proba(FRAME[["b", "a"]])
    assert probabilities.shape == (300, len(posterior.clusters) + 1)
    np.testing.assert_allclose(probabilities.sum(1), 1)
    assert (posterior.predict(FRAME) == probabilities.argmax(1)).all()
    assert (posterior.predict(FRAME) == posterior.labels).mean() >= 0.98
    assert posterior.predict([[1e4, 0], [1e30, 0]]).tolist() == [-1, -1]


def test_float32_chunks_give_the_same_log_density(posterior, monkeypatch):
    x = np.vstack([posterior.sample(3000), [1e30, 0]])
    expected = posterior.log_density(x)
    monkeypatch.setattr(scoring, "MAX_FLOAT64_OPERATIONS", 0)
    monkeypatch.setattr(scoring, "CHUNK_VALUES", 3 * 1024)
    np.testing.assert_allclose(posterior.log_density(x), expected, atol=3e-3)


def test_the_density_integrates_to_one_and_samples_follow_it(posterior):
    # The grid spacing increases with distance, so that the grid covers the tails.
    edges = np.sinh(np.linspace(-6, 6, 301)) * 3 + 4
    midpoints, width = (edges[1:] + edges[:-1]) / 2, np.diff(edges)
    grid = np.stack(np.meshgrid(midpoints, midpoints * 100 + 5000, indexing="ij"), -1)
    mass = np.exp(posterior.log_density(grid.reshape(-1, 2))).reshape(300, 300) * np.outer(
        width, 100 * width
    )
    assert mass.sum() == pytest.approx(1, abs=1e-3)
    cdf = np.r_[0, mass.sum(1).cumsum()]
    assert (
        stats.kstest(
            posterior.sample(5000, seed=1)[:, 0], lambda a: np.interp(a, edges, cdf)
        ).pvalue
        > 1e-4
    )


def test_density_band_contains_the_density(posterior):
    x = FRAME.groupby(TRUTH).mean()
    density, (lower, upper), (inner, _) = (
        np.exp(posterior.log_density(x)),
        posterior.density_band(x),
        posterior.density_band(x, 0.5),
    )
    assert ((0.6 * density < lower) & (lower < inner) & (inner < density)).all()
    assert ((density < upper) & (upper < 1.4 * density)).all()


def test_certainty_ball_and_coclustering(posterior):
    assert np.median(posterior.certainty) > 0.9
    assert adjusted_rand_score(TRUTH, posterior.credible_ball(0.5).farthest) > 0.9
    coclustering = posterior.coclustering([0, 1, 100])
    np.testing.assert_allclose(
        coclustering, posterior.coclustering()[np.ix_([0, 1, 100], [0, 1, 100])]
    )
    assert coclustering[0, 1] > 0.8 > 0.05 > coclustering[0, 2]


def test_the_summary_is_json(posterior):
    summary = json.loads(json.dumps(posterior.summary(), allow_nan=False))
    assert summary["columns"] == ["a", "b"]
    assert [cluster["rows"] for cluster in summary["clusters"]] == posterior.clusters.size.tolist()


def test_invalid_arguments_are_named_in_the_error(posterior):
    for call, message in [
        (lambda: posterior.predict(np.zeros((3, 3))), "3 columns"),
        (lambda: posterior.predict(FRAME[["a"]]), "no column 'b'"),
        (lambda: posterior.density_band(FRAME, 90), "level"),
        (lambda: posterior.coclustering([300]), "rows"),
    ]:
        with pytest.raises(dpjax.InputError, match=message):
            call()


def test_the_predictive_is_a_ratio_of_evidences():
    from benchmarks.reference import enumeration

    case, new_row = CASES["plane location"], np.array([[0.0, 0.5]])
    family = case.family
    marginal = enumeration.create_location_marginal(
        family.covariance, family.mean, family.mean_covariance
    )
    joint = enumeration.enumerate_posterior(np.vstack([case.x, new_row]), marginal, 1.0)
    densities = [
        np.exp(
            dpjax.fit(
                case.x,
                chains=1,
                warmup=100,
                draws=1000,
                init=np.zeros(6),
                seed=seed,
                **case.options,
            ).log_density(new_row)[0]
        )
        for seed in range(30)
    ]
    expected = np.exp(joint.log_evidence - get_exact_posterior("plane location").log_evidence)
    assert abs(np.mean(densities) - expected) < Z_LIMIT * np.std(densities, ddof=1) / 30**0.5


def test_seed_determines_the_draws_and_thinning_selects_them():
    def fit_trace(**options):
        return dpjax.fit(X, **SHORT_RUN | options).traces["log_likelihood"]

    np.testing.assert_array_equal(fit_trace(), fit_trace())
    np.testing.assert_array_equal(fit_trace()[:, 2::3], fit_trace(draws=10, thin=3))
    assert len(np.unique(np.r_[fit_trace(), fit_trace(seed=1)][:, -1])) == 8
    assert not jax.config.jax_enable_x64


def test_progress_bar_is_shown_only_on_request(capsys):
    dpjax.fit(X, **SHORT_RUN)
    assert not capsys.readouterr().err
    dpjax.fit(X, progress=True, **SHORT_RUN)
    assert "sampling" in capsys.readouterr().err


def test_adaptive_run_stops_at_max_sweeps_and_reports_it():
    posterior = dpjax.fit(X, max_sweeps=50)
    assert posterior.num_clusters.shape == (4, 50)
    assert not posterior.converged
    assert "max_sweeps" in str(posterior.summary())


def test_chains_in_different_modes_have_not_converged():
    """A quarter-turn maps the data to themselves, and one way of pairing them to the other."""
    arm = np.random.default_rng(0).normal(size=(75, 2)) * 0.3 + [3, 3]
    x = np.concatenate([arm @ np.linalg.matrix_power([[0, 1], [-1, 0]], k) for k in range(4)])
    quarter = np.arange(300) // 75
    modes = np.array([quarter // 2, (quarter + 1) % 4 // 2] * 2)
    # New clusters have negligible prior probability, so the chains agree on every scalar.
    options = {"prior": dpjax.DirichletProcess(1e-9), "method": dpjax.Slice(split_merge_every=0)}
    disagreeing = dpjax.fit(x, init=modes, draws=3000, **options)
    assert not disagreeing.converged
    assert "different clusterings" in disagreeing.diagnostics.problems[0]
    assert dpjax.fit(x, init=modes[0], draws=3000, **options).converged


def test_sampler_promotes_to_float64_automatically():
    y = np.random.default_rng(6).normal(size=(3, 160)) + np.array([[0], [6], [1e5]])
    posterior = dpjax.fit(y.ravel(), init=np.zeros(480), draws=200)
    assert posterior.clusters.parameters["sd"].value[:3] == pytest.approx(1, rel=0.25)


def test_the_store_thins_evenly_within_its_budget():
    store, sweep = DrawStore(storage_interval=3, max_draws=5000, budget=10_000), 0
    while sweep < 5000:
        stored_sweeps = [
            s
            for s in range(sweep + 1, sweep + store.get_max_sweep_count() + 1)
            if s % store.storage_interval == 0
        ]
        sweep += store.get_max_sweep_count()
        alpha = np.array(stored_sweeps, float)[None]
        store.add_blocks(
            [
                [
                    SamplerState(
                        np.zeros((1, len(stored_sweeps), 80), np.uint8),
                        np.zeros((1, len(stored_sweeps), 2, 1)),
                        None,
                        alpha,
                    )
                ]
            ]
        )
    stored_states = store.states()
    assert 5000 < sum(leaf.nbytes for leaf in jax.tree.leaves(stored_states)) <= 10_000
    np.testing.assert_array_equal(
        stored_states.alpha[0], np.arange(store.storage_interval, sweep + 1, store.storage_interval)
    )


def test_an_error_in_one_worker_stops_the_others_and_propagates():
    device, calls = jax.devices("cpu")[0], []

    def process_item(item):
        if item == 0:
            raise ValueError("first")
        for _ in range(200):
            map_in_threads(device, lambda _: calls.append(time.sleep(0.01)), [None])

    with pytest.raises(ValueError, match="first"):
        map_in_threads(device, process_item, range(4))
    assert len(calls) < 200
