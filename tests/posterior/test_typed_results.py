"""The results of a fit with typed columns agree with each other, in the data's units."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import dpjax
from dpjax.plot.marginals import build_density_charts

ROW_COUNT, DRAW_COUNT, Z_LIMIT = 600, 100_000, 4.5


def simulate_table(seed=0, row_count=ROW_COUNT):
    """Simulate one latent Gaussian with correlations of 0.5, seen through five column types."""
    rng = np.random.default_rng(seed)
    z = (rng.normal(size=(row_count, 4)) + rng.normal(size=(row_count, 1))) / np.sqrt(2)
    plan = rng.integers(3, size=row_count)
    return pd.DataFrame(
        {
            "income": np.exp(3 + 0.8 * z[:, 0]),
            "debt": np.exp(z[:, 1]) * (rng.random(row_count) < 0.6),
            "signal": np.minimum(z[:, 2], 0.7),
            "rating": 1.0 + np.digitize(z[:, 3], [-1, -0.3, 0.2, 1]),
            **{f"plan_{code}": (plan == code).astype(float) for code in range(3)},
        }
    )


TABLE = simulate_table()


@cache
def get_posterior():
    return dpjax.fit(TABLE, method="vi")


@cache
def get_draws():
    return pd.DataFrame(get_posterior().sample(DRAW_COUNT), columns=TABLE.columns)


def create_rows(**columns):
    return pd.DataFrame(columns).reindex(columns=TABLE.columns)


def assert_mean_of_draws(draws, expected):
    assert abs(draws.mean() - expected) < Z_LIMIT * draws.std() / np.sqrt(len(draws))


def test_the_summary_names_the_types():
    summary = get_posterior().summary()
    assert summary["column_types"] == {
        "income": "positive (log)",
        "debt": "positive (log), point mass at 0",
        "signal": "censored at 0.7",
        "rating": "ordinal from 1 to 5",
        **dict.fromkeys(TABLE.columns[4:], "one-hot categorical"),
    }
    assert "Type censored at 0.7: 'signal'" in str(summary)
    assert not summary["missing"]
    np.testing.assert_array_equal(get_posterior().data, TABLE)


def test_parameters_are_moments_in_the_units_of_the_data():
    post = get_posterior()
    assert len(post.clusters) == 1
    parameters = {name: estimate.value[0] for name, estimate in post.clusters.parameters.items()}
    errors = TABLE.std().to_numpy() / np.sqrt(ROW_COUNT)
    assert (abs(parameters["mean"] - TABLE.mean()) < Z_LIMIT * errors).all()
    assert parameters["point_masses:debt"] == pytest.approx((TABLE["debt"] == 0).mean(), abs=0.01)
    correlation = parameters["covariance"] / np.outer(parameters["sd"], parameters["sd"])
    expected = TABLE.iloc[:, :4].corr()
    np.testing.assert_allclose(correlation[:4, :4], expected, atol=Z_LIMIT / np.sqrt(ROW_COUNT))
    assert correlation[0, 3] > 0.3


def test_densities_are_the_probabilities_of_the_draws():
    post, draws = get_posterior(), get_draws()
    events = [{"rating": level} for level in range(1, 6)]
    events += [{"debt": 0}, {"signal": 0.7}, {"plan_1": 1}, {"plan_0": 0, "plan_2": 0}]
    events += [{"rating": 5, "signal": 0.7, "debt": 0}]
    rows = pd.DataFrame(events).reindex(columns=TABLE.columns)
    probabilities = np.exp(post.log_density(rows))
    assert probabilities[:5].sum() == pytest.approx(1, abs=0.005)
    for event, probability in zip(events, probabilities, strict=True):
        assert_mean_of_draws((draws[list(event)] == pd.Series(event)).all(axis=1), probability)


def test_a_transformed_density_integrates_to_the_share_of_its_draws():
    grid = np.exp(np.linspace(-6, 1, 400))
    density = np.exp(get_posterior().log_density(create_rows(debt=grid)))
    draws = get_draws()["debt"]
    assert_mean_of_draws((grid[0] < draws) & (draws < grid[-1]), np.trapezoid(density, grid))


@pytest.mark.parametrize("name", ["income", "debt", "signal", "rating"])
def test_conditional_means_and_quantiles_match_conditional_draws(name):
    conditional = get_posterior().conditional(TABLE[:1], name)
    draws = conditional.sample(20_000)[:, 0]
    assert_mean_of_draws(draws, conditional.mean[0])
    levels = np.array([0.1, 0.5, 0.95])
    errors = Z_LIMIT * np.sqrt(levels * (1 - levels) / len(draws))
    quantiles = conditional.quantile(levels)
    assert ((draws < quantiles).mean(1) < levels + errors).all()
    assert ((draws <= quantiles).mean(1) > levels - errors).all()


def test_imputation_keeps_observed_values_and_one_hot_groups():
    rows = create_rows(debt=[0, 2.0, np.nan], plan_0=[0, 1, np.nan], plan_1=[0, np.nan, np.nan])
    for completed in get_posterior().impute(rows), *get_posterior().impute(rows, draws=20):
        pd.testing.assert_frame_equal(completed.where(rows.notna()), rows)
        assert (completed.iloc[:, 4:].sum(axis=1) == 1).all()
        assert completed["rating"].isin(range(1, 6)).all() and (completed["signal"] <= 0.7).all()
        assert (completed["income"] > 0).all() and (completed["debt"] >= 0).all()


def test_values_outside_the_support_are_improbable():
    rows = pd.concat([TABLE[:1]] * 6, ignore_index=True)
    for index, (name, value) in enumerate(
        [("income", -5), ("debt", -1), ("signal", 3), ("rating", 9)], 1
    ):
        rows.loc[index, name] = value
    rows.iloc[5, 4:] = 1
    typical, *outside = get_posterior().log_density(rows)
    assert np.isfinite(outside).all() and max(outside) < typical - 3
    np.testing.assert_allclose(get_posterior().predict_proba(rows).sum(1), 1)


def test_a_saved_result_gives_the_same_answers(tmp_path):
    post = get_posterior()
    post.save(tmp_path / "post.nc")
    loaded = dpjax.load(tmp_path / "post.nc")
    assert loaded.summary() == post.summary()
    np.testing.assert_array_equal(loaded.data, TABLE)
    np.testing.assert_array_equal(loaded.sample(50), post.sample(50))
    np.testing.assert_array_equal(loaded.log_density(TABLE[:6]), post.log_density(TABLE[:6]))


def test_density_charts_follow_the_histograms():
    for chart in build_density_charts(get_posterior(), range(3)):
        histogram, _, line = chart.marks
        assert np.trapezoid(line.y, line.x) == pytest.approx(1, abs=0.1)
        assert line.y.max() == pytest.approx(histogram.y.max(), rel=0.3)
    [chart] = build_density_charts(get_posterior(), [3])
    frequencies = TABLE["rating"].value_counts(normalize=True).sort_index()
    np.testing.assert_allclose(chart.marks[-1].y, frequencies, atol=0.02)


def test_the_fitted_rows_survive_a_change_to_the_input():
    values = TABLE.to_numpy().copy()
    post = dpjax.fit(values, method="vi")
    values[:] = values[::-1]
    np.testing.assert_allclose(post.data, TABLE, rtol=1e-5, atol=1e-6)


@pytest.mark.long
def test_bands_and_pointwise_likelihoods_include_the_jacobian():
    post, rows = get_posterior(), TABLE[:20]
    density = np.exp(post.log_density(rows))
    lower, upper = post.density_band(rows, 0.98)
    assert ((lower < density) & (density < upper)).all()
    pointwise = post.to_datatree(log_likelihood=True)["log_likelihood"]
    [values] = (variable.to_numpy() for variable in pointwise.data_vars.values())
    np.testing.assert_allclose(np.exp(values[0, :, :20]).mean(0), density, rtol=0.15)


@pytest.mark.long
def test_the_elbo_bounds_the_density_in_the_units_of_the_data():
    post, scaled = get_posterior(), dpjax.fit(TABLE * [1, 100, 1, 1, 1, 1, 1], method="vi")
    expected = post.elbo[-1] - np.count_nonzero(TABLE["debt"]) * np.log(100)
    assert scaled.elbo[-1] == pytest.approx(expected, abs=0.1)
    assert 0 < post.log_density(TABLE).mean() - post.elbo[-1] / ROW_COUNT < 0.3
