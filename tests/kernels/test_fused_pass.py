"""The fused row pass against the plain one, in Pallas's CPU interpreter, and its CUDA export."""

import jax
import numpy as np
import pytest

import dpjax
from dpjax import families
from dpjax.data.synthetic import simulate_gaussian_clusters
from dpjax.kernels.row_pass.fused import FusedRowPass
from dpjax.kernels.vi import cavi
from dpjax.numerics.precision import SCORE_ERROR

# Two thread blocks, so that each visits several blocks of rows.
INTERPRETED = FusedRowPass(multiprocessor_count=2, interpret=True)
ROW_COUNT, CAPACITY = 600, 24
KEY = np.zeros(2, np.uint32)


def prepare_pass(x, labels, kernel, family=None):
    model, rows = dpjax.prepare(x, family=family)
    rows = rows._replace(tiles=rows.tiles.astype(np.float32))
    state = jax.jit(kernel.init, static_argnums=4)(KEY, model, rows, labels, CAPACITY)
    return state, model, rows


def generate_overlapping_clusters(column_count):
    x, labels = simulate_gaussian_clusters(ROW_COUNT, column_count, 3, seed=0)
    for cluster in range(3):
        x[labels == cluster] -= 0.8 * x[labels == cluster].mean(0)
    return x, labels


def generate_tight_cluster(center, width):
    x = np.random.default_rng(0).normal(size=(ROW_COUNT, 2))
    labels = (np.arange(ROW_COUNT) < 100).astype(int)
    x[labels == 1] = center + width * x[labels == 1]
    return x, labels


@jax.jit
def step_vi(state, model, rows):
    return dpjax.VI().step(state, model, rows)[0]


def compare_vi_steps(state, model, rows):
    """Assert that the fused step is accurate; return whether the kernel, not the fallback, ran."""
    expected = step_vi(state, model, rows._replace(tiles=rows.tiles.astype(np.float64)))
    fused = step_vi(state, model, rows._replace(row_pass=INTERPRETED))
    # An error ε in the logits changes each responsibility by at most a factor of exp(2ε).
    counts = np.asarray(expected.stats[:, 0])
    np.testing.assert_allclose(fused.stats[:, 0], counts, rtol=2 * SCORE_ERROR, atol=1e-6)
    assert (
        abs(cavi.compute_elbo(fused, model) - cavi.compute_elbo(expected, model)) < 1e-4 * ROW_COUNT
    )
    return not np.array_equal(fused.stats, step_vi(state, model, rows).stats)


@pytest.mark.parametrize(
    ("family", "column_count"),
    [
        (families.Gaussian(), 16),
        pytest.param(families.Gaussian(), 10, marks=pytest.mark.long),
        pytest.param(families.DiagonalGaussian(), 5, marks=pytest.mark.long),
        pytest.param(families.GaussianLocation(), 3, marks=pytest.mark.long),
    ],
)
def test_responsibilities_match_the_float64_plain_pass(family, column_count, float64):
    x, labels = generate_overlapping_clusters(column_count)
    assert compare_vi_steps(*prepare_pass(x, labels, dpjax.VI(), family))


@pytest.mark.parametrize(
    ("center", "width", "expects_kernel"),
    [(3, 0.5, True), (0, 0.05, True), (6, 0.1, False), (0, 1e-5, False)],
)
def test_tight_and_distant_components_are_accurate(center, width, expects_kernel, float64):
    x, labels = generate_tight_cluster(center, width)
    state, model, rows = prepare_pass(
        x, labels, dpjax.VI(), families.Gaussian(0, 1e-3, 4, width**2)
    )
    assert compare_vi_steps(state, model, rows) == expects_kernel


@pytest.mark.parametrize(
    "kernel",
    [
        dpjax.Slice(cap=0.5, split_merge_every=0),
        pytest.param(dpjax.Walker(), marks=pytest.mark.long),
    ],
)
def test_a_sweep_draws_the_labels_of_the_plain_pass(kernel, float64):
    x, labels = generate_overlapping_clusters(2)
    state, model, rows = prepare_pass(x, labels, kernel)
    step = jax.jit(kernel.step)
    expected, expected_info = step(KEY, state, model, rows)
    fused, info = step(KEY, state, model, rows._replace(row_pass=INTERPRETED))
    assert not info.overflow and not expected_info.overflow
    assert (expected.labels != state.labels).mean() > 0.1
    np.testing.assert_array_equal(
        fused.labels.ravel()[:ROW_COUNT], expected.labels.ravel()[:ROW_COUNT]
    )
    np.testing.assert_array_equal(fused.stats[:, 0], expected.stats[:, 0])
    assert not np.array_equal(fused.stats, expected.stats)
    np.testing.assert_allclose(fused.stats, expected.stats, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("kernel", [dpjax.VI(), dpjax.Slice(split_merge_every=0)])
def test_batched_steps_export_for_cuda(kernel, float64):
    model, rows = dpjax.prepare(generate_overlapping_clusters(3)[0])
    rows = rows._replace(tiles=rows.tiles.astype(np.float32), row_pass=FusedRowPass(132))

    def step(key):
        state = kernel.init(key, model, rows, np.zeros(ROW_COUNT), CAPACITY)
        return kernel.step(*[key][: not isinstance(kernel, dpjax.VI)], state, model, rows)

    exported = jax.export.export(jax.jit(jax.vmap(step)), platforms=["cuda"])(np.stack([KEY, KEY]))
    assert "mosaic_gpu" in exported.mlir_module()
