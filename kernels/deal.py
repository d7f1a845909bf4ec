"""Context parallelism as one device sees it: it attends to its own share of each sequence's pages."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from .batch import Batch
from .pages import PAGE_SIZE


@dataclass(frozen=True)
class Deal:
    """A sequence's page i is on device i mod `ways`. So is the pool's page n, which is page n // `ways` there."""

    ways: int = 1
    own: jax.Array | int = 0

    def count(self, lengths: jax.Array) -> jax.Array:
        """How many of a sequence's first tokens are here."""
        if self.ways == 1:
            return lengths
        rounds, rest = jnp.divmod(jnp.maximum(lengths, 0), self.ways * PAGE_SIZE)
        return rounds * PAGE_SIZE + jnp.clip(rest - self.own * PAGE_SIZE, 0, PAGE_SIZE)

    def table(self, page_table: jax.Array) -> jax.Array:
        """Only the pages that are here, by their numbers here."""
        if self.ways == 1:
            return page_table
        columns = self.own + self.ways * jnp.arange(-(-page_table.shape[1] // self.ways))
        return page_table.at[:, columns].get(mode="clip") // self.ways

    def pages(self, pages: jax.Array, pool_pages: int) -> jax.Array:
        """Their numbers here, where there are `pool_pages`. Those that are elsewhere go past the pool."""
        return pages if self.ways == 1 else jnp.where(pages % self.ways == self.own, pages // self.ways, pool_pages)

    def places(self, places: jax.Array, pool_pages: int) -> jax.Array:
        """Likewise, for page * PAGE_SIZE + offset."""
        if self.ways == 1:
            return places
        return self.pages(places // PAGE_SIZE, pool_pages) * PAGE_SIZE + places % PAGE_SIZE

    def rows(self, batch: Batch) -> Batch:
        """Each row as a sequence of its own, whose context is what it sees here.

        Rows that follow each other do not see one more token each, as kernels assume. It costs Hopper nothing, since
        one token's 64 heads fill a tile.
        """
        if self.ways == 1:
            return batch
        starts, slots = jnp.arange(batch.tokens + 1), batch.slots[batch.sequence_of_rows()]
        return Batch(starts, self.count(batch.positions() + 1), slots, self.table(batch.page_table), batch.tokens)

    def keep(self, chosen: jax.Array, counts: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Of the first `counts` [T] places in `chosen` [T, top], those that are here, and how many."""
        pages, top = chosen // PAGE_SIZE, chosen.shape[1]
        is_here = (pages % self.ways == self.own) & (jnp.arange(top) < counts[:, None])
        ends, places = jnp.cumsum(is_here, axis=1), pages // self.ways * PAGE_SIZE + chosen % PAGE_SIZE
        where = jnp.arange(len(chosen))[:, None], jnp.where(is_here, ends - 1, top)
        return chosen.at[where].set(places, mode="drop"), is_here.sum(axis=1)
