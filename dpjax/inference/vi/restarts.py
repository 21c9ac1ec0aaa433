"""Variational restarts of a mixture, on growing subsamples of the rows."""

from dataclasses import dataclass, field

import numpy as np

from dpjax.inference.context import FitContext
from dpjax.inference.vi.executor import SearchCoroutine, run_searches_in_batch
from dpjax.inference.vi.fine_partitions import compute_partition_bound
from dpjax.inference.vi.move_search import run_restarts
from dpjax.inference.vi.result import VariationalResult, compute_restart_gaps
from dpjax.inference.vi.search import MoveSearch
from dpjax.kernels.row_pass.rows import Model
from dpjax.kernels.vi.cavi import VI
from dpjax.runtime.capacity import MIN_CAPACITY
from dpjax.runtime.dataset import Dataset, compute_subsample_sizes
from dpjax.runtime.precision import run_with_precision_fallback
from dpjax.runtime.threads import map_in_threads

# Up to this many values a pass costs less than its dispatch, so it is batched and in float64.
MAX_SMALL_VALUE_COUNT = 8192
# Components of a nonconjugate family cannot merge, so each surplus one costs a deletion.
MAX_NONCONJUGATE_INITIAL_CLUSTERS = 8
# A subsample whose total weight is below this has too little information to start a search.
MIN_SUBSAMPLE_WEIGHT = 2048
# Restarts whose ELBOs differ by less than this many nats have reached the same optimum.
RESTART_ELBO_TOLERANCE = 0.5
# After births have failed, subsamples above this fraction of the rows are skipped.
MAX_CONFIRMING_FRACTION = 0.25


def is_small_dataset(data: Dataset) -> bool:
    """Decide whether a pass over ``data`` costs less than its dispatch."""
    return data.row_count * data.estimate_row_cost(data.columns) <= MAX_SMALL_VALUE_COUNT


def fit_restarts(
    model: Model,
    data: Dataset,
    options: VI,
    context: FitContext,
    labels: np.ndarray | None = None,
    keep_all: bool = False,
) -> list[VariationalResult]:
    """Fit a mixture by variational inference with restarts.

    Parameters
    ----------
    model : Model
        The weight prior and the component model.
    data : Dataset
        The rows, in shuffled order.
    options : VI
        The options of the move search and of coordinate ascent.
    context : FitContext
        The run settings. ``context.schedule.chains`` is the number of restarts.
    labels : numpy.ndarray of shape (row_count,), optional
        Initial labels. By default, each restart begins with k-means.
    keep_all : bool
        Whether to fit and return every restart instead of the best one.

    Returns
    -------
    list of VariationalResult
        The restarts that were kept, each fitted to all rows.
    """
    saved = context.checkpoints.load_state("searches")

    def fit_with_dtype(dtype: np.dtype) -> list[VariationalResult]:
        restarts = _MixtureRestarts(model, data, options, context, labels, keep_all, dtype)
        if saved and saved["dtype"] == dtype.name:
            restarts.has_selected = saved["has_selected"]
            restarts.gaps = tuple(saved["gaps"])
            for index, snapshot in saved["snapshots"].items():
                restarts.get_search(index).restore_snapshot(snapshot)
        try:
            searches = restarts.run_stages()
        except KeyboardInterrupt:
            restarts.save_checkpoint()
            raise
        if not keep_all:
            restarts.save_checkpoint()
            searches = [max(searches, key=lambda s: compute_partition_bound(s.fit.state, model))]
        results = (
            VariationalResult.from_trace(s.fit.state, s.trace, s.converged) for s in searches
        )
        return [result._replace(restart_gaps=restarts.gaps) for result in results]

    use_float64 = is_small_dataset(data) or not model.family.is_conjugate
    initial_dtype = np.float64 if use_float64 else np.float32
    return run_with_precision_fallback(fit_with_dtype, saved["dtype"] if saved else initial_dtype)


