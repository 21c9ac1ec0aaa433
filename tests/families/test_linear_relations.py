"""Columns that are linear combinations of others in some or most of the rows."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score, homogeneity_score

import dpjax
from dpjax.data.table import convert_to_table
from dpjax.families import DiagonalGaussian, Gaussian
from tests.marks import long_but


def create_related_columns(row_count, parent_count, exception_count):
    """Two clusters, and a last column that is a linear combination except in the first rows."""
    rng, labels = np.random.default_rng(0), np.arange(row_count) % 2
    parents = rng.normal(20 + 10 * labels[:, None], size=(row_count, parent_count))
    combination = parents @ np.arange(1.0, parent_count + 1)
    combination[:exception_count] *= rng.uniform(0.9, 0.98, exception_count)
    return np.column_stack([parents, combination]), labels


def measure_resolution(rows, family=None):
    return (family or Gaussian()).compute_scaling(convert_to_table(rows)).resolution


@pytest.mark.parametrize(
    ("row_count", "parent_count", "exception_count"),
    [(60, 1, 1), (60, 1, 9), (300, 2, 3), (300, 12, 30), (100_000, 3, 2), (100_000, 3, 5000)],
)
def test_only_the_dependent_column_has_a_coarse_resolution(
    row_count, parent_count, exception_count
):
    rows, _ = create_related_columns(row_count, parent_count, exception_count)
    resolution = measure_resolution(rows) / rows[exception_count:][::2].std(0)
    assert ((resolution[:-1] > 0) & (resolution[:-1] < 1e-4)).all()
    assert 0.05 < resolution[-1] < 0.5


def test_resolution_follows_units_and_ignores_missing_values_and_outliers():
    rows, _ = create_related_columns(300, 2, 3)
    expected, factors = measure_resolution(rows), np.array([1e-4, 1, 1e5])
    np.testing.assert_allclose(measure_resolution((rows + 100) * factors), expected * factors)
    rows[10:20, 0], rows[20], rows[21, 2] = np.nan, -9999, 1e6
    np.testing.assert_allclose(measure_resolution(rows), expected, rtol=0.2)


def test_two_relations_with_different_exceptions_are_both_detected():
    rows, _ = create_related_columns(300, 2, 5)
    rows = np.column_stack([rows, rows[:, 0] + (np.arange(300) >= 295)])
    assert (measure_resolution(rows) > 0.05).tolist() == [False, False, True, True]


def test_high_correlation_is_not_an_exact_relation():
    rng = np.random.default_rng(0)
    distant_clusters = rng.normal(1e5 * (np.arange(600) % 20)[:, None], size=(600, 2))
    assert (measure_resolution(distant_clusters) < 1e-3).all()
    noisy_copy = rng.normal(size=(600, 1)) + 1e-3 * rng.normal(size=(600, 2))
    assert (measure_resolution(noisy_copy) < 1e-4).all()


@pytest.mark.parametrize("family", [Gaussian(scale_matrix=1.0), DiagonalGaussian()])
def test_a_fixed_scale_or_a_diagonal_covariance_needs_no_resolution(family):
    assert not measure_resolution(create_related_columns(60, 1, 3)[0], family).any()


@pytest.mark.parametrize("method", ["vi", "slice", *long_but([], ["collapsed", "blocked"])])
def test_nearly_identical_columns_fit(method):
    rows, labels = create_related_columns(300, 1, 3)
    posterior = dpjax.fit(rows, method=method)
    assert len(posterior.columns) == 2 and posterior.converged
    assert homogeneity_score(labels, posterior.component_labels) == pytest.approx(1)
    assert adjusted_rand_score(labels[3:], posterior.labels[3:]) >= 0.98
    # Three standard errors of a standard deviation from 150 rows.
    deviations = posterior.clusters.parameters["sd"].value[:2]
    np.testing.assert_allclose(deviations, 1, rtol=3 / np.sqrt(300))


@pytest.mark.long
@pytest.mark.parametrize("method", ["vi", "slice"])
@pytest.mark.parametrize(
    ("row_count", "parent_count", "exception_count"),
    [(300, 4, 3), (300, 1, 150), (50_000, 2, 3)],
    ids=["five columns", "half of the rows", "many rows"],
)
def test_linear_relations_with_exceptions_fit(method, row_count, parent_count, exception_count):
    rows, labels = create_related_columns(row_count, parent_count, exception_count)
    fitted_labels = dpjax.fit(rows, method=method).labels
    assert adjusted_rand_score(labels[exception_count:], fitted_labels[exception_count:]) >= 0.98
