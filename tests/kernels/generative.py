"""The default model with its data-dependent parts frozen, simulated forwards in NumPy."""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

import dpjax
from benchmarks.reference.enumeration import KAPPA_PRIOR, KAPPAS
from dpjax.data.scaling import Scaling
from dpjax.kernels.row_pass.rows import Model, Rows

ALPHA_PRIOR = (6.0, 8.0)
CAPACITY = 80
# Smaller kappas give clusters too distant for float64, and the engine rejects such data.
KAPPA_COUNT = 8


class JointSample(NamedTuple):
    """Independent replicates of the parameters, on the first axis."""

    alpha: np.ndarray
    sticks: np.ndarray
    scale: np.ndarray
    labels: np.ndarray


def create_frozen_model(column_count, resolution):
    zeros, ones = np.zeros(column_count), np.ones(column_count)
    scaling = Scaling(
        ("x",) * column_count,
        np.arange(column_count),
        zeros,
        ones,
        ones,
        resolution * ones,
        zeros,
        (),
    )
    family = dpjax.families.Gaussian().bind(scaling, None)
    log_prior = np.log(KAPPA_PRIOR[:KAPPA_COUNT] / KAPPA_PRIOR[:KAPPA_COUNT].sum())
    family = replace(family, kappas=family.kappas[:KAPPA_COUNT], log_kappa_prior=log_prior)
    return Model(dpjax.DirichletProcess(dpjax.Gamma(*ALPHA_PRIOR)).bind(), family)


def count_labels(labels):
    return (labels[..., None] == np.arange(labels.max() + 1)).sum(1)


def sample_parameters(rng, replicate_count, row_count, column_count, resolution):
    """Sample from the prior, tilted for rounding by rejection.

    With Σ integrated out, a cluster is accepted with probability (|Ψ| / |Ψ + n D|)^(df / 2).
    """
    accepted = []
    while sum(len(part.alpha) for part in accepted) < replicate_count:
        alpha = rng.gamma(ALPHA_PRIOR[0], 1 / ALPHA_PRIOR[1], replicate_count)
        log_remainders = -rng.exponential(size=(replicate_count, CAPACITY)) / alpha[:, None]
        remaining_weight = np.exp(log_remainders.cumsum(1))
        labels = (
            rng.uniform(size=(replicate_count, row_count, 1)) < remaining_weight[:, None]
        ).sum(-1)
        scale = rng.gamma(1, 1, (replicate_count, column_count))
        determinant_ratios = (
            1 + count_labels(labels)[..., None] * resolution**2 / 12 / scale[:, None]
        )
        is_accepted = rng.uniform(size=replicate_count) < determinant_ratios.prod((1, 2)) ** (
            -(column_count + 2) / 2
        )
        sticks = np.stack([np.log(-np.expm1(log_remainders)), log_remainders], -1)
        accepted.append(
            JointSample(
                alpha[is_accepted], sticks[is_accepted], scale[is_accepted], labels[is_accepted]
            )
        )
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:replicate_count], *accepted)


def sample_rows(rng, joint, resolution):
    """Sample data of shape (replicate_count, row_count, column_count), given labels and scale."""
    counts, column_count = count_labels(joint.labels), joint.scale.shape[1]
    scale = joint.scale[:, None] + counts[..., None] * resolution**2 / 12
    normal = (
        rng.normal(size=(*counts.shape, column_count + 2, column_count))
        / np.sqrt(scale)[:, :, None]
    )
    root = np.linalg.cholesky(np.linalg.inv(normal.mT @ normal))
    prior = KAPPA_PRIOR[:KAPPA_COUNT] / KAPPA_PRIOR[:KAPPA_COUNT].sum()
    kappa = rng.choice(KAPPAS[:KAPPA_COUNT], (*counts.shape, 1), p=prior)
    row_components = np.arange(len(counts))[:, None], joint.labels
    standardized_means = (rng.normal(size=scale.shape) / np.sqrt(kappa))[row_components]
    return (
        root[row_components]
        @ (standardized_means + rng.normal(size=standardized_means.shape))[..., None]
    )[..., 0]


def convert_to_rows(x):
    """Convert the data of one replicate to a single tile."""
    return Rows(x.T[None], np.int32(len(x)))
