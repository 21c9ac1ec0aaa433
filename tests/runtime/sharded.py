"""Checks that need several devices. ``test_sharding`` runs them in subprocesses."""

import re
from functools import partial

import jax
import numpy as np

import dpjax
from benchmarks.reference.known_cases import SAMPLERS, Z_LIMIT, measure_sampler_error
from dpjax.data.synthetic import simulate_gaussian_clusters
from dpjax.inference.mcmc import sweeps
from dpjax.kernels.mcmc.moves.split_merge import run_split_merge_move
from dpjax.kernels.mcmc.sweep import Sampler, SamplerInfo
from dpjax.runtime import devices
from tests.fits import survey


def check_enumeration(case, method, shard="rows"):
    error = measure_sampler_error(case, method, chains=64, draws=300, shard=shard)
    assert error < Z_LIMIT, error


class SplitMergeOnly(dpjax.Slice):
    def sweep(self, random_source, state, model, rows, moves):
        state, overflow = run_split_merge_move(random_source.next_stream(), state, model, rows)
        return state, SamplerInfo(overflow, np.False_, np.float64(0))


def check_vi_matches(data, method="vi", **options):
    unsharded, sharded = (
        dpjax.fit(data, method=method, shard=s, **options) for s in ("none", "rows")
    )
    assert (
        sharded._representation.data.shards
        == jax.device_count()
        > 1
        == unsharded._representation.data.shards
    )
    assert len(sharded.clusters) == len(unsharded.clusters)
    # Float32 sums differ in their order.
    np.testing.assert_allclose(sharded.elbo[-1], unsharded.elbo[-1], rtol=1e-5)
    assert np.mean(sharded.labels == unsharded.labels) > 0.995


def check_chains_match():
    x, labels = simulate_gaussian_clusters(203, 2, 3, 0)
    unsharded, sharded = (
        dpjax.fit(x, init=labels, chains=4, warmup=5, draws=20, shard=s) for s in ("none", "auto")
    )
    assert sharded._representation.data.mesh.size == jax.device_count()
    assert np.array_equal(unsharded.draws.partitions, sharded.draws.partitions)


def check_only_statistics_are_communicated():
    x, labels = simulate_gaussian_clusters(300_007, 2, 3, 0)
    mesh = devices.select_mesh(jax.devices(), "auto", len(x), 4, True)
    model, data, *_ = dpjax.fitting.single.bind_model(
        x, None, None, jax.devices()[0], "given", lambda _: mesh
    )
    with jax.enable_x64(True):
        rows, key_data = data.get_device_rows(np.float32), np.zeros((1, 2), np.uint32)
        initialize = partial(Sampler().init, key_data[0], model, rows, labels, 32)
        states = jax.tree.map(
            lambda x: np.zeros((1, *x.shape), x.dtype), jax.eval_shape(initialize)
        )
        advance = sweeps.shard_sweeps(dpjax.Slice(), mesh)
        run = jax.jit(partial(advance, dpjax.Slice()))
        text = (
            run.lower(states, model, rows, key_data, *np.int32([0, 1, 0, 1, 1])).compile().as_text()
        )
    collectives = re.findall(
        r"= (.*?) (?:all-\w+|all-to-all|collective-\w+|reduce-scatter)\(", text
    )
    shapes = [shape for line in collectives for shape in re.findall(r"\[([\d,]+)\]", line)]
    sizes = [np.prod(list(map(int, shape.split(",")))) for shape in shapes]
    assert data.shards == 4 and max(sizes) == states.stats.size, sizes


def check_different_data_are_rejected():
    try:
        dpjax.fit(np.arange(20.0) ** (1 + jax.process_index()))
    except dpjax.InputError as error:
        assert "processes differ" in str(error)
    else:
        raise AssertionError("fit accepted different data on each process.")


CHECKS = {
    "slice": partial(check_enumeration, "gaussian", "slice"),
    "moves": partial(check_enumeration, "gaussian", SplitMergeOnly()),
    "walker": partial(check_enumeration, "location, learned alpha", SAMPLERS["walker"]),
    "missing": partial(check_enumeration, "discrete and Gaussian, missing values", "slice"),
    "custom": partial(check_enumeration, "Student-t", "slice"),
    "discount": partial(check_enumeration, "discount 0.3", "slice"),
    "collapsed": partial(check_enumeration, "gaussian", "collapsed", "auto"),
    "vi": partial(check_vi_matches, simulate_gaussian_clusters(1003, 2, 4, 0)[0]),
    "vi-staged": partial(check_vi_matches, simulate_gaussian_clusters(20_011, 4, 7, 0)[0]),
    "vi-mixed": partial(
        check_vi_matches, survey()[:119], dpjax.VI(2, moves=False, max_iter=20, tol=0)
    ),
    "chains": check_chains_match,
    "communication": check_only_statistics_are_communicated,
    "different": check_different_data_are_rejected,
}
