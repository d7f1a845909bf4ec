"""Latent attention for CPUs: the call to cpu.cc, which divides the work itself."""

import jax
import jax.numpy as jnp

from ..attended import Attended
from ..batch import Batch
from ..native import operands
from ..pages import Pages
from . import AttendLatents, LatentHeads, LatentPages


def latent_attention(handler: str, batch: Batch, heads: LatentHeads) -> AttendLatents:
    def attend(queries: jax.Array, pages: LatentPages, layer: jax.Array) -> Attended:
        return attend_latents(handler, queries, pages, layer, heads, *operands.of_batch(batch))

    return attend


def attend_latents(
    handler: str, queries: jax.Array, pages: LatentPages, layer: jax.Array, heads: LatentHeads, *contexts: jax.Array
) -> Attended:
    """Calls a kernel built on cpu.h. `contexts` are its own operands, which say what each query sees."""
    no_columns = Pages(jnp.zeros((*pages.latents.values.shape[:-1], 0)), None)
    latents, rotary = (operands.of_pages(part or no_columns, layer) for part in pages)
    return operands.attend(
        handler, heads.latent, heads.trim(queries), *latents, *rotary, jnp.float32(heads.scale), *contexts
    )
