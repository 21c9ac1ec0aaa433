"""``--clusters``, ``--no-merge``, ``--describe``, ``dpjax cut`` and ``dpjax predict --keep``."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dpjax
from dpjax.cli.main import main
from tests.fits import FRAME, HOSTILE, SAVED, fitted

FIT = ["fit", "rows.csv", "--out", "out", "--method", "vi", "--quiet"]
OUTCOME = np.where(FRAME.eruptions > 3, HOSTILE[1], "short")


@pytest.fixture(autouse=True)
def write_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FRAME.assign(outcome=OUTCOME).to_csv("rows.csv", index=False)


@pytest.mark.parametrize(("flags", "expected"), [(["--no-merge"], 3), (["--clusters", "1"], 1)])
def test_flags_select_the_level(flags, expected):
    assert main([*FIT, "--ignore", "outcome", *flags]) == 0
    labels = pd.read_csv("out/labels.csv")
    assert labels.cluster.nunique() == expected
    np.testing.assert_array_equal(labels.component, fitted("vi").component_labels)


def test_cut_writes_another_level_with_the_described_columns(capsys):
    assert main([*FIT, "--describe", "outcome"]) == 0
    assert (
        dpjax.load("out").columns == tuple(FRAME) and "outcome = short" in capsys.readouterr().out
    )
    assert main(["cut", "out", "--clusters", "3"]) == 0
    labels = pd.read_csv("out/clusters-3/labels.csv").cluster
    np.testing.assert_array_equal(labels, fitted("vi").cut(3).labels)
    assert pd.read_csv("out/labels.csv").cluster.nunique() == 2
    summary = json.loads(Path("out/clusters-3/summary.json").read_text())
    is_short = pd.Series(OUTCOME == "short")
    expected = [*is_short.groupby(labels).mean(), is_short.mean()]
    np.testing.assert_allclose(summary["described_columns"]["outcome = short"], expected)
    report = Path("out/clusters-3/report.html").read_text("utf-8")
    assert "outcome = short (not fitted)" in report and HOSTILE[1] not in report
    assert "Hierarchy of the components" in report and "3 clusters in rows.csv" in report
    for arguments, message in [("3", "--overwrite"), ("9", "exceeds the 3 components")]:
        assert main(["cut", "out", "--clusters", arguments]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--describe", "absent"], "no column 'absent'"),
        (["--clusters", "2", "--no-merge"], "merge=False"),
        (["--describe", "waiting", "--by", "outcome"], "is for the report of one fit"),
    ],
)
def test_invalid_flags_fail_before_the_fit(flags, message, capsys):
    assert main([*FIT, *flags]) == 2
    assert message in capsys.readouterr().err and not Path("out").exists()


def test_predict_keeps_identifiers_as_written(capsys):
    ids = ["007", "NA", "-1", HOSTILE[0], ""]
    FRAME[:5].assign(id=ids, cluster=list("abcde")).to_csv("new.csv", index=False)
    command = ["predict", str(SAVED / "vi-1.nc"), "new.csv", "--out", "scored.csv", "--keep"]
    assert main([*command, "absent"]) == 2 and "no column 'absent'" in capsys.readouterr().err
    assert main([*command, "id,cluster,waiting"]) == 0
    scored = pd.read_csv("scored.csv", dtype={"id": str}, keep_default_na=False)
    assert scored.id.tolist() == ["007", "NA", "-1", f"'{HOSTILE[0]}", ""]
    assert scored.input_cluster.tolist() == list("abcde")
    np.testing.assert_array_equal(scored.waiting, FRAME.waiting[:5])


@pytest.mark.long
def test_a_streamed_fit_describes_a_column():
    FRAME.assign(outcome=OUTCOME).to_parquet("rows.parquet")
    flags = ["--out", "out", "--method", "svi", "--quiet", "--describe", "outcome"]
    assert main(["fit", "rows.parquet", *flags]) == 0
    post = dpjax.load("out")
    expected = pd.Series(OUTCOME == "short").groupby(post.labels).mean()
    np.testing.assert_allclose(post.describe()["outcome = short"][:-1], expected)
