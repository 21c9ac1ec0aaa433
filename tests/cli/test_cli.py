import json
import os
import re
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import dpjax
from dpjax.cli import config, output
from dpjax.cli.main import main
from dpjax.families import Bernoulli, Categorical, Columns, DiagonalGaussian, Multinomial, Poisson
from dpjax.runtime import progress
from tests.fits import FRAME, HOSTILE, SAVED, documents, fitted, survey

FAITHFUL = dpjax.datasets.path("faithful")
FAITHFUL_TEXT = FAITHFUL.read_text()
PHASES = ("starting", "warm-up", "sampling")


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: (
        main(list(map(str, arguments))),
        capsys.readouterr().err,
    )


@pytest.fixture
def run_fit(run_command):
    return lambda *arguments: run_command(
        "fit", *arguments, "--out", "out", "--method", "vi", "--quiet"
    )


def test_default_fit_in_a_subprocess(tmp_path):
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path)}
    environment |= {"DPJAX_CACHE": "", "JAX_COMPILATION_CACHE_DIR": ""}
    command_line = [sys.executable, "-m", "dpjax", "fit", FAITHFUL, "--out", tmp_path / "out"]
    completed = subprocess.run(
        command_line, env=environment, capture_output=True, text=True, check=True
    )
    labels = pd.read_csv(tmp_path / "out/labels.csv")
    assert list(labels) == ["row", "cluster", "probability", "component", "outlier_score"]
    assert labels.row.tolist() == list(range(272))
    assert (labels.cluster < 2).mean() >= 0.95
    assert json.loads((tmp_path / "out/summary.json").read_text())["converged"]
    assert "eruptions" in completed.stdout
    assert {line.split(":")[0] for line in completed.stderr.splitlines()} == set(PHASES)
    np.testing.assert_array_equal(dpjax.load(tmp_path / "out").labels, labels.cluster)
    assert "faithful.csv" in (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert (tmp_path / "dpjax").stat().st_mode & 0o077 == 0 and any((tmp_path / "dpjax").iterdir())


@pytest.mark.parametrize(
    ("name", "save", "options"),
    [
        ("x.parquet", lambda path: FRAME.assign(id="x").to_parquet(path), ["--ignore", "id"]),
        ("x.npy", lambda path: np.save(path, FRAME.assign(id=1).to_numpy()), ["--columns", "0,1"]),
        (
            "x.CSV",
            lambda path: FRAME.to_csv(path, sep=";", decimal=",", header=False, index=False),
            ["--header-line", "0"],
        ),
    ],
)
def test_each_file_format_gives_the_same_labels_as_the_library(
    run_fit, run_command, tmp_path, name, save, options
):
    read_flags = options if "--header-line" in options else []
    save(tmp_path / name)
    assert run_fit(tmp_path / name, *options) == (0, "")
    expected = fitted("vi").labels
    np.testing.assert_array_equal(pd.read_csv("out/labels.csv").cluster, expected)
    assert run_command("predict", "out", name, "--out", "scored.csv", *read_flags) == (0, "")
    np.testing.assert_array_equal(pd.read_csv("scored.csv").cluster, expected)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.csv", FAITHFUL_TEXT.split("\n", 1)[1], "not column names"),
        (
            "x.csv",
            FAITHFUL_TEXT.replace("1.8,54", "1.8,fifty", 1),
            "'fifty' in column 'waiting', data row 1",
        ),
        ("x.csv", "a,b\n1,2,3\n4,5,6\n", "header"),
        ("x.csv", "v\n1\n\n3\n\n", "data row 1 (counting from 0) is blank"),
        ("x.csv", "a,b\n", "no rows"),
        ("x.csv", "", "x.csv"),
        ("x.parquet", FAITHFUL_TEXT, "x.parquet"),
        ("x.npy", FAITHFUL_TEXT, "x.npy"),
        ("x.xlsx", FAITHFUL_TEXT, "not an Excel workbook"),
        ("x.doc", FAITHFUL_TEXT, ".csv"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_file_prints_one_error_and_writes_nothing(
    run_fit, tmp_path, name, content, message
):
    (tmp_path / name).write_text(content)
    status, error = run_fit(tmp_path / name)
    assert status == 2 and message in error and error.count("\n") == 1
    assert not (tmp_path / "out").exists()


def test_replacing_results_requires_overwrite(run_fit):
    assert run_fit(FAITHFUL)[0] == 0
    status, error = run_fit(FAITHFUL)
    assert status == 2 and "--overwrite" in error
    assert run_fit(FAITHFUL, "--overwrite")[0] == 0


def test_predict_marks_outliers_and_matches_columns_by_name(run_command):
    new_rows = pd.concat([FRAME[:-1], pd.DataFrame({"eruptions": [90], "waiting": [-900]})])
    new_rows.assign(id="a")[["id", "waiting", "eruptions"]].to_csv("new.csv", index=False)
    assert run_command("predict", SAVED / "vi-1.nc", "new.csv", "--out", "scored.csv") == (0, "")
    scored, post = pd.read_csv("scored.csv"), dpjax.load(SAVED / "vi-1.nc")
    assert list(scored) == ["row", "cluster", "probability", "log_density", "outlier_score"]
    assert scored.outlier_score.iloc[-1] == 1 and scored.outlier_score.median() < 0.01
    assert scored.cluster.tolist() == [*post.labels[:-1], -1]
    np.testing.assert_allclose(scored.log_density, post.log_density(new_rows), atol=5e-5)
    np.testing.assert_allclose(scored.probability, post.predict_proba(new_rows).max(1), atol=5e-5)


def test_simulate_escapes_formulas_in_categories(run_command):
    saved, post = SAVED / "mixed-1.nc", fitted("mixed")
    assert run_command("simulate", saved, "--rows", 120, "--out", "new.csv") == (0, "")
    assert set(pd.read_csv("new.csv").plan) == {f"'{HOSTILE[0]}", *HOSTILE[1:]}
    np.testing.assert_allclose(pd.read_csv("new.csv").age, post.sample(120).age)


def test_predict_accepts_missing_values_and_reports_unseen_categories(run_command, capsys):
    new_rows = survey()
    new_rows.loc[:1, "plan"] = "gold"
    as_simulated = new_rows.replace(HOSTILE[0], f"'{HOSTILE[0]}")
    as_simulated.to_csv("new.csv", index=False, sep=";", decimal=",", na_rep="NA")
    assert (
        main(
            ["predict", str(SAVED / "mixed-1.nc"), "new.csv", "--out", "scored.csv"],
        )
        == 0
    )
    assert "In 2 rows, 'plan' has a category" in capsys.readouterr().out
    scored, post = pd.read_csv("scored.csv"), fitted("mixed")
    np.testing.assert_array_equal(scored.cluster, post.predict(new_rows))
    np.testing.assert_allclose(scored.log_density, post.log_density(new_rows), atol=5e-5)


@pytest.mark.long
def test_predict_reads_na_as_a_fitted_category(run_command):
    rows = pd.DataFrame({"x": np.sin(np.arange(40)), "region": ["NA", "EU", "AS", "SA"] * 10})
    post = dpjax.fit(rows, method="vi")
    post.save("fit.nc")
    new_rows = rows[rows.region == "NA"]
    new_rows.to_csv("new.csv", index=False)
    assert run_command("predict", "fit.nc", "new.csv", "--out", "scored.csv") == (0, "")
    log_density = pd.read_csv("scored.csv").log_density
    np.testing.assert_allclose(log_density, post.log_density(new_rows), atol=5e-5)


def test_sparse_rows_are_scored_and_simulated_as_sparse(run_command):
    saved, post = SAVED / "sparse-1.nc", fitted("sparse")
    sparse.save_npz("x.npz", documents())
    assert run_command("predict", saved, "x.npz", "--out", "scored.csv") == (0, "")
    np.testing.assert_array_equal(pd.read_csv("scored.csv").cluster, post.labels)
    assert "must end in .npz" in run_command("simulate", saved, "--out", "new.csv")[1]
    assert run_command("simulate", saved, "--rows", 9, "--out", "new.npz") == (0, "")
    assert (sparse.load_npz("new.npz") != post.sample(9)).nnz == 0


@pytest.mark.long
@pytest.mark.parametrize("name", ["mixed", "sparse"])
def test_command_and_library_give_the_same_fit(run_fit, name):
    if name == "mixed":
        survey().assign(day=pd.date_range("2020", periods=120)).to_csv("x.csv", index=False)
        arguments = "x.csv --family visits=Poisson --family tea,milk,beer=Multinomial"
    else:
        sparse.save_npz(arguments := "x.npz", documents())
    assert run_fit(*arguments.split()) == (0, "")
    summary = json.loads(Path("out/summary.json").read_text())
    assert summary["families"] == fitted(name).summary()["families"]
    assert list(summary["left_out"]) == (["id", "day"] if name == "mixed" else [])
    assert (
        pd.crosstab(pd.read_csv("out/labels.csv").cluster, fitted(name).labels).max().sum()
        == summary["rows"]
    )


def test_simulated_clusters_have_their_labels(run_command):
    arguments = "simulate --rows 500 --columns 8 --clusters 2 --out x.csv --labels z.csv"
    assert run_command(*arguments.split()) == (0, "")
    x, true_labels = pd.read_csv("x.csv"), pd.read_csv("z.csv").cluster
    assert x.shape == (500, 8) and set(true_labels) == {0, 1}
    assert x.groupby(true_labels).std().max(axis=None) < 1.5 < x.std().max()


def test_a_header_that_contains_a_separator_is_quoted(run_command):
    FRAME.set_axis(["x", "y;=1+1"], axis=1).to_parquet("x.parquet")
    assert run_command("fit", "x.parquet", "--out", "out", "--method", "vi", "--quiet") == (0, "")
    assert run_command("simulate", "out", "--rows", 50, "--out", "rows.csv") == (0, "")
    assert Path("rows.csv").read_text().startswith('"x","y;=1+1"\n')
    assert Path("out/labels.csv").read_text().startswith("row,cluster,probability,")


def test_column_names_are_escaped_in_csv_and_terminal_output(run_command, capsys):
    names = ['=HYPERLINK("a,b")', "\x1b[2Jx"]
    FRAME.set_axis(names, axis=1).to_csv("x.csv", index=False)
    assert main(["fit", "x.csv", "--out", "out", "--method", "vi"]) == 0
    assert "\\x1b[2Jx" in capsys.readouterr().out
    assert run_command("simulate", "out", "--rows", 50, "--seed", 3, "--out", "new.csv") == (0, "")
    new_rows = pd.read_csv("new.csv")
    assert list(new_rows) == [f"'{names[0]}", names[1]]
    np.testing.assert_allclose(new_rows, dpjax.load("out").sample(50, seed=3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit x.csv", "--out"),
        ("fit x.csv --out out --ignore id", "no column 'id'"),
        ("fit x.csv --out out --family waiting=poisson", "Did you mean 'Poisson'? See"),
        ("fit x.csv --out out --family wait=Poisson", "no column 'wait'"),
        ("fit x.csv --out out --family eruptions=Poisson", "counts must be whole numbers"),
        ("fit x.csv --out out --family Custom", "in Python"),
        ("fit x.csv --out x.csv", "not a writable directory"),
        ("predict saved.nc x.csv --out x.csv --overwrite", "also uses it"),
        ("predict saved.nc x.csv --out saved.nc --overwrite", "also uses it"),
        ("predict absent x.csv --out y.csv", "no such file"),
        ("predict x.csv saved.nc --out y.csv", "not a result"),
        ("simulate --out x.csv", "--overwrite"),
        ("simulate --out y.csv --rows 10000000000", "--rows"),
        ("simulate saved.nc --out y.csv --clusters 2", "--clusters"),
    ],
)
def test_invalid_command_prints_one_error_and_changes_no_file(
    run_command, tmp_path, arguments, message
):
    before = {"x.csv": FAITHFUL_TEXT.encode(), "saved.nc": (SAVED / "vi-1.nc").read_bytes()}
    for name, content in before.items():
        Path(name).write_bytes(content)
    status, error = run_command(*arguments.split())
    assert status == 2 and message in error and error.count("\n") == 1
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_remaining_time_and_redraws_only_on_a_terminal(
    is_terminal, capsys, monkeypatch
):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    display = progress.Progress(True)
    display.start_phase("sampling", 4000, "sweeps")
    time.sleep(0.15)
    display.advance(1000)
    display.close()
    displayed = capsys.readouterr().err
    assert re.search(r"sampling: 1,000 of 4,000 sweeps, .* gone, up to 00:\d\d left", displayed)
    assert ("\r" in displayed) == is_terminal


def test_writing_results_imports_no_slow_modules(tmp_path):
    script = """
import sys, dpjax
slow_modules = {"numpyro", "sklearn", "xarray", "matplotlib"}
assert not (slow_modules | {"pandas", "h5py"}) & set(sys.modules)
from dpjax.cli import main, output
output.write_results(output.Path(sys.argv[2]), dpjax.load(sys.argv[1]), "x", [], False)
assert not slow_modules & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, SAVED / "vi-1.nc", tmp_path], check=True)


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_outside_the_checkout(source, tmp_path):
    root, scripts = Path(__file__).parents[2], tmp_path / "venv/bin"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    run_checked = partial(subprocess.run, check=True, cwd=tmp_path, env=environment)
    run_checked([sys.executable, "-m", "venv", "venv"])
    package = f"git+{root.as_uri()}"
    if source == "wheel":
        run_checked([scripts / "pip", "wheel", "--quiet", "--no-deps", root])
        (package,) = tmp_path.glob("*.whl")
    run_checked([scripts / "pip", "install", "--quiet", "--no-compile", package])
    FRAME.to_csv(tmp_path / "x.csv", index=False)
    run_checked([scripts / "dpjax", "fit", "x.csv", "--out", "out", "--method", "vi"])
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        *output.FILES,
        output.CHECKPOINT,
    }


def test_config_files_are_parsed_into_options(tmp_path):
    galaxy = config.read_config(Path(__file__).parents[2] / "configs/galaxy.toml")
    assert galaxy["family"] == dpjax.families.Gaussian(20, 0.1, 4, 2)
    path = tmp_path / "model.toml"
    path.write_text("prior.alpha = {shape = 2, rate = 4}\n[method]\nname = 'kgw'\nratio = 0.5")
    assert config.read_config(path) == {
        "prior": dpjax.DirichletProcess(dpjax.Gamma(2, 4)),
        "method": dpjax.KGW(ratio=0.5),
    }
    path.write_text("[family]\nkapa = 1")
    with pytest.raises(dpjax.InputError, match="Did you mean 'kappa'"):
        config.read_config(path)


def test_family_flags_override_configured_column_families():
    family = config.read_config(Path(__file__).parents[2] / "configs/penguins.toml")["family"]
    assert family.families[("sex",)] == Bernoulli(dpjax.Beta(10, 10))
    base = Columns({("a", "b", "c"): Multinomial()})
    expected = Columns({("a", "b"): Multinomial(), ("c",): Poisson()})
    assert config.apply_family_flags(base, [(("c",), Poisson())], None) == expected
    flags = [(("waiting",), Categorical()), ((), DiagonalGaussian())]
    expected = Columns({("eruptions",): DiagonalGaussian(), ("waiting",): Categorical()})
    assert config.apply_family_flags(base, flags, FRAME) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("family = 'Poisson'", Poisson()),
        (
            "[[family]]\ncolumns = 'a'\nname = 'Poisson'\nrate = {shape = 2, rate = 1}",
            Columns({("a",): Poisson(dpjax.Gamma(2, 1))}),
        ),
        ("[[family]]\ncolums = ['a']", "Did you mean 'columns'"),
        ("[[family]]\ncolumns = ['a']\nnmae = 'Poisson'", "Did you mean 'name'"),
        ("[[family]]\ncolumns = ['a']\nname = 'Poison'", "Did you mean 'Poisson'"),
        ("[family]\nname = 'Poisson'\nrate = {shap = 2, rate = 1}", "Did you mean 'shape'"),
        ("[family]\nname = 'Bernoulli'\np = {a = 2}", "Beta needs 'b'"),
        ("[family]\ncolumns = ['a']", "two brackets"),
        ("family = [1]", "needs columns"),
        ("family.mean = ['a']", "family.mean must be a number or a list of numbers"),
        ("family = {name = 'Poisson', rate = 2}", "family.rate must be a Gamma table"),
        ("family = 3", "family must be text in quotes or a table, not 3"),
        ("resume = true", "unknown key 'resume'"),
    ],
)
def test_families_in_a_config(tmp_path, text, expected):
    (path := tmp_path / "model.toml").write_text(text)
    if isinstance(expected, str):
        with pytest.raises(dpjax.InputError, match=expected):
            config.read_config(path)
    else:
        assert config.read_config(path) == {"family": expected}
