"""Missing values under a Gaussian with log density Q(x) = linear · x - xᵀ precision x / 2 + c.

Set the m missing values of a row to 0. Let g be the gradient of Q in those values, and A their
block of the precision. Given the observed values, the missing values are N(A⁻¹ g, A⁻¹), and

    log ∫ exp Q = Q + gᵀ A⁻¹ g / 2 - log |A| / 2 + (m / 2) log 2π.

Each row has its own pattern. Rows that are processed together are padded to their largest m,
which the functions below call ``size``, so the data set sorts its rows by m and then by pattern.
A tile with few distinct patterns is processed one pattern at a time instead, which is cheaper.

``linear`` has shape (capacity, column_count), ``precision`` has shape (capacity, column_count,
column_count), and ``x`` has shape (column_count, width).
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.families.base import TYPICAL_CAPACITY, prepend_one, zero_missing_values
from dpjax.numerics import linalg
from dpjax.numerics.backend import Array, get_namespace, reduce_batch_max, take_unchecked
from dpjax.numerics.random_sources import RandomSource

LOG_2PI = float(np.log(2 * np.pi))
# The approximate limit on the entries of A, per component, in one batch of rows.
MAX_BATCH_ENTRIES = 1 << 17
# The unrolled elimination compiles slowly. It handles at most MAX_UNROLLED_COUNT missing values
# per row, and is used only if at least MIN_UNROLLED_ROWS rows are incomplete.
MAX_UNROLLED_COUNT, MIN_UNROLLED_ROWS = 4, 2000
# A table with no more patterns than this is always processed by pattern.
MAX_PATTERN_COUNT = 32
# Otherwise a tile is, if it has at most this many patterns per missing value of a row.
PATTERNS_PER_VALUE = 2


class Plan(NamedTuple):
    """The static bounds that select an algorithm for each row.

    Attributes
    ----------
    max_count : int
        An upper bound on the number of missing values in a row.
    max_unrolled_count : int
        Rows with at most this many use the unrolled elimination, a whole tile at a time.
    has_few_patterns : bool
        Whether every tile is processed one pattern at a time, which compiles much faster.
    """

    max_count: int
    max_unrolled_count: int
    has_few_patterns: bool = False

    @property
    def scratch_size(self) -> int:
        """The approximate number of temporary floats per row."""
        unrolled_count = 1 if self.has_few_patterns else self.max_unrolled_count
        return 4 * TYPICAL_CAPACITY * unrolled_count**2 + self.max_count**2


def has_few_patterns(missing: np.ndarray) -> bool:
    """Return whether a mask (column_count, row_count) has 1 to ``MAX_PATTERN_COUNT`` patterns."""
    missing = missing[missing.any(1)]
    if not len(missing) or 1 << len(missing) <= MAX_PATTERN_COUNT:
        return bool(len(missing))
    # A projection identifies equal columns much faster than a lexicographic sort.
    projection = np.cos(np.arange(len(missing)))
    sample = missing[:, :: missing.shape[1] // 4096 + 1]
    return len(np.unique((projection @ sample).round(9))) <= MAX_PATTERN_COUNT


def _switch_on_size[T](function: Callable[[int], T], x: Array, min_size: int, max_size: int) -> T:
    """Call ``function(size)`` with the first of 0, 1, 2, 4, … that bounds every row's m."""
    powers = (0, *(1 << exponent for exponent in range(max_size.bit_length())))
    sizes = [size for size in powers if min_size <= size < max_size] + [max_size]
    branch_index = (reduce_batch_max(jnp.isnan(x).sum(0).max()) > np.array(sizes)).sum()
    return jax.lax.switch(branch_index, [partial(function, size) for size in sizes])


class _MissingPattern(NamedTuple):
    """The location of the jth missing value of each row, for j < size."""

    mask: Array  # (size, column_count, width)
    column_indices: Array  # (size, width)
    is_valid: Array  # (size, width): whether the row has more than j missing values


