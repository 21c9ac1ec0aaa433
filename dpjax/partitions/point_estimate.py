"""Search for the partition with the least posterior expected loss.

In the notation of ``distances.Loss``, the expected loss is a constant plus a multiple of

    cost = Σ_k f(n_k) − 2 Σ_m p_m Σ_k f(n_mk),

where m runs over the occupied components of all distinct draws, p_m is the relative frequency of
the component's draw, and n_mk rows are in both component m and cluster k. The search maintains the
table n_mk and accepts a move only if the exact cost decreases.
"""

from collections.abc import Iterator
from itertools import cycle, islice, pairwise

import numpy as np
from scipy import sparse

from dpjax.partitions.compression import TABLE_BUDGET, Patterns, group_keys, hash_columns
from dpjax.partitions.distances import (
    BATCH_ELEMENTS,
    compute_distances,
    get_loss,
    relabel_by_size,
    select_evenly_spaced,
    split_into_batches,
)

# The work depends on size = patterns × distinct draws, and never on elapsed time.
_MAX_STARTS = 16
_AGREEING_STARTS = 3  # the search stops if this many initial starts reach the same partition
_READ_BUDGET = 4_000_000  # no new start after this many reads of a pattern's component
_SPLIT_BUDGET = 1_000_000  # size × draws that propose splits in one pass
_MIN_SPLIT_DRAWS, _MAX_SPLIT_DRAWS = 2, 8
# A pass is the last if it gains less than (size / _TOLERANCE_SCALE)² of the loss, up to a limit.
_TOLERANCE_SCALE = 1e8
_MAX_TOLERANCE = 1e-3
# Starts, and the clusters that a block might join, are preselected on a subsample.
_SAMPLE_DRAWS = 16
_SAMPLE_ROWS = 5_000
_TARGETS_PER_BLOCK = 2


def find_point_estimate(
    draws: np.ndarray,
    loss: str = "vi",
    *,
    weights: np.ndarray | None = None,
    table_budget: int = TABLE_BUDGET,
) -> np.ndarray:
    """Find the partition that minimizes the mean distance to the draws.

    The search is local and deterministic. From several starts it moves rows, merges clusters, and
    splits clusters as individual draws do.

    Parameters
    ----------
    draws : numpy.ndarray of shape (draw_count, row_count)
        Component index of each row in each draw.
    loss : {"vi", "binder"}, default "vi"
        The variation of information or Binder's loss.
    weights : numpy.ndarray of shape (row_count,), optional
        The positive integer multiplicity of each row. The default is 1.
    table_budget : int, optional
        Limit on the number of entries in the table n_mk, unless a draw needs more.

    Returns
    -------
    numpy.ndarray of shape (row_count,)
        Labels as int32, numbered from 0 by decreasing cluster size.

    Raises
    ------
    InputError
        If ``loss`` is unknown.
    """
    criterion = get_loss(loss)
    pattern_of_row, representative_rows = group_keys(hash_columns(draws))
    sizes = np.zeros(len(representative_rows), np.intp)
    # Unlike bincount, this makes no int64 copy.
    np.add.at(sizes, pattern_of_row, 1 if weights is None else weights.astype(np.intp))
    posterior = Patterns(draws, representative_rows, sizes, criterion, table_budget)
    best = _search_from_starts(posterior, _rank_draws(draws, representative_rows, loss, weights))
    del posterior
    return relabel_by_size(best.astype(np.int32)[pattern_of_row], weights)


def _rank_draws(
    draws: np.ndarray, rows: np.ndarray, loss: str, weights: np.ndarray | None
) -> Iterator[np.ndarray]:
    """Yield some draws' labels at ``rows``, by increasing mean distance to a sample of draws."""
    candidates = select_evenly_spaced(len(draws), _MAX_STARTS)
    if weights is None:
        sample_rows = select_evenly_spaced(draws.shape[1], _SAMPLE_ROWS)
    else:
        ends = weights.cumsum()
        sample_rows = ends.searchsorted(select_evenly_spaced(int(ends[-1]), _SAMPLE_ROWS), "right")
    reference_draws = draws[np.ix_(select_evenly_spaced(len(draws), _SAMPLE_DRAWS), sample_rows)]
    scores = [
        compute_distances(draws[index, sample_rows], reference_draws, loss).mean()
        for index in candidates
    ]
    return (draws[index, rows] for index in candidates[np.argsort(scores, kind="stable")])


