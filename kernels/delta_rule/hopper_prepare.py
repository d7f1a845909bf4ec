"""The kernel that works out what each chunk of each head does, whatever the state. All chunks go in parallel.

A pair of rows j < i needs the decay between them, which cannot be split into a factor for each row without overflow.
But if both lie in one block of 2b rows, on either side of its middle, it is the decay from j to the middle times that
from the middle to i, and neither exceeds 1. So each b from 1 to 32 is one product on the tensor cores. The same
blocks invert the triangular system by substitution: the inverse for 2b is T - T A T, with T the inverse for b and A
the pairs across the middle.

Operands are float16. With nearly parallel keys the updates nearly cancel, and bfloat16 would lose the difference.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import mosaic
from ..mosaic import Interpret, Ref, load
from . import WIDTH, Rows
from .chunked import CHUNK, FASTEST_DECAY, Chunk
from .hopper_items import HALF, HALVES, unit

BLOCKS_PER_SM = 2
MATRIX, PER_ROW = plgpu.Layout.WGMMA, plgpu.Layout.WGMMA.reduce(1)
BY_KEY = plgpu.Layout.TILED(plgpu.Tiling(((1, WIDTH), (32,), (1,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)
WIDE, SQUARE = (CHUNK, WIDTH), (CHUNK, CHUNK)
SHAPES = Chunk((HALVES, HALF, CHUNK), WIDE, WIDE, SQUARE, WIDE, (WIDTH,))
DTYPES = Chunk._make([jnp.float16] * 5 + [jnp.float32])
GAIN = 256  # lifts slow log-decays out of float16's subnormal numbers, and still has room for the fastest


class Spans(NamedTuple):
    count: Ref  # [1]
    firsts: Ref  # [chunks]: the rows of each
    ends: Ref

    def window(self, chunk: jax.Array, rows: int) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The first of CHUNK rows that hold the chunk's and end within `rows`; and the chunk's own among them."""
        first = self.firsts[chunk]
        start = jnp.minimum(first, rows - CHUNK)
        return start, first - start, self.ends[chunk] - start


class Buffers(NamedTuple):
    log_decays: Ref  # WIDE
    queries: Ref  # for which the registers have no room
    wide: Ref
    inverse: Ref  # SQUARE
    square: Ref
    wide_result: Ref
    square_result: Ref


def prepare_chunks(spans: Spans, inputs: Rows, interpret: Interpret, sms: int) -> Chunk:
    """Each part has the leading axes [chunks, heads]. Queries are not yet scaled."""
    leading = len(spans.firsts), inputs.betas.shape[1]
    blocks = min(math.prod(leading), sms * BLOCKS_PER_SM)

    def run(spans: Spans, inputs: Rows, chunks: Chunk, buffers: Buffers) -> None:
        @pl.loop(mosaic.block_index(), spans.count[0] * leading[1], step=blocks)
        def _(index: jax.Array) -> None:
            chunk, head = mosaic.divide(index, leading[1])
            start, low, high = spans.window(chunk, inputs.betas.shape[0])
            own = Rows(*(each.at[pl.ds(start, CHUNK), head] for each in inputs))
            _Head(own, low, high, buffers).prepare(Chunk(*(each.at[chunk, head] for each in chunks)))

        plgpu.wait_smem_to_gmem(0)

    shapes = WIDE, WIDE, WIDE, SQUARE, SQUARE, WIDE, SQUARE
    (chunks,) = mosaic.launch(
        run,
        "delta_rule_prepare",
        blocks,
        1,
        out_type=[Chunk(*map(jax.ShapeDtypeStruct, (leading + shape for shape in SHAPES), DTYPES))],
        scratch_types=[Buffers(*(mosaic.operand_buffer(shape, jnp.float16) for shape in shapes))],
        interpret=interpret,
    )(spans, inputs)
    return chunks


