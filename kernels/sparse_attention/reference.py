"""Sparse attention in plain JAX. It gathers the chosen rows of a few queries at a time."""

import jax
import jax.numpy as jnp
from jax import lax

from ..attended import Attended
from ..latent_attention import LatentHeads, LatentPages
from . import AttendChosen

TILE = 8  # queries


def sparse_attention(counts: jax.Array, heads: LatentHeads) -> AttendChosen:
    tokens, tile = len(counts), min(TILE, len(counts))
    tiles = jnp.max(jnp.where(counts > 0, jnp.arange(tokens) // tile + 1, 0))

    def attend(queries: jax.Array, pages: LatentPages, layer: jax.Array, chosen: jax.Array) -> Attended:
        queries = heads.trim(queries)

        def attend_tile(index: jax.Array, done: Attended) -> Attended:
            rows = jnp.minimum(index * tile + jnp.arange(tile), tokens - 1)
            is_chosen = jnp.arange(chosen.shape[1]) < counts[rows, None]
            keys = jnp.concatenate([part.read_rows(layer, chosen[rows]) for part in pages.parts], axis=-1)
            keys = jnp.where(is_chosen[..., None], keys, 0)  # a weight of 0 would keep a NaN
            scores = jnp.einsum("qhd,qkd->qhk", queries[rows].astype(keys.dtype), keys, precision=lax.Precision.HIGHEST)
            scores = jnp.where(is_chosen[:, None], scores * heads.scale, -jnp.inf)
            weights, lse = jax.nn.softmax(scores), jax.nn.logsumexp(scores, axis=-1)
            mixed = jnp.einsum("qhk,qkd->qhd", weights, keys[..., : heads.latent], precision=lax.Precision.HIGHEST)
            return Attended(done.out.at[rows].set(mixed.astype(queries.dtype)), done.lse.at[rows].set(lse))

        return lax.fori_loop(0, tiles, attend_tile, Attended.empty((*queries.shape[:2], heads.latent), queries.dtype))

    return attend