def _locate_missing_values(x: Array, size: int) -> _MissingPattern:
    missing = x != x
    # A matrix product computes the ranks, because `cumsum` is several times slower on CPU.
    rank = linalg.matmul(np.tri(len(x), dtype=x.dtype), missing.astype(x.dtype)).astype(np.int32)
    ranks = np.arange(1, size + 1, dtype=np.int32)[:, None, None]
    mask = missing[None] & (rank[None] == ranks)
    column_indices = np.arange(len(x), dtype=np.int32)[None, :, None]
    indices = (mask * column_indices).sum(1, dtype=np.int32)
    return _MissingPattern(mask, indices, mask.any(1))


def _pad_with_identity(block: Array, is_valid: Array) -> Array:
    """Set ``block`` (size, size, ...) to the identity where ``is_valid`` (size, ...) is false."""
    shape = block.shape[:2] + (1,) * (is_valid.ndim - 1)
    identity = np.eye(len(is_valid), dtype=block.dtype).reshape(shape)
    return get_namespace(block).where(is_valid[:, None] & is_valid[None], block, identity)


def _build_gradient_map(linear: Array, precision: Array) -> jax.Array:
    """Return G (1 + column_count, column_count, capacity), with ∂Q / ∂x_j = G[:, j] · (1, x)."""
    return jnp.concatenate([linear.T[None], -precision.T])


class _UnrolledElimination:
    """Gaussian elimination for small m, with one (capacity, width) array per matrix entry.

    Matrix products select the entries of g and A. Elimination then gives A = U D Uᵀ, where U is
    unit lower triangular, and U⁻¹ g.
    """

    def __init__(self, gradient_map: jax.Array, x: Array, size: int) -> None:
        self.gradient_map, self.width, self.size = gradient_map, x.shape[1], size
        mask = _locate_missing_values(x, size).mask.astype(x.dtype)
        y = prepend_one(zero_missing_values(x))
        first, second = np.triu_indices(len(x), 1)
        # For each entry of the lower triangle of A: the candidate indices into gradient_map, and
        # a one-hot array that selects one candidate per row.
        self.precision_selectors = {
            (i, j): ((1 + first, second), mask[j][first] * mask[i][second])
            if i > j
            else ((1 + np.arange(len(x)), np.arange(len(x))), mask[i])
            for i in range(size)
            for j in range(i + 1)
        }
        self.gradient_selectors = [
            (y[:, None] * column_mask[None]).reshape(-1, self.width) for column_mask in mask
        ]
        g = [
            linalg.matmul(gradient_map.reshape(-1, gradient_map.shape[-1]).T, selector)
            for selector in self.gradient_selectors
        ]
        a = {
            entry: linalg.matmul(-gradient_map[indices].T, selector)
            for entry, (indices, selector) in self.precision_selectors.items()
        }
        self.reduced_gradient = g
        self.inverse_pivots: list[Array] = []
        self.multipliers: dict[tuple[int, int], Array] = {}
        for j in range(size):
            self.inverse_pivots.append(1 / (a[j, j] + (1 - mask[j].sum(0))[None]))
            for i in range(j + 1, size):
                self.multipliers[i, j] = a[i, j] * self.inverse_pivots[j]
                g[i] -= self.multipliers[i, j] * g[j]
                for k in range(j + 1, i + 1):
                    a[i, k] -= self.multipliers[i, j] * a[k, j]

    def compute_integral_terms(self) -> tuple[Array, Array]:
        """Return gᵀ A⁻¹ g / 2 and -log |A| / 2."""
        zero = jnp.zeros((self.gradient_map.shape[-1], self.width), self.gradient_map.dtype)
        pairs = zip(self.reduced_gradient, self.inverse_pivots, strict=True)
        gains = (g**2 * inverse_pivot for g, inverse_pivot in pairs)
        return sum(gains, zero) / 2, sum(map(jnp.log, self.inverse_pivots), zero) / 2

    def sum_moments(self, responsibilities: Array) -> jax.Array:
        """Sum the weighted moments of the missing values, in the layout of ``gradient_map``."""
        mean: dict[int, Array] = {}
        covariance: dict[frozenset[int], Array | float] = {}
        sums = jnp.zeros_like(self.gradient_map)
        for j in reversed(range(self.size)):
            multipliers = [(k, self.multipliers[k, j]) for k in range(j + 1, self.size)]
            mean[j] = self.reduced_gradient[j] * self.inverse_pivots[j]
            correction = sum(u * mean[k] for k, u in multipliers)
            mean[j] -= correction
            first_moments = linalg.matmul(responsibilities * mean[j], self.gradient_selectors[j].T)
            sums += first_moments.T.reshape(sums.shape)
            for i in reversed(range(j, self.size)):
                entry = -sum(u * covariance[frozenset((i, k))] for k, u in multipliers)
                entry = entry + self.inverse_pivots[j] if i == j else entry
                covariance[frozenset((i, j))] = entry
                indices, selector = self.precision_selectors[i, j]
                moment = mean[i] * mean[j] + entry
                products = responsibilities * moment
                second_moments = linalg.matmul(products, selector.T).T
                sums = sums.at[indices].add(second_moments / 2 if i == j else second_moments)
        return sums


