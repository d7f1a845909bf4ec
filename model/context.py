"""Context parallelism: how the devices that share a request's pages attend together.

Each has some of the pages and some of the heads' queries. It gathers all the queries and attends to its own pages. Then
it gets back every device's result for its own heads, and merges them by their log-sum-exps.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import lax

from ..kernels.attended import Attended
from ..kernels.batch import Batch
from ..kernels.deal import Deal
from ..kernels.merge_parts import MergeParts, pack


@dataclass(frozen=True)
class ContextGroup:
    """Neighbours among a rank's tp devices."""

    ways: int
    tp: int

    @property
    def deal(self) -> Deal:
        """Outside the loop over layers, in which XLA would otherwise ask for the device's number at every turn."""
        return Deal(self.ways, lax.optimization_barrier(lax.axis_index("tp") % self.ways)) if self.ways > 1 else Deal()

    @jax.named_scope("gather_context")
    def gather(self, parts: jax.Array, axis: int) -> jax.Array:
        if self.ways == 1:
            return parts
        return lax.all_gather(parts, "tp", axis=axis, axis_index_groups=self._groups, tiled=True)

    @jax.named_scope("merge_context")
    def merge(self, part: Attended, merge_parts: MergeParts) -> jax.Array:
        """[T, the group's heads, dim] over this device's pages become [T, its heads, dim] over them all."""
        if self.ways == 1:
            return part.out
        tokens, _, dim = part.out.shape
        sent = pack(
            jax.tree.map(lambda each: each.reshape(tokens, self.ways, -1, *each.shape[2:]).swapaxes(0, 1), part)
        )
        got = lax.all_to_all(sent, "tp", 0, 0, axis_index_groups=self._groups, tiled=True)
        return merge_parts(lax.collapse(got, 1, 3)).reshape(tokens, -1, dim)

    def share_rows(self, batch: Batch) -> tuple[Batch, jax.Array | int]:
        """This device's stretch of the rows and where it starts, or all of them if they cannot be shared evenly."""
        if self.ways == 1 or batch.tokens % self.ways:
            return batch, 0
        size = batch.tokens // self.ways
        first = self.deal.own * size
        starts = jnp.clip(batch.query_starts - first, 0, size)
        lengths = batch.context_lengths - (batch.query_starts[1:] - first - starts[1:])
        lengths = jnp.where(jnp.diff(starts) > 0, lengths, 0)
        return replace(batch, query_starts=starts, context_lengths=lengths, tokens=size), first

    @jax.named_scope("sum_context")
    def add(self, parts: jax.Array) -> jax.Array:
        """Of unsigned integers."""
        return parts if self.ways == 1 else lax.psum(parts, "tp", axis_index_groups=self._groups)

    @property
    def _groups(self) -> list[list[int]]:
        return [list(range(first, first + self.ways)) for first in range(0, self.tp, self.ways)]


ALONE = ContextGroup(1, 1)
