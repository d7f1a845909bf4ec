"""Attention residuals for Hopper, in one launch that reads each entry in use once, by a running softmax.

A block takes a token at a time, and each of its threads has a 128th of a row.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import mosaic
from ..mosaic import Interpret, Ref
from ..norm import RowNorm
from . import Depth, reference

THREADS, BLOCKS_PER_SM = 128, 2
WIDEST = 7168  # three such rows fill a block's registers

Running = tuple[jax.Array, jax.Array, jax.Array]  # the highest score, and the sums of weights and of weighted entries


def depth_attention(
    bank: jax.Array,
    added: jax.Array,
    depth: Depth,
    queries: jax.Array,
    norm: RowNorm,
    *,
    interpret: Interpret = None,
    sms: int = mosaic.SMS,
) -> tuple[jax.Array, jax.Array]:
    tokens, hidden = added.shape
    if hidden % THREADS or hidden > WIDEST:
        return reference.depth_attention(bank, added, depth, queries, norm)
    blocks, vector = min(tokens, sms * BLOCKS_PER_SM), next(size for size in (4, 2, 1) if hidden // THREADS % size == 0)

    def load(row: Ref) -> jax.Array:
        return plgpu.load(row, layout=plgpu.Layout.WG_STRIDED((hidden,), vector), optimized=False).astype(jnp.float32)

    def run(bank: Ref, added: Ref, model_layer: Ref, queries: Ref, scales: Ref, layer: Ref, out: Ref) -> None:
        last = replace(depth, layer=model_layer[0]).last
        query = load(queries.at[layer[0], 0]) * load(scales.at[layer[0]])

        def score(entry: jax.Array) -> jax.Array:
            return jnp.sum(entry * query) * lax.rsqrt(jnp.sum(entry * entry) / hidden + norm.eps)

        @pl.loop(mosaic.block_index(), tokens, step=blocks)
        def _(token: jax.Array) -> None:
            def add_entry(index: jax.Array, running: Running) -> Running:
                (peak, total, mixed), entry = running, load(bank.at[index, token])
                own = score(entry)
                higher = jnp.maximum(peak, own)
                old, new = jnp.exp(peak - higher), jnp.exp(own - higher)
                return higher, total * old + new, mixed * old + entry * new

            newest = (load(bank.at[last, token]) + load(added.at[token])).astype(bank.dtype)
            bank[last, token] = newest
            newest = newest.astype(jnp.float32)
            _, total, mixed = lax.fori_loop(0, last, add_entry, (score(newest), jnp.float32(1), newest))
            out[token] = mixed * (1 / total)

    shape, own = jax.ShapeDtypeStruct(added.shape, jnp.float32), jax.new_ref(bank)
    kernel = mosaic.launch(run, "depth_attention", blocks, 1, interpret=interpret, sums_rows=True, out_type=shape)
    mixed = kernel(own, added, jnp.reshape(depth.layer, 1), queries, norm.scale, jnp.reshape(norm.layer, 1))
    return mixed, jax.freeze(own)
