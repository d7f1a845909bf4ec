"""Grouped matmul for Hopper, in one launch. docs/hopper.md gives the reasons for its design.

It computes the transposed product, weights times rows. Each block stays on its SM and takes work items in turn: one
warpgroup loads tiles into a ring of stages, and the others consume them.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from .. import mosaic
from ..mosaic import WGMMA_ROWS, Interpret, Ref, Ring
from ..weights import Format, Weights
from . import Groups, unfused
from .activation import Activation
from .hopper_consumer import Consumer
from .hopper_fp8 import quantise_rows
from .hopper_gather import GATHERED_COLUMNS, GATHERED_ROWS
from .hopper_loader import Loader, Operands, allocate_stages
from .hopper_plan import FP8_CONSUMERS, MOST_CONSUMERS, Tiles, choose_tiles
from .hopper_results import Buffers, Results, allocate_results
from .hopper_visits import ROW_ALIGNMENT, DenseVisits, Visits, list_visits, tile_rows
from .hopper_weights import BYTE_SCALES, WEIGHTS_PER_WORD
from .hopper_work import Form, Work

TRADING_ROWS = 64  # with tiles of so many, consumers take registers from the loader, or some would spill
LOADER_REGISTERS = 32  # for each thread. Five warpgroups start with 96, and three with 168.
CONSUMER_REGISTERS = {(MOST_CONSUMERS, False): 112, (FP8_CONSUMERS, True): 232}  # by their number, and has_fp8_rows


def grouped_matmul(
    rows: jax.Array,
    weights: Weights,
    layer: jax.Array,
    groups: Groups | jax.Array,
    out_dtype: DTypeLike,
    *,
    gated: Activation | None = None,
    interpret: Interpret = None,
    sms: int = mosaic.SMS,
    tiles: Tiles | None = None,
) -> jax.Array:
    """Takes weights from `hopper_weights.arrange`. `tiles` overrides the choice made for a GPU with `sms` SMs."""
    by_head, (count, n) = rows.ndim == 3, weights.values.shape[1:3]
    # A copy starts at a multiple of 16 bytes, and these scales take one for each output.
    is_misaligned = gated and weights.format in BYTE_SCALES and n % 32
    if is_misaligned or (by_head and (gated or rows.shape[2] % WGMMA_ROWS or n % WGMMA_ROWS)):
        multiply = functools.partial(grouped_matmul, interpret=interpret, sms=sms)
        return unfused.grouped_matmul(multiply, rows, weights, layer, groups, out_dtype, gated=gated)

    k = weights.values.shape[3] if by_head else rows.shape[1]
    form = Form(count, n, k, gated, head_width=rows.shape[2] if by_head else 0)
    _check(form, rows, weights)
    sizes, sources, visits = groups if isinstance(groups, Groups) else Groups(groups)
    m = len(rows if sources is None else sources)
    tiles = tiles or choose_tiles(m, k, weights, sms, gated=bool(gated), by_head=by_head)
    if by_head or count == 1:
        visits = DenseVisits(sizes)
    elif visits is None or tiles.rows != tile_rows(m, count):
        visits = list_visits(sizes, m, tiles.rows)

    rows, row_scales, sources = _prepare_rows(rows.reshape(len(rows), -1), sources, tiles)
    stored = jnp.dtype(jnp.bfloat16 if out_dtype == jnp.bfloat16 else jnp.float32)
    shape = (m, count, form.width) if by_head else (m, form.width)
    parts, buffers = allocate_results(form, tiles, stored)
    out, _ = mosaic.launch(
        functools.partial(_kernel, form, tiles, weights.format, interpret),
        f"{'gated' if gated else 'grouped'}_matmul_{weights.format}_{tiles.rows}x{tiles.outputs}x{tiles.depth}",
        tiles.blocks,
        tiles.consumers + 1,
        cluster=tiles.splits,
        out_type=(jax.ShapeDtypeStruct((m, count * form.width if by_head else form.width), stored), parts),
        scratch_types=[*allocate_stages(form, tiles, weights), buffers],
        interpret=interpret,
    )(jnp.reshape(layer, 1), visits, sources, Operands(rows, row_scales, weights.values, weights.scales), weights.gains)
    return out.reshape(shape).astype(out_dtype)


def _check(form: Form, rows: jax.Array, weights: Weights) -> None:
    k, n = form.k, form.n
    if rows.dtype != jnp.bfloat16:
        raise NotImplementedError(f"The Hopper matmul takes bfloat16 rows, not {rows.dtype}.")
    if weights.format == "plain" and weights.values.dtype != jnp.bfloat16:
        raise NotImplementedError(f"The Hopper matmul takes plain weights in bfloat16, not {weights.values.dtype}.")
    if k % 32 or n % 16:
        raise NotImplementedError(f"The Hopper matmul needs K in multiples of 32 and N of 16, not K={k} and N={n}.")
    if weights.values.shape[3] * WEIGHTS_PER_WORD[weights.format] != k:
        raise ValueError(f"Rows of {k} columns do not fit {weights.values.shape} weights. Were these arranged?")


def _prepare_rows(
    rows: jax.Array, sources: jax.Array | None, tiles: Tiles
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    """The rows, their scales, and the sources that are left for the kernel to gather."""
    rows, scales = quantise_rows(rows) if tiles.has_fp8_rows else (rows, None)
    if sources is not None:
        if scales is None and tiles.rows >= GATHERED_ROWS and tiles.depth % GATHERED_COLUMNS == 0:
            return rows, None, sources
        rows, scales = rows[sources], None if scales is None else scales[:, sources]
    padding = 0, -len(rows) % ROW_ALIGNMENT
    return jnp.pad(rows, (padding, (0, 0))), None if scales is None else jnp.pad(scales, ((0, 0), padding)), None


def _kernel(
    form: Form,
    tiles: Tiles,
    format: Format,
    interpret: Interpret,
    layer: Ref,
    visits: Visits | DenseVisits,
    sources: Ref | None,
    inputs: Operands,
    gains: Ref | None,
    out: Ref,
    parts: Ref | None,
    stages: Operands,
    ring: Ring,
    buffers: Buffers,
) -> None:
    work = Work.of(form, tiles, visits)
    registers = tiles.rows >= TRADING_ROWS and CONSUMER_REGISTERS.get((tiles.consumers, tiles.has_fp8_rows))

    def load() -> None:
        if registers:
            plgpu.set_max_registers(LOADER_REGISTERS, action="decrease")
        Loader(work, format, interpret, layer[0], sources, inputs, stages, ring).run()

    def consume() -> None:
        if registers:
            plgpu.set_max_registers(registers, action="increase")
        results, own_gains = (
            Results(work, interpret, out, parts, buffers),
            None if gains is None else gains.at[layer[0]],
        )
        Consumer(work, format, interpret, own_gains, stages, ring, results).run()

    lax.cond(mosaic.warpgroup_index() == tiles.consumers, load, consume)
