"""The hierarchy of a ``Posterior``: its default level, ``cut`` and outlier scores."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy.cluster.hierarchy import is_valid_linkage
from sklearn.datasets import load_iris, load_wine, make_circles
from sklearn.metrics import adjusted_rand_score

import dpjax
from dpjax.families import Gaussian
from tests.fits import FRAME, PENGUINS, SAVED, fitted, own_rows
from tests.marks import long_but

# Data with the shape of FRAME share its compiled functions.
ROW_COUNT = len(FRAME)
CENTERS = np.array([[0, 0], [8, 0], [0, 8]])
TRUTH = np.arange(ROW_COUNT) % 3


def simulate_blobs(centers=CENTERS):
    return np.random.default_rng(0).normal(size=(ROW_COUNT, 2)) + centers[TRUTH]


@cache
def fit_rings():
    x, truth = make_circles(ROW_COUNT, noise=0.02, factor=0.4, random_state=0)
    return dpjax.fit(x, method="vi"), truth


def test_two_rings_are_two_clusters_of_many_components():
    post, truth = fit_rings()
    assert post.component_labels.max() > 8 and adjusted_rand_score(truth, post.labels) == 1
    assert post.split_support[-1] > 0.99 and post.certainty.min() > 0.99
    np.testing.assert_array_equal(post.predict(post.data), post.labels)
    np.testing.assert_allclose(post.coclustering(), truth[:, None] == truth, atol=0.01)
    assert post.credible_ball().radius < 0.01


def test_a_curved_band_is_one_cluster():
    rng = np.random.default_rng(0)
    angle = rng.uniform(0, np.pi, ROW_COUNT)
    x = np.c_[np.cos(angle), np.sin(angle)] + 0.05 * rng.normal(size=(ROW_COUNT, 2))
    post = dpjax.fit(x, method="vi")
    assert post.component_labels.max() >= 2 and len(post.clusters) == 1


def test_overlapping_gaussians_stay_apart_beside_a_distant_one():
    post = dpjax.fit(simulate_blobs(np.array([[0, 0], [4, 0], [60, 0]])), method="vi")
    assert len(post.clusters) == 3


@pytest.mark.long
@pytest.mark.parametrize("name", ["iris", "wine", "penguins"])
def test_real_groups_that_overlap_are_not_merged(name):
    penguins = PENGUINS.dropna().filter(regex="_mm|_g")
    x = {"iris": load_iris().data, "wine": load_wine().data, "penguins": penguins}[name]
    post = dpjax.fit(x, method="vi")
    assert len(post.clusters) >= 3
    assert adjusted_rand_score(post.component_labels, post.labels) > 0.9


def test_merge_and_cluster_count_select_the_level():
    components = fitted("vi").component_labels
    assert len(fitted("vi").clusters) == 2 and components.max() == 2
    for options in [{"merge": False}, {"family": Gaussian()}, {"cluster_count": 3}]:
        np.testing.assert_array_equal(dpjax.fit(FRAME, method="vi", **options).labels, components)
    assert len(dpjax.fit(FRAME, method="vi", family=Gaussian(), merge=True).clusters) == 2
    with pytest.warns(UserWarning, match="cluster_count=9 exceeds the 3 components"):
        assert len(dpjax.fit(FRAME, method="vi", cluster_count=9).clusters) == 3
    mixture = dpjax.DPMixture(cluster_count=1, random_state=0).fit(FRAME)
    np.testing.assert_allclose(mixture.means_[0], FRAME.mean(), rtol=0.01)


@pytest.mark.long
def test_the_level_applies_to_fit_many_and_partial_fit():
    posts = dpjax.fit_many([FRAME, FRAME[:140]], method="vi", cluster_count=1)
    assert [len(post.clusters) for post in posts] == [1, 1]
    mixture = dpjax.DPMixture(cluster_count=1, random_state=0).partial_fit(FRAME[:140])
    assert mixture.partial_fit(FRAME[140:]).n_components_ == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"merge": "no"}, "merge must be True, False or None, not 'no'"),
        ({"cluster_count": 0}, "cluster_count must be a whole number"),
        ({"cluster_count": True}, "cluster_count must be a whole number"),
        ({"cluster_count": 2, "merge": False}, "cannot be used with merge=False"),
    ],
)
def test_an_invalid_level_is_an_input_error(options, message):
    with pytest.raises(dpjax.InputError, match=message):
        dpjax.fit(FRAME, **options)


def test_cut_sums_the_components_and_keeps_the_density(tmp_path):
    post, _ = fit_rings()
    leaves, before = post.cut(len(post.hierarchy) + 1), post.labels.copy()
    np.testing.assert_array_equal(leaves.labels, post.component_labels)
    result = post.cut(5)
    membership = pd.crosstab(post.component_labels, result.labels).to_numpy() > 0
    assert membership.sum(1).max() == 1 and len(result.clusters) == 5
    np.testing.assert_allclose(
        result.predict_proba(post.data, novel=False),
        leaves.predict_proba(post.data, novel=False) @ membership,
        atol=1e-6,
    )
    np.testing.assert_array_equal(result.clusters.size, leaves.clusters.size @ membership)
    np.testing.assert_array_equal(result.log_density(post.data), post.log_density(post.data))
    assert (result.certainty >= leaves.certainty - 1e-12).all()
    np.testing.assert_array_equal(post.labels, before)

    result.save(tmp_path / "cut.nc")
    loaded = dpjax.load(tmp_path / "cut.nc")
    for name in ("labels", "component_labels", "certainty", "hierarchy", "split_support"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(result, name))
    np.testing.assert_array_equal(loaded.cut().labels, before)
    with pytest.raises(dpjax.InputError, match=r"cluster_count=99 exceeds the \d+ components"):
        post.cut(99)


@pytest.mark.parametrize(
    "name", long_but(["slice", "velocity"], ["slice", "velocity", "mixed", "sparse", "custom"])
)
def test_every_family_has_a_hierarchy_and_saved_results_keep_their_labels(name):
    post = dpjax.load(SAVED / f"{name}-1.nc")
    np.testing.assert_array_equal(post.labels, post.component_labels)
    assert is_valid_linkage(post.hierarchy) and post.split_support[-1] > 0.9
    # The galaxies have two outlying groups, and a main group that may have two modes.
    assert len(post.cut().clusters) in {"velocity": (3, 4), "sparse": (3,)}.get(name, (2,))
    assert not post.cut(1).predict(own_rows(post), novel=False).any()
    assert np.mean(post.outlier_scores > 0.5) < 0.1


def test_scattered_outliers_have_high_scores_and_add_at_most_one_cluster():
    x, rng = simulate_blobs(), np.random.default_rng(1)
    angle, radius = rng.uniform(0, 2 * np.pi, 20), rng.uniform(15, 300, 20)
    x[:20] = (radius * [np.cos(angle), np.sin(angle)]).T
    post = dpjax.fit(x, method="vi")
    assert len(post.clusters) <= 4 and adjusted_rand_score(TRUTH[20:], post.labels[20:]) > 0.98
    assert post.outlier_scores[:20].min() > 0.5 > post.outlier_scores[20:].max()
    np.testing.assert_array_equal(post.score_outliers([[0, 0], [-500, 900]]).round(), [0, 1])


@pytest.mark.long
def test_a_streamed_result_follows_the_level(tmp_path):
    x, truth = make_circles(3000, noise=0.04, factor=0.4, random_state=0)
    np.save(path := tmp_path / "rings.npy", x)
    post = dpjax.fit(dpjax.stream_file(path), method="vi")
    assert adjusted_rand_score(truth, post.labels) == 1 and post.certainty.min() > 0.99
    result = post.cut(4)
    result.save(tmp_path / "cut.nc")
    loaded = dpjax.load(tmp_path / "cut.nc")
    loaded.write_labels(tmp_path / "labels.csv")
    written = pd.read_csv(tmp_path / "labels.csv")
    np.testing.assert_array_equal(written.cluster, result.labels)
    np.testing.assert_array_equal(written.component, post.component_labels)
    np.testing.assert_array_equal(np.bincount(written.cluster), loaded.clusters.size)
    np.testing.assert_allclose(written.outlier_score, post.outlier_scores, atol=1e-4)
    assert post.coclustering(np.flatnonzero(truth)[:20]).min() > 0.99
    means = post.describe({"ring": truth})["ring"]
    assert sorted(means) == [0, 0.5, 1]
    dpjax.plot.report(loaded, tmp_path / "report.html")
    assert "4 clusters" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.long
def test_streamed_labels_agree_with_predict_on_a_rare_category(tmp_path):
    rng, truth = np.random.default_rng(0), np.arange(3000) % 2
    frame = pd.DataFrame({"x": rng.normal(5 * truth), "kind": rng.choice(["a", "b"], 3000)})
    frame.loc[:3, ["x", "kind"]] = [[0, "rare"], [-1, "rare"], [0.5, "rare"], [4.5, "rare"]]
    frame.to_parquet(path := tmp_path / "rows.parquet")
    post = dpjax.fit(dpjax.stream_file(path), method="vi")
    np.testing.assert_array_equal(post.labels[:4], post.predict(frame[:4], novel=False))
    np.testing.assert_array_equal(np.bincount(post.labels), post.clusters.size)
    expected = post.predict_proba(frame[:4], novel=False).max(1)
    np.testing.assert_allclose(post.certainty[:4], expected, atol=0.01)
