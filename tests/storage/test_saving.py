import dataclasses
import json
import pickle
import warnings
import zlib

import arviz
import h5netcdf
import jax
import numpy as np
import pytest
from scipy import sparse, stats
from scipy.special import logsumexp

import dpjax
from dpjax.families.columns import bind_table
from dpjax.storage import codec, netcdf
from tests.fits import FRAME, RECIPES, SAVED, documents, fitted, own_rows, survey

EXPECTED = json.loads((SAVED / "expected.json").read_text())
SWAPPED = FRAME[["waiting", "eruptions"]]
parametrize_methods = pytest.mark.parametrize("method", ["vi", "slice"])


def convert_to_comparable(value):
    if sparse.issparse(value):
        return value.toarray()
    return value.to_dict("list") if hasattr(value, "columns") else value


def round_trip_json(value):
    return codec.decode(json.loads(json.dumps(codec.encode(value, write_array=None))), None, None)


def assert_same_result(first, second, rows=SWAPPED):
    assert first.summary() == second.summary()
    for member in (
        lambda post: post.labels,
        lambda post: post.certainty,
        lambda post: post.data,
        lambda post: post.traces,
        lambda post: post.elbo,
        lambda post: vars(post.draws),
        lambda post: post.sample(5),
        lambda post: post.log_density(rows),
        lambda post: post.predict_proba(rows),
    ):
        np.testing.assert_equal(
            convert_to_comparable(member(first)), convert_to_comparable(member(second))
        )


@parametrize_methods
def test_a_loaded_or_pickled_result_is_the_same(method, tmp_path):
    fitted(method).save(tmp_path / "posterior.nc")
    assert_same_result(dpjax.load(tmp_path), fitted(method))
    assert_same_result(pickle.loads(pickle.dumps(fitted(method))), fitted(method))


@pytest.mark.long
@pytest.mark.parametrize("name", ["mixed", "sparse", "custom"])
def test_a_loaded_result_of_any_family_is_the_same(name, tmp_path):
    post = RECIPES[name]()
    post.save(tmp_path / "posterior.nc")
    loaded, rows = dpjax.load(tmp_path), own_rows(post)
    assert_same_result(loaded, post, rows)
    pointwise = loaded.to_datatree(log_likelihood=True)["log_likelihood"]["x"].values[0]
    # A draw's density is unbiased for the predictive; its logarithm is not.
    ratios = np.exp(pointwise - post.log_density(rows)).mean(1)
    assert stats.ttest_1samp(ratios, 1).pvalue > 1e-4
    if name == "mixed":
        rows = rows[rows[["tea", "milk", "beer"]].sum(axis=1) > 0]
    if name != "sparse":
        np.testing.assert_equal(
            convert_to_comparable(loaded.impute(rows)), convert_to_comparable(post.impute(rows))
        )


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.long] * n.startswith("custom")) for n in EXPECTED],
)
def test_files_of_every_format_version_load(name):
    post, expected = dpjax.load(SAVED / name), EXPECTED[name]
    assert np.bincount(post.labels).tolist() == expected["sizes"]
    actual = post.log_density(own_rows(post))[:3]
    np.testing.assert_allclose(actual, expected["log_density"], rtol=1e-9)
    assert f"vi-{netcdf.FORMAT_VERSION}.nc" in EXPECTED


@pytest.mark.parametrize("name", sorted({*dpjax.families.__all__} - {"Custom"}))
def test_every_family_can_be_saved(name):
    frame = survey()
    data = {"Columns": frame, "Bernoulli": frame[["member"]]}.get(name, frame[["tea", "beer"]])
    _, scaling, bound = bind_table(data, getattr(dpjax.families, name)())
    leaves, structure = jax.tree.flatten(round_trip_json(bound))
    assert structure == jax.tree.structure(bound)
    np.testing.assert_equal(leaves, jax.tree.leaves(bound))
    np.testing.assert_equal(vars(round_trip_json(scaling)), vars(dataclasses.replace(scaling)))


def test_builtin_distributions_can_be_saved_and_others_are_rejected():
    from numpyro import distributions as dist

    class UserDefined(dist.Normal):
        pass

    assert round_trip_json(dist.Binomial) is dist.Binomial
    for prior in (dist.InverseGamma(2.0, 3.0), dist.TruncatedNormal(1.0, 2.0, low=0.0)):
        assert round_trip_json(prior).log_prob(0.7) == prior.log_prob(0.7)
    assert round_trip_json(dist.Normal(0.0, 2.0).expand([3])).batch_shape == (3,)
    shifted = dist.TransformedDistribution(dist.Normal(), dist.transforms.ExpTransform())
    for value in (UserDefined, UserDefined(), lambda loc: dist.Normal(loc)):
        with pytest.raises(dpjax.InputError, match="only NumPyro's own"):
            codec.encode(value, write_array=None)
    with pytest.raises(dpjax.InputError, match="prior TransformedDistribution"):
        codec.encode(shifted, write_array=None)


