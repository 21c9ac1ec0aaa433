"""Real tables: choosing families, matching new rows, imputing, and conditional prediction."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import scipy.sparse
from scipy import stats
from sklearn.metrics import adjusted_rand_score

import dpjax
from benchmarks.reference.known_cases import CASES, Z_LIMIT, get_exact_posterior
from dpjax.families import Bernoulli, Categorical, Columns, Custom, Gaussian, Multinomial, Poisson
from dpjax.families.columns import bind_table

ROW_COUNT = 60
RNG = np.random.default_rng(0)
TRUE_LABELS, NOISE = np.arange(ROW_COUNT) % 3 == 0, RNG.normal(size=ROW_COUNT)
FRAME = pd.DataFrame(
    {
        "id": np.arange(ROW_COUNT),
        "size": (8 * TRUE_LABELS + NOISE).astype(np.float32),
        "mass": pd.array(
            np.round(50 + 90 * TRUE_LABELS + 9 * NOISE + RNG.normal(0, 4, ROW_COUNT)), "Int64"
        ),
        "grade": pd.Categorical(np.where(TRUE_LABELS, "high", "low"), ["low", "high", "unused"]),
        "town": np.where(TRUE_LABELS, "Ayr", "Bath"),
        "member": pd.array(TRUE_LABELS, "boolean"),
        "visits": pd.array(RNG.poisson(2 + 9 * TRUE_LABELS), "Int16"),
    },
    index=np.arange(ROW_COUNT) // 2,
)
INCOMPLETE_FRAME = FRAME.mask(np.eye(*FRAME.shape, dtype=bool) & (FRAME.columns != "id"))


def repeat_values(*values, dtype=None):
    return pd.Series(values * (ROW_COUNT // len(values)), dtype=dtype)


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (repeat_values(True, False, None), "Bernoulli"),
        (repeat_values(True, False, None, dtype="boolean"), "Bernoulli"),
        (repeat_values(0.0, 1.0, np.nan), "Bernoulli"),
        (repeat_values(1, 5, None, dtype="Int64"), "Gaussian"),
        (repeat_values(1.5, 5, pd.NA, dtype=object), "Gaussian"),
        (repeat_values("1.5", "2.5", ""), "Gaussian"),
        (repeat_values("a", "b", ""), "Categorical"),
        (repeat_values(1, 2, None, dtype="category"), "Categorical"),
        (repeat_values(None), "empty"),
        (repeat_values(np.nan), "empty"),
        (repeat_values("a"), "constant"),
        (repeat_values(True), "constant"),
        (repeat_values([1], [2]), "not single values"),
        (pd.date_range("2020", periods=ROW_COUNT, tz="UTC"), "dates or times"),
        (pd.date_range("2020", periods=ROW_COUNT).astype(str), "dates or times"),
        (RNG.permutation(ROW_COUNT), "an identifier"),
        ([f"u{row}" for row in range(ROW_COUNT)], "an identifier"),
        ([f"the note on row {row}" for row in range(ROW_COUNT)], "free text"),
    ],
)
def test_a_column_gets_its_family_or_is_excluded(column, expected):
    scaling = bind_table(pd.DataFrame({"x": NOISE, "y": column}), None)[1]
    assert [*scaling.families, *scaling.excluded_columns.values()] == ["Gaussian", expected]
    assert scaling.missing.sum() == (0 if scaling.excluded_columns else ROW_COUNT // 3)


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.to_numpy(),
        lambda frame: frame.to_numpy().tolist(),
        lambda frame: frame.to_dict("list"),
        lambda frame: frame.to_dict("records"),
        lambda frame: frame.to_records(index=False),
    ],
)
def test_other_containers_give_the_same_table(convert):
    actual, expected = (
        bind_table(data, None) for data in (convert(INCOMPLETE_FRAME), INCOMPLETE_FRAME)
    )
    assert actual[1].families == expected[1].families
    np.testing.assert_array_equal(*(np.delete(t[0].values, 3, 1) for t in (actual, expected)))


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"])
@pytest.mark.parametrize("sparse_type", [scipy.sparse.csr_array, scipy.sparse.csr_matrix])
def test_sparse_counts_stay_sparse(sparse_type, sparse_format):
    counts = np.array([[0, 2, 0], [1, 0, 200]], np.uint8)
    table, scaling, _ = bind_table(sparse_type(counts).asformat(sparse_format), None)
    np.testing.assert_array_equal(table.values.toarray(), counts)
    assert set(scaling.families) == {"Multinomial"}


UNIFORM = Custom(dist.Uniform, low=0.0, high=dist.Pareto(1.0, 1.0))
BETA = Custom(dist.Beta, concentration1=dist.LogNormal(1, 1), concentration0=dist.LogNormal(1, 1))
JOINT = CASES["GaussianLocation as Custom"].family


@pytest.mark.parametrize(
    ("data", "family", "message"),
    [
        ({"n": [1, -2]}, Poisson(), "column 'n', data row 1 .* is -2; counts"),
        ([[1, 2], [3, 0.5]], Multinomial(), "column '1', data row 1 .* is 0.5; counts"),
        (scipy.sparse.csr_array([[0, 0], [0, -1]]), None, "column '1', data row 1 .* is -1"),
        (scipy.sparse.eye_array(3), Poisson(), "only Multinomial"),
        ([1, 2], Multinomial(), "use Poisson"),
        ([0, 2], Bernoulli(), "must be 0 or 1"),
        (["a", "b", "c"], Bernoulli(), "Use Categorical"),
        ([np.nan, np.nan], Categorical(), "is empty"),
        (FRAME, Gaussian(), "'grade' holds category"),
        (FRAME, Columns({"sise": Poisson()}), "no column 'sise'"),
        (FRAME, Columns({"size": None, (1, 2): Gaussian()}), "'size' more than once"),
        (FRAME[["id"]].astype(str), None, "'id': an identifier"),
        ({"a": [1, 2], "b": [1]}, None, "do not make a table"),
        ([0.5, 2.0], UNIFORM, "'collapsed' and 'blocked' can"),
        ([0.5, -2.0], UNIFORM, "data row 1 .* support of Uniform"),
        ([0.5, 1.0], BETA, "data row 1 .* support of Beta"),
        ([0.5, 1.0], Custom(dist.Normal, mu=dist.Normal()), "'mu'"),
        ([[0, 1], [np.nan, 2]], JOINT, "cannot integrate out a missing cell"),
    ],
)
def test_invalid_data_are_rejected_before_fitting(data, family, message):
    with pytest.raises(dpjax.InputError, match=message):
        dpjax.fit(data, family=family, method="vi")


@pytest.fixture(scope="module")
def posterior():
    return dpjax.fit(INCOMPLETE_FRAME, family=Columns({"visits": Poisson()}), method="vi")


def test_the_fit_keeps_every_row_and_shows_its_choices(posterior):
    np.testing.assert_array_equal(posterior.labels, TRUE_LABELS)
    for line in ["Categorical: 'grade', 'town'", "Poisson: 'visits'", "Left out 'id'"]:
        assert line in str(posterior.summary())


def test_new_rows_are_matched_by_name_or_position(posterior):
    expected = posterior.log_density(INCOMPLETE_FRAME)
    for x in [
        INCOMPLETE_FRAME.iloc[:, :0:-1].assign(extra="x"),
        INCOMPLETE_FRAME.to_numpy(),
        INCOMPLETE_FRAME.to_numpy()[:, 1:],
    ]:
        np.testing.assert_array_equal(posterior.log_density(x), expected)
    for row in [INCOMPLETE_FRAME.iloc[1], INCOMPLETE_FRAME.iloc[1].to_dict()]:
        assert posterior.log_density(row) == pytest.approx(expected[1])
    with pytest.raises(dpjax.InputError, match="no column 'mass'"):
        posterior.log_density(INCOMPLETE_FRAME.drop(columns="mass"))


def test_a_row_with_no_values_gets_the_cluster_weights(posterior):
    empty_row = dict.fromkeys(FRAME)
    assert posterior.log_density(empty_row) == pytest.approx(0, abs=1e-9)
    # The means of sticks Beta(1 + 40, 1 + 20) and Beta(1 + 20, 1).
    expected = [41 / 62, 21 / 62 * 21 / 22, 21 / 62 / 22]
    np.testing.assert_allclose(posterior.predict_proba(empty_row)[0], expected, atol=1e-3)


def test_an_unseen_category_gets_its_prior_probability(posterior):
    # "unused" was declared and never seen, so it has the same concentration.
    new, unused = posterior.conditional(INCOMPLETE_FRAME[:1], "grade").log_density(
        ["new", "unused"]
    )
    assert unused - 0.02 < new < unused
    np.testing.assert_array_equal(
        posterior.predict(INCOMPLETE_FRAME.assign(town="Cork"), novel=False), TRUE_LABELS
    )


def test_impute_fills_only_missing_values_and_keeps_dtypes(posterior):
    for filled in [
        posterior.impute(INCOMPLETE_FRAME),
        *posterior.impute(INCOMPLETE_FRAME, draws=2),
    ]:
        assert filled.index.equals(INCOMPLETE_FRAME.index) and filled.notna().all(axis=None)
        assert (
            filled.to_numpy()[INCOMPLETE_FRAME.notna()]
            == INCOMPLETE_FRAME.to_numpy()[INCOMPLETE_FRAME.notna()]
        ).all()
        for name in ["id", "size", "grade", "town", "member"]:
            assert filled[name].dtype == INCOMPLETE_FRAME[name].dtype
        assert filled["mass"].dtype == "Float64"
    assert filled["visits"].dtype == "Int16"
    categorical_columns = ["grade", "town", "member"]
    pd.testing.assert_frame_equal(
        posterior.impute(INCOMPLETE_FRAME)[categorical_columns], FRAME[categorical_columns]
    )
    assert posterior.impute(INCOMPLETE_FRAME.iloc[4]).to_dict() == FRAME.iloc[4].to_dict()


@pytest.mark.parametrize(
    ("target", "grid"), [("mass", np.linspace(-400, 600, 2001)), ("visits", np.arange(200.0))]
)
def test_conditional_moments_and_quantiles_agree_with_its_density(posterior, target, grid):
    conditional = posterior.conditional({"size": 1.0, "town": "Bath"}, target)
    mass = np.exp(conditional.log_density(grid)) * (step := grid[1] - grid[0])
    assert mass.sum() == pytest.approx(1, abs=1e-4)
    assert conditional.mean[0] == pytest.approx(mass @ grid, rel=1e-3)
    expected = grid[mass.cumsum().searchsorted([0.05, 0.95])]
    np.testing.assert_allclose(np.ravel(conditional.interval(0.9)), expected, atol=0.99 * step)
    draws = conditional.sample(20_000)[:, 0]
    assert abs(draws.mean() - conditional.mean[0]) < Z_LIMIT * stats.sem(draws)


def test_joint_draws_keep_the_correlation_within_a_cluster(posterior):
    draws = posterior.conditional({"town": "Bath", "visits": 0, "member": False}, [1, 2]).sample(
        4000
    )
    assert stats.spearmanr(draws[:, 0]).statistic > 0.7


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (lambda posterior: posterior.conditional(FRAME, 0), "'id' was left out"),
        (lambda posterior: posterior.conditional({"sise": 1.0}, "mass"), "no column 'size'"),
        (lambda posterior: posterior.conditional(FRAME, "town").mean, "probabilities"),
        (
            lambda posterior: posterior.conditional(FRAME, "size").probabilities(),
            "Categorical or Bernoulli",
        ),
        (lambda posterior: posterior.conditional(FRAME, "size").log_density([1, 2]), "shape"),
        (
            lambda posterior: posterior.impute(FRAME.assign(visits=-1)),
            "column 'visits', data row 0",
        ),
    ],
)
def test_invalid_queries_raise_input_error(posterior, query, message):
    with pytest.raises(dpjax.InputError, match=message):
        query(posterior)


def test_a_fit_to_an_array_matches_frames_and_series_by_position():
    posterior = dpjax.fit(NOISE, method=dpjax.VI(1, moves=False))
    column = pd.Series([0.5, None], [7, 7], name="y")
    filled = posterior.impute(column)
    assert filled.name == "y" and filled.index.equals(column.index)
    np.testing.assert_array_equal(filled, posterior.impute([0.5, np.nan]))
    np.testing.assert_array_equal(filled, posterior.impute(column.to_frame())["y"])
    assert filled.iloc[1] == pytest.approx(NOISE.mean(), abs=0.01)


@pytest.mark.long
def test_conditional_accepts_missing_multinomial_counts():
    family = Columns({("a", "b"): Multinomial()})
    table = {"a": 9 * TRUE_LABELS, "b": 9 * ~TRUE_LABELS, "side": TRUE_LABELS}
    posterior = dpjax.fit(table, family=family, method=dpjax.VI(1, moves=False))
    conditional = posterior.conditional({"a": None}, "side")
    assert conditional.mean == pytest.approx(1 / 3, abs=0.01)
    assert set(conditional.sample(99).ravel()) == {0, 1}


@pytest.mark.long
def test_student_and_beta_components_find_their_clusters():
    rng, true_labels, shape = np.random.default_rng(0), np.arange(100) % 2, dist.LogNormal(1, 2)
    table = {
        "error": 9 * true_labels + rng.standard_t(4, 100),
        "share": rng.beta(2 + 20 * true_labels, 8),
    }
    student = Custom(dist.StudentT, df=4.0, loc=dist.Normal(0, 10), scale=dist.LogNormal(0, 1))
    beta = Custom(dist.Beta, concentration1=shape, concentration0=shape)
    posterior = dpjax.fit(table, family=Columns({"error": student, "share": beta}), method="vi")
    assert adjusted_rand_score(true_labels, posterior.labels) >= 0.98
    lower, upper = posterior.conditional({"error": [0, 9]}, "share").interval(0.5)
    medians = stats.beta.median([2, 22], 8)
    assert (lower > 0).all() and (lower < medians).all() and (medians < upper).all()


def fit_elbo(name, method):
    return dpjax.fit(CASES[name].x, method=method, chains=1, **CASES[name].options).elbo


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name == "Multinomial, missing values" else pytest.mark.long)
        for name in CASES
        if ("missing" in name or "conjugate" in name or "sparse" in name or "Custom" in name)
        and not name.startswith(("Uniform", "Custom of each kind"))
    ],
)
def test_the_elbo_stays_below_the_evidence(name):
    elbo = fit_elbo(name, dpjax.VI(3, moves=False, max_iter=60, tol=0))
    assert elbo.max() < get_exact_posterior(name).log_evidence
    if dpjax.prepare(CASES[name].x, **CASES[name].options)[0].family.is_conjugate:
        assert np.diff(elbo).min() > -1e-10


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("discrete", 1e-8),
        *(
            pytest.param(name, tolerance, marks=pytest.mark.long)
            for name, tolerance in [
                ("all conjugate", 1e-8),
                ("Multinomial, sparse", 1e-8),
                ("GaussianLocation as Custom, missing values", 1e-6),
                # Here q(θ) is Gaussian and the posterior is not; a lost constant would be 0.9.
                ("DiagonalGaussian as Custom, missing values", 0.3),
            ]
        ),
    ],
)
def test_one_component_elbo_equals_the_joint_probability_of_its_partition(name, tolerance):
    reference = get_exact_posterior(name)
    # Given one cluster of 6 rows and α = 1, it is on the first stick with probability 6 / 7.
    expected = reference.log_evidence + np.log(reference.num_clusters[0] * 6 / 7)
    actual = fit_elbo(name, dpjax.VI(1, moves=False, max_iter=60, tol=0))[-1]
    assert actual == pytest.approx(expected, abs=tolerance)
