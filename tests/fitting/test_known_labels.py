"""Known labels: the constrained posterior, class predictions, and every entry point."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special
from sklearn.datasets import make_moons

import dpjax
from benchmarks.reference import enumeration
from benchmarks.reference.known_cases import SAMPLERS, Z_LIMIT
from dpjax.partitions.classes import separate_classes
from tests.fitting.test_weights import FIXED_GAUSSIAN, LOG_MARGINAL, compute_max_z_score
from tests.marks import long_but

# Without the constraint, the neighbors of different classes would mostly share a component.
POINTS, CODES = enumeration.NEAL[1:8], np.array([0, 1, -1, -1, 0, -1, 0])
EXACT_SAMPLERS = SAMPLERS | {
    "all moves": dpjax.Slice(split_merge_every=1, sequential_moves=1, reassignments=1),
    "blocked": dpjax.Blocked(truncation=24),
}
# Class "a" has two blobs, "b" has one, and the fourth has no labels.
BLOBS = np.arange(200) % 4
X = np.random.default_rng(0).normal(size=(200, 2)) + 10 * np.c_[BLOBS % 2, BLOBS // 2]
CLASSES = np.array(["a", "b", -1, "a"], object)[BLOBS]
LABELS = np.where((np.arange(200) < 12) & (BLOBS != 2), CLASSES, None)


@cache
def fit_blobs():
    return dpjax.fit(X, known_labels=LABELS, method="vi")


@cache
def enumerate_constrained_posterior():
    """Return the partitions that join no two classes, and their log joint probabilities."""
    partitions, log_joints = [], []
    for labels in enumeration.enumerate_partitions(len(POINTS)):
        members = [labels == k for k in range(labels.max() + 1)]
        class_counts = [len(set(CODES[rows]) - {-1}) for rows in members]
        if max(class_counts) == 1:
            terms = [LOG_MARGINAL(POINTS[r, None]) + special.gammaln(r.sum()) for r in members]
            partitions.append(labels)
            log_joints.append(sum(terms) - sum(class_counts) * np.log(2))
    return np.array(partitions), np.array(log_joints) - special.gammaln(len(POINTS) + 1)


def list_events(partitions):
    i, j = np.triu_indices(len(POINTS), 1)
    counts = 1 + (np.diff(np.sort(partitions), axis=-1) != 0).sum(-1, keepdims=True)
    return np.concatenate([partitions[..., i] == partitions[..., j], counts == np.arange(8)], -1)


@pytest.mark.parametrize("sampler", long_but([], EXACT_SAMPLERS))
def test_samplers_match_the_enumerated_constrained_posterior(sampler):
    options = {"chains": 128, "warmup": 300, "draws": 200, "init": np.zeros(7)}
    post = dpjax.fit(
        POINTS, known_labels=CODES, family=FIXED_GAUSSIAN, method=EXACT_SAMPLERS[sampler], **options
    )
    draws = post.draws.partitions
    assert (draws[..., CODES == 0] != draws[..., CODES == 1]).all()
    partitions, log_joints = enumerate_constrained_posterior()
    expected = special.softmax(log_joints) @ list_events(partitions)
    assert compute_max_z_score(list_events(draws), expected) < Z_LIMIT


@pytest.mark.long
def test_the_elbo_bounds_the_enumerated_evidence():
    post = dpjax.fit(POINTS, known_labels=CODES, family=FIXED_GAUSSIAN, method="vi")
    log_joints = enumerate_constrained_posterior()[1]
    # A partition with its clusters in stick order has a bound within log 7! of its log joint.
    assert log_joints.max() - special.gammaln(8) < post.elbo[-1] < special.logsumexp(log_joints)
    draws = post.draws.partitions
    assert (draws[..., CODES == 0] != draws[..., CODES == 1]).all()


def test_a_class_has_several_clusters_and_an_unlabeled_cluster_is_discovered():
    post = fit_blobs()
    assert post.classes == ("a", "b") and post.columns == ("0", "1") and len(post.clusters) == 4
    np.testing.assert_array_equal(post.cluster_classes[post.labels], CLASSES)
    np.testing.assert_array_equal(post.predict_class(X), CLASSES)
    assert post.predict_class([[500, 500]]).tolist() == [-1]
    np.testing.assert_allclose(post.predict_class_proba(X).sum(1), 1, atol=1e-6)


def test_no_level_joins_two_classes():
    for cluster_count in (2, 3, 4):
        labels = fit_blobs().cut(cluster_count).labels
        assert not set(labels[LABELS == "a"]) & set(labels[LABELS == "b"])
    with pytest.raises(dpjax.InputError, match="cluster_count=1 is less than the 2 classes"):
        fit_blobs().cut(1)


@pytest.mark.long
def test_the_separated_clusters_of_a_class_merge_before_two_classes():
    x = np.random.default_rng(0).normal(size=(200, 2)) + np.c_[10 * BLOBS, 0 * BLOBS]
    post = dpjax.fit(x, known_labels=np.where(np.arange(200) < 8, BLOBS % 2, -1), method="vi")
    merged = post.cut(2)
    np.testing.assert_array_equal(merged.cluster_classes[merged.labels], BLOBS % 2)


@pytest.mark.long
def test_labels_spread_along_curved_clusters():
    x, y = make_moons(600, noise=0.06, random_state=0)
    post = dpjax.fit(x, known_labels=np.where(np.arange(600) < 6, y, -1), method="vi")
    assert post.component_labels.max() > 2
    assert np.mean(post.predict_class(x) == y) > 0.98


@pytest.mark.long
def test_labels_divide_one_gaussian():
    x = np.random.default_rng(0).normal(size=(600, 2))
    y = (x[:, 0] > 0).astype(int)
    post = dpjax.fit(x, known_labels=np.where(np.arange(600) < 40, y, -1), method="vi")
    assert not set(post.labels[:40][y[:40] == 0]) & set(post.labels[:40][y[:40] == 1])
    assert np.mean(post.predict_class(x) == y) > 0.85


@pytest.mark.long
@pytest.mark.parametrize("kind", ["mixed", "groups", "weights", "auto"])
def test_known_labels_combine_with_other_options(kind):
    frame, options = pd.DataFrame(X, columns=["x", "y"]).assign(k=LABELS), {"method": "vi"}
    if kind == "mixed":
        frame["c"], frame.loc[20::25, "x"] = np.array(list("uvw"))[np.arange(200) % 3], np.nan
    elif kind == "groups":
        options["groups"] = np.arange(200) % 3
    elif kind == "weights":
        options["sample_weight"] = np.arange(200) % 3 / 1.5
    else:
        options = {"warmup": 200, "draws": 200}
    post = dpjax.fit(frame, known_labels="k", **options)
    is_complete = frame["x"].notna().to_numpy()
    np.testing.assert_array_equal(post.predict_class(frame[is_complete]), CLASSES[is_complete])


def test_saved_results_predict_the_same_classes(tmp_path):
    fit_blobs().save(tmp_path / "post.nc")
    actual = dpjax.load(tmp_path / "post.nc").predict_class_proba(X)
    np.testing.assert_allclose(actual, fit_blobs().predict_class_proba(X), atol=1e-9)


def test_a_checkpoint_rejects_other_labels(tmp_path):
    options = {"method": "vi", "checkpoint": tmp_path / "c.npz"}
    dpjax.fit(X, known_labels=LABELS, **options)
    assert (
        dpjax.fit(X, known_labels=LABELS, resume=True, **options).elbo[-1] == fit_blobs().elbo[-1]
    )
    with pytest.raises(dpjax.InputError, match="known_labels"):
        dpjax.fit(X, known_labels=LABELS[::-1], resume=True, **options)


def test_fit_many_and_the_estimator_take_known_labels():
    (post,) = dpjax.fit_many([X], known_labels=[LABELS], method="vi")
    assert post.elbo[-1] == fit_blobs().elbo[-1]
    numbers = np.select([LABELS == "a", LABELS == "b"], [7, 3], np.nan)
    predicted = dpjax.DPMixture(random_state=0).fit(X, known_labels=numbers).predict_class(X)
    np.testing.assert_array_equal(predicted, np.array([7, 3, -1, 7])[BLOBS], strict=True)


def test_a_minority_row_joins_its_most_probable_cluster_of_the_same_class():
    labels, codes = np.array([0, 0, 0, 0, 1, 1]), np.array([0, 0, 1, -1, 1, -1])
    assert separate_classes(labels, codes).tolist() == [0, 0, 2, 0, 1, 1]
    draws = np.array([[0, 0, 1, 0, 1, 1]])
    actual = separate_classes(labels, codes, draws)
    assert actual[2] == actual[4] != actual[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"known_labels": [0, 1]}, r"shape \(200,\), not \(2,\)"),
        ({"known_labels": np.full(200, -1)}, "missing or -1 in every row"),
        ({"known_labels": [[0, 1]] * 200}, "single values"),
        ({"known_labels": "k"}, "no column names"),
        ({"method": "svi"}, "not for 'svi'"),
        ({"method": "nuts"}, "not for 'nuts'"),
        ({"cluster_count": 1}, "less than the 2 classes"),
        ({"prior": dpjax.FiniteMixture(1)}, "at most 1 components"),
        ({"data": sparse.csr_array(abs(X).round())}, "needs dense data"),
    ],
)
def test_invalid_known_labels_are_rejected(options, message):
    with pytest.raises(dpjax.InputError, match=message):
        dpjax.fit(**{"data": X, "known_labels": LABELS} | options)
