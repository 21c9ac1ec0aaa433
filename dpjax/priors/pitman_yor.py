"""The Pitman–Yor prior on weights."""

from dataclasses import dataclass
from numbers import Real
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from dpjax._utils.validation import check_between
from dpjax.errors import InputError
from dpjax.numerics.backend import Array, gammaln, get_namespace
from dpjax.priors.base import WeightModel
from dpjax.priors.dirichlet import DirichletProcess
from dpjax.priors.discounted import LearnedWeights
from dpjax.priors.hyperpriors import Beta, Gamma, compute_beta_quadrature, compute_gamma_quadrature


@dataclass(frozen=True)
class PitmanYor:
    """The Pitman–Yor process prior on mixture weights.

    The weights are w_k = v_k Π_{j<k} (1 - v_j), where v_k ~ Beta(1 - discount, alpha + k discount)
    for k = 1, 2, …. With a positive discount, the number of clusters among n rows grows as
    n^discount.

    Parameters
    ----------
    alpha : float or Gamma, default 1.0
        Concentration greater than ``-discount``, or a `Gamma` hyperprior to infer it. If
        ``discount`` is a `Beta`, a fixed ``alpha`` must be nonnegative.
    discount : float or Beta, default 0.25
        Discount of at least 0 and below 1, or a `Beta` hyperprior to infer it. A discount of 0
        gives the Dirichlet process.

    Raises
    ------
    InputError
        If ``alpha`` or ``discount`` is out of range.

    Examples
    --------
    >>> import dpjax
    >>> dpjax.PitmanYor(alpha=1.0, discount=0.5)
    PitmanYor(alpha=1.0, discount=0.5)
    """

    alpha: float | Gamma = 1.0
    discount: float | Beta = 0.25

    def __post_init__(self) -> None:
        discount = self.discount
        if not isinstance(discount, Beta) and (
            isinstance(discount, bool) or not isinstance(discount, Real) or not 0 <= discount < 1
        ):
            raise InputError(
                f"discount must be a dpjax.Beta, or at least 0 and below 1, not {discount!r}."
            )
        if not isinstance(self.alpha, Gamma) and not (
            isinstance(discount, Beta) and self.alpha == 0
        ):
            lower_bound = 0 if isinstance(discount, Beta) else 0 - discount
            check_between("alpha (if not a dpjax.Gamma)", self.alpha, lower_bound)

    def bind(self) -> WeightModel:
        """Create the weight model that the kernels use."""
        alpha, discount = self.alpha, self.discount
        if discount == 0:
            return DirichletProcess(alpha).bind()
        node_count = 64 if isinstance(alpha, Gamma) and isinstance(discount, Beta) else 256
        for_alpha = for_discount = None
        if isinstance(alpha, Gamma):
            for_alpha, alpha_quadrature = (
                np.array([alpha.shape, alpha.rate], float),
                compute_gamma_quadrature(alpha, node_count),
            )
            alpha = alpha.start
        else:
            alpha_quadrature = np.array([alpha], float), np.zeros(1)
        if isinstance(discount, Beta):
            for_discount = np.array([discount.a, discount.b], float)
            discount_quadrature = compute_beta_quadrature(discount, node_count)
            discount = np.clip(discount.a / (discount.a + discount.b), 1e-6, 0.5)
        else:
            discount_quadrature = np.array([discount], float), np.zeros(1)
        start = np.array([alpha, discount], float)
        if for_alpha is None and for_discount is None:
            return PitmanYorWeights(start, None, None, None, None)
        nodes = np.stack(
            np.meshgrid(alpha_quadrature[0], discount_quadrature[0], indexing="ij"), -1
        ).reshape(-1, 2)
        log_mass = np.add.outer(alpha_quadrature[1], discount_quadrature[1]).ravel()
        return PitmanYorWeights(start, for_alpha, for_discount, nodes, log_mass)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PitmanYorWeights(LearnedWeights):
    """The `WeightModel` of `PitmanYor`, whose state ``alpha`` is the pair (α, σ).

    Parameters
    ----------
    start : Array of shape (2,)
        Fixed or initial values of α and σ.
    for_alpha : Array of shape (2,) or None
        Shape and rate of the Gamma hyperprior on α.
    for_discount : Array of shape (2,) or None
        Shapes of the Beta hyperprior on σ.
    nodes : Array of shape (node_count, 2) or None
        Quadrature nodes, or None if both parameters are fixed.
    log_mass : Array of shape (node_count,) or None
        Log prior mass of each node.
    """

    start: Array
    for_alpha: Array | None
    for_discount: Array | None
    nodes: Array | None
    log_mass: Array | None

    @property
    def has_learned_discount(self) -> bool:
        return self.for_discount is not None

    def get_traced_values[A: Array](self, alpha: A) -> dict[str, A]:
        return cast(dict[str, A], {"alpha": alpha[..., 0], "discount": alpha[..., 1]})

    def estimate_alpha_bound(self, cluster_count: int, row_count: int) -> float:
        """Include the discount: each cluster induces σ more, so t clusters grow to t / (1 - σ)."""
        alpha, discount = self.start
        alpha = max(alpha, 0.1) * (1 if self.for_alpha is None else 2)
        return float(
            alpha + 0.4 * discount * min((cluster_count + alpha) / (1 - discount), row_count)
        )

    def get_discount[A: Array](self, alpha: A) -> A:
        return cast(A, alpha[..., 1])

    def compute_new_cluster_weight[A: Array](self, alpha: A, cluster_count: Array) -> A:
        concentration, discount_total = alpha[..., :1], alpha[..., 1:] * cluster_count
        return cast(A, concentration + discount_total)

    def _compute_first_shape(self, alpha: Array) -> Array:
        return 1 - alpha[..., 1]

    def _propose_alpha(self, alpha: jax.Array, step: jax.Array) -> jax.Array:
        concentration, discount = alpha
        if self.for_alpha is not None:
            concentration *= jnp.exp(step[0])
        if self.for_discount is not None:
            discount /= discount + (1 - discount) * jnp.exp(step[1])
        return jnp.stack([concentration, discount])

    def _compute_log_hyperprior(self, alpha: jax.Array) -> jax.Array:
        log_density: jax.Array | float = 0.0
        if self.for_alpha is not None:
            log_density += self.for_alpha[0] * jnp.log(alpha[0]) - self.for_alpha[1] * alpha[0]
        if self.for_discount is not None:
            a, b = self.for_discount
            log_density += a * jnp.log(alpha[1]) + b * jnp.log1p(-alpha[1])
        return jnp.asarray(log_density)

    def _compute_log_normalizer(self, alpha: Array, stick_count: Array) -> Array:
        concentration, discount = alpha[..., 0], alpha[..., 1]
        # The Beta functions telescope, leaving Π_{0<k<T} (α + k σ).
        log_product = gammaln(concentration / discount + stick_count) - gammaln(
            concentration / discount + 1
        )
        log_product += (stick_count - 1) * get_namespace(log_product).log(discount)
        discount_total = stick_count * discount
        boundary_terms = gammaln(concentration + discount_total) - gammaln(concentration + 1)
        return stick_count * gammaln(1 - discount) + boundary_terms - log_product
