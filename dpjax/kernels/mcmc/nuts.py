"""NumPyro's No-U-Turn sampler on the truncated mixture, with the labels summed out.

No single metric suits a mixture whose components fill and empty, and the metric must not depend on
the variables that the trajectory moves. So each sweep draws auxiliary variables

    a_k ~ N(log(MIN_COUNT + n w_k), COUNT_NOISE²),

includes their density in the target, and scales the coordinates as if component k had exp(a_k)
rows. Components with a_k < 0 would only diffuse through their prior and lengthen the trajectory, so
they keep the values from the preceding Gibbs update.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from dpjax._utils.validation import check_between, check_count
from dpjax.errors import InputError
from dpjax.families.base import ComponentModel
from dpjax.families.protocols import ParameterPosterior, RowLikelihood
from dpjax.kernels.mcmc.blocked import Blocked, compute_log_weights, resample_alpha_and_sticks
from dpjax.kernels.mcmc.gibbs import run_gibbs_update
from dpjax.kernels.mcmc.sweep import SamplerInfo
from dpjax.kernels.row_pass.rows import (
    IntegerScalar,
    Model,
    Rows,
    Tile,
    compute_softmax,
    reduce_tiles,
    sample_categorical,
)
from dpjax.numerics.backend import Array, PyTree, select_tree
from dpjax.numerics.random_sources import StreamRandomSource, convert_to_keys
from dpjax.numerics.streams import RandomStream

MIN_COUNT, COUNT_NOISE = 0.1, 0.5
INITIAL_STEP_SIZE = 0.25
# The limit on rows × components × (statistics + 40), which is the cost of one gradient.
MAX_GRADIENT_COST = 50_000_000
# The factor by which the metric's running sums decay in each warm-up sweep.
METRIC_DECAY = 0.98


class AdaptationState(NamedTuple):
    """The state of the adaptation of the step size and the metric.

    Attributes
    ----------
    step_size : array of shape ()
        Step size of the next warm-up sweep.
    dual_averaging_state : PyTree
        NumPyro's dual averaging of the log step size, whose average is used after warm-up.
    squared_gradients : PyTree
        For each coordinate of an atom, the decaying sum of gradient² / (1 + rows).
    atom_count : array of shape ()
        The decaying number of terms in those sums.
    """

    step_size: Array
    dual_averaging_state: PyTree
    squared_gradients: PyTree
    atom_count: Array


class NUTSState(NamedTuple):
    """The fields of ``SamplerState``, the adaptation, and the divergences since warm-up."""

    labels: Array
    stats: Array
    hyper: PyTree
    alpha: PyTree
    sticks: None
    adaptation: AdaptationState
    divergences: Array


@dataclass(frozen=True)
class NUTS(Blocked):
    """The No-U-Turn sampler (Hoffman and Gelman 2014) within a blocked Gibbs sweep.

    Before the labels are sampled, one trajectory moves the weights and the atoms under

        p(x | w, θ) = Π_i Σ_k w_k f(x_i | θ_k).

    In ``step``, ``moves`` selects whether to adapt: pass 1 during warm-up and 0 afterwards.

    Parameters
    ----------
    truncation : int, optional
        Number of components. By default it is selected so that the bound on the truncation error is
        below ``error``, with additional components for the initial clusters.
    error : float, default 1e-3
        Target for that bound on the total variation distance from the untruncated model.
    target_accept : float, default 0.9
        Mean acceptance probability to which warm-up adapts the step size.
    max_depth : int, default 7
        A trajectory has at most ``2 ** max_depth`` leapfrog steps.

    Raises
    ------
    InputError
        If a parameter is out of range.

    Examples
    --------
    >>> import dpjax
    >>> data = dpjax.read_file(dpjax.datasets.path("faithful"))
    >>> method = dpjax.NUTS(target_accept=0.95)
    >>> posterior = dpjax.fit(data, method=method)  # doctest: +SKIP
    """

    target_accept: float = 0.9
    max_depth: int = 7
    state_type: ClassVar[type] = NUTSState
    float64: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_between("target_accept", self.target_accept, 0, 1)
        check_count("max_depth", self.max_depth, 1, 15)

    @property
    def relative_sweep_cost(self) -> int:
        return 8

    def select_truncation_level(
        self, model: Model, row_count: int, cluster_count: int = 1, min_level: int = 1
    ) -> int:
        truncation = super().select_truncation_level(model, row_count, cluster_count, min_level)
        if not model.family.has_fixed_support:
            raise InputError(
                "NUTS cannot fit a distribution whose support depends on its parameters. "
                "The methods 'slice' and 'blocked' can."
            )
        if row_count * truncation * (model.family.statistic_count + 40) > MAX_GRADIENT_COST:
            raise InputError(
                f"NUTS supports rows × components × (statistics + 40) up to {MAX_GRADIENT_COST:,}, "
                f"and this fit has {row_count:,} × {truncation:,} × "
                f"({model.family.statistic_count:,} + 40). "
                "The methods 'slice', 'blocked' and 'vi' can fit it."
            )
        return truncation

    def count_moves(self, sweep_index: Array, is_warmup: Array) -> IntegerScalar:
        return is_warmup

    def init(self, key: Array, model: Model, rows: Rows, labels: Array, capacity: int) -> PyTree:
        """Create a ``NUTSState`` as ``Blocked.init`` does, with the initial adaptation."""
        from numpyro.infer.hmc_util import dual_averaging

        state, family = super().init(key, model, rows, labels, capacity), model.family
        random_source = StreamRandomSource(RandomStream.from_key(key))
        unconstrained = family.unconstrain_atoms(
            family.sample_atoms(random_source, state.hyper, state.stats)
        )
        # A coordinate that is 0 in every atom is padding. Its sum stays 0, so it never moves.
        squared_gradients = jax.tree.map(
            lambda leaf: (leaf != 0).any(0).astype(float), unconstrained
        )
        step_size = jnp.full((), INITIAL_STEP_SIZE, float)
        adaptation = AdaptationState(
            step_size, dual_averaging()[0](jnp.log(step_size)), squared_gradients, jnp.ones(())
        )
        return NUTSState(*state[:4], None, adaptation, jnp.int32(0))

    def sweep(
        self,
        random_source: StreamRandomSource,
        state: PyTree,
        model: Model,
        rows: Rows,
        moves: IntegerScalar,
    ) -> tuple[PyTree, SamplerInfo]:
        from numpyro.infer import hmc_util

        state, sticks = resample_alpha_and_sticks(random_source, state, model)
        family, adaptation, is_adapting = model.family, state.adaptation, jnp.asarray(moves, bool)
        atoms = family.sample_atoms(random_source, state.hyper, state.stats)
        row_count, zeros = state.stats[:, 0].sum(), jnp.zeros(len(state.stats))

        def compute_log_counts(sticks: Array) -> Array:
            return jnp.log(MIN_COUNT + row_count * jnp.exp(compute_log_weights(sticks)))

        noisy_log_counts = compute_log_counts(sticks) + COUNT_NOISE * random_source.normal(
            zeros.shape
        )
        is_moving = noisy_log_counts > 0
        effective_counts = jnp.where(is_moving, jnp.exp(noisy_log_counts), 0)

        def select_moving(new: PyTree, old: PyTree) -> PyTree:
            return jax.vmap(select_tree)(is_moving, new, old)

        initial = sticks[:, 0] - sticks[:, 1], family.unconstrain_atoms(atoms)
        precisions = (
            1 / (1 / model.prior.compute_stick_shapes(state.alpha, effective_counts)[:-1]).sum(-1)
            + COUNT_NOISE**-2,
            jax.tree.map(
                lambda sums: _multiply_outer(1 + effective_counts, sums / adaptation.atom_count),
                adaptation.squared_gradients,
            ),
        )
        masks = (
            is_moving[:-1],
            jax.tree.map(
                lambda sums: _multiply_outer(is_moving, sums > 0), adaptation.squared_gradients
            ),
        )
        (origin, unravel), mask = ravel_pytree(initial), ravel_pytree(masks)[0].astype(bool)
        scale = jnp.where(mask, jax.lax.rsqrt(ravel_pytree(precisions)[0]), 0)
        prior_shapes = model.prior.compute_stick_shapes(state.alpha, zeros)[:-1]

        def constrain_position(position: jax.Array) -> tuple[Array, PyTree, Array]:
            """Return the sticks, the atoms, and the log prior of their unconstrained values."""
            logits, unconstrained = unravel(origin + jnp.where(mask, scale * position, 0))
            new_sticks = jax.nn.log_sigmoid(jnp.stack([logits, -logits], -1))
            new_atoms, log_prior = family.constrain_atoms(state.hyper, unconstrained)
            new_sticks = jnp.where(is_moving[:-1, None], new_sticks, sticks)
            total = jnp.where(is_moving[:-1, None], prior_shapes * new_sticks, 0).sum()
            total += jnp.where(is_moving, log_prior, 0).sum()
            return new_sticks, select_moving(new_atoms, atoms), total

        def compute_potential(position: jax.Array) -> Array:
            sticks, atoms, log_prior = constrain_position(position)
            log_likelihood = _compute_log_likelihood(
                family, rows, _compute_mixture_parameters(family, atoms, sticks)
            )
            return (
                ((compute_log_counts(sticks) - noisy_log_counts) ** 2).sum() / (2 * COUNT_NOISE**2)
                - log_prior
                - log_likelihood
            )

        kinetic = hmc_util.euclidean_kinetic_energy
        initialize_integrator, leapfrog = hmc_util.velocity_verlet(compute_potential, kinetic)
        averaged_step_size = jnp.where(
            adaptation.dual_averaging_state[3] > 0,
            jnp.exp(adaptation.dual_averaging_state[1]),
            INITIAL_STEP_SIZE,
        )
        tree = hmc_util.build_tree(
            leapfrog,
            kinetic,
            initialize_integrator(
                jnp.zeros_like(origin), jnp.where(mask, random_source.normal(origin.shape), 0)
            ),
            jnp.ones_like(origin),
            jnp.where(is_adapting, adaptation.step_size, averaged_step_size),
            convert_to_keys(random_source.uniform((2,))),
            max_tree_depth=self.max_depth,
        )

        # The variance of a gradient is the curvature along it.
        gradients = unravel(jnp.where(mask, tree.z_proposal_grad / scale, 0))[1]
        accept_probability = tree.sum_accept_probs / tree.num_proposals
        dual_averaging_state = hmc_util.dual_averaging()[1](
            self.target_accept - accept_probability, adaptation.dual_averaging_state
        )
        squared_gradients = jax.tree.map(
            lambda sums, gradient: (
                METRIC_DECAY * sums + jnp.tensordot(1 / (1 + effective_counts), gradient**2, 1)
            ),
            adaptation.squared_gradients,
            gradients,
        )
        next_adaptation = AdaptationState(
            jnp.exp(dual_averaging_state[0]),
            dual_averaging_state,
            squared_gradients,
            METRIC_DECAY * adaptation.atom_count + is_moving.sum(dtype=float),
        )

        sticks, atoms, _ = constrain_position(tree.z_proposal)
        natural_parameters = _compute_mixture_parameters(family, atoms, sticks)
        state = state._replace(
            labels=_sample_labels(
                random_source.next_stream(), family, rows, natural_parameters, state.labels
            ),
            adaptation=select_tree(is_adapting & is_moving.any(), next_adaptation, adaptation),
            divergences=state.divergences + (tree.diverging & ~is_adapting).astype(jnp.int32),
        )
        return run_gibbs_update(random_source, state, model, rows, None, atoms)[:2]


def _multiply_outer(per_component: Array, per_coordinate: Array) -> Array:
    return jax.vmap(lambda factor: factor * per_coordinate)(per_component)


def _compute_mixture_parameters(family: ParameterPosterior, atoms: PyTree, sticks: Array) -> Array:
    natural_parameters = jnp.asarray(family.compute_natural_parameters(atoms))
    return natural_parameters.at[:, 0].add(compute_log_weights(sticks))


def _compute_log_likelihood(family: ComponentModel, rows: Rows, natural_parameters: Array) -> Array:
    """Compute Σ_i log Σ_k exp(logit_ik). The same pass sums the gradient, so no tile is stored."""
    fixed = jax.lax.stop_gradient(natural_parameters)
    rounded = fixed.astype(rows.tiles.dtype)

    def process_tile(sums: tuple[jax.Array, jax.Array], tile: Tile) -> tuple[jax.Array, jax.Array]:
        if family.is_conjugate:
            logits, sum_statistics = family.compute_expected_statistics(rounded, tile.x)
        else:
            logits, pullback = jax.vjp(lambda eta: family.compute_logits(eta, tile.x), rounded)
        responsibilities, log_normalizer = compute_softmax(logits)
        responsibilities = jnp.where(tile.valid[None], responsibilities, 0)
        gradient = (
            sum_statistics(responsibilities)
            if family.is_conjugate
            else pullback(responsibilities)[0]
        )
        log_likelihood = sums[0] + jnp.where(tile.valid, log_normalizer, 0).sum(dtype=float)
        return log_likelihood, sums[1] + gradient

    value, gradient = rows.sum_across_shards(
        reduce_tiles(rows, process_tile, (jnp.zeros(()), jnp.zeros_like(fixed)))
    )
    return value + ((natural_parameters - fixed) * jnp.nan_to_num(gradient)).sum()


def _sample_labels(
    stream: RandomStream,
    family: RowLikelihood,
    rows: Rows,
    natural_parameters: Array,
    labels: Array,
) -> Array:
    """Sample labels without slices, whose reference component may now be far from the row."""

    def process_tile(labels: Array, tile: Tile) -> Array:
        logits = family.compute_logits(natural_parameters.astype(rows.tiles.dtype), tile.x)
        responsibilities = compute_softmax(logits)[0]
        return tile.set_slice(
            labels, sample_categorical(responsibilities, tile.sample_uniforms(stream)[0])
        )

    return reduce_tiles(rows, process_tile, labels)
