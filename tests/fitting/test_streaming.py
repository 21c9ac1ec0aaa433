import os
import threading

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.metrics import adjusted_rand_score

import dpjax
from dpjax.cli.main import main
from dpjax.data import chunked, scan
from dpjax.families import Categorical, Columns, Custom, Multinomial, Poisson
from dpjax.fitting import single, streaming
from dpjax.inference.context import FitContext, Schedule
from dpjax.inference.streaming import driver
from dpjax.inference.streaming.data_pass import MemoryChunkReader, RowAssigner
from dpjax.kernels.vi import cavi
from dpjax.runtime.progress import Progress
from dpjax.runtime.threads import use_engine_settings
from tests.fits import FRAME, documents, fitted

SIZES, SAMPLE = [150_000, 90_000, 60_000, 25], 2048
# The last cluster lies between the others, so it holds no column's extreme value.
CENTERS = np.array([[0, 0], [24, 0], [0, 24], [12, 12]])
TRUTH = np.repeat(np.arange(4), SIZES)
X = (CENTERS[TRUTH] + np.random.default_rng(0).normal(size=(len(TRUTH), 2))).astype(np.float32)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    np.save(path := tmp_path_factory.mktemp("stream") / "sorted.npy", X)
    return path


@pytest.fixture(scope="module")
def post(path):
    return dpjax.fit(dpjax.stream_file(path, sample_rows=SAMPLE), method="vi")


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked, "MAX_CHUNK_ROWS", 512)


def read_all_chunks(file):
    return pd.concat([pd.DataFrame(chunk) for _, chunk in file.read_chunks()], ignore_index=True)


def test_a_late_cluster_that_the_sample_misses_is_found(post):
    assert TRUTH[scan.sample_row_indices(len(X), SAMPLE)].max() == 2
    np.testing.assert_array_equal(post.labels, TRUTH)
    np.testing.assert_array_equal(post.predict(CENTERS), range(4))
    assert list(post.clusters.size) == SIZES and post.summary()["rows"] == len(X)
    assert post.converged and len(post.elbo) == 2 and post.elbo[1] > post.elbo[0]
    assert post.labels.dtype == np.int8 and post.certainty.dtype == np.float32
    np.testing.assert_allclose(post.clusters.weight.value, np.divide(SIZES, len(X)), atol=1e-3)


def test_the_default_prior_is_that_of_the_whole_file(post):
    """The head has only the first cluster, whose standard deviation is 1."""
    low, high = np.quantile(X[:, 0], [0.25, 0.75])
    assert post._representation.data.scaling.scale[0] == pytest.approx(
        (high - low) / 1.349, rel=0.03
    )


def test_the_elbo_covers_all_rows(post):
    """q(z) and its statistics are recomputed here, in float64 and in one piece."""
    source = post._representation
    features = source.model.family.compute_sufficient_statistics(source.data.scaling.standardize(X))
    shares = special.softmax(source.natural_parameters @ features, axis=0)
    state = source.state._replace(stats=shares @ features.T, entropy=special.entr(shares).sum())
    elbo = cavi.compute_elbo(state, source.model) - len(X) * np.log(source.data.scaling.scale).sum()
    assert post.elbo[-1] == pytest.approx(elbo, abs=1e-4 * len(X))
    np.testing.assert_allclose(post.certainty, shares.max(0), atol=1e-4)


def test_the_result_saves_and_plots_without_its_file(post, path, tmp_path):
    post.save(tmp_path / "posterior.nc")
    assert (tmp_path / "posterior.nc").stat().st_size < X.nbytes / 10
    moved = path.rename(tmp_path / "moved.npy")
    try:
        loaded = dpjax.load(tmp_path / "posterior.nc")
        assert loaded.summary() == post.summary()
        np.testing.assert_array_equal(loaded.predict(CENTERS), range(4))
        dpjax.plot.report(loaded, tmp_path / "report.html")
        assert "Of 300,025 rows, 300,025 (100.0%)" in (tmp_path / "report.html").read_text()
        with pytest.raises(dpjax.InputError, match="is gone"):
            _ = loaded.labels
        found = np.concatenate([labels for _, labels, _ in loaded.label_chunks(moved)])
        np.testing.assert_array_equal(found, TRUTH)
    finally:
        moved.rename(path)
    loaded.write_labels(tmp_path / "labels.csv")
    written = pd.read_csv(tmp_path / "labels.csv")
    assert list(written) == ["row", "cluster", "probability", "component", "outlier_score"]
    np.testing.assert_array_equal(written[["row", "cluster"]].T, [np.arange(len(X)), TRUTH])


