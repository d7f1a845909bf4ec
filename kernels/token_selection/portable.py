"""Token selection in plain JAX, shaped for a GPU: a running top-k, with one sort for all the blocks of a turn."""

import jax
import jax.numpy as jnp
from jax import lax

from ..batch import Batch
from ..paged_attention.portable import Cached
from ..pages import PAGE_SIZE, Pages
from ..products import product
from ..turns import Items, plan_walk
from . import IndexHeads, Select, unpooling

TALL_ROWS = 64  # of a tile
MOST_ITEMS = 64  # of a turn

Best = tuple[jax.Array, jax.Array]  # scores, negated, and keys' indices: [tokens, top_keys], best first


def token_selection(batch: Batch, heads: IndexHeads) -> Select:
    top, pool, page_rows, block = heads.top_keys, heads.pool, heads.page_rows, heads.top + -heads.top % PAGE_SIZE
    walk, slots = plan_walk(batch, block, TALL_ROWS, MOST_ITEMS), batch.slots[batch.sequence_of_rows()]

    def select(queries: jax.Array, weights: jax.Array, pages: Pages, layer: jax.Array) -> jax.Array:
        def add(items: Items, best: Best) -> Best:
            # A key is visible when its pool's last token is.
            items = items._replace(keys=items.keys[:, ::pool] // pool, visible=items.visible[..., pool - 1 :: pool])
            keys = Cached.gather(pages, (layer, items.pages), items.visible[:, -1], queries.dtype)
            products = product("iqhd,ikd->iqhk", queries[items.rows], keys.values[:, 0])
            scores = jnp.sum(jax.nn.relu(products) * weights[items.rows][..., None], axis=2) * keys.scales
            return _keep_best(items, jnp.where(items.visible, -scores, jnp.inf), best)

        start = jnp.full((batch.tokens, top), jnp.inf, jnp.float32), jnp.zeros((batch.tokens, top), jnp.int32)
        _, chosen = walk(add, start)
        return batch.page_table[slots[:, None], chosen // page_rows] * page_rows + chosen % page_rows

    return unpooling(select, batch, heads)


def _keep_best(items: Items, costs: jax.Array, best: Best) -> Best:
    """Sorts `costs` [I, height, block] by tile first. Only the first tile can have had an earlier turn."""
    (count, height, block), top = costs.shape, best[0].shape[1]

    def join(earlier: jax.Array, new: jax.Array) -> jax.Array:
        new = jnp.broadcast_to(new, costs.shape).swapaxes(0, 1).reshape(height, -1)
        return jnp.concatenate([jnp.broadcast_to(earlier, (height, top)), new], axis=1)

    tiles = join(items.tiles[0], items.tiles[:, None, None])
    candidates = join(best[0][items.rows[0]], costs), join(best[1][items.rows[0]], items.keys[:, None])
    _, *ranked = lax.sort((tiles, *candidates), is_stable=False, num_keys=3)
    starts = jnp.where(jnp.arange(count) > 0, top + jnp.arange(count) * block, 0)  # of a tile that begins at each item
    costs, positions = (
        whole.at[items.written].set(own[:, starts[:, None] + jnp.arange(top)].swapaxes(0, 1), mode="drop")
        for whole, own in zip(best, ranked, strict=True)
    )
    return costs, positions
