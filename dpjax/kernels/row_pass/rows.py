"""The pass over the rows: a loop over tiles that never holds a (row_count, capacity) array."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.families.base import ComponentModel, RowReducer
from dpjax.numerics.backend import Array, PyTree, reduce_batch_max, take_unchecked
from dpjax.numerics.random_sources import StreamRandomSource
from dpjax.numerics.sparse import SparseEntries, SparseTile
from dpjax.numerics.streams import RandomStream, convert_to_uniform
from dpjax.priors.base import WeightModel

type IntegerScalar = Array | np.integer | int
"""An integer that is a traced value inside a compiled function."""

LABEL_DTYPE = np.int16
# Missing values start at zero. Each round multiplies the resulting error by the missing fraction.
IMPUTATION_ROUNDS = 10
# The mesh axis over which tiles are sharded.
ROW_AXIS = "rows"


class Model(NamedTuple):
    """A mixture model that is bound to a data set, as a pytree.

    Attributes
    ----------
    prior : WeightModel
        The prior on the mixture weights.
    family : ComponentModel
        The component likelihood, with the prior on its parameters.
    """

    prior: WeightModel
    family: ComponentModel


class FusedPass(Protocol):
    """One pass over the rows, under fixed natural parameters, that runs in a single kernel."""

    def accumulate_responsibilities(self) -> tuple[jax.Array, jax.Array]:
        """Compute the statistics (capacity, statistic_count) and the entropy of q(z)."""

    def sample_assignments(
        self,
        labels: Array,
        log_thresholds: Array,
        draw_slices: Callable[["Tile", jax.Array], tuple[jax.Array, jax.Array]],
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Draw each row's label among the components that its slice admits.

        Parameters
        ----------
        labels : jax.Array of shape (tile_count, width)
            The current labels.
        log_thresholds : jax.Array of shape (capacity,)
            A component is admitted if this is at least the row's log slice variable.
        draw_slices : callable
            From a tile and its labels to its log slice variables, and uniforms for its labels.

        Returns
        -------
        labels : jax.Array of shape (tile_count, width)
        stats : jax.Array of shape (capacity, statistic_count)
        min_log_slice : jax.Array of shape ()
        """


@jax.tree_util.register_static
@dataclass(frozen=True)
class RowPass:
    """Selects the implementation of a pass. This one always runs plain JAX, on any device."""

    def dispatch[Result](
        self,
        family: ComponentModel,
        rows: "Rows",
        natural_parameters: Array,
        stats: Array,
        run_fused: Callable[[FusedPass], Result],
        run_plain: Callable[[], Result],
        needs_plain: Array | bool = False,
    ) -> Result:
        """Call ``run_fused`` if a kernel supports this pass accurately, else ``run_plain``.

        Parameters
        ----------
        family : ComponentModel
            The family whose statistics the pass sums.
        rows : Rows
            The rows that it visits.
        natural_parameters : jax.Array of shape (capacity, statistic_count)
            Natural parameters, with the log weights in the constant term.
        stats : jax.Array of shape (capacity, statistic_count)
            Statistics before the pass, from which its rounding error is estimated.
        run_fused, run_plain : callable
            They return results of the same structure.
        needs_plain : bool or jax.Array of shape ()
            Whether this pass needs something that only ``run_plain`` computes.
        """
        return run_plain()


