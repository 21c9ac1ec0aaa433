"""Proposals for the variational search of latent features.

Each proposal is an array of assignment probabilities of shape (feature_count, row_count), and x
has shape (column_count, row_count). ``latent_features.search`` accepts those that raise the ELBO.
"""

from collections.abc import Iterator

import numpy as np
from scipy.special import betaln

from dpjax.latent_features.coordinate_ascent import FeatureFit
from dpjax.latent_features.model import MAX_FEATURES, LinearGaussianIBP

type Proposals = Iterator[np.ndarray]

MAX_PRINCIPAL_COMPONENTS, POWER_ITERATIONS, UNMIXING_ITERATIONS = 64, 5, 40
# The maximum initial row count of a feature that is seeded by one row.
MAX_BIRTH_ROWS = 2048
REMOVAL_CANDIDATES, EXCHANGE_CANDIDATES, SPLIT_CANDIDATES = 3, 4, 3
JOINT_BIRTH_COUNTS = (2, 3, 5)


def compute_principal_scores(x: np.ndarray, rank: int, rng: np.random.Generator) -> np.ndarray:
    """Compute the scores (at most ``rank``, row_count) of the leading principal components."""
    x = x - x.mean(1, keepdims=True)
    basis = rng.standard_normal((len(x), min(rank + 3, *x.shape)))
    for _ in range(POWER_ITERATIONS):
        basis = np.linalg.qr(x @ (x.T @ basis))[0]
    scores = basis.T @ x
    return np.linalg.eigh(scores @ scores.T)[1].T[::-1][:rank] @ scores


def split_binary(y: np.ndarray) -> np.ndarray:
    """Return a mask of the smaller group under the optimal 2-means threshold on ``y``."""
    order, size = np.argsort(y), np.arange(1, len(y))
    cumulative_sums = np.cumsum(y[order] - y.mean())
    between_squares = cumulative_sums[:-1] ** 2 / (size * (len(y) - size))
    split_row = order[between_squares.argmax()]
    is_low = y <= y[split_row]
    return is_low if 2 * is_low.sum() <= len(y) else ~is_low


def propose_unmixing(
    ibp: LinearGaussianIBP, x: np.ndarray, fit: FeatureFit, rng: np.random.Generator
) -> Proposals:
    """Replace all features by independent component analysis.

    Sums of features vary in the same subspace as the features, but only the features vary
    independently. The principal components above the noise level are therefore rotated to
    maximize skewness and kurtosis, and each is thresholded.
    """
    column_count, row_count = x.shape
    scores = compute_principal_scores(x, MAX_PRINCIPAL_COMPONENTS, rng)
    scores = scores[
        scores.var(1) * fit.factors.hyper[1] > (1 + (column_count / row_count) ** 0.5) ** 2
    ]
    if not len(scores):
        return
    scores /= scores.std(1, keepdims=True)
    rotation = rng.standard_normal((len(scores), len(scores)))
    for _ in range(UNMIXING_ITERATIONS):
        u, _, vt = np.linalg.svd(rotation)
        y = u @ vt @ scores
        square, cube = y * y, y * y * y - 3 * y
        skewness, kurtosis = (square * y).mean(1)[:, None], (cube * y).mean(1)[:, None]
        rotation = (3 * skewness * square + kurtosis * cube) @ scores.T
    z = np.array([split_binary(source) for source in y], float)
    if not ibp.offset_scale:
        # Without an offset, the group nearer the origin is the one that lacks the feature.
        y += (np.linalg.lstsq(x @ y.T / row_count, x.mean(1))[0])[:, None]
        is_inverted = abs((z * y).sum(1)) * (1 - z).sum(1) < abs(((1 - z) * y).sum(1)) * z.sum(1)
        z[is_inverted] = 1 - z[is_inverted]
    yield z


