"""What the two Hopper kernels that carry a state share. An item is half of the values of one head of one run."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from .. import mosaic
from ..mosaic import WGMMA_ROWS, Layout, Ref, load
from . import EPS, WIDTH
from .schedule import LEGS, Schedule

HALF, HALVES = WGMMA_ROWS, WIDTH // WGMMA_ROWS


class Item(NamedTuple):
    run: jax.Array
    head: jax.Array
    half: jax.Array

    @classmethod
    def numbered(cls, index: jax.Array, heads: int) -> "Item":
        pair, half = mosaic.divide(index, HALVES)
        return cls(*mosaic.divide(pair, heads), half)

    def carry_state(
        self, schedule: Schedule, states: Ref, layout: Layout, step: Callable[[jax.Array, jax.Array], jax.Array]
    ) -> None:
        """Reads this item's part of a layer's `states` once, and does state = step(index, state) along its edges."""

        def part(index: jax.Array) -> Ref:
            return states.at[index, self.head, mosaic.aligned(self.half * HALF, HALF, HALF)]

        def take_leg(leg: jax.Array, state: jax.Array) -> jax.Array:
            first, end = (schedule.edges[self.run, edge] for edge in (leg, leg + 1))
            target = schedule.targets[self.run, leg]
            state = lax.fori_loop(first, end, step, state)
            pl.when(target >= 0)(lambda: mosaic.store(part(target), state, conflict_free=False))
            return state

        source = schedule.sources[self.run]
        state = lax.cond(source >= 0, lambda: load(part(source), layout), lambda: mosaic.full((HALF, WIDTH), 0, layout))
        lax.fori_loop(0, LEGS, take_leg, state)


def unit(rows: jax.Array, layout: Layout) -> jax.Array:
    rows = rows.astype(jnp.float32)
    return rows * mosaic.spread(lax.rsqrt((rows * rows).sum(axis=1) + EPS), rows.shape, layout)
