"""A variational fit of chunked rows.

The move search runs on a uniform subsample. For SVI, minibatch steps follow. Each pass over all
rows is then an iteration of coordinate ascent, followed by birth moves on its retained rows.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import numpy as np
from jax.typing import DTypeLike

from dpjax.inference.context import FitContext
from dpjax.inference.streaming.data_pass import (
    AccumulatedStatistics,
    ChunkReader,
    DataPassResult,
    RowAssigner,
)
from dpjax.inference.streaming.retained_search import RetainedRowSearch, clear_empty_components
from dpjax.inference.vi import merge_moves
from dpjax.inference.vi.restarts import fit_restarts
from dpjax.inference.vi.result import VariationalResult, has_elbo_converged
from dpjax.inference.vi.search import MIN_SIGNIFICANT_GAIN, VariationalFit
from dpjax.kernels.row_pass.rows import Model
from dpjax.kernels.vi import cavi
from dpjax.kernels.vi.svi import SVI
from dpjax.numerics.backend import Array
from dpjax.numerics.precision import PrecisionLostError, is_precise
from dpjax.runtime.dataset import Dataset
from dpjax.runtime.precision import run_with_precision_fallback

# Limits on the uniform subsample. For SVI, minibatches replace the accuracy of a larger one.
SAMPLE_ROWS, SVI_SAMPLE_ROWS, MAX_SAMPLE_VALUES = 524_288, 65_536, 1 << 24
# Limits on the rows that a pass retains by each criterion.
MAX_RETAINED_ROWS, MAX_RETAINED_VALUES = 16_384, 1 << 21
# Minibatches are sampled this many values at a time, because each sampling reads the file.
MAX_VALUES_PER_READ = 1 << 24
MIN_STEPS, MAX_SVI_STEPS, MAX_EPOCHS = 16, 256, 16


class PassState(NamedTuple):
    """All that changes from one pass to the next, as a pytree of small arrays."""

    state: cavi.VariationalState  # the next pass takes q(z) from it
    trace: np.ndarray  # the ELBO after each pass so far, for the standardized rows
    is_searching: np.bool_  # whether new clusters are still being found
    use_float64: np.bool_  # whether the rows need float64


class StreamingResult(NamedTuple):
    """A streamed fit and its last data pass."""

    fit: VariationalResult
    data_pass: DataPassResult  # the pass that produced the final state


class StreamingPlan(NamedTuple):
    """The settings of a streamed fit, derived from the options of VI or SVI."""

    search_options: cavi.VI  # for the uniform sample
    sample_size: int
    tolerance: float  # on the ELBO gain of a pass, in nats per row
    max_passes: int
    max_passes_option: str  # the user's option that sets ``max_passes``
    step_sizes: np.ndarray = np.zeros(0)  # one for each minibatch step
    batch_size: int = 0


def plan_streamed_vi(options: cavi.VI, row_count: int, values_per_row: int) -> StreamingPlan:
    """Plan a search on a large sample, followed by passes over all rows."""
    sample_size = min(SAMPLE_ROWS, MAX_SAMPLE_VALUES // values_per_row)
    return StreamingPlan(
        options, sample_size, options.tol, options.max_iter, "max_iter in dpjax.VI"
    )


def plan_svi(options: SVI, row_count: int, values_per_row: int) -> StreamingPlan:
    """Plan a search on a small sample, followed by minibatch steps and passes over all rows."""
    max_drawn_rows = min(MAX_VALUES_PER_READ // values_per_row, MAX_EPOCHS * row_count)
    default_steps = int(np.clip(max_drawn_rows // options.batch_size, MIN_STEPS, MAX_SVI_STEPS))
    return StreamingPlan(
        cavi.VI(),
        min(SVI_SAMPLE_ROWS, MAX_SAMPLE_VALUES // values_per_row),
        options.tol,
        options.max_passes,
        "max_passes in dpjax.SVI",
        options.compute_learning_rates(options.steps or default_steps),
        options.batch_size,
    )


def _compute_checked_parameters(
    state: cavi.VariationalState, model: Model, dtype: DTypeLike
) -> np.ndarray:
    """Compute the logit coefficients, and raise if ``dtype`` cannot resolve the logits."""
    natural_parameters = np.asarray(cavi.compute_logit_coefficients(state, model))
    if not is_precise(natural_parameters, state.stats, dtype):
        raise PrecisionLostError
    return natural_parameters


def update_state(
    state: cavi.VariationalState, model: Model, total: AccumulatedStatistics
) -> cavi.VariationalState:
    """Compute the state that ``VI.step`` would return, from the sums of its data pass."""
    # A NumPy scalar behaves as an array of shape ().
    entropy = cast(Array, np.float64(total.entropy))
    return cavi.update_hyperparameters(state, model)._replace(stats=total.stats, entropy=entropy)


def _apply_minibatch_step(
    state: cavi.VariationalState,
    model: Model,
    stats: np.ndarray,
    step_size: float,
    total_weight: float,
    effective_size: float,
) -> tuple[cavi.VariationalState, float]:
    """Take a natural-gradient step on a minibatch's ``stats``, and update ``effective_size``.

    That is the size of a uniform subsample as precise as the running average of the steps. The
    statistics are scaled to at most this many rows. Scaled to ``total_weight``, the few rows of a
    rare cluster would count as thousands of duplicates, and its component would collapse.
    """
    batch_size, previous_size = stats[:, 0].sum(), state.stats[:, 0].sum()
    if batch_size == 0:
        return state, effective_size
    effective_size = 1 / ((1 - step_size) ** 2 / effective_size + step_size**2 / batch_size)
    mean = (1 - step_size) * state.stats / previous_size + step_size * stats / batch_size
    return cavi.update_hyperparameters(state, model)._replace(
        stats=min(total_weight, effective_size) * mean
    ), effective_size


@dataclass(frozen=True)
class StreamingDriver:
    """Runs a streamed fit.

    Parameters
    ----------
    model : Model
        The weight prior and the component model.
    sample : Dataset
        A uniform subsample of the rows, in shuffled order.
    chunks : ChunkReader
        All rows.
    assigner : RowAssigner
        Computes q(z) for a chunk.
    plan : StreamingPlan
        The settings of the search, the minibatch steps and the passes.
    context : FitContext
        The run settings.
    """

    model: Model
    sample: Dataset
    chunks: ChunkReader
    assigner: RowAssigner
    plan: StreamingPlan
    context: FitContext

    @property
    def _total_weight(self) -> float:
        return self.chunks.row_count * self.chunks.mean_weight

    def run(self) -> StreamingResult:
        """Fit the model from the start, or from the last pass in the checkpoint."""
        current = self.context.checkpoints.load_state("passes") or self.initialize_state()
        while isinstance(current, PassState):
            self.context.checkpoints.write("passes", current)
            current = self._run_iteration(current)
        return current

    def initialize_state(self) -> PassState:
        """Run the search on the sample, and then the minibatch steps."""
        self.context.progress.start_phase("fitting a sample", None, "iterations")
        options = self.plan.search_options
        state = fit_restarts(self.model, self.sample, options, self.context)[0].state
        dtype = self.sample.get_rows().tiles.dtype
        if len(self.plan.step_sizes):
            state = run_with_precision_fallback(partial(self.run_minibatch_steps, state), dtype)
        is_searching = options.moves and self.sample.row_count < self.chunks.row_count
        return PassState(state, np.zeros(0), np.bool_(is_searching), np.bool_(dtype == np.float64))

    def run_minibatch_steps(
        self, state: cavi.VariationalState, dtype: DTypeLike
    ) -> cavi.VariationalState:
        """Take one natural-gradient step from ``state`` for each step size of the plan."""
        rng = np.random.default_rng([self.context.seed, 0, 1])
        step_sizes, batch_size = self.plan.step_sizes, self.plan.batch_size
        row_count = self.chunks.row_count
        steps_per_read = max(MAX_VALUES_PER_READ // (self.chunks.values_per_row * batch_size), 1)
        effective_size = np.asarray(state.stats)[:, 0].sum()
        self.context.progress.start_phase("minibatches", len(step_sizes), "steps")
        for read_step_sizes in np.split(
            step_sizes, range(steps_per_read, len(step_sizes), steps_per_read)
        ):
            _, values, weights = self.chunks.take_rows(
                np.sort(rng.integers(row_count, size=len(read_step_sizes) * batch_size))
            )
            batches = rng.permutation(len(read_step_sizes) * batch_size).reshape(-1, batch_size)
            for step_size, indices in zip(read_step_sizes, np.sort(batches), strict=True):
                natural_parameters = _compute_checked_parameters(state, self.model, dtype)
                stats = self.assigner.assign_values(
                    values[indices], natural_parameters, dtype, weights=weights[indices]
                ).stats
                state, effective_size = _apply_minibatch_step(
                    state,
                    self.model,
                    np.asarray(stats),
                    step_size,
                    self._total_weight,
                    effective_size,
                )
                self.context.progress.advance(1)
        return state

    def _run_iteration(self, current: PassState) -> PassState | StreamingResult:
        plan = self.plan
        previous = (
            merge_moves.prune_components(current.state)
            if plan.search_options.moves
            else current.state
        )
        state, data_pass = run_with_precision_fallback(
            partial(self._run_data_pass, previous, current),
            np.float64 if current.use_float64 else np.float32,
        )
        trace = np.append(current.trace, cavi.compute_elbo(state, self.model))
        gain = self._compute_gain(previous, state, data_pass)
        birth_state = (
            self._search_births(state, data_pass, len(trace)) if current.is_searching else None
        )
        converged = birth_state is None and has_elbo_converged(
            gain, plan.tolerance, self._total_weight
        )
        if len(trace) < plan.max_passes and not (converged and plan.tolerance):
            use_float64 = np.bool_(data_pass.dtype == np.float64)
            return PassState(
                birth_state or state, trace, np.bool_(birth_state is not None), use_float64
            )
        problems = (
            () if converged else (f"The ELBO was still rising: raise {plan.max_passes_option}.",)
        )
        return StreamingResult(VariationalResult(state, trace, problems), data_pass)

    def _run_data_pass(
        self, previous: cavi.VariationalState, current: PassState, dtype: DTypeLike
    ) -> tuple[cavi.VariationalState, DataPassResult]:
        natural_parameters = _compute_checked_parameters(previous, self.model, dtype)
        self.context.progress.start_phase(
            f"pass {len(current.trace) + 1}", self.chunks.row_count, "rows"
        )
        max_rows = min(MAX_RETAINED_ROWS, MAX_RETAINED_VALUES // self.chunks.values_per_row + 1)
        if self.sample.row_count < self.chunks.row_count:
            max_rows = min(max_rows, self.sample.row_count // 4)
        data_pass = self.assigner.run_data_pass(
            self.chunks,
            natural_parameters,
            np.asarray(previous.stats[:, 0]),
            dtype,
            max_rows,
            self.context.progress.advance,
        )
        state = update_state(previous, self.model, data_pass.total)
        _compute_checked_parameters(state, self.model, dtype)
        return state, data_pass

    def _compute_gain(
        self,
        previous: cavi.VariationalState,
        state: cavi.VariationalState,
        data_pass: DataPassResult,
    ) -> float:
        """Compute the ELBO gain of the new q(θ) and q(v), with q(z) fixed at that of the pass.

        Unlike the difference between the ELBOs of two passes, it is available after the first.
        """
        stats_change = state.stats - previous.stats
        before = cavi.compute_elbo(previous._replace(entropy=state.entropy), self.model)
        before += (data_pass.natural_parameters * stats_change).sum() + previous.penalty[
            2
        ] * stats_change[:, 0].sum()
        return float(cavi.compute_elbo(state, self.model) - before)

    def _search_births(
        self, state: cavi.VariationalState, data_pass: DataPassResult, pass_count: int
    ) -> cavi.VariationalState | None:
        """Run birth moves on the retained rows; return a state if it justifies another pass."""
        self.context.progress.start_phase("seeking clusters", None, "iterations")
        frozen_statistics = clear_empty_components(
            self.assigner.sum_discarded_rows(data_pass, self.sample.row_count),
            np.asarray(state.stats[:, 0]),
        )
        # Padding to the subsample's shapes reuses its compiled functions.
        retained = data_pass.retained_rows
        family, data = self.assigner.create_tiles(
            retained.values, self.sample.row_count, "shuffled", retained.weights
        )
        model = self.model._replace(family=family)

        def run_search(dtype: DTypeLike) -> tuple[VariationalFit, VariationalFit]:
            rng = np.random.default_rng([self.context.seed, pass_count, 1])
            return RetainedRowSearch(
                model, data, cavi.VI(), rng, frozen_statistics=frozen_statistics
            ).run(state, dtype, self.context.progress)

        before, after = run_with_precision_fallback(run_search, data_pass.dtype)
        gain = after.elbo - max(before.elbo, float(cavi.compute_elbo(state, self.model)))
        # Splits of a tail gain a little in every round. Unlike a separate cluster, they overlap,
        # which raises the entropy.
        is_separated = after.state.entropy - before.state.entropy < gain
        has_new_cluster = (
            gain > MIN_SIGNIFICANT_GAIN
            and is_separated
            and len(after.state.stats) != len(state.stats)
        )
        is_gain_sufficient = gain > max(
            MIN_SIGNIFICANT_GAIN, self.plan.tolerance * self._total_weight
        )
        return after.state if has_new_cluster or is_gain_sufficient else None
