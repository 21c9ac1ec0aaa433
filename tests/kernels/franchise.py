"""Exact enumeration of the hierarchical Dirichlet process. It shares no code with dpjax."""

from functools import cache, reduce
from typing import NamedTuple

import numpy as np
from scipy import special

from benchmarks.reference.enumeration import build_gamma_grid, enumerate_partitions


class ExactPosterior(NamedTuple):
    labels: np.ndarray  # (partitions, n)
    probability: np.ndarray
    concentrations: np.ndarray  # E[alpha] and E[gamma]
    log_evidence: float


def _count_seatings(row_count):
    """Count the seatings at 0, 1, … tables: the coefficients of a (a + 1) … (a + row_count - 1)."""
    return reduce(np.convolve, ([i, 1] for i in range(row_count)), np.ones(1))


def _build_grid(concentration):
    if isinstance(concentration, tuple):
        grid, log_mass = build_gamma_grid(*concentration, points=1000)
        return grid, np.exp(log_mass)
    return np.array([concentration], float), np.ones(1)


def enumerate_franchise(x, groups, log_marginal, alpha, gamma):
    """Sum over partitions and tables. A concentration is a number or a (shape, rate) pair."""
    n, labels = len(x), enumerate_partitions(len(x))
    (a, a_mass), (g, g_mass), totals = (
        _build_grid(alpha),
        _build_grid(gamma),
        np.arange(n + 1)[:, None],
    )
    by_alpha = a_mass * a**totals / special.poch(a, np.bincount(groups)[:, None]).prod(0)
    by_gamma = g_mass / special.poch(g, totals)

    @cache
    def compute_cluster_terms(rows):
        coefficients = reduce(np.convolve, map(_count_seatings, np.bincount(groups[list(rows)])))
        coefficients = coefficients * special.gamma(np.maximum(np.arange(len(coefficients)), 1))
        return coefficients * np.exp(log_marginal(x[list(rows)]))

    moments = []
    for z in labels:
        coefficients = reduce(
            np.convolve, (compute_cluster_terms(tuple(np.flatnonzero(z == k))) for k in set(z))
        )
        gamma_terms = by_gamma * g ** (z.max() + 1)
        pairs = [(by_alpha, gamma_terms), (by_alpha * a, gamma_terms), (by_alpha, gamma_terms * g)]
        moments.append(
            [
                coefficients @ (alpha_part.sum(1) * gamma_part.sum(1))
                for alpha_part, gamma_part in pairs
            ]
        )
    mass, total = np.array(moments)[:, 0], np.sum(moments, 0)
    return ExactPosterior(labels, mass / total[0], total[1:] / total[0], np.log(total[0]))


def compute_events(partitions):
    """Compute indicators of each cluster count, and of each pair of rows sharing a cluster."""
    n = partitions.shape[-1]
    cluster_counts = 1 + (np.diff(np.sort(partitions, -1), axis=-1) != 0).sum(-1)
    i, j = np.triu_indices(n, 1)
    indicators = [
        cluster_counts[..., None] == np.arange(1, n + 1),
        partitions[..., i] == partitions[..., j],
    ]
    return np.concatenate(indicators, -1)


def sample_franchise(rng, groups, alpha, gamma):
    """Sample the cluster of each row, and the table count of each cluster, from the prior."""
    labels, dishes = [], []
    for row, group in enumerate(groups):
        earlier = np.flatnonzero(groups[:row] == group)
        if (index := int(rng.uniform(0, len(earlier) + alpha))) < len(earlier):
            labels.append(labels[earlier[index]])
            continue
        index = int(rng.uniform(0, len(dishes) + gamma))
        dishes.append(dishes[index] if index < len(dishes) else len(set(dishes)))
        labels.append(dishes[-1])
    return labels, np.bincount(dishes, minlength=len(groups))
