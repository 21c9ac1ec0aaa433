"""The public behavior of ``fit_features``."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from matplotlib.figure import Figure

import dpjax
from benchmarks.reference.patterns import PATTERNS, generate_images, has_recovered_patterns
from dpjax.data.table import convert_to_table
from dpjax.kernels.mcmc.sweep import SamplerState
from dpjax.latent_features import fitting
from dpjax.latent_features.coordinate_ascent import RowSubsample
from dpjax.latent_features.matching import FeatureMatching
from dpjax.latent_features.mcmc_kernel import pack_assignments
from dpjax.latent_features.model import LinearGaussianIBP, compute_row_stats
from dpjax.latent_features.search import FeatureSearch
from dpjax.runtime.dataset import Dataset
from dpjax.runtime.progress import Progress
from dpjax.runtime.threads import use_engine_settings
from tests.marks import long_but

X, Z = generate_images(500, 0)
METHODS = long_but(["vi"], ["vi", "slice"])


def is_recovered(post, z, patterns=PATTERNS):
    return has_recovered_patterns(post.features, post.assignments, z, patterns)


def fit_single_restart(x, **options):
    return dpjax.fit_features(x, method="vi", chains=1, **options)


@pytest.fixture(scope="module", params=METHODS)
def post(request):
    return dpjax.fit_features(X, method=request.param)


def test_the_patterns_and_the_noise_are_found(post):
    assert is_recovered(post, Z) and post.converged
    assert abs(post.noise.mean() - 0.5) < 4.5 * 0.5 / np.sqrt(2 * X.size)
    assert np.std(X - post.offset - post.assignments @ post.features) == pytest.approx(0.5, 0.03)
    assert (np.diff(post.probabilities.sum(0)) <= 0).all()


@pytest.mark.long
@pytest.mark.parametrize("method", ["vi", "slice"])
def test_nine_fits_in_ten_recover_the_patterns(method):
    datasets = [generate_images(500, seed) for seed in range(1, 11)]
    assert sum(is_recovered(dpjax.fit_features(x, method=method), z) for x, z in datasets) >= 9


@pytest.mark.long
@pytest.mark.parametrize("options", [{"method": "vi"}, {"chains": 2, "warmup": 8, "draws": 16}])
def test_a_feature_of_eight_rows_is_found_among_forty_thousand(options):
    (x, z), rare = generate_images(40_000, 0), np.arange(40_000) % 5000 == 0
    pattern = 2.0 * (np.arange(36) % 3 == 0)
    post = dpjax.fit_features(x + rare[:, None] * pattern, **options)
    assert has_recovered_patterns(post.features[:4], post.assignments[:, :4], z)
    assert (post.assignments[:, 4] == rare).all()


def test_moves_escape_from_sums_and_differences():
    """The search starts from patterns 0 + 1, 0 - 1 and so on, and cannot use unmixing."""

    class SearchWithoutUnmixing(FeatureSearch):
        def propose_unmixing(self):
            return iter([])

    table = convert_to_table(X)
    scaling = fitting.compute_feature_scaling(table, None, learn_noise=True)
    data = Dataset(table.values, scaling, jax.devices()[0])
    ibp = fitting.bind_feature_model(data, fitting.ALPHA_PRIOR, None, None, learn_offset=True)
    search = SearchWithoutUnmixing(ibp, np.random.default_rng([0, 0]), Progress(False))
    a, b, c, d = Z.T
    z = np.array([a & b, a & ~b, ~a & b, c | d, c & d, c & ~d], float)
    with use_engine_settings(data.device):
        search.initialize_fit(RowSubsample(data, len(X)), z, ibp.start)
        assert len(search.fit.counts) == 7
        search.search_moves(use_all_moves=True)
    estimate = fitting.summarize_search(search, draws=200)
    assert is_recovered(fitting.build_feature_posterior("vi", estimate, data, table, True), Z)


def test_the_fit_is_equivariant_to_scale_and_shift():
    original, transformed = fit_single_restart(X), fit_single_restart(1e-6 * X + 3)
    assert np.allclose(transformed.features, 1e-6 * original.features, 0, 1e-9)
    assert np.allclose(transformed.offset, 1e-6 * original.offset + 3, 0, 1e-9)
    assert transformed.elbo[-1] == pytest.approx(
        original.elbo[-1] - X.size * np.log(1e-6), abs=0.05
    )


@pytest.mark.parametrize("offset", [None, 0])
def test_a_common_feature_is_not_reported_as_its_complement(offset):
    x, z = generate_images(500, 1, probability=0.8)
    assert is_recovered(fit_single_restart(x, offset=offset), z)


def test_a_nonconstant_offset_is_not_a_feature():
    offset, (x, z) = (
        np.random.default_rng(0).normal(0, 100, 36),
        generate_images(500, 1, probability=0.25),
    )
    post = fit_single_restart(x + offset)
    assert is_recovered(post, z) and abs(post.offset - offset).max() < 0.25


@pytest.mark.parametrize("method", METHODS)
def test_noise_has_no_features(method, tmp_path):
    post = dpjax.fit_features(np.random.default_rng(0).normal(size=X.shape), method=method)
    post.save(tmp_path / "none.nc")
    post = dpjax.load(tmp_path / "none.nc")
    assert post.features.shape == (0, 36) and post.predict(X).shape == (500, 0)
    assert "0 features" in repr(post)


def test_rows_without_noise_and_constant_columns():
    x, z = generate_images(500, 0, noise=0)
    post = fit_single_restart(x + 2)
    assert (
        is_recovered(post, z) and post.noise.max() < 1e-3 and np.allclose(post.offset, 2, 0, 1e-3)
    )


def test_an_extreme_outlier_gets_a_feature_or_a_warning():
    x = X.copy()
    x[3, 4] = 9999
    post = fit_single_restart(x)
    assert has_recovered_patterns(
        post.features[:4], post.assignments[:, :4], Z
    ) and "extreme values" not in repr(post)
    x[3, 4] = 99999999
    assert "extreme values" in repr(fit_single_restart(x))


def test_predict_assigns_new_rows(post):
    x, z = generate_images(500, 1)
    assert has_recovered_patterns(post.features, post.predict(x), z)
    assert abs(post.predict_proba(X) - post.probabilities).mean() < 0.005
    with pytest.raises(dpjax.InputError, match="35 columns"):
        post.predict(x[:, 1:])
    with pytest.raises(dpjax.InputError, match="missing"):
        post.predict(x * np.nan)


def test_save_and_load_round_trip(post, tmp_path):
    post.save(tmp_path / "features.nc")
    loaded = dpjax.load(tmp_path / "features.nc")
    assert json.dumps(loaded.summary()) == json.dumps(post.summary())
    assert (loaded.predict_proba(X) == post.predict_proba(X)).all()
    tree = loaded.to_datatree()
    assert (tree["posterior"]["noise"] == post.noise).all()
    assert (tree["features"]["values"] == post.features).all()


def test_column_names_are_matched_and_escaped():
    frame = pd.DataFrame(X, columns=[f"<b>{j}" for j in range(36)])
    post = fit_single_restart(frame)
    assert (post.predict(frame.iloc[:, ::-1]) == post.predict(X)).all()
    assert "<b>" in repr(post) and "<b>" not in post._repr_html_()
    assert not dpjax.plot.features(post, axes=Figure().subplots(4))[0].images


def test_the_plot_shows_features_as_images(post):
    axes = dpjax.plot.features(post, axes=Figure().subplots(4))
    dark = axes[0].images[0].get_array()[..., 0] < 150
    assert (dark.ravel() == (post.features[0] > 0.5)).all()
    with pytest.raises(dpjax.InputError, match="36 pixels"):
        dpjax.plot.features(post, (5, 7))


def test_matching_ignores_order_and_sign_and_detects_disagreement():
    def match_chains(*chains):
        z = np.zeros((len(chains), 8, 500))
        z[:, 0], z[:, 1:5] = 1, np.swapaxes(chains, 1, 2)
        stats = np.array([[compute_row_stats(chain_z, chain_z, X.T)] for chain_z in z])
        labels = np.array([[[pack_assignments(chain_z)]] for chain_z in z])
        hyper = np.full((len(z), 1, 3), 4.0)
        return FeatureMatching(
            LinearGaussianIBP(*np.ones((4, 3)), 2.0), SamplerState(labels, stats, None, hyper)
        )

    same = match_chains(Z, Z[:, ::-1], Z ^ [True, False, True, False])
    values, probabilities, presence = same.compute_means(500)
    assert (
        same.chains_agree
        and (presence == 1).all()
        and has_recovered_patterns(values, probabilities.T, Z)
    )
    assert not match_chains(Z, Z & [True, True, True, False]).chains_agree


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.where(np.eye(500, 36, -3), np.nan, X), {}, "column '0', data row 3 .* is missing"),
        (X * np.inf, {}, "finite"),
        (X[:1], {}, "do not vary"),
        (X[:1], {"offset": 0}, "do not vary"),
        (X[:0], {}, "no rows"),
        (X.reshape(-1, 6, 6), {}, r"shape \(n,\) or \(n, d\)"),
        (scipy.sparse.csr_array(X), {}, "toarray"),
        ({"a": ["x", "y"], "b": [1, 2]}, {}, "'a' holds text"),
        (X, {"method": "walker"}, "'slice' or 'vi'"),
        (X, {"method": "vi", "warmup": 5}, "for the sampler"),
        (X, {"chains": 0}, "chains"),
        (X, {"noise": 0}, "noise"),
        (X, {"feature_scale": "1"}, "feature_scale"),
        (X, {"alpha": -1}, "alpha"),
        (X, {"offset": [0, 1]}, r"shape \(36,\)"),
        (X, {"offset": np.nan}, "offset"),
        (X, {"offset": False}, "offset"),
        (X, {"device": "abacus"}, "device"),
    ],
)
def test_bad_input(x, options, message):
    with pytest.raises(dpjax.InputError, match=message):
        dpjax.fit_features(x, **options)


@pytest.mark.long
def test_too_many_features_raise_an_error():
    with pytest.raises(dpjax.InputError, match="more than 254 features"):
        fit_single_restart(np.random.default_rng(0).normal(size=(300, 300)), noise=0.01)
