"""Every sampler against the posterior enumerated over all partitions."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import dpjax
from benchmarks.reference.known_cases import (
    CASES,
    PRIOR_CASES,
    SAMPLERS,
    Z_LIMIT,
    compute_worst_error,
    get_exact_posterior,
    measure_sampler_error,
)
from dpjax.inference.mcmc import chains, initialization
from dpjax.kernels.mcmc import gibbs
from dpjax.kernels.mcmc.partition import PartitionSampler
from dpjax.priors.dirichlet import DirichletWeights
from dpjax.runtime import dataset
from tests.marks import long_but

QUICK_CASES = {
    *((sampler, "plane, learned alpha") for sampler in SAMPLERS if sampler in ("slice", "walker")),
    *(("slice", case) for case in ("location", "default, with ties")),
    ("slice", "discrete and Gaussian, missing values"),
    ("slice", "three components"),
    ("collapsed", "discount 0.3"),
}


@pytest.mark.parametrize(
    ("name", "mean", "three_to_five", "together", "evidence"),
    [
        ("location", 4.47145, [0.06392, 0.49231, 0.35821], 0.06190, -13.19691),
        ("location, learned alpha", 4.38387, [0.09765, 0.50591, 0.31512], 0.06661, -14.20916),
        ("discount 0.3", 5.26889, [0.01587, 0.20970, 0.39255], 0.03707, -12.31026),
        ("discount 0.7", 6.69577, [0.00198, 0.03101, 0.12887], 0.01406, -12.09070),
        ("gaussian", 3.03599, [0.43939, 0.21204, 0.04878], 0.55640, -11.37595),
    ],
)
def test_enumeration_matches_reference_values(name, mean, three_to_five, together, evidence):
    expected = get_exact_posterior(name)
    p = expected.num_clusters
    actual = [p @ np.arange(1, 10), *p[2:5], expected.coclustering[5, 6], expected.log_evidence]
    np.testing.assert_allclose(actual, [mean, *three_to_five, together, evidence], atol=2e-5)


@pytest.mark.parametrize(
    ("sampler", "case"),
    [
        pytest.param(
            sampler, case, marks=() if (sampler, case) in QUICK_CASES else pytest.mark.long
        )
        for sampler in SAMPLERS
        for case in [*CASES, *PRIOR_CASES]
        if case in CASES or isinstance(SAMPLERS[sampler], PartitionSampler)
        if (sampler, case) != ("collapsed", "Multinomial, sparse")
    ],
)
def test_matches_enumeration(sampler, case):
    assert measure_sampler_error(case, SAMPLERS[sampler]) < Z_LIMIT


@pytest.mark.parametrize("sampler", long_but(["slice"], SAMPLERS))
def test_insufficient_capacity_grows_and_matches_enumeration(sampler, monkeypatch):
    requested = []

    def round_up_to_64(capacity):
        requested.append(capacity)
        return max(capacity, 64)

    monkeypatch.setattr(initialization, "round_up_capacity", lambda capacity: 3)
    monkeypatch.setattr(chains, "round_up_capacity", round_up_to_64)
    assert measure_sampler_error("gaussian", SAMPLERS[sampler]) < Z_LIMIT
    assert requested


def test_growth_replays_the_same_draws(monkeypatch):
    case = CASES["gaussian"]
    options = {"chains": 2, "warmup": 0, "draws": 60, "init": np.zeros(9), **case.options}
    expected = dpjax.fit(case.x, **options).draws.partitions
    monkeypatch.setattr(initialization, "round_up_capacity", lambda capacity: 4)
    monkeypatch.setattr(chains, "round_up_capacity", lambda capacity: 32)
    np.testing.assert_array_equal(dpjax.fit(case.x, **options).draws.partitions, expected)


@pytest.mark.long
@pytest.mark.parametrize(
    ("sampler", "name"),
    [
        ("collapsed", "gaussian"),
        ("collapsed", "GaussianLocation, missing values"),
        ("slice", "discount 0.7"),
    ],
)
def test_growth_replays_the_draws_of_other_kernels(sampler, name, monkeypatch):
    case = (CASES | PRIOR_CASES)[name]
    options = {"method": sampler, "chains": 1, "warmup": 0, "draws": 60, **case.options}
    options["init"] = np.zeros(len(case.x))
    monkeypatch.setattr(chains, "round_up_capacity", lambda capacity: 48)
    partitions = []
    for initial_capacity in (48, 2):
        monkeypatch.setattr(
            initialization,
            "round_up_capacity",
            lambda capacity, initial_capacity=initial_capacity: initial_capacity,
        )
        partitions.append(dpjax.fit(case.x, **options).draws.partitions)
    assert partitions[0].max() >= 2
    np.testing.assert_array_equal(*partitions)


@pytest.mark.long
@pytest.mark.parametrize("name", ["gaussian", "GaussianLocation, missing values"])
def test_scans_over_many_tiles_match_enumeration(name, monkeypatch):
    monkeypatch.setattr(dataset, "select_tile_width", lambda *_: 4)
    assert measure_sampler_error(name, dpjax.Collapsed(scans=2, split_merge_every=0)) < Z_LIMIT


@pytest.mark.long
def test_collapsed_draws_are_independent_of_batching(float64):
    kernel, (model, rows) = dpjax.Collapsed(split_merge_every=0), dpjax.prepare(CASES["gaussian"].x)
    keys = jax.random.split(jax.random.key(0), (2, 3))

    def run_chain(key, rows):
        initial = kernel.init(key, model, rows, jnp.arange(9) % 3, 10)
        return kernel.step(key, initial, model, rows)[0].labels[0, :9]

    run_chains = jax.vmap(run_chain, (0, None))
    shared = jax.jit(jax.vmap(run_chains, (0, None)))(keys, rows)
    batched_rows = jax.jit(jax.vmap(run_chains))(
        keys, jax.tree.map(lambda a: np.stack([a, a]), rows)
    )
    np.testing.assert_array_equal(shared, batched_rows)
    assert len(np.unique(np.reshape(shared, (6, 9)), axis=0)) > 1


def test_many_tiles_and_skipped_components_match_enumeration(monkeypatch):
    monkeypatch.setattr(dataset, "select_tile_width", lambda *_: 2)
    monkeypatch.setattr(gibbs, "MIN_TILES_FOR_SKIPPING", 2)
    monkeypatch.setattr(gibbs, "SKIPPABLE_COMPONENTS", 26)
    assert measure_sampler_error("gaussian", dpjax.Slice(cap=0.5), chains=16, draws=3000) < Z_LIMIT


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BiasedWeights(DirichletWeights):
    def compute_partition_shapes(self, alpha, counts):
        return counts, 1.1 * alpha


class BiasedProcess(dpjax.DirichletProcess):
    def bind(self):
        return BiasedWeights(np.float64(1), None)


def test_enumeration_detects_biased_weights():
    case = CASES["gaussian"]
    options = case.options | {"prior": BiasedProcess(), "method": dpjax.Slice(split_merge_every=0)}
    post = dpjax.fit(case.x, chains=128, warmup=300, draws=500, init=np.zeros(9), **options)
    assert compute_worst_error("gaussian", post.draws.partitions, traces=post.traces) > Z_LIMIT


@pytest.mark.long
def test_galaxy_cluster_counts_match_the_reference():
    y = pd.read_csv(dpjax.datasets.path("galaxy"))
    family = dpjax.families.Gaussian(mean=20, kappa=0.1, df=4, scale_matrix=2)
    counts = dpjax.fit(y, family=family, chains=32, warmup=500, draws=4000).num_clusters
    means = counts.mean(1)
    # The reference, from BNPmix's marginal sampler, has its own error of 0.01.
    assert abs(means.mean() - 8.00) < Z_LIMIT * np.hypot(means.std(ddof=1) / 32**0.5, 0.01)
    frequencies = (counts[..., None] == np.arange(5, 12)).mean(1)
    reference = [0.050, 0.137, 0.216, 0.228, 0.177, 0.106, 0.050]
    error = np.hypot(frequencies.std(0, ddof=1) / 32**0.5, 0.001)
    assert (abs(frequencies.mean(0) - reference) < Z_LIMIT * error).all()
