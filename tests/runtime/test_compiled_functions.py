"""Properties of the compiled functions on every platform."""

import math
import re
import subprocess
import sys
from functools import partial

import chex
import jax
import numpy as np
import numpyro.distributions as dist
import pytest
import scipy.sparse

import dpjax
from benchmarks.reference.known_cases import SAMPLERS
from dpjax import families
from dpjax.inference.mcmc import sweeps
from dpjax.inference.vi import executor
from dpjax.kernels.row_pass import scoring
from dpjax.kernels.vi.ascent import Ascent
from dpjax.numerics.random_sources import HostRandomSource

ROW_COUNT, CAPACITY = 40_000, 32
X = np.random.default_rng(0).normal(size=(ROW_COUNT, 3))
KEY_DATA = np.zeros((2, 2), np.uint32)


def create_mixed_data(has_missing_values):
    counts = np.random.default_rng(1).poisson(2, (ROW_COUNT, 4))
    x = np.column_stack([X, X**2, X[:, 0] ** 3, counts, counts[:, 0] > 1])
    x[::7, ::2] = np.nan if has_missing_values else x[::7, ::2]
    return x, families.Columns(
        {
            (3, 4): families.DiagonalGaussian(),
            (5, 6): families.GaussianLocation(),
            (7, 8): families.Multinomial(),
            9: families.Poisson(),
            10: families.Categorical(),
        }
    )


DATASETS = {
    "Gaussian": (X, None),
    "every conjugate family": create_mixed_data(False),
    "missing values": create_mixed_data(True),
    "sparse": (scipy.sparse.csr_array(X > 1), None),
    "Custom": (
        X,
        families.Custom(dist.StudentT, df=4.0, loc=dist.Normal(), scale=dist.LogNormal()),
    ),
}


def prepare_dataset(name):
    x, family = DATASETS[name]
    model, rows = dpjax.prepare(x, prior=dpjax.DirichletProcess(dpjax.Gamma(2, 2)), family=family)
    return model, rows._replace(tiles=rows.tiles.astype(np.float32))


def trace_initial_states(kernel, model, rows):
    def init(key_data):
        return kernel.init(key_data, model, rows, np.zeros(ROW_COUNT), CAPACITY)

    return jax.eval_shape(jax.vmap(init), KEY_DATA)


def check_lowering(function, *arguments, max_size=ROW_COUNT * CAPACITY, expects_products=True):
    """Check for CUDA and TPU: full-precision products, no host callback, and no n × K array."""
    for platform in ("cuda", "tpu"):
        text = jax.export.export(jax.jit(function), platforms=[platform])(*arguments).mlir_module()
        products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
        assert products or not expects_products
        assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
        assert "callback" not in text
        shapes = set(re.findall(r"tensor<((?:\d+x)+)", text))
        assert max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes) < max_size


@pytest.mark.parametrize(
    ("sampler", "dataset"),
    [
        *((sampler, "Gaussian") for sampler in SAMPLERS),
        *(("slice", dataset) for dataset in ("missing values", "sparse", "Custom")),
        pytest.param("slice", "every conjugate family", marks=pytest.mark.long),
    ],
)
def test_samplers_lower_for_accelerators(sampler, dataset, float64):
    kernel, (model, rows) = SAMPLERS[sampler], prepare_dataset(dataset)
    step = jax.vmap(kernel.step, (0, 0, None, None))
    arguments = KEY_DATA, trace_initial_states(kernel, model, rows), model, rows
    check_lowering(step, *arguments, expects_products=dataset != "sparse")


def test_the_driver_lowers_for_accelerators(float64):
    kernel, (model, rows) = dpjax.Slice(), prepare_dataset("Gaussian")
    arguments = (
        trace_initial_states(kernel, model, rows),
        model,
        rows,
        KEY_DATA,
        *np.int32([0, 9, 3, 1, 1]),
    )
    check_lowering(
        lambda *a: sweeps.run_sweeps(kernel, *a), *arguments, max_size=sweeps.BUFFER_BYTES
    )


@pytest.mark.parametrize("dataset", DATASETS)
def test_vi_and_scoring_lower_for_accelerators(dataset, float64):
    model, rows = prepare_dataset(dataset)
    states, merge_candidates = (
        trace_initial_states(dpjax.VI(), model, rows),
        np.zeros((2, 8, CAPACITY), bool),
    )
    ascents = Ascent(states, states.stats, *np.zeros((3, 2)))
    limits = executor.LoopLimits(np.ones(2, np.int32), *np.zeros((2, 2)), np.True_, np.True_)
    check_lowering(executor.run_iterations, ascents, model, rows, merge_candidates, limits)

    stats = np.zeros((CAPACITY, model.family.statistic_count))
    hyper = model.family.initialize_hyperparameters(stats)
    labels = partial(scoring.sample_labels, draw_count=4)
    expects_products = dataset not in ("sparse", "Custom")
    check_lowering(
        labels, KEY_DATA[0], model.family, rows, stats, expects_products=expects_products
    )
    parameters = model.family.compute_predictive_parameters(
        HostRandomSource(np.random.default_rng(0)), hyper, stats
    )
    mixture = scoring.BlockedMixture(np.zeros(CAPACITY), parameters, np.zeros(CAPACITY, np.int32))
    mixture = jax.tree.map(
        lambda a: a[None].astype(np.float32 if a.dtype == float else a.dtype), mixture
    )
    check_lowering(lambda *a: scoring.score_tiles(*a, "shares", 3), model.family, rows, mixture)


def test_a_users_own_jit_in_float32_reports_overflow_and_traces_once():
    kernel, key = dpjax.Slice(), jax.random.key(0)
    step = jax.jit(chex.assert_max_traces(kernel.step, n=2))
    model, rows = dpjax.prepare(X[:50])
    state = jax.jit(kernel.init, static_argnums=4)(key, model, rows, np.arange(50) % 2, 2)
    unchanged, info = step(key, state, model, rows)
    assert info.overflow
    chex.assert_trees_all_equal(unchanged, state)
    next_state, info = step(key, kernel.grow(state, 32), model, rows)
    assert not info.overflow and next_state.stats[:, 0].sum() == 50
    model, rows = dpjax.prepare(X[50:100])
    assert np.isfinite(step(key, next_state, model, rows)[1].log_likelihood)


@pytest.mark.parametrize("method", ["slice", "vi"])
def test_new_data_of_the_same_shape_do_not_recompile(method, caplog):
    def list_compilations(x, alpha, seed):
        caplog.clear()
        with jax.log_compiles():
            options = {"chains": 1, "draws": 20, "seed": seed}
            dpjax.fit(x, prior=dpjax.DirichletProcess(alpha), method=method, **options).summary()
        return [record for record in caplog.messages if record.startswith("Compiling")]

    assert list_compilations(X[:150, :1], 1.0, 0)
    assert not list_compilations(7 * X[150:300, :1] + 3, 0.5, 1)


def test_import_loads_no_optional_library_and_changes_no_setting():
    script = """
import sys, jax
before = dict(jax.config.values)
import dpjax
assert jax.config.values == before
assert not jax._src.xla_bridge.backends_are_initialized()
assert not {"pandas", "sklearn", "numpyro", "xarray", "matplotlib"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