def propose_births(x: np.ndarray, fit: FeatureFit, birth_count: int, seed_rank: int) -> np.ndarray:
    """Add ``birth_count`` features, each seeded by a row with a large residual.

    The seed has rank ``seed_rank`` by residual norm. The feature also gets the number of most
    similar rows that maximizes its approximate evidence. This move finds rare features.
    """
    residuals = x - fit.factors.values.T @ fit.probabilities
    _, precision, feature_precision = fit.factors.hyper
    (column_count, row_count), errors = x.shape, np.einsum("ij,ij->j", residuals, residuals)
    size = np.arange(1, min(row_count, MAX_BIRTH_ROWS) + 1)
    relative_precision = size + feature_precision / precision
    cost = column_count / 2 * np.log(relative_precision) - betaln(size, row_count - size + 1)
    births = np.zeros((birth_count, row_count))
    for z in births:
        values = residuals[
            :, np.argpartition(-errors, seed_rank % row_count)[seed_rank % row_count]
        ]
        for _ in range(2):
            distances = -values @ residuals
            neighbors = np.argpartition(distances, len(size) - 1)[: len(size)]
            neighbors = neighbors[np.argsort(distances[neighbors])]
            sums = np.cumsum(residuals[:, neighbors], 1)
            last = (precision * (sums**2).sum(0) / (2 * relative_precision) - cost).argmax()
            values, members = sums[:, last] / relative_precision[last], neighbors[: last + 1]
        z[members], errors[members] = 1, 0
        residuals[:, members] -= values[:, None]
    return np.vstack([fit.probabilities[1:], births])


def propose_splits(
    x: np.ndarray, fit: FeatureFit, rng: np.random.Generator, within_features: bool
) -> Proposals:
    """Add a feature along the leading principal component of the residuals.

    The first proposal uses all rows. With ``within_features``, later ones split one feature's rows.
    """
    residuals, z = x - fit.factors.values.T @ fit.probabilities, fit.probabilities[1:]
    yield np.vstack([z, split_binary(compute_principal_scores(residuals, 1, rng)[0])])
    errors = np.einsum("ij,ij->j", residuals, residuals)
    centered_errors = errors - errors.mean()
    excess = z @ centered_errors / np.sqrt(fit.counts[1:])
    for k in np.argsort(-excess)[: SPLIT_CANDIDATES * within_features]:
        if len(members := np.flatnonzero(z[k] > 0.5)) > 1:
            proposal = np.vstack([z, np.zeros(z.shape[1])])
            moved = members[
                split_binary(compute_principal_scores(residuals[:, members], 1, rng)[0])
            ]
            proposal[k, moved], proposal[-1, moved] = 0, 1
            yield proposal


def propose_joint_births(x: np.ndarray, fit: FeatureFit, rng: np.random.Generator) -> Proposals:
    """Add several features that raise the ELBO only jointly, by lowering the noise estimate.

    Each thresholds the residuals of the previous ones, projected on one random row's residual.
    """
    for birth_count in JOINT_BIRTH_COUNTS:
        z = fit.probabilities
        for _ in range(min(birth_count, MAX_FEATURES + 1 - len(z))):
            residuals = x - np.linalg.lstsq(z @ z.T, z @ x.T)[0].T @ z
            z = np.vstack([z, split_binary(residuals[:, rng.integers(x.shape[1])] @ residuals)])
        yield z[1:]


def propose_removals(fit: FeatureFit) -> Proposals:
    """Remove each feature that contributes least to the ELBO given the other assignments."""
    hyper, _, values, covariance, _ = fit.factors
    variance, counts = covariance.diagonal()[1:], fit.counts[1:]
    contribution = (values[1:] ** 2).sum(1) / variance + values.shape[1] * np.log(
        variance * hyper[2]
    )
    contribution = contribution / 2 + betaln(counts, fit.counts[0] - counts + 1) + fit.entropy[1:]
    for k in np.argsort(contribution)[:REMOVAL_CANDIDATES]:
        yield np.delete(fit.probabilities[1:], k, 0)


def propose_exchanges(fit: FeatureFit) -> Proposals:
    """Substitute z_j xor z_k in the pairs with the most similar assignments or values.

    Replacing both features merges them. Replacing one adds its values to the other's, or
    subtracts them.
    """
    z, (j, k) = fit.probabilities[1:], np.triu_indices(len(fit.counts) - 1, 1)

    def compute_similarity(vectors: np.ndarray) -> np.ndarray:
        unit = vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-300)
        return abs(unit @ unit.T)[j, k]

    centered = z - z.mean(1, keepdims=True)
    similarity = 2 * compute_similarity(centered) + compute_similarity(fit.factors.values[1:])
    for best in np.argsort(-similarity)[:EXCHANGE_CANDIDATES]:
        first, second = z[j[best]], z[k[best]]
        for removed in ([j[best], k[best]], j[best], k[best]):
            yield np.vstack([np.delete(z, removed, 0), first + second - 2 * first * second])
