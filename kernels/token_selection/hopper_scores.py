"""Scores pages of keys for a tile of queries, in one warpgroup that starts its own copies.

Keys are the rows of the product, so that FP8 is decoded in registers and a query's heads lie side by side.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import fp8, mosaic
from ..mosaic import Ref
from ..pages import PAGE_SIZE, Pages
from .hopper_best import sortable
from .hopper_schedule import TILE_ROWS

HEADS, DIM = 32, 128
QUERIES_PER_PRODUCT = 2
KEY_BYTES = 32 * 1024  # in flight; with more, two blocks would not fit in an SM

MATRIX = plgpu.Layout.WGMMA
PER_KEY, PER_HEAD = MATRIX.reduce(1), MATRIX.reduce(0)


class Buffers(NamedTuple):
    queries: Ref  # [TILE_ROWS * HEADS, DIM]
    weights: Ref  # [TILE_ROWS * HEADS]
    tile_landed: Ref
    keys: Ref  # [stages, PAGE_SIZE, DIM]; a page of the context takes stage page % stages
    scales: Ref | None  # [stages, PAGE_SIZE]
    landed: Ref  # a barrier for each stage

    @classmethod
    def allocate(cls, pool: Pages) -> "Buffers":
        stages = KEY_BYTES // (PAGE_SIZE * DIM * pool.values.dtype.itemsize)
        return cls(
            mosaic.operand_buffer((TILE_ROWS * HEADS, DIM), jnp.bfloat16),
            plgpu.SMEM((TILE_ROWS * HEADS,), jnp.float32),
            plgpu.Barrier(num_arrivals=2),
            mosaic.operand_buffer((stages, PAGE_SIZE, DIM), pool.values.dtype),
            None if pool.scales is None else plgpu.SMEM((stages, PAGE_SIZE), pool.scales.dtype),
            plgpu.Barrier(num_arrivals=1 if pool.scales is None else 2, num_barriers=stages),
        )


@dataclass(frozen=True)
class Scorer:
    """After `start`, `score` must take each page up to `end_page` in turn."""

    buffers: Buffers
    pool: Any  # Pages of references
    layer: jax.Array
    table: Ref  # [most pages]
    end_page: jax.Array

    @property
    def depth(self) -> int:
        return self.buffers.landed.shape[0]

    def start(self, queries: Ref, weights: Ref, first_page: jax.Array) -> None:
        plgpu.commit_smem()  # orders the last tile's loads before the TMA's writes
        plgpu.copy_gmem_to_smem(queries, self.buffers.queries, self.buffers.tile_landed)
        plgpu.copy_gmem_to_smem(weights, self.buffers.weights, self.buffers.tile_landed)

        @pl.loop(first_page, jnp.minimum(first_page + self.depth, self.end_page))
        def _(page: jax.Array) -> None:
            self.fetch(self.table[page], lax.rem(page, self.depth))

        plgpu.barrier_wait(self.buffers.tile_landed)

    def fetch(self, pool_page: jax.Array, stage: jax.Array) -> None:
        buffers = self.buffers
        for source, target in [(self.pool.values, buffers.keys), (self.pool.scales, buffers.scales)]:
            if source is not None:
                plgpu.copy_gmem_to_smem(source.at[self.layer, pool_page], target.at[stage], buffers.landed.at[stage])

    def score(self, page: jax.Array, queries: int) -> jax.Array:
        """[1 + queries, PAGE_SIZE]: the keys' places, then their scores for each of the tile's first queries."""
        places = self.table[page] * PAGE_SIZE + plgpu.broadcasted_iota(jnp.int32, (PAGE_SIZE,), 0, layout=PER_KEY)
        keys, scales = self.take_keys(page)
        rows, step = [places], min(queries, QUERIES_PER_PRODUCT) * HEADS
        for first in range(0, queries * HEADS, step):
            terms = self.weigh(keys, first, step)
            rows += [sortable(terms[:, head : head + HEADS].sum(axis=1) * scales) for head in range(0, step, HEADS)]
        return jnp.concatenate(rows).reshape(-1, PAGE_SIZE)

    def take_keys(self, page: jax.Array) -> tuple[jax.Array, jax.Array | float]:
        """Empties the page's stage into registers and refills it. Scales are positive, so they can wait for the sum."""
        buffers, stage, later = self.buffers, lax.rem(page, self.depth), page + self.depth
        next_in_stage = self.table[jnp.minimum(later, self.end_page - 1)]  # early, to overlap the wait
        plgpu.barrier_wait(buffers.landed.at[stage])
        keys, scales = plgpu.load(buffers.keys.at[stage], layout=MATRIX), 1.0
        if buffers.scales is not None:
            keys = fp8.decode(keys).astype(jnp.bfloat16)  # which is exact
            scales = plgpu.load(buffers.scales.at[stage], layout=PER_KEY, optimized=False).astype(jnp.float32)
        plgpu.commit_smem()  # orders those loads before the TMA's writes
        pl.when(later < self.end_page)(lambda: self.fetch(next_in_stage, stage))
        return keys, scales

    def weigh(self, keys: jax.Array, first: int, count: int) -> jax.Array:
        """[PAGE_SIZE, count]: the terms of the scores, for these of the tile's heads."""
        # Without the barrier, LLVM would work out every wgmma's descriptor once, and keep them all in registers.
        heads = pl.ds(pl.multiple_of(lax.optimization_barrier(jnp.int32(first)), count), count)

        def multiply(products: Ref) -> jax.Array:
            plgpu.wgmma(products, keys, self.buffers.queries.at[heads].transpose((1, 0)))
            weights = plgpu.load(self.buffers.weights.at[pl.ds(first, count)], layout=PER_HEAD, optimized=False)
            factors = plgpu.layout_cast(lax.broadcast_in_dim(weights, products.shape, (1,)), MATRIX)
            return jnp.maximum(products[...], 0) * factors

        return pl.run_scoped(multiply, plgpu.ACC((PAGE_SIZE, count)))
