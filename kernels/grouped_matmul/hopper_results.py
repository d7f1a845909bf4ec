"""What the consumers of the Hopper matmul do with an item's sums.

Whole sums are stored at once. Parts of K, and a gate's two halves, first meet in global memory (which is to say in L2).
They are added in a fixed order, so a result is the same in every run.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import mosaic
from ..mosaic import WGMMA_ROWS, Index, Interpret, Ref
from .hopper_plan import STAGING_BYTES, Tiles
from .hopper_work import Form, Item, Work

# Items take turns at two buffers. A warpgroup can be only one item ahead of another, as it then waits for it.
BUFFERS = 2
FEWEST_ROWS, MOST_ROWS = 8, 32  # in a patch of 64 columns, which is what one consumer adds up at a time


class Buffers(NamedTuple):
    staging: Ref  # [consumers, rows, 64]
    block_barrier: Ref | None
    cluster_barrier: Ref | None  # for each buffer


def allocate_results(form: Form, tiles: Tiles, dtype: jnp.dtype) -> tuple[jax.ShapeDtypeStruct | None, Buffers]:
    """The parts, if there are to be any, and what is needed in shared memory."""
    parts = jax.ShapeDtypeStruct((tiles.blocks, BUFFERS, tiles.consumers, WGMMA_ROWS, tiles.rows), jnp.float32)
    staged_rows = min(tiles.rows, STAGING_BYTES // (WGMMA_ROWS * dtype.itemsize))
    buffers = Buffers(
        mosaic.result_buffer((tiles.consumers, staged_rows, WGMMA_ROWS), dtype),
        plgpu.Barrier(num_arrivals=tiles.consumers) if form.gated else None,
        mosaic.cluster_barrier(tiles.consumers, BUFFERS) if tiles.splits > 1 else None,
    )
    return parts if form.gated or tiles.splits > 1 else None, buffers


@dataclass(frozen=True)
class Results:
    work: Work
    interpret: Interpret
    out: Ref
    parts: Ref  # [blocks, buffers, consumers, 64, rows], or None
    buffers: Buffers

    @property
    def has_parts(self) -> jax.Array | bool:
        return self.work.form.gated is not None or self.work.splits > 1

    def hand_in(self, item: Item, sums: jax.Array) -> None:
        """This consumer's [64 outputs, rows]. Every consumer of every block that shares the item must then `finish`."""
        consumer = mosaic.warpgroup_index()

        def leave_part() -> None:
            target = self.parts.at[self.work.block, lax.rem(item.turn, BUFFERS), consumer, :, : sums.shape[1]]
            mosaic.store(target, sums, conflict_free=False)

        _choose(self.has_parts, leave_part, lambda: self.store(item, consumer, 0, sums))

    def finish(self, item: Item) -> None:
        _choose(self.has_parts, lambda: self.add_parts(item), lambda: None)

    def add_parts(self, item: Item) -> None:
        """The item's patches are dealt to all its consumers."""
        work, tiles, buffer = self.work, self.work.tiles, lax.rem(item.turn, BUFFERS)
        _choose(work.splits > 1, lambda: self.meet_cluster(buffer), self.meet_block)

        height = min(max(pl.next_power_of_2(tiles.rows // tiles.splits + 1) // 2, FEWEST_ROWS), MOST_ROWS)
        visit, across, split = work.visit(item), work.columns // WGMMA_ROWS, lax.rem(work.block, work.splits)
        patches = across * lax.div(visit.end - visit.first + height - 1, height)
        own, adders = mosaic.warpgroup_index() * work.splits + split, tiles.consumers * work.splits

        def total(consumer: jax.Array, rows: pl.Slice) -> jax.Array:
            """The loads are unconditional, so that all are in flight at once."""

            def part(index: int) -> jax.Array:
                source = self.parts.at[work.block - split + jnp.minimum(index, work.splits - 1), buffer, consumer]
                return plgpu.load(source.at[:, rows], layout=plgpu.Layout.WGMMA, optimized=False)

            others = (jnp.where(index < work.splits, part(index), 0.0) for index in range(1, tiles.splits))
            return sum(others, part(0))

        @pl.loop(0, lax.div(patches - own + adders - 1, adders))
        def _(turn: jax.Array) -> None:
            down, strip = mosaic.divide(turn * adders + own, across)
            rows = mosaic.aligned(down * height, height, height)
            sums = total(strip, rows)
            if work.form.gated:
                sums = work.form.gated(sums, total(strip + across, rows))
            self.store(item, strip, rows.start, sums)

    def meet_block(self) -> None:
        if self.buffers.block_barrier is not None:
            plgpu.barrier_arrive(self.buffers.block_barrier)
            plgpu.barrier_wait(self.buffers.block_barrier)

    def meet_cluster(self, buffer: jax.Array) -> None:
        """The barrier itself orders memory only within a block."""

        def fence() -> None:
            if not self.interpret:
                plgpu.inline_mgpu()(_fence_cluster)()

        assert self.buffers.cluster_barrier is not None
        fence()
        plgpu.barrier_arrive(self.buffers.cluster_barrier.at[buffer])
        plgpu.barrier_wait(self.buffers.cluster_barrier.at[buffer])
        fence()

    def store(self, item: Item, strip: jax.Array, row: Index, sums: jax.Array) -> None:
        """Transposes [64 outputs, rows] sums through shared memory, and writes the rows that the group owns."""
        form, visit, size = self.work.form, self.work.visit(item), min(self.buffers.staging.shape[1], sums.shape[1])
        staging = self.buffers.staging.at[mosaic.warpgroup_index(), :size]
        column = item.column + strip * WGMMA_ROWS + (visit.group * form.width if form.head_width else 0)
        target = self.out.at[:, pl.ds(column, WGMMA_ROWS)]
        for offset in range(0, sums.shape[1], size):
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            part = sums[:, offset : offset + size].astype(staging.dtype)
            part = plgpu.layout_cast(part, plgpu.Layout.WGMMA_TRANSPOSED)
            mosaic.store(staging.transpose((1, 0)), part, conflict_free=staging.dtype == jnp.bfloat16)
            first = visit.first + row + offset
            low, high = jnp.maximum(visit.start, first), jnp.minimum(visit.end, first + size)
            mosaic.store_rows([(staging, target)], low - first, low, jnp.maximum(high - low, 0))


def _fence_cluster(_: Any) -> None:
    mgpu.warpgroup_barrier()  # so that the thread which arrives speaks for the others' stores
    mgpu.utils.inline_ptx("fence.acq_rel.cluster;")


def _choose(condition: jax.Array | bool, then: Any, otherwise: Any) -> None:
    """Traces only one branch, if it is known which."""
    if isinstance(condition, bool):
        (then if condition else otherwise)()
    else:
        lax.cond(condition, then, otherwise)
