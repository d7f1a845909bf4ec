"""Divides a step's selection evenly between the blocks.

A tile is up to TILE_ROWS tokens of one sequence. Laid end to end, the pages that all tiles see form one line, and each
block takes an equal stretch of it. So only a block's first and last tiles can be pieces, which are merged afterwards.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..batch import Batch
from ..mosaic import Index
from ..pages import PAGE_SIZE
from . import IndexHeads

TILE_ROWS = 8
HEIGHTS = (1, 2, 4, TILE_ROWS)  # a tile is scored at the first that holds its rows
PAGE_COSTS = (2, 2, 3, 6)  # at each height; estimates


class Tiles(NamedTuple):
    """[most tiles] each, or scalars for one tile."""

    first_row: jax.Array
    rows: jax.Array
    first_position: jax.Array
    slot: jax.Array
    pages: jax.Array  # of PAGE_SIZE keys, that the last row sees


class Schedule(NamedTuple):
    tiles: Tiles
    # [blocks + 1]: block b works from (cut_tiles[b], cut_pages[b]) up to (cut_tiles[b + 1], cut_pages[b + 1]).
    cut_tiles: jax.Array
    cut_pages: jax.Array
    # [blocks]: block b continues a tile with its piece number `piece[b]` of `pieces[b]`. Both are 0 if it does not.
    piece: jax.Array
    pieces: jax.Array

    def tile(self, index: jax.Array) -> Tiles:
        return Tiles(*(field[index] for field in self.tiles))


def make_schedule(batch: Batch, heads: IndexHeads, blocks: int) -> Schedule:
    tiles = _list_tiles(batch, heads.pool)
    overhead = heads.top_keys // PAGE_SIZE // 2 + 1  # of a tile's last round of choosing, in pages; an estimate
    page_costs = jnp.asarray(PAGE_COSTS)[height_index(tiles.rows)]
    costs = jnp.where(tiles.rows > 0, (tiles.pages + overhead) * page_costs, 0)
    ends = jnp.cumsum(costs)
    share = jnp.maximum(-(-ends[-1] // blocks), (overhead + 1) * page_costs.max())  # so no piece is empty
    cuts = jnp.minimum(jnp.arange(blocks + 1) * share, ends[-1])

    cut_tiles = jnp.sum((ends <= cuts[:, None]) & (costs > 0), axis=1)
    cut_pages = jnp.maximum((cuts - (ends - costs)[cut_tiles]) // page_costs[cut_tiles] - overhead, 0)

    continues = cut_pages[:-1] > 0
    same_tile = (cut_tiles[:-1, None] == cut_tiles[:-1]) & continues[:, None] & continues
    return Schedule(tiles, cut_tiles, cut_pages, jnp.tril(same_tile).sum(axis=1), same_tile.sum(axis=1) + continues)


def height_index(rows: jax.Array) -> jax.Array:
    return sum(((rows > height).astype(jnp.int32) for height in HEIGHTS[:-1]), jnp.int32(0))


def piece_slot(block: Index, is_first: jax.Array) -> jax.Array:
    """Where a block keeps a piece's best tokens: it may continue one tile and begin others, one at a time."""
    return 2 * block + jnp.where(is_first, 1, 0)


def _list_tiles(batch: Batch, pool: int) -> Tiles:
    """The list ends with at least one tile of no rows, where the last cut falls."""
    sequences = len(batch.slots)
    starts, ends = batch.query_starts[:-1], batch.query_starts[1:]
    counts = -((starts - ends) // TILE_ROWS)
    count_ends = jnp.cumsum(counts)
    index = jnp.arange(min(sequences, batch.tokens) + batch.tokens // TILE_ROWS + 1)
    sequence = jnp.minimum(jnp.sum(count_ends <= index[:, None], axis=1), sequences - 1)

    first_row = starts[sequence] + (index - (count_ends - counts)[sequence]) * TILE_ROWS
    rows = jnp.clip(ends[sequence] - first_row, 0, TILE_ROWS)
    position = batch.context_lengths[sequence] - ends[sequence] + first_row
    pages = jnp.where(rows > 0, (position + rows - 1) // (PAGE_SIZE * pool) + 1, 0)
    return Tiles(first_row, rows, position, batch.slots[sequence], pages)
