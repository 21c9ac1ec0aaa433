"""Geweke's (2004) test and simulation-based calibration, on the hierarchical default model."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import dpjax
from benchmarks.reference.known_cases import SAMPLERS, SMALL_DATA_SAMPLER, Z_LIMIT
from tests.kernels.generative import (
    CAPACITY,
    JointSample,
    convert_to_rows,
    count_labels,
    create_frozen_model,
    sample_parameters,
    sample_rows,
)
from tests.marks import long_but


def compute_test_functions(joint, x):
    """Compute functions of the parameters and data, of shape (replicate_count, function_count)."""
    together = joint.labels[:, 0] == joint.labels[:, 1]
    distance = np.log(((x[:, 0] - x[:, 1]) ** 2 / joint.scale).sum(1))
    counts = count_labels(joint.labels)
    cluster_counts = (counts > 0).sum(1)
    return np.column_stack(
        [
            cluster_counts,
            counts.max(1),
            together,
            together * distance,
            distance,
            joint.alpha,
            joint.alpha * cluster_counts,
            np.log(joint.scale),
            np.log(joint.scale) ** 2,
        ]
    )


def compute_geweke_error(kernel, model):
    """Compute the largest drift of a test function's mean, in standard errors.

    Replicates start from the joint distribution, and alternate sweeps with new data. The standard
    errors are those of independent paired differences.
    """
    rng, replicate_count, resolution = np.random.default_rng(0), 3000, 0.6
    joint = sample_parameters(
        rng, replicate_count, row_count=5, column_count=2, resolution=resolution
    )
    before = compute_test_functions(joint, sample_rows(rng, joint, resolution))

    @jax.jit
    @jax.vmap
    def run_sweep(key, joint, x):
        state = kernel.init(key, model, convert_to_rows(x), joint.labels, CAPACITY)
        sticks = None if state.sticks is None else joint.sticks
        state = state._replace(alpha=joint.alpha, hyper=joint.scale[None], sticks=sticks)
        state, info = kernel.step(key, state, model, convert_to_rows(x))
        sticks = joint.sticks if state.sticks is None else state.sticks
        return JointSample(state.alpha, sticks, state.hyper[0], state.labels[0]), info

    for keys in jax.random.split(jax.random.key(0), (12, replicate_count)):
        x = sample_rows(rng, joint, resolution)
        joint, info = jax.tree.map(np.asarray, run_sweep(keys, joint, x))
        assert not info.overflow.any() and not info.imprecise.any()
    change = compute_test_functions(joint, x) - before
    return np.max(abs(change.mean(0)) / change.std(0) * np.sqrt(replicate_count))


@pytest.mark.parametrize("sampler", long_but(["slice"], SAMPLERS))
def test_geweke(sampler, float64):
    assert compute_geweke_error(SAMPLERS[sampler], create_frozen_model(2, resolution=0.6)) < Z_LIMIT


@pytest.mark.long
def test_geweke_with_sequential_moves_and_reassignments(float64):
    assert (
        compute_geweke_error(SMALL_DATA_SAMPLER, create_frozen_model(2, resolution=0.6)) < Z_LIMIT
    )


@pytest.mark.long
def test_geweke_detects_a_wrong_resolution(float64):
    assert compute_geweke_error(dpjax.KGW(), create_frozen_model(2, resolution=0.0)) > Z_LIMIT


@pytest.mark.long
def test_calibration_at_two_hundred_rows(float64):
    """Chains start from one cluster. The true value's rank among thinned draws must be uniform."""
    rng, replicate_count, draw_count, thin, resolution = np.random.default_rng(0), 300, 9, 400, 0.05
    truth = sample_parameters(
        rng, replicate_count, row_count=200, column_count=1, resolution=resolution
    )
    x, model, kernel = (
        sample_rows(rng, truth, resolution),
        create_frozen_model(1, resolution),
        dpjax.Slice(),
    )

    def run_chain(capacity, key, x):
        def run_sweep(state, inputs):
            state, info = kernel.step(inputs[0], state, model, convert_to_rows(x), inputs[1])
            return state, info.overflow | info.imprecise

        def run_draw(state, keys):
            state, failed = jax.lax.scan(
                run_sweep, state, (keys, (jnp.arange(thin) % 4 == 0).astype(int))
            )
            return state, (
                JointSample(state.alpha, None, state.hyper[0], state.labels[0]),
                failed.any(),
            )

        initial = kernel.init(key, model, convert_to_rows(x), jnp.zeros(200), capacity)
        return jax.lax.scan(run_draw, initial, jax.random.split(key, (draw_count + 2, thin)))[1]

    sampled, keys, pending = None, jax.random.split(jax.random.key(0), replicate_count), np.s_[:]
    # A chain that overflows is repeated from the start, with the same keys and a larger capacity.
    for capacity in (32, 64, 192):
        run_chains = jax.jit(jax.vmap(partial(run_chain, capacity)))
        result, failed = jax.tree.map(np.array, run_chains(keys[pending], x[pending]))
        sampled = sampled or result
        jax.tree.map(
            lambda target, part, indices=pending: target.__setitem__(indices, part), sampled, result
        )
        pending = np.arange(replicate_count)[pending][failed.any(1)]
        if not len(pending):
            break
    assert not len(pending)
    values = [
        compute_test_functions(jax.tree.map(lambda a, i=i: a[:, i], sampled), x)
        for i in range(2, draw_count + 2)
    ]
    values = np.array([compute_test_functions(truth, x), *values])
    values += 1e-9 * rng.normal(size=values.shape)  # Ties are broken at random.
    for ranks in (values[1:] < values[0]).sum(0).T:
        assert stats.chisquare(np.bincount(ranks, minlength=draw_count + 1)).pvalue > 1e-4
