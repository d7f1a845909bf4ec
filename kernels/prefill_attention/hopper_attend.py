"""The kernel that attends to a window of expanded keys and values.

Each block takes items of the plan in turn. The loader copies pages in, and two consumers attend to them with 64 queries
each. An item carries on from what earlier rounds left in its piece.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import mosaic
from ..attended import Attended
from ..mosaic import WGMMA_ROWS, Interpret, Ref, Ring
from ..paged_attention.hopper_softmax import LOWEST_PEAK, MATRIX, PER_ROW, SCORES, Softmax, Sums, scale_rows
from ..pages import PAGE_SIZE
from . import ROTARY, WIDTH
from .hopper_expand import CONSUMER_REGISTERS, LOADER_REGISTERS, Window
from .hopper_plan import CONSUMERS, TILE, Plan, Sizes, Work

STAGES = 5


class Pieces(NamedTuple):
    """Each tile's attention to each part of its pages, normalised as if that were all."""

    attended: Ref  # [parts, tiles * TILE, heads * WIDTH]; it may hold anything where log_sums is LOWEST_PEAK
    log_sums: Ref  # [parts, heads, tiles * TILE], in base 2

    @classmethod
    def empty(cls, sizes: Sizes, interpret: Interpret) -> "Pieces":
        parts, rows, columns = sizes.parts, sizes.tiles * TILE, sizes.heads * WIDTH
        shape = parts, rows, columns
        attended = jnp.full(shape, jnp.nan, jnp.bfloat16) if interpret else lax.empty(shape, jnp.bfloat16)
        return cls(attended, jnp.full((parts, sizes.heads, rows), LOWEST_PEAK, jnp.float32))

    def merge(self, places: jax.Array) -> Attended:
        """Of the rows at `places`. One at -1 sees nothing."""
        rows = jnp.maximum(places, 0)
        log_sums = self.log_sums[:, :, rows].swapaxes(1, 2)
        lses = jnp.where((places >= 0)[:, None] & (log_sums > LOWEST_PEAK), log_sums * math.log(2), -jnp.inf)
        outs = self.attended[:, rows].reshape(*lses.shape, WIDTH)
        if len(outs) == 1:
            return Attended(outs[0], lses[0])
        lse = jax.nn.logsumexp(lses, axis=0)
        weighted = jnp.where(jnp.isneginf(lses)[..., None], 0, outs * jnp.exp(lses - lse)[..., None])
        return Attended(weighted.sum(0).astype(outs.dtype), lse)


def attend_to_window(
    plan: Plan, index: jax.Array, queries: jax.Array, window: Window, pieces: Pieces, scale: float, interpret: Interpret
) -> Pieces:
    """In the round of that `index`."""
    results = Pieces(*map(jax.new_ref, pieces))
    stages = (STAGES, 2, PAGE_SIZE, WIDTH), (STAGES, PAGE_SIZE, ROTARY)
    mosaic.launch(
        lambda index, *refs: _Block(scale, index[0] * plan.sizes.window, *refs).run(),
        "prefill_attention",
        plan.sizes.blocks,
        CONSUMERS + 1,
        scratch_types=[
            Window(*(mosaic.operand_buffer(shape, jnp.bfloat16) for shape in stages)),
            Ring.allocate(STAGES, 3, CONSUMERS),
        ],
        interpret=interpret,
    )(jnp.reshape(index, 1), plan, lax.collapse(queries, 1), window, results)
    return Pieces(*map(jax.freeze, results))


