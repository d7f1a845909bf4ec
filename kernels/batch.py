"""A ragged batch of sequences in the paged cache."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import jax
import jax.numpy as jnp

from .pages import PAGE_SIZE

TILE = 32  # rows

Rows = TypeVar("Rows")  # a tree of arrays, each [tokens, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StateBatch:
    """What recurrent layers need to know of each sequence, [S] each. model/recurrence.py has the scheme."""

    folded: jax.Array  # tokens in the source state. The slot's log has the rest, up to the first new row
    source: jax.Array  # ignored if no token is folded
    sure: jax.Array  # tokens in the target state; at least all before the first new row
    target: jax.Array  # may be its own source, but no other sequence's source or target
    snapshot_at: jax.Array  # if it is past `folded` and not past `sure`, the state of so many tokens is stored too
    snapshot: jax.Array  # there, unless this is negative
    # Rows from all the logs together, which sizes the layers' arrays. None allows for every log to be full.
    most_replayed: int | None = field(default=None, metadata={"static": True})

    @staticmethod
    def all_sure(batch: "Batch") -> "StateBatch":
        """Each sequence goes on from the state with its slot's number."""
        ends, slots, none = batch.context_lengths, batch.slots, jnp.full_like(batch.slots, -1)
        return StateBatch(ends - jnp.diff(batch.query_starts), slots, ends, slots, none, none, most_replayed=0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    """S sequences whose new tokens lie one after another in `tokens` rows. All arrays are int32.

    Padding sequences come last, with no rows and a context length of 0. Rows from query_starts[-1] on are padding.
    Attention also takes a context that is shorter than its rows, of which the first then see nothing and cost nothing.
    So a length of 0 skips a sequence.
    """

    query_starts: jax.Array  # [S + 1]: sequence s owns rows query_starts[s] to query_starts[s + 1]
    context_lengths: jax.Array  # [S]: tokens in the cache, the new ones included, which are its last
    slots: jax.Array  # [S]: each sequence's row of the page table
    page_table: jax.Array  # [slots, most pages]: entries past a context's end are stale, but inside the pool
    tokens: int = field(metadata={"static": True})
    states: StateBatch | None = None  # None: StateBatch.all_sure
    written: jax.Array | None = None  # [S]: tokens that the pages have already. Rows among them are not written again

    def sequence_of_rows(self) -> jax.Array:
        """[tokens]: the sequence that owns each row. Padding rows get the last one."""
        return jnp.sum(jnp.arange(self.tokens)[:, None] >= self.query_starts[1:-1], axis=1)

    def positions(self) -> jax.Array:
        """[tokens]: each row's place in its context, or -1 for padding."""
        rows, sequences = jnp.arange(self.tokens), self.sequence_of_rows()
        positions = self.context_lengths[sequences] - self.query_starts[sequences + 1] + rows
        return jnp.where(rows < self.query_starts[-1], positions, -1)

    def row_places(self) -> jax.Array:
        """[tokens]: where each row's token is in the pool, as page * PAGE_SIZE + offset."""
        pages, offsets = jnp.divmod(self.positions(), PAGE_SIZE)
        return self.page_table[self.slots[self.sequence_of_rows()], pages] * PAGE_SIZE + offsets

    def places(self, pages: int, may_write: jax.Array | None) -> jax.Array:
        """The same, to write to. Padding, `written` rows and sequences that `may_write` denies go past the pool."""
        positions, sequences = self.positions(), self.sequence_of_rows()
        first = 0 if self.written is None else self.written[sequences]
        writes = (positions >= first) & (True if may_write is None else may_write[sequences])
        return jnp.where(writes, self.row_places(), pages * PAGE_SIZE + positions % PAGE_SIZE)

    def seeing_rows(self) -> tuple[jax.Array, jax.Array]:
        """[S] each: where a sequence's rows that see anything start and end."""
        ends = self.query_starts[1:]
        return jnp.maximum(self.query_starts[:-1], ends - self.context_lengths), ends

    def map_tiles(self, function: Callable[[jax.Array, jax.Array, jax.Array], Rows], out: Rows) -> Rows:
        """Fills `out` with function(rows, their ascending positions, page table), for a few rows of one sequence."""
        tile, (starts, ends) = min(TILE, self.tokens), self.seeing_rows()
        tile_counts = -((starts - ends) // tile)
        tile_ends = jnp.cumsum(tile_counts)

        def fill_tile(index: jax.Array, out: Rows) -> Rows:
            sequence = jnp.sum(tile_ends <= index)
            end, length = ends[sequence], self.context_lengths[sequence]
            first = starts[sequence] + (index - tile_ends[sequence] + tile_counts[sequence]) * tile
            rows = jnp.minimum(first + jnp.arange(tile), end - 1)  # a short tile repeats its last row
            result = function(rows, length - end + rows, self.page_table[self.slots[sequence]])
            return jax.tree.map(lambda whole, part: whole.at[rows].set(part.astype(whole.dtype)), out, result)

        return jax.lax.fori_loop(0, tile_ends[-1], fill_tile, out)
