"""Sparse attention for CPUs: the call to cpu.cc."""

import jax

from ..latent_attention import LatentHeads, LatentPages
from ..latent_attention.cpu import attend_latents


def sparse_attention(
    handler: str,
    queries: jax.Array,
    pages: LatentPages,
    layer: jax.Array,
    chosen: jax.Array,
    counts: jax.Array,
    heads: LatentHeads,
) -> jax.Array:
    return attend_latents(handler, queries, pages, layer, heads, chosen, counts)
