"""``method="auto"``: the exact sampler, its moves and its chain count for given data and device."""

from dataclasses import dataclass, replace

import jax
import numpy as np

from dpjax.data.table import is_sparse
from dpjax.families.base import ComponentModel
from dpjax.families.normal_wishart.model import NormalWishart
from dpjax.inference.context import Schedule
from dpjax.inference.mcmc.history import MIN_NESTED_CHAINS
from dpjax.inference.mcmc.initialization import MAX_DISPERSED_ROWS
from dpjax.inference.mcmc.schedule import estimate_sweep_work
from dpjax.kernels import Collapsed, Slice
from dpjax.kernels.mcmc.sweep import Sampler
from dpjax.kernels.row_pass.rows import Model
from dpjax.numerics.linalg import MAX_ELEMENTWISE_SIZE
from dpjax.runtime.dataset import Dataset

# A sequential move factors two covariances at each of its steps.
MAX_SEQUENTIAL_STATISTICS = 1024
# From this many jointly modeled columns, an atom retains the rows that it was fitted to.
MIN_REASSIGNMENT_COLUMNS, MAX_REASSIGNMENT_ROWS, REASSIGNMENT_COUNT = 8, 1024, 4
# A scan of so few rows is vectorized over the chains, and costs less than the rest of a sweep.
MAX_SCAN_ROWS, SCAN_COUNT, SCAN_CHAINS = 128, 8, 32
# Small data get a larger budget than the default. A run that cannot converge in it stops early.
WORK_BUDGET, MAX_SWEEPS = 3e10, 1 << 17
# An accelerator runs as many chains as have about this many rows together.
ACCELERATOR_ROWS, MAX_ACCELERATOR_CHAINS = 1 << 19, 1024
# The limit on chains × sweeps, which bounds the memory of the traces.
MAX_TRACE_LENGTH = 1 << 23


@dataclass(frozen=True)
class Auto:
    """The options of ``method="auto"``, which has none. ``select_sampler`` replaces it."""


def select_sampler(
    model: Model, data: Dataset, schedule: Schedule, selects_chains: bool, supports_scans: bool
) -> tuple[Sampler, Schedule]:
    """Select a sampler, and complete the settings that the user omitted.

    Parameters
    ----------
    model : Model
        The weight prior and the component model.
    data : Dataset
        The rows, on their device.
    schedule : Schedule
        The user's settings.
    selects_chains : bool
        Whether to replace ``schedule.chains``.
    supports_scans : bool
        Whether ``Collapsed`` may be selected.

    Returns
    -------
    tuple of (Sampler, Schedule)
        The sampler with its moves, and the completed settings.
    """
    family, row_count = model.family, data.row_count
    is_small = row_count <= MAX_DISPERSED_ROWS and data.shards == 1 and not is_sparse(data.values)
    if not (is_small and family.is_conjugate) or family.statistic_count > MAX_SEQUENTIAL_STATISTICS:
        return Slice(), schedule

    kernel: Sampler
    chain_count = schedule.chains
    on_cpu = data.device.platform == "cpu"
    if supports_scans and on_cpu and row_count <= MAX_SCAN_ROWS and _has_cheap_predictive(family):
        kernel, chain_count = Collapsed(SCAN_COUNT), SCAN_CHAINS
    else:
        is_wide = _count_joint_columns(family) >= MIN_REASSIGNMENT_COLUMNS
        reassignments = REASSIGNMENT_COUNT if is_wide and row_count <= MAX_REASSIGNMENT_ROWS else 0
        kernel = Slice(split_merge_every=0, sequential_moves=1, reassignments=reassignments)
        if not on_cpu:
            chain_count = 1 << ((ACCELERATOR_ROWS // row_count).bit_length() - 1)
            chain_count = int(np.clip(chain_count, MIN_NESTED_CHAINS, MAX_ACCELERATOR_CHAINS))
    chain_count = chain_count if selects_chains else schedule.chains
    max_sweeps = WORK_BUDGET / (estimate_sweep_work(family, data) * kernel.relative_sweep_cost)
    max_sweeps = max(min(max_sweeps, MAX_SWEEPS, MAX_TRACE_LENGTH / chain_count), 1024)
    # Rounded, so that similar data sets have equal settings and can share a batch.
    max_sweeps = 1 << round(np.log2(max_sweeps))
    return kernel, replace(
        schedule, chains=chain_count, max_sweeps=schedule.max_sweeps or max_sweeps
    )


def _has_cheap_predictive(family: ComponentModel) -> bool:
    """Test whether the predictive density is one Student t in at most two columns."""
    return (
        isinstance(family, NormalWishart)
        and len(family.kappas) == 1
        and family.mean.size <= MAX_ELEMENTWISE_SIZE
        and not family.has_latent_values
    )


def _count_joint_columns(family: ComponentModel) -> int:
    """Count the columns of the largest covariance matrix."""
    parts = jax.tree.leaves(family, is_leaf=lambda part: isinstance(part, NormalWishart))
    return max((part.mean.shape[1] for part in parts if isinstance(part, NormalWishart)), default=0)
