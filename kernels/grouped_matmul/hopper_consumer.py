"""The warpgroups of the Hopper matmul that each dequantise and multiply 64 rows of the matrix."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import mosaic
from ..mosaic import WGMMA_ROWS, Interpret, Ref, Ring
from ..weights import COLUMNS_PER_SCALE, Format
from .hopper_fp8 import block_product
from .hopper_loader import Operands
from .hopper_results import Results
from .hopper_weights import LAYOUT, LEFT_OVER, RUN, WEIGHTS_PER_WORD, dequantise
from .hopper_work import Item, Work

WIDE_ROWS = 128  # with so many, the sums leave few registers


@dataclass(frozen=True)
class Consumer:
    work: Work
    format: Format
    interpret: Interpret
    gains: Ref | None  # this layer's, in global memory
    stages: Operands
    ring: Ring
    results: Results

    def run(self) -> None:
        def take(item: Item) -> None:
            self.work.by_height(item, self.multiply_item)
            self.results.finish(item)

        self.work.walk(take)
        plgpu.wait_smem_to_gmem(0)

    def multiply_item(self, item: Item, height: int) -> None:
        shape, steps = (WGMMA_ROWS, height), (item.first_step, item.first_step + item.steps)

        def accumulate(sums: Ref) -> jax.Array:
            pl.loop(*steps)(functools.partial(self.multiply_stage, sums))
            return sums[...] * LEFT_OVER[self.format] if self.format in LEFT_OVER else sums[...]

        if self.work.tiles.has_fp8_rows:
            sums = lax.fori_loop(*steps, self.add_fp8_stage, mosaic.full(shape, 0, plgpu.Layout.WGMMA))
        else:
            sums = pl.run_scoped(accumulate, plgpu.ACC(shape, jnp.float32))
        self.results.hand_in(item, sums if self.gains is None else sums * self.load_gains(self.gains, item, shape))

    def load_gains(self, gains: Ref, item: Item, shape: tuple[int, int]) -> jax.Array:
        half, within = mosaic.divide(mosaic.warpgroup_index() * WGMMA_ROWS, self.work.columns)
        outputs = pl.ds(half * self.work.form.width + item.column + within, WGMMA_ROWS)
        own = gains.at[self.work.visit(item).group, 0, outputs]
        return mosaic.spread(plgpu.load(own, layout=LAYOUT.reduce(1), optimized=False), shape, LAYOUT)

    def wait(self, step: jax.Array, height: int) -> Operands:
        """This consumer's part of a stage."""
        stage, first = self.ring.wait(step), mosaic.warpgroup_index() * WGMMA_ROWS
        (rows, row_scales, values, scales), (half, within) = self.stages, mosaic.divide(first, self.work.columns)
        return Operands(
            rows.at[stage, :height],
            None if row_scales is None else row_scales.at[stage, :height],
            values.at[stage, pl.ds(first, WGMMA_ROWS)],
            None if scales is None else scales.at[stage, half, :, pl.ds(within, WGMMA_ROWS)],
        )

    def add_fp8_stage(self, step: jax.Array, sums: jax.Array) -> jax.Array:
        rows, row_scales, values, scales = self.wait(step, sums.shape[1])
        assert scales is not None
        sums += block_product(rows, row_scales, values, scales.at[0], self.interpret)
        self.ring.release(step)
        return sums

    def multiply_stage(self, sums: Ref, step: jax.Array) -> None:
        rows, _, values, scales = self.wait(step, sums.shape[1])
        if scales is None:
            plgpu.wgmma(sums, values, rows.transpose((1, 0)))
        else:
            self.multiply_quantised(sums, rows, values, scales)
        plgpu.wgmma_wait(0)  # the other consumers keep the tensor cores busy meanwhile
        self.ring.release(step)

    def multiply_quantised(self, sums: Ref, rows: Ref, values: Ref, scales: Ref) -> None:
        """Dequantises 64 columns while the tensor cores multiply the 64 before them."""
        words, depth = plgpu.load(values, layout=plgpu.Layout.WGMMA), self.work.tiles.depth
        per_word, per_scale = WEIGHTS_PER_WORD[self.format], COLUMNS_PER_SCALE[self.format]
        width = min(depth, 64)
        span = min(width, max(per_scale, RUN * per_word))
        for first in range(0, depth, width):
            pieces = []
            for column in range(first, first + width, span):
                packed = words[:, column // per_word : (column + span) // per_word]
                own = [scales.at[start // per_scale] for start in range(column, column + span, per_scale)]
                pieces.append(dequantise(packed, own, self.format, self.interpret))
            plgpu.wgmma(sums, jnp.concatenate(pieces, axis=1), rows.at[:, first : first + width].transpose((1, 0)))
            # Beside the sums of 128 rows there are registers for only one set of weights.
            plgpu.wgmma_wait(1 if sums.shape[1] < WIDE_ROWS else 0)
