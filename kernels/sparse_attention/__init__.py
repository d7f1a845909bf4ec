"""Latent attention in which each query sees only the tokens that were chosen for it."""

from typing import Protocol

import jax

from ..latent_attention import LatentHeads, LatentPages


class SparseAttention(Protocol):
    def __call__(
        self,
        queries: jax.Array,
        pages: LatentPages,
        layer: jax.Array,
        chosen: jax.Array,
        counts: jax.Array,
        heads: LatentHeads,
    ) -> jax.Array:
        """Queries [T, heads, latent + rotary] give [T, heads, latent], of their type.

        Query t attends to chosen[t, :counts[t]], which are places in the pool: page * PAGE_SIZE + offset. Later
        entries may be any number. Padding rows come last and have a count of 0; in and out, they may hold anything.
        """
        ...
