"""Hyperpriors on concentrations and discounts, and their quadrature rules."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from dpjax._utils.validation import check_between

# The prior mass that quadrature omits in each tail.
TAIL_MASS = 1e-7
# The nodes for α cover its posterior for up to this many clusters.
MAX_CLUSTER_COUNT = 4096


@dataclass(frozen=True)
class Gamma:
    """A Gamma hyperprior, with the density ∝ x^(shape - 1) exp(-rate x).

    Parameters
    ----------
    shape : float
        Positive shape parameter.
    rate : float
        Positive rate, which is the inverse of the scale. The mean is ``shape / rate``.

    Raises
    ------
    InputError
        If ``shape`` or ``rate`` is not a finite, positive number.

    Examples
    --------
    >>> import dpjax
    >>> dpjax.DirichletProcess(alpha=dpjax.Gamma(shape=2.0, rate=4.0)).alpha
    Gamma(shape=2.0, rate=4.0)
    """

    shape: float
    rate: float

    def __post_init__(self) -> None:
        check_between("Gamma's shape", self.shape)
        check_between("Gamma's rate", self.rate)

    @property
    def start(self) -> np.float64:
        """The initial value of a concentration: the mean, but at most 1.

        The mean of a vague prior can be far above any value that the data support.
        """
        return np.minimum(self.shape / self.rate, 1.0)


@dataclass(frozen=True)
class Beta:
    """A Beta hyperprior, with the density ∝ x^(a - 1) (1 - x)^(b - 1).

    Parameters
    ----------
    a : float
        Positive first shape parameter.
    b : float
        Positive second shape parameter. The mean is ``a / (a + b)``.

    Raises
    ------
    InputError
        If ``a`` or ``b`` is not a finite, positive number.

    Examples
    --------
    >>> import dpjax
    >>> dpjax.PitmanYor(discount=dpjax.Beta(1.0, 4.0)).discount
    Beta(a=1.0, b=4.0)
    """

    a: float
    b: float

    def __post_init__(self) -> None:
        check_between("Beta's a", self.a)
        check_between("Beta's b", self.b)


def compute_gamma_quadrature(prior: Gamma, node_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Compute quadrature nodes for a concentration, evenly spaced in its logarithm.

    Parameters
    ----------
    prior : Gamma
        Hyperprior on the concentration.
    node_count : int
        Number of nodes.

    Returns
    -------
    nodes, log_mass : numpy.ndarray of shape (node_count,)
        The nodes, and the log prior mass of each.
    """
    low, high = special.gammaincinv(
        [prior.shape, prior.shape + MAX_CLUSTER_COUNT], [TAIL_MASS, 1 - TAIL_MASS]
    )
    log_x, step = np.linspace(np.log(max(low, 1e-10)), np.log(high), node_count, retstep=True)
    log_density = prior.shape * log_x - np.exp(log_x) - special.gammaln(prior.shape)
    return np.exp(log_x) / prior.rate, log_density + np.log(step)


def compute_beta_quadrature(prior: Beta, node_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Compute quadrature nodes for a discount, evenly spaced in its logit.

    Parameters
    ----------
    prior : Beta
        Hyperprior on the discount.
    node_count : int
        Number of nodes.

    Returns
    -------
    nodes, log_mass : numpy.ndarray of shape (node_count,)
        The nodes, and the log prior mass of each.
    """
    low, high = special.logit(
        special.betaincinv(prior.a, prior.b, [TAIL_MASS, 1 - TAIL_MASS])
    ).clip(-12, 12)
    logit, step = np.linspace(min(low, 11), max(high, -11), node_count, retstep=True)
    log_density = prior.a * special.log_expit(logit) + prior.b * special.log_expit(-logit)
    return special.expit(logit), log_density - special.betaln(prior.a, prior.b) + np.log(step)
