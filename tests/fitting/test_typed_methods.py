"""Typed columns reach every way to fit."""

import json

import numpy as np
import pytest

import dpjax
from dpjax.cli.main import main
from dpjax.families import Columns, DiagonalGaussian, Gaussian
from tests.posterior.test_typed_results import TABLE, get_posterior, simulate_table

HELD_OUT = simulate_table(seed=1)


def assert_like_the_default_fit(post):
    expected = get_posterior()
    assert post.summary()["column_types"] == expected.summary()["column_types"]
    draws = post.sample(2000)
    assert draws[:, :2].min() == 0 and draws[:, 2].max() == 0.7
    # The posterior is concentrated on one component, which every method should find.
    difference = post.log_density(HELD_OUT) - expected.log_density(HELD_OUT)
    assert abs(difference.mean()) < 0.05


@pytest.mark.long
@pytest.mark.parametrize("method", ["svi", "slice", "collapsed", "blocked", "nuts"])
def test_methods(method):
    options = {} if method == "svi" else {"chains": 1, "warmup": 60, "draws": 60}
    assert_like_the_default_fit(dpjax.fit(TABLE, method=method, **options))


@pytest.mark.long
def test_groups():
    assert_like_the_default_fit(dpjax.fit(TABLE, groups=np.arange(len(TABLE)) % 3, method="vi"))


@pytest.mark.long
def test_fit_many():
    first, second = dpjax.fit_many([TABLE, TABLE[::-1]], method="vi")
    assert_like_the_default_fit(first)
    assert_like_the_default_fit(second)


@pytest.mark.long
def test_streaming(tmp_path):
    TABLE.to_parquet(tmp_path / "table.parquet")
    post = dpjax.fit(dpjax.stream_file(tmp_path / "table.parquet"), method="vi")
    assert_like_the_default_fit(post)
    assert post.elbo[-1] == pytest.approx(get_posterior().elbo[-1], abs=0.5)
    assert not post.summary()["missing"]


@pytest.mark.long
def test_the_estimator_and_its_partial_fit():
    table = TABLE[["income", "signal", "rating"]]
    mixture = dpjax.DPMixture(random_state=0).fit(table)
    np.testing.assert_allclose(mixture.weights_ @ mixture.means_, table.mean(), rtol=0.1, atol=0.05)
    # A later batch may have values outside the range that the first one showed.
    mixture.partial_fit(HELD_OUT[table.columns].assign(income=HELD_OUT["income"] - 4))
    assert np.isfinite(mixture.score(table))
    assert set(mixture.sample(500)[0][:, 2]) == {1, 2, 3, 4, 5}


@pytest.mark.long
def test_diagonal_covariances_and_missing_values():
    table = TABLE.mask(np.random.default_rng(0).random(TABLE.shape) < 0.1).iloc[:, :4]
    post = dpjax.fit(table, family=DiagonalGaussian(), column_types="auto", method="vi")
    assert post.summary()["missing"] == table.isna().sum().to_dict()
    completed = post.impute(table, draws=1)[0]
    assert completed["rating"].isin(range(1, 6)).all() and (completed["debt"] >= 0).all()


def test_a_checkpoint_is_specific_to_the_types(tmp_path):
    options = {"method": "vi", "checkpoint": tmp_path / "run.npz", "resume": True}
    expected = dpjax.fit(TABLE, **options)
    np.testing.assert_array_equal(dpjax.fit(TABLE, **options).elbo[-1], expected.elbo[-1])
    with pytest.raises(dpjax.InputError, match="column_types"):
        dpjax.fit(TABLE, column_types={"income": dpjax.ColumnType("positive", lower=-1)}, **options)


@pytest.mark.parametrize(
    "options", [{"family": Gaussian()}, {"family": Columns()}, {"column_types": "real"}]
)
def test_a_stated_model_is_not_transformed(options):
    _, rows = dpjax.prepare(TABLE[["income", "debt"]], **options)
    standardized = np.asarray(rows.tiles)[0, :, :100]
    assert len(standardized) == 2
    assert np.corrcoef(standardized[0], TABLE["income"][:100])[0, 1] == pytest.approx(1)


def test_the_command_applies_flags_over_the_configuration(tmp_path):
    TABLE.to_parquet(tmp_path / "table.parquet")
    (tmp_path / "fit.toml").write_text(
        '[column_types]\nincome = "real"\nsignal = {kind = "censored", upper = 0.7}\n'
        '"plan_0,plan_1,plan_2" = "one-hot"\n'
    )
    arguments = ["fit", tmp_path / "table.parquet", "--out", tmp_path / "out", "--method", "vi"]
    arguments += ["--config", tmp_path / "fit.toml", "--column-type", "income=positive:lower=0"]
    assert main([*map(str, arguments), "--quiet"]) == 0
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert summary["column_types"] == get_posterior().summary()["column_types"]
