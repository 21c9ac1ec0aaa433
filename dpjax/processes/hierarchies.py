"""Partitions of grouped rows: the hierarchical and the nested Dirichlet process."""

import jax
from numpy.typing import ArrayLike

from dpjax.processes import checks, variates
from dpjax.processes.checks import Scalar
from dpjax.processes.partitions import coagulate, coagulate_log_prob, fragment, fragment_log_prob


def restaurant_franchise(
    key: jax.Array, groups: ArrayLike, alpha: Scalar, gamma: Scalar
) -> tuple[jax.Array, jax.Array]:
    """Sample from the Chinese restaurant franchise, for G_0 ~ DP(γ, H) and G_j ~ DP(α, G_0).

    A Chinese restaurant process with concentration α partitions each group into tables. Another,
    with concentration γ, partitions all tables into dishes, which are the clusters.

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    groups : array_like of shape (n,)
        Group of each row, as any integers. Groups may differ in size.
    alpha : float
        Concentration α > 0 of the partition of rows.
    gamma : float
        Concentration γ > 0 of the top-level process.

    Returns
    -------
    tables : jax.Array of shape (n,)
        Table of each row, numbered across all groups.
    dishes : jax.Array of shape (n,)
        Cluster of each row.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    tables_key, dishes_key = variates.split_key(key)
    tables = fragment(tables_key, checks.require_labels("groups", groups), alpha)
    return tables, coagulate(dishes_key, tables, checks.require_positive("gamma", gamma))


def restaurant_franchise_log_prob(
    tables: ArrayLike, dishes: ArrayLike, groups: ArrayLike, alpha: Scalar, gamma: Scalar
) -> jax.Array:
    """Compute the joint log probability of tables and dishes under `restaurant_franchise`.

    Parameters
    ----------
    tables : array_like of shape (n,)
        Integer table of each row, distinct between groups.
    dishes : array_like of shape (n,)
        Integer cluster of each row.
    groups : array_like of shape (n,)
        Group of each row, as any integers. Groups may differ in size.
    alpha : float
        Concentration α > 0 of the partition of rows.
    gamma : float
        Concentration γ > 0 of the top-level process.

    Returns
    -------
    jax.Array of shape ()
        The log probability, or -inf if a table spans more than one group or dish.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    tables, dishes, groups = _require_aligned_labels(tables=tables, dishes=dishes, groups=groups)
    fragmentation_term = fragment_log_prob(tables, groups, alpha)
    return fragmentation_term + coagulate_log_prob(
        dishes, tables, checks.require_positive("gamma", gamma)
    )


def nested_dirichlet_process(
    key: jax.Array, groups: ArrayLike, alpha: Scalar, gamma: Scalar
) -> tuple[jax.Array, jax.Array]:
    """Sample from the nested Dirichlet process, for Q ~ DP(γ, DP(α, H)) and G_j ~ Q.

    A Chinese restaurant process with concentration γ partitions the groups into classes. The groups
    of a class have the same G_j, so one process with concentration α partitions all their rows.
    Different classes share no cluster.

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    groups : array_like of shape (n,)
        Group of each row, as any integers. Groups may differ in size.
    alpha : float
        Concentration α > 0 of the partition of rows.
    gamma : float
        Concentration γ > 0 of the top-level process.

    Returns
    -------
    classes : jax.Array of shape (n,)
        Class of each row's group.
    clusters : jax.Array of shape (n,)
        Cluster of each row.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    classes_key, clusters_key = variates.split_key(key)
    groups = checks.require_labels("groups", groups)
    classes = coagulate(classes_key, groups, checks.require_positive("gamma", gamma))
    return classes, fragment(clusters_key, classes, alpha)


def nested_dirichlet_process_log_prob(
    classes: ArrayLike, clusters: ArrayLike, groups: ArrayLike, alpha: Scalar, gamma: Scalar
) -> jax.Array:
    """Compute the joint log probability of classes and clusters under the nested process.

    Parameters
    ----------
    classes : array_like of shape (n,)
        Integer class of each row's group.
    clusters : array_like of shape (n,)
        Integer cluster of each row.
    groups : array_like of shape (n,)
        Group of each row, as any integers. Groups may differ in size.
    alpha : float
        Concentration α > 0 of the partition of rows.
    gamma : float
        Concentration γ > 0 of the top-level process.

    Returns
    -------
    jax.Array of shape ()
        The log probability, or -inf if a group or a cluster spans more than one class.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    classes, clusters, groups = _require_aligned_labels(
        classes=classes, clusters=clusters, groups=groups
    )
    coagulation_term = coagulate_log_prob(classes, groups, checks.require_positive("gamma", gamma))
    return coagulation_term + fragment_log_prob(clusters, classes, alpha)


def _require_aligned_labels(groups: ArrayLike, **partitions: ArrayLike) -> list[jax.Array]:
    groups = checks.require_labels("groups", groups)
    return [
        *(checks.require_labels(name, x, len(groups)) for name, x in partitions.items()),
        groups,
    ]
