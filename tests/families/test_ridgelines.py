"""Heights along the paths between components, against closed forms."""

import numpy as np
import pytest
from scipy.special import rel_entr
from scipy.stats import multivariate_normal

from dpjax.families import Bernoulli, DiagonalGaussian, Gaussian, GaussianLocation
from dpjax.families.columns import bind_table
from dpjax.families.ridgelines import PathPoints

POINTS = PathPoints(np.array([0]), np.array([1]), np.linspace(0, 1, 201)[None])


def compute_heights(groups, family):
    """Fit one component to each array of rows, and return their heights along the path."""
    _, scaling, model = bind_table(np.concatenate(groups), family)
    stats = np.array(
        [model.compute_sufficient_statistics(scaling.standardize(x)).sum(1) for x in groups]
    )
    hyper = model.initialize_hyperparameters(stats)
    expected = model.compute_expected_natural_parameters(hyper, stats)
    return model.compute_log_heights(hyper, stats, POINTS, expected)


@pytest.mark.parametrize("family", [Gaussian(), DiagonalGaussian(), GaussianLocation()], ids=repr)
def test_equal_gaussians_cross_at_half_their_mahalanobis_distance(family):
    x = np.random.default_rng(0).normal(size=(20_000, 2))
    x = (x - x.mean(0)) @ np.linalg.inv(np.linalg.cholesky(np.cov(x.T))).T * [1, 3]
    heights = compute_heights([x, x + np.array([3, 12])], family)
    np.testing.assert_allclose(heights[:, 100] - heights[0, 0], -(2.5**2) / 2, rtol=0.002)


def test_the_ridgeline_has_the_saddle_of_unequal_gaussians():
    rng = np.random.default_rng(0)
    groups = [rng.normal(size=(20_000, 2)) * [3, 0.5], rng.normal(size=(20_000, 2)) * [0.5, 3] + 6]
    heights = np.logaddexp(*compute_heights(groups, Gaussian()))
    # Any route between the modes crosses the line x + y = c, for each c between them.
    grid = np.stack(np.meshgrid(np.linspace(0, 12, 600), np.linspace(-9, 9, 900)), -1)
    points = grid @ np.array([[1, 1], [1, -1]]) / 2
    parts = [multivariate_normal(x.mean(0), np.cov(x.T)).logpdf(points) for x in groups]
    crossings = np.logaddexp(*parts).max(0)
    assert heights[0] - heights.min() == pytest.approx(crossings[0] - crossings.min(), abs=0.02)


def test_a_discrete_height_is_a_negative_kl_divergence():
    groups = [(np.arange(100_000) < count)[:, None] * 1.0 for count in (10_000, 70_000)]
    p = np.linspace(0.1, 0.7, 201)
    expected = [-rel_entr(p, q) - rel_entr(1 - p, 1 - q) for q in (0.1, 0.7)]
    np.testing.assert_allclose(compute_heights(groups, Bernoulli()), expected, atol=1e-3)
