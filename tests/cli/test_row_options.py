"""The command's options that name a column with one value for each row."""

import json

import numpy as np
import pandas as pd
import pytest

from dpjax.cli.main import main

TRUE_LABELS = np.arange(200) % 2


@pytest.fixture
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).normal(size=(200, 2)) + 6 * TRUE_LABELS[:, None]
    return pd.DataFrame(x, columns=["a", "b"])


def run_fit(arguments):
    assert main(f"fit {arguments} --out out --method vi --quiet".split()) == 0
    with open("out/summary.json") as file:
        return json.load(file)


@pytest.mark.parametrize("is_streamed", [False, pytest.param(True, marks=pytest.mark.long)])
def test_the_weight_column_is_read_but_not_modeled(frame, is_streamed, monkeypatch):
    monkeypatch.setattr("dpjax.fitting.streaming.is_large_file", lambda path: is_streamed)
    frame.assign(w=1 + 2 * TRUE_LABELS, other=0.5).to_parquet("x.parquet")
    summary = run_fit("x.parquet --columns a,b --weight-column w")
    assert summary["columns"] == ["a", "b"] and len(pd.read_csv("out/labels.csv")) == 200
    weights = sorted(cluster["weight"]["value"] for cluster in summary["clusters"])
    np.testing.assert_allclose(weights, [0.25, 0.75], atol=0.02)


def test_an_invalid_weight_names_its_row(frame, capsys):
    frame.assign(w=np.where(np.arange(200) == 7, -1, 1)).to_csv("x.csv", index=False)
    assert main(["fit", "x.csv", "--out", "out", "--weight-column", "w"]) == 2
    assert "sample_weight is -1 in data row 7" in capsys.readouterr().err


@pytest.mark.parametrize("by", ["", pytest.param("--by site", marks=pytest.mark.long)])
def test_known_labels_give_a_class_column(frame, by):
    classes = np.array(["007", "=1+1"])[TRUE_LABELS]
    frame.assign(kind=np.where(np.arange(200) < 6, classes, ""), site="s").to_csv("x.csv")
    run_fit(f"x.csv --columns a,b --known-labels kind {by}")
    assert main(["predict", "out", "x.csv", "--out", "scored.csv"]) == 0
    for path in ("out/labels.csv", "scored.csv"):
        actual = pd.read_csv(path, dtype=str)["class"]
        np.testing.assert_array_equal(actual, np.array(["007", "'=1+1"])[TRUE_LABELS])
