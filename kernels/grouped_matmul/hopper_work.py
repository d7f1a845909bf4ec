"""Which items one block of the Hopper matmul takes. Each of its warpgroups works that out alike."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from .. import mosaic
from ..mosaic import Index
from .activation import Activation
from .hopper_plan import Tiles
from .hopper_visits import DenseVisits, Visit, Visits

BAND = 16  # tiles of rows that meet a tile of weights one after another, while it is in L2


class Form(NamedTuple):
    groups: int
    n: int
    k: int
    gated: Activation | None
    head_width: int  # by head, the columns of each in a token's row; otherwise 0

    @property
    def halves(self) -> int:
        return 2 if self.gated else 1

    @property
    def width(self) -> int:
        """Of one group's result."""
        return self.n // self.halves


class Item(NamedTuple):
    turn: jax.Array
    visit: jax.Array
    column: jax.Array  # the first of its results
    first_tile: jax.Array  # along K
    first_step: jax.Array  # a step counts the stages that this block has been through, over all its items
    steps: jax.Array


@dataclass(frozen=True)
class Work:
    form: Form
    tiles: Tiles
    visits: Visits | DenseVisits
    visit_count: jax.Array
    splits: Index  # the blocks that share each item: all of this cluster's, or one

    @classmethod
    def of(cls, form: Form, tiles: Tiles, visits: Visits | DenseVisits) -> "Work":
        count = visits.length(form.groups, tiles.rows)
        if tiles.split_visits is None:
            return cls(form, tiles, visits, count, tiles.splits)
        return cls(form, tiles, visits, count, lax.select(count <= tiles.split_visits, tiles.splits, 1))

    @property
    def block(self) -> jax.Array:
        return mosaic.block_index(self.tiles.splits)

    @property
    def columns(self) -> int:
        """Of an item's result."""
        return self.tiles.outputs // self.form.halves

    def visit(self, item: Item) -> Visit:
        """Read anew at each use: beside the sums there are no registers to keep it in."""
        return self.visits.visit(item.visit, self.form.groups, self.tiles.rows)

    def walk(self, handle: Callable[[Item], None]) -> jax.Array:
        """Gives the number of steps in all."""
        (team, split), teams = mosaic.divide(self.block, self.splits), lax.div(self.tiles.blocks, self.splits)
        per_visit, steps = pl.cdiv(self.form.width, self.columns), self.form.k // self.tiles.depth
        first, end = lax.div(split * steps, self.splits), lax.div((split + 1) * steps, self.splits)

        @pl.loop(0, turns := lax.div(self.visit_count * per_visit - team + teams - 1, teams))
        def _(turn: jax.Array) -> None:
            band, index = mosaic.divide(turn * teams + team, BAND * per_visit)
            column, visit = mosaic.divide(index, jnp.minimum(BAND, self.visit_count - band * BAND))
            handle(Item(turn, band * BAND + visit, column * self.columns, first, turn * (end - first), end - first))

        return turns * (end - first)

    def by_height(self, item: Item, handle: Callable[[Item, int], None]) -> None:
        """Calls `handle` with the least height that holds the item's rows."""
        visit = self.visit(item)

        def choose(height: int, *taller: int) -> None:
            here = functools.partial(handle, item, height)
            lax.cond(visit.end - visit.first <= height, here, lambda: choose(*taller)) if taller else here()

        choose(*self.tiles.heights)
