"""The sampler, moves and chain count that ``method="auto"`` selects."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
import scipy.sparse

import dpjax
from dpjax.fitting.automatic import select_sampler
from dpjax.fitting.single import bind_model
from dpjax.inference.context import Schedule

DEFAULT_SCHEDULE = Schedule(4, None, None, 1, None)
STATED_FAMILY = dpjax.families.Gaussian(mean=0, kappa=0.1, df=4, scale_matrix=1)


def bind_table(x, family=None, prior=None):
    return bind_model(x, prior, family, jax.devices()[0], "shuffled")[:2]


def select(shape, family=None, schedule=DEFAULT_SCHEDULE, platform="cpu", selects_chains=True):
    model, data = bind_table(np.random.default_rng(0).normal(size=shape), family)
    data.device = SimpleNamespace(platform=platform)
    return select_sampler(model, data, schedule, selects_chains, supports_scans=True)


def test_the_moves_follow_the_size_of_the_data():
    narrow, wide, large = (select(shape)[0] for shape in [(300, 2), (300, 12), (5000, 2)])
    assert (narrow.sequential_moves, narrow.reassignments) == (1, 0)
    assert wide.sequential_moves and wide.reassignments
    assert large == dpjax.Slice()


def test_sparse_rows_get_no_move_that_needs_dense_rows():
    counts = scipy.sparse.csr_array(np.random.default_rng(0).poisson(0.3, (50, 20)))
    assert select_sampler(*bind_table(counts), DEFAULT_SCHEDULE, True, True)[0] == dpjax.Slice()


def test_a_cheap_predictive_density_selects_collapsed_chains():
    kernel, schedule = select((80, 1), STATED_FAMILY)
    assert isinstance(kernel, dpjax.Collapsed) and schedule.chains > 4
    assert isinstance(select((80, 1))[0], dpjax.Slice)


def test_an_accelerator_gets_more_chains_for_fewer_rows():
    counts = [select((rows, 2), platform="gpu")[1].chains for rows in (100, 4000, 50_000)]
    assert counts[0] > counts[1] > counts[2] == 4


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_stated_settings_are_kept(platform):
    stated = Schedule(3, 10, 20, 2, 30)
    assert select((80, 1), STATED_FAMILY, stated, platform, selects_chains=False)[1] == stated
