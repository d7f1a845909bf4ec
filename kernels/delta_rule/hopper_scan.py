"""The kernel that carries the state of each long run through its prepared chunks, which a loader brings ahead of it.

The state stays in a warpgroup's float32 accumulators. Rounded, it is also the products' left operand, so it never
passes through shared memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import mosaic
from ..mosaic import Interpret, Ref, Ring
from .chunked import CHUNK, Chunk
from .hopper_items import HALF, HALVES, Item
from .hopper_prepare import MATRIX, SHAPES, Spans
from .schedule import LEGS, Schedule

STAGES = 3


def advance_by_chunks(
    schedule: Schedule,
    spans: Spans,
    chunks: Chunk,
    out: jax.Array,
    states: Ref,
    layer: jax.Array,
    scale: float,
    interpret: Interpret,
    sms: int,
) -> jax.Array:
    """Fills in the chunks' rows of `out`. The schedule's edges count chunks."""
    blocks = min(len(schedule.sources) * out.shape[1] * HALVES, sms)
    operands = (mosaic.operand_buffer((STAGES, *shape[-2:]), jnp.float16) for shape in SHAPES[:-1])
    stages = Chunk._make([*operands, plgpu.SMEM((STAGES, *SHAPES.decays), jnp.float32)])
    results = jax.new_ref(lax.collapse(out, 1))
    mosaic.launch(
        lambda *refs: _Block(blocks, scale, *refs).run(),
        "delta_rule_scan",
        blocks,
        2,
        scratch_types=[stages, Ring.allocate(STAGES, len(stages), 1), mosaic.result_buffer((CHUNK, HALF), out.dtype)],
        interpret=interpret,
    )(schedule, spans, chunks, results, states, layer)
    return jax.freeze(results).reshape(out.shape)


@dataclass(frozen=True)
class _Block:
    blocks: int
    scale: float
    schedule: Schedule
    spans: Spans
    chunks: Chunk
    out: Ref  # [rows, heads * WIDTH]
    states: Ref
    layer: Ref
    stages: Chunk
    ring: Ring
    staging: Ref  # [CHUNK, HALF]

    def run(self) -> None:
        def consume() -> None:
            self.walk(self.carry)
            plgpu.wait_smem_to_gmem(0)

        lax.cond(mosaic.warpgroup_index() == 0, consume, lambda: self.walk(self.load))

    def walk(self, handle: Callable[[Item, jax.Array], None]) -> None:
        """Calls `handle` with each of this block's items, and what to add to a chunk to get its step in the ring."""
        heads, block = self.states.shape[2], mosaic.block_index()

        def visit(turn: jax.Array, step: jax.Array) -> jax.Array:
            item = Item.numbered(block + turn * self.blocks, heads)
            first, end = self.chunks_of(item)
            handle(item, step - first)
            return step + end - first

        turns = lax.div(self.schedule.count[0] * heads * HALVES - block + self.blocks - 1, self.blocks)
        lax.fori_loop(0, turns, visit, jnp.int32(0))

    def chunks_of(self, item: Item) -> tuple[jax.Array, jax.Array]:
        return self.schedule.edges[item.run, 0], self.schedule.edges[item.run, LEGS]

    def stage(self, index: jax.Array) -> Chunk:
        return Chunk(*(each.at[index] for each in self.stages))

    def load(self, item: Item, step_offset: jax.Array) -> None:
        @pl.loop(*self.chunks_of(item))
        def _(index: jax.Array) -> None:
            chunk, step = Chunk(*(each.at[index, item.head] for each in self.chunks)), index + step_offset
            sources = chunk._replace(updates=chunk.updates.at[item.half])
            self.ring.fill(step, list(zip(sources, self.stage(self.ring.stage(step)), strict=True)))

    def carry(self, item: Item, step_offset: jax.Array) -> None:
        def add_chunk(index: jax.Array, state: jax.Array) -> jax.Array:
            start, low, high = self.spans.window(index, self.out.shape[0])
            results, state = _meet(self.stage(self.ring.wait(index + step_offset)), state)
            self.ring.release(index + step_offset)

            results = plgpu.layout_cast((results * self.scale).astype(self.out.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            mosaic.store(self.staging.transpose((1, 0)), results, conflict_free=self.out.dtype == jnp.bfloat16)
            target = self.out.at[:, pl.ds((item.head * HALVES + item.half) * HALF, HALF)]
            mosaic.store_rows([(self.staging, target)], low, start + low, high - low)
            return state

        item.carry_state(self.schedule, self.states.at[self.layer[0]], MATRIX, add_chunk)


def _meet(chunk: Chunk, state: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The rows' results as [values, rows], and the state after them."""
    starts = plgpu.load(chunk.updates, layout=MATRIX).astype(jnp.float32), mosaic.full((HALF, CHUNK), 0, MATRIX)
    updates, results = _add_products(starts, state, [each.transpose((1, 0)) for each in (chunk.erasers, chunk.queries)])
    state *= mosaic.across(mosaic.load(chunk.decays, MATRIX.reduce(0)), state.shape, MATRIX)
    return _add_products((results, state), updates, [chunk.scores.transpose((1, 0)), chunk.keys])


def _add_products(starts: Sequence[jax.Array], left: jax.Array, rights: Sequence[Ref]) -> Any:
    """Each start + left @ its right, with one wait for all."""
    rounded = left.astype(jnp.float16)

    def accumulate(sums: Sequence[Ref]) -> None:
        for total, right in zip(sums, rights, strict=True):
            plgpu.wgmma(total, rounded, right)

    return pl.run_state(accumulate)(tuple(map(plgpu.ACC.init, starts)))
