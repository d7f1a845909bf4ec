"""Brings a sequence's pages, or 64 chosen rows at a time, into shared memory as bfloat16 operands.

Unused positions may hold NaN, which a weight of 0 would keep. So they are never read: a row in use takes their place.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import mosaic
from ..mosaic import GATHERED, PLACES, Index, Interpret, Ref, Ring
from ..paged_attention.hopper_pages import decode
from ..paged_attention.hopper_schedule import Tiles, Work
from ..pages import PAGE_SIZE, Pages
from . import LatentPages

STRIP_BYTES, STRIPS_IN_FLIGHT = 128, 3  # of each row; a strip takes 16 of a thread's registers


class Operands(NamedTuple):
    """64 rows of queries or keys."""

    halves: Ref  # [..., 2, 64, latent / 2]
    rotary: Ref | None  # [..., 64, rotary]

    def parts(self, *stage: Index) -> list[Ref]:
        halves = [self.halves.at[*stage, 0], self.halves.at[*stage, 1]]
        return halves if self.rotary is None else [self.rotary.at[*stage, :], *halves]


def split_row(latents: Ref, *rotary: Ref) -> list[Ref]:
    """In the order of `Operands.parts`."""
    half = latents.shape[1] // 2
    return [*rotary, latents.at[:, :half], latents.at[:, half:]]


class Places(Protocol):
    """A tree of arrays that says which rows of the pool a tile attends to."""

    def of_page(self, tile: Tiles, page: jax.Array) -> jax.Array:
        """[PAGE_SIZE], in the layout PLACES. All are in use, even past the tile's length."""
        ...


class PageTable(NamedTuple):
    pages: Ref  # [slots, most pages]

    def first_place(self, tile: Tiles, page: jax.Array) -> jax.Array:
        return self.pages[tile.slot, page] * PAGE_SIZE

    def of_page(self, tile: Tiles, page: jax.Array) -> jax.Array:
        offsets = plgpu.broadcasted_iota(jnp.int32, (PAGE_SIZE,), 0, layout=PLACES)
        return self.first_place(tile, page) + jnp.minimum(offsets, tile.length - 1 - page * PAGE_SIZE)


@dataclass(frozen=True)
class Loader:
    pool: LatentPages  # of [layers, places, ...]
    layer: jax.Array
    places: Places
    keys: Operands
    ring: Ring  # each part arrives by itself
    interpret: Interpret

    def load(self, work: Work) -> None:
        tile, first, end = work.tile, work.first_page, work.end_page
        if isinstance(table := self.places, PageTable) and self.pool.latents.scales is None:
            full_end = jnp.clip(lax.div(tile.length, PAGE_SIZE), first, end)
            pl.loop(first, full_end)(lambda page: self.copy(page + work.step_offset, table.first_place(tile, page)))

            @pl.when(full_end < end)
            def _() -> None:
                self.gather(work, full_end, table.of_page(tile, full_end))
        else:
            lax.fori_loop(first, end, partial(self.gather, work), self.places.of_page(tile, first))

    def sources(self, rows: pl.Slice | slice = slice(None)) -> list[Ref]:
        return split_row(*(part.values.at[self.layer, rows] for part in self.pool.parts))

    def copy(self, step: jax.Array, first_place: jax.Array) -> None:
        sources = self.sources(mosaic.aligned(first_place, PAGE_SIZE, PAGE_SIZE))
        self.ring.fill(step, list(zip(sources, self.keys.parts(self.ring.stage(step)), strict=True)))

    def gather(self, work: Work, page: jax.Array, places: jax.Array) -> jax.Array:
        """Rows pass through registers, a few strips of columns at a time: shared memory has no room to land them.

        Returns the places of the following page, whose rows and scales are on their way to L2.
        """
        step = page + work.step_offset
        latent, *rotary = (self.fetch_scales(part, places) for part in self.pool.parts)
        parts = zip(self.sources(), self.keys.parts(self.ring.stage(step)), (*rotary, latent, latent), strict=True)
        strips = [strip for part in parts for strip in _Strip(*part).cut()]

        fetched = [mosaic.gather(strip.source, places, self.interpret) for strip in strips[:STRIPS_IN_FLIGHT]]
        following = self.places.of_page(work.tile, jnp.minimum(page + 1, work.end_page - 1))
        for array in jax.tree.leaves(self.pool):
            mosaic.prefetch(array.at[self.layer], following, self.interpret)
        self.ring.claim(step)
        for index, (_, target, scales) in enumerate(strips):
            rows = fetched[index]
            target[...] = rows if scales is None else decode(rows, scales, GATHERED, self.interpret)
            if len(fetched) < len(strips):
                fetched.append(mosaic.gather(strips[len(fetched)].source, places, self.interpret))
        plgpu.commit_smem()
        for _ in self.sources():
            self.ring.publish(step)
        return following

    def fetch_scales(self, part: Pages, places: jax.Array) -> jax.Array | None:
        return None if part.scales is None else mosaic.gather(part.scales.at[self.layer], places, self.interpret)


class _Strip(NamedTuple):
    source: Ref  # [places, columns]
    target: Ref  # [PAGE_SIZE, columns]
    scales: jax.Array | None

    def cut(self) -> list["_Strip"]:
        width = min(STRIP_BYTES // self.source.dtype.itemsize, self.source.shape[1])
        cuts = (pl.ds(column, width) for column in range(0, self.source.shape[1], width))
        return [_Strip(self.source.at[:, cut], self.target.at[:, cut], self.scales) for cut in cuts]