def test_no_member_substitutes_the_subsample_for_all_rows(post):
    for member in (lambda: post.data, lambda: post.draws, post.credible_ball):
        with pytest.raises(dpjax.InputError, match="streamed"):
            member()
    for rows in (None, [len(X)], [0.5]):
        with pytest.raises(dpjax.InputError, match="rows"):
            post.coclustering(rows)
    rows = [-1, 0, 200_000, 149_999, -2, 0]
    same = TRUTH[rows][:, None] == TRUTH[rows]
    np.testing.assert_allclose(post.coclustering(rows), same, atol=1e-3)
    assert list(post.to_datatree().children) == ["posterior"]


def test_a_large_file_streams_automatically_and_svi_agrees(post, path, monkeypatch):
    assert streaming.resolve_streamed_file(path, "svi") is None
    monkeypatch.setattr(chunked, "MAX_RETAINED_VALUES", X.size - 1)
    monkeypatch.setattr(driver, "SVI_SAMPLE_ROWS", SAMPLE)
    assert streaming.resolve_streamed_file(path, "slice") is None
    found = dpjax.fit(path, method=dpjax.SVI(steps=32))
    assert found.method == "svi" and list(found.clusters.size) == SIZES
    assert found.elbo[-1] == pytest.approx(post.elbo[-1], abs=1e-4 * len(X))
    assert sum(len(rows) for rows, _, _ in found.label_chunks()) == len(X)


def test_resuming_between_passes_is_exact_for_any_worker_count(
    post, path, monkeypatch, tmp_path, capsys
):
    def run(**options):
        file = dpjax.stream_file(path, sample_rows=SAMPLE)
        return dpjax.fit(
            file, method="vi", checkpoint=tmp_path / "run.npz", **options
        )._representation

    run(progress=True)
    assert "fitting a sample" in capsys.readouterr().err
    monkeypatch.setattr("dpjax.inference.streaming.data_pass.count_workers", lambda device: 5)
    resumed = run(resume=True, progress=True)
    assert "fitting a sample" not in capsys.readouterr().err
    np.testing.assert_array_equal(resumed.stats, post._representation.stats)
    np.testing.assert_array_equal(resumed.elbo, post.elbo)
    np.testing.assert_array_equal(resumed.data.values, post._representation.data.values)


def test_minibatch_steps_raise_the_elbo_as_the_learning_rate_allows():
    import optax

    source = fitted("vi")._representation
    model, data, best = source.model, source.data, source.state
    chunks, assigner = (
        MemoryChunkReader(data.values),
        RowAssigner(model.family, data.scaling, data.device),
    )
    # The two large clusters start with mixed responsibilities.
    blur = np.eye(len(best.stats))
    blur[:2, :2] = [[0.8, 0.2], [0.2, 0.8]]
    start = best._replace(stats=blur @ best.stats)

    def compute_elbo_deficit(schedule):
        options = dpjax.SVI(batch_size=64, steps=300, schedule=schedule)
        plan = driver.plan_svi(options, chunks.row_count, chunks.values_per_row)
        context = FitContext(Schedule(1, None, None, 1, None), 0, Progress(False))
        run = driver.StreamingDriver(model, data, chunks, assigner, plan, context)
        with use_engine_settings(data.device):
            state = run.run_minibatch_steps(start, np.float64)
            coefficients = cavi.compute_logit_coefficients(state, model)
            total = assigner.run_data_pass(
                chunks, coefficients, state.stats[:, 0], np.float64, 8
            ).total
        assert state.stats[:, 0].sum() == pytest.approx(len(FRAME))
        return cavi.compute_elbo(best, model) - cavi.compute_elbo(
            driver.update_state(state, model, total), model
        )

    assert compute_elbo_deficit(1e-6) > 10
    assert (
        compute_elbo_deficit(None) < 1
        and compute_elbo_deficit(optax.cosine_decay_schedule(0.5, 300)) < 1
    )


@pytest.mark.parametrize("kind", ["columns", "big-endian", "vector", "fields", "parquet"])
def test_chunks_are_the_rows_that_read_file_gives(kind, tmp_path, small_chunks):
    x, path = np.random.default_rng(0).normal(size=(1300, 3)), tmp_path / "x.npy"
    frame = pd.DataFrame(x, np.arange(1300) ** 2, ["a", "b.c", "d"])
    if kind == "parquet":
        frame.assign(word="w").to_parquet(path := tmp_path / "x.parquet", row_group_size=700)
    else:
        arrays = [np.asfortranarray(x), x.astype(">f4"), x[:, 0], frame.to_records(index=False)]
        np.save(path, arrays[["columns", "big-endian", "vector", "fields"].index(kind)])
    expected = pd.DataFrame(dpjax.read_file(path))
    np.testing.assert_array_equal(read_all_chunks(dpjax.stream_file(path)), expected)
    if kind != "vector":
        names = list(expected)
        file = dpjax.stream_file(path, columns=[names[2], names[1], names[0]], ignore=[names[1]])
        np.testing.assert_array_equal(read_all_chunks(file), expected.iloc[:, [2, 0]])
        assert str(names[1]) in file.unused


