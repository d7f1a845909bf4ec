"""Latent attention for CPUs: the call to cpu.cc, which divides the work itself."""

import jax
import jax.numpy as jnp

from ..batch import Batch
from ..native import operands
from . import AttendLatents, LatentHeads, LatentPages


def latent_attention(handler: str, batch: Batch, heads: LatentHeads) -> AttendLatents:
    def attend(queries: jax.Array, pages: LatentPages, layer: jax.Array) -> jax.Array:
        return attend_latents(handler, queries, pages, layer, heads, *operands.of_batch(batch))

    return attend


def attend_latents(
    handler: str, queries: jax.Array, pages: LatentPages, layer: jax.Array, heads: LatentHeads, *contexts: jax.Array
) -> jax.Array:
    """Calls a kernel built on cpu.h. `contexts` are its own operands, which say what each query sees."""
    call = jax.ffi.ffi_call(handler, jax.ShapeDtypeStruct((*queries.shape[:2], heads.latent), queries.dtype))
    latents, rotary = (operands.of_pages(part, layer) for part in pages)
    return call(queries, *latents, *rotary, jnp.float32(heads.scale), *contexts)
