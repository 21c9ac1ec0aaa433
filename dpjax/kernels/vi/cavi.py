"""Mean-field coordinate ascent (Blei and Jordan 2006), with only q(z) truncated.

Every stick up to the truncation T keeps its Beta factor, and later ones their prior, so bounds
at different truncations bound the same evidence. With q(θ) and q(v) at their optimum,

    ELBO = Σ_{k<T} [log m(stats_k) + log p(labels in stick k)] + H[q(z)] + penalty · (1, T, n),

where m is the marginal likelihood, and both terms are taken at the means of the learned
hyperparameters. ``penalty`` accounts for their uncertainty. Its entries are minus their KL
terms, and the differences E[log ·] - log E[·] that apply per component and per row.

A row of weight w counts as w copies with the same q(z), in ``stats``, in H[q(z)] and in n.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpjax._utils.validation import check_between, check_count
from dpjax.kernels.row_pass.constants import INACTIVE_LOGIT, MAX_CAPACITY
from dpjax.kernels.row_pass.initialization import initialize_assignments
from dpjax.kernels.row_pass.rows import (
    FusedPass,
    IntegerScalar,
    Model,
    Rows,
    Tile,
    compute_softmax,
    reduce_tiles,
)
from dpjax.numerics.backend import Array, PyTree, get_namespace
from dpjax.numerics.linalg import matmul
from dpjax.numerics.precision import is_precise
from dpjax.processes.sticks import compute_expected_log_sticks, log_stick_weights

# One outlier of each kind is recorded per block of this many rows.
OUTLIER_BLOCK_SIZE = 512
# With more components, the move statistics dominate a pass. Float32 suffices to rank moves.
MAX_FLOAT64_MOVE_CAPACITY = 64


class VariationalState(NamedTuple):
    """The variational factors, which the expected statistics determine.

    Attributes
    ----------
    stats : array of shape (capacity, statistic_count)
        Σ_i r_ik T(x_i), where r are the responsibilities. It is zero beyond the truncation.
    entropy : array of shape ()
        Entropy of q(z) and of the factors of the missing values.
    truncation : int or array
        Number of active components.
    hyper, alpha : PyTree
        Means under q of the learned hyperparameters of the family and of the prior.
    penalty : array of shape (3,)
        The hyperparameters' terms of the ELBO: constant, per component and per row.
    """

    stats: Array
    entropy: Array
    truncation: IntegerScalar
    hyper: PyTree
    alpha: PyTree
    penalty: Array


class MoveStatistics(NamedTuple):
    """Statistics of the new responsibilities r for scoring moves. They are additive over tiles.

    Attributes
    ----------
    merge_entropy : array of shape (candidate_count,)
        The entropy that each candidate merge loses.
    deletion_score : array of shape (capacity,)
        Σ_i log(1 - r_ik), the change in the log normalizers if component k is deleted.
    outlier_score : array of shape (tile_count, 2, block_count)
        For each block of rows, the lowest log normalizer and the lowest expected cluster size.
    outlier_row : array of shape (tile_count, 2, block_count)
        The indices of the rows that have those scores.
    """

    merge_entropy: Array
    deletion_score: Array
    outlier_score: Array
    outlier_row: Array


class VariationalInfo(NamedTuple):
    """The additional results of ``VI.step``, which describe the state that it was given.

    Attributes
    ----------
    elbo : array of shape ()
        The ELBO, for the standardized rows.
    imprecise : array of shape ()
        Whether the rows need float64.
    natural_parameters : array of shape (capacity, statistic_count)
        The coefficients of the logits, including E[log w].
    move_statistics : MoveStatistics or None
        None unless ``merge_candidates`` was given.
    """

    elbo: Array
    imprecise: Array
    natural_parameters: Array
    move_statistics: MoveStatistics | None


def compute_active_mask(state: VariationalState) -> Array:
    """Compute the mask, of shape (capacity,), of the components below the truncation."""
    component_indices = np.arange(state.stats.shape[-2], dtype=np.int32)
    return component_indices < state.truncation


def compute_elbo(state: VariationalState, model: Model) -> Array:
    """Compute the scalar ELBO of ``state``, as the module defines it, in NumPy or JAX."""
    xp, counts = get_namespace(state.stats), state.stats[:, 0]
    active = compute_active_mask(state)
    terms = model.family.compute_log_marginal(state.hyper, state.stats)
    terms += model.prior.compute_log_label_prior(state.alpha, counts)
    penalty_counts = xp.stack([xp.ones(()), active.sum(dtype=float), counts.sum()])
    return xp.where(active, terms, 0).sum() + state.entropy + (state.penalty * penalty_counts).sum()


def compute_expected_log_weights(state: VariationalState, model: Model) -> tuple[Array, Array]:
    """Compute E[log w_k] of shape (capacity,), and the expected log of the remaining weight."""
    sticks = compute_expected_log_sticks(
        model.prior.compute_stick_shapes(state.alpha, state.stats[:, 0])
    )
    return log_stick_weights(
        get_namespace(sticks).where(compute_active_mask(state)[:, None], sticks, 0)
    )


def compute_logit_coefficients(state: VariationalState, model: Model) -> Array:
    """Compute η of shape (capacity, statistic_count), such that r_ik ∝ exp(η_k · T(x_i))."""
    xp = get_namespace(state.stats)
    likelihood = model.family.compute_expected_natural_parameters(state.hyper, state.stats)
    constant = xp.where(
        compute_active_mask(state), compute_expected_log_weights(state, model)[0], INACTIVE_LOGIT
    )
    return xp.concatenate([likelihood[:, :1] + constant[:, None], likelihood[:, 1:]], axis=1)


@dataclass(frozen=True)
class VI:
    """Mean-field variational inference by coordinate ascent (Blei and Jordan 2006).

    Parameters
    ----------
    truncation : int, optional
        Number of components of q(z). With ``moves`` it is only the initial number. Without them it
        is fixed, and defaults to 32.
    moves : bool, default True
        Whether birth, merge, delete and reorder moves select the truncation.
    max_iter : int, default 1000
        Maximum number of iterations of the final coordinate ascent.
    tol : float, default 1e-5
        The ascent stops when an iteration raises the ELBO by less than ``tol`` nats per row. With 0
        it runs for ``max_iter`` iterations.

    Raises
    ------
    InputError
        If a parameter is out of range.

    Examples
    --------
    >>> import dpjax
    >>> data = dpjax.read_file(dpjax.datasets.path("faithful"))
    >>> dpjax.fit(data, method=dpjax.VI(max_iter=500)).labels.shape
    (272,)
    """

    truncation: int | None = None
    moves: bool = True
    max_iter: int = 1000
    tol: float = 1e-5

    def __post_init__(self) -> None:
        if self.truncation is not None:
            check_count("truncation", self.truncation, 1, MAX_CAPACITY)
        check_count("max_iter", self.max_iter)
        if self.tol != 0:
            check_between("tol (if not 0)", self.tol)

    def init(
        self, key: Array, model: Model, rows: Rows, labels: Array, capacity: int
    ) -> VariationalState:
        """Create the state in which q(z) is concentrated on one partition.

        Parameters
        ----------
        key : jax.Array
            Random key, for missing values and nonconjugate parameters.
        model : Model
            The model from ``dpjax.prepare``.
        rows : Rows
            The rows from ``dpjax.prepare``.
        labels : array of shape (row_count,)
            Component index of each row, less than ``capacity``.
        capacity : int
            Length of the component arrays, which is static under ``jit``. It is also the
            truncation, unless the prior has fewer components.

        Returns
        -------
        VariationalState
            The initial state.
        """
        _, stats = initialize_assignments(key, model.family, rows, labels, capacity)
        truncation = jnp.minimum(jnp.int32(capacity), model.prior.max_components)
        return create_state(stats, truncation, model)

    def step(
        self,
        state: VariationalState,
        model: Model,
        rows: Rows,
        merge_candidates: Array | None = None,
        collect_move_statistics: Array | bool = True,
    ) -> tuple[VariationalState, VariationalInfo]:
        """Run one iteration: update q(z) and the hyperparameters' factors, then q(θ) and q(v).

        Parameters
        ----------
        state : VariationalState
            The current state.
        model : Model
            The model from ``dpjax.prepare``.
        rows : Rows
            The rows from ``dpjax.prepare``.
        merge_candidates : array of shape (candidate_count, capacity), optional
            Boolean masks of components to merge. If given, ``info`` has ``move_statistics``.
        collect_move_statistics : bool or array, default True
            A traced switch. If it is false, ``info.move_statistics`` holds zeros.

        Returns
        -------
        state : VariationalState
            The next state. Its ``stats`` and ``entropy`` are additive over subsets of the rows.
        info : VariationalInfo
            ``info.elbo`` is the ELBO of the given state, for the standardized rows. If
            ``info.imprecise`` is set, the rows need float64.
        """
        dtype = rows.tiles.dtype
        natural_parameters = compute_logit_coefficients(state, model)
        rounded_parameters = natural_parameters.astype(dtype)

        def process_tile(
            carry: tuple[jax.Array, jax.Array, PyTree], tile: Tile
        ) -> tuple[jax.Array, jax.Array, PyTree]:
            stats, log_normalizer_sum, move_statistics = carry
            logits, sum_statistics = model.family.compute_expected_statistics(
                rounded_parameters, tile.x
            )
            responsibilities, log_normalizer = compute_softmax(logits)
            responsibilities *= tile.valid.astype(dtype)[None]
            if merge_candidates is not None:
                move_statistics = jax.lax.cond(
                    collect_move_statistics,
                    lambda: _add_move_statistics(
                        move_statistics,
                        tile,
                        responsibilities,
                        log_normalizer,
                        merge_candidates,
                        state.stats[:, 0],
                    ),
                    lambda: move_statistics,
                )
            stats += sum_statistics(tile.apply_weights(responsibilities)).astype(float)
            log_normalizer = tile.apply_weights(log_normalizer)
            return (
                stats,
                log_normalizer_sum + jnp.where(tile.valid, log_normalizer, 0).astype(float),
                move_statistics,
            )

        initial_statistics = (
            None
            if merge_candidates is None
            else _create_move_statistics(merge_candidates, state, rows)
        )

        def run_plain() -> tuple[jax.Array, jax.Array, MoveStatistics | None]:
            initial = (jnp.zeros_like(state.stats), jnp.zeros(rows.width), initial_statistics)
            stats, log_normalizer_sum, move_statistics = reduce_tiles(rows, process_tile, initial)
            return (
                stats,
                log_normalizer_sum.sum() - (rounded_parameters.astype(float) * stats).sum(),
                move_statistics,
            )

        def run_fused(fused: FusedPass) -> tuple[jax.Array, jax.Array, MoveStatistics | None]:
            return *fused.accumulate_responsibilities(), initial_statistics

        stats, entropy, move_statistics = rows.row_pass.dispatch(
            model.family,
            rows,
            natural_parameters,
            state.stats,
            run_fused,
            run_plain,
            needs_plain=False if merge_candidates is None else collect_move_statistics,
        )
        next_state = update_hyperparameters(state, model)._replace(stats=stats, entropy=entropy)
        imprecise = ~is_precise(natural_parameters, state.stats, dtype)
        return next_state, VariationalInfo(
            compute_elbo(state, model), imprecise, natural_parameters, move_statistics
        )


def update_hyperparameters(state: VariationalState, model: Model) -> VariationalState:
    """Return ``state`` with the optimal hyperparameter factors for its ``stats``."""
    active = compute_active_mask(state)
    hyper, family_penalty = model.family.optimize_hyperparameters(state.hyper, state.stats, active)
    alpha, prior_penalty = model.prior.fit_alpha(state.alpha, state.stats[:, 0], active)
    return state._replace(hyper=hyper, alpha=alpha, penalty=family_penalty + prior_penalty)


def create_state(stats: Array, truncation: IntegerScalar, model: Model) -> VariationalState:
    """Create the state in which q(z) is concentrated on a partition with the given statistics.

    Parameters
    ----------
    stats : array of shape (capacity, statistic_count)
        Statistics of the partition, in NumPy or JAX.
    truncation : int or array
        Number of active components.
    model : Model
        The prior and the family.

    Returns
    -------
    VariationalState
        The state, with zero entropy and optimized hyperparameters.
    """
    xp = get_namespace(stats)
    hyper = model.family.initialize_hyperparameters(stats)
    alpha = xp.asarray(model.prior.get_initial_alpha())
    return update_hyperparameters(
        VariationalState(stats, xp.zeros(()), truncation, hyper, alpha, xp.zeros(3)), model
    )


def compute_outlier_block_size(width: int) -> int:
    """Compute the rows per outlier block, which is the same on all devices if ``width`` allows."""
    return width if width % OUTLIER_BLOCK_SIZE else OUTLIER_BLOCK_SIZE


def _create_move_statistics(
    merge_candidates: Array, state: VariationalState, rows: Rows
) -> MoveStatistics:
    outlier_shape = len(rows.tiles), 2, rows.width // compute_outlier_block_size(rows.width)
    return MoveStatistics(
        jnp.zeros(len(merge_candidates)),
        jnp.zeros(len(state.stats)),
        jnp.zeros(outlier_shape, rows.tiles.dtype),
        jnp.zeros(outlier_shape, jnp.int32),
    )


def _add_move_statistics(
    move_statistics: MoveStatistics,
    tile: Tile,
    responsibilities: jax.Array,
    log_normalizer: jax.Array,
    merge_candidates: Array,
    counts: Array,
) -> MoveStatistics:
    """Add one tile to ``move_statistics``. ``counts`` are the component sizes before the pass."""

    if len(responsibilities) > MAX_FLOAT64_MOVE_CAPACITY:
        responsibilities = responsibilities.astype(jnp.float32)

    def compute_negative_entropy(p: jax.Array) -> jax.Array:
        return tile.apply_weights(p * jnp.log(jnp.maximum(p, 1e-30))).sum(1).astype(float)

    separate = compute_negative_entropy(responsibilities)
    merged = compute_negative_entropy(
        matmul(merge_candidates.astype(responsibilities.dtype), responsibilities)
    )
    expected_sizes = matmul(counts.astype(responsibilities.dtype)[None], responsibilities)
    expected_sizes = expected_sizes.astype(log_normalizer.dtype)
    outlier_scores = jnp.where(
        tile.valid[None], jnp.concatenate([log_normalizer[None], expected_sizes]), jnp.inf
    )
    outlier_scores = outlier_scores.reshape(2, -1, compute_outlier_block_size(len(log_normalizer)))
    return MoveStatistics(
        move_statistics.merge_entropy
        + merged
        - jnp.where(merge_candidates, separate[None], 0).sum(1),
        move_statistics.deletion_score
        + tile.apply_weights(jnp.log(jnp.maximum(1 - responsibilities, 1e-7))).sum(1).astype(float),
        tile.set_slice(move_statistics.outlier_score, outlier_scores.min(2)),
        tile.set_slice(
            move_statistics.outlier_row,
            tile.row_indices[None, :: outlier_scores.shape[2]] + outlier_scores.argmin(2),
        ),
    )
