"""A block of pages outside the pool. It is laid out as a pool of one device would be, so no mesh shows in it."""

import copy
import functools
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ....model.cache import CacheSpec
from ....sharding.mesh import Mesh
from .messages import Heads


class Holdings:
    """Which device, and so which host, holds which heads of which rank's pages."""

    def __init__(self, cache: CacheSpec, mesh: Mesh, addresses: list[str], host: int, drafter: str = "") -> None:
        self.drafter, self.own_arrays = drafter, len(jax.tree.leaves(cache.shapes(1)._replace(draft=None)))
        self._shard, self._state, self._mesh = cache.heads, cache.state, mesh
        self._per_host, self.addresses, self._host = self._mesh.devices // len(addresses), addresses, host

    def of_block(self, count: int) -> "Holdings":
        """One of no pages is a snapshot, which is cut by heads of its own."""
        if count or not self._state:
            return self
        own = copy.copy(self)
        own._shard, own.own_arrays = self._state.heads, len(self._state.block())
        return own

    def heads_of(self, device: int) -> Heads:
        return (self._shard.start(device), self._shard.start(device) + self._shard.share) if self._shard else (0, 1)

    def local(self, rank: int) -> list[int]:
        return [device for device in self._devices(rank) if device // self._per_host == self._host]

    def hosts(self, rank: int) -> list[str]:
        return list(dict.fromkeys(map(self.address_of, self._devices(rank))))

    def senders(self, rank: int) -> list[int]:
        """One device for each range of heads."""
        return list({self.heads_of(device): device for device in reversed(self._devices(rank))}.values())

    def address_of(self, device: int) -> str:
        return self.addresses[device // self._per_host]

    def window(self, pages: int, heads: Heads, within: Heads) -> tuple[slice, ...]:
        """The index of the first pages and of some heads, in an array that holds the heads `within`."""
        index = slice(None), slice(pages)
        return (*index, slice(None), slice(heads[0] - within[0], heads[1] - within[0])) if self._shard else index

    def _devices(self, rank: int) -> range:
        return range(rank * self._mesh.tp, (rank + 1) * self._mesh.tp)


def overlap(one: Heads, other: Heads) -> Heads | None:
    start, stop = max(one[0], other[0]), min(one[1], other[1])
    return (start, stop) if start < stop else None


def shard_on(device: Any, tree: Any) -> Any:
    return jax.tree.map(
        lambda array: next(each.data for each in array.addressable_shards if each.device == device), tree
    )


def as_frames(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays]


def checksum(frames: Sequence[Any]) -> int:
    return functools.reduce(lambda total, frame: zlib.crc32(frame, total), frames, 0)
