"""The hierarchical Dirichlet process prior on the weights of groups."""

from dataclasses import dataclass
from typing import NoReturn

from dpjax._utils.validation import check_between
from dpjax.errors import InputError
from dpjax.priors.dirichlet import DirichletProcess
from dpjax.priors.hdp_weights import HDPWeights
from dpjax.priors.hyperpriors import Gamma

DEFAULT_ALPHA_PRIOR, DEFAULT_GAMMA_PRIOR = Gamma(1.0, 0.1), Gamma(1.0, 1.0)


@dataclass(frozen=True)
class HierarchicalDirichletProcess:
    """The hierarchical Dirichlet process prior for grouped rows (Teh et al. 2006).

    The groups share components with the weights β ~ GEM(gamma), and group j has its own weights π_j
    ~ DP(alpha, β). Pass it to `fit` together with ``groups``.

    Parameters
    ----------
    alpha : float or Gamma, default Gamma(1.0, 0.1)
        Positive concentration within groups, or its hyperprior. A larger value makes the groups'
        weights more similar.
    gamma : float or Gamma, default Gamma(1.0, 1.0)
        Positive concentration of the shared weights, or its hyperprior. A larger value gives more
        clusters.

    Raises
    ------
    InputError
        If ``alpha`` or ``gamma`` is neither a positive number nor a `Gamma`.

    Examples
    --------
    >>> import dpjax
    >>> dpjax.HierarchicalDirichletProcess(alpha=5.0)
    HierarchicalDirichletProcess(alpha=5.0, gamma=Gamma(shape=1.0, rate=1.0))
    """

    alpha: float | Gamma = DEFAULT_ALPHA_PRIOR
    gamma: float | Gamma = DEFAULT_GAMMA_PRIOR

    def __post_init__(self) -> None:
        for name, value in [("alpha", self.alpha), ("gamma", self.gamma)]:
            if not isinstance(value, Gamma):
                check_between(f"{name} (if not a dpjax.Gamma)", value)

    def bind(self) -> NoReturn:
        """Raise `InputError`, because this prior requires grouped rows."""
        raise InputError(
            "HierarchicalDirichletProcess needs each row's group: call dpjax.fit(..., groups=ids)."
        )

    def bind_groups(self) -> HDPWeights:
        """Create the weight model that the kernels for grouped rows use."""
        return HDPWeights(DirichletProcess(self.alpha).bind(), DirichletProcess(self.gamma).bind())
