"""The functions that ``MethodSpec`` entries refer to.

Each runs one kind of inference and wraps its result in a posterior representation. Its ``init``
is None or has shape (1 or chains, row_count), in the row order of the data.
"""

from collections.abc import Callable, Iterator

import numpy as np

from dpjax.data import scan
from dpjax.inference.batched.batch import Batch
from dpjax.inference.batched.mcmc import sample_batch
from dpjax.inference.batched.vi import fit_batch
from dpjax.inference.context import FitContext
from dpjax.inference.hdp.driver import HDPDriver
from dpjax.inference.mcmc.driver import run_mcmc
from dpjax.inference.mcmc.history import MCMCResult
from dpjax.inference.streaming.data_pass import MemoryChunkReader, RowAssigner
from dpjax.inference.streaming.driver import StreamingDriver, plan_svi
from dpjax.inference.vi.restarts import fit_restarts
from dpjax.inference.vi.result import compute_restart_gaps
from dpjax.kernels import VI, Slice
from dpjax.kernels.mcmc.sweep import Sampler
from dpjax.kernels.row_pass.rows import Model
from dpjax.kernels.vi.svi import SVI
from dpjax.posterior.groups import GroupedMCMCRepresentation, GroupedVariationalRepresentation
from dpjax.posterior.representations import MCMCRepresentation, VariationalRepresentation
from dpjax.runtime.dataset import Dataset


def run_sampler(
    kernel: Sampler,
    model: Model,
    data: Dataset,
    init: np.ndarray | None,
    context: FitContext,
    driver: Callable[..., MCMCResult] = run_mcmc,
) -> MCMCRepresentation:
    """Run a sampler through ``driver``, which has the signature of ``run_mcmc``."""
    return MCMCRepresentation(model, data, driver(kernel, model, data, init, context))


def run_vi(
    options: VI, model: Model, data: Dataset, init: np.ndarray | None, context: FitContext
) -> VariationalRepresentation:
    """Run variational restarts, and keep the best one."""
    context.progress.start_phase("fitting", None, "iterations")
    (result,) = fit_restarts(model, data, options, context, None if init is None else init[0])
    return VariationalRepresentation(model, data, result, context.schedule.draws, context.seed)


def run_svi(
    options: SVI, model: Model, data: Dataset, init: None, context: FitContext
) -> VariationalRepresentation:
    """Run SVI on rows that are in memory, so that the result has every member."""
    chunks = MemoryChunkReader(data.values, weights=data.weights)
    assigner = RowAssigner(model.family, data.scaling, data.device)
    plan = plan_svi(options, chunks.row_count, chunks.values_per_row)
    _, values, weights = chunks.take_rows(scan.sample_row_indices(data.row_count, plan.sample_size))
    family, sample = assigner.create_tiles(values, values.shape[0], "shuffled", weights)
    driver = StreamingDriver(model._replace(family=family), sample, chunks, assigner, plan, context)
    result, data_pass = driver.run()
    data.get_rows(data_pass.dtype)
    return VariationalRepresentation(model, data, result, context.schedule.draws, context.seed)


def run_grouped_sampler(
    options: Slice, driver: HDPDriver, init: np.ndarray | None, context: FitContext
) -> GroupedMCMCRepresentation:
    """Run the slice sampler of the hierarchical Dirichlet process."""
    draws = MCMCRepresentation(driver.model, driver.data, driver.run_mcmc(options, init, context))
    return GroupedMCMCRepresentation(draws, driver.pooled_data, driver.groups)


def run_grouped_vi(
    options: VI, driver: HDPDriver, init: np.ndarray | None, context: FitContext
) -> GroupedVariationalRepresentation:
    """Run variational restarts of the hierarchical Dirichlet process, and keep the best one."""
    context.progress.start_phase("fitting", None, "iterations")
    results = driver.fit_restarts(options, context, None if init is None else init[0])
    best = max(results, key=lambda result: result.elbo)
    best = best._replace(restart_gaps=compute_restart_gaps([result.elbo for result in results]))
    return GroupedVariationalRepresentation(
        driver.model, driver.data, best, driver.pooled_data, driver.groups, context
    )


def run_batched_sampler(
    kernel: Sampler, batch: Batch, context: FitContext
) -> Iterator[tuple[int, MCMCRepresentation]]:
    """Yield the index and the draws of each data set that the batched sampler completes."""
    for index, result in sample_batch(batch, kernel, context):
        problem = batch.problems[index]
        yield index, MCMCRepresentation(problem.model, problem.data, result)


def run_batched_vi(
    options: VI, batch: Batch, context: FitContext
) -> Iterator[tuple[int, VariationalRepresentation]]:
    """Yield the index and the best fit of each data set that the batched search completes."""
    draws, seed = context.schedule.draws, context.seed
    for index, _, (result,) in fit_batch(batch, options, context):
        problem = batch.problems[index]
        yield index, VariationalRepresentation(problem.model, problem.data, result, draws, seed)
