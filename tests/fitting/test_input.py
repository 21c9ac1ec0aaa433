"""Invalid data and options, and the column statistics that determine the default prior."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import parquet

import dpjax
from dpjax.data import scan
from dpjax.data.groups import extract_groups
from dpjax.data.scaling import compute_robust_scaling
from dpjax.data.table import convert_to_table
from dpjax.families import DiagonalGaussian, Gaussian, GaussianLocation
from dpjax.families.columns import bind_table

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 2))


def build_frame_with(value):
    frame = pd.DataFrame(X, columns=["a", "b"]).astype(object)
    frame.loc[7, "b"] = value
    return frame


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (build_frame_with(np.inf), "column 'b', data row 7.*inf"),
        (build_frame_with("12 cm"), "'12 cm' in column 'b', data row 7"),
        (build_frame_with(9.97e36), "column 'b', data row 7.*code for 'missing'"),
        (pd.DataFrame({"day": pd.date_range("2020-01-01", periods=3)}), "'day': dates"),
        (pd.DataFrame(X, columns=["a", "a"]), "2 columns are named 'a'"),
        (X + 1j, "complex"),
        (np.zeros((0, 2)), "no rows"),
        (np.zeros((3, 0)), "no columns"),
        (np.zeros((2, 2, 2)), "shape"),
        ([[1, 2], [3]], "differ in length"),
        (RNG.normal(size=(3, 513)), "DiagonalGaussian"),
        ("absent.csv", "absent.csv"),
    ],
)
def test_bad_data(data, message):
    with pytest.raises(dpjax.InputError, match=message):
        dpjax.fit(data)


def test_masked_values_are_missing():
    values = convert_to_table(np.ma.masked_greater(X, 2)).values
    np.testing.assert_array_equal(values, np.where(X > 2, np.nan, X))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "gibbs"}, "method must be one of 'auto', 'slice'"),
        ({"chains": 0}, "chains"),
        ({"draws": 2.5}, "draws"),
        ({"seed": -1}, "seed"),
        ({"loss": "l2"}, "loss"),
        ({"device": "quantum"}, "device"),
        ({"method": "vi", "warmup": 10}, "for samplers"),
        ({"init": [0, 1]}, "init"),
        ({"init": [0] * 199 + [-1]}, r"init\[199\] is -1,"),
        ({"init": [0.0] * 199 + [-2.0], "method": "vi"}, r"init\[199\] is -2.0,"),
        ({"init": np.array(["a"] * 199 + [-1], object)}, r"init\[199\] is -1,"),
        ({"init": [[0] * 200, [-1] * 200], "chains": 2}, r"init\[1, 0\] is -1,"),
        ({"init": [-1] * 200, "groups": [0, 1] * 100}, r"init\[0\] is -1,"),
        ({"family": Gaussian}, "family"),
        ({"prior": Gaussian()}, "prior"),
        ({"family": Gaussian(mean=[1, 2, 3])}, "mean has shape"),
        ({"family": Gaussian(df=1)}, "df must be a number above 1"),
        ({"family": Gaussian(kappa=0)}, "kappa"),
        ({"family": Gaussian(scale_matrix=[[1, 2], [2, 1]])}, "positive definite"),
        ({"family": DiagonalGaussian(scale_matrix=[[2, 1], [1, 2]])}, "diagonal"),
        ({"family": GaussianLocation(covariance=-1)}, "covariance must be positive"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(dpjax.InputError, match=message):
        dpjax.fit(X, **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: dpjax.DirichletProcess(0),
        lambda: dpjax.Gamma(1, float("nan")),
        lambda: dpjax.KGW("other"),
        lambda: dpjax.VI(truncation=0),
        lambda: dpjax.Slice(cap=-1),
    ],
)
def test_bad_objects(make):
    with pytest.raises(dpjax.InputError):
        make()


COUNTS = RNG.poisson(3, 500).astype(float)


@pytest.mark.parametrize(
    ("column", "step"),
    [
        (X[:, 0], 0),
        (COUNTS, 1),
        (COUNTS * 0.1 + RNG.integers(3, size=500) * 0.2, 0.1),
        (np.r_[COUNTS, [COUNTS.mean()] * 20], 1),
        (np.r_[COUNTS, [-9999] * 800], 1),
    ],
    ids=["continuous", "counts", "with arithmetic noise", "with a filled mean", "with a code"],
)
def test_the_resolution_is_detected(column, step):
    assert compute_robust_scaling(convert_to_table(column), True).resolution == pytest.approx(step)


def test_a_rounded_sum_is_redundant():
    assert list(
        compute_robust_scaling(
            convert_to_table(np.column_stack([X, X.sum(1)]).round(2)), True
        ).excluded_columns
    ) == ["2"]


@pytest.mark.parametrize(
    "x",
    [
        np.vstack([X, [1e6, 1e6]]),
        np.vstack([X, X + 1e6]),
        np.column_stack([X, np.r_[X.sum(1)[:-1], 50]]),
        RNG.normal(size=(30, 50)),
        np.column_stack([RNG.normal(size=50_000), np.arange(50_000) == 0]),
    ],
    ids=["outlier", "distant clusters", "one row breaks the sum", "wide", "one row differs"],
)
def test_informative_columns_are_kept(x):
    assert not compute_robust_scaling(convert_to_table(x), True).excluded_columns


TYPED = pa.table(
    {
        "x": X[:, 0],
        "price": [None, *(Decimal(f"{index**2}.71") for index in range(199))],
        "count": [None, *range(5, 204)],
        "flag": [None, True, False, True] * 50,
        "town": ["Ayr", "Bath", None, "Ayr"] * 50,
        "code": pa.array(["10", "20"] * 100).dictionary_encode(),
        "day": np.arange(200).astype("datetime64[D]"),
        "tags": [[1], [2, 3]] * 100,
    }
)
CONVERTERS = {
    "Arrow table": lambda table: table,
    "Arrow record batch": lambda table: table.to_batches()[0],
    "Polars": pl.from_arrow,
    "lazy Polars": lambda table: pl.from_arrow(table).lazy(),
    "Arrow-backed pandas": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
}


@pytest.mark.parametrize("library", CONVERTERS)
def test_a_data_frame_keeps_its_names_and_types(library):
    frame = CONVERTERS[library](TYPED)
    table, scaling, _ = bind_table(frame, None)
    assert scaling.columns == ("x", "price", "count", "flag", "town", "code")
    assert scaling.families == ("Gaussian",) * 3 + ("Bernoulli",) + ("Categorical",) * 2
    assert scaling.excluded_columns == {"day": "dates or times", "tags": "not single values"}
    assert scaling.categories == {"town": ("Ayr", "Bath"), "code": ("10", "20")}
    np.testing.assert_array_equal(table.values[1, :6], [X[1, 0], 0.71, 5, 1, 1, 1])
    assert extract_groups(frame, "code")[1].ids == ("10", "20")
    with pytest.raises(dpjax.InputError, match="For a single data set"):
        dpjax.fit_many(frame)


def test_a_series_keeps_its_name_and_type():
    assert convert_to_table(pl.Series("mass", [1.5, None])).names == ("mass",)
    for ids in (pl.Series(["b", "a"] * 100), pa.chunked_array([["b", "a"] * 100])):
        assert extract_groups(X, ids)[1].codes.tolist() == [1, 0] * 100


def test_duplicate_arrow_column_names_are_an_error():
    with pytest.raises(dpjax.InputError, match="'a'"):
        dpjax.fit(pa.table(list(X.T), names=["a", "a"]))


def test_predictions_match_the_columns_of_any_data_frame_by_name():
    is_second = np.arange(200) >= 120
    table = pa.table({"x": X[:, 0] + 10 * is_second, "y": X[:, 1] - 10 * is_second})
    mixture = dpjax.DPMixture(n_init=1, random_state=0).fit(pl.from_arrow(table))
    assert mixture.posterior_.columns == tuple(mixture.feature_names_in_) == ("x", "y")
    for convert in CONVERTERS.values():
        np.testing.assert_array_equal(mixture.predict(convert(table)), is_second)
        reordered = convert(table.select(["y", "x"]))
        np.testing.assert_array_equal(mixture.posterior_.predict(reordered, novel=False), is_second)


def test_parquet_types_are_the_same_when_read_or_streamed(tmp_path):
    path, row_count = tmp_path / "x.parquet", 140_000  # More than one chunk.
    codes = pd.Categorical(np.repeat([101, 205, 310], [70_000, 69_999, 1]))
    table = pa.table(pd.DataFrame({"store": codes}))
    prices = pa.array([Decimal("18.71"), Decimal("2.5")] * (row_count // 2))
    parquet.write_table(table.append_column("price", prices), path)
    sample = scan.scan_file(dpjax.stream_file(path), 1024, {}, lambda row_count: None)[1]
    for frame in (dpjax.read_file(path), sample):
        assert set(frame.price) == {18.71, 2.5}
        assert bind_table(frame, None)[1].categories == {"store": (101, 205, 310)}


def test_only_names_and_row_numbers_make_a_numeric_identifier(tmp_path):
    indices = np.arange(3000)
    identifiers = {"row": indices, "line": indices[::-1] + 1, "shuffled": RNG.permutation(3000)}
    measurements = {"age": indices + 18, "sparse": indices * 5 // 4}
    frame = pd.DataFrame(identifiers | measurements | {"user_id": indices * 7})
    left_out = bind_table(frame, None)[1].excluded_columns
    assert [name for name in frame if left_out.get(name) == "an identifier"] == [
        *identifiers,
        "user_id",
    ]
    frame.to_parquet(tmp_path / "x.parquet")
    sample = scan.scan_file(
        dpjax.stream_file(tmp_path / "x.parquet"), 1024, {}, lambda count: None
    )[1]
    assert scan.find_row_number_columns(sample, len(frame), ()) == list(identifiers)
