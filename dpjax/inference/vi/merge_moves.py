"""Moves that simplify a variational fit: reordering, merging and deleting clusters."""

import numpy as np

from dpjax.kernels.row_pass.rows import Model
from dpjax.kernels.vi import cavi

# A component whose expected row count is at most this is removed.
MIN_COMPONENT_SIZE = 1e-2


def sort_by_size(stats: np.ndarray) -> np.ndarray:
    """Sort components by decreasing row count, the order that stick breaking favors."""
    order = np.argsort(-stats[:, 0], kind="stable")
    return stats[order]


def replace_statistics(state: cavi.VariationalState, stats: np.ndarray) -> cavi.VariationalState:
    """Return ``state`` with the components ``stats``, sorted by decreasing row count."""
    return state._replace(stats=sort_by_size(stats), truncation=np.int32(len(stats)))


def prune_components(state: cavi.VariationalState) -> cavi.VariationalState:
    """Return ``state`` without its negligible components, sorted by decreasing row count."""
    stats = np.asarray(state.stats)
    is_occupied = stats[:, 0] > MIN_COMPONENT_SIZE
    return replace_statistics(state, stats[is_occupied])


def find_merge_candidates(
    natural_parameters: np.ndarray, stats: np.ndarray, max_count: int
) -> np.ndarray:
    """Find sets of components to merge, by the likelihood of each one's rows under the others.

    Most candidates are pairs of neighbors. Fragments of a large cluster gain nothing until all of
    them merge, so the other candidates are the best separated single-linkage clusters.

    Parameters
    ----------
    natural_parameters, stats : numpy.ndarray of shape (component_count, statistic_count)
        The logit coefficients and the summed statistics of each component.
    max_count : int
        The maximum number of candidates.

    Returns
    -------
    numpy.ndarray of shape (candidate_count, component_count)
        A Boolean mask of the components of each candidate.
    """
    component_count = len(stats)
    counts: np.ndarray = stats[:, :1].clip(min=1e-100)
    mean_stats: np.ndarray = stats / counts
    mean_logits: np.ndarray = mean_stats @ natural_parameters.T
    logit_gap = mean_logits.diagonal()[:, None] - mean_logits
    distance: np.ndarray = np.maximum(logit_gap, 0)
    np.fill_diagonal(mean_logits, -np.inf)
    rank: np.ndarray = (-mean_logits).argsort(axis=1).argsort(axis=1)
    mutual_rank: np.ndarray = np.minimum(rank, rank.T)
    first, second = np.triu_indices(component_count, 1)
    # Ties are broken in favor of the later, and therefore smaller, components.
    order = (mutual_rank[first, second] - second / component_count).argsort()[:max_count]
    identity = np.eye(component_count, dtype=bool)
    linked_sets = _find_linkage_clusters(np.minimum(distance, distance.T))[: max_count // 3]
    pairs = identity[first[order]] | identity[second[order]]
    return np.concatenate([linked_sets, pairs])[:max_count]


def _find_linkage_clusters(distance: np.ndarray) -> np.ndarray:
    """Find masks of the single-linkage clusters of size 3 or more, the most persistent first."""
    size = len(distance)
    # In Prim's order each cluster is a range, bounded by longer links than any within it.
    order, links, tree_distance = [0], [np.inf], distance[0].copy()
    for _ in range(size - 1):
        tree_distance[order] = np.inf
        nearest = int(tree_distance.argmin())
        order.append(nearest)
        links.append(tree_distance[nearest])
        nearest_distance = distance[nearest]
        tree_distance = np.minimum(tree_distance, nearest_distance)
    lengths, ranges = np.array([*links, np.inf]), {}
    for link in range(1, size):
        longer = np.flatnonzero(lengths > lengths[link])
        start, end = longer[longer.searchsorted(link) + np.array([-1, 0])]
        if end - start > 2:
            ranges[start, end] = (1 + lengths[link]) / (1 + min(lengths[start], lengths[end]))
    bounds = np.array(sorted(ranges, key=ranges.__getitem__)).reshape(-1, 2)
    position = np.argsort(order)
    return (bounds[:, :1] <= position) & (position < bounds[:, 1:])


def select_disjoint_merges(
    candidates: np.ndarray, gain: np.ndarray
) -> tuple[np.ndarray, list[int]]:
    """Select merges of positive ELBO gain that share no component, the largest gain first.

    Parameters
    ----------
    candidates : numpy.ndarray of shape (candidate_count, component_count)
        A Boolean mask of the components of each merge.
    gain : numpy.ndarray of shape (candidate_count,)
        The ELBO gain of each merge.

    Returns
    -------
    is_unmerged : numpy.ndarray of shape (component_count,)
        Whether each component is in none of the selected merges.
    indices : list of int
        The selected candidates.
    """
    is_unmerged, indices = np.ones(candidates.shape[1], bool), []
    for index in np.argsort(-gain)[: np.count_nonzero(gain > 0)]:
        if is_unmerged[candidates[index]].all():
            is_unmerged[candidates[index]] = False
            indices.append(index)
    return is_unmerged, indices


def apply_merges(
    state: cavi.VariationalState,
    model: Model,
    candidates: np.ndarray,
    move_statistics: cavi.MoveStatistics | None,
    projected_gain: np.ndarray,
) -> cavi.VariationalState | None:
    """Apply the disjoint merges whose ELBO gain exceeds the projected gain of not merging.

    Parameters
    ----------
    state : VariationalState
        The state after an iteration.
    model : Model
        The weight prior and a conjugate component model.
    candidates : numpy.ndarray of shape (candidate_count, component_count)
        A Boolean mask of the components of each merge.
    move_statistics : MoveStatistics or None
        The statistics of that iteration for ``candidates``.
    projected_gain : numpy.ndarray of shape (component_count,)
        The nats that each component would gain by further coordinate ascent.

    Returns
    -------
    VariationalState or None
        The merged state, or None if no merge is selected.
    """
    if move_statistics is None or not len(candidates):
        return None
    stats, merge_entropy = state.stats, move_statistics.merge_entropy[: len(candidates)]
    merged_stats = candidates @ stats
    marginal = model.family.compute_log_marginal(state.hyper, np.concatenate([stats, merged_stats]))
    unmerged_counts: np.ndarray = np.where(candidates, 0, stats[:, 0])
    counts: np.ndarray = np.column_stack([merged_stats[:, 0], unmerged_counts])
    counts_after: np.ndarray = -np.sort(-counts)
    counts_before: np.ndarray = -np.sort(-stats[:, 0])
    log_prior_gain = model.prior.compute_log_label_prior(state.alpha, counts_after).sum(1)
    log_prior_gain -= model.prior.compute_log_label_prior(state.alpha, counts_before).sum()
    separate_terms = marginal[: len(stats)] + projected_gain
    gain = marginal[len(stats) :] - candidates @ separate_terms + log_prior_gain - merge_entropy
    gain -= (candidates.sum(1) - 1) * state.penalty[1]

    is_unmerged, selected = select_disjoint_merges(candidates, gain)
    if not selected:
        return None
    state = state._replace(entropy=state.entropy - merge_entropy[selected].sum())
    unmerged_stats = stats[is_unmerged]
    return replace_statistics(state, np.concatenate([unmerged_stats, merged_stats[selected]]))


def rank_deletion_candidates(
    state: cavi.VariationalState, model: Model, info: cavi.VariationalInfo
) -> list[int]:
    """Rank the components whose rows the others might absorb, the best candidate first.

    Deleting component k changes the ELBO by Σ_i log(1 - r_ik), and recovers its weight and its KL
    term. The other components then adapt, so a net loss of up to that KL term is admitted.

    Parameters
    ----------
    state : VariationalState
        The state after an iteration.
    model : Model
        The weight prior and the component model.
    info : VariationalInfo
        The output of that iteration, with move statistics.

    Returns
    -------
    list of int
        Component indices.
    """
    assert info.move_statistics is not None
    stats, counts = state.stats, state.stats[:, 0]
    deletion_score = info.move_statistics.deletion_score[: len(stats)]
    natural_parameters = model.family.compute_expected_natural_parameters(state.hyper, stats)
    kl = (natural_parameters * stats).sum(1) - model.family.compute_log_marginal(state.hyper, stats)
    relative_gain = (deletion_score + counts) / (kl + np.log1p(counts.sum()))
    # A lower score means that the component overlaps no other.
    has_overlap = deletion_score > -8 * counts
    min_relative_gain = -2 if model.family.is_conjugate else -np.inf
    return [
        int(k)
        for k in np.argsort(-relative_gain)
        if relative_gain[k] > min_relative_gain and has_overlap[k]
    ]
