"""The contract of ``dpjax.families.protocols``, checked for every family."""

import itertools
from functools import cache
from typing import NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
import scipy.sparse
import scipy.stats
from scipy import special

import dpjax
from benchmarks.reference.known_cases import CONJUGATE, PARTS, Z_LIMIT
from dpjax.data.scaling import Scaling
from dpjax.families import (
    Bernoulli,
    Categorical,
    Columns,
    Custom,
    DiagonalGaussian,
    Gaussian,
    GaussianLocation,
    Multinomial,
    Poisson,
)
from dpjax.families.base import ComponentModel
from dpjax.families.columns import bind_table
from dpjax.numerics.backend import PyTree, index_tree
from dpjax.numerics.random_sources import HostRandomSource

pytestmark = pytest.mark.usefixtures("float64")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(12, 3)) @ [[1, 0.5, 0], [0, 2, 1], [0, 0, 0.3]] + [5, 0, -9]
COUNTS, BINARY = RNG.poisson([2, 5, 3], (12, 3)) + 0.0, RNG.integers(2, size=(12, 3)) + 0.0
LEVELS = RNG.permuted(np.indices((12, 3))[0] % [2, 3, 4], axis=0) + 0.0
COVARIANCE = np.cov(X.T)
GAUSSIANS = {
    "Gaussian": (Gaussian(X[0], 0.3, 9, COVARIANCE), X),
    "DiagonalGaussian": (DiagonalGaussian(X[0], 0.3, 6, [1, 2, 3]), X),
    "GaussianLocation": (GaussianLocation(COVARIANCE, X[0], 4), X),
}
FIXED_PRIOR_FAMILIES = GAUSSIANS | {
    "Bernoulli": (Bernoulli(), BINARY),
    "Categorical": (Categorical(), LEVELS),
    "Poisson": (Poisson(), COUNTS),
    "Multinomial": (Multinomial(), COUNTS),
    "Columns": (
        Columns({(0, 2): Gaussian(0, 0.3, 9, 2), 1: Poisson()}),
        np.where([True, False, True], X, COUNTS),
    ),
}
# The default Gaussians learn their scale, or sample κ in their predictive density.
FAMILIES = FIXED_PRIOR_FAMILIES | {
    f"default {family_type.__name__}": (family_type(), X)
    for family_type in (Gaussian, DiagonalGaussian, GaussianLocation)
}
STUDENT_T = Custom(dist.StudentT, df=5.0, loc=dist.Normal(0, 3), scale=dist.LogNormal(0, 0.5))
# Rows 0 to 7 cover every pattern of missing values in three columns.
MISSING = np.arange(12) >> np.arange(3)[:, None] & 1 > 0
DRAW_COUNT = 20_000


class FamilyCase(NamedTuple):
    """A model bound to its data, with one component that holds rows 4 to 7."""

    model: ComponentModel
    scaling: Scaling
    x: np.ndarray  # (column_count, row_count), standardized
    hyper: PyTree
    stats: np.ndarray  # (1, statistic_count)

    @property
    def incomplete_x(self):
        return np.where(MISSING, np.nan, self.x)

    def sample_atoms(self, count, seed=1):
        stats = self.stats.repeat(count, 0)
        return self.model.sample_atoms(create_random_source(seed), self.hyper, stats)

    def compute_predictive(self, count=1):
        stats = self.stats.repeat(count, 0)
        return self.model.compute_predictive_parameters(create_random_source(), self.hyper, stats)

    def compute_log_density(self, parameters, x):
        model = self.model.configure_missing_values(np.isnan(x))
        return np.asarray(compiled_log_density(model, parameters, x))


compiled_log_density = jax.jit(lambda model, parameters, x: model.log_density(parameters, x))


def sum_statistics(model, x):
    return model.compute_sufficient_statistics(x).sum(1)[None]


@cache
def create_case(name):
    family, values = FAMILIES[name]
    _, scaling, model = bind_table(values, family)
    x = scaling.standardize(values)
    hyper = model.initialize_hyperparameters(sum_statistics(model, x))
    return FamilyCase(model, scaling, x, hyper, sum_statistics(model, x[:, 4:8]))


def create_random_source(seed=1):
    return HostRandomSource(np.random.default_rng(seed))


