"""Quantised weights in the order in which wgmma wants them, so that no thread needs another's.

wgmma gives each thread two neighbouring columns out of every 8. So 8 uint16 words hold a run of columns, and field j
of word c is column 8j + c: masks and shifts turn a register of two words into a register of two weights.

format  values                                                  scales
fp8     [L, G, N, K/2] uint16, 2 fields of e4m3 bits            [L, G, ceil(K/128), N] bfloat16, times FP8_GAIN
int4    [L, G, N, K/4] uint16, 4 fields of the integer plus 8   [L, G, K/32, N] bfloat16
mxfp4   [L, G, N, K/4] uint16, 4 fields at E2M1_PLACES          [L, G, K/32, N] uint8, e8m0, times 2^MXFP4_SHIFT
nvfp4   [L, G, N, K/4] uint16, 4 fields at E2M1_PLACES          [L, G, K/16, N] uint8, e5m3, times 2^NVFP4_SHIFT

All still split along N anywhere, and along K wherever their scales do. NVFP4's gains are padded along N.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import fp8, mosaic
from ..mosaic import BYTE_GAIN, FP8_GAIN, FP8_MAGNITUDE, FP8_SIGN, Interpret, Ref
from ..weights import COLUMNS_PER_SCALE, FOUR_BITS, NVFP4_GROUP, Format, Weights

RUN = 8  # words
WEIGHTS_PER_WORD = {"plain": 1, "fp8": 2} | dict.fromkeys(FOUR_BITS, 4)
BYTE_SCALES = "mxfp4", "nvfp4"
MOST_OUTPUTS = 256  # of an item, whose gains are read even past N

# An e2m1 number with its sign and its other three bits in these places is a bfloat16 that is 2^126 times too small.
E2M1_SIGN, E2M1_MAGNITUDE, E2M1_SHIFT = 0x8000, 0x01C0, 126
# Each field's sign bit, and the lowest of its other three. The first two fields move as a whole, if at all.
E2M1_PLACES = (15, 6), (12, 3), (13, 0), (14, 9)
# An NVFP4 scale, so enlarged, is a normal bfloat16 that begins with these four bits and ends in four zeros.
MXFP4_SHIFT, NVFP4_SHIFT, NVFP4_START = 120, 119, 0x7000

# By which sums are too small, once a scale has taken as much as bfloat16 can hold.
LEFT_OVER = {
    "int4": BYTE_GAIN / FP8_GAIN,
    "mxfp4": 2.0 ** (E2M1_SHIFT - MXFP4_SHIFT),
    "nvfp4": 2.0 ** (E2M1_SHIFT - NVFP4_SHIFT),
}
LAYOUT = plgpu.Layout.WGMMA


def arrange(weights: Weights) -> Weights:
    values, scales, gains, format = weights.values, weights.scales, weights.gains, weights.format
    if scales is None:
        return weights
    if format == "fp8":
        fields, scales = values, (scales * FP8_GAIN).astype(jnp.bfloat16)
    else:
        fields = jnp.stack([values & 15, values >> 4], axis=-1).reshape(*values.shape[:3], -1)
    if format == "int4":
        fields ^= 8
    elif format == "mxfp4":
        scales = jnp.minimum(scales, 255 - MXFP4_SHIFT) + MXFP4_SHIFT  # one that is too large becomes infinite
    elif gains is not None:
        fields, scales = _arrange_nvfp4(fields, fp8.decode(scales))
        gains = jnp.pad(gains, [(0, 0)] * 3 + [(0, MOST_OUTPUTS)])

    count = WEIGHTS_PER_WORD[format]
    fields = fields.reshape(*values.shape[:3], -1, count, RUN).astype(jnp.uint16)
    if format in ("fp8", "int4"):
        fields <<= jnp.arange(0, 16, 16 // count, jnp.uint16)[:, None]
    else:
        signs, magnitudes = jnp.asarray(E2M1_PLACES, jnp.uint16).T[..., None]
        fields = fields >> 3 << signs | (fields & 7) << magnitudes
    return Weights(fields.sum(axis=-2, dtype=jnp.uint16).reshape(*values.shape[:3], -1), scales, format, gains)


def _arrange_nvfp4(codes: jax.Array, scales: jax.Array) -> tuple[jax.Array, jax.Array]:
    """An arranged scale is positive, so one that is not changes its codes instead."""
    by_column = scales.mT.repeat(NVFP4_GROUP, axis=-1)
    codes = jnp.where(by_column == 0, 0, jnp.where(by_column < 0, codes ^ 8, codes))
    bits = lax.bitcast_convert_type((scales * 2.0**NVFP4_SHIFT).astype(jnp.bfloat16), jnp.uint16)
    return codes, (bits >> 4).astype(jnp.uint8)


def scale_rows(columns: int, format: Format) -> int:
    """Of a stage. A copy is a multiple of 128 bytes, which one row of single bytes may not fill."""
    return 0 if format == "plain" else max(-(-columns // COLUMNS_PER_SCALE[format]), 1 + (format in BYTE_SCALES))


def dequantise(words: jax.Array, scales: list[Ref], format: Format, interpret: Interpret) -> jax.Array:
    """[64, some runs] of words as bfloat16 weights that lack their LEFT_OVER. Only NVFP4 has two [64] scales."""
    scale, *others = (plgpu.load(each, layout=LAYOUT.reduce(1), optimized=False) for each in scales)

    def shifted(bits: int) -> jax.Array:
        return mosaic.shift_pairs(words, bits, LAYOUT, interpret)

    def by_row(values: jax.Array) -> jax.Array:
        return mosaic.spread(values, words.shape, LAYOUT)

    if format == "int4":
        # Neither nibble of a low byte need move: a mask leaves it, or 16 times it, and one multiply-add does the rest.
        unit, offset = BYTE_GAIN / LEFT_OVER[format], by_row(scale * (-8 / LEFT_OVER[format]))
        nibbles = (0x0F, by_row(scale * unit)), (0xF0, by_row(scale * (unit / 16)))
        fields = [
            mosaic.scale_bytes(octets & mask, factor, offset, LAYOUT, interpret)
            for octets in (words, shifted(-8))
            for mask, factor in nibbles
        ]
    elif format == "fp8":
        codes = (shifted(8 - bits) & FP8_SIGN | shifted(4 - bits) & FP8_MAGNITUDE for bits in (0, 8))
        fields = [lax.bitcast_convert_type(bits, jnp.bfloat16) * by_row(scale) for bits in codes]
    elif format == "mxfp4":
        fields = _scale_e2m1(shifted, [by_row(scale.astype(jnp.uint16) << 7)] * 4, interpret)
    else:
        low, high = (by_row((each.astype(jnp.uint16) << 4) + NVFP4_START) for each in (scale, *others))
        fields = _scale_e2m1(shifted, [low, low, high, high], interpret)
    runs = [field[:, first : first + RUN] for first in range(0, words.shape[1], RUN) for field in fields]
    return jnp.concatenate(runs, axis=1)


def _scale_e2m1(shifted: Callable[[int], jax.Array], factors: list[jax.Array], interpret: Interpret) -> list[jax.Array]:
    """Each field times its factor, which is the bits of a bfloat16. No product is rounded."""
    fields = []
    for (sign, magnitude), factor in zip(E2M1_PLACES, factors, strict=True):
        if 15 - sign == 6 - magnitude:
            bits = shifted(15 - sign) & (E2M1_SIGN | E2M1_MAGNITUDE)
        else:
            bits = shifted(15 - sign) & E2M1_SIGN | shifted(6 - magnitude) & E2M1_MAGNITUDE
        fields.append(_multiply_bits(bits, factor, interpret))
    return fields


def _multiply_bits(small: jax.Array, large: jax.Array, interpret: Interpret) -> jax.Array:
    """The product of two bfloat16 numbers, given their bits. The first may be subnormal, as e2m1's 0.5 is."""
    number, factor = (lax.bitcast_convert_type(bits, jnp.bfloat16) for bits in (small, large))
    if not interpret:
        return number * factor
    # A CPU takes subnormal numbers for 0.
    size = small & 0x7FFF
    subnormal = mosaic.scale_bytes(size, factor, jnp.zeros_like(factor), LAYOUT, interpret)
    return jnp.where(size < 128, jnp.where(size == small, subnormal, -subnormal), number * factor)
