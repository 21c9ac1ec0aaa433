"""Linear-response covariances of a variational fit (Giordano, Broderick and Jordan 2015).

Mean-field treats the clusters' statistics s as known. Its update is s ← S(η(s)), where η are the
natural parameters, and tilting the posterior moves the fixed point. With

    V = ∂η/∂s = Cov_q(η),    H = ∂S/∂η = Σ_i (diag r_i - r_i r_iᵀ) ⊗ T(x_i) T(x_i)ᵀ,

the covariance of η is (V⁻¹ - H)⁻¹ = V + V C V, as if s had the covariance C = H (I - V H)⁻¹.
So any parameter g has Cov(g) = Cov_q(g) + J C Jᵀ, where J = ∂g/∂s. The learned hyperparameters
follow s, and are part of V and J.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.special
from jax.flatten_util import ravel_pytree

from dpjax.data.table import split_row_range
from dpjax.errors import InputError
from dpjax.kernels.row_pass.rows import Model
from dpjax.kernels.vi import cavi
from dpjax.numerics.backend import Array, PyTree
from dpjax.numerics.random_sources import MeanRandomSource, RandomSource
from dpjax.posterior.clusters import INTERVAL_LEVEL, Clusters, Estimate, compute_cluster_statistics
from dpjax.posterior.groups import GroupedRepresentation
from dpjax.posterior.representations import PosteriorRepresentation
from dpjax.processes.sticks import log_stick_weights, sample_sticks
from dpjax.runtime.compilation import compile_function
from dpjax.runtime.dataset import Dataset
from dpjax.runtime.threads import use_engine_settings

# The limit on capacity × statistic_count, which is the order of the dense matrices.
MAX_SIZE = 2048
# A row whose r_ik r_il is below this is omitted from that block of H.
MIN_PAIR_RESPONSIBILITY = 1e-10
# Newton's method stops after a step below this squared length, in standard deviations.
MAX_NEWTON_STEPS, NEWTON_TOLERANCE = 100, 1e-4
HYPERPARAMETER_UPDATE_COUNT = 30
# The number of draws from q is as large as MAX_ELEMENTS allows, within these limits.
MAX_ELEMENTS, MIN_DRAWS, MAX_DRAWS = 1 << 22, 1000, 10_000
# The step of the central differences, in standard deviations of s.
DIFFERENCE_STEP = 1e-4
USE_SAMPLER_MESSAGE = "Use method='slice' for exact intervals."


@dataclass(frozen=True)
class LinearResponse:
    """The estimates of a variational fit, with linear-response uncertainty.

    Attributes
    ----------
    clusters : Clusters
        ``Posterior.clusters`` with corrected intervals.
    sd : dict[str, numpy.ndarray]
        Corrected posterior standard deviations of "weight" and of each key of
        ``clusters.parameters``, in the same shapes.
    mean_field_sd : dict[str, numpy.ndarray]
        The same standard deviations without the correction.
    """

    clusters: Clusters
    sd: dict[str, np.ndarray]
    mean_field_sd: dict[str, np.ndarray]
    _roots: dict[str, np.ndarray] = field(repr=False)

    def covariance(self, first: str, second: str | None = None) -> np.ndarray:
        """Compute the posterior covariance between all entries of two parameters.

        Parameters
        ----------
        first : str
            A key of ``sd``.
        second : str, optional
            Another key of ``sd``. The default is ``first``.

        Returns
        -------
        numpy.ndarray
            An array of shape ``sd[first].shape + sd[second].shape``.

        Raises
        ------
        InputError
            If a name is not a key of ``sd``.
        """
        names = first, second or first
        if unknown := [name for name in names if name not in self._roots]:
            raise InputError(f"{unknown[0]!r} is not one of {', '.join(map(repr, self._roots))}.")
        return np.tensordot(self._roots[names[0]], self._roots[names[1]], (0, 0))


class _PassResult(NamedTuple):
    state: cavi.VariationalState
    elbo: Array  # with the optimal q(z)
    stats: np.ndarray  # S
    curvature: np.ndarray  # H


def compute_linear_response(
    representation: PosteriorRepresentation,
    random_source: RandomSource,
    labels: np.ndarray | None = None,
    matched: np.ndarray | None = None,
) -> LinearResponse:
    """Compute the linear response of the clusters, or of the components by decreasing size.

    Parameters
    ----------
    representation : PosteriorRepresentation
        The fitted states.
    random_source : RandomSource
        Source of the random draws.
    labels : numpy.ndarray of shape (row_count,), optional
        Cluster of each row. Without it, the result describes the components.
    matched : numpy.ndarray of shape (capacity,), optional
        Cluster of each component, as in ``describe_clusters``. Required with ``labels``.

    Returns
    -------
    LinearResponse
        Corrected intervals, standard deviations and covariances.

    Raises
    ------
    InputError
        If Newton's method finds no strict maximum of the ELBO.
    """
    model = representation.model
    state, perturbations = _find_fixed_point(model, representation.data, representation.stats[0])
    if labels is None:
        size_order = np.argsort(-state.stats[:, 0], kind="stable")
        membership = np.eye(len(state.stats))[size_order]
        size = np.rint(membership @ state.stats[:, 0]).astype(int)
    else:
        size = np.bincount(labels)
        cluster_indices = np.arange(len(size))[:, None]
        membership = np.asarray(matched == cluster_indices, float)
    unmatched_stats = np.zeros((len(size), model.family.statistic_count))
    if labels is not None and (is_unmatched := ~membership.any(1)).any():
        unmatched_stats[is_unmatched] = compute_cluster_statistics(
            representation, labels, np.flatnonzero(is_unmatched)
        )

    def sample_parameters(
        random_source: RandomSource, perturbations: PyTree, factor: float
    ) -> dict[str, np.ndarray]:
        stats, hyper, alpha = jax.tree.map(
            lambda base, direction: base + factor * direction,
            _get_perturbed_fields(state),
            perturbations,
        )
        sticks = sample_sticks(
            random_source, model.prior.compute_stick_shapes(alpha, stats[..., 0])
        )
        pooled = membership @ stats + unmatched_stats
        pooled = model.family.adapt_statistics(random_source, hyper, pooled)
        atoms = model.family.sample_atoms(random_source, hyper, pooled)
        weight = np.exp(log_stick_weights(sticks)[0]) @ membership.T
        return {"weight": weight} | model.family.describe_atoms(atoms, representation.data.scaling)

    draw_count = int(np.clip(MAX_ELEMENTS // state.stats.size, MIN_DRAWS, MAX_DRAWS))
    draws = sample_parameters(
        random_source,
        jax.tree.map(lambda x: np.zeros((draw_count, *x.shape[1:])), perturbations),
        0,
    )
    forward, backward = (
        sample_parameters(MeanRandomSource(np.random.default_rng(0)), perturbations, h)
        for h in (DIFFERENCE_STEP, -DIFFERENCE_STEP)
    )
    estimates, roots = {}, {}
    for name, values in draws.items():
        (value, lower, upper), derivatives = (
            Estimate.from_draws(values),
            (forward[name] - backward[name]) / DIFFERENCE_STEP / 2,
        )
        added_width = scipy.special.ndtri((1 + INTERVAL_LEVEL) / 2) * np.linalg.norm(
            derivatives, axis=0
        )
        lower_width = np.hypot(value - lower, added_width)
        upper_width = np.hypot(upper - value, added_width)
        endpoints = (
            value - lower_width,
            value + upper_width,
        )
        is_probability = name == "weight" or name.startswith("probabilities")
        limits = (0, 1) if is_probability else (0 if name == "sd" else -np.inf, np.inf)
        estimates[name] = Estimate(value, *np.clip(endpoints, *limits))
        roots[name] = np.concatenate([(values - value) / np.sqrt(draw_count), derivatives])
    return LinearResponse(
        Clusters(size, estimates.pop("weight"), estimates),
        {name: np.linalg.norm(root, axis=0) for name, root in roots.items()},
        {name: values.std(0) for name, values in draws.items()},
        roots,
    )


def check_linear_response_support(representation: PosteriorRepresentation) -> None:
    """Raise ``InputError`` if linear response does not apply to ``representation``."""
    family, (capacity, statistic_count) = (
        representation.model.family,
        representation.stats.shape[1:],
    )
    if representation.elbo is None:
        raise InputError("Linear response requires method='vi'. MCMC intervals need no correction.")
    if isinstance(representation, GroupedRepresentation):
        raise InputError(f"Linear response does not support groups. {USE_SAMPLER_MESSAGE}")
    if representation.data.known_labels:
        raise InputError(f"Linear response does not support known_labels. {USE_SAMPLER_MESSAGE}")
    total_weight = representation.data.row_count * representation.data.mean_weight
    if not np.isclose(representation.stats[..., 0].sum(), total_weight, rtol=1e-3):
        raise InputError("Linear response requires all rows in memory, and this fit was streamed.")
    if family.has_latent_values or not family.is_conjugate:
        raise InputError(
            "Linear response does not support Custom families or missing Gaussian or Multinomial "
            f"values. {USE_SAMPLER_MESSAGE}"
        )
    if capacity * statistic_count > MAX_SIZE:
        raise InputError(
            f"Linear response supports components × statistics up to {MAX_SIZE:,}, and this fit "
            f"has {capacity:,} × {statistic_count:,}. {USE_SAMPLER_MESSAGE}"
        )


def _get_perturbed_fields(state: cavi.VariationalState) -> tuple[Array, PyTree, Array]:
    return state.stats, state.hyper, state.alpha


def _find_fixed_point(
    model: Model, data: Dataset, stats: np.ndarray
) -> tuple[cavi.VariationalState, PyTree]:
    """Return the fixed point, and the columns of a square root of C as perturbations.

    The perturbations have the structure of ``_get_perturbed_fields``, with an extra first axis.
    Where clusters overlap, coordinate ascent can stop several standard deviations from the fixed
    point, or near a saddle point. The same matrices give Newton's step, (I + C V)(S - s).
    """
    current = _run_data_pass(model, data, cavi.create_state(stats, np.int32(len(stats)), model))
    for _ in range(MAX_NEWTON_STEPS):
        with use_engine_settings(data.device):
            eta_by_stats, eta_by_hyper, hyper_by_stats, hyper_by_hyper = map(
                np.asarray, _compute_jacobians(current.state, model)
            )
        # A hyperparameter that is held fixed maps to itself, and so has a row of zeros here.
        hyper_response = (
            np.linalg.pinv(np.eye(len(hyper_by_hyper)) - hyper_by_hyper) @ hyper_by_stats
        )
        covariance = eta_by_stats + eta_by_hyper @ hyper_response
        root, is_stable = _compute_covariance_root(current.curvature, covariance)
        residual = (current.stats - current.state.stats).ravel()
        projected = root.T @ (covariance @ residual)
        if (
            is_stable
            and abs(residual @ covariance @ residual) + projected @ projected < NEWTON_TOLERANCE
        ):
            return current.state, _unravel_perturbations(
                current.state, np.vstack([root, hyper_response @ root]).T
            )
        current = _take_newton_step(model, data, current, (root @ projected).reshape(stats.shape))
    raise InputError(
        "The ELBO has no strict maximum near this fit, so it has no linear response. "
        f"{USE_SAMPLER_MESSAGE}"
    )


def _unravel_perturbations(state: cavi.VariationalState, flat: np.ndarray) -> PyTree:
    leaves, tree = jax.tree.flatten(_get_perturbed_fields(state))
    parts = np.split(flat, np.cumsum([np.size(leaf) for leaf in leaves])[:-1], axis=1)
    return jax.tree.unflatten(
        tree, [part.reshape(-1, *np.shape(leaf)) for part, leaf in zip(parts, leaves, strict=True)]
    )


def _compute_covariance_root(
    curvature: np.ndarray, covariance: np.ndarray
) -> tuple[np.ndarray, bool]:
    """Return R with R Rᵀ = |C|, and whether C is positive semidefinite.

    With |C| in place of an indefinite C, Newton's step is still an ascent direction.
    """
    scale = np.sqrt(np.maximum(curvature.diagonal(), 1e-300))
    values, vectors = np.linalg.eigh(curvature / scale / scale[:, None])
    # One column is always retained, so that no array is empty.
    is_retained = values >= 1e-14 * values[-1]
    value_roots = np.sqrt(values[is_retained])
    curvature_root = scale[:, None] * vectors[:, is_retained] * value_roots
    eigenvalues, eigenvectors = np.linalg.eigh(curvature_root.T @ covariance @ curvature_root)
    return curvature_root @ eigenvectors / np.sqrt(abs(1 - eigenvalues)), bool(eigenvalues[-1] < 1)


def _take_newton_step(
    model: Model, data: Dataset, current: _PassResult, correction: np.ndarray
) -> _PassResult:
    """Apply the mean-field update, plus a fraction of ``correction`` that increases the ELBO."""
    for step_size in 0.25 ** np.arange(4):
        stats = current.stats + step_size * correction
        with suppress(np.linalg.LinAlgError, FloatingPointError), np.errstate(invalid="raise"):
            if (stats[:, 0] >= 0).all():
                proposal = _run_data_pass(model, data, current.state._replace(stats=stats))
                if proposal.elbo > current.elbo:
                    return proposal
    return _run_data_pass(model, data, current.state._replace(stats=current.stats))


def _run_data_pass(model: Model, data: Dataset, state: cavi.VariationalState) -> _PassResult:
    """Update the hyperparameters, and compute the ELBO, S and H in one pass over the rows.

    H has the block -Σ_i r_ik r_il T Tᵀ for each pair of components, and each row of blocks sums to
    zero. Only rows that are ambiguous between the two contribute, so separated pairs cost nothing.
    """
    for _ in range(HYPERPARAMETER_UPDATE_COUNT):
        state = cavi.update_hyperparameters(state, model)
    natural_parameters, (capacity, statistic_count) = (
        cavi.compute_logit_coefficients(state, model),
        state.stats.shape,
    )
    log_normalizer, stats, blocks = (
        0.0,
        np.zeros((capacity, statistic_count)),
        np.zeros((capacity, capacity, statistic_count, statistic_count)),
    )
    for batch in split_row_range(data.row_count, capacity + statistic_count):
        row_stats = model.family.compute_sufficient_statistics(
            data.take_fitted_rows(np.arange(batch.start, batch.stop))
        ).T
        row_stats = (
            row_stats.toarray() if isinstance(row_stats, scipy.sparse.sparray) else row_stats.copy()
        )
        logits = natural_parameters @ row_stats.T
        log_total = scipy.special.logsumexp(logits, 0)
        responsibilities = np.exp(logits - log_total)
        weights = 1.0 if data.weights is None else data.weights[batch]
        expected_counts = weights * responsibilities
        log_normalizer, stats = (
            log_normalizer + (weights * log_total).sum(),
            stats + expected_counts @ row_stats,
        )
        for pair in np.argwhere(
            np.triu(expected_counts @ responsibilities.T > MIN_PAIR_RESPONSIBILITY, 1)
        ):
            pair_responsibilities = expected_counts[pair[0]] * responsibilities[pair[1]]
            ambiguous_rows = np.flatnonzero(pair_responsibilities > MIN_PAIR_RESPONSIBILITY)
            weighted = row_stats[ambiguous_rows] * np.sqrt(
                pair_responsibilities[ambiguous_rows, None]
            )
            blocks[pair, pair[::-1]] -= weighted.T @ weighted
    blocks[np.diag_indices(capacity)] = -blocks.sum(1)
    elbo = cavi.compute_elbo(
        state._replace(entropy=log_normalizer - (natural_parameters * state.stats).sum()), model
    )
    return _PassResult(state, elbo, stats, blocks.swapaxes(1, 2).reshape(stats.size, -1))


@compile_function()
def _compute_jacobians(state: cavi.VariationalState, model: Model) -> tuple[jax.Array, ...]:
    """Differentiate η and the hyperparameter update by s and by the hyperparameters."""
    learned, unravel = ravel_pytree(_get_perturbed_fields(state)[1:])

    def update_state(stats: jax.Array, learned: jax.Array) -> tuple[Array, jax.Array]:
        hyper, alpha = unravel(learned)
        perturbed = state._replace(stats=stats.reshape(state.stats.shape), hyper=hyper, alpha=alpha)
        updated = ravel_pytree(
            _get_perturbed_fields(cavi.update_hyperparameters(perturbed, model))[1:]
        )[0]
        return cavi.compute_logit_coefficients(perturbed, model).ravel(), updated

    first, second = jax.jacfwd(update_state, (0, 1))(jnp.ravel(state.stats), learned)
    return *first, *second