def assert_mean(samples, expected):
    tolerance = Z_LIMIT * samples.std(0) / len(samples) ** 0.5
    assert (abs(samples.mean(0) - expected) <= tolerance + 1e-9).all()


def compute_log_base_measure(name, x):
    """Return log h(x) for each row, which η · T(x) omits."""
    if name == "Multinomial":
        return special.gammaln(np.nansum(x, 0) + 1) - np.nansum(special.gammaln(x + 1), 0)
    counts = {"Poisson": x, "Columns": x[1:2]}.get(name, x[:0])
    return -np.nansum(special.gammaln(counts + 1), 0)


def compute_scipy_log_density(name, theta, row):
    """Return the log density of a row's observed values, for θ from ``describe_atoms``."""
    observed = np.flatnonzero(~np.isnan(row))
    if name == "Columns":
        counts = np.where([False, True, False], row, np.nan)
        reals = np.where([True, False, True], row, np.nan)
        count_term = compute_scipy_log_density("Poisson", theta, counts)
        return count_term + compute_scipy_log_density("Gaussian", theta, reals)
    if not len(observed):
        return 0.0
    values = row[observed]
    if name == "Categorical":
        return sum(np.log(theta[f"probabilities:{j}"][int(row[j])]) for j in observed)
    if name == "Multinomial":
        p = theta["probabilities"][observed]
        return scipy.stats.multinomial.logpmf(values, values.sum(), p / p.sum())
    if name in ("Bernoulli", "Poisson"):
        return getattr(scipy.stats, name.lower()).logpmf(values, theta["mean"][observed]).sum()
    covariance = theta.get("covariance", np.diag(theta["sd"] ** 2))[np.ix_(observed, observed)]
    np.testing.assert_allclose(np.diag(covariance), theta["sd"][observed] ** 2)
    return scipy.stats.multivariate_normal.logpdf(values, theta["mean"][observed], covariance)


def test_cases_cover_every_exported_family():
    assert {*FIXED_PRIOR_FAMILIES, "Custom"} == set(dpjax.families.__all__)


@pytest.mark.parametrize("name", FAMILIES)
class TestContract:
    def test_empty_component_has_log_marginal_zero(self, name):
        model, _, _, hyper, stats = create_case(name)
        assert stats.shape == (1, model.statistic_count)
        assert model.compute_log_marginal(hyper, 0 * stats) == pytest.approx(0, abs=1e-10)

    def test_expected_natural_parameters_match_sample_mean(self, name):
        model, _, _, hyper, stats = case = create_case(name)
        assert_mean(
            model.compute_natural_parameters(case.sample_atoms(DRAW_COUNT)),
            model.compute_expected_natural_parameters(hyper, stats)[0],
        )

    def test_predictive_density_is_ratio_of_marginals(self, name):
        model, _, x, hyper, stats = case = create_case(name)
        updated_stats = stats + model.compute_sufficient_statistics(x).T
        expected = (
            model.compute_log_marginal(hyper, updated_stats)
            - model.compute_log_marginal(hyper, stats)
            + compute_log_base_measure(name, x)
        )
        actual = case.compute_log_density(case.compute_predictive(DRAW_COUNT), x)
        assert_mean(np.exp(actual - expected), 1)

    def test_logits_and_densities_of_observed_values_match_scipy(self, name):
        model, scaling, *_ = case = create_case(name)
        atoms, x = case.sample_atoms(1), case.incomplete_x
        theta = index_tree(model.describe_atoms(atoms, scaling), 0)
        rows = scaling.unstandardize(x.T)
        expected = [compute_scipy_log_density(name, theta, row) for row in rows]
        expected -= scaling.compute_log_jacobian(rows)
        compute_logits = jax.jit(model.configure_missing_values(MISSING).compute_logits)
        logits = compute_logits(model.compute_natural_parameters(atoms), x)[0]
        np.testing.assert_allclose(logits + compute_log_base_measure(name, x), expected, atol=1e-9)
        log_density = case.compute_log_density(model.compute_likelihood_parameters(atoms), x)
        np.testing.assert_allclose(log_density[0], expected, atol=1e-9)


