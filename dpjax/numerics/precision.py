"""The rounding error of logits, which determines whether the rows need float64.

A logit η · T(x) sums terms far larger than itself when a cluster lies many of its own standard
deviations from the origin. Its rounding error is about Σ_f |η_f T_f| times the unit roundoff.
"""

from typing import cast

import numpy as np
from jax.typing import DTypeLike

from dpjax.numerics.backend import Array, get_namespace

# The tolerated rounding error in the logits of any cluster, in nats.
SCORE_ERROR = 3e-3


class PrecisionLostError(Exception):
    """The clusters are too narrow for the floating-point type of the rows."""


def _compute_cancellation(natural_parameters: Array, stats: Array) -> Array:
    """Compute the maximum over clusters of Σ_f |η_f| |mean of T_f|."""
    xp = get_namespace(stats)
    magnitudes = get_namespace(natural_parameters).abs(natural_parameters) * xp.abs(stats)
    return (magnitudes.sum(-1) / xp.maximum(stats[..., 0], 1)).max(-1)


def is_precise[A: Array](natural_parameters: Array, stats: A, dtype: DTypeLike) -> A:
    """Test whether the rounding error of the logits is below ``SCORE_ERROR``.

    Parameters
    ----------
    natural_parameters : Array of shape (..., capacity, statistic_count)
        Natural parameters η of each component.
    stats : Array of shape (..., capacity, statistic_count)
        Summed sufficient statistics, of which the first is the row count.
    dtype : DTypeLike
        Floating-point type in which the logits are computed.

    Returns
    -------
    Array of shape (...)
        The result of the test. It is also false where a failed factorization has produced NaN.
    """
    error = _compute_cancellation(natural_parameters, stats) * float(np.finfo(dtype).epsneg)
    return cast(A, error < SCORE_ERROR)