@dataclass(frozen=True)
class _Block:
    scale: float
    start: jax.Array  # the window's first page
    plan: Plan
    queries: Ref  # [tokens, heads * (WIDTH + ROTARY)]
    window: Window
    pieces: Pieces
    stages: Window
    ring: Ring

    def run(self) -> None:
        def load() -> None:
            plgpu.set_max_registers(LOADER_REGISTERS, action="decrease")
            self.walk(self.load)

        def consume() -> None:
            plgpu.set_max_registers(CONSUMER_REGISTERS, action="increase")
            self.walk(self.attend)

        lax.cond(mosaic.warpgroup_index() == CONSUMERS, load, consume)

    def walk(self, handle: Callable[[Work, jax.Array], None]) -> None:
        """Calls `handle` with each item that has pages, and what to add to a page to get its step in the ring."""
        block, items = mosaic.block_index(), self.plan.items_in(self.start)

        def visit(place: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            turn, step = place
            work = self.plan.work(self.plan.item_of(block, turn), self.start)
            pl.when(work.pages > 0)(lambda: handle(work, step - work.first_page))
            return turn + 1, step + work.pages

        lax.while_loop(lambda place: self.plan.item_of(block, place[0]) < items, visit, (jnp.int32(0), jnp.int32(0)))

    def load(self, work: Work, step_offset: jax.Array) -> None:
        window, stages = self.window, self.stages

        @pl.loop(work.first_page, work.end_page)
        def _(page: jax.Array) -> None:
            place, stage = page - self.start, self.ring.stage(page + step_offset)
            sides = [(window.expanded.at[place, work.head, side], stages.expanded.at[stage, side]) for side in (0, 1)]
            self.ring.fill(page + step_offset, [*sides, (window.rotary.at[place], stages.rotary.at[stage])])

    def attend(self, work: Work, step_offset: jax.Array) -> None:
        row, tiles, width = mosaic.warpgroup_index() * WGMMA_ROWS, self.plan.tiles, WIDTH + ROTARY
        own = self.queries.at[pl.ds(tiles.first_row[work.tile] + row, WGMMA_ROWS), pl.ds(work.head * width, width)]
        queries = plgpu.load(own, layout=MATRIX, optimized=False)
        seen: Ref = tiles.positions
        positions = plgpu.load(seen.at[work.tile, pl.ds(row, WGMMA_ROWS)], layout=PER_ROW, optimized=False)
        softmax = Softmax(positions, seen[work.tile, row], self.scale * math.log2(math.e))
        consumer = _Consumer(queries, softmax, self.stages, self.ring, step_offset)

        rows = pl.ds(work.tile * TILE + row, WGMMA_ROWS)
        attended = self.pieces.attended.at[work.part, rows, pl.ds(work.head * WIDTH, WIDTH)]
        log_sums = self.pieces.log_sums.at[work.part, work.head, rows]
        # With its log-sum as the peak, a normalised piece has a total of 1.
        peak = plgpu.load(log_sums, layout=PER_ROW, optimized=False)
        mixed = plgpu.load(attended, layout=MATRIX, optimized=False).astype(jnp.float32)
        mixed = jnp.where(mosaic.spread(peak, mixed.shape, MATRIX) > LOWEST_PEAK, mixed, 0)
        sums = Sums(peak, mosaic.full(peak.shape, 1, PER_ROW))
        mixed, sums = consumer.run(work.first_page, work.end_page, mixed, sums)
        mosaic.store(attended, scale_rows(mixed, 1 / sums.total).astype(jnp.bfloat16), conflict_free=False)
        mosaic.store(log_sums, sums.log(), conflict_free=False)


_Carry = tuple[jax.Array, jax.Array, Sums]  # a page's scores; and, before it, the weighted sum of values and the sums


@dataclass(frozen=True)
class _Consumer:
    queries: jax.Array  # [64, WIDTH + ROTARY]
    softmax: Softmax
    stages: Window
    ring: Ring
    step_offset: jax.Array

    def run(self, first: jax.Array, end: jax.Array, mixed: jax.Array, sums: Sums) -> tuple[jax.Array, Sums]:
        def score_first(scores: Ref) -> jax.Array:
            self.start_scoring(scores, first)
            return scores[...]

        carry = pl.run_scoped(score_first, plgpu.ACC(SCORES)), mixed, sums
        return self.add_page(end - 1, *lax.fori_loop(first, end - 1, self.advance, carry))

    def advance(self, page: jax.Array, carry: _Carry) -> _Carry:
        """Weighs this page while the tensor cores score the next."""

        def overlap(next_scores: Ref) -> _Carry:
            self.start_scoring(next_scores, page + 1)
            mixed, sums = self.add_page(page, *carry)
            return next_scores[...], mixed, sums

        return pl.run_scoped(overlap, plgpu.ACC(SCORES))

    def start_scoring(self, scores: Ref, page: jax.Array) -> None:
        stage = self.ring.wait(page + self.step_offset)
        plgpu.wgmma(scores, self.queries[:, :WIDTH], self.stages.expanded.at[stage, 0].transpose((1, 0)))
        plgpu.wgmma(scores, self.queries[:, WIDTH:], self.stages.rotary.at[stage].transpose((1, 0)))

    def add_page(self, page: jax.Array, scores: jax.Array, mixed: jax.Array, sums: Sums) -> tuple[jax.Array, Sums]:
        weights, decay, sums = self.softmax.weigh(page, scores, sums)
        step = page + self.step_offset
        values = self.stages.expanded.at[self.ring.stage(step), 1]
        mixed = mosaic.multiply_add(scale_rows(mixed, decay), weights.astype(jnp.bfloat16), values)
        self.ring.release(step)
        return mixed, sums
