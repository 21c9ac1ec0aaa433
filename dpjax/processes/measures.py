"""Random probability measures from a Dirichlet process, before and after observations."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from numpy.typing import ArrayLike

from dpjax._utils.validation import check_count
from dpjax.errors import InputError
from dpjax.numerics.backend import PyTree, index_tree
from dpjax.processes import checks, variates
from dpjax.processes.checks import Scalar
from dpjax.processes.variates import Base
from dpjax.processes.weights import Weights, poisson_dirichlet, stick_breaking


class RandomMeasure(NamedTuple):
    """A discrete probability measure P = Σ_k w_k δ(atom_k).

    The last atom is a draw from the base distribution that has the total weight of all truncated
    atoms. E[P] is therefore exact, and P is within `remainder` of the untruncated measure in total
    variation. The methods apply to one measure; use ``jax.vmap`` for a batch.

    Attributes
    ----------
    log_weights : jax.Array of shape (K,)
        Logarithms of weights that sum to one.
    atoms : PyTree
        Arrays of shape (K, ...).
    """

    log_weights: jax.Array
    atoms: PyTree

    @property
    def remainder(self) -> jax.Array:
        """The weight of the last atom, which bounds the truncation error."""
        return jnp.exp(self.log_weights[..., -1])

    def mean(self, function: Callable[[PyTree], jax.Array] = lambda atom: atom) -> jax.Array:
        """Integrate a function with respect to the measure.

        Parameters
        ----------
        function : callable, optional
            Maps one atom to an array. The default is the identity, which gives the mean of P.

        Returns
        -------
        jax.Array
            Σ_k w_k function(atom_k).
        """
        weights = jnp.exp(self._require_log_weights())
        return jax.vmap(lambda weight, atom: weight * function(atom))(weights, self.atoms).sum(0)

    def cdf(self, x: ArrayLike) -> jax.Array:
        """Evaluate the cumulative distribution function.

        Parameters
        ----------
        x : array_like
            Evaluation points.

        Returns
        -------
        jax.Array
            P((-∞, x]), with the shape of ``x``.

        Raises
        ------
        InputError
            If the atoms are not scalars, or ``x`` contains NaN.
        """
        atoms, cumulative = self._compute_cdf_steps()
        x = checks.require_array("x", x, None, "numbers", lambda x: x == x)
        return jnp.append(0.0, cumulative)[jnp.searchsorted(atoms, x, side="right")]

    def quantile(self, level: ArrayLike) -> jax.Array:
        """Evaluate the quantile function.

        Parameters
        ----------
        level : array_like
            Probabilities from 0 to 1.

        Returns
        -------
        jax.Array
            The smallest atom at which `cdf` reaches each level.

        Raises
        ------
        InputError
            If the atoms are not scalars, or ``level`` is out of range.
        """
        atoms, cumulative = self._compute_cdf_steps()
        level = checks.require_unit_interval("level", level, None)
        # A positive level skips the atoms of weight zero.
        return atoms[jnp.searchsorted(cumulative, jnp.maximum(level, jnp.finfo(jnp.float32).tiny))]

    def sample(self, key: jax.Array, n: int) -> PyTree:
        """Sample independent values from the measure.

        Parameters
        ----------
        key : jax.Array
            One JAX random key.
        n : int
            Number of values.

        Returns
        -------
        PyTree
            The sampled atoms, as arrays of shape (n, ...).
        """
        atom_indices = variates.sample_categorical(
            key, check_count("n", n), self._require_log_weights()
        )
        return index_tree(self.atoms, atom_indices)

    def _require_log_weights(self) -> jax.Array:
        return checks.require_log_weights("The measure's log_weights", self.log_weights)

    def _compute_cdf_steps(self) -> tuple[jax.Array, jax.Array]:
        weights = jnp.exp(self._require_log_weights())
        if getattr(self.atoms, "ndim", None) != 1:
            shapes = jax.tree.map(jnp.shape, self.atoms)
            raise InputError(f"cdf and quantile require atoms of shape (K,), not {shapes}.")
        order = jnp.argsort(self.atoms)
        cumulative = jnp.cumsum(weights[order])
        return self.atoms[order], cumulative / cumulative[-1]


def dirichlet_process(
    key: jax.Array,
    n: int,
    alpha: Scalar,
    base: Base,
    discount: Scalar = 0.0,
    *,
    tolerance: Scalar = 0.0,
) -> RandomMeasure:
    """Sample a random measure P ~ DP(α, base) by `stick_breaking`.

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    n : int
        Number of sticks.
    alpha : float
        Concentration α, greater than ``-discount``.
    base : callable
        ``base(key)`` samples one atom, which is an array or a pytree of arrays.
    discount : float
        Discount σ, at least 0 and below 1. A positive value gives the Pitman–Yor process.
    tolerance : float
        Remainder below which no more sticks are broken, at least 0 and below 1.

    Returns
    -------
    RandomMeasure
        A measure with n + 1 atoms, the last of which has the remainder as its weight.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.

    Examples
    --------
    >>> import jax
    >>> from dpjax import processes
    >>> measure = processes.dirichlet_process(jax.random.key(0), 20, 1.0, jax.random.normal)
    >>> measure.atoms.shape
    (21,)
    """
    weights_key, atoms_key = variates.split_key(key)
    weights = stick_breaking(weights_key, n, alpha, discount, tolerance=tolerance)
    return _attach_atoms(atoms_key, weights, base)


def ranked_dirichlet_process(key: jax.Array, n: int, alpha: Scalar, base: Base) -> RandomMeasure:
    """Sample a random measure P ~ DP(α, base) by `poisson_dirichlet`.

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    n : int
        Number of ranked atoms.
    alpha : float
        Concentration α > 0.
    base : callable
        ``base(key)`` samples one atom, which is an array or a pytree of arrays.

    Returns
    -------
    RandomMeasure
        The n atoms of largest weight in decreasing order, and one atom for the remainder.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    weights_key, atoms_key = variates.split_key(key)
    return _attach_atoms(atoms_key, poisson_dirichlet(weights_key, n, alpha), base)


