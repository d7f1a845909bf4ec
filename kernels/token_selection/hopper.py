"""Token selection for Hopper. docs/hopper.md gives the reasons for its design.

A block is one warpgroup, and walks its stretch of the schedule in rounds. It scores a few segments of keys into its
scratch, and then, for each query, keeps the best of those and of the best so far.

Here a page is always PAGE_SIZE keys. Where tokens are pooled, it is put together from several pages of the cache.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import mosaic
from ..batch import Batch
from ..mosaic import Interpret, Ref
from ..pages import PAGE_SIZE, Pages
from . import IndexHeads, Select, unpooling
from .hopper_best import MOST_TOP, NEW_SEGMENTS, WARPS, Selector, Tokens, load, segment_shape
from .hopper_merge import merge
from .hopper_schedule import HEIGHTS, TILE_ROWS, Schedule, Tiles, height_index, make_schedule, piece_slot
from .hopper_scores import DIM, HEADS, Buffers, Scorer, with_flat_scales

BLOCKS_PER_SM = 2  # one has the tensor cores while the other sums or chooses
POOLS = 1, 4


def token_selection(batch: Batch, heads: IndexHeads, *, interpret: Interpret = None, sms: int = mosaic.SMS) -> Select:
    if (heads.queries, heads.dim) != (HEADS, DIM):
        raise NotImplementedError(f"Hopper selection takes {HEADS} heads of {DIM}, not {heads.queries} of {heads.dim}.")
    if heads.top not in range(PAGE_SIZE, MOST_TOP + 1, PAGE_SIZE):
        raise NotImplementedError(
            f"Hopper selection keeps a multiple of {PAGE_SIZE} up to {MOST_TOP}, not {heads.top}."
        )
    if heads.pool not in POOLS:
        raise NotImplementedError(f"Hopper selection takes pools of 1 or 4 tokens, not {heads.pool}.")
    blocks, top = sms * BLOCKS_PER_SM, heads.top_keys
    schedule = make_schedule(batch, heads, blocks)

    def segments(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*shape, *segment_shape(top)), jnp.int32)

    best = segments(2 * blocks, TILE_ROWS)
    outputs = _Outputs(segments(batch.tokens), Tokens(best, best), segments(blocks, 1 + TILE_ROWS, NEW_SEGMENTS))

    def select(queries: jax.Array, weights: jax.Array, pages: Pages, layer: jax.Array) -> jax.Array:
        _check(queries, pages)
        pages = with_flat_scales(pages)
        chosen, pieces, _ = mosaic.launch(
            lambda *refs: _Block(heads, interpret, *refs).run(),
            "token_selection_bf16" if pages.scales is None else "token_selection_fp8",
            blocks,
            warpgroups=1,
            out_type=[outputs],
            scratch_types=[Buffers.allocate(pages), plgpu.SMEM((WARPS,), jnp.int32)],
            interpret=interpret,
        )(_by_head(queries), _by_head(weights), pages, jnp.reshape(layer, 1), batch.page_table, schedule)[0]
        return merge(chosen, pieces, schedule, top, interpret).reshape(batch.tokens, -1)[:, :top]

    return unpooling(select, batch, heads)


def _check(queries: jax.Array, pages: Pages) -> None:
    if queries.dtype != jnp.bfloat16:
        raise NotImplementedError(f"Hopper selection takes bfloat16 queries, not {queries.dtype}.")
    if pages.scales is None and pages.values.dtype != jnp.bfloat16:
        raise NotImplementedError(f"Hopper selection takes bfloat16 or FP8 pages, not {pages.values.dtype}.")


def _by_head(array: jax.Array) -> jax.Array:
    """[tokens, HEADS, ...] as one row for each head. A tile's copy may overhang the array, but not be larger."""
    return lax.collapse(jnp.pad(array, [(0, max(TILE_ROWS - len(array), 0)), *[(0, 0)] * (array.ndim - 1)]), 0, 2)


