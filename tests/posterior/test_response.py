"""Linear response, against the likelihood's curvature and against MCMC."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import dpjax
from dpjax.families import GaussianLocation, Poisson

RNG = np.random.default_rng(0)
OVERLAPPING = RNG.normal(size=3000) + 2.5 * (RNG.random(3000) < 0.4)
PLANE = RNG.normal(size=(2000, 2)) + [2.0, 1.0] * (RNG.random((2000, 1)) < 0.35)
COUNTS = RNG.poisson(np.where(RNG.random((2000, 1)) < 0.35, [6, 3], [3, 2]))
TWO_COMPONENTS = dpjax.FiniteMixture(2, alpha=2.0)


@cache
def fit_overlapping():
    posterior = dpjax.fit(OVERLAPPING, prior=TWO_COMPONENTS, method="vi")
    return posterior, posterior.linear_response()


def test_large_sample_covariance_is_the_inverse_hessian():
    response = fit_overlapping()[1]
    mean, sd = (response.clusters.parameters[name].value[:, 0] for name in ("mean", "sd"))
    estimate, steps = np.array([*mean, *sd, response.clusters.weight.value[0]]), 1e-4 * np.eye(5)

    def compute_log_likelihood(p):
        return np.log(stats.norm.pdf(OVERLAPPING[:, None], p[:2], p[2:4]) @ [p[4], 1 - p[4]]).sum()

    def compute_gradient(p):
        return (
            np.array([compute_log_likelihood(p + h) - compute_log_likelihood(p - h) for h in steps])
            / 2e-4
        )

    covariance = np.linalg.inv(
        [(compute_gradient(estimate - h) - compute_gradient(estimate + h)) / 2e-4 for h in steps]
    )
    # They differ by the prior's fraction of the information, which is about 1%.
    np.testing.assert_allclose(response.covariance("mean")[:, 0, :, 0], covariance[:2, :2], 0.05)
    np.testing.assert_allclose(
        response.covariance("weight", "sd")[0, :, 0], covariance[4, 2:4], 0.05
    )
    np.testing.assert_allclose(response.sd["weight"] ** 2, covariance[4, 4], 0.05)
    _, lower, upper = response.clusters.parameters["mean"]
    np.testing.assert_allclose(upper - lower, 2 * 1.645 * response.sd["mean"], 0.02)


@pytest.mark.long
@pytest.mark.parametrize(
    ("x", "family"),
    [(OVERLAPPING, None), (PLANE, GaussianLocation()), (COUNTS, Poisson())],
    ids=["Gaussian", "shared covariance", "Poisson"],
)
def test_sd_is_within_ten_percent_of_mcmc_where_mean_field_is_too_narrow(x, family):
    response = dpjax.fit(x, prior=TWO_COMPONENTS, family=family, method="vi").linear_response(
        components=True
    )
    options = {"warmup": 500, "draws": 2000, "thin": 10}
    draws = dpjax.fit(x, prior=TWO_COMPONENTS, family=family, method="blocked", **options).draws
    order = draws.atoms["mean"][..., 0].argsort(-1)
    mean = np.take_along_axis(draws.atoms["mean"], order[..., None], 2).std((0, 1))
    weight = np.take_along_axis(draws.weights, order, 2).std((0, 1))
    component_order = response.clusters.parameters["mean"].value[:, 0].argsort()
    np.testing.assert_allclose(response.sd["mean"][component_order], mean, 0.1)
    np.testing.assert_allclose(response.sd["weight"][component_order], weight, 0.1)
    assert (response.mean_field_sd["mean"][component_order, 0] < 0.7 * mean[:, 0]).all()


@pytest.mark.long
def test_separated_clusters_need_no_correction():
    x = PLANE[:300] + 40 * (np.arange(300) % 3 == 0)[:, None]
    response = dpjax.fit(x, prior=dpjax.DirichletProcess(dpjax.Gamma(1, 1)), method="vi")
    response = response.linear_response()
    for name, sd in response.sd.items():
        np.testing.assert_allclose(sd, response.mean_field_sd[name], 1e-3)


@pytest.mark.long
def test_a_fit_at_a_saddle_point_is_optimized_to_a_maximum():
    """The plain algorithm stops here on a saddle, with one of the three clusters split in two."""
    x = np.random.default_rng(0).normal(size=(300, 2)) + np.repeat([[0, 0], [4, 0], [0, 4]], 100, 0)
    response = dpjax.fit(x, method=dpjax.VI(32, moves=False)).linear_response(components=True)
    assert response.clusters.size.sum() == pytest.approx(300, abs=2)
    assert (response.sd["weight"][:3] > response.mean_field_sd["weight"][:3]).all()


def test_a_loaded_result_gives_the_same_covariance(tmp_path):
    posterior, response = fit_overlapping()
    posterior.save(tmp_path / "post.nc")
    loaded_response = dpjax.load(tmp_path / "post.nc").linear_response()
    np.testing.assert_allclose(loaded_response.covariance("mean"), response.covariance("mean"))


def test_unknown_parameters_and_oversized_fits_are_rejected():
    response = fit_overlapping()[1]
    with pytest.raises(dpjax.InputError, match="'center' is not one of 'weight', 'mean'"):
        response.covariance("center")
    wide_counts = np.random.default_rng(0).poisson(3, (8, 2048))
    posterior = dpjax.fit(wide_counts, family=Poisson(), method=dpjax.VI(1, moves=False))
    with pytest.raises(dpjax.InputError, match=r"up to 2,048.* 1 × \d,\d{3}.*'slice'"):
        posterior.linear_response()


def test_mcmc_results_are_rejected():
    with pytest.raises(dpjax.InputError, match="method='vi'"):
        dpjax.load(Path(__file__).parents[1] / "saved" / "slice-1.nc").linear_response()


@pytest.mark.long
def test_missing_gaussian_values_are_rejected():
    x = np.where(np.arange(200).reshape(100, 2) == 7, np.nan, PLANE[:100])
    with pytest.raises(dpjax.InputError, match="missing Gaussian"):
        dpjax.fit(x, method="vi").linear_response()