def test_prefetching_is_concurrent_and_bounded():
    made, second = [], threading.Event()

    def items():
        for number in range(100):
            made.append(number)
            if number:
                second.set()
            yield [number]

    ahead = chunked.prefetch_items(items(), 2)
    assert next(ahead) == [0] and second.wait(60)
    ahead.close()
    assert len(made) <= 3


def simulate_late_changes(rows=20_000):
    rng, group = np.random.default_rng(0), np.arange(rows) >= rows // 2
    frame = pd.DataFrame(
        {
            "row": np.arange(rows),
            "size": rng.normal(10 * group),
            "mass": rng.normal(-10 * group),
            "visits": rng.poisson(2 + 10 * group),
            "plan": np.where(rng.random(rows) < 0.1 + 0.8 * group, "gold", "basic"),
            "code": rng.integers(3, size=rows),
            "flag": np.zeros(rows, int),
            "name": [f"n{number}x" for number in range(rows)],
        }
    )
    frame.loc[rows - 3, ["plan", "code", "flag"]] = "rare", 1, 1
    frame.loc[rows - 4, "code"] = 4
    frame.loc[rows - 40 : rows - 11, ["size", "plan"]] = None
    return frame, group, Columns({"visits": Poisson(), "code": Categorical()})


def test_the_scan_learns_what_first_appears_late(tmp_path, small_chunks):
    frame, _, family = simulate_late_changes()
    frame.to_parquet(tmp_path / "x.parquet")
    assert not np.isin([19_996, 19_997], scan.sample_row_indices(len(frame), 1024)).any()

    def bind(data, family, **options):
        return single.bind_model(data, None, family, jax.devices()[0], "shuffled", **options)

    file = dpjax.stream_file(tmp_path / "x.parquet")
    rows = streaming._bind_sample(file, 1024, family, bind, Progress(False))[1]
    expected = bind(frame, family)[1].scaling
    for name in ("columns", "families", "categories", "excluded_columns"):
        assert getattr(rows.scaling, name) == getattr(expected, name)
    assert rows.row_count == 1026


@pytest.mark.parametrize("value", [np.inf, 1e12])
def test_a_late_invalid_value_is_reported_with_its_file_row(value, tmp_path):
    x = X.copy()
    x[299_000, 1] = value
    np.save(tmp_path / "x.npy", x)
    with pytest.raises(dpjax.InputError, match="column '1', data row 299000 "):
        dpjax.fit(dpjax.stream_file(tmp_path / "x.npy", sample_rows=SAMPLE), method="vi")


def test_an_invalid_value_found_in_a_data_pass_is_reported(post, tmp_path):
    x = X.copy()
    x[299_000, 0] = np.inf
    np.save(tmp_path / "x.npy", x)
    with pytest.raises(dpjax.InputError, match="column '0', data row 299000 "):
        list(post.label_chunks(tmp_path / "x.npy"))


def test_unsupported_streaming_options_raise_an_error(path, tmp_path):
    from numpyro import distributions as dist

    (tmp_path / "short.npy").write_bytes(path.read_bytes()[:1000])
    (tmp_path / "bad.parquet").write_text("a,b")
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.save(tmp_path / "empty.npy", np.zeros((0, 2)))
    np.save(tmp_path / "changed.npy", X[:10])
    file, changed = dpjax.stream_file(path), dpjax.stream_file(tmp_path / "changed.npy")
    os.utime(tmp_path / "changed.npy", (0, 0))
    custom = Custom(dist.Normal, loc=dist.Normal(0, 20), scale=1.0)
    for message, attempt in {
        "cut short": lambda: dpjax.stream_file(tmp_path / "short.npy"),
        "Cannot read": lambda: dpjax.stream_file(tmp_path / "bad.parquet"),
        "No such file": lambda: dpjax.stream_file(tmp_path / "absent.npy"),
        "Save it as Parquet": lambda: dpjax.stream_file(tmp_path / "objects.npy"),
        "0 rows": lambda: dpjax.stream_file(tmp_path / "empty.npy"),
        "only a single": lambda: dpjax.stream_file(dpjax.datasets.path("faithful")),
        "no column '7'": lambda: dpjax.stream_file(path, columns=[7]),
        "no columns": lambda: dpjax.stream_file(path, ignore=[0, 1]),
        "has changed": lambda: dpjax.fit(changed, method="vi"),
        "Samplers": lambda: dpjax.fit(file),
        "init": lambda: dpjax.fit(file, method="vi", init=TRUTH),
        "Custom": lambda: dpjax.fit(file, method="vi", family=custom),
        "at step 3": lambda: dpjax.fit(file, method=dpjax.SVI(schedule=lambda step: step / 2)),
        "schedule": lambda: dpjax.SVI(schedule="cosine"),
    }.items():
        with pytest.raises(dpjax.InputError, match=message):
            attempt()


