"""The merge for Hopper, in one launch where XLA takes three. Each block takes patches of rows in turn."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import mosaic
from ..mosaic import Interpret, Ref
from . import LSE_COLUMNS, LSE_PIECES, NOTHING_SEEN, reference

PATCH = 8, 128
BLOCKS_PER_SM = 8


def merge_parts(parts: jax.Array, *, interpret: Interpret = None, sms: int = mosaic.SMS) -> jax.Array:
    (ways, rows, width), (height, strip) = parts.shape, PATCH
    dim, layout = width - LSE_COLUMNS, mosaic.row_major(strip)
    if rows % height or dim % strip:
        return reference.merge_parts(parts)
    blocks = min(rows // height, sms * BLOCKS_PER_SM)

    def run(parts: Ref, out: Ref) -> None:
        @pl.loop(mosaic.block_index(), rows // height, step=blocks)
        def _(index: jax.Array) -> None:
            band = mosaic.aligned(index * height, height, height)

            def load(way: int, columns: int | pl.Slice) -> jax.Array:
                own = layout.reduce(1) if isinstance(columns, int) else layout
                return plgpu.load(parts.at[way, band, columns], layout=own, optimized=False).astype(jnp.float32)

            lses = [sum(load(way, dim + piece) for piece in range(LSE_PIECES)) for way in range(ways)]
            peak = functools.reduce(jnp.maximum, lses, NOTHING_SEEN / 2)
            weights = [jnp.exp(lse - peak) for lse in lses]
            total = jnp.maximum(sum(weights), 1)
            shares = [mosaic.spread(weight / total, PATCH, layout) for weight in weights]
            for columns in (pl.ds(start, strip) for start in range(0, dim, strip)):
                terms = [jnp.where(share > 0, load(way, columns) * share, 0) for way, share in enumerate(shares)]
                mosaic.store(out.at[band, columns], sum(terms[1:], terms[0]).astype(out.dtype), conflict_free=False)

    shape = jax.ShapeDtypeStruct((rows, dim), parts.dtype)
    return mosaic.launch(run, "merge_parts", blocks, 1, interpret=interpret, out_type=shape)(parts)
