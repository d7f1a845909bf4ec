"""Where a pooled indexer finds the tokens of a pool. It is made once a step.

A pool's first tokens may have come in earlier steps. So each slot has a ring of its last tokens' keys and gates, by
position. As with a page, a rejected draft's row is overwritten. No pool crosses a page, so a hit needs no ring.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from ..kernels.batch import Batch


@dataclass(frozen=True)
class Pooling:
    """Takes each token for the last of a pool. Those that are not write no key."""

    slots: jax.Array  # [T]
    rows: jax.Array  # [pool, T]: each member's row of the batch; negative if it is in the ring
    turns: jax.Array  # [pool, T]: its row of the ring
    kept: jax.Array  # [T]: where each token goes in the ring; past it if nowhere

    @staticmethod
    def of(batch: Batch, pool: int, ring: int, may_write: jax.Array | None) -> "Pooling":
        owners, positions, back = batch.sequence_of_rows(), batch.positions(), jnp.arange(1 - pool, 1)[:, None]
        rows = jnp.arange(batch.tokens) + back
        is_kept = (positions >= 0) & (positions >= batch.context_lengths[owners] - ring)
        is_kept &= True if may_write is None else may_write[owners]
        rows = jnp.where(rows >= batch.query_starts[owners], rows, -1)
        return Pooling(batch.slots[owners], rows, (positions + back) % ring, jnp.where(is_kept, positions % ring, ring))

    def gather(self, rows: jax.Array, rings: jax.Array, layer: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The members, [pool, T, width], and the rings with this step's `rows` in them."""
        members = jnp.where(self.rows[..., None] >= 0, rows[self.rows], rings[layer, self.slots, self.turns])
        members, rings = lax.optimization_barrier((members, rings))  # so that the rings are read, and then written
        return members, rings.at[layer, self.slots, self.kept].set(members[-1], mode="drop")