@pytest.mark.long
@pytest.mark.parametrize("method", ["vi", "svi"])
def test_a_mixed_file_with_late_missing_values_matches_the_fit_in_memory(
    method, tmp_path, small_chunks
):
    frame, group, family = simulate_late_changes()
    frame.to_parquet(tmp_path / "x.parquet")
    file = dpjax.stream_file(tmp_path / "x.parquet", sample_rows=4096)
    post = dpjax.fit(file, family=family, method=method)
    expected = dpjax.fit(frame, family=family, method=method)
    assert (
        adjusted_rand_score(post.labels, group)
        > 0.999
        < adjusted_rand_score(expected.labels, group)
    )
    assert post.summary()["missing"] == {"size": 30, "plan": 30}
    # The default priors differ a little, as they are measured on different rows.
    assert post.elbo[-1] == pytest.approx(expected.elbo[-1], abs=20)
    post.save(tmp_path / "posterior.nc")
    loaded = dpjax.load(tmp_path / "posterior.nc")
    assert not loaded.impute(frame.tail(40)).isna().any(axis=None)
    dpjax.plot.report(loaded, tmp_path / "report.html")
    for draw in (dpjax.plot.clusters, dpjax.plot.density, dpjax.plot.profiles):
        draw(loaded)
    dpjax.plot.coclustering(loaded), dpjax.plot.coclustering(loaded, [0, 5, -1])


@pytest.mark.long
def test_forty_small_clusters_at_the_end_are_found_beside_a_gross_outlier(tmp_path):
    rng = np.random.default_rng(0)
    truth = np.repeat(np.arange(43), [100_000] * 3 + [40] * 40)
    x = rng.normal(0, 6, (43, 8))[truth] + rng.normal(size=(len(truth), 8))
    x[1234], truth[1234] = -99999, 43
    np.save(tmp_path / "x.npy", x)
    post = dpjax.fit(dpjax.stream_file(tmp_path / "x.npy", sample_rows=16384), method="vi")
    assert (
        len(post.clusters) == 44 and adjusted_rand_score(truth[-1600:], post.labels[-1600:]) > 0.98
    )
    assert (np.diff(post.elbo) > 0).all()


@pytest.mark.long
def test_svi_fits_what_is_in_memory_with_every_member(monkeypatch):
    post = dpjax.fit(FRAME, method="svi")
    assert post.converged and post.elbo[-1] == pytest.approx(fitted("vi").elbo[-1], abs=0.5)
    assert post.draws.partitions.shape[-1] == len(post.data) == len(FRAME)
    assert (
        adjusted_rand_score(dpjax.fit(documents(), method="svi").labels, np.arange(60) // 20) == 1
    )
    monkeypatch.setattr(driver, "SVI_SAMPLE_ROWS", SAMPLE)
    np.testing.assert_array_equal(dpjax.fit(X, method="svi").labels, TRUTH)


@pytest.mark.long
def test_a_fixed_truncation_runs_the_requested_passes(tmp_path):
    counts = documents().toarray()
    np.save(tmp_path / "x.npy", counts)
    options = {"family": Multinomial(), "method": dpjax.VI(8, moves=False, max_iter=30, tol=0)}
    post, expected = (
        dpjax.fit(x, **options) for x in (dpjax.stream_file(tmp_path / "x.npy"), counts)
    )
    assert len(post.elbo) == 30 and post.elbo[-1] == pytest.approx(expected.elbo[-1], abs=0.01)


@pytest.mark.long
def test_the_command_streams_a_large_file(tmp_path, monkeypatch):
    monkeypatch.setattr(chunked, "MAX_RETAINED_VALUES", 1000)
    monkeypatch.setattr(driver, "SAMPLE_ROWS", SAMPLE)
    pd.DataFrame(X, columns=["a", "b"]).assign(truth=TRUTH).to_parquet(tmp_path / "x.parquet")
    arguments = ["--method", "vi", "--ignore", "truth", "--out", str(tmp_path / "out")]
    assert main(["fit", str(tmp_path / "x.parquet"), *arguments]) == 0
    np.testing.assert_array_equal(pd.read_csv(tmp_path / "out" / "labels.csv").cluster, TRUTH)
    post = dpjax.load(tmp_path / "out")
    assert post.columns == ("a", "b") and hasattr(post, "label_chunks")
    assert main(["simulate", str(tmp_path / "out"), "--out", str(tmp_path / "new.csv")]) == 0
