"""Trace diagnostics against ArviZ, and the comparison of chains' partitions."""

import warnings

import numpy as np
import pytest

from dpjax.diagnostics.statistics import (
    compare_chain_partitions,
    compute_convergence_statistics,
    do_partitions_agree,
)


def compute_rhat(x):
    return compute_convergence_statistics(x).rhat


def compute_bulk_ess(x):
    return compute_convergence_statistics(x).ess_bulk


def compute_tail_ess(x):
    return compute_convergence_statistics(x).ess_tail


with warnings.catch_warnings():
    warnings.simplefilter("ignore", FutureWarning)
    import arviz

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def simulate_autoregression(chain_count, draw_count, correlation):
    x = np.random.default_rng(0).normal(size=(chain_count, draw_count))
    for t in range(1, draw_count):
        x[:, t] = correlation * x[:, t - 1] + np.sqrt(1 - correlation**2) * x[:, t]
    return x


def compute_arviz_tail_ess(x):
    return float(arviz.ess(x, method="tail", prob=(0.05, 0.95)))


@pytest.mark.parametrize("shape", [(4, 500), (3, 101), (1, 300), (64, 20), (8, 9), (8, 4)])
@pytest.mark.parametrize("correlation", [-0.7, 0.0, 0.95])
@pytest.mark.parametrize("tied", [False, True])
def test_traces_match_arviz(shape, correlation, tied):
    x = simulate_autoregression(*shape, correlation)
    if tied:
        x = np.round(x).astype(np.int32)
    assert compute_bulk_ess(x) == pytest.approx(float(arviz.ess(x, method="bulk")), rel=1e-6)
    assert compute_tail_ess(x) == pytest.approx(compute_arviz_tail_ess(x), rel=1e-6)
    if len(x) > 1:
        assert compute_rhat(x) == pytest.approx(float(arviz.rhat(x)), rel=1e-6)


def test_ties_that_span_batches_share_a_rank():
    x = np.round(simulate_autoregression(600, 500, 0.9))
    assert compute_bulk_ess(x) == pytest.approx(float(arviz.ess(x, method="bulk")), rel=1e-6)


def test_rhat_detects_chains_that_differ_only_in_scale():
    x = simulate_autoregression(4, 500, 0) * np.array([[1], [1], [1], [5]])
    assert compute_rhat(x) == pytest.approx(float(arviz.rhat(x)), rel=1e-6)
    assert compute_rhat(x) > 1.1


def test_rhat_of_one_chain_compares_its_halves():
    x = simulate_autoregression(1, 1000, 0)
    assert compute_rhat(x) < 1.01
    assert compute_rhat(x + 3 * (np.arange(1000) >= 500)) > 1.5


@pytest.mark.parametrize("diagnostic", [compute_rhat, compute_bulk_ess, compute_tail_ess])
@pytest.mark.parametrize(
    "x", [np.full((4, 50), 0.1), np.eye(3), np.empty((2, 0)), np.array([[0, 1, 2, np.inf]])]
)
def test_uninformative_traces_give_nan(diagnostic, x):
    assert np.isnan(diagnostic(x))


@pytest.mark.parametrize("values", [[3, 4], [3, 3, 3, 7], [0.1, 0.2, 0.7]])
def test_chains_constant_at_different_values_fail(values):
    x = np.repeat(np.array(values)[:, None], 101, axis=1)
    assert compute_rhat(x) == np.inf
    assert compute_bulk_ess(x) < 10
    assert compute_tail_ess(x) < 10


def test_constant_folded_trace_and_tail_are_ignored():
    x = np.tile([0, 0, 0, 0, 1, 1, 1, 1], (4, 10))  # |x − median| is always 1/2, and x ≤ q95
    assert compute_rhat(x) == pytest.approx(np.sqrt(39 / 40))
    assert compute_tail_ess(x) == pytest.approx(compute_bulk_ess(x))


def simulate_mixed_chains(
    rng, chain_count, draw_count, row_count, cluster_count, reassignment_rate
):
    """Independent draws that reassign a fraction of the rows of equal clusters."""
    draws = np.tile(
        (np.arange(row_count) * cluster_count // row_count).astype(np.uint8),
        (chain_count, draw_count, 1),
    )
    is_reassigned = rng.random(draws.shape, np.float32) < reassignment_rate
    draws[is_reassigned] = rng.integers(cluster_count, size=is_reassigned.sum())
    return draws


def test_constant_chains_report_the_distance_of_the_farthest_pair():
    draws = simulate_mixed_chains(np.random.default_rng(0), 4, 10, 200, 20, 0)
    draws[1][draws[1] == 1] = 0
    draws[3][draws[3] == 5] = 4
    assert compare_chain_partitions(draws) == pytest.approx((0.2 * np.log(2), 0, 0))


@pytest.mark.parametrize(
    (
        "chain_count",
        "draw_count",
        "row_count",
        "cluster_count",
        "reassignment_rate",
        "repeat_count",
    ),
    [
        (4, 200, 9, 4, 1.0, 100),
        (2, 100, 30, 3, 0.01, 100),
        (1000, 40, 9, 3, 0.5, 20),
        (2, 16, 150_000, 20, 0.001, 1),
    ],
)
def test_mixed_chains_agree(
    chain_count, draw_count, row_count, cluster_count, reassignment_rate, repeat_count
):
    rng = np.random.default_rng(1)
    agreements = [
        do_partitions_agree(
            compare_chain_partitions(
                simulate_mixed_chains(
                    rng, chain_count, draw_count, row_count, cluster_count, reassignment_rate
                )
            )
        )
        for _ in range(repeat_count)
    ]
    assert np.mean(agreements) >= 0.99


@pytest.mark.parametrize(
    ("chain_count", "draw_count", "row_count", "reassignment_rate", "merged_chains"),
    [
        (4, 100, 400, 0.02, slice(3, 4)),
        (4, 40, 5000, 0.1, slice(1)),
        (500, 16, 400, 0.01, slice(100)),
        (2, 8, 150_000, 0.01, slice(1)),
    ],
)
def test_chains_with_two_clusters_merged_disagree(
    chain_count, draw_count, row_count, reassignment_rate, merged_chains
):
    draws = simulate_mixed_chains(
        np.random.default_rng(2), chain_count, draw_count, row_count, 20, reassignment_rate
    )
    draws[merged_chains][draws[merged_chains] == 19] = 18
    assert not do_partitions_agree(compare_chain_partitions(draws))


@pytest.mark.parametrize(("chain_count", "draw_count"), [(1, 50), (4, 3)])
def test_one_chain_or_too_few_draws_agree(chain_count, draw_count):
    draws = simulate_mixed_chains(np.random.default_rng(3), chain_count, draw_count, 50, 3, 0.5)
    assert do_partitions_agree(compare_chain_partitions(draws))
