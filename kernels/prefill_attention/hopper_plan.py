"""Chooses the sequences that gain from expanding, and lists their work once per step.

The pages of the chosen sequences, laid end to end, form a line. Its keys and values are expanded a window at a time,
and each such round is followed by attention to that window. Pages and positions below count along the line.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from .. import mosaic
from ..batch import Batch
from ..deal import Deal
from ..mosaic import WGMMA_ROWS, Index
from ..pages import PAGE_SIZE
from . import ExpandedHeads

CONSUMERS = 2  # warpgroups. Each expands one page, or attends with 64 queries.
TILE = CONSUMERS * WGMMA_ROWS  # queries of one head; also the shortest chunk that is taken

# Estimates, not measurements.
ITEMS_PER_BLOCK, MOST_PARTS = 4, 8  # a bucket with fewer items cuts each tile's pages into parts
LEAST_ROUNDS = 4  # so that several long contexts fit in the line; an unused round costs two empty launches
LEAST_SHARE = 4  # pages in a part
HEADS_AT_ONCE = 8  # blocks that run together work on so few heads that L2 has most of the keys that they ask for


@dataclass(frozen=True)
class Sizes:
    heads: int
    tiles: int  # the most that there can be
    parts: int
    window: int  # pages
    rounds: int
    blocks: int

    @classmethod
    def of(cls, batch: Batch, heads: ExpandedHeads, blocks: int, window_bytes: int) -> "Sizes":
        """The line has room at least for the longest context that the page table allows."""
        full_tiles, longest = batch.tokens // TILE, pl.cdiv(batch.page_table.shape[1], heads.ways)
        sequences = min(len(batch.slots), full_tiles)
        room = window_bytes // (PAGE_SIZE * heads.expanded_bytes)
        window = pl.cdiv(min(room, sequences * longest), CONSUMERS) * CONSUMERS
        parts = min(max(ITEMS_PER_BLOCK * blocks // (full_tiles * heads.queries), 1), MOST_PARTS)
        rounds = max(pl.cdiv(longest, window), min(pl.cdiv(sequences * longest, window), LEAST_ROUNDS))
        return cls(heads.queries, full_tiles + sequences, parts, window, rounds, blocks)


class Line(NamedTuple):
    """[rounds * window] each."""

    pool_pages: jax.Array
    used: jax.Array  # positions; 0 or fewer past the line's end


class Tiles(NamedTuple):
    """[most tiles] each, longest first."""

    first_row: jax.Array
    first_page: jax.Array  # of the sequence
    positions: jax.Array  # [most tiles, TILE]: of the last key that each row sees


class Work(NamedTuple):
    """One part of what a tile of one head sees of a window."""

    tile: jax.Array
    head: jax.Array
    part: jax.Array
    first_page: jax.Array
    end_page: jax.Array

    @property
    def pages(self) -> jax.Array:
        return jnp.maximum(self.end_page - self.first_page, 0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Plan:
    """Inside a kernel, the arrays are references."""

    line: Line
    tiles: Tiles
    counts: jax.Array  # [2]: of the line's pages, and of the tiles
    sizes: Sizes = field(metadata={"static": True})

    def pairs_in(self, start: Index) -> jax.Array:
        """How many pairs of pages are in use, of the window that begins at page `start`."""
        return lax.div(jnp.clip(self.counts[0] - start, 0, self.sizes.window) + CONSUMERS - 1, CONSUMERS)

    def items_in(self, start: Index) -> jax.Array:
        return self.counts[1] * (self.sizes.heads * self.sizes.parts) * jnp.minimum(self.pairs_in(start), 1)

    def item_of(self, block: Index, turn: Index) -> jax.Array:
        """Items get shorter along the list, so every other turn deals them out backwards."""
        blocks = self.sizes.blocks
        return turn * blocks + block + lax.rem(turn, 2) * (blocks - 1 - 2 * block)

    def work(self, item: Index, start: Index) -> Work:
        sizes, together = self.sizes, math.gcd(self.sizes.heads, HEADS_AT_ONCE)
        rest, head = mosaic.divide(item, together)
        rest, part = mosaic.divide(rest, sizes.parts)
        group, tile = mosaic.divide(rest, self.counts[1])
        first = jnp.maximum(self.tiles.first_page[tile], start)
        end = jnp.minimum(lax.div(self.tiles.positions[tile, TILE - 1] + PAGE_SIZE, PAGE_SIZE), start + sizes.window)
        share = jnp.maximum(lax.div(end - first + sizes.parts - 1, sizes.parts), LEAST_SHARE)
        first += part * share
        return Work(tile, group * together + head, part, first, jnp.minimum(first + share, end))


def choose_sequences(batch: Batch, heads: ExpandedHeads, sizes: Sizes, deal: Deal) -> jax.Array:
    """[S]: those that take fewer multiply-adds expanded than absorbed, for as long as the line has room."""
    new, lengths = (each.astype(jnp.float32) for each in (jnp.diff(batch.query_starts), batch.context_lengths))
    held, seen = lengths / deal.ways, (lengths - new / 2) / deal.ways  # by the average device, and query
    absorbed = new * (seen * heads.absorbed_pair_cost + heads.expansion_cost)
    attention = jnp.ceil(new / TILE) * TILE * (seen + TILE / 2) * heads.pair_cost
    expanded = attention + held * heads.expansion_cost
    gains = (new >= TILE) & (lengths >= new) & (expanded < absorbed)
    # An item stays on one SM. If it outlasts all the other work, the SMs that idle meanwhile count against it.
    longest_item = TILE * held / sizes.parts * heads.pair_cost * sizes.blocks / sizes.heads
    gains &= expanded + longest_item - jnp.sum(attention * gains) < absorbed
    return gains & (jnp.cumsum(_pages(batch, gains, deal)) <= sizes.rounds * sizes.window)


def make_plan(batch: Batch, taken: jax.Array, sizes: Sizes, deal: Deal) -> tuple[Plan, jax.Array]:
    """Also gives, for each of the batch's rows, its place among the tiles' rows, or -1."""
    pages, starts, ends = _pages(batch, taken, deal), batch.query_starts[:-1], batch.query_starts[1:]
    sequence, page = _owners(pages, sizes.rounds * sizes.window)
    pool_pages = deal.table(batch.page_table).at[batch.slots[sequence], page].get(mode="clip")
    line = Line(pool_pages, (deal.count(batch.context_lengths) * taken)[sequence] - page * PAGE_SIZE)

    # Tiles are counted back from a chunk's end, and the one at its start overlaps the next. So all are full.
    counts, first_pages = -((starts - ends) // TILE) * taken, jnp.cumsum(pages) - pages
    sequence, back = _owners(counts, sizes.tiles)
    first_row = jnp.maximum(ends[sequence] - (back + 1) * TILE, starts[sequence])
    position = (batch.context_lengths - ends)[sequence] + first_row
    order = jnp.argsort(jnp.where(back < counts[sequence], -position, 1))
    seen = deal.count(position[:, None] + jnp.arange(TILE) + 1)
    tiles = Tiles(first_row, first_pages[sequence], first_pages[sequence, None] * PAGE_SIZE + seen - 1)

    rows, owner = jnp.arange(batch.tokens), batch.sequence_of_rows()
    tile = jnp.clip((jnp.cumsum(counts) - counts)[owner] + (ends[owner] - 1 - rows) // TILE, 0, sizes.tiles - 1)
    ranks = jnp.zeros_like(order).at[order].set(jnp.arange(sizes.tiles))
    places = jnp.where(taken[owner] & (rows < ends[-1]), ranks[tile] * TILE + rows - first_row[tile], -1)
    totals = jnp.stack([pages.sum(), counts.sum()])
    return Plan(line, Tiles(*(column[order] for column in tiles)), totals, sizes), places


def _pages(batch: Batch, taken: jax.Array, deal: Deal) -> jax.Array:
    return -(-deal.count(batch.context_lengths) // PAGE_SIZE) * taken


def _owners(counts: jax.Array, total: int) -> tuple[jax.Array, jax.Array]:
    """Sequence s owns the next counts[s] of `total` things, and the last any left over. Whose is each, and which?"""
    ends, index = jnp.cumsum(counts), jnp.arange(total)
    sequence = jnp.sum(ends[:-1] <= index[:, None], axis=1)
    return sequence, index - (ends - counts)[sequence]
