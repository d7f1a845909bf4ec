"""Sparse attention in plain JAX. It gathers the chosen rows of a few queries at a time."""

import jax
import jax.numpy as jnp
from jax import lax

from ..latent_attention import LatentHeads, LatentPages

TILE = 8  # queries


def sparse_attention(
    queries: jax.Array, pages: LatentPages, layer: jax.Array, chosen: jax.Array, counts: jax.Array, heads: LatentHeads
) -> jax.Array:
    tile = min(TILE, len(queries))

    def attend_tile(index: jax.Array, out: jax.Array) -> jax.Array:
        rows = jnp.minimum(index * tile + jnp.arange(tile), len(queries) - 1)
        is_chosen = jnp.arange(chosen.shape[1]) < counts[rows, None]
        keys = jnp.concatenate([part.read_rows(layer, chosen[rows]) for part in pages], axis=-1)
        keys = jnp.where(is_chosen[..., None], keys, 0)  # a weight of 0 would keep a NaN
        scores = jnp.einsum("qhd,qkd->qhk", queries[rows].astype(jnp.float32), keys, precision=lax.Precision.HIGHEST)
        weights = jax.nn.softmax(scores * heads.scale, where=is_chosen[:, None])
        mixed = jnp.einsum("qhk,qkd->qhd", weights, keys[..., : heads.latent], precision=lax.Precision.HIGHEST)
        return out.at[rows].set(mixed.astype(out.dtype))

    tiles = -(-jnp.count_nonzero(counts) // tile)
    return lax.fori_loop(0, tiles, attend_tile, jnp.zeros_like(queries[..., : heads.latent]))
