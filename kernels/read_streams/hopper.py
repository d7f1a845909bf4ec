"""Reading the streams on Hopper, in two launches. XLA would make one of each of Sinkhorn's sums.

One SM would be slow to read the whole projection. So in the first launch a block keeps a slice of it in registers, for
many tokens. In the second a block takes a token: it adds up the slices' products, and its weights are then scalars.
"""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import mosaic
from ..mosaic import Interpret, Ref, across, load
from . import Gates, Mixer, reference

SLICES, WARPS, BLOCKS_PER_SM = 32, 4, 2
STREAMS, HIDDEN_STEP, MOST_HIDDEN = 4, 1024, 4096  # what the layouts take, and the registers hold
# A warp has whole rows of a slice; and every warp has a part of each slice's in a lane.
SLICE = plgpu.Layout.TILED(plgpu.Tiling(((WARPS, 128), (4,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)
PARTS = plgpu.Layout.TILED(plgpu.Tiling(((WARPS, SLICES), (1,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)

Matrix = Sequence[Sequence[jax.Array]]


def read_streams(
    streams: jax.Array,
    gates: Gates,
    layer: jax.Array,
    mixer: Mixer,
    *,
    interpret: Interpret = None,
    sms: int = mosaic.SMS,
) -> tuple[jax.Array, jax.Array]:
    if mixer.streams != STREAMS or mixer.hidden % HIDDEN_STEP or mixer.hidden > MOST_HIDDEN:
        return reference.read_streams(streams, gates, layer, mixer)
    tokens, layer = len(streams), jnp.reshape(layer, 1)
    blocks = min(tokens, sms * BLOCKS_PER_SM)

    def run(streams: Ref, parts: Ref, scales: Ref, bases: Ref, layer: Ref, read: Ref, weights: Ref) -> None:
        @pl.loop(mosaic.block_index(), tokens, step=blocks)
        def _(token: jax.Array) -> None:
            reads, writes, *mixes = _logits(parts.at[token], scales.at[layer[0]], bases.at[layer[0]], mixer)
            terms = [(_sigmoid(x) + mixer.eps) * streams[token, index] for index, x in enumerate(reads)]
            read[token] = functools.reduce(operator.add, terms)
            for row, values in enumerate([[2 * _sigmoid(x) for x in writes], *_sinkhorn(mixes, mixer)]):
                for column, value in enumerate(values):
                    weights[token, row, column] = value

    parts = _project(lax.collapse(streams, 1), gates.projections, layer, interpret, sms)
    shapes = (tokens, mixer.hidden), (tokens, 1 + STREAMS, STREAMS)
    out_type = tuple(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
    kernel = mosaic.launch(run, "read_streams", blocks, 1, interpret=interpret, out_type=out_type)
    return kernel(streams, parts, gates.scales, gates.bases, layer)


def _project(flat: jax.Array, projections: jax.Array, layer: jax.Array, interpret: Interpret, sms: int) -> jax.Array:
    """[tokens, width + 1, SLICES]: each slice's products, and then its sum of squares."""
    (tokens, values), width = flat.shape, projections.shape[1]
    groups, size = min(tokens, -(-sms * BLOCKS_PER_SM // SLICES)), values // SLICES

    def run(flat: Ref, projections: Ref, layer: Ref, parts: Ref) -> None:
        group, own = mosaic.divide(mosaic.block_index(), SLICES)
        columns = mosaic.aligned(own * size, size, size)
        matrix = load(projections.at[layer[0], :, columns], SLICE).astype(jnp.float32)

        @pl.loop(group, tokens, step=groups)
        def _(token: jax.Array) -> None:
            row = load(flat.at[token, columns], SLICE.reduce(0))
            products, squares = (matrix * across(row, matrix.shape, SLICE)).sum(axis=1), (row * row).sum()
            mosaic.store(parts.at[token, :width, own], products, conflict_free=False)
            parts[token, width, own] = squares

    out_type = jax.ShapeDtypeStruct((tokens, width + 1, SLICES), jnp.float32)
    kernel = mosaic.launch(run, "project_streams", groups * SLICES, 1, interpret=interpret, out_type=out_type)
    return kernel(flat, projections, layer)


def _logits(parts: Ref, scales: Ref, bases: Ref, mixer: Mixer) -> Matrix:
    *products, squares = (load(parts.at[index], PARTS.reduce(0)).sum() for index in range(mixer.width + 1))
    gain = lax.rsqrt(squares / (STREAMS * mixer.hidden) + mixer.norm_eps)
    gains = [gain * scales[part].astype(jnp.float32) for part in range(3)]
    logits = [
        x * gains[min(index // STREAMS, 2)] + bases[index].astype(jnp.float32) for index, x in enumerate(products)
    ]
    return [logits[first : first + STREAMS] for first in range(0, mixer.width, STREAMS)]


def _sinkhorn(logits: Matrix, mixer: Mixer) -> Matrix:
    def by_columns(matrix: Matrix) -> Matrix:
        return _transpose(_normalise(_transpose(matrix), mixer.eps))

    peaks = [functools.reduce(jnp.maximum, row) for row in logits]
    softmax = _normalise([[jnp.exp(x - peak) for x in row] for row, peak in zip(logits, peaks, strict=True)], 0)
    first = by_columns([[x + mixer.eps for x in row] for row in softmax])
    return lax.fori_loop(1, mixer.rounds, lambda _, matrix: by_columns(_normalise(matrix, mixer.eps)), first)


def _normalise(rows: Matrix, eps: float) -> Matrix:
    gains = [1 / (functools.reduce(operator.add, row) + eps) for row in rows]
    return [[x * gain for x in row] for row, gain in zip(rows, gains, strict=True)]


def _transpose(matrix: Matrix) -> Matrix:
    return list(zip(*matrix, strict=True))


def _sigmoid(x: jax.Array) -> jax.Array:
    return 1 / (1 + jnp.exp(-x))
