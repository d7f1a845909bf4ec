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


def with_flat_scales(pages: Pages) -> Pages:
    """Scales as [layers, places]. A copy takes at least 128 bytes, which may be more than a page has."""
    if pages.scales is None:
        return pages
    scales = lax.collapse(pages.scales, 1)
    return Pages(pages.values, jnp.pad(scales, ((0, 0), (0, max(PAGE_SIZE - scales.shape[1], 0)))))


class Buffers(NamedTuple):
    queries: Ref  # [TILE_ROWS * HEADS, DIM]
    weights: Ref  # [TILE_ROWS * HEADS]
    tile_landed: Ref
    keys: Ref  # [stages, PAGE_SIZE, DIM]; a page of the context takes stage page % stages
    scales: Ref | None  # [stages, parts * PAGE_SIZE]: each part's own, and then some that follow them
    landed: Ref  # a barrier for each stage

    @classmethod
    def allocate(cls, pool: Pages) -> "Buffers":
        stages, parts = KEY_BYTES // (PAGE_SIZE * DIM * pool.values.dtype.itemsize), PAGE_SIZE // pool.page_rows
        return cls(
            mosaic.operand_buffer((TILE_ROWS * HEADS, DIM), jnp.bfloat16),
            plgpu.SMEM((TILE_ROWS * HEADS,), jnp.float32),
            plgpu.Barrier(num_arrivals=2),
            mosaic.operand_buffer((stages, PAGE_SIZE, DIM), pool.values.dtype),
            None if pool.scales is None else plgpu.SMEM((stages, parts * PAGE_SIZE), pool.scales.dtype),
            plgpu.Barrier(num_arrivals=parts * (1 if pool.scales is None else 2), num_barriers=stages),
        )


@dataclass(frozen=True)
class Scorer:
    """After `start`, `score` must take each page up to `end_page` in turn."""

    buffers: Buffers
    pool: Any  # Pages of references, from `with_flat_scales`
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
            self.fetch(self.parts_of(page), lax.rem(page, self.depth))

        plgpu.barrier_wait(self.buffers.tile_landed)

    def parts_of(self, page: jax.Array) -> list[jax.Array]:
        """The pages of the pool that hold these PAGE_SIZE keys. The table may end before the last of them."""
        count = PAGE_SIZE // self.pool.page_rows
        others = (jnp.minimum(page * count + index, self.table.shape[0] - 1) for index in range(1, count))
        return [self.table[entry] for entry in (page * count, *others)]

    def fetch(self, parts: list[jax.Array], stage: jax.Array) -> None:
        buffers, rows = self.buffers, self.pool.page_rows
        for index, part in enumerate(parts):
            copies = [(self.pool.values.at[self.layer, part], buffers.keys.at[stage, pl.ds(index * rows, rows)])]
            if buffers.scales is not None:
                scales = self.pool.scales.at[self.layer, mosaic.aligned(part * rows, PAGE_SIZE, rows)]
                copies.append((scales, buffers.scales.at[stage, pl.ds(index * PAGE_SIZE, PAGE_SIZE)]))
            for source, target in copies:
                plgpu.copy_gmem_to_smem(source, target, buffers.landed.at[stage])

    def join(self, parts: list[jax.Array]) -> jax.Array:
        """Of a [PAGE_SIZE] array for each part, the entries of that part's own keys."""
        joined = parts[0]
        for index, part in enumerate(parts[1:], 1):
            joined = jnp.where(_key_numbers() < index * self.pool.page_rows, joined, part)
        return joined

    def score(self, page: jax.Array, queries: int) -> jax.Array:
        """[1 + queries, PAGE_SIZE]: the keys' places, then their scores for each of the tile's first queries."""
        firsts = [(part - index) * self.pool.page_rows for index, part in enumerate(self.parts_of(page))]
        places = self.join([first + _key_numbers() for first in firsts])
        keys, scales = self.take_keys(page)
        rows, step = [places], min(queries, QUERIES_PER_PRODUCT) * HEADS
        for first in range(0, queries * HEADS, step):
            terms = self.weigh(keys, first, step)
            rows += [sortable(terms[:, head : head + HEADS].sum(axis=1) * scales) for head in range(0, step, HEADS)]
        return jnp.concatenate(rows).reshape(-1, PAGE_SIZE)

    def take_keys(self, page: jax.Array) -> tuple[jax.Array, jax.Array | float]:
        """Empties the page's stage into registers and refills it. Scales are positive, so they can wait for the sum."""
        buffers, stage, later = self.buffers, lax.rem(page, self.depth), page + self.depth
        next_in_stage = self.parts_of(jnp.minimum(later, self.end_page - 1))  # early, to overlap the wait
        plgpu.barrier_wait(buffers.landed.at[stage])
        keys, scales = plgpu.load(buffers.keys.at[stage], layout=MATRIX), 1.0
        if buffers.scales is not None:
            keys = fp8.decode(keys).astype(jnp.bfloat16)  # which is exact
            gap = PAGE_SIZE - self.pool.page_rows
            windows = (buffers.scales.at[stage, pl.ds(index * gap, PAGE_SIZE)] for index in range(len(next_in_stage)))
            scales = self.join([plgpu.load(each, layout=PER_KEY, optimized=False) for each in windows]).astype(
                jnp.float32
            )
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


def _key_numbers() -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (PAGE_SIZE,), 0, layout=PER_KEY)
