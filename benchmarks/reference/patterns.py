"""Images that are sums of overlapping patterns, and whether a fit has found those."""

import numpy as np
from scipy.optimize import linear_sum_assignment

PATTERN_TEXT = """
    ####.. ..#... ##.... ......
    #..#.. ..#... .##... ......
    #..#.. ###### ..##.. ..####
    ####.. ..#... ...##. ..####
    ...... ..#... ....## ..####
    ...... ..#... .....# ......
"""
PATTERNS = (np.array(list("".join(PATTERN_TEXT.split()))) == "#").reshape(6, 4, 6).swapaxes(0, 1)
PATTERNS = PATTERNS.reshape(4, 36).astype(float)


def generate_images(
    rows: int,
    seed: int,
    patterns: np.ndarray = PATTERNS,
    noise: float = 0.5,
    probability: float = 0.5,
) -> tuple[np.ndarray, np.ndarray]:
    """The images (rows, pixels), and which patterns each has."""
    rng = np.random.default_rng(seed)
    z = rng.random((rows, len(patterns))) < probability
    return z @ patterns + noise * rng.standard_normal((rows, patterns.shape[1])), z


def has_recovered_patterns(
    features: np.ndarray, assignments: np.ndarray, z: np.ndarray, patterns: np.ndarray = PATTERNS
) -> bool:
    """Whether there is one feature for each pattern and no other, each pixel rounds to the
    pattern's, and 97% of each one's assignments are right."""
    if len(features) != len(patterns):
        return False
    errors = abs(patterns[:, None] - features[None]).max(2)
    pattern_indices, feature_indices = linear_sum_assignment(errors)
    return (
        errors[pattern_indices, feature_indices].max() < 0.5
        and (assignments[:, feature_indices] == z).mean(0).min() >= 0.97
    )
