"""``Posterior.describe``, and the formatting of its numbers."""

import numpy as np
import pandas as pd
import pytest

import dpjax
from dpjax._utils.text import format_number
from tests.fits import FRAME, HOSTILE, fitted, own_rows


def test_means_equal_those_of_pandas_at_any_level():
    extra = pd.DataFrame(
        {"rows": FRAME.waiting.where(FRAME.index % 7 > 0), "kind": np.resize(["a", "b", None], 272)}
    )
    for post in (fitted("vi"), fitted("vi").cut(3)):
        table = post.describe(extra)
        is_b = (extra.kind == "b").where(extra.kind.notna()).astype(float)
        columns = FRAME.assign(**{"rows (mean)": extra.rows, "kind = b": is_b})
        expected = np.vstack([columns.groupby(post.labels).mean(), columns.mean()])
        np.testing.assert_allclose(table[columns.columns], expected)
        assert table["rows"].tolist() == [*post.clusters.size, 272] and table.index[-1] == "all"


def test_a_description_names_the_columns_that_differ():
    lines = fitted("vi").describe(pd.Series(np.arange(272) % 2, name="noise")).description
    assert lines[1].startswith("low eruptions (2.0") and "vs 3.49), low waiting" in lines[1]
    assert "noise" not in lines[1] and fitted("vi").cut(1).describe().description[0] == "all rows"


def test_categories_and_sparse_counts_are_described():
    post = fitted("mixed")
    plans = own_rows(post).plan
    expected = (plans[plans.notna()] == HOSTILE[0]).groupby(post.labels[plans.notna()]).mean()
    np.testing.assert_allclose(post.describe()[f"plan = {HOSTILE[0]}"][:-1], expected)
    post = fitted("sparse")
    for cluster, line in enumerate(post.describe().description[:-1]):
        topic = np.flatnonzero(post.labels == cluster)[0] // 20
        assert line.startswith("high column ") and int(line.split()[2]) // 10 == topic


@pytest.mark.parametrize(
    ("extra", "message"),
    [(np.ones(5), "has 5 rows, but the fit has 272"), (["waiting"], "Pass the columns themselves")],
)
def test_invalid_extra_columns_are_an_input_error(extra, message):
    with pytest.raises(dpjax.InputError, match=message):
        fitted("vi").describe(extra)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((16562.3,), "16,562"),
        ((-0.05527,), "-0.0553"),
        ((-0.05527, 0.098), "-0.06"),
        ((-0.001, 0.1), "0.0"),
        ((0.0,), "0"),
        ((1e8 + 0.26, 0.1), "100,000,000.3"),
        ((1.2345e-9,), "1.23e-09"),
        ((np.nan,), "nan"),
    ],
)
def test_numbers_are_formatted_for_reading(arguments, expected):
    assert format_number(*arguments) == expected