@dataclass
class _MixtureRestarts:
    """The restarts of ``fit_restarts`` in one floating-point type."""

    model: Model
    data: Dataset
    options: VI
    context: FitContext
    labels: np.ndarray | None
    keep_all: bool
    dtype: np.dtype
    searches: dict[int, MoveSearch] = field(default_factory=dict)  # by restart index
    has_selected: bool = False  # whether ``searches`` holds only those that continue to more rows
    gaps: tuple[float, ...] = ()  # of the ELBOs on the first subsample

    def __post_init__(self) -> None:
        data, has_moves = self.data, self.options.moves
        self.row_counts = [data.row_count]
        if has_moves and self.labels is None:
            sizes = compute_subsample_sizes(data.row_count)[:-1]
            self.row_counts[:0] = [n for n in sizes if n * data.mean_weight >= MIN_SUBSAMPLE_WEIGHT]
        is_small = is_small_dataset(data) and self.model.family.is_conjugate
        # On CPU, restarts with different truncations waste less work in threads than in a batch.
        self.is_batched = (
            is_small or data.device.platform != "cpu" or not has_moves or data.shards > 1
        )

    def get_search(self, index: int) -> MoveSearch:
        if index not in self.searches:
            rng = np.random.default_rng([self.context.seed, index])
            self.searches[index] = MoveSearch(
                self.model, self.data, self.options, rng, on_snapshot=self._save_checkpoint_if_due
            )
        return self.searches[index]

    def save_checkpoint(self) -> None:
        if snapshots := {index: s.snapshot for index, s in self.searches.items() if s.snapshot}:
            content = {
                "dtype": self.dtype.name,
                "has_selected": self.has_selected,
                "gaps": self.gaps,
            }
            self.context.checkpoints.write("searches", content | {"snapshots": snapshots})

    def run_stages(self) -> list[MoveSearch]:
        """Run the restarts on the first subsample, and the selected ones on the larger ones."""
        self.data.get_rows(self.dtype)
        if not self.has_selected:
            searches = run_restarts(
                lambda indices: self._run_searches(indices, 1),
                self.context.schedule.chains,
                None if self.is_batched or self.keep_all else RESTART_ELBO_TOLERANCE,
            )
            self.gaps = compute_restart_gaps([search.fit.elbo for search in searches])
            if len(self.row_counts) == 1:
                return searches
            best = max(enumerate(searches), key=lambda item: item[1].fit.elbo)
            self.searches = dict(enumerate(searches) if self.keep_all else [best])
            self.has_selected = True
        return self._run_searches(list(self.searches), len(self.row_counts))

    def _save_checkpoint_if_due(self) -> None:
        if self.context.checkpoints.is_due():
            self.save_checkpoint()

    def _run_searches(self, indices: range | list[int], stage_count: int) -> list[MoveSearch]:
        # The searches are created here because worker threads iterate over ``self.searches``.
        searches = [self.get_search(index) for index in indices]
        track_steps, data = self.context.progress.track_steps, self.data
        tasks = [track_steps(self._run_search(index, stage_count)) for index in indices]
        batches = [tasks] if self.is_batched else [[task] for task in tasks]

        def run_batch(batch: list[SearchCoroutine[None]]) -> None:
            run_searches_in_batch(
                batch,
                self.model,
                data,
                self.dtype,
                self.options.moves,
                use_all_workers=len(batches) == 1,
            )

        map_in_threads(data.device, run_batch, batches)
        return searches

    def _run_search(self, index: int, stage_count: int) -> SearchCoroutine[None]:
        """Make moves on each of the first ``stage_count`` subsamples; on all rows, also ascend."""
        search, row_counts = self.searches[index], self.row_counts
        if search.snapshot is None:
            search.initialize_fit(row_counts[0], self._count_initial_clusters(index), self.labels)
        try_fine_partition = self.labels is None and self.model.family.is_conjugate
        try_fine_partition &= index % 4 == 0 or self.keep_all
        while search.stage < stage_count:
            # Once births have failed, a subsample near the full size would only add passes.
            row_fraction = row_counts[search.stage] / self.data.row_count
            is_redundant = search.exhausted and MAX_CONFIRMING_FRACTION < row_fraction < 1
            if self.options.moves and not is_redundant:
                is_first = search.stage == 0
                yield from search.search_moves(
                    row_counts[search.stage], 1 + is_first, try_fine_partition and is_first
                )
            search.stage += 1
            search.save_snapshot()
        if stage_count == len(row_counts):
            yield from search.run_coordinate_ascent(self.data.row_count)

    def _count_initial_clusters(self, index: int) -> int:
        if self.options.truncation or not self.options.moves:
            return self.options.truncation or MIN_CAPACITY
        # Some restarts begin with many clusters and merge, and others with few and split.
        is_conjugate = self.model.family.is_conjugate
        limit = MIN_CAPACITY if is_conjugate else MAX_NONCONJUGATE_INITIAL_CLUSTERS
        return max(min(limit, self.row_counts[0] // (self.data.columns + 2)) >> (index % 4), 1)
