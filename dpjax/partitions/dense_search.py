"""The point estimate for a few rows whose components are the same in every draw, as in VI.

It minimizes the cost of ``point_estimate``, whose sparse tables take most of the time at this size.
Each row's most frequent component gives the finest useful partition, so no splits are needed: the
search alternates row moves with the cheapest merge, and returns the best partition on that path.
"""

import numpy as np

from dpjax.partitions.distances import get_loss, relabel_by_size

# The work is rows × draws × components³, in dense matrix products.
MAX_COMPONENT_COUNT, MAX_INDICATOR_COUNT = 12, 1 << 21


def can_search_densely(draws: np.ndarray, loss: str) -> bool:
    """Decide whether this search suits ``draws`` (draw_count, row_count) and ``loss``.

    Binder's loss favors more clusters than components where they overlap, which needs splits.
    """
    component_count = int(draws.max()) + 1
    return (
        loss == "vi"
        and component_count <= MAX_COMPONENT_COUNT
        and draws.size * component_count <= MAX_INDICATOR_COUNT
    )


def find_dense_point_estimate(draws: np.ndarray, loss: str = "vi") -> np.ndarray:
    """Find a partition of least mean distance to the draws, with at most one cluster a component.

    Parameters
    ----------
    draws : numpy.ndarray of shape (draw_count, row_count)
        Component index of each row in each draw.
    loss : str, default "vi"
        A loss that ``can_search_densely`` accepts.

    Returns
    -------
    numpy.ndarray of shape (row_count,)
        Labels as int32, numbered from 0 by decreasing cluster size.
    """
    search = _DenseSearch(draws, loss)
    candidates = [search.move_rows(search.modal_labels)]
    while np.count_nonzero(search.sizes) > 1:
        candidates.append(search.move_rows(search.merge_cheapest_pair(candidates[-1][1])))
    return relabel_by_size(min(candidates, key=lambda candidate: candidate[0])[1])


class _DenseSearch:
    """The contingency tables of a partition with every draw.

    Attributes
    ----------
    sizes : numpy.ndarray of shape (component_count,)
        n_k, after the last call of ``move_rows``.
    table : numpy.ndarray of shape (component_count, component_count × draw_count)
        n_mk, likewise.
    """

    def __init__(self, draws: np.ndarray, loss: str) -> None:
        self.draw_count, row_count = draws.shape
        self.indices = np.arange(int(draws.max()) + 1, dtype=draws.dtype)[:, None]
        indicators = (draws == self.indices[:, None]).astype(np.float32)
        self.modal_labels = indicators.sum(1).argmax(0)
        self.indicators = indicators.reshape(-1, row_count)
        self.terms = get_loss(loss).term(np.arange(2.0 * row_count + 2))
        self.increments = np.diff(self.terms).astype(np.float32)

    def _tabulate_counts(self, labels: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        membership = (labels == self.indices).astype(np.float32)
        sizes, table = membership.sum(1).astype(np.intp), membership @ self.indicators.T
        counts = table.astype(np.intp)
        agreement = self.terms[counts].sum() / self.draw_count
        return float(self.terms[sizes].sum() - 2 * agreement), sizes, counts

    def _compute_insertion_costs(self, offset: int) -> np.ndarray:
        """Compute the cost (clusters, rows) of adding a row to clusters with ``offset`` fewer."""
        increments = self.increments.take(self.table - offset, mode="clip")
        size_costs = self.increments.take(self.sizes - offset, mode="clip")
        return size_costs[:, None] - 2 / self.draw_count * (increments @ self.indicators)

    def move_rows(self, labels: np.ndarray) -> tuple[float, np.ndarray]:
        """Move rows among the occupied clusters while the exact cost decreases."""
        cost, self.sizes, self.table = self._tabulate_counts(labels)
        rows = np.arange(len(labels))
        while np.count_nonzero(self.sizes) > 1:
            changes = self._compute_insertion_costs(0)
            changes -= self._compute_insertion_costs(1)[labels, rows]
            changes[labels, rows] = changes[self.sizes == 0] = np.inf
            targets, best_changes = changes.argmin(0), changes.min(0)
            moved = np.argsort(best_changes, kind="stable")[: np.count_nonzero(best_changes < 0)]
            while len(moved):
                proposal = labels.copy()
                proposal[moved] = targets[moved]
                if (result := self._tabulate_counts(proposal))[0] < cost:
                    labels, (cost, self.sizes, self.table) = proposal, result
                    break
                moved = moved[: len(moved) // 2]
            else:
                break
        return cost, labels

    def merge_cheapest_pair(self, labels: np.ndarray) -> np.ndarray:
        """Merge the two clusters whose union increases the cost least."""
        clusters = np.flatnonzero(self.sizes)
        sizes, table = self.sizes[clusters], self.table[clusters]
        agreements = self.terms[table[:, None] + table].sum(2) / self.draw_count
        costs = self.terms[sizes] - 2 * self.terms[table].sum(1) / self.draw_count
        changes = self.terms[sizes[:, None] + sizes] - 2 * agreements - costs[:, None] - costs
        np.fill_diagonal(changes, np.inf)
        first, second = clusters[list(divmod(int(changes.argmin()), len(clusters)))]
        return np.where(labels == second, first, labels)
