"""The interface of a dispatch strategy: how a step's rows reach the routed experts' devices, and results come back.

A layer calls `take`, routes those rows, calls `send`, runs its experts on what arrived, and calls `back` and `join`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..sharding.layout import Layout, Shard
from ..sharding.split import Split
from ..sharding.traffic import Collective
from .config import Routing
from .dispatch import find_strategy

CHOICE_BYTES = 8  # an expert's number, and its share


class Arrived(NamedTuple):
    """What a device's experts are to work on: R rows, in any order."""

    rows: Any  # a tree of [R, ...], like the one that was sent
    shares: jax.Array  # [R, per token]
    chosen: jax.Array  # [R, per token]: slots, as `own_slots` counts them; others' slots and -1 are passed over
    # Takes this device's part of each result, [R, N]. Gives the sum of all devices' parts, for the rows that it sent.
    back: Callable[[jax.Array], jax.Array]


class Traffic(NamedTuple):
    """What one layer costs one device, if tokens choose their experts at random."""

    collectives: Sequence[Collective]
    launches: int = 0  # of XLA's, to pack and unpack rows
    copied: float = 0  # the bytes that those read and write
    submissions: int = 0  # from the host, if a collective that crosses between hosts cannot be part of a CUDA graph


class Exchange(ABC):
    """It is made once a step. The devices of `split` exchange rows, along the mesh's axes `split.spans`."""

    # Whether every row comes to every device, in order. The shared expert can then be split over ranks at no cost;
    # otherwise each rank has its own.
    gathers_all = False

    def __init__(self, routing: Routing, layout: Layout, tokens: int, count: jax.Array) -> None:
        self.split, self.slots, self._tokens = expert_split(layout), own_slots(routing, layout), tokens
        self.first_slot, self.is_stretched = self.slots.start(), self.stretches(self.split, tokens)
        self.size = -(-tokens // layout.mesh.tp) if self.is_stretched else tokens  # of this device's rows
        self._first = lax.axis_index("tp") * self.size if self.is_stretched else 0
        self.count = jnp.clip(count - self._first, 0, self.size) if self.is_stretched else count  # that are no padding
        # Its place among the devices. Without the barrier, XLA would ask for it again in every layer.
        self.index = lax.optimization_barrier(lax.axis_index(self.split.spans)) if self.split.spans else 0
        # By these, rows take turns among an expert's copies.
        self.turns = jnp.arange(self.size) + self._first + (lax.axis_index("dp") if layout.mesh.dp > 1 else 0)

    @abstractmethod
    def send(self, rows: Any, shares: jax.Array, chosen: jax.Array) -> Arrived:
        """Takes this device's `size` rows. Each must reach, once, every device that has a slot which it chose."""

    @classmethod
    @abstractmethod
    def traffic(cls, routing: Routing, layout: Layout, rows: float, row_bytes: int) -> Traffic:
        """Of `send` and `back`, for the planner, if a device sends so many rows and gets results of the same size."""

    @classmethod
    def check(cls, layout: Layout) -> None:
        """Raises ValueError, with the reason, if it cannot serve this mesh."""
        if layout.split("experts").ways == 1:
            raise ValueError(f"--dispatch {layout.dispatch} needs experts on several devices, as with ep above 1")

    @classmethod
    def stretches(cls, split: Split, tokens: int) -> bool:
        """Whether each of a rank's tp devices takes a stretch of its rows. If not, each takes them all."""
        return "tp" in split.spans

    def take(self, rows: jax.Array) -> jax.Array:
        """This device's, of the rank's."""
        if not self.is_stretched:
            return rows
        padded = jnp.pad(rows, ((0, self.size * self.split.mesh.tp - len(rows)), (0, 0)))
        return lax.dynamic_slice_in_dim(padded, self._first, self.size)

    @jax.named_scope("join_rows")
    def join(self, own: jax.Array) -> jax.Array:
        """The rank's."""
        return lax.all_gather(own, "tp", tiled=True)[: self._tokens] if self.is_stretched else own

    def no_load(self, layers: int) -> jax.Array:
        """[layers * this device's slots], as a Tally takes it."""
        return jnp.zeros(layers * self.slots.share, jnp.int32)

    @jax.named_scope("expert_load")
    def whole_load(self, own: jax.Array) -> jax.Array:
        """From each device's counts, the replica's: [layers, slots]."""
        split, owners, own = self.split, owners_of(self.split, self.slots), own.reshape(-1, self.slots.share)
        if self.slots.split.ways > 1:
            everyones = lax.all_gather(own, split.spans)
            own = jnp.concatenate([everyones[owners.index(part)] for part in range(max(owners) + 1)], axis=1)
        return lax.psum(own, "dp") if split.ranks < split.mesh.dp else own


def strategy_of(layout: Layout) -> type[Exchange]:
    return find_strategy(layout.dispatch)


def expert_split(layout: Layout) -> Split:
    """All the devices that have different parts of the routed experts."""
    return layout.split("expert_width") | layout.split("experts")


def own_slots(routing: Routing, layout: Layout) -> Shard:
    """A slot holds an expert, or a copy of one. Without a placement, slot i holds expert i."""
    spare = layout.placement.redundant
    layout.placement.check_devices(layout.split("experts").ways)
    return layout.divide("experts", routing.experts + spare, f"experts, with {spare} redundant" if spare else "experts")


def owners_of(split: Split, slots: Shard) -> list[int]:
    """Which share of the slots each device has, along `split.spans`. Several have one share if its width is split."""
    stride = 1 if "tp" in split.spans else split.mesh.tp
    return [slots.split.index(place * stride) for place in range(split.ways)]


def add_rows(rows: jax.Array, places: jax.Array, shares: jax.Array | None = None) -> jax.Array:
    """In float32, the sums of the rows at `places` [T, terms], each times its share. A place of -1 adds nothing.

    Term by term, XLA makes one pass of it. For a sum along an axis, a CPU first writes out every term.
    """
    pairs = zip(places.T, (jnp.ones(places.shape) if shares is None else shares).T, strict=True)
    terms = [jnp.where(place[:, None] >= 0, rows[place] * share[:, None], 0) for place, share in pairs]
    return sum(terms[1:], terms[0])
