"""The warpgroup of the Hopper matmul that copies rows and weights into a ring of stages."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import mosaic
from ..mosaic import PLACES, Interpret, Ref, Ring
from ..weights import COLUMNS_PER_SCALE, Format, Weights
from . import hopper_gather
from .hopper_gather import GATHERED_ROWS
from .hopper_plan import Tiles
from .hopper_weights import WEIGHTS_PER_WORD, scale_rows
from .hopper_work import Form, Item, Work


class Operands(NamedTuple):
    """Whole arrays in global memory, or a tile of each for every stage in shared memory."""

    rows: Ref
    row_scales: Ref | None
    values: Ref
    scales: Ref | None


def allocate_stages(form: Form, tiles: Tiles, weights: Weights) -> tuple[Operands, Ring]:
    words = tiles.depth // WEIGHTS_PER_WORD[weights.format]
    row_type = jnp.float8_e4m3fn if tiles.has_fp8_rows else jnp.bfloat16
    scales = tiles.stages, form.halves, scale_rows(tiles.depth, weights.format), tiles.outputs // form.halves
    stages = Operands(
        mosaic.operand_buffer((tiles.stages, tiles.rows, tiles.depth), row_type),
        plgpu.SMEM((tiles.stages, tiles.rows), jnp.float32) if tiles.has_fp8_rows else None,
        mosaic.operand_buffer((tiles.stages, tiles.outputs, words), weights.values.dtype),
        None if weights.scales is None else plgpu.SMEM(scales, weights.scales.dtype),
    )
    writes = 1 + tiles.has_fp8_rows + form.halves * (1 + (weights.scales is not None))
    return stages, Ring.allocate(tiles.stages, writes, tiles.consumers)


@dataclass(frozen=True)
class Loader:
    work: Work
    format: Format
    interpret: Interpret
    layer: jax.Array
    sources: Ref | None  # if the rows are to be gathered
    inputs: Operands
    stages: Operands
    ring: Ring

    def run(self) -> None:
        if self.sources is None:
            self.work.walk(lambda item: self.work.by_height(item, self.copy_item))
        else:
            self.publish_before(self.work.walk(self.gather_item), in_flight=0)

    def copy_item(self, item: Item, height: int) -> None:
        inputs, stages, visit, depth = self.inputs, self.stages, self.work.visit(item), self.work.tiles.depth
        rows = pl.ds(visit.first, height)

        @pl.loop(0, item.steps)
        def _(index: jax.Array) -> None:
            stage, tile = self.ring.stage(item.first_step + index), item.first_tile + index
            columns = pl.ds(visit.group * self.work.form.head_width + tile * depth, depth)
            copies = self.weight_copies(item, visit.group, tile, stage)
            copies.append((inputs.rows.at[rows, columns], stages.rows.at[stage, :height]))
            if inputs.row_scales is not None and stages.row_scales is not None:
                copies.append((inputs.row_scales.at[tile, rows], stages.row_scales.at[stage, :height]))
            self.ring.fill(item.first_step + index, copies)

    def gather_item(self, item: Item) -> None:
        visit, depth = self.work.visit(item), self.work.tiles.depth

        @pl.loop(0, item.steps)
        def _(index: jax.Array) -> None:
            step, tile = item.first_step + index, item.first_tile + index
            stage = self.ring.stage(step)
            self.ring.fill(step, self.weight_copies(item, visit.group, tile, stage))

            @pl.loop(0, lax.div(visit.end - visit.first + GATHERED_ROWS - 1, GATHERED_ROWS))
            def _(band: jax.Array) -> None:
                rows = plgpu.broadcasted_iota(jnp.int32, (GATHERED_ROWS,), 0, layout=PLACES)
                rows = jnp.minimum(rows + (visit.first + band * GATHERED_ROWS), visit.end - 1)
                places = mosaic.gather(self.sources, rows, self.interpret)
                target = self.stages.rows.at[stage, mosaic.aligned(band * GATHERED_ROWS, GATHERED_ROWS, GATHERED_ROWS)]
                hopper_gather.start(self.inputs.rows.at[:, pl.ds(tile * depth, depth)], places, target, self.interpret)

            self.publish_before(step, in_flight=1)

    def publish_before(self, step: jax.Array, in_flight: int) -> None:
        """A stage is handed on a step late, so that the next one's rows are on their way during the wait."""
        hopper_gather.wait(in_flight, self.interpret)
        pl.when(step > 0)(lambda: self.ring.publish(step - 1))

    def weight_copies(self, item: Item, group: Any, tile: jax.Array, stage: jax.Array) -> list[tuple[Ref, Ref]]:
        inputs, stages, form, count = self.inputs, self.stages, self.work.form, self.work.columns
        words, copies = stages.values.shape[2], []
        for half in range(form.halves):
            outputs = pl.ds(half * form.width + item.column, count)
            values = inputs.values.at[self.layer, group, outputs, pl.ds(tile * words, words)]
            copies.append((values, stages.values.at[stage, pl.ds(half * count, count)]))
            if inputs.scales is not None and stages.scales is not None:
                first = lax.div(tile * self.work.tiles.depth, COLUMNS_PER_SCALE[self.format])
                scales = inputs.scales.at[self.layer, group, pl.ds(first, stages.scales.shape[2]), outputs]
                copies.append((scales, stages.scales.at[stage, half]))
        return copies