class Rows(NamedTuple):
    """Standardized rows in tiles. Row r is ``tiles[r // width, :, r % width]``.

    A pass over the rows computes in the dtype of ``tiles``, and per-component computations use
    JAX's default float type. ``row_count`` and ``first_tile`` are traced, so one compiled function
    serves every range of tiles.

    Under ``shard_map`` these are the tiles of one device, and a kernel combines its results with
    ``sum_across_shards`` or ``max_across_shards``.

    Attributes
    ----------
    tiles : array of shape (tile_count, column_count, width)
        The values, or pointers into ``entries``.
    row_count : int or array
        Rows from this index on are ignored.
    first_tile : int or array
        Tiles before this index are ignored.
    entries : SparseEntries or None
        The nonzero entries of sparse data.
    shard : jax.Array or None
        This device's index along ``ROW_AXIS``, if the rows are sharded.
    row_pass : RowPass
        The implementation of a pass.
    weights : array of shape (tile_count, width) or None
        The number of copies that each row stands for; None means 1. Only variational kernels read
        it. A sampler takes the copies as separate rows, because each has its own label.
    """

    tiles: Array
    row_count: IntegerScalar
    first_tile: IntegerScalar = np.int32(0)
    entries: SparseEntries | None = None
    shard: IntegerScalar | None = None
    row_pass: RowPass = RowPass()
    weights: Array | None = None

    @property
    def width(self) -> int:
        """The number of rows per tile."""
        return self.tiles.shape[2]

    @property
    def label_shape(self) -> tuple[int, int]:
        """The shape (tile_count, width) of an array with one value per row."""
        return self.tiles.shape[0], self.width

    def view_columns(self, x: Array) -> PyTree:
        """Convert ``x``, taken from ``tiles``, to the dense or sparse tile that a family takes."""
        return x if self.entries is None else SparseTile(x, self.entries)

    @property
    def tile_offset(self) -> IntegerScalar:
        """The number of tiles on earlier shards."""
        return 0 if self.shard is None else self.shard * len(self.tiles)

    def sum_across_shards(self, tree: PyTree) -> PyTree:
        """Sum each array of ``tree`` over the row shards."""
        return tree if self.shard is None else jax.lax.psum(tree, ROW_AXIS)

    def max_across_shards(self, value: jax.Array) -> jax.Array:
        """Compute the elementwise maximum of ``value`` over the row shards."""
        return value if self.shard is None else jax.lax.pmax(value, ROW_AXIS)

    def sum_earlier_shards(self, value: jax.Array) -> jax.Array:
        """Sum the scalar ``value`` over the shards before this one."""
        if self.shard is None:
            return jnp.zeros_like(value)
        shard_values = jax.lax.all_gather(value, ROW_AXIS)
        is_earlier = jnp.arange(len(shard_values), dtype=jnp.int32) < self.shard
        return jnp.where(is_earlier, shard_values, 0).sum(dtype=value.dtype)

    def is_max_shard(self, value: jax.Array) -> jax.Array:
        """Check whether this is the first shard on which the scalar ``value`` is largest."""
        if self.shard is None:
            return jnp.array(True)
        return jax.lax.all_gather(value, ROW_AXIS).argmax().astype(jnp.int32) == self.shard


class Tile(NamedTuple):
    """One tile of rows, as ``reduce_tiles`` passes it to its callback.

    Attributes
    ----------
    tile_index : jax.Array of shape ()
        Index of the tile within its shard.
    x : jax.Array of shape (column_count, width) or SparseTile
        The standardized values.
    valid : jax.Array of shape (width,)
        False for padding.
    offset : int or jax.Array
        The number of tiles on earlier shards.
    weights : jax.Array of shape (width,) or None
        This tile's part of ``Rows.weights``.
    """

    tile_index: jax.Array
    x: PyTree
    valid: jax.Array
    offset: IntegerScalar = 0
    weights: jax.Array | None = None

    @property
    def row_indices(self) -> jax.Array:
        """The index of each row within its shard, of shape (width,)."""
        return self.tile_index * len(self.valid) + jnp.arange(len(self.valid), dtype=jnp.int32)

    def get_slice(self, per_row: Array) -> jax.Array:
        """Get this tile's part of ``per_row``, of shape (tile_count, ...)."""
        return jax.lax.dynamic_index_in_dim(
            per_row, self.tile_index, 0, False, allow_negative_indices=False
        )

    def set_slice(self, per_row: Array, values: Array) -> jax.Array:
        """Return ``per_row``, of shape (tile_count, ...), with ``values`` as this tile's part."""
        return jax.lax.dynamic_update_index_in_dim(
            per_row, values.astype(per_row.dtype), self.tile_index, 0, allow_negative_indices=False
        )

    def apply_weights(self, values: jax.Array) -> jax.Array:
        """Multiply ``values`` of shape (..., width) by the row weights, if there are any."""
        if self.weights is None:
            return values
        return values * jnp.broadcast_to(self.weights, values.shape)

    def mask_labels(self, labels: Array, capacity: int) -> jax.Array:
        """Give padding rows the label ``capacity``, which sums of statistics ignore."""
        return jnp.where(self.valid, labels.astype(jnp.int32), capacity)

    def create_random_source(self, stream: RandomStream) -> StreamRandomSource:
        """Create the random source of this tile, from a child of ``stream``."""
        return StreamRandomSource(stream.derive_child(self.offset + self.tile_index))

    def sample_uniforms(self, stream: RandomStream) -> tuple[jax.Array, jax.Array]:
        """Sample two arrays of uniforms of shape (width,).

        They depend only on ``stream`` and the global row indices, and not on tiling or sharding.
        """
        first_bits, second_bits = stream.generate_bits(
            self.offset * len(self.valid) + self.row_indices
        )
        dtype = self.x.dtype
        return convert_to_uniform(first_bits).astype(dtype), convert_to_uniform(second_bits).astype(
            dtype
        )


