"""Tables that are prepared on the device give the results of the NumPy path."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import dpjax
from benchmarks.device.profile import profile_call
from dpjax.data.synthetic import simulate_gaussian_clusters
from dpjax.data.table import load_data
from dpjax.families import Columns, Multinomial, Poisson
from dpjax.families.columns import bind_table
from dpjax.partitions import distances
from dpjax.partitions.labeling import remove_unsupported_clusters
from dpjax.partitions.point_estimate import find_point_estimate
from dpjax.runtime import device_matrix, scoring, threads
from dpjax.runtime.dataset import Dataset, compute_missing_mask
from dpjax.runtime.device_matrix import DeviceMatrix
from dpjax.runtime.device_tiles import compute_shuffled_order

ROW_COUNT = 40_001
DEVICE = jax.devices()[0]
parametrize_source = pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(device_matrix, "MIN_DEVICE_VALUES", 1 << 16)
    monkeypatch.setattr(device_matrix, "CPU_CHUNK_VALUES", 1 << 15)
    monkeypatch.setattr(scoring, "CHUNK_VALUES", 1 << 17)


def create_mixed_table():
    """Columns: two Gaussian, their sum, a constant, a binary one, and three of counts."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROW_COUNT, 2))
    counts = rng.poisson(3, (ROW_COUNT, 3))
    table = np.column_stack([x, x.sum(1), np.ones(ROW_COUNT), x[:, 0] > 1, counts])
    table[rng.integers(ROW_COUNT, size=500), rng.choice([0, 4, 5], 500)] = np.nan
    return table.astype(np.float32)


class Tensor:
    """An array of another library, which NumPy cannot convert."""

    def __init__(self, array):
        self.array, self.ndim = array, array.ndim

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize("convert", [pytest.param(np.asarray, marks=pytest.mark.long), jnp.asarray])
def test_binding_and_tiles_equal_those_of_numpy(convert, monkeypatch):
    x, family = create_mixed_table(), Columns({5: Poisson(), (6, 7): Multinomial()})
    _, expected_scaling, expected_model = bind_table(x, family)
    monkeypatch.setattr(DeviceMatrix, "__array__", lambda *_, **__: pytest.fail("a host copy"))
    table, scaling, model = bind_table(DeviceMatrix(convert(x), DEVICE), family)
    assert scaling.excluded_columns == expected_scaling.excluded_columns
    assert set(scaling.excluded_columns) == {"2", "3"}
    assert scaling.families == expected_scaling.families
    for name in ("center", "scale", "deviation", "resolution", "missing", "log_constant"):
        np.testing.assert_allclose(getattr(scaling, name), getattr(expected_scaling, name), 1e-6)
    jax.tree.map(np.testing.assert_allclose, model, expected_model)

    mask = compute_missing_mask(table.values, scaling)
    np.testing.assert_array_equal(mask, compute_missing_mask(x, scaling))
    data = Dataset(table.values, scaling, DEVICE, model.configure_missing_values(mask), "shuffled")
    tiles = data.get_rows(np.float32).tiles
    np.testing.assert_allclose(tiles, data._build_host_tiles(np.float32), 2e-7)
    np.testing.assert_array_equal(data.observed, x[:, scaling.column_indices])


@parametrize_source
def test_an_invalid_value_is_located(convert):
    x = create_mixed_table()
    x[-1, 1] = np.inf
    with pytest.raises(dpjax.InputError, match=r"40,?00[01].* is inf"):
        dpjax.fit(convert(x), method="vi")


@parametrize_source
def test_other_numpy_operations_read_a_host_copy(convert):
    x = create_mixed_table()
    matrix, rows = DeviceMatrix(convert(x), DEVICE), np.array([5, -1, 5])
    for read in (
        lambda a: a[rows],
        lambda a: a[3:9, 1],
        lambda a: a[7, 2],
        lambda a: a[:, [4, 1]][:, 1],
        lambda a: a[rows, [0, 1, 2]],
        lambda a: a[x[:, 1] > 3],
        lambda a: a[5:5],
        lambda a: (a == a).sum(0),
        lambda a: a.T.astype(float),
        lambda a: pickle.loads(pickle.dumps(a)),
    ):
        np.testing.assert_array_equal(read(matrix), read(x), strict=True)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_dlpack_tensors_are_imported(dtype):
    x = jnp.asarray(np.arange(12).reshape(6, 2).astype(dtype))
    np.testing.assert_array_equal(load_data(Tensor(x)), np.asarray(x, np.float32), strict=True)