@dataclass(frozen=True)
class _Head:
    inputs: Rows  # CHUNK rows, of which only those from `low` to `high` count. The others may hold NaN.
    low: jax.Array
    high: jax.Array
    buffers: Buffers

    def prepare(self, chunk: Chunk) -> None:
        inputs, buffers, rows = self.inputs, self.buffers, _row_numbers()
        mosaic.store(chunk.decays, jnp.exp(self.read(inputs.log_decays, BY_KEY).sum(axis=0)), conflict_free=False)
        _share(buffers.log_decays, jnp.maximum(self.read(inputs.log_decays), FASTEST_DECAY) * GAIN)
        _share(buffers.queries, unit(self.read(inputs.queries), MATRIX))
        keys, betas = _half(unit(self.read(inputs.keys), MATRIX)), self.read(inputs.betas, PER_ROW)

        # Rows outside the chunk add nothing. But masks that were the same for every chunk would be kept in registers.
        first, end = jnp.minimum(rows, self.low), jnp.maximum(rows, self.high)
        self.hand_in(self.pair_rows(keys, betas), buffers.square_result, chunk.scores)
        self.hand_in(keys * self.decays(rows + 1, end), buffers.wide_result, chunk.keys)
        from_start = self.decays(first, rows + 1)
        self.hand_in(_fetch(buffers.queries) * from_start, buffers.wide_result, chunk.queries)
        _share(buffers.wide, keys * from_start * _half(mosaic.spread(-betas, WIDE, MATRIX)))
        self.hand_in(_multiply(buffers.inverse, buffers.wide), buffers.wide_result, chunk.erasers)
        _share(buffers.wide, self.read(inputs.values) * mosaic.spread(betas, WIDE, MATRIX))
        for half in range(HALVES):
            values = buffers.wide.at[:, half * HALF : (half + 1) * HALF]
            updates = _multiply(values.transpose((1, 0)), buffers.inverse.transpose((1, 0)))
            self.hand_in(updates, buffers.square_result, chunk.updates.at[half])

    def pair_rows(self, keys: jax.Array, betas: jax.Array) -> jax.Array:
        """The scores. It leaves the system's inverse in its buffer."""
        buffers, rows = self.buffers, _row_numbers()

        def double_blocks(level: jax.Array, scores: jax.Array) -> jax.Array:
            size = 1 << level
            start, is_late = rows & -size, rows & size != 0
            decays = self.decays(jnp.where(is_late, start, rows + 1), jnp.where(is_late, rows + 1, start + size))
            _share(buffers.wide, keys * decays)
            is_across, earlier = _between(rows & -(2 * size), start), buffers.wide.transpose((1, 0))
            scores += _only(is_across, _multiply(_fetch(buffers.queries) * decays, earlier))
            overlaps = _only(is_across, _multiply(buffers.wide, earlier) * mosaic.spread(-betas, SQUARE, MATRIX))
            _share(buffers.square, _multiply(overlaps, buffers.inverse))
            inverse = _fetch(buffers.inverse)
            _share(buffers.inverse, inverse + _half(_multiply(inverse, buffers.square)))
            return scores

        is_own, own = _between(rows, rows + 1), (_fetch(buffers.queries) * keys).astype(jnp.float32).sum(axis=1)
        _share(buffers.inverse, _only(is_own, mosaic.full(SQUARE, 1, MATRIX)))
        scores = _only(is_own, mosaic.spread(own, SQUARE, MATRIX))
        return lax.fori_loop(0, CHUNK.bit_length() - 1, double_blocks, scores)

    def read(self, source: Ref, layout: mosaic.Layout = MATRIX) -> jax.Array:
        rows = plgpu.broadcasted_iota(jnp.int32, source.shape, 0, layout=layout)
        return jnp.where((self.low <= rows) & (rows < self.high), load(source, layout).astype(jnp.float32), 0.0)

    def decays(self, firsts: jax.Array, ends: jax.Array) -> jax.Array:
        """For each row, the product of the decays of its own span of rows. No sum is ever taken from another."""
        spans = _only(_between(firsts, ends), mosaic.full(SQUARE, 1, MATRIX))
        return _half(jnp.exp2(_multiply(spans, self.buffers.log_decays) * (math.log2(math.e) / GAIN)))

    def hand_in(self, result: jax.Array, staging: Ref, target: Ref) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        _share(staging, result)
        plgpu.copy_smem_to_gmem(staging, target)


def _row_numbers() -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (CHUNK,), 0, layout=PER_ROW)


def _between(firsts: jax.Array, ends: jax.Array) -> jax.Array:
    """[CHUNK, CHUNK]: whether a column is in its row's span."""
    columns = plgpu.broadcasted_iota(jnp.int32, SQUARE, 1, layout=MATRIX)
    return (mosaic.spread(firsts, SQUARE, MATRIX) <= columns) & (columns < mosaic.spread(ends, SQUARE, MATRIX))


def _half(values: jax.Array) -> jax.Array:
    return values.astype(jnp.float16)


def _only(mask: jax.Array, values: jax.Array) -> jax.Array:
    return _half(jnp.where(mask, values, 0.0))


def _share(buffer: Ref, values: jax.Array) -> None:
    """For the tensor cores or the TMA to read."""
    buffer[...] = _half(values)
    plgpu.commit_smem()


def _fetch(buffer: Ref) -> jax.Array:
    return plgpu.load(buffer, layout=MATRIX)


def _multiply(left: jax.Array | Ref, right: Ref) -> jax.Array:
    return mosaic.multiply_add(mosaic.full((left.shape[0], right.shape[1]), 0, MATRIX), left, right)
