"""The kernel for short runs: a row at a time, in float32, with half a head's state in a warpgroup's registers.

A warp has whole rows of the state, so no sum crosses warps. A block's warpgroups each have items of their own, and
one's arithmetic hides another's wait for memory.
"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import mosaic
from ..mosaic import GATHERED, PLACES, Interpret, Ref, across, load
from . import WIDTH, Rows
from .hopper_items import HALF, HALVES, Item, unit
from .schedule import LEGS, Schedule

MOST_WARPGROUPS = 4  # of a block, which leaves a thread 128 registers
STAGED = 16  # rows that are fetched and normalised at once
# A thread has 4 values by 16 keys, and eight threads cover 128 bytes.
STATE = plgpu.Layout.TILED(
    plgpu.Tiling(((HALF, 32), (16, 32), (4, 32), (4,))), warp_dims=(-7,), lane_dims=(-3, -2), vector_dim=-1
)


def advance_by_rows(
    schedule: Schedule, inputs: Rows, states: Ref, layer: jax.Array, scale: float, interpret: Interpret, sms: int
) -> jax.Array:
    """The results of the schedule's rows. The others may hold anything."""
    heads = inputs.betas.shape[1]
    most_items = len(schedule.sources) * heads * HALVES
    blocks, warpgroups = min(most_items, sms), min(-(-most_items // sms), MOST_WARPGROUPS)

    def run(schedule: Schedule, inputs: Rows, states: Ref, layer: Ref, out: Ref, buffers: Rows) -> None:
        own = mosaic.warpgroup_index()
        staged = Rows(*(each.at[own] for each in buffers))

        @pl.loop(own * blocks + mosaic.block_index(), schedule.count[0] * heads * HALVES, step=warpgroups * blocks)
        def _(index: jax.Array) -> None:
            item = Item.numbered(index, heads)
            first, end = (schedule.edges[item.run, edge] for edge in (0, LEGS))
            rows = _Rows(item, first, end, inputs, staged, out, scale, interpret)
            item.carry_state(schedule, states.at[layer[0]], STATE, rows.add)

    widths = (WIDTH,), (WIDTH,), (HALF,), (WIDTH,), ()
    flat = Rows(*(each.reshape(-1, *width) for each, width in zip(inputs, widths, strict=True)))
    return mosaic.launch(
        run,
        "delta_rule_rows",
        blocks,
        warpgroups,
        out_type=jax.ShapeDtypeStruct(inputs.values.shape, inputs.values.dtype),
        scratch_types=[Rows(*(plgpu.SMEM((warpgroups, STAGED, *width), jnp.float32) for width in widths))],
        interpret=interpret,
    )(schedule, flat, states, layer)


@dataclass(frozen=True)
class _Rows:
    item: Item
    first: jax.Array
    end: jax.Array
    inputs: Rows  # with a row for each head, or for each half of its values
    staged: Rows  # normalised, and with decays in place of their logarithms
    out: Ref
    scale: float
    interpret: Interpret

    def stage(self, row: jax.Array) -> None:
        """Past the run's end, its last row is repeated."""
        rows = jnp.minimum(row + plgpu.broadcasted_iota(jnp.int32, (STAGED,), 0, layout=PLACES), self.end - 1)
        own = rows * self.out.shape[1] + self.item.head
        places = own, own, own * HALVES + self.item.half, own, own
        queries, keys, values, log_decays, betas = (
            mosaic.gather(table, place, self.interpret) for table, place in zip(self.inputs, places, strict=True)
        )
        store, staged = functools.partial(mosaic.store, conflict_free=False), self.staged
        store(staged.log_decays, jnp.exp(log_decays))
        store(staged.betas, betas)
        store(staged.values, values.astype(jnp.float32))
        store(staged.keys, unit(keys, GATHERED))
        store(staged.queries, unit(queries, GATHERED) * self.scale)

    def add(self, row: jax.Array, state: jax.Array) -> jax.Array:
        staged, place = self.staged, lax.rem(row - self.first, STAGED)
        pl.when(place == 0)(lambda: self.stage(row))
        query, key, decay = (
            across(load(each.at[place], STATE.reduce(0)), state.shape, STATE)
            for each in (staged.queries, staged.keys, staged.log_decays)
        )
        state *= decay
        update = (load(staged.values.at[place], STATE.reduce(1)) - (state * key).sum(axis=1)) * staged.betas[place]
        state += mosaic.spread(update, state.shape, STATE) * key
        result = (state * query).sum(axis=1)
        target = self.out.at[row, self.item.head, mosaic.aligned(self.item.half * HALF, HALF, HALF)]
        mosaic.store(target, result.astype(target.dtype), conflict_free=False)
        return state
