"""The probability of each known class for new rows.

The mixture decides which classes are candidates for a row: those with labeled rows in its mode of
the density. A class boundary can cross a component, because a few labels do not outweigh many
unlabeled rows. Among the candidates, therefore, two pairs of estimates are averaged geometrically:

    P(c | x) ∝ [f_c(x) g_c(x)]^½ × [π_c Σ_k P(k | x) T_kc]^½.

f_c is the family's predictive given the labeled rows of class c, and g_c is a linear discriminant.
π_c is the proportion of class c, and T_kc its proportion in component k. Labels may be drawn at a
different rate from each class, so both are estimated with the unlabeled rows. As the labeled
fraction grows, the components follow the classes, and P(c | x) moves to that of c's components.
"""

from typing import NamedTuple

import numpy as np

from dpjax.partitions.discriminant import (
    EM_ITERATIONS,
    TINY,
    LinearDiscriminant,
    combine_evidence,
    estimate_proportions,
    fit_discriminant,
)

# A class is a candidate in a mode that has at least this expected number of its labeled rows.
MIN_CANDIDATE_COUNT = 0.1
# With this number, the mode has a known class even if the fit put those rows elsewhere.
MIN_KNOWN_COUNT = 0.75
# The prior of a component's class proportions has the weight of this many labeled rows.
PRIOR_LABEL_COUNT = 4.0


class ScoredRows(NamedTuple):
    """Rows under the mixture and under the classes.

    Attributes
    ----------
    points : numpy.ndarray of shape (row_count, dimension)
        The standardized real columns, with NaN for missing values.
    memberships : numpy.ndarray of shape (row_count, leaf_count)
        P(k | x) for each component of ``component_labels``.
    log_densities : numpy.ndarray of shape (row_count, class_count)
        log f_c(x).
    """

    points: np.ndarray
    memberships: np.ndarray
    log_densities: np.ndarray

    def average_log_densities(self, discriminant: LinearDiscriminant) -> np.ndarray:
        """Average log f_c and log g_c. Without real columns, there is only f_c."""
        if not self.points.shape[1]:
            return self.log_densities
        return (self.log_densities + discriminant.compute_logits(self.points, self.memberships)) / 2


class ClassModel(NamedTuple):
    """The estimates from which class probabilities follow.

    Attributes
    ----------
    discriminant : LinearDiscriminant
        g_c.
    proportions : numpy.ndarray of shape (class_count,)
        π_c.
    fractions : numpy.ndarray of shape (leaf_count, class_count)
        T_kc. It is positive for the candidates, of which a component of no known class has none.
    own_classes : numpy.ndarray of shape (leaf_count, class_count)
        The indicator of the class of each component's cluster.
    labeled_fraction : float
        The fraction of the fitted rows that have a known class.
    """

    discriminant: LinearDiscriminant
    proportions: np.ndarray
    fractions: np.ndarray
    own_classes: np.ndarray
    labeled_fraction: float

    def compute_probabilities(self, rows: ScoredRows) -> np.ndarray:
        """Compute (row_count, class_count + 1) probabilities, with no known class last."""
        own, support = rows.memberships @ self.own_classes, rows.memberships @ (self.fractions > 0)
        weights = np.sqrt(support * self.proportions * (rows.memberships @ self.fractions))
        known_total = own.sum(1, keepdims=True)
        refined = combine_evidence(weights, rows.average_log_densities(self.discriminant))
        known = (1 - self.labeled_fraction) * known_total * refined + self.labeled_fraction * own
        return np.hstack([known, np.maximum(1 - known_total, 0)])


def fit_class_model(
    labeled: ScoredRows,
    codes: np.ndarray,
    sample: ScoredRows,
    leaf_modes: np.ndarray,
    leaf_classes: np.ndarray,
    labeled_fraction: float,
) -> ClassModel:
    """Fit the discriminant, and estimate the class proportions overall and in each component.

    Parameters
    ----------
    labeled, sample : ScoredRows
        The labeled rows, and a uniform sample of all rows.
    codes : numpy.ndarray of shape (labeled_count,)
        The class of each labeled row.
    leaf_modes : numpy.ndarray of shape (leaf_count,)
        The cluster of each component at the default level of a hierarchy that ignores the classes.
    leaf_classes : numpy.ndarray of shape (leaf_count,)
        The class of each component's cluster at the default level, or -1.
    labeled_fraction : float
        As in ``ClassModel``.

    Returns
    -------
    ClassModel
    """
    class_indices = np.arange(labeled.log_densities.shape[1])
    indicators = (codes[:, None] == class_indices).astype(float)
    mode_counts = (leaf_modes[:, None] == leaf_modes) @ (labeled.memberships.T @ indicators)
    is_unlabeled = (leaf_classes < 0) & (mode_counts.max(1) >= MIN_KNOWN_COUNT)
    leaf_classes = np.where(is_unlabeled, mode_counts.argmax(1), leaf_classes)
    own_classes = (leaf_classes[:, None] == class_indices).astype(float)
    is_candidate = (mode_counts >= MIN_CANDIDATE_COUNT) | (own_classes > 0)
    is_candidate &= (leaf_classes >= 0)[:, None]

    discriminant = fit_discriminant(labeled[:2], indicators, sample[:2])
    log_densities = sample.average_log_densities(discriminant)
    support = sample.memberships @ is_candidate
    proportions = estimate_proportions(support, log_densities)
    probabilities = combine_evidence(support * proportions, log_densities)
    prior = _normalize((sample.memberships.T @ probabilities + 1e-3) * is_candidate)

    # The labeled rows of class c in component k are Poisson with mean T_kc × exposure_kc.
    fractions, weights = prior, sample.memberships.mean(0)
    for _ in range(EM_ITERATIONS):
        counts = _normalize(labeled.memberships * fractions[:, codes].T).T @ indicators
        exposure = indicators.sum(0) * weights[:, None] / (weights @ fractions + TINY)
        fractions = _normalize(
            (counts + PRIOR_LABEL_COUNT * prior) / (exposure + PRIOR_LABEL_COUNT)
        )
    return ClassModel(discriminant, proportions, fractions, own_classes, labeled_fraction)


def _normalize(values: np.ndarray) -> np.ndarray:
    return values / (values.sum(1, keepdims=True) + TINY)