class _PatternElimination:
    """The integrals of a tile with few distinct patterns, which are processed one at a time.

    Sweeping the missing columns out of the quadratic form Q in y = (1, x) leaves gᵀ A⁻¹ g as a
    form in y, the regression of the missing values on y, and A⁻¹. None depends on the row, so each
    pattern costs one matrix product, whatever its number of missing values.
    """

    def __init__(self, gradient_map: jax.Array, x: Array) -> None:
        self.gradient_map, self.is_missing = gradient_map, jnp.isnan(x)
        first_column = jnp.concatenate([jnp.zeros_like(gradient_map[:1, 0]), gradient_map[0]])
        self.form = jnp.concatenate([first_column[:, None], gradient_map], 1)
        y = prepend_one(zero_missing_values(x))
        self.left, self.right = np.triu_indices(len(y))
        self.products = y[self.left] * y[self.right]

    def _reduce_patterns[T](
        self, add_pattern: Callable[[T, Array, Array, Array, Array], T], initial: T
    ) -> T:
        """Fold ``add_pattern(result, is_member, is_swept, swept_form, log_det)`` over patterns."""
        indices = np.arange(len(self.form), dtype=np.int32)

        def sweep_column(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, ...]:
            form, log_det, is_pending = state
            is_pivot = is_pending & (indices == is_pending.argmax())
            column = jnp.where(is_pending.any(), take_unchecked(form, is_pending.argmax()), 0)
            pivot = jnp.where(is_pending.any(), -take_unchecked(column, is_pending.argmax()), 1)
            column = jnp.where(is_pivot[:, None], 1, column)
            form = jnp.where((is_pivot[:, None] | is_pivot[None])[..., None], 0, form)
            form += column[:, None] * (column / pivot[None])[None]
            return form, log_det - jnp.log(pivot) / 2, is_pending & ~is_pivot

        def process_pattern(state: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
            is_pending, result = state
            pattern = take_unchecked(self.is_missing, (np.s_[:], is_pending.argmax()))
            is_member = is_pending & (self.is_missing == pattern[:, None]).all(0)
            is_swept = jnp.pad(pattern, (1, 0))
            start = self.form, jnp.zeros_like(self.form[0, 0]), is_swept
            swept, log_det, _ = jax.lax.fori_loop(
                0, reduce_batch_max(pattern.sum()), sweep_column, start
            )
            return is_pending & ~is_member, add_pattern(result, is_member, is_swept, swept, log_det)

        return jax.lax.while_loop(
            lambda state: reduce_batch_max(state[0].any()),
            process_pattern,
            (self.is_missing.any(0), initial),
        )[1]

    def compute_integral_terms(self) -> tuple[Array, Array]:
        """Return gᵀ A⁻¹ g / 2 and -log |A| / 2."""
        factors = np.where(self.left == self.right, 0.5, 1).astype(self.form.dtype)[:, None]

        def add_pattern(
            terms: tuple[Array, Array], is_member: Array, _: Array, swept: Array, log_det: Array
        ) -> tuple[Array, Array]:
            coefficients = (swept - self.form)[self.left, self.right] * factors
            gain = linalg.matmul(coefficients.T, self.products)
            return (
                jnp.where(is_member[None], gain, terms[0]),
                jnp.where(is_member[None], log_det[:, None], terms[1]),
            )

        zeros = jnp.zeros_like(self.form[0, 0][:, None] * self.products[:1])
        initial: tuple[Array, Array] = zeros, zeros
        return self._reduce_patterns(add_pattern, initial)

    def sum_moments(self, responsibilities: Array) -> jax.Array:
        """Sum the weighted moments of the missing values, in the layout of ``gradient_map``."""
        product_indices = np.zeros(self.form.shape[:2], np.int32)
        product_indices[self.left, self.right] = np.arange(len(self.left))
        product_indices = np.maximum(product_indices, product_indices.T)

        def add_pattern(
            sums: jax.Array, is_member: Array, is_swept: Array, swept: Array, _: Array
        ) -> jax.Array:
            products = jnp.where(is_member[None], self.products, 0)
            observed = linalg.matmul(responsibilities, products.T)[:, product_indices]
            # Column j has the coefficients of a missing x_j on y, and its covariances.
            regression = jnp.where(is_swept[None, None], swept.transpose(2, 0, 1), 0)
            first = linalg.matmul(observed, regression)
            second = linalg.matmul(regression.mT, first)
            second += observed[:, :1, :1] * jnp.where(is_swept[None, :, None], regression, 0)
            return sums + first + second / 2

        zeros = jnp.zeros_like(self.form.transpose(2, 0, 1))
        return self._reduce_patterns(add_pattern, zeros).transpose(1, 2, 0)[:, 1:]


type _Elimination = _UnrolledElimination | _PatternElimination


def _contract_first_axis(a: Array, b: Array) -> jax.Array:
    """Compute Σ_j a[j] b[j]. On CPU, XLA's reduction of such a broadcast is ten times slower."""
    initial = jnp.zeros_like(a[0] * b[0])
    return jax.lax.scan(lambda sums, pair: (sums + pair[0] * pair[1], None), initial, (a, b))[0]


def _factorize_batch(gradient_map: jax.Array, x: Array, size: int) -> tuple[Array, Array]:
    """Return L⁻¹ (size, size, width, capacity) and L⁻¹ g (size, width, capacity), for A = L Lᵀ."""
    _, indices, is_valid = _locate_missing_values(x, size)
    y = prepend_one(zero_missing_values(x))
    selected_map = take_unchecked(gradient_map, (np.s_[:], indices))
    gradient = _contract_first_axis(selected_map, y[:, None, :, None])
    block = -take_unchecked(gradient_map, (1 + indices[:, None], indices[None]))
    root = linalg.invert_cholesky_unrolled(_pad_with_identity(block, is_valid[..., None]))
    gradient = jnp.where(is_valid[..., None], gradient, 0)
    return root, _contract_first_axis(root.swapaxes(0, 1), gradient[:, None])


def _compute_batch_terms(gradient_map: jax.Array, x: Array, size: int) -> tuple[Array, Array]:
    """Compute ``_UnrolledElimination.compute_integral_terms`` for any ``size``."""
    root, whitened = _factorize_batch(gradient_map, x, size)
    log_det = jnp.log(root[np.arange(size), np.arange(size)]).sum(0)
    return _contract_first_axis(whitened, whitened).T / 2, log_det.T


def _sum_batch_moments(
    gradient_map: jax.Array, x: Array, responsibilities: Array, size: int
) -> jax.Array:
    """Compute ``_UnrolledElimination.sum_moments`` for any ``size``."""
    mask, indices, is_valid = _locate_missing_values(x, size)
    root, whitened = _factorize_batch(gradient_map, x, size)
    mean = _contract_first_axis(root, whitened[:, None])
    weights = jnp.where(is_valid[..., None], responsibilities.T[None], 0)
    y = prepend_one(zero_missing_values(x))
    indicators = mask.swapaxes(0, 1).astype(x.dtype)[None]
    selectors = y[:, None, None] * indicators
    first_moments = linalg.matmul(
        selectors.reshape(-1, is_valid.size), (weights * mean).reshape(is_valid.size, -1)
    )
    covariance = _contract_first_axis(root[:, :, None], root[:, None])
    second_moments = (mean[:, None] * mean[None] + covariance) / 2
    second_moments = jnp.where(is_valid[:, None, :, None], second_moments * weights[None], 0)
    sums = jnp.reshape(first_moments, gradient_map.shape)
    return sums.at[1 + indices[:, None], indices[None]].add(second_moments)


def _process_rows[T](
    x: Array,
    plan: Plan,
    process_unrolled: Callable[[jax.Array, int], T],
    add_batch: Callable[[T, jax.Array, jax.Array, int], T],
) -> T:
    """Process each row with the algorithm that ``plan`` selects for it.

    ``process_unrolled(x, size)`` receives the whole tile, with zeros in the rows that have too many
    missing values. ``add_batch(result, batch, row_indices, size)`` then receives those rows in
    batches, which are padded with zeros.
    """
    max_count, max_unrolled_count, _ = plan
    is_batched = jnp.isnan(x).sum(0) > max_unrolled_count
    tile = jnp.where(is_batched[None], 0, x)
    result = _switch_on_size(partial(process_unrolled, tile), tile, 0, max_unrolled_count)
    if max_count == max_unrolled_count:
        return result
    width = x.shape[1]
    batch_size = int(np.clip(MAX_BATCH_ENTRIES // max_count**2, 1, max(width // 32, 4)))
    batched_indices = jnp.nonzero(is_batched, size=width + batch_size, fill_value=width)[0]
    min_size = max(2 * max_unrolled_count, MAX_UNROLLED_COUNT)

    def process_batch(batch_index: jax.Array, result: T) -> T:
        indices = jax.lax.dynamic_slice_in_dim(
            batched_indices, batch_index * batch_size, batch_size
        )
        batch = jnp.take(x, indices, 1, fill_value=0)
        return _switch_on_size(
            partial(add_batch, result, batch, indices), batch, min_size, max_count
        )

    batch_count = reduce_batch_max(-(-is_batched.sum() // batch_size))
    return jax.lax.fori_loop(0, batch_count, process_batch, result)


def _eliminate_rows[T](
    gradient_map: jax.Array,
    x: Array,
    plan: Plan,
    compute: Callable[[_Elimination], T],
    add_batch: Callable[[T, jax.Array, jax.Array, int], T],
) -> T:
    """Process a tile by pattern if it has few patterns, and otherwise as ``_process_rows`` does."""

    def process_patterns() -> T:
        return compute(_PatternElimination(gradient_map, x))

    def process_unrolled(tile: jax.Array, size: int) -> T:
        return compute(_UnrolledElimination(gradient_map, tile, size))

    def process_rows() -> T:
        return _process_rows(x, plan, process_unrolled, add_batch)

    if plan.has_few_patterns:
        return process_patterns()
    if not plan.max_unrolled_count:
        return process_rows()
    is_missing = jnp.isnan(x)
    run_count = 1 + (is_missing[:, 1:] != is_missing[:, :-1]).any(0).sum()
    excess = reduce_batch_max(run_count - PATTERNS_PER_VALUE * is_missing.sum(0).max())
    return jax.lax.cond(excess <= 0, process_patterns, process_rows)


def _compute_terms(gradient_map: jax.Array, x: Array, plan: Plan) -> tuple[Array, Array]:
    def add_batch(
        result: tuple[Array, Array], batch: jax.Array, row_indices: jax.Array, size: int
    ) -> tuple[Array, Array]:
        terms = _compute_batch_terms(gradient_map, batch, size)
        return jax.tree.map(lambda total, term: total.at[:, row_indices].add(term), result, terms)

    return _eliminate_rows(
        gradient_map, x, plan, lambda tile: tile.compute_integral_terms(), add_batch
    )


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _sum_terms(gradient_map: jax.Array, x: Array, plan: Plan) -> Array:
    max_gain, log_det = _compute_terms(gradient_map, x, plan)
    return max_gain + log_det


def _sum_moments(
    plan: Plan, residuals: tuple[jax.Array, Array], responsibilities: Array
) -> tuple[jax.Array, None]:
    """Compute the VJP of ``_sum_terms``: the first and second moments of the missing values."""
    gradient_map, x = residuals

    def sum_tile_moments(tile: _Elimination) -> jax.Array:
        return tile.sum_moments(responsibilities)

    def add_batch(
        result: jax.Array, batch: jax.Array, row_indices: jax.Array, size: int
    ) -> jax.Array:
        weights = jnp.take(responsibilities, row_indices, 1, mode="clip")
        return result + _sum_batch_moments(gradient_map, batch, weights, size)

    return _eliminate_rows(gradient_map, x, plan, sum_tile_moments, add_batch), None


_sum_terms.defvjp(
    lambda gradient_map, x, plan: (_sum_terms(gradient_map, x, plan), (gradient_map, x)),
    _sum_moments,
)


def compute_integral_terms(
    linear: Array, precision: Array, x: Array, plan: Plan
) -> tuple[Array, Array]:
    """Compute gᵀ A⁻¹ g / 2 and -log |A| / 2, each of shape (capacity, width).

    The first term is the gain in Q from maximizing over the missing values.
    """
    return _compute_terms(_build_gradient_map(linear, precision), x, plan)


def compute_log_volume(linear: Array, precision: Array, x: Array, plan: Plan) -> Array:
    """Compute log ∫ exp Q over the missing values, minus Q with zeros for them.

    The result has shape (capacity, width), and is differentiable in ``linear`` and ``precision``.
    """
    missing_counts = jnp.isnan(x).sum(0, dtype=x.dtype)[None]
    terms = _sum_terms(_build_gradient_map(linear, precision), x, plan)
    return terms + missing_counts * LOG_2PI / 2


def _condition_on_observed(
    linear: Array, precision: Array, x: Array, labels: Array, size: int
) -> tuple[Array, Array, Array]:
    """Return the pattern's mask, L⁻¹ (width, size, size) and L⁻¹ g (width, size), for A = L Lᵀ.

    Each row uses only the component that ``labels`` assigns to it.
    """
    xp, (mask, indices, is_valid) = get_namespace(x), _locate_missing_values(x, size)
    precision_rows = take_unchecked(precision, (labels[None], indices))
    observed_values = zero_missing_values(x).T[None]
    observed_term = (precision_rows * observed_values).sum(-1)
    gradient = take_unchecked(linear, (labels[None], indices)) - observed_term
    block = take_unchecked(precision, (labels[None, None], indices[:, None], indices[None]))
    root = linalg.invert_cholesky_factor(_pad_with_identity(block, is_valid).transpose(2, 0, 1))
    return mask, root, linalg.matvec(root, xp.where(is_valid, gradient, 0).T)


def sample_missing_values(
    random_source: RandomSource,
    linear: Array,
    precision: Array,
    x: Array,
    labels: Array,
    plan: Plan,
) -> Array:
    """Return ``x`` with its missing values drawn under the component of each row."""
    normals = random_source.normal((x.shape[1], plan.max_count))

    def sample_batch(batch: jax.Array, row_indices: jax.Array | slice, size: int) -> jax.Array:
        if not size:
            return jnp.zeros_like(batch)
        mask, root, whitened = _condition_on_observed(
            linear, precision, batch, labels[row_indices], size
        )
        whitened_draws = whitened + normals[row_indices, :size]
        draws = linalg.matvec(root.mT, whitened_draws).astype(x.dtype)
        return _contract_first_axis(mask.astype(x.dtype), draws.T[:, None])

    def add_batch(
        result: jax.Array, batch: jax.Array, row_indices: jax.Array, size: int
    ) -> jax.Array:
        return result.at[:, row_indices].add(sample_batch(batch, row_indices, size))

    if plan.has_few_patterns and plan.max_count <= MAX_UNROLLED_COUNT:
        return zero_missing_values(x) + sample_batch(jnp.asarray(x), np.s_[:], plan.max_count)
    draws = _process_rows(x, plan, lambda tile, size: sample_batch(tile, np.s_[:], size), add_batch)
    return zero_missing_values(x) + draws


def compute_conditional_moments(
    linear: Array, precision: Array, x: np.ndarray, labels: np.ndarray, column_index: int
) -> np.ndarray:
    """Compute the moments of one missing column under the component of each row, in NumPy.

    Returns
    -------
    numpy.ndarray of shape (3, width)
        The conditional mean and variance of the column, and gᵀ A⁻¹ g / 2.
    """
    missing_counts, moments = np.isnan(x).sum(0), np.empty((3, x.shape[1]))
    for size in np.unique(missing_counts):
        row_indices = np.flatnonzero(missing_counts == size)
        mask, root, whitened = _condition_on_observed(
            linear, precision, x[:, row_indices], labels[row_indices], size
        )
        loading = linalg.matvec(root, mask[:, column_index].T)
        mean, variance = (loading * whitened).sum(1), (loading**2).sum(1)
        moments[:, row_indices] = mean, variance, (whitened**2).sum(1) / 2
    return moments
