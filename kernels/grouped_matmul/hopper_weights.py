"""Quantised weights in the order in which wgmma wants them, so that no thread needs another's.

wgmma gives each thread two neighbouring columns out of every 8. So 8 uint16 words hold a run of columns, and field j
of word c is column 8j + c: one shift and one mask turn a register of two words into a register of two weights.

format  values                                                  scales
fp8     [L, G, N, K/2] uint16, 2 fields of e4m3 bits            [L, G, ceil(K/128), N] bfloat16, times FP8_GAIN
int4    [L, G, N, K/4] uint16, 4 fields of the integer plus 8   [L, G, K/32, N] bfloat16

Both still split along N anywhere, and along K wherever their scales do.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import mosaic
from ..mosaic import FP8_GAIN, FP8_MAGNITUDE, FP8_SIGN, Interpret, Ref
from ..weights import COLUMNS_PER_SCALE, Format, Weights

RUN = 8  # words
WEIGHTS_PER_WORD = {"plain": 1, "fp8": 2, "int4": 4}


def arrange(weights: Weights) -> Weights:
    values, scales = weights.values, weights.scales
    if scales is None:
        return weights
    if weights.format == "int4":
        fields = jnp.stack([values & 15, values >> 4], axis=-1) ^ 8
    else:
        fields = values
        scales = (scales * FP8_GAIN).astype(jnp.bfloat16)
    count = WEIGHTS_PER_WORD[weights.format]
    fields = fields.reshape(*values.shape[:3], -1, count, RUN).astype(jnp.uint16)
    words = jnp.sum(fields << jnp.arange(0, 16, 16 // count, jnp.uint16)[:, None], axis=-2, dtype=jnp.uint16)
    return Weights(words.reshape(*values.shape[:3], -1), scales, weights.format)


def scale_rows(columns: int, format: Format) -> int:
    return 0 if format == "plain" else -(-columns // COLUMNS_PER_SCALE[format])


def dequantise(words: jax.Array, scales: Ref, format: Format, zero: jax.Array, interpret: Interpret) -> jax.Array:
    """[64, some runs] of words that share their [64] scales, as bfloat16 weights.

    `zero` is a 0 that the compiler cannot see through. It keeps a constant in a register, and so saves one instruction
    in five: ptxas would otherwise load that constant again for every pair of INT4 weights.
    """

    def shifted(bits: int) -> jax.Array:
        return mosaic.shift_pairs(words, bits, plgpu.Layout.WGMMA, interpret)

    if format == "int4":
        exponent = (zero | 0x4300).astype(jnp.uint16)  # of 128, where a bfloat16's last bit is worth 1
        fields = [_as_float(shifted(-bits) & 15 | exponent) - 136 for bits in (0, 4, 8, 12)]
    else:
        fields = [_as_float(shifted(8 - bits) & FP8_SIGN | shifted(4 - bits) & FP8_MAGNITUDE) for bits in (0, 8)]
    runs = [field[:, first : first + RUN] for first in range(0, words.shape[1], RUN) for field in fields]
    unscaled = jnp.concatenate(runs, axis=1)
    scale = plgpu.load(scales, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)
    return unscaled * mosaic.spread(scale, unscaled.shape, plgpu.Layout.WGMMA)


def _as_float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.bfloat16)