def test_arviz_reads_categories_missing_values_and_sparse_counts():
    observed, frame = arviz.from_netcdf(SAVED / "mixed-1.nc").observed_data, survey()
    np.testing.assert_array_equal(observed["x"].sel(column="age"), frame.age)
    code = observed["category_code"].values[observed["category_label"].values == "<img src=x>"]
    np.testing.assert_array_equal(
        observed["x"].sel(column="plan") == code, frame.plan == "<img src=x>"
    )
    observed = fitted("sparse").to_datatree()["observed_data"]
    counts = sparse.coo_array(
        (observed["count"].values, (observed["count_row"].values, observed["count_column"].values)),
        (60, 200),
    )
    np.testing.assert_array_equal(counts.toarray(), documents().toarray())


def test_the_file_stores_the_fitted_rows_and_the_excluded_columns(tmp_path):
    x = np.insert(FRAME.to_numpy(), 1, 7.0, axis=1)
    post, new = dpjax.fit(x, method="vi"), x.copy()
    x[::2] = 0
    post.save(tmp_path / "x.nc")
    loaded = dpjax.load(tmp_path / "x.nc")
    np.testing.assert_allclose(loaded.data, FRAME, rtol=1e-12)
    assert loaded.columns == ("0", "2") and loaded.summary()["left_out"] == {"1": "constant"}
    np.testing.assert_array_equal(loaded.predict(new), post.predict(new))


def test_a_file_is_replaced_only_with_overwrite_and_atomically(tmp_path):
    path = tmp_path / "x.nc"
    path.write_text("earlier")
    with pytest.raises(dpjax.InputError, match="overwrite=True"):
        fitted("vi").save(path)
    unserializable = dpjax.load(SAVED / "vi-1.nc")
    unserializable.provenance = {"value": object()}
    with pytest.raises(TypeError, match="not JSON serializable"):
        unserializable.save(path, overwrite=True)
    assert path.read_text() == "earlier" and list(tmp_path.iterdir()) == [path]
    fitted("vi").save(path, overwrite=True)
    assert dpjax.load(path).method == "vi"


def flip_data_bit(path):
    content = bytearray(path.read_bytes())
    content[content.index(FRAME.to_numpy()[:3].tobytes())] ^= 1
    path.write_bytes(content)


def increment_format_version(path):
    with h5netcdf.File(path, "a") as file:
        file.attrs["dpjax_format"] = netcdf.FORMAT_VERSION + 1


def replace_class_name(path):
    with h5netcdf.File(path, "a") as file:
        manifest = file["dpjax/manifest"][...].tobytes().replace(b"NormalWishart", b"pathlib.Path ")
        file["dpjax/manifest"][...] = np.frombuffer(manifest, np.uint8)
        file.attrs["dpjax_checksum"] = zlib.crc32(manifest)


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: path.unlink(), "no such file"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "damaged"),
        (lambda path: path.write_bytes(pickle.dumps({})), "not a result"),
        (lambda path: h5netcdf.File(path, "w").close(), "netCDF file, but not"),
        (flip_data_bit, "damaged.*checksum"),
        (increment_format_version, "newer format"),
        (replace_class_name, "pathlib.Path.*does not know"),
    ],
)
def test_an_invalid_file_is_named_in_the_error(tmp_path, corrupt_file, message):
    path = tmp_path / "x.nc"
    path.write_bytes((SAVED / "vi-1.nc").read_bytes())
    corrupt_file(path)
    with pytest.raises(dpjax.InputError, match=f"x.nc.*{message}"):
        dpjax.load(path)


def test_an_unregistered_class_is_not_saved():
    @dataclasses.dataclass
    class UserDefined:
        value: int

    with pytest.raises(dpjax.InputError, match="UserDefined"):
        codec.encode((1, UserDefined(2)), write_array=None)


def test_arviz_opens_the_file():
    opened = arviz.from_netcdf(SAVED / "slice-1.nc")
    np.testing.assert_array_equal(opened.observed_data["x"].sel(column="waiting"), FRAME.waiting)
    table = arviz.summary(opened, var_names=["entropy"], round_to="none")
    expected = fitted("slice").diagnostics.quantities["entropy"]
    assert table.ess_bulk.item() == pytest.approx(expected.ess_bulk)


@parametrize_methods
def test_arviz_loo_is_slightly_below_the_in_sample_density(method):
    post = fitted(method)
    tree = post.to_datatree(log_likelihood=True)
    pointwise = tree["log_likelihood"]["x"]
    assert pointwise.shape == (*post.num_clusters.shape, len(FRAME))
    density = post.log_density(FRAME)
    averaged = logsumexp(pointwise, axis=(0, 1), b=1 / post.num_clusters.size)
    assert np.median(abs(averaged - density)) < 0.03
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loo = arviz.loo(tree)
    # The difference estimates the parameter count: 11 for two Gaussians, and 17 for three.
    assert 5 < density.sum() - loo.elpd < 30


def test_arviz_plots_the_traces():
    tree = fitted("slice").to_datatree()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert "entropy" in arviz.plot_trace(tree).viz["plot"].data_vars


@pytest.mark.long
def test_pointwise_densities_align_with_thinned_draws():
    post = dpjax.fit(FRAME, chains=2, max_sweeps=2500, warmup=50)
    tree, partitions = post.to_datatree(log_likelihood=True), post.draws.partitions
    assert partitions.shape[1] < post.num_clusters.shape[1]
    occupied = [[len(np.unique(labels)) for labels in chain] for chain in partitions]
    np.testing.assert_array_equal(tree["posterior"]["num_clusters"], occupied)
    assert tree["log_likelihood"]["x"].shape == partitions.shape
