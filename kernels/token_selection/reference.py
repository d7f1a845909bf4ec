"""Token selection in plain JAX: a running top-k, so that only a block of the context is ever sorted."""

import jax
import jax.numpy as jnp
from jax import lax

from ..batch import Batch
from ..pages import PAGE_SIZE, Pages
from . import IndexHeads, Select, unpooling

Best = tuple[jax.Array, jax.Array]  # scores and keys' indices, [Q, top_keys], best first


def token_selection(batch: Batch, heads: IndexHeads) -> Select:
    block_pages = -(-heads.top // PAGE_SIZE)
    top, pool, page_rows, block = heads.top_keys, heads.pool, heads.page_rows, block_pages * heads.page_rows

    def select(queries: jax.Array, weights: jax.Array, pages: Pages, layer: jax.Array) -> jax.Array:
        def select_tile(rows: jax.Array, positions: jax.Array, table: jax.Array) -> jax.Array:
            def add_block(index: jax.Array, best: Best) -> Best:
                keys = pages.read(layer, table.at[index * block_pages + jnp.arange(block_pages)].get(mode="clip"))
                scores = _scores(queries[rows], weights[rows], keys.reshape(block, heads.dim))
                new = jnp.broadcast_to(index * block + jnp.arange(block), scores.shape)
                scores = jnp.where((new + 1) * pool <= positions[:, None] + 1, scores, -jnp.inf)
                scores, kept = lax.top_k(jnp.concatenate([best[0], scores], axis=1), top)  # stable
                return scores, jnp.take_along_axis(jnp.concatenate([best[1], new], axis=1), kept, axis=1)

            start = jnp.full((len(rows), top), -jnp.inf), jnp.zeros((len(rows), top), jnp.int32)
            _, chosen = lax.fori_loop(0, positions[-1] // pool // block + 1, add_block, start)
            return table[chosen // page_rows] * page_rows + chosen % page_rows

        return batch.map_tiles(select_tile, jnp.zeros((batch.tokens, top), jnp.int32))

    return unpooling(select, batch, heads)


def _scores(queries: jax.Array, weights: jax.Array, keys: jax.Array) -> jax.Array:
    products = jnp.einsum("qhd,kd->qhk", queries.astype(jnp.float32), keys, precision=lax.Precision.HIGHEST)
    scores = jnp.sum(jax.nn.relu(products) * weights[..., None], axis=1)
    return jnp.where(scores == 0, 0, scores)  # -0 would sort below 0
