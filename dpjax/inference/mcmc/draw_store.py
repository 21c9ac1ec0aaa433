"""Stored states, thinned evenly to fit a memory budget."""

import jax
import numpy as np

from dpjax.kernels.mcmc.sweep import SamplerState
from dpjax.numerics.backend import index_tree
from dpjax.runtime.capacity import DRAW_BUDGET_BYTES, MIN_STORED_DRAWS


class DrawStore:
    """Stores the chains' states at an interval that doubles whenever the store is full.

    Parameters
    ----------
    storage_interval : int
        The initial number of sweeps between stored states.
    max_draws : int
        The maximum number of stored draws per chain.
    budget : int
        The maximum size in bytes. Both limits yield to ``MIN_STORED_DRAWS``.
    """

    def __init__(
        self, storage_interval: int, max_draws: int, budget: int = DRAW_BUDGET_BYTES
    ) -> None:
        self.storage_interval, self.max_draws, self.budget = storage_interval, max_draws, budget
        self._blocks: list[SamplerState] = []  # each with leading shape (chains, draws)
        self._draw_count = 0
        self._draw_limit = MIN_STORED_DRAWS

    def get_snapshot(self) -> tuple[int, list[SamplerState], int, int]:
        return self.storage_interval, self._blocks, self._draw_count, self._draw_limit

    def restore_snapshot(self, snapshot: tuple[int, list[SamplerState], int, int]) -> None:
        self.storage_interval, self._blocks, self._draw_count, self._draw_limit = snapshot

    def get_max_sweep_count(self) -> int:
        """Get the maximum number of sweeps before the next call of ``add_blocks``."""
        return self.storage_interval * max(self._draw_limit // 4, 1)

    def add_blocks(self, batches: list[list[SamplerState]]) -> None:
        """Append, for each batch of chains, its new blocks of shape (chains, draws, …)."""
        if not batches[0]:
            return
        block = _concatenate_blocks([_concatenate_blocks(blocks, 1) for blocks in batches], 0)
        self._blocks.append(block)
        self._draw_count += block.stats.shape[1]
        bytes_per_draw = sum(leaf[:, 0].nbytes for leaf in jax.tree.leaves(block))
        self._draw_limit = max(
            min(self.budget // bytes_per_draw, self.max_draws), 2 * MIN_STORED_DRAWS - 1
        )
        while self._draw_count > self._draw_limit:
            self._discard_alternate_draws()

    def _discard_alternate_draws(self) -> None:
        blocks, self._blocks, offset = self._blocks, [], 0
        while blocks:
            block = blocks.pop(0)
            self._blocks.append(
                jax.tree.map(np.array, index_tree(block, np.s_[:, 1 - offset % 2 :: 2]))
            )
            offset += block.stats.shape[1]
        self.storage_interval, self._draw_count = 2 * self.storage_interval, self._draw_count // 2

    def states(self) -> SamplerState:
        """Get all stored states, with leading shape (chains, draws)."""
        self._blocks = [_concatenate_blocks(self._blocks, 1)]
        return self._blocks[0]


def _concatenate_blocks(blocks: list[SamplerState], axis: int) -> SamplerState:
    """Concatenate along ``axis``, emptying ``blocks`` so that labels are never stored twice."""
    if len(blocks) == 1:
        return blocks.pop()

    def allocate_leaf(*leaves: np.ndarray) -> np.ndarray:
        shape = [max(lengths) for lengths in zip(*(leaf.shape for leaf in leaves), strict=True)]
        shape[axis] = sum(leaf.shape[axis] for leaf in leaves)
        return np.zeros(shape, np.result_type(*leaves))

    def copy_leaf(destination: np.ndarray, leaf: np.ndarray) -> None:
        """Copy a block. One of lower capacity leaves zeros, which are empty components."""
        destination[tuple(map(slice, leaf.shape))] = leaf

    result, start = jax.tree.map(allocate_leaf, *blocks), 0
    while blocks:
        end = start + blocks[0].stats.shape[axis]
        destination = index_tree(result, (slice(None),) * axis + (slice(start, end),))
        jax.tree.map(copy_leaf, destination, blocks.pop(0))
        start = end
    return result
