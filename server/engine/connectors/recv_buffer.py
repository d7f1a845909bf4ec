"""On each decode host: fetches its devices' heads of a block into staging buffers, and never touches the pool."""

import functools
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from ....sharding.devices import Devices
from ..plan import Move
from ..runner.moving import empty_block
from .blocks import Holdings, checksum, overlap
from .messages import Data, Drop, Failed, Fetch, Get, Heads, Landed
from .transport import Peer, Transport


@dataclass
class _Order:
    fetch: Fetch
    leader: Peer
    missing: set[Heads]
    parts: dict[Heads, Any] = field(default_factory=dict)  # each a Data and its frames
    staged: dict[int, Any] = field(default_factory=dict)  # by device


class RecvBuffer:
    def __init__(self, transport: Transport, holdings: Holdings, devices: Devices, shapes: tuple[Any, Any]) -> None:
        """`shapes` are those of one device's block, and of its snapshot."""
        self._transport, self._holdings, self._devices, self._shapes = transport, holdings, devices, shapes
        self._orders: dict[tuple[bytes, int], _Order] = {}
        self._lock, self._stager = threading.Lock(), ThreadPoolExecutor(2)
        zeros = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes)
        self._blanks = {number: jax.device_put(zeros, device) for number, device in devices.local.items()}

    def take(self, move: Move) -> Any:
        """The block, on every device. Those of other ranks get one that they will not write."""
        with self._lock:
            staged = self._orders.pop((move.key, move.first)).staged if self._holdings.local(move.rank) else {}
        blanks = {number: both[move.is_snapshot] for number, both in self._blanks.items()}
        return jax.tree.map(lambda *arrays: self._devices.upload(arrays), *(blanks | staged).values())

    def handle(self, message: Any, sender: Peer, payload: list[Any]) -> bool:
        with self._lock:
            match message:
                case Fetch():
                    self._order(message, sender)
                case Data():
                    self._receive(message, payload)
                case Drop(key, start):
                    self._orders = {at: order for at, order in self._orders.items() if at[0] != key or at[1] < start}
                case Failed(key) if order := next((each for at, each in self._orders.items() if at[0] == key), None):
                    if sender == order.leader:  # the leader's own, on its way to its importer
                        return False
                    self._transport.send(order.leader, message)
                case _:
                    return False
        return True

    def lose(self, peer: Peer, reason: str) -> None:
        with self._lock:
            for order in self._orders.values():
                if order.missing and any(address == peer for address, _ in order.fetch.sources):
                    self._transport.send(order.leader, Failed(order.fetch.key, "unreachable", reason))

    def _order(self, fetch: Fetch, leader: Peer) -> None:
        own = set(map(self._holdings.of_block(fetch.count).heads_of, self._holdings.local(fetch.rank)))
        wanted = {part: address for address, held in fetch.sources for heads in own if (part := overlap(held, heads))}
        self._orders[fetch.key, fetch.first] = _Order(fetch, leader, set(wanted))
        for heads, address in wanted.items():
            self._transport.send(address, Get(fetch.key, fetch.first, heads, self._holdings.drafter))

    def _receive(self, data: Data, frames: list[Any]) -> None:
        order = self._orders.get((data.key, data.first))
        if order and data.heads in order.missing:  # or it comes too late, and goes nowhere
            order.missing.remove(data.heads)
            order.parts[data.heads] = data, frames
            if not order.missing:
                self._transport.fail_on_error(self._stager.submit(self._stage, order), order.leader, data.key)

    def _stage(self, order: _Order) -> None:
        fetch, parts, order.parts = order.fetch, order.parts, {}
        if any(checksum(frames) != data.checksum for data, frames in parts.values()):
            return self._transport.send(order.leader, Failed(fetch.key, "damaged", "a block's checksum did not match"))
        devices = {
            device: self._holdings.of_block(fetch.count).heads_of(device) for device in self._holdings.local(fetch.rank)
        }
        blocks = {heads: self._assemble(fetch.count, heads, parts) for heads in set(devices.values())}
        order.staged = {
            device: jax.device_put(blocks[heads], self._devices.local[device]) for device, heads in devices.items()
        }
        self._transport.send(order.leader, Landed(fetch.key, fetch.first))

    def _assemble(self, count: int, own: Heads, parts: dict[Heads, Any]) -> Any:
        block = jax.tree.map(empty_block, self._shapes[not count])
        holdings = self._holdings.of_block(count)
        leaves, known = jax.tree.leaves(block), holdings.own_arrays
        if len(leaves) > known and all(len(frames) == known for _, frames in parts.values()):
            _warn_of_other_drafter()
            for leaf in leaves[known:]:
                leaf.fill(0)
            leaves = leaves[:known]
        for heads, (_, frames) in parts.items():
            for leaf, frame in zip(leaves, frames, strict=True) if overlap(heads, own) else ():
                target = leaf[holdings.window(max(count, 1), heads, own)]
                target[...] = np.frombuffer(frame, leaf.dtype).reshape(target.shape)
        return block


@functools.cache
def _warn_of_other_drafter() -> None:
    logging.getLogger(__name__).warning(
        "The prefill pool lacks this pool's draft head, so fewer drafts will be right. Give both the same --speculate"
    )