def _search_from_starts(posterior: Patterns, starts: Iterator[np.ndarray]) -> np.ndarray:
    """Return the best labels from the starts that the budget allows, and from a single cluster."""
    visited: set[bytes] = set()
    results = []
    for start in starts:
        results.append(_LocalSearch(posterior, start).minimize_cost(visited))
        starts_agree = len(results) == _AGREEING_STARTS and len(visited) == 1
        if should_stop := starts_agree or posterior.read_count > _READ_BUDGET:
            break
    # Under VI a diffuse posterior can favor very few clusters though no single merge helps.
    single_cluster = _LocalSearch(posterior, np.zeros_like(posterior.weights))
    if not should_stop or single_cluster.cost < min(cost for cost, _ in results):
        results.append(single_cluster.minimize_cost(visited))
    return min(results, key=lambda result: result[0])[1]


class _LocalSearch:
    """A partition of the patterns into K clusters, some empty, and the moves that improve it.

    Attributes
    ----------
    labels : numpy.ndarray of shape (P,)
        Cluster of each pattern.
    sizes : numpy.ndarray of shape (K,)
        n_k.
    table : numpy.ndarray of shape (M, K)
        n_mk.
    marginal_gains : numpy.ndarray of shape (M, K)
        p_m [f(n_mk + 1) − f(n_mk)], in float32 because it is used only to propose moves.
    """

    def __init__(self, posterior: Patterns, labels: np.ndarray) -> None:
        self.posterior = posterior
        self.labels = labels
        self._build_tables(headroom=0.125)

    def minimize_cost(self, visited: set[bytes]) -> tuple[float, np.ndarray]:
        """Return the cost and labels at a local minimum, or at a partition in ``visited``."""
        posterior = self.posterior
        split_draws = np.clip(_SPLIT_BUDGET // posterior.size, _MIN_SPLIT_DRAWS, _MAX_SPLIT_DRAWS)
        split_sources = cycle(posterior.components.T)
        multirow_patterns = np.flatnonzero(posterior.weights > 1)
        previous_cost = np.inf
        while True:
            self._move_rows()
            fingerprint = relabel_by_size(self.labels).tobytes()
            if fingerprint in visited or not self._has_improved(previous_cost):
                break
            visited.add(fingerprint)
            previous_cost = self.cost
            self._merge_clusters()
            for draw in islice(split_sources, min(split_draws, len(posterior.offsets))):
                self._move_blocks(*self._find_fragments(draw))
            self._move_blocks(multirow_patterns, multirow_patterns)
        if self.sizes.all():
            self._isolate_patterns()
        return self.cost, self.labels

    def _has_improved(self, previous_cost: float, pass_fraction: float = 1.0) -> bool:
        """Whether the cost decreased enough to justify ``pass_fraction`` of a full pass."""
        tolerance = min((self.posterior.size / _TOLERANCE_SCALE) ** 2, _MAX_TOLERANCE)
        return previous_cost - self.cost > tolerance * pass_fraction * max(
            self.cost - self.posterior.min_cost, 0
        )

    def _build_tables(self, headroom: float) -> None:
        """Rebuild the tables, with ``headroom`` empty clusters per occupied cluster."""
        posterior = self.posterior
        self.labels = np.unique(self.labels, return_inverse=True)[1]
        occupied = int(self.labels.max()) + 1
        width = min(occupied + max(3, int(headroom * occupied)), posterior.max_clusters)
        shape = (len(posterior.probabilities), width)
        self.sizes = np.bincount(self.labels, posterior.weights, width).astype(np.intp)
        self.table = np.zeros(shape, np.min_scalar_type(posterior.weights.sum()))
        self.marginal_gains = np.zeros(shape, np.float32)
        # In cluster order, a batch updates few entries.
        order = np.argsort(self.labels, kind="stable")
        entries = posterior.tabulate_counts(
            order, self.labels[None, order], posterior.weights[None, order], width
        ).tocoo(copy=False)
        self._set_counts(entries.col, entries.row, entries.data)
        agreement = posterior.probabilities[entries.col] @ posterior.compute_term(entries.data)
        self.cost = float(posterior.compute_term(self.sizes).sum() - 2 * agreement)

    def _set_counts(self, components: np.ndarray, clusters: np.ndarray, counts: np.ndarray) -> None:
        """Set entries of ``table``, and update their ``marginal_gains``."""
        positions = components * np.intp(len(self.sizes)) + clusters
        self.table.ravel()[positions] = counts
        self.marginal_gains.ravel()[positions] = self.posterior.probabilities[
            components
        ] * self.posterior.compute_increment(counts)

    def _get_counts(self, components: np.ndarray, clusters: np.ndarray) -> np.ndarray:
        """Return n_mk for each pair of a component and a cluster."""
        return self.table.take(components * np.intp(len(self.sizes)) + clusters)

    def _resize_tables(self) -> None:
        """Rebuild the tables if they are full and may grow, or are mostly empty."""
        width, occupied = len(self.sizes), np.count_nonzero(self.sizes)
        if occupied == width < self.posterior.max_clusters or width > 2 * occupied + 8:
            del self.table, self.marginal_gains
            self._build_tables(headroom=1.0 if occupied == width else 0.125)

    def _try_move(self, patterns: np.ndarray, targets: np.ndarray) -> bool:
        """Move the patterns all at once if that lowers the exact cost."""
        clusters = np.stack([targets, self.labels[patterns]])
        amounts = self.posterior.weights[patterns] * np.array([[1], [-1]])
        accepted = self._try_update(patterns, clusters, amounts)
        if accepted:
            self.labels[patterns] = targets
        return accepted

    def _try_update(
        self, patterns: np.ndarray, clusters: np.ndarray, amounts: np.ndarray, change: float = 0.0
    ) -> bool:
        """Add ``amounts`` to the tables, as in ``tabulate_counts``, if the cost decreases.

        ``change`` is the change in cost from clusters that are outside the tables.
        """
        posterior, width = self.posterior, len(self.sizes)
        entries = posterior.tabulate_counts(patterns, clusters, amounts, width).tocoo(copy=False)
        counts = self._get_counts(entries.col, entries.row)
        size_changes = np.bincount(clusters.ravel(), amounts.ravel(), width).astype(np.intp)
        change += posterior.compute_increment(self.sizes, size_changes).sum()
        change -= (
            2
            * posterior.probabilities[entries.col]
            @ posterior.compute_increment(counts, entries.data)
        )
        # The margin exceeds rounding error, which could otherwise make the search cycle.
        if change >= -1e-13 * (1 + abs(posterior.min_cost)):
            return False
        self._set_counts(entries.col, entries.row, counts + entries.data)
        self.sizes += size_changes
        self.cost += change
        return True

    def _move_rows(self) -> None:
        """Score every pattern, then rescore those that could move until the cost stops falling."""
        patterns = np.arange(len(self.labels))
        while True:
            self._resize_tables()
            previous_cost = self.cost
            # Consecutive patterns in this order read the same few rows of marginal_gains.
            patterns = patterns[np.argsort(self.labels[patterns], kind="stable")]
            targets, changes = self._find_row_moves(patterns)
            order = np.argsort(changes, kind="stable")
            patterns, targets = patterns[order], targets[order]
            improving_count = int(np.count_nonzero(changes < 0))
            moved_patterns, targets = self._assign_empty_clusters(
                patterns[:improving_count], targets[:improving_count]
            )
            count = len(moved_patterns)
            while count and not self._try_move(moved_patterns[:count], targets[:count]):
                count //= 2
            patterns = patterns[: 2 * improving_count + 32]
            if not self._has_improved(
                previous_cost, pass_fraction=len(patterns) / len(self.labels)
            ):
                return

    def _find_row_moves(self, patterns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the best other cluster for one row of each pattern, and the change in cost.

        By concavity, if one row gains, the whole pattern gains at least as much per row.
        """
        posterior = self.posterior
        targets, changes = np.empty(len(patterns), np.intp), np.empty(len(patterns))
        size_costs = posterior.compute_increment(self.sizes).astype(np.float32)
        for batch in split_into_batches(
            len(patterns), max(len(posterior.offsets), len(self.sizes))
        ):
            sources = self.labels[patterns[batch]]
            incidence = posterior.build_incidence(patterns[batch], np.float32)
            insertion_costs = size_costs - 2 * (incidence @ self.marginal_gains)
            insertion_costs[np.arange(len(sources)), sources] = np.inf
            targets[batch] = insertion_costs.argmin(axis=1)
            changes[batch] = insertion_costs.min(axis=1) + self._compute_removal_costs(
                incidence, sources
            )
        return targets, changes * posterior.weights[patterns]

    def _compute_removal_costs(
        self, incidence: sparse.csr_array, sources: np.ndarray
    ) -> np.ndarray:
        """Compute the change in cost if one row of each pattern became a singleton cluster."""
        posterior = self.posterior
        counts = self._get_counts(incidence.indices.reshape(len(sources), -1), sources[:, None])
        agreement = (
            posterior.compute_increment(counts, -1) @ posterior.probabilities[posterior.offsets]
        )
        return posterior.compute_increment(self.sizes[sources], -1) - 2 * agreement

    def _isolate_patterns(self) -> None:
        """Move each pattern that costs less by itself to a cluster outside the full tables.

        Binder's loss can favor thousands of such clusters. They cannot be merged again, so this is
        the last step, and each iteration isolates only the half of the patterns that gain most.
        """
        posterior = self.posterior
        patterns = np.arange(len(self.labels))
        while len(patterns):
            changes = np.empty(len(patterns))
            for batch in split_into_batches(len(patterns), len(posterior.offsets)):
                incidence = posterior.build_incidence(patterns[batch], np.float32)
                changes[batch] = self._compute_removal_costs(
                    incidence, self.labels[patterns[batch]]
                )
            patterns = patterns[np.argsort(changes, kind="stable")[: np.count_nonzero(changes < 0)]]
            count = (len(patterns) + 1) // 2
            while count and not self._try_isolate(patterns[:count]):
                count //= 2
            if not count:
                return
            patterns = patterns[count:]

    def _try_isolate(self, patterns: np.ndarray) -> bool:
        """Remove the patterns from the tables if that lowers the exact cost."""
        weights = self.posterior.weights[patterns]
        isolation_cost = -self.posterior.compute_term(weights).sum()
        accepted = self._try_update(
            patterns, self.labels[None, patterns], -weights[None], isolation_cost
        )
        if accepted:
            self.labels[patterns] = len(self.sizes) + patterns
        return accepted

    def _assign_empty_clusters(
        self, moved_patterns: np.ndarray, targets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Give each move to an empty cluster a distinct one, and drop the moves that get none."""
        empty = np.flatnonzero(self.sizes == 0)
        opening_indices = np.flatnonzero(self.sizes[targets] == 0)
        targets[opening_indices[: len(empty)]] = empty[: len(opening_indices)]
        dropped = opening_indices[len(empty) :]
        return np.delete(moved_patterns, dropped), np.delete(targets, dropped)

    def _merge_clusters(self) -> None:
        """Merge pairs of clusters while the cost decreases."""
        previous_cost = np.inf
        while self._has_improved(previous_cost):
            previous_cost = self.cost
            self._move_blocks(np.arange(len(self.labels)), self.labels)

    def _find_fragments(self, draw: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Intersect the clusters with ``draw``, and omit each cluster's largest intersection.

        Returns the patterns of the other intersections, and the intersection index of each.
        """
        width = int(draw.max()) + 1
        fragments = self.labels * width + draw
        sizes = np.bincount(fragments, self.posterior.weights, len(self.sizes) * width)
        largest = sizes.reshape(-1, width).argmax(axis=1)
        patterns = np.flatnonzero((draw != largest[self.labels]) & (sizes[fragments] > 1))
        return patterns, fragments[patterns]

    def _move_blocks(self, patterns: np.ndarray, blocks: np.ndarray) -> None:
        """Move blocks of patterns, each within one cluster, where that lowers the cost."""
        if not len(patterns):
            return
        order = np.argsort(blocks, kind="stable")
        patterns = patterns[order]
        _, starts, blocks = np.unique(blocks[order], return_index=True, return_inverse=True)
        self._resize_tables()
        sources = self.labels[patterns[starts]]
        targets, changes = self._find_block_moves(patterns, blocks, sources)
        # Moves that share no cluster do not interact, so their gains add up.
        empty = np.flatnonzero(self.sizes == 0).tolist()
        is_used = np.zeros(len(self.sizes), bool)
        is_selected = np.zeros(len(sources), bool)
        for block in np.argsort(changes, kind="stable")[: np.count_nonzero(changes < 0)]:
            if not is_used[sources[block]] and self.sizes[targets[block]] == 0 and empty:
                targets[block] = empty.pop()
            if not (is_used[sources[block]] or is_used[targets[block]]):
                is_used[sources[block]] = is_used[targets[block]] = is_selected[block] = True
        is_moved = is_selected[blocks]
        if is_moved.any():
            self._try_move(patterns[is_moved], targets[blocks[is_moved]])

    def _find_block_moves(
        self, patterns: np.ndarray, blocks: np.ndarray, sources: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the best other cluster for each sorted block, and the exact change in cost."""
        posterior = self.posterior
        targets, changes = np.empty(len(sources), np.intp), np.empty(len(sources))
        max_entry_counts = np.minimum(
            np.bincount(blocks) * len(posterior.offsets), len(posterior.probabilities)
        )
        batch_of_block = np.cumsum(max_entry_counts + len(self.sizes)) // (2 * BATCH_ELEMENTS)
        edges = np.flatnonzero(np.diff(batch_of_block, prepend=-1, append=-1))
        for first, last in pairwise(edges.tolist()):
            inside = slice(*np.searchsorted(blocks, [first, last]))
            members, groups = patterns[inside], blocks[inside] - first
            weights = posterior.weights[members]
            entries = posterior.tabulate_counts(members, groups[None], weights[None], last - first)
            targets[first:last], changes[first:last] = self._evaluate_block_moves(
                entries, np.bincount(groups, weights).astype(np.intp), sources[first:last]
            )
        return targets, changes

    def _evaluate_block_moves(
        self, entries: sparse.csr_array, weights: np.ndarray, sources: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Run ``_find_block_moves`` on B blocks, given their (B, M) counts and (B,) sizes."""
        posterior = self.posterior
        probabilities, lengths = posterior.probabilities[entries.indices], np.diff(entries.indptr)

        def compute_change(clusters: np.ndarray, sign: int) -> np.ndarray:
            counts = self._get_counts(entries.indices, np.repeat(clusters, lengths))
            agreement = probabilities * posterior.compute_increment(counts, sign * entries.data)
            size_costs = posterior.compute_increment(self.sizes[clusters], sign * weights)
            return size_costs - 2 * np.add.reduceat(agreement, entries.indptr[:-1])

        # The exact cost is computed only for the clusters that are best for the block's rows
        # individually, and for the smallest cluster, which is empty if any is.
        sampled = np.r_[posterior.offsets, len(posterior.probabilities)][: _SAMPLE_DRAWS + 1]
        sampled_gains = (
            entries[:, : sampled[-1]].astype(np.float32) @ self.marginal_gains[: sampled[-1]]
        )
        sampled_gains /= posterior.probabilities[sampled[:-1]].sum()
        approximate_costs = (
            weights[:, None] * posterior.compute_increment(self.sizes) - 2 * sampled_gains
        )
        approximate_costs[:, self.sizes == 0] = np.inf
        approximate_costs[np.arange(len(sources)), sources] = np.inf
        candidates = np.vstack(
            [
                approximate_costs.argsort(axis=1, kind="stable")[:, :_TARGETS_PER_BLOCK].T,
                np.full(len(sources), self.sizes.argmin()),
            ]
        )
        insertion_costs = np.array([compute_change(candidate, 1) for candidate in candidates])
        insertion_costs[candidates == sources] = np.inf
        targets = candidates[insertion_costs.argmin(axis=0), np.arange(len(sources))]
        return targets, insertion_costs.min(axis=0) + compute_change(sources, -1)