@pytest.mark.parametrize("name", CONJUGATE)
def test_log_marginal_matches_reference(name):
    part = PARTS[name]
    _, scaling, model = bind_table(x := part.get_values(False), part.family)
    stats = sum_statistics(model, scaling.standardize(x))
    log_marginal = model.compute_log_marginal(model.initialize_hyperparameters(stats), stats)[0]
    assert log_marginal + scaling.log_constant == pytest.approx(part.marginal(x), abs=1e-8)


@pytest.mark.parametrize("name", FIXED_PRIOR_FAMILIES)
class TestPredictive:
    def test_density_with_missing_values_is_mean_over_atoms(self, name):
        case = create_case(name)
        # These are the component's own rows, because a distant row's estimate has high variance.
        x = np.where(MISSING, np.nan, np.tile(case.x[:, 4:8], 3))
        parameters = case.model.compute_likelihood_parameters(case.sample_atoms(DRAW_COUNT))
        log_predictive = case.compute_log_density(case.compute_predictive(), x)
        assert_mean(np.exp(case.compute_log_density(parameters, x) - log_predictive), 1)

    def test_conditional_distribution_is_ratio_of_densities(self, name):
        case = create_case(name)
        model, parameters = case.model, case.compute_predictive()
        # Column 1 is conditioned on both other columns in row 2, and on the last one in row 3.
        for x in case.incomplete_x.T[[2, 3], :, None]:
            distribution = model.get_conditional_distribution(parameters, x, np.zeros(1, int), 1)
            if is_continuous := case.scaling.supports[1] == "real":
                t, step = np.linspace(-9, 9, 2000, retstep=True)
                values, widths = np.sinh(t), np.cosh(t) * step
            else:
                values, widths = np.arange({"Bernoulli": 2, "Categorical": 3}.get(name, 2000)), 1
            rows = np.where(np.arange(3)[:, None] == 1, values, x)
            log_density = case.compute_log_density(parameters, np.column_stack([x, rows]))[0]
            log_ratio = log_density[1:] - log_density[0] + model.compute_log_completion(x, rows)
            mass = np.exp(log_ratio) * widths
            assert mass.sum() == pytest.approx(1)
            assert distribution.mean() == pytest.approx(mass @ values)
            cdf = mass.cumsum() - is_continuous * mass / 2
            for index in cdf.searchsorted([0.1, 0.5, 0.9]):
                assert distribution.cdf(values[[index]]) == pytest.approx(cdf[index], abs=1e-3)
            repeated = model.get_conditional_distribution(
                parameters, x.repeat(DRAW_COUNT, 1), np.zeros(DRAW_COUNT, int), 1
            )
            assert_mean(repeated.rvs(random_state=np.random.default_rng(2)), mass @ values)

    def test_sampled_rows_have_predictive_moments(self, name):
        model, scaling, _, hyper, stats = case = create_case(name)
        rows = model.sample_predictive(
            create_random_source(), index_tree(hyper, None), stats[None], np.zeros(DRAW_COUNT, int)
        )
        rows = scaling.unstandardize(rows)
        theta = model.describe_atoms(case.sample_atoms(DRAW_COUNT, seed=2), scaling)
        if name == "Categorical":
            assert_mean((rows[:, 2:] == np.arange(4)) - theta["probabilities:2"], 0)
        elif name == "Multinomial":
            assert set(rows.sum(1)) == set(COUNTS.sum(1))
            assert_mean(rows / rows.sum(1, keepdims=True) - theta["probabilities"], 0)
        else:
            center, mean = theta["mean"].mean(0), theta["mean"]
            assert_mean(rows - mean, 0)
            assert_mean((rows - center) ** 2 - (mean - center) ** 2 - theta["sd"] ** 2, 0)


