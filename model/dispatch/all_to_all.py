"""A row goes once to each device that has any of its experts, and one row of results comes back from each.

Only the choices go everywhere. They are small, and from them every device works out all sizes and places by itself.
Buffers have room for the worst routing, so no skew drops a token; but only the rows in use travel.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ...sharding.layout import Layout
from ...sharding.ragged import Slices, ragged_all_to_all
from ...sharding.traffic import Collective
from ..config import Routing
from ..exchange import CHOICE_BYTES, Arrived, Exchange, Traffic, add_rows, expert_split, own_slots, owners_of

LAUNCHES = 10  # in a layer, as compiled
SUBMISSIONS = 6  # its three collectives and what lies between: across hosts, NCCL needs the sizes on the host


class Dispatch(Exchange):
    def send(self, rows: Any, shares: jax.Array, chosen: jax.Array) -> Arrived:
        axes, size, devices = self.split.spans, self.size, self.split.ways
        own, most = self.index, _most_devices(devices, self.slots.split.ways, chosen.shape[1])
        shares, chosen = (lax.all_gather(each, axes) for each in (shares, chosen))
        owners = jnp.array(owners_of(self.split, self.slots))
        goes = ((chosen // self.slots.share)[..., None] == owners).any(axis=2)  # [from, row, to]
        sizes = goes.sum(axis=1, dtype=jnp.int32)
        sent_at, got_at = _before(sizes, axis=1), _before(sizes, axis=0)  # in the sender's buffer, and the receiver's

        places = jnp.where(goes[own], sent_at[own] + _before(goes[own], axis=0), -1)
        places = jnp.sort(places, axis=1)[:, devices - most :]  # [row, most], in this device's buffer
        sources = jnp.argsort(~goes[own].T.ravel(), stable=True)[: size * most] % size
        out = Slices(sent_at[own], sizes[own], got_at[own], sizes[:, own])
        home = Slices(got_at[:, own], sizes[:, own], sent_at[:, own], sizes[own])
        arrived = jax.tree.map(lambda each: ragged_all_to_all(each[sources], devices * size, out, axes, size), rows)

        def back(parts: jax.Array) -> jax.Array:
            return add_rows(ragged_all_to_all(parts, size * most, home, axes, size), places).astype(parts.dtype)

        comes, shares, chosen = (lax.collapse(each, 0, 2) for each in (goes[..., own], shares, chosen))
        order = jnp.argsort(~comes, stable=True)  # the others come last, and have chosen no slot of this device
        return Arrived(arrived, shares[order], chosen[order], back)

    @classmethod
    def traffic(cls, routing: Routing, layout: Layout, rows: float, row_bytes: int) -> Traffic:
        split, slots, picks = expert_split(layout), own_slots(routing, layout), routing.per_token
        chance = 1 - math.comb(slots.size - slots.share, picks) / math.comb(slots.size, picks)  # that a row visits one
        others = (split.ways - 1) * rows
        choices = Collective("all-gather", split.spans, others * picks * CHOICE_BYTES)
        each_way = Collective("ragged-all-to-all", split.spans, others * chance * row_bytes)
        copied = 2 * rows * (1 + _most_devices(split.ways, slots.split.ways, picks)) * row_bytes
        return Traffic([choices, each_way, each_way], LAUNCHES, copied, SUBMISSIONS)


def _most_devices(devices: int, owners: int, per_token: int) -> int:
    """That one row can go to. An expert whose width is split is on several."""
    return min(owners, per_token) * devices // owners


def _before(counts: jax.Array, axis: int) -> jax.Array:
    return jnp.cumsum(counts, axis, jnp.int32) - counts
