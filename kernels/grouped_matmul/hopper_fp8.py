"""FP8 times FP8, for large token counts: the tensor cores take twice as many of these, and nothing is dequantised.

The weights stay as `arrange` left them. Their columns are out of order within each 16, so the rows' are put likewise.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import fp8, mosaic
from ..mosaic import FP8_GAIN, Interpret, Ref
from ..weights import FP8_BLOCK
from .hopper_weights import RUN


def quantise_rows(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """[M, K] codes, and [K / 128, M] scales: one for each token in each block of the weights' scales."""
    codes, scales = fp8.quantise(rows.astype(jnp.float32).reshape(len(rows), -1, FP8_BLOCK))
    codes = codes.reshape(len(rows), -1, 2, RUN).swapaxes(2, 3).reshape(rows.shape)
    return lax.bitcast_convert_type(codes, jnp.float8_e4m3fn), scales.T


def block_product(rows: Ref, row_scales: Ref, values: Ref, scales: Ref, interpret: Interpret) -> jax.Array:
    """[64 outputs, rows] over one block of columns, scaled and in float32.

    The caller adds the blocks up. The tensor cores must not: they keep only some 14 bits of an FP8 sum.
    """
    layout, shape = plgpu.Layout.WGMMA, (values.shape[0], rows.shape[0])
    weights = mosaic.as_fp8(plgpu.load(values, layout=layout), interpret)

    def multiply(sums: Ref) -> jax.Array:
        plgpu.wgmma(sums, weights, rows.transpose((1, 0)))
        return sums[...]

    product = pl.run_scoped(multiply, plgpu.ACC(shape, jnp.float32))
    by_output = plgpu.load(scales, layout=layout.reduce(1), optimized=False).astype(jnp.float32) * (1 / FP8_GAIN)
    by_row = plgpu.load(row_scales, layout=layout.reduce(0), optimized=False)
    by_row = plgpu.layout_cast(lax.broadcast_in_dim(by_row, shape, (1,)), layout)
    return product * mosaic.spread(by_output, shape, layout) * by_row
