"""The streams' weights for Hopper, in one launch: XLA would make one of each of Sinkhorn's sums.

A block takes a token at a time, and its weights are scalars in registers.
"""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from .. import mosaic
from ..mosaic import Interpret, Ref
from . import Mixer

BLOCKS_PER_SM = 8

Matrix = Sequence[Sequence[jax.Array]]


def stream_weights(
    products: jax.Array,
    squares: jax.Array,
    scales: jax.Array,
    bases: jax.Array,
    layer: jax.Array,
    mixer: Mixer,
    *,
    interpret: Interpret = None,
    sms: int = mosaic.SMS,
) -> jax.Array:
    tokens, count = len(products), mixer.streams
    blocks = min(tokens, sms * BLOCKS_PER_SM)

    def run(products: Ref, squares: Ref, scales: Ref, bases: Ref, layer: Ref, out: Ref) -> None:
        @pl.loop(mosaic.block_index(), tokens, step=blocks)
        def _(token: jax.Array) -> None:
            own, gain = layer[0], lax.rsqrt(squares[token] / mixer.values + mixer.norm_eps)

            def logits(row: int) -> list[jax.Array]:
                scale, columns = gain * scales[own, min(row, 2)], range(row * count, (row + 1) * count)
                return [products[token, column] * scale + bases[own, column] for column in columns]

            reads, writes, *mixes = map(logits, range(2 + count))
            reads, writes = [_sigmoid(x) + mixer.eps for x in reads], [2 * _sigmoid(x) for x in writes]
            for row, weights in enumerate([reads, writes, *_sinkhorn(mixes, mixer)]):
                for column, weight in enumerate(weights):
                    out[token, row, column] = weight

    shape = jax.ShapeDtypeStruct((tokens, 2 + count, count), jnp.float32)
    kernel = mosaic.launch(run, "stream_weights", blocks, 1, interpret=interpret, out_type=shape)
    return kernel(products, squares, scales, bases, jnp.reshape(layer, 1))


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
