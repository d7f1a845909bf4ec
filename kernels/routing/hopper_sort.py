"""A counting sort of choices by expert, in one warpgroup. It also lists the tiles that the matmuls are to visit."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import mosaic
from ..grouped_matmul import Groups
from ..grouped_matmul.hopper_visits import ROW_ALIGNMENT, Visits, most_visits, tile_rows
from ..mosaic import Interpret, Ref
from . import Tally
from .hopper_indexed import LINE, THREADS, count_at, load_at, store_at

CHUNK = 8 * THREADS  # choices in flight


def sort_by_expert(
    chosen: jax.Array, first: jax.Array, experts: int, tally: Tally | None = None, *, interpret: Interpret = None
) -> tuple[Groups, jax.Array]:
    m, padded = chosen.size, experts + -experts % THREADS
    rows = tile_rows(m, experts)

    def run(chosen: Ref, first: Ref, tally: Tally | None, *refs: Any) -> None:
        _Sorter(chosen_shape, experts, rows, interpret, chosen, first[0], tally, *refs).run()

    def integers(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.int32)

    chosen_shape = chosen.shape
    visits = Visits(integers(1), integers(4, most_visits(m, experts, rows)))
    sizes, sources, places, visits = mosaic.launch(
        run,
        "sort_by_expert",
        1,
        1,
        out_type=(integers(padded), integers(m), integers(m), visits),
        scratch_types=[plgpu.SMEM((padded,), jnp.int32), plgpu.SMEM((2 * padded,), jnp.int32)],
        interpret=interpret,
    )(chosen.ravel(), jnp.reshape(first, 1), tally and tally._replace(layer=jnp.reshape(tally.layer, 1)))
    return Groups(sizes[:experts], sources, visits), places.reshape(chosen.shape)


@dataclass(frozen=True)
class _Sorter:
    shape: tuple[int, ...]  # tokens, choices of each
    experts: int
    tile: int  # rows
    interpret: Interpret
    chosen: Ref
    first: jax.Array
    tally: Tally | None
    sizes: Ref
    sources: Ref
    places: Ref
    visits: Visits
    counters: Ref  # for each expert: how many choices it has, and later its next free row
    sums: Ref  # zeros, and then as many running sums

    def run(self) -> None:
        chunks, zeros = pl.cdiv(self.chosen.shape[0], CHUNK), _numbers(self.counters.shape[0]) * 0
        _store(self.counters, zeros)
        _store(self.sums.at[: len(zeros)], zeros)
        pl.loop(0, chunks)(self.count_chunk)
        sizes = _load(self.counters)
        ends = self.running_sums(sizes)
        _store(self.sizes, sizes)
        if self.tally:
            numbers = _numbers(len(sizes))
            places = jnp.where(numbers < self.experts, self.tally.layer[0] * self.experts + numbers, -1)
            store_at(self.tally.sizes, places, sizes, self.interpret)
        _store(self.counters, ends - sizes)
        pl.loop(0, chunks)(self.place_chunk)
        self.list_visits(ends - sizes, ends)

    def take(self, chunk: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Counts a chunk of choices. Gives their indices, and the counts that they found; -1 where there is none."""
        m = self.chosen.shape[0]
        indices = chunk * CHUNK + _numbers(min(CHUNK, m + -m % THREADS))
        indices = jnp.where(indices < m, indices, -1)
        groups = load_at(self.chosen, indices, self.interpret) - self.first
        return indices, count_at(self.counters, jnp.where(groups < self.experts, groups, -1), self.interpret)

    def count_chunk(self, chunk: jax.Array) -> None:
        self.take(chunk)

    def place_chunk(self, chunk: jax.Array) -> None:
        indices, rows = self.take(chunk)
        store_at(self.places, indices, rows, self.interpret)
        store_at(self.sources, rows, lax.div(indices, self.shape[1]), self.interpret)

    def running_sums(self, values: jax.Array) -> jax.Array:
        """Each step adds what lies twice as far back. The result also stays at the end of `sums`."""
        size = len(values)
        _store(self.sums.at[size:], values)
        for back in (1 << step for step in range((size - 1).bit_length())):
            values += _load(self.sums.at[size - back : 2 * size - back])
            _store(self.sums.at[size:], values)
        return values

    def list_visits(self, starts: jax.Array, ends: jax.Array) -> None:
        """As `hopper_visits.list_visits` does."""
        aligned = starts & -ROW_ALIGNMENT
        counts = jnp.where(ends > starts, lax.div(ends - aligned + self.tile - 1, self.tile), 0)
        earlier = self.running_sums(counts) - counts
        self.visits.total[0] = self.sums[self.sums.shape[0] - 1]

        @pl.loop(0, pl.cdiv(self.shape[0] + ROW_ALIGNMENT - 1, self.tile))  # no token chooses an expert twice
        def _(index: jax.Array) -> None:
            visits, first = jnp.where(counts > index, earlier + index, -1), aligned + index * self.tile
            fields = _numbers(len(starts)), first, jnp.maximum(first, starts), jnp.minimum(first + self.tile, ends)
            for field, values in enumerate(fields):
                store_at(self.visits.table.at[field], visits, values, self.interpret)


def _numbers(count: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (count,), 0, layout=LINE)


def _load(source: Ref) -> jax.Array:
    return plgpu.load(source, layout=LINE, optimized=False)


def _store(target: Ref, values: jax.Array) -> None:
    mosaic.store(target, values, conflict_free=False)
