"""Paged attention for Hopper. docs/hopper.md gives the reasons for its design.

Each block walks its stretch of the schedule with four warpgroups: the loader copies pages in, the preparer turns them
into bfloat16 operands, and two consumers attend to them with 64 rows each.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import mosaic
from ..attended import Attended
from ..batch import Batch
from ..mosaic import WGMMA_ROWS, Index, Interpret, Ref, Ring
from ..pages import PAGE_SIZE, Pages
from . import Attend, Heads
from .hopper_merge import Results, as_attended, merge
from .hopper_pages import CONSUMERS, Fp8Stages, PlainStages, allocate_stages, check_types
from .hopper_schedule import Schedule, Work, list_tiles, make_schedule
from .hopper_softmax import MATRIX, SCORES, Softmax, Sums, scale_rows

TILE_ROWS = CONSUMERS * WGMMA_ROWS
PREPARER, LOADER = CONSUMERS, CONSUMERS + 1  # warpgroup indices
LOADER_REGISTERS, PREPARER_REGISTERS, CONSUMER_REGISTERS = 32, 64, 208  # for each thread; all start with 128
SLAB = 64  # columns of results in one swizzled buffer


def paged_attention(batch: Batch, heads: Heads, *, interpret: Interpret = None, sms: int = mosaic.SMS) -> Attend:
    if heads.dim not in (64, 128):
        raise NotImplementedError(f"Hopper attention takes heads of 64 or 128, not {heads.dim}.")
    group = heads.queries // heads.kv
    schedule, rows = make_schedule(list_tiles(batch, group, TILE_ROWS), heads.kv, sms), batch.tokens * group
    staging = mosaic.result_buffer((CONSUMERS, heads.dim // SLAB, WGMMA_ROWS, SLAB), jnp.bfloat16)
    sees = batch.positions() >= 0

    def by_token(rows: jax.Array) -> jax.Array:
        by_head = rows.reshape(heads.kv, batch.tokens, -1)
        return by_head.swapaxes(0, 1).reshape(batch.tokens, heads.queries, *rows.shape[2:])

    def attend(queries: jax.Array, pages: Pages, layer: jax.Array) -> Attended:
        check_types(queries, pages)
        by_head = queries.reshape(batch.tokens, heads.kv, -1).swapaxes(0, 1).reshape(heads.kv, rows, heads.dim)
        padded = jnp.pad(by_head, ((0, 0), (0, WGMMA_ROWS - 1), (0, 0)))  # a consumer always reads 64 rows
        (results,) = mosaic.launch(
            lambda *refs: _Block(heads, interpret, *refs).run(),
            "paged_attention_bf16" if pages.scales is None else "paged_attention_fp8",
            sms,
            CONSUMERS + 2,
            out_type=[Results.allocate(by_head.shape, TILE_ROWS, sms)],
            scratch_types=[stages_for(pages), staging],
            interpret=interpret,
        )(padded, pages, jnp.reshape(layer, 1), batch.page_table, schedule)
        out, log_sums = map(by_token, merge(results, schedule, interpret))
        return as_attended(out, log_sums, sees)

    return attend


def stages_for(pages: Pages) -> PlainStages | Fp8Stages:
    """They take the room that the results leave."""
    return allocate_stages(pages, mosaic.SHARED_BYTES - 2 * TILE_ROWS * pages.values.shape[-1])


@dataclass(frozen=True)
class _Block:
    heads: Heads
    interpret: Interpret
    queries: Ref  # [KV heads, padded rows, dim]
    pool: Pages
    layer: Ref  # [1]
    page_table: Ref
    schedule: Schedule
    results: Results
    stages: PlainStages | Fp8Stages
    staging: Ref  # [CONSUMERS, slabs, 64, SLAB]

    def run(self) -> None:
        def load() -> None:
            plgpu.set_max_registers(LOADER_REGISTERS, action="decrease")
            self.schedule.walk(self.load)

        def prepare() -> None:
            plgpu.set_max_registers(PREPARER_REGISTERS, action="decrease")
            self.schedule.walk(self.prepare)

        def consume() -> None:
            plgpu.set_max_registers(CONSUMER_REGISTERS, action="increase")
            self.schedule.walk(self.consume)
            plgpu.wait_smem_to_gmem(0)

        role = mosaic.warpgroup_index()
        lax.cond(role < CONSUMERS, consume, lambda: lax.cond(role == LOADER, load, prepare))

    def load(self, work: Work) -> None:
        layer = self.layer[0]

        @pl.loop(work.first_page, work.end_page)
        def _(page: jax.Array) -> None:
            place = self.page_table[work.tile.slot, page]
            self.stages.load(page + work.step_offset, self.pool, layer, place, work.head)

    def prepare(self, work: Work) -> None:
        @pl.loop(work.first_page, work.end_page)
        def _(page: jax.Array) -> None:
            self.stages.prepare(page + work.step_offset, work.tile.length - page * PAGE_SIZE, self.interpret)

    def consume(self, work: Work) -> None:
        has_rows = mosaic.warpgroup_index() * WGMMA_ROWS < work.tile.rows
        lax.cond(has_rows, lambda: self.attend(work), lambda: self.pass_on(work))

    def pass_on(self, work: Work) -> None:
        @pl.loop(work.first_step, work.end_step)
        def _(step: jax.Array) -> None:
            self.stages.ready.wait(step)
            self.stages.ready.release(step)

    def attend(self, work: Work) -> None:
        """Rows past the tile's end belong to other sequences. They touch no other row, and are not stored."""
        row = mosaic.warpgroup_index() * WGMMA_ROWS
        first_row = work.tile.first_row + row
        queries = plgpu.load(self.queries.at[work.head, pl.ds(first_row, WGMMA_ROWS)], layout=MATRIX, optimized=False)
        softmax = Softmax.of_rows(first_row, work.tile, self.heads.queries // self.heads.kv, self.heads.scale)
        consumer = _Consumer(queries, softmax, self.stages.operands, self.stages.ready, work.step_offset)
        attended, sums = consumer.run(work.first_page, work.end_page)
        self.store(work, attended, row)
        self.results.store_log_sums(work, sums.log(), row, self.interpret)

    def store(self, work: Work, attended: jax.Array, row: jax.Array) -> None:
        staging = self.staging.at[mosaic.warpgroup_index()]
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for slab in range(staging.shape[0]):
            staging[slab] = attended[:, slab * SLAB : (slab + 1) * SLAB].astype(jnp.bfloat16)

        def copy_out(target: Ref, first_row: Index) -> None:
            @pl.loop(0, staging.shape[0])
            def _(slab: jax.Array) -> None:
                copy = staging.at[slab], target.at[:, pl.ds(slab * SLAB, SLAB)]
                mosaic.store_rows([copy], 0, first_row + row, jnp.minimum(work.tile.rows - row, WGMMA_ROWS))

        self.results.store(work, copy_out)


_Carry = tuple[jax.Array, jax.Array, Sums]  # a page's scores; and, before it, the weighted sum of values and the sums


@dataclass(frozen=True)
class _Consumer:
    queries: jax.Array  # [64, dim]
    softmax: Softmax
    stages: Ref  # [stages, 2 (key, value), PAGE_SIZE, dim]
    ring: Ring
    step_offset: jax.Array

    def run(self, first: jax.Array, end: jax.Array) -> tuple[jax.Array, Sums]:
        """Attention [64, dim] over pages `first` up to `end`."""

        def score_first(scores: Ref) -> jax.Array:
            self.start_scoring(scores, first)
            return scores[...]

        carry = pl.run_scoped(score_first, plgpu.ACC(SCORES)), mosaic.full(self.queries.shape, 0, MATRIX), Sums.empty()
        mixed, sums = self.add_page(end - 1, *lax.fori_loop(first, end - 1, self.advance, carry))
        return scale_rows(mixed, 1 / sums.total), sums

    def advance(self, page: jax.Array, carry: _Carry) -> _Carry:
        """Weighs this page while the tensor cores score the next."""

        def overlap(next_scores: Ref) -> _Carry:
            self.start_scoring(next_scores, page + 1)
            mixed, sums = self.add_page(page, *carry)
            return next_scores[...], mixed, sums

        return pl.run_scoped(overlap, plgpu.ACC(SCORES))

    def start_scoring(self, scores: Ref, page: jax.Array) -> None:
        stage = self.ring.wait(page + self.step_offset)
        plgpu.wgmma(scores, self.queries, self.stages.at[stage, 0].transpose((1, 0)))

    def add_page(self, page: jax.Array, scores: jax.Array, mixed: jax.Array, sums: Sums) -> tuple[jax.Array, Sums]:
        weights, decay, sums = self.softmax.weigh(page, scores, sums)
        step = page + self.step_offset
        values = self.stages.at[self.ring.stage(step), 1]
        mixed = mosaic.multiply_add(scale_rows(mixed, decay), weights.astype(jnp.bfloat16), values)
        self.ring.release(step)
        return mixed, sums