def test_every_prefix_of_the_shuffled_order_is_a_uniform_sample():
    order = compute_shuffled_order(ROW_COUNT, DEVICE)
    np.testing.assert_array_equal(np.sort(order), np.arange(ROW_COUNT))
    prefix = order[:8192].astype(np.int64)
    # Sorted data, periodic data, and dependence between consecutive rows.
    for bins in (
        prefix * 64 // ROW_COUNT,
        prefix % 64,
        np.diff(prefix) % ROW_COUNT * 64 // ROW_COUNT,
    ):
        assert stats.chisquare(np.bincount(bins, minlength=64)).pvalue > 1e-5


@pytest.mark.long
def test_labels_and_predictions_equal_those_computed_per_row(monkeypatch, tmp_path):
    x = simulate_gaussian_clusters(ROW_COUNT, 2, 5, seed=1)[0].astype(np.float32)
    x = np.column_stack([np.ones(ROW_COUNT, np.float32), x])
    posterior = dpjax.fit(jnp.asarray(x), method="vi", draws=16)
    labels, certainty, counts = posterior.labels, posterior.certainty, posterior.num_clusters
    representation = posterior._representation
    assert "partitions" not in vars(representation)

    patterns, partitions = representation.patterns, representation.partitions[0]
    assert len(patterns.sizes) < ROW_COUNT / 4
    np.testing.assert_array_equal(list(map(patterns.expand_values, patterns.draws)), partitions)
    np.testing.assert_array_equal(counts[0], [len(set(draw)) for draw in partitions])
    draws = partitions[:15]
    expected = remove_unsupported_clusters(
        find_point_estimate(draws), draws, shared_components=True
    )
    np.testing.assert_array_equal(labels, expected)
    np.testing.assert_array_equal(certainty, distances.compute_certainty(labels, draws))
    assert 0.5 < (certainty == 1).mean() < 1

    x[::1000, 1] = np.nan
    density, probabilities = posterior.log_density(jnp.asarray(x)), posterior.predict_proba(x)
    posterior.save(tmp_path / "fit.nc")
    for restored in (dpjax.load(tmp_path / "fit.nc"), pickle.loads(pickle.dumps(posterior))):
        np.testing.assert_array_equal(restored.labels, labels)
        np.testing.assert_array_equal(restored.predict(x[:50]), posterior.predict(x[:50]))
    monkeypatch.setattr(device_matrix, "MIN_DEVICE_VALUES", np.inf)
    np.testing.assert_allclose(density, posterior.log_density(x), atol=1e-5)
    np.testing.assert_allclose(probabilities, posterior.predict_proba(x), atol=1e-5)


@pytest.mark.long
@parametrize_source
def test_rows_are_transferred_at_most_once_and_never_return(convert, monkeypatch):
    """The guard rejects implicit transfers, and the profile counts the explicit ones."""
    monkeypatch.setattr(device_matrix, "should_copy_whole", lambda *_: True)  # As on a GPU.
    monkeypatch.setattr(device_matrix, "CPU_CHUNK_VALUES", 1 << 18)
    x, true_labels = simulate_gaussian_clusters(1 << 19, 16, 2, seed=0)
    rows = convert(x.astype(np.float32))
    # Worker threads do not inherit the guard.
    monkeypatch.setattr(threads, "_get_cpu_quota", lambda: 1)
    with jax.transfer_guard("disallow"), profile_call() as profile:
        posterior = dpjax.fit(rows, method=dpjax.VI(2, moves=False), chains=1)
        labels, certainty = posterior.labels, posterior.certainty
        predicted = posterior.predict(rows) if convert is jnp.asarray else labels
    assert max((labels == true_labels).mean(), (labels != true_labels).mean()) > 0.99
    assert (labels == predicted).mean() > 0.99 and certainty.mean() > 0.99
    # The rows take 64 bytes each. The order and the results take 20, and samples a few more.
    assert sum(profile.bytes_to_host) < rows.nbytes / 2
    copy_count = profile.bytes_to_device.count(rows.nbytes)
    assert copy_count == (convert is np.asarray)
    assert sum(profile.bytes_to_device) - copy_count * rows.nbytes < rows.nbytes / 4