def compute_reference_statistics(name, theta, row):
    """Return E[T(x)] over the missing values of a row in data units, from closed forms."""
    model, scaling, *_ = create_case(name)
    missing, rows = np.isnan(row), row[None]
    if name == "Multinomial":
        p = theta["probabilities"]
        rows = np.where(missing, np.nansum(row) * p / max(p[~missing].sum(), 1e-9), rows)
    elif name in GAUSSIANS and missing.any():
        covariance, observed = theta.get("covariance", np.diag(theta["sd"] ** 2)), ~missing
        slope = np.linalg.solve(
            covariance[np.ix_(observed, observed)], covariance[np.ix_(observed, missing)]
        ).T
        mean = theta["mean"][missing] + slope @ (row - theta["mean"])[observed]
        root = np.linalg.cholesky((covariance[missing] - slope @ covariance[observed])[:, missing])
        # The vertices of a hypercube have the first and second moments of a standard Gaussian.
        vertices = np.array(list(itertools.product([-1, 1], repeat=missing.sum())))
        rows = np.tile(row, (len(vertices), 1))
        rows[:, missing] = mean + vertices @ root.T
    return model.compute_sufficient_statistics(scaling.standardize(rows)).mean(1)


@pytest.mark.parametrize("name", [name for name in FIXED_PRIOR_FAMILIES if name != "Columns"])
def test_expected_statistics_match_closed_forms(name):
    model, scaling, *_ = case = create_case(name)
    atoms, responsibilities = case.sample_atoms(2), np.random.default_rng(3).random((2, 12))

    @jax.jit
    def compute_statistics(natural_parameters, x):
        configured_model = model.configure_missing_values(MISSING)
        return configured_model.compute_expected_statistics(natural_parameters, x)[1](
            responsibilities
        )

    actual = compute_statistics(model.compute_natural_parameters(atoms), case.incomplete_x)
    rows = scaling.unstandardize(case.incomplete_x.T)
    for k in range(2):
        theta = index_tree(model.describe_atoms(atoms, scaling), k)
        expected = np.array([compute_reference_statistics(name, theta, row) for row in rows])
        np.testing.assert_allclose(actual[k], responsibilities[k] @ expected, atol=1e-9)


def test_sparse_and_dense_counts_give_equal_results():
    case = create_case("Multinomial")
    eta = case.model.compute_natural_parameters(case.sample_atoms(2))
    responsibilities = np.linspace(0, 1, 24).reshape(2, 12)

    def evaluate_tile(values):
        (_, model), rows = dpjax.prepare(values, family=Multinomial())
        tile = rows.view_columns(rows.tiles[0, :, :12])
        logits, sum_weighted_statistics = model.compute_expected_statistics(eta, tile)
        return (
            logits,
            sum_weighted_statistics(responsibilities),
            model.sum_statistics_by_label(eta, tile, jax.numpy.arange(12) % 3),
            model.log_density(case.compute_predictive(), tile),
        )

    values = case.x.T * ~MISSING.T
    sparse_results = evaluate_tile(scipy.sparse.coo_matrix(values))
    for actual, expected in zip(sparse_results, evaluate_tile(values), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_custom_component_matches_scipy():
    _, scaling, model = bind_table(X, STUDENT_T)
    empty_stats = np.zeros((DRAW_COUNT, model.statistic_count))
    atoms = model.sample_atoms(create_random_source(), (), empty_stats)
    theta, x = model.describe_atoms(atoms, scaling), np.where(MISSING, np.nan, X.T)
    assert_mean(np.hstack([theta["loc"] / 3, np.log(theta["scale"]) / 0.5]) ** 2, 1)

    reference = scipy.stats.t(5, theta["loc"][0], theta["scale"][0])
    np.testing.assert_allclose(theta["sd"][0], reference.std())
    expected = np.nansum(reference.logpdf(x.T), 1)
    np.testing.assert_allclose(jax.jit(model.log_density)(atoms[:1], x)[0], expected)
    logits = jax.jit(model.compute_logits)(model.compute_natural_parameters(atoms[:1]), x)
    np.testing.assert_allclose(logits[0], expected)
    distribution = model.get_conditional_distribution(atoms, x[:, 2:3], np.zeros(1, int), 1)
    assert distribution.cdf(np.ones(1)) == pytest.approx(reference.cdf(1)[1])


def test_custom_cdf_is_defined_outside_bounded_support():
    family = Custom(dist.Pareto, scale=2.0, alpha=dist.Gamma(2, 1))
    model = bind_table(np.array([3.0, 4.0]), family)[2]
    distribution = model.get_conditional_distribution(
        np.zeros((1, 1, 1)), np.full((1, 3), np.nan), np.zeros(3, int), 0
    )
    np.testing.assert_allclose(distribution.cdf(np.array([-1.0, 0, 4])), [0, 0, 0.5])