class _Outputs(NamedTuple):
    """Each is an array of segments."""

    chosen: Ref  # [tokens]: places
    best: Tokens  # [slots, TILE_ROWS]: so far, and in the end of each piece
    scored: Ref  # [blocks, 1 + TILE_ROWS, NEW_SEGMENTS]: scratch for one round, as `Scorer.score` gives it


class _Work(NamedTuple):
    """One tile, or a piece of it."""

    tile: Tiles
    first_page: jax.Array
    end_page: jax.Array


@dataclass(frozen=True)
class _Block:
    heads: IndexHeads
    interpret: Interpret
    queries: Ref  # [tokens * HEADS, DIM]
    weights: Ref  # [tokens * HEADS]
    pool: Pages
    layer: Ref  # [1]
    page_table: Ref
    schedule: Schedule
    outputs: _Outputs
    buffers: Buffers
    exchange: Ref

    def run(self) -> None:
        block, schedule = mosaic.block_index(), self.schedule
        first_tile, first_page = schedule.cut_tiles[block], schedule.cut_pages[block]
        last_tile, last_end = schedule.cut_tiles[block + 1], schedule.cut_pages[block + 1]

        @pl.loop(first_tile, last_tile + jnp.minimum(last_end, 1))
        def _(index: jax.Array) -> None:
            tile = schedule.tile(index)
            first = jnp.where(index == first_tile, first_page, 0)
            self.select(_Work(tile, first, jnp.where(index == last_tile, last_end, tile.pages)))

    def select(self, work: _Work) -> None:
        """Rows past the tile's end belong to other sequences. They may be scored, but nothing is chosen for them."""
        tile, round_pages = work.tile, math.prod(self.outputs.scored.shape[2:]) // PAGE_SIZE
        scorer = Scorer(self.buffers, self.pool, self.layer[0], self.page_table.at[tile.slot], work.end_page)
        heads = pl.ds(tile.first_row * HEADS, TILE_ROWS * HEADS)
        scorer.start(self.queries.at[heads], self.weights.at[heads], work.first_page)

        @pl.loop(work.first_page, work.end_page, step=round_pages)
        def _(first: jax.Array) -> None:
            end = jnp.minimum(first + round_pages, work.end_page)
            scorings = [functools.partial(self.score, scorer, first, end, height) for height in HEIGHTS]
            lax.switch(height_index(tile.rows), scorings)
            pl.loop(0, tile.rows)(functools.partial(self.choose, work, first, end))

    def score(self, scorer: Scorer, first: jax.Array, end: jax.Array, rows: int) -> None:
        @pl.loop(first, end)
        def _(page: jax.Array) -> None:
            line, column = mosaic.divide((page - first) * PAGE_SIZE, self.outputs.scored.shape[-1])
            where = mosaic.block_index(), pl.ds(0, 1 + rows), *mosaic.divide(line, WARPS), pl.ds(column, PAGE_SIZE)
            mosaic.store(self.outputs.scored.at[where], scorer.score(page, rows), conflict_free=False)

    def choose(self, work: _Work, first: jax.Array, end: jax.Array, row: jax.Array) -> None:
        # Without the barrier, addresses would stay in registers from row to row, and the kernel would spill.
        tile, block = work.tile, lax.optimization_barrier(mosaic.block_index())
        best = self.outputs.best.at(piece_slot(block, work.first_page == 0), row)
        scored = Tokens(self.outputs.scored.at[block, 1 + row], self.outputs.scored.at[block, 0])
        # This hides later tokens, unused positions and whatever an earlier round left.
        complete = lax.div(tile.first_position + row + 1, self.heads.pool)
        visible = jnp.minimum(complete, end * PAGE_SIZE) - first * PAGE_SIZE
        new = [(scored.at(index), visible - index * math.prod(best.scores.shape)) for index in range(NEW_SEGMENTS)]
        earlier = best, jnp.where(first == work.first_page, 0, self.heads.top_keys)
        Selector(self.heads.top_keys, self.exchange, self.interpret).keep_best([earlier, *new], best)

        @pl.when(end - work.first_page == tile.pages)
        def _() -> None:
            mosaic.store(self.outputs.chosen.at[tile.first_row + row], load(best.places), conflict_free=False)
