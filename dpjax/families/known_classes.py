"""A component model that keeps rows of different known classes in different components.

Each component has a class c, uniform over the C known classes. A row of known class y has the
likelihood 1 if y = c, and exp(-MISMATCH_PENALTY), which underflows to 0, otherwise. A row of
unknown class has the likelihood 1. The marginal likelihood of a component is therefore

    1 without labeled rows,    1 / C if they are of one class,    0 if they are of several.

T(y) = (1, the indicator of each class), and η = (0, -MISMATCH_PENALTY for each class but c).
"""

from dataclasses import dataclass, field

import jax
import numpy as np

from dpjax.families.base import ComponentModel, prepend_one, prepend_zero
from dpjax.numerics.backend import Array, PyTree, get_namespace, get_special_functions
from dpjax.numerics.linalg import matmul
from dpjax.numerics.random_sources import RandomSource

# It is finite so that products with zero counts are defined, and float32 resolves it to 1e-3.
MISMATCH_PENALTY = 1e4


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KnownClasses(ComponentModel):
    """The model of one column of class indices, with -1 for an unknown class.

    It is a part of the model during inference only, so it has no methods for summaries. An atom is
    the indicator of its class, of shape (..., capacity, class_count).

    Attributes
    ----------
    class_count : int
        The number C of known classes.
    """

    class_count: int = field(metadata={"static": True})

    @property
    def statistic_count(self) -> int:
        return 1 + self.class_count

    def _compute_indicators(self, x: Array) -> Array:
        return (x == np.arange(self.class_count, dtype=x.dtype)[:, None]).astype(x.dtype)

    def _compute_log_likelihoods(self, stats: Array) -> Array:
        """Compute log p(labeled rows | c) for each class c: (..., class_count)."""
        counts = stats[..., 1:]
        return MISMATCH_PENALTY * (counts - counts.sum(-1, keepdims=True))

    def _compute_log_posterior(self, stats: Array) -> Array:
        log_likelihoods = self._compute_log_likelihoods(stats)
        logsumexp = get_special_functions(stats).logsumexp
        return log_likelihoods - logsumexp(log_likelihoods, axis=-1, keepdims=True)

    def compute_sufficient_statistics(self, x: Array) -> Array:
        return prepend_one(self._compute_indicators(x))

    def compute_log_marginal(self, hyper: PyTree, stats: Array) -> Array:
        logsumexp = get_special_functions(stats).logsumexp
        log_class_count = float(np.log(self.class_count))
        return logsumexp(self._compute_log_likelihoods(stats), axis=-1) - log_class_count

    def compute_expected_natural_parameters(self, hyper: PyTree, stats: Array) -> Array:
        probabilities = get_namespace(stats).exp(self._compute_log_posterior(stats))
        return self.compute_natural_parameters(probabilities)

    def sample_atoms(self, random_source: RandomSource, hyper: PyTree, stats: Array) -> Array:
        cumulative = get_namespace(stats).exp(self._compute_log_posterior(stats)).cumsum(-1)
        thresholds = random_source.uniform(stats.shape[:-1])[..., None] * cumulative[..., -1:]
        index = (cumulative[..., :-1] <= thresholds).sum(-1, keepdims=True)
        return (index == np.arange(self.class_count)).astype(stats.dtype)

    def compute_natural_parameters(self, atoms: Array) -> Array:
        return prepend_zero(MISMATCH_PENALTY * (atoms - 1))

    def compute_predictive_parameters(
        self, random_source: RandomSource, hyper: PyTree, stats: Array
    ) -> Array:
        """Return the log probability that a labeled row has each class."""
        log_posterior = self._compute_log_posterior(stats)
        return get_namespace(stats).maximum(log_posterior, -MISMATCH_PENALTY)

    def log_density(self, parameters: Array, x: Array) -> Array:
        return matmul(parameters, self._compute_indicators(x))

    def compute_embedding(self, x: np.ndarray) -> np.ndarray:
        """Return no coordinates: proposals that separated the labeled rows would be useless."""
        return x[:0]
