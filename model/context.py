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

LSE_COLUMNS = 8  # so that rows stay aligned
NOTHING_SEEN = -1e30  # a log-sum-exp that, unlike -inf, can be subtracted


@dataclass(frozen=True)
class ContextGroup:
    """Neighbours among a rank's tp devices."""

    ways: int
    tp: int

    @property
    def deal(self) -> Deal:
        return Deal(self.ways, lax.axis_index("tp") % self.ways) if self.ways > 1 else Deal()

    def gather(self, parts: jax.Array, axis: int) -> jax.Array:
        if self.ways == 1:
            return parts
        return lax.all_gather(parts, "tp", axis=axis, axis_index_groups=self._groups, tiled=True)

    def merge(self, part: Attended) -> jax.Array:
        """[T, the group's heads, dim] over this device's pages become [T, its heads, dim] over them all."""
        if self.ways == 1:
            return part.out
        (tokens, _, dim), dtype = part.out.shape, part.out.dtype
        # One collective carries both. A float32 is the sum of three bfloat16s, which take the last columns.
        columns, rest = jnp.arange(dim + LSE_COLUMNS), jnp.maximum(part.lse, NOTHING_SEEN)[..., None]
        sent = jnp.pad(part.out, ((0, 0), (0, 0), (0, LSE_COLUMNS)))
        for column in range(dim, dim + 3):
            piece = lax.reduce_precision(rest, exponent_bits=8, mantissa_bits=7)
            sent, rest = jnp.where(columns == column, piece.astype(dtype), sent), rest - piece
        sent = sent.reshape(tokens, self.ways, -1, len(columns)).swapaxes(0, 1)
        got = lax.all_to_all(sent, "tp", 0, 0, axis_index_groups=self._groups, tiled=True).astype(jnp.float32)
        outs, lses = got[..., :dim], sum(got[..., column, None] for column in range(dim, dim + 3))
        # As one reduction, XLA makes one launch of it.
        parts = jnp.where(lses > NOTHING_SEEN / 2, outs, 0), jnp.broadcast_to(lses, outs.shape)
        return lax.reduce(parts, (jnp.float32(0), jnp.float32(NOTHING_SEEN)), _blend, [0])[0].astype(dtype)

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

    def add(self, parts: jax.Array) -> jax.Array:
        """Of unsigned integers."""
        return parts if self.ways == 1 else lax.psum(parts, "tp", axis_index_groups=self._groups)

    @property
    def _groups(self) -> list[list[int]]:
        return [list(range(first, first + self.ways)) for first in range(0, self.tp, self.ways)]


def _blend(one: tuple[jax.Array, jax.Array], other: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Each is a value and its log-sum-exp."""
    peak = lax.max(one[1], other[1])
    ours, theirs = lax.exp(one[1] - peak), lax.exp(other[1] - peak)
    return (one[0] * ours + other[0] * theirs) / (ours + theirs), peak + lax.log(ours + theirs)


ALONE = ContextGroup(1, 1)
