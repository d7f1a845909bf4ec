"""The slots' tables on the device, and the check that no request uses a page that is not its own.

A page's tag is a number that is new at each allocation. Whoever fills the page adds a stamp: the hash of its prefix.
Beside each entry of a page table stands what its request expects, from the allocation and from its own tokens:

    tag + stamp + the request's nonce + the entry's place in the table        (mod 2^32)

The last two catch an entry that is true in itself, but is left from the slot's last request or is in the wrong place.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ....model.sampling import Settings
from .. import plan
from ..plan import BROKEN_COLUMN, NAME_COLUMN, NONCE_COLUMN, PAGES_COLUMN, TAG_COLUMN, Limits


class Tables(NamedTuple):
    settings: jax.Array  # [slots, PAGES_COLUMN]
    pages: jax.Array  # [slots, pages of the longest context]
    expected: jax.Array  # likewise
    tags: jax.Array  # [pages of the pool]
    states: jax.Array | None = None  # [states, 2]: their tags, as recurrent.py has them

    @staticmethod
    def empty(limits: Limits) -> "Tables":
        table = limits.slots, limits.pages_for(limits.max_context)
        shapes = (limits.slots, PAGES_COLUMN), table, table, (limits.pages,)
        states = jnp.zeros((limits.states, 2), jnp.int32) if limits.states else None
        return Tables._make([*(jnp.zeros(shape, jnp.int32) for shape in shapes), states])

    def written(self, slots: jax.Array) -> jax.Array | None:
        """As in Batch. Only for its state does a request compute tokens whose pages it shares."""
        return None if self.states is None else self.settings[slots, plan.WRITTEN_COLUMN]

    def settings_of(self, slots: jax.Array) -> Settings:
        ints = self.settings[slots]
        floats = jax.lax.bitcast_convert_type(ints, jnp.float32)
        return Settings(
            **{name: floats[:, column] for column, name in enumerate(plan.FLOAT_COLUMNS)},
            **{name: ints[:, column] for column, name in enumerate(plan.INT_COLUMNS, len(plan.FLOAT_COLUMNS))},
            tokens=ints[:, plan.TOKENS_COLUMN : plan.BIASES_COLUMN],
            biases=floats[:, plan.BIASES_COLUMN :],
        )

    def write(self, writes: jax.Array) -> "Tables":
        rows, columns, values = writes.T
        place, is_expected = jnp.divmod(columns - PAGES_COLUMN, 2)

        def put(array: jax.Array, is_for_it: jax.Array, *rest: jax.Array) -> jax.Array:
            return array.at[jnp.where(is_for_it, rows, len(array)), *rest].set(values, mode="drop")

        return Tables(
            put(self.settings, columns >= 0, columns),
            put(self.pages, (place >= 0) & (is_expected == 0), place),
            put(self.expected, (place >= 0) & (is_expected == 1), place),
            put(self.tags, columns == TAG_COLUMN),
            None if self.states is None else put(self.states, columns <= NAME_COLUMN, NAME_COLUMN - columns),
        )

    def matches(self, slots: jax.Array, places: jax.Array) -> jax.Array:
        """For each entry, whether its tag is as expected and its slot has never failed."""
        found = self.tags[self.pages[slots, places]] + self.settings[slots, NONCE_COLUMN] + places
        return (found == self.expected[slots, places]) & (self.settings[slots, BROKEN_COLUMN] == 0)

    def check(self, slots: jax.Array, page_counts: jax.Array) -> tuple["Tables", jax.Array]:
        """Whose tags all match, [S]. A failure stays in its slot, and so holds for the steps already sent."""
        places = jnp.arange(self.pages.shape[1])
        found = self.tags[self.pages[slots]] + self.settings[slots, NONCE_COLUMN][:, None] + places
        is_wrong = ((found != self.expected[slots]) & (places < page_counts[:, None])).any(axis=1)
        settings = self.settings.at[slots, BROKEN_COLUMN].add(is_wrong.astype(jnp.int32))
        return self._replace(settings=settings), (settings[slots, BROKEN_COLUMN] == 0) | (page_counts == 0)

    def stamp(self, stamps: jax.Array) -> "Tables":
        """[N, 3] of slot, place and stamp. Only an owner whose tags match can."""
        slots, places, values = stamps.T
        values = jnp.where((slots < len(self.pages)) & self.matches(slots, places), values, 0)
        tags, expected = self.tags.at[self.pages[slots, places]], self.expected.at[slots, places]
        return self._replace(tags=tags.add(values), expected=expected.add(values, mode="drop"))