def reduce_tiles[Carry](
    rows: Rows,
    process_tile: Callable[[Carry, Tile], Carry],
    carry: Carry,
    row_indices: Array | None = None,
) -> Carry:
    """Reduce over the tiles in order.

    Parameters
    ----------
    rows : Rows
        The tiled data.
    process_tile : callable
        ``process_tile(carry, tile)`` returns the next carry.
    carry : PyTree
        The initial carry.
    row_indices : array of shape (tile_count, width), optional
        If given, the tiles are gathered from the rows at its first ``rows.row_count`` indices.
        The rows must then be unweighted.

    Returns
    -------
    PyTree
        The final carry, for this shard only.
    """
    row_offset = jnp.arange(rows.width, dtype=jnp.int32)

    def run_iteration(tile_index: jax.Array, carry: Carry) -> Carry:
        tile = Tile(
            tile_index,
            None,
            tile_index * rows.width + row_offset < rows.row_count,
            rows.tile_offset,
        )
        x = (
            rows.view_columns(tile.get_slice(rows.tiles))
            if row_indices is None
            else gather_rows(rows, tile.get_slice(row_indices))
        )
        weights = None if rows.weights is None else tile.get_slice(rows.weights)
        return process_tile(carry, tile._replace(x=x, weights=weights))

    end_tile = reduce_batch_max((jnp.asarray(rows.row_count) + (rows.width - 1)) // rows.width)
    return jax.lax.fori_loop(rows.first_tile, end_tile, run_iteration, carry)


def gather_rows(rows: Rows, row_indices: jax.Array) -> PyTree:
    """Gather the rows at ``row_indices`` into a tile of shape (column_count, len(row_indices))."""
    tile_index = jax.lax.div(row_indices, np.int32(rows.width))
    row_offset = jax.lax.rem(row_indices, np.int32(rows.width))
    return rows.view_columns(take_unchecked(rows.tiles, (tile_index, slice(None), row_offset)).T)


def create_row_reducer(rows: Rows, labels: Array, capacity: int) -> RowReducer:
    """Create the function that sums ``tile_function(x, labels)`` over all tiles and shards.

    ``labels`` has the shape (tile_count, width). Padding rows get the label ``capacity``.
    """

    def sum_over_rows(tile_function: Callable[[jax.Array, jax.Array], Array]) -> jax.Array:
        tile_result = jax.eval_shape(
            tile_function, rows.view_columns(rows.tiles[0]), labels[0].astype(jnp.int32)
        )
        sums = reduce_tiles(
            rows,
            lambda sums, tile: (
                sums + tile_function(tile.x, tile.mask_labels(tile.get_slice(labels), capacity))
            ),
            jnp.zeros(tile_result.shape),
        )
        return rows.sum_across_shards(sums)

    return sum_over_rows


def compute_label_statistics(
    stream: RandomStream, family: ComponentModel, rows: Rows, labels: Array, capacity: int
) -> Array:
    """Compute the statistics of a partition.

    Missing values and nonconjugate parameters are initialized near their distribution given the
    partition.

    Parameters
    ----------
    stream : RandomStream
        Randomness for that initialization.
    family : ComponentModel
        The component family.
    rows : Rows
        The tiled data.
    labels : array of shape (tile_count, width)
        Component index of each row.
    capacity : int
        Length of the component arrays.

    Returns
    -------
    jax.Array of shape (capacity, statistic_count)
        The sum of T(x) over the rows of each component. With ``rows.weights``, each component's
        sum is scaled to its total weight, which suffices for an initial state.
    """
    sum_over_rows = create_row_reducer(rows, labels, capacity)
    zeros = jnp.zeros((capacity, family.statistic_count))

    def add_observed_tile(sums: jax.Array, tile: Tile) -> jax.Array:
        return family.add_statistics(
            sums, zeros, tile.x, tile.mask_labels(tile.get_slice(labels), capacity)
        )

    stats = rows.sum_across_shards(reduce_tiles(rows, add_observed_tile, zeros))

    def impute_and_sum(round_index: jax.Array, stats: Array) -> Array:
        natural_parameters = family.compute_expected_natural_parameters(
            family.initialize_hyperparameters(stats), stats
        )

        def add_imputed_tile(sums: jax.Array, tile: Tile) -> jax.Array:
            tile_labels = tile.mask_labels(tile.get_slice(labels), capacity)
            random_source = tile.create_random_source(stream.derive_child(round_index))
            clipped_labels = jnp.minimum(tile_labels, capacity - 1)
            x = family.sample_missing_values(
                random_source, natural_parameters, tile.x, clipped_labels
            )
            return family.add_statistics(sums, natural_parameters, cast(jax.Array, x), tile_labels)

        return rows.sum_across_shards(reduce_tiles(rows, add_imputed_tile, zeros))

    if family.has_latent_values:
        stats = jax.lax.fori_loop(0, IMPUTATION_ROUNDS, impute_and_sum, stats)
    stats = family.initialize_parameters(
        StreamRandomSource(stream.derive_child(IMPUTATION_ROUNDS)), stats, sum_over_rows
    )
    if rows.weights is None:
        return stats

    def add_tile_weights(sums: jax.Array, tile: Tile) -> jax.Array:
        tile_labels = tile.mask_labels(tile.get_slice(labels), capacity)
        return sums.at[tile_labels].add(tile.apply_weights(jnp.ones(rows.width)), mode="drop")

    total_weights = rows.sum_across_shards(
        reduce_tiles(rows, add_tile_weights, jnp.zeros(capacity))
    )
    return stats * (total_weights / jnp.maximum(stats[:, 0], 1))[:, None]


def compute_softmax(logits: Array) -> tuple[jax.Array, jax.Array]:
    """Normalize logits over the components.

    Parameters
    ----------
    logits : jax.Array of shape (capacity, width)
        Unnormalized log probabilities.

    Returns
    -------
    probabilities : jax.Array of shape (capacity, width)
    log_normalizer : jax.Array of shape (width,)
    """
    max_logit = logits.max(0)
    weights = jnp.exp(logits - max_logit[None])
    total = weights.sum(0)
    return weights * (1 / total)[None], max_logit + jnp.log(total)


def sample_categorical(weights: Array, uniform: Array, unroll: int | None = None) -> jax.Array:
    """Sample component indices by inverting the cumulative weights.

    Parameters
    ----------
    weights : jax.Array of shape (capacity, width)
        Unnormalized probabilities. A component of weight zero is never drawn, however the sums
        round.
    uniform : jax.Array of shape (..., width)
        Uniform variates.
    unroll : int, optional
        Components per loop iteration. The default suits one draw per row.

    Returns
    -------
    jax.Array of shape (..., width)
        The indices, in int32.
    """
    leading_axes = (None,) * (uniform.ndim - 1)
    target = uniform * weights.sum(0)[leading_axes]

    def scan_component(
        carry: tuple[Array, Array], component: tuple[Array, Array]
    ) -> tuple[tuple[Array, Array], None]:
        (cumulative, chosen), (index, weight) = carry, component
        is_reached = (cumulative[leading_axes] <= target) & (weight[leading_axes] > 0)
        return (cumulative + weight, jnp.where(is_reached, index, chosen)), None

    # Unrolled, this is one vectorized loop over the rows. `cumsum` is five times slower on CPU.
    initial: tuple[Array, Array] = (jnp.zeros_like(weights[0]), jnp.zeros(uniform.shape, jnp.int32))
    components = (np.arange(len(weights), dtype=np.int32), weights)
    unroll = unroll or (len(weights) if len(weights) <= 96 else 16)
    return jnp.asarray(jax.lax.scan(scan_component, initial, components, unroll=unroll)[0][1])
