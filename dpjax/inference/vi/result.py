"""The result of a variational fit, and the convergence test of its ELBO."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from dpjax.kernels.vi import cavi

ELBO_NOT_CONVERGED_MESSAGE = "The ELBO was still rising: raise max_iter in dpjax.VI."


class VariationalResult(NamedTuple):
    """The final state of a variational fit, with its ELBO trace and convergence problems."""

    state: cavi.VariationalState  # on the host, without padding components
    elbo_trace: np.ndarray  # of the standardized rows, after each accepted move and iteration
    problems: tuple[str, ...]  # empty if the ELBO converged
    restart_gaps: tuple[float, ...] = ()  # see ``compute_restart_gaps``

    @classmethod
    def from_trace(
        cls, state: cavi.VariationalState, elbo_trace: ArrayLike, converged: bool
    ) -> Self:
        """Create the result of a coordinate ascent whose iteration limit is ``VI.max_iter``."""
        return cls(state, np.array(elbo_trace), () if converged else (ELBO_NOT_CONVERGED_MESSAGE,))

    @property
    def elbo(self) -> float:
        return float(self.elbo_trace[-1])


def compute_restart_gaps(elbos: list[float]) -> tuple[float, ...]:
    """Compute how many nats each restart's ELBO is below the best, in increasing order."""
    return tuple(sorted(float(max(elbos) - elbo) for elbo in elbos))


def has_elbo_converged(
    gain: float | np.ndarray, tolerance: float, row_count: float | np.ndarray = 1
) -> np.bool_ | np.ndarray:
    """Test whether an iteration increased the ELBO by less than the tolerance.

    Parameters
    ----------
    gain : float or numpy.ndarray
        The increase of the ELBO in nats, for one fit or for each fit of a batch.
    tolerance : float
        The threshold in nats per row. Zero disables early stopping, so callers do not stop on
        this test, and convergence is reported against the default ``VI.tol``.
    row_count : float or numpy.ndarray
        The number of rows of each fit. With the default, ``tolerance`` is for all rows together.

    Returns
    -------
    numpy.bool_ or numpy.ndarray
        Whether each fit has converged.
    """
    return np.less(gain, (tolerance or cavi.VI.tol) * row_count)
