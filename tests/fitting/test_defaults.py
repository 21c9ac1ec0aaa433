"""Difficult inputs under default settings."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from sklearn.metrics import adjusted_rand_score

import dpjax

pytestmark = pytest.mark.parametrize("method", ["auto", "vi"])

TRUTH = np.repeat([0, 1, 2], 100)
X = np.random.default_rng(0).normal(size=(300, 2)) + np.array([[0, 0], [8, 0], [0, 8]])[TRUTH]


def count_major_clusters(labels):
    """Count the clusters, without the smallest ones that together hold at most 2% of the rows."""
    sizes = np.sort(np.bincount(labels))
    return int((np.cumsum(sizes) > 0.02 * len(labels)).sum())


def assert_labels_of_x(labels):
    assert adjusted_rand_score(TRUTH, labels[:300]) >= 0.98


def simulate_lattice(columns, rows):
    centres = 10 * np.indices((columns, rows)).reshape(2, -1).T
    truth = np.repeat(np.arange(len(centres)), 40)
    return centres[truth] + np.random.default_rng(1).normal(size=(len(truth), 2)), truth


@pytest.mark.long_by_sampler
def test_one_gaussian_in_twenty_dimensions(method):
    x = np.random.default_rng(2).normal(size=(300, 20))
    assert count_major_clusters(dpjax.fit(x, method=method).labels) == 1


@pytest.mark.parametrize("shape", [(5, 5), pytest.param((20, 10), marks=pytest.mark.long)])
@pytest.mark.long_by_sampler
def test_lattice(method, shape):
    x, truth = simulate_lattice(*shape)
    labels = dpjax.fit(x, method=method).labels
    assert (np.bincount(labels) >= 20).sum() == truth.max() + 1
    assert adjusted_rand_score(truth, labels) >= 0.98


@pytest.mark.parametrize(
    "x", [X, X * 1e-4, X * [1e4, 1], X + 1e8], ids=["X", "small", "column", "shifted"]
)
def test_units_do_not_matter(method, x):
    post = dpjax.fit(x, method=method)
    assert_labels_of_x(post.labels)
    assert post.converged


@pytest.mark.long
def test_shifted_data_with_diagonal_covariance(method):
    assert_labels_of_x(
        dpjax.fit(X + 1e8, method=method, family=dpjax.families.DiagonalGaussian()).labels
    )


def test_an_extreme_outlier_is_a_singleton(method):
    labels = dpjax.fit(np.vstack([X, [-9999, -9999]]), method=method).labels
    assert_labels_of_x(labels)
    assert (labels == labels[-1]).sum() == 1


@pytest.mark.long_by_sampler
def test_random_binary_columns_do_not_split_clusters(method):
    coins = np.random.default_rng(3).integers(2, size=300)
    labels = dpjax.fit(np.column_stack([X, coins]), method=method).labels
    assert count_major_clusters(labels) == 3
    assert_labels_of_x(labels)


@pytest.mark.parametrize(
    ("extra", "reason"), [(np.full(300, 7.0), "constant"), (X.sum(1), "combination of 'a', 'b'")]
)
def test_a_redundant_column_is_excluded_and_reported(method, extra, reason):
    frame = pd.DataFrame(np.column_stack([X, extra]) * 1e6, columns=["a", "b", "extra"])
    post = dpjax.fit(frame, method=method)
    assert_labels_of_x(post.labels)
    assert reason in post.summary()["left_out"]["extra"]
    assert "Left out 'extra'" in str(post.summary())
    assert np.isfinite(post.log_density(post.sample(5))).all()


@pytest.mark.long
def test_counts_give_no_spikes_and_their_type_does_not_matter(method):
    counts = np.random.default_rng(4).poisson(3, 500)
    values = np.arange(1, 6.0)
    plain = dpjax.fit(counts, method=method, column_types="real")
    between = (plain.log_density(values - 0.5) + plain.log_density(values + 0.5)) / 2
    assert np.max(plain.log_density(values) - between) < np.log(1.5)
    # With the detected type, the density of an integer is its probability.
    post, expected = dpjax.fit(counts, method=method), scipy.stats.poisson.pmf(values, 3)
    assert count_major_clusters(post.labels) == 1
    errors = np.exp(post.log_density(values)) - expected
    assert (abs(errors) < 4.5 * np.sqrt(expected / len(counts))).all()
    as_floats = dpjax.fit(counts.astype(float), method=method)
    np.testing.assert_array_equal(as_floats.log_density(values), post.log_density(values))


@pytest.mark.long
def test_five_tight_rows_far_from_five_thousand(method):
    rng = np.random.default_rng(5)
    x = np.vstack([rng.normal(size=(5000, 2)), 50 + 0.5 * rng.normal(size=(5, 2))])
    post = dpjax.fit(x, method=method, draws=500)
    cluster = post.labels[-1]
    assert np.flatnonzero(post.labels == cluster).tolist() == list(range(5000, 5005))
    # Five rows leave a standard deviation uncertain by a factor of two.
    assert (post.clusters.parameters["sd"].value[cluster] < 2 * 0.5).all()


@pytest.mark.long
def test_five_rows_ten_times_tighter_than_the_rest_have_their_own_width(method):
    rng = np.random.default_rng(5)
    x = np.vstack([rng.normal(size=(5000, 2)), 50 + 0.1 * rng.normal(size=(5, 2))])
    post = dpjax.fit(x, method=method, draws=500)
    cluster = post.labels[-1]
    assert np.flatnonzero(post.labels == cluster).tolist() == list(range(5000, 5005))
    value, lower, upper = (part[cluster] for part in post.clusters.parameters["sd"])
    assert (value < 0.3).all()
    assert ((lower < 0.1) & (upper > 0.1)).all()
    near, far = post.log_density([[50, 50], [50.7, 50.7]])
    assert near - far > 5


@pytest.mark.long_by_sampler
def test_old_faithful_has_two_clusters(method):
    assert len(dpjax.fit(dpjax.datasets.path("faithful"), method=method).clusters) == 2


@pytest.mark.long_by_sampler
def test_tight_distant_clusters_have_the_right_variances(method):
    y = np.random.default_rng(6).normal(size=(3, 160)) + np.array([[0], [6], [1e5]])
    post = dpjax.fit(y.ravel(), method=method)
    assert count_major_clusters(post.labels) == 3
    found = post.clusters.parameters
    order = found["mean"].value[:3, 0].argsort()
    # Three standard errors of a standard deviation from 160 rows.
    np.testing.assert_allclose(found["sd"].value[order, 0], y.std(1), rtol=3 / np.sqrt(320))


@pytest.mark.long
def test_more_columns_than_rows(method):
    train, held_out = np.random.default_rng(7).normal(size=(2, 30, 50))
    true = -(held_out**2 + np.log(2 * np.pi)).sum(1).mean() / 2
    assert dpjax.fit(train, method=method).log_density(held_out).mean() > true - 0.5 * 50


@pytest.mark.long_by_sampler
def test_two_rows_fit_and_their_density_and_that_of_twenty_sum_to_one(method):
    # Equal steps in asinh reach the prior predictive's far tails.
    t, step = np.linspace(-25, 25, 20001, retstep=True)
    for y in [np.array([1.0, 2.5]), np.random.default_rng(8).normal(size=20)]:
        density = np.exp(dpjax.fit(y, method=method).log_density(np.sinh(t)))
        assert density @ np.cosh(t) * step == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("x", "cause"), [([[1.0, 2.0]], "only one row"), ([[1.0, 2.0]] * 9, "All rows are equal")]
)
def test_constant_data_are_reported(method, x, cause):
    with pytest.raises(dpjax.InputError, match=cause):
        dpjax.fit(x, method=method)
