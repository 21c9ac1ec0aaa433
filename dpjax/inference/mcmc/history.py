"""What a sampler's chains have produced so far, and the result that is built from it."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from dpjax.diagnostics.convergence import Diagnostics, check_convergence
from dpjax.inference.context import FitContext
from dpjax.inference.mcmc.draw_store import DrawStore
from dpjax.kernels.mcmc.density_probes import PROBE_COUNT
from dpjax.kernels.mcmc.sweep import Sampler, SamplerState
from dpjax.kernels.row_pass.rows import Model
from dpjax.runtime.dataset import Dataset

# Per chain of a run of adaptive length, which ends with a few hundred effective draws.
MAX_STORED_DRAWS = 1000
# The value of ``ChainHistory.warmup`` during warm-up: no sweep index reaches it.
UNFINISHED_WARMUP = np.iinfo(np.int32).max
# Chain i begins at initialization i modulo this count.
MAX_INITIALIZATIONS = 8
# From this many chains, those that share an initialization form a superchain for nested R-hat.
MIN_NESTED_CHAINS = 64
PROBE_NAMES = tuple(f"probe_{index}" for index in range(PROBE_COUNT))


class MCMCResult(NamedTuple):
    """The stored draws of a sampler, with their traces and convergence diagnostics."""

    states: SamplerState  # (chains, stored draws, …)
    traces: dict[str, np.ndarray]  # each (chains, draws)
    diagnostics: Diagnostics


class ChainHistory(ABC):
    """The sweep counters, traces and stored draws of a run. Subclasses execute the sweeps.

    Attributes
    ----------
    sweep : int
        The number of completed sweeps, including warm-up.
    warmup : int
        The number of warm-up sweeps, or ``UNFINISHED_WARMUP``.
    target_draw_count : int
        The draws per chain at the next convergence check, or 0 before one is scheduled.
    store : DrawStore
        The states that have been kept since warm-up.
    superchain_count : int or None
        The number of superchains, if R-hat is nested.
    """

    def __init__(self, kernel: Sampler, model: Model, data: Dataset, context: FitContext) -> None:
        self.kernel, self.model, self.data, self.context = kernel, model, data, context
        self.store = DrawStore(context.schedule.thin, context.schedule.draws or MAX_STORED_DRAWS)
        self.sweep, self.warmup, self.target_draw_count = 0, UNFINISHED_WARMUP, 0
        self.superchain_count: int | None = None

    @property
    @abstractmethod
    def trace_blocks(self) -> list[list[np.ndarray]]:
        """For each batch of chains, consecutive blocks of shape (draws, chains, quantities)."""

    @property
    def is_warming_up(self) -> bool:
        return self.warmup == UNFINISHED_WARMUP

    def end_warmup(self) -> None:
        self.warmup = self.sweep
        for blocks in self.trace_blocks:
            blocks.clear()

    def get_traces(self) -> dict[str, np.ndarray]:
        """Get each quantity, (chains, draws): at every warm-up sweep, or at every draw since."""
        values = np.concatenate([np.concatenate(blocks) for blocks in self.trace_blocks], axis=1)
        return dict(zip(get_trace_names(self.model), values.T, strict=True))


def get_trace_names(model: Model) -> tuple[str, ...]:
    """Get the names of the quantities that are recorded after a sweep, in their stored order."""
    prior_values = model.prior.get_traced_values(np.ones(np.shape(model.prior.get_initial_alpha())))
    return "num_clusters", "log_likelihood", "entropy", *prior_values, *PROBE_NAMES


def get_partitions(states: SamplerState, row_count: int) -> np.ndarray:
    """Get the labels of stacked states without tile padding: (chains, draws, row_count)."""
    return np.asarray(states.labels).reshape(*states.labels.shape[:2], -1)[..., :row_count]


def summarize_mixture_chains(history: ChainHistory) -> MCMCResult:
    """Collect the draws of a mixture so far, and check their convergence."""
    traces = {name: values.copy() for name, values in history.get_traces().items()}
    traces["num_clusters"] = traces["num_clusters"].astype(int)
    traces["log_likelihood"] += history.data.scaling.log_constant
    # Equal partitions must tie, in whatever order their components were summed.
    traces["entropy"] = traces["entropy"].astype(np.float32).astype(float)
    states, warmup = history.store.states(), history.warmup
    partitions = get_partitions(states, history.data.row_count)
    probes = [traces.pop(name) for name in PROBE_NAMES]
    diagnostics = check_convergence(
        traces, partitions, warmup, history.sweep - warmup, probes, history.superchain_count
    )
    return MCMCResult(states, traces, diagnostics)
