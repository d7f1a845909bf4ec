"""Sparse attention in plain JAX, shaped for a GPU. It gathers the chosen rows of many queries at a time."""

import jax
import jax.numpy as jnp
from jax import lax

from ..attended import Attended
from ..latent_attention import LatentHeads, LatentPages
from ..paged_attention.portable import Cached, attend_keys
from ..pages import PAGE_SIZE
from . import AttendChosen

TILE = 64  # queries


def sparse_attention(counts: jax.Array, heads: LatentHeads) -> AttendChosen:
    tokens = len(counts)
    tiles = jnp.max(jnp.where(counts > 0, jnp.arange(tokens) // TILE + 1, 0))

    def attend(queries: jax.Array, pages: LatentPages, layer: jax.Array, chosen: jax.Array) -> Attended:
        queries = heads.trim(queries)

        def attend_rows(rows: jax.Array | slice) -> Attended:
            is_chosen = jnp.arange(chosen.shape[1]) < counts[rows, None]
            where = layer, *jnp.divmod(jnp.where(is_chosen, chosen[rows], 0), PAGE_SIZE)
            keys = [Cached.gather(part, where, is_chosen, queries.dtype) for part in pages.parts]
            out, lse = attend_keys(queries[rows, None], keys, keys[0], is_chosen[:, None], heads.scale)
            return Attended(out[:, 0].astype(queries.dtype), lse[:, 0])

        def add_tile(index: jax.Array, done: Attended) -> Attended:
            rows = index * TILE + jnp.arange(TILE)
            return jax.tree.map(lambda whole, own: whole.at[rows].set(own, mode="drop"), done, attend_rows(rows))

        if tokens <= TILE:
            return attend_rows(slice(None))
        with jax.named_scope("query_tiles"):
            return lax.fori_loop(0, tiles, add_tile, Attended.empty((*queries.shape[:2], heads.latent), queries.dtype))

    return attend
