"""Context parallelism: how the devices that share a request's pages attend together.

Each has some of the pages and some of the heads' queries. It gathers all the queries and attends to its own pages. Then
it gets back every device's result for its own heads, and merges them by their log-sum-exps.
"""

import functools
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import lax

from ..kernels.attended import Attended
from ..kernels.batch import Batch
from ..kernels.deal import Deal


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
        # One collective carries both, as bits. As floats, a CPU would widen them and so change a NaN's.
        bits = jnp.dtype(f"uint{8 * dtype.itemsize}")
        sent = jnp.concatenate([part.out.view(bits), part.lse[..., None].view(bits)], axis=-1)
        sent = sent.reshape(tokens, self.ways, -1, sent.shape[-1]).swapaxes(0, 1)
        got = lax.all_to_all(sent, "tp", 0, 0, axis_index_groups=self._groups, tiled=True)
        # Device by device, XLA makes one pass of it.
        outs, lses = got[..., :dim].view(dtype), list(got[..., dim:].view(jnp.float32))
        peak = functools.reduce(jnp.maximum, lses, jnp.finfo(jnp.float32).min)
        weights = [jnp.exp(lse - peak) for lse in lses]
        mixed = sum(jnp.where(weight > 0, out * weight, 0) for out, weight in zip(outs, weights, strict=True))
        return (mixed / jnp.maximum(sum(weights), 1)).astype(dtype)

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


ALONE = ContextGroup(1, 1)