def _attach_atoms(key: jax.Array, weights: Weights, base: Base) -> RandomMeasure:
    log_weights = weights.joined()
    return RandomMeasure(
        log_weights, variates.sample_atoms(key, jnp.arange(len(log_weights)), base)
    )


def dirichlet_process_posterior(
    key: jax.Array, n: int, alpha: Scalar, base: Base, data: ArrayLike, *, tolerance: Scalar = 0.0
) -> RandomMeasure:
    """Sample P | data ~ DP(α base + Σ_i δ(x_i)), for observations drawn from P itself.

    P = Σ_i w_i δ(x_i) + w_0 P′, where (w_1, …, w_m, w_0) ~ Dirichlet(1, …, 1, α) and P′ is a draw
    from the prior. Only P′ is truncated.

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    n : int
        Number of sticks of P′.
    alpha : float
        Concentration α > 0.
    base : callable
        ``base(key)`` samples one array with the shape of an observation.
    data : array_like of shape (m, ...)
        Observations x_i.
    tolerance : float
        Remainder below which no more sticks are broken, at least 0 and below 1.

    Returns
    -------
    RandomMeasure
        A measure with m + n + 1 atoms, of which the first m are ``data``.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    prior_key, masses_key = variates.split_key(key)
    prior = dirichlet_process(
        prior_key, n, checks.require_positive("alpha", alpha), base, tolerance=tolerance
    )
    data = checks.require_array("data", data, None)
    if data.ndim == 0 or getattr(prior.atoms, "shape", None) != (n + 1, *data.shape[1:]):
        raise InputError(
            f"data of shape {data.shape} must have one row for each observation, "
            "shaped like the array that base(key) returns."
        )
    log_masses = variates.sample_log_dirichlet(masses_key, jnp.append(jnp.ones(len(data)), alpha))
    log_weights = jnp.concatenate([log_masses[:-1], log_masses[-1] + prior.log_weights])
    return RandomMeasure(log_weights, jnp.concatenate([data, prior.atoms]))


def posterior_cdf(
    key: jax.Array,
    x: ArrayLike,
    alpha: Scalar,
    base_cdf: Callable[[jax.Array], jax.Array],
    data: ArrayLike,
) -> jax.Array:
    """Sample the posterior CDF of a Dirichlet process at given points, without truncation.

    The masses of the intervals between the points are Dirichlet distributed. The shape parameter of
    an interval is α base(interval) plus the number of observations in it.

    Parameters
    ----------
    key : jax.Array
        One JAX random key.
    x : array_like of shape (point_count,)
        Evaluation points, in any order.
    alpha : float
        Concentration α > 0.
    base_cdf : callable
        Elementwise CDF of the base distribution.
    data : array_like of shape (m,)
        Observations.

    Returns
    -------
    jax.Array of shape (point_count,)
        One draw of P((-∞, x]) given ``data``.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    checks.require_callable("base_cdf", base_cdf, "base_cdf(x)")
    x, data = checks.require_array("x", x, 1), checks.require_array("data", data, 1)
    order = jnp.argsort(x)
    base_probabilities = checks.require_unit_interval("base_cdf(x)", base_cdf(x[order]), 1)
    prior_shapes = checks.require_positive("alpha", alpha) * jnp.diff(
        base_probabilities, prepend=0.0, append=1.0
    ).clip(0)
    observed_counts = jnp.bincount(jnp.searchsorted(x[order], data), length=len(x) + 1)
    cumulative = jnp.cumsum(
        jnp.exp(variates.sample_log_dirichlet(key, prior_shapes + observed_counts.astype(float)))
    )
    return jnp.zeros_like(x).at[order].set(cumulative[:-1] / cumulative[-1])


def cdf_band(
    curves: ArrayLike, level: Scalar = 0.9, *, simultaneous: bool = False
) -> tuple[jax.Array, jax.Array]:
    """Compute a credible band from draws of a CDF.

    Parameters
    ----------
    curves : array_like of shape (draw_count, point_count)
        Draws such as those of `posterior_cdf`.
    level : float
        Fraction of the draws that the band contains, at least 0 and below 1.
    simultaneous : bool
        If false, the band is pointwise. If true, it contains that fraction of whole curves: it is
        the mean curve ± a quantile of the Kolmogorov distance from that curve.

    Returns
    -------
    lower, upper : jax.Array of shape (point_count,)
        Limits of the band.

    Raises
    ------
    InputError
        If an argument has an invalid shape, or an invalid value that is not traced.
    """
    curves, level = (
        checks.require_unit_interval("curves", curves, 2),
        checks.require_fraction("level", level),
    )
    if not simultaneous:
        lower, upper = jnp.quantile(curves, jnp.stack([1 - level, 1 + level]) / 2, axis=0)
        return lower, upper
    center = curves.mean(0)
    radius = jnp.quantile(abs(curves - center).max(1), level)
    return jnp.maximum(center - radius, 0), jnp.minimum(center + radius, 1)
