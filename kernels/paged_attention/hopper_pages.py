"""Brings pages into shared memory as bfloat16 operands whose unused positions are harmless."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import mosaic
from ..mosaic import FP8_GAIN, FP8_MAGNITUDE, FP8_SIGN, Interpret, Layout, Ref, Ring
from ..pages import PAGE_SIZE, Pages

CONSUMERS = 2
MOST_STAGES = 12
DECODED_STAGES = 3  # consumers hold two while the next is decoded


class PlainStages(NamedTuple):
    """Pages are used where they land."""

    operands: Ref  # [stages, 2 (key, value), PAGE_SIZE, dim]
    landed: Ring
    checked: Ref  # a barrier for each stage

    @property
    def ready(self) -> Ring:
        return Ring(self.checked, self.landed.freed)

    def load(self, step: jax.Array, pool: Pages, layer: jax.Array, page: jax.Array, head: jax.Array) -> None:
        _load_page(self.landed, step, (layer, page, head), [(pool.values, self.operands)])

    def prepare(self, step: jax.Array, used: jax.Array, interpret: Interpret) -> None:
        """Zeroes the values past the first `used`, since a weight of 0 would keep a NaN. The mask hides their keys."""
        values = self.operands.at[self.landed.wait(step), 1]

        @pl.when(used < PAGE_SIZE)
        def _() -> None:
            layout = mosaic.row_major(values.shape[1])
            positions = plgpu.broadcasted_iota(jnp.int32, values.shape, 0, layout=layout)
            values[...] = jnp.where(positions < used, plgpu.load(values, layout=layout), 0)
            plgpu.commit_smem()

        self.ready.publish(step)


class Fp8Stages(NamedTuple):
    """Pages land in one ring, and are decoded into another, once for all consumers."""

    codes: Ref  # [stages, 2 (key, value), PAGE_SIZE, dim]
    scales: Ref  # [stages, 2, PAGE_SIZE]
    landed: Ring
    operands: Ref  # [DECODED_STAGES, 2, PAGE_SIZE, dim]
    ready: Ring

    def load(self, step: jax.Array, pool: Pages, layer: jax.Array, page: jax.Array, head: jax.Array) -> None:
        _load_page(self.landed, step, (layer, page, head), [(pool.values, self.codes), (pool.scales, self.scales)])

    def prepare(self, step: jax.Array, used: jax.Array, interpret: Interpret) -> None:
        """Every code becomes a finite number, so a scale of 0 clears the positions past the first `used`."""
        source, target = self.landed.wait(step), self.ready.claim(step)
        shape = self.codes.shape[2:]
        layout = mosaic.row_major(shape[1])
        positions = plgpu.broadcasted_iota(jnp.int32, (PAGE_SIZE,), 0, layout=layout.reduce(1))
        for side in range(2):
            scales = plgpu.load(self.scales.at[source, side], layout=layout.reduce(1), optimized=False)
            codes = plgpu.load(self.codes.at[source, side], layout=layout)
            self.operands[target, side] = decode(codes, jnp.where(positions < used, scales, 0), layout, interpret)
        plgpu.commit_smem()
        self.ready.publish(step)
        self.landed.release(step)


def decode(codes: jax.Array, scales: jax.Array, layout: Layout, interpret: Interpret) -> jax.Array:
    """Rows of FP8 codes, with a scale each, as bfloat16."""
    bits = mosaic.shift_pairs(mosaic.sign_extend(codes, layout, interpret), 4, layout, interpret)
    small = lax.bitcast_convert_type(bits & (FP8_SIGN | FP8_MAGNITUDE), jnp.bfloat16)
    return small * mosaic.spread(scales * FP8_GAIN, codes.shape, layout)


def check_types(queries: jax.Array, pages: Pages) -> None:
    if queries.dtype != jnp.bfloat16:
        raise NotImplementedError(f"Hopper attention takes bfloat16 queries, not {queries.dtype}.")
    if pages.scales is None and pages.values.dtype != jnp.bfloat16:
        raise NotImplementedError(f"Hopper attention takes bfloat16 or FP8 pages, not {pages.values.dtype}.")


def allocate_stages(pages: Pages, room: int) -> PlainStages | Fp8Stages:
    """As many stages as fit in `room` bytes."""
    page = (2, PAGE_SIZE, pages.values.shape[-1])
    elements = 2 * PAGE_SIZE * page[-1]
    if pages.scales is None:
        count = min(MOST_STAGES, room // (2 * elements))
        operands = mosaic.operand_buffer((count, *page), jnp.bfloat16)
        return PlainStages(operands, Ring.allocate(count, 2, CONSUMERS), plgpu.Barrier(num_barriers=count))
    count = min(MOST_STAGES, (room - DECODED_STAGES * 2 * elements) // (elements + 4 * PAGE_SIZE))
    return Fp8Stages(
        plgpu.SMEM((count, *page), jnp.uint8),
        plgpu.SMEM((count, 2, PAGE_SIZE), jnp.bfloat16),
        Ring.allocate(count, writes=4, consumers=1),
        mosaic.operand_buffer((DECODED_STAGES, *page), jnp.bfloat16),
        Ring.allocate(DECODED_STAGES, writes=1, consumers=CONSUMERS),
    )


def _load_page(ring: Ring, step: jax.Array, where: tuple[jax.Array, ...], arrays: list[tuple[Ref, Ref]]) -> None:
    """Keys and values are copied apart: one copy of both would need six dimensions, and the TMA has five."""
    (layer, page, head), stage = where, ring.stage(step)
    copies = [(pool.at[layer, page, side, head], stages.at[stage, side]) for pool, stages in arrays for side in (0, 1)]
    ring.fill(step, copies)
