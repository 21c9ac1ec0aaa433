"""Coordinate ascent with momentum, in the compiled loop and on the host."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special

import dpjax
from benchmarks.reference.known_cases import PRIOR_CASES
from dpjax.fitting.single import bind_model
from dpjax.inference.vi import executor
from dpjax.inference.vi.requests import AscentRequest, run_host_iteration
from dpjax.inference.vi.subsample import compute_partition_statistics
from dpjax.kernels.vi import cavi
from dpjax.kernels.vi.ascent import MAX_MOMENTUM, start_ascent, update_ascent

# The shape of the four restarts on this table, which other tests compile too.
MODEL, DATA, *_ = bind_model(
    pd.read_csv(dpjax.datasets.path("faithful")), None, None, jax.devices()[0], "given"
)


def create_ascent(component_count):
    """Start from a random partition, from which plain coordinate ascent is slow."""
    labels = np.random.default_rng(0).integers(component_count, size=DATA.row_count)
    stats = compute_partition_statistics(MODEL.family, DATA, DATA.take_rows, labels)
    return start_ascent(cavi.create_state(stats, np.int32(component_count), MODEL))


def ascend(ascent, max_momentum, max_iterations=500, use_host=False):
    bounds = []
    while len(bounds) < max_iterations and not ascent.gain < 1e-6:
        request = AscentRequest(
            ascent, DATA.row_count, max_iterations - len(bounds), 1e-6, max_momentum
        )
        ascent, new_bounds = yield from (
            run_host_iteration(request, MODEL) if use_host else yield_request(request)
        )
        bounds.extend(new_bounds)
    return ascent, np.array(bounds)


def yield_request(request):
    return (yield request)


def run_batch(*searches):
    return executor.run_searches_in_batch(searches, MODEL, DATA, np.float64, True, False)


def test_momentum_reaches_the_same_optimum_sooner_and_never_lowers_the_bound():
    options = [(momentum, 500, use_host) for momentum in (0.0, MAX_MOMENTUM) for use_host in (0, 1)]
    results = run_batch(*(ascend(create_ascent(2), *arguments) for arguments in options))
    (_, plain), (_, host_plain), (ascent, accelerated), (_, host_accelerated) = results
    np.testing.assert_allclose(plain, host_plain, 1e-9)
    np.testing.assert_allclose(accelerated, host_accelerated, 1e-9)
    assert len(accelerated) < len(plain) and np.diff(accelerated).min() > -1e-9
    assert accelerated[-1] == pytest.approx(plain[-1], abs=1e-3)
    assert cavi.compute_elbo(ascent.state, MODEL) == pytest.approx(accelerated[-1], abs=1e-5)


@pytest.mark.parametrize("use_host", [False, True])
def test_an_invalid_extrapolation_is_discarded(use_host):
    [(ascent, _), *_] = run_batch(*(ascend(create_ascent(2), 0.0, 3) for _ in range(4)))
    direction = -100 * ascent.state.stats
    direction[:, 0] = 0
    invalid = ascent._replace(direction=direction)
    [(result, _), *_] = run_batch(*(ascend(invalid, MAX_MOMENTUM, 1, use_host) for _ in range(4)))
    np.testing.assert_array_equal(result.state.stats, ascent.state.stats)
    assert (result.bound, result.step_count, result.gain) == (ascent.bound, 0, np.inf)


def test_a_search_does_not_depend_on_when_the_loop_returns(monkeypatch):
    run_loop, call_counts, results = executor.run_iterations, [], []

    def count_call(*arguments):
        call_counts[-1] += 1
        return run_loop(*arguments)

    monkeypatch.setattr(executor, "run_iterations", count_call)
    for waits_for_all in (True, False):
        monkeypatch.setattr(executor, "should_wait_for_all", lambda *_, value=waits_for_all: value)
        call_counts.append(0)
        limits = (5, 10, 15, 20)
        results.append(run_batch(*(ascend(create_ascent(4), MAX_MOMENTUM, n) for n in limits)))
    assert call_counts == [1, 4]
    jax.tree.map(np.testing.assert_array_equal, *results)


@pytest.mark.parametrize("name", PRIOR_CASES)
def test_the_bound_lies_between_consecutive_elbos(name):
    prior = PRIOR_CASES[name].options["prior"].bind()
    model, x = MODEL._replace(prior=prior), DATA.take_rows(slice(None))
    row_statistics = model.family.compute_sufficient_statistics(x)
    state = cavi.create_state(create_ascent(2).state.stats, np.int32(2), model)
    for _ in range(10):
        parameters = cavi.compute_logit_coefficients(state, model)
        responsibilities = special.softmax(parameters @ row_statistics, axis=0)
        updated = cavi.update_hyperparameters(state, model)._replace(
            stats=responsibilities @ row_statistics.T, entropy=special.entr(responsibilities).sum()
        )
        info = cavi.VariationalInfo(cavi.compute_elbo(state, model), np.False_, parameters, None)
        bound = update_ascent(start_ascent(state), np.zeros(()), state, updated, info, model).bound
        assert info.elbo - 1e-9 <= bound <= cavi.compute_elbo(updated, model) + 1e-9
        state = updated
