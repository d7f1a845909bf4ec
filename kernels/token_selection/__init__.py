"""The sparse-attention indexer's choice: for each query, the best tokens of its context up to its own position.

A key's score is the sum over heads h of weights[h] * relu(query[h] . key). Weights may be negative. A key stands for
one token, or for a pool of consecutive ones. A query sees only complete pools, and always takes the unfinished one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp

from ..batch import Batch
from ..pages import PAGE_SIZE, Pages


@dataclass(frozen=True)
class IndexHeads:
    queries: int
    dim: int
    top: int  # tokens to choose by score
    pool: int = 1  # tokens that share a key; divides `top` and PAGE_SIZE

    @property
    def top_keys(self) -> int:
        return self.top // self.pool

    @property
    def page_rows(self) -> int:
        """For `Pages.empty`."""
        return PAGE_SIZE // self.pool

    @property
    def width(self) -> int:
        """Of a query's choice. An unfinished pool adds a page's worth, as attention takes whole tiles."""
        return self.top + PAGE_SIZE * (self.pool > 1)

    def counts(self, positions: jax.Array) -> jax.Array:
        """How many tokens are chosen for a query at each position; none at -1."""
        return jnp.minimum(positions + 1, self.top + (positions + 1) % self.pool)

    def key_places(self, places: jax.Array) -> jax.Array:
        """From tokens' places, those for `cache_write`: a pool's last token writes its key, and others are dropped."""
        return jnp.where((places + 1) % self.pool == 0, places // self.pool, jnp.iinfo(jnp.int32).max)


# (queries [tokens, heads, dim], weights [tokens, heads] float32, pages of [dim] keys, layer) -> [tokens, width] int32.
# A query at position p gets counts(p) places of tokens (page * PAGE_SIZE + offset), first in its row and in any order.
# Of keys that tie, the earliest are chosen. The rest of its row, and padding rows, may hold anything.
Select = Callable[[jax.Array, jax.Array, Pages, jax.Array], jax.Array]


class TokenSelection(Protocol):
    def __call__(self, batch: Batch, heads: IndexHeads) -> Select:
        """Divides the work once per step, outside the loop over layers, and returns what each layer calls."""
        ...


def unpooling(select_keys: Select, batch: Batch, heads: IndexHeads) -> Select:
    """Makes a choice of tokens from one of [tokens, top_keys] places of keys: page * page_rows + row."""
    if heads.pool == 1:
        return select_keys
    positions, columns = batch.positions()[:, None], jnp.arange(heads.width)
    pooled = jnp.minimum((positions + 1) // heads.pool * heads.pool, heads.top)
    unfinished = batch.row_places()[:, None] // heads.pool * heads.pool

    def select(queries: jax.Array, weights: jax.Array, pages: Pages, layer: jax.Array) -> jax.Array:
        firsts = select_keys(queries, weights, pages, layer).repeat(heads.pool, axis=1) * heads.pool
        firsts = jnp.pad(firsts, ((0, 0), (0, heads.width - heads.top)))
        return jnp.where(columns < pooled, firsts, unfinished) + columns % heads.pool

    return select
