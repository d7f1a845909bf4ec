"""On each prefill host: keeps exported blocks until decode hosts have fetched them."""

import logging
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from ....sharding.devices import Devices
from ..plan import Move
from .blocks import Holdings, as_frames, checksum, overlap, shard_on
from .messages import Data, Drop, Failed, Get, Heads
from .transport import Peer, Transport

log = logging.getLogger(__name__)

Pieces = Future[dict[Heads, list[np.ndarray]] | None]  # None: tags did not match


@dataclass
class _Shelf:
    """A request may come before its block does."""

    expiry: float
    pieces: Pieces = field(default_factory=Future)
    count: int = 0


class SendBuffer:
    def __init__(self, transport: Transport, holdings: Holdings, devices: Devices, keep_seconds: float) -> None:
        self._transport, self._holdings, self._devices, self._keep_seconds = transport, holdings, devices, keep_seconds
        self._shelves: dict[tuple[bytes, int], _Shelf] = {}
        self._lock, self._copier, self._sender = threading.Lock(), ThreadPoolExecutor(1), ThreadPoolExecutor(2)

    def put(self, move: Move, block: Any) -> None:
        """Takes a block that the device may not have made yet, with whether its tags matched."""
        holdings = self._holdings.of_block(move.count)
        own = [device for device in holdings.senders(move.rank) if device in self._devices.local]
        shards = {holdings.heads_of(device): shard_on(self._devices.local[device], block) for device in own}
        if shards:
            self._copier.submit(
                self._copy, self._shelf(move.key, move.first), jax.copy_to_host_async(shards), move.count
            )

    def handle(self, message: Any, sender: Peer, payload: list[Any]) -> bool:
        match message:
            case Get():
                shelf = self._shelf(message.key, message.first)
                shelf.pieces.add_done_callback(
                    lambda _: self._transport.fail_on_error(
                        self._sender.submit(self._send, message, sender, shelf), sender, message.key
                    )
                )
            case Drop(key, start, stop):
                with self._lock:
                    self._shelves = {
                        at: shelf for at, shelf in self._shelves.items() if at[0] != key or not start <= at[1] < stop
                    }
            case _:
                return False
        return True

    def lose(self, peer: Peer, reason: str) -> None:
        """Its leader drops what a lost peer has not fetched."""

    def _shelf(self, key: bytes, first: int) -> _Shelf:
        now = time.monotonic()
        with self._lock:  # a Drop can overtake the step that exports its block, and that block would stay for ever
            while self._shelves and self._shelves[oldest := next(iter(self._shelves))].expiry < now:
                del self._shelves[oldest]
            return self._shelves.setdefault((key, first), _Shelf(now + self._keep_seconds))

    def _copy(self, shelf: _Shelf, shards: dict[Heads, Any], count: int) -> None:
        """Rows past `count` are other requests' pages, and go no further."""
        try:
            shards, shelf.count = jax.device_get(shards), count
            pieces = {
                at: [leaf[:, : max(count, 1)] for leaf in jax.tree.leaves(pages)] for at, (pages, _) in shards.items()
            }
            shelf.pieces.set_result(pieces if all(is_sound.all() for _, is_sound in shards.values()) else None)
        except Exception as error:
            shelf.pieces.set_exception(error)

    def _send(self, wanted: Get, peer: Peer, shelf: _Shelf) -> None:
        if (pieces := shelf.pieces.result()) is None:
            log.error("A page's tag did not match, and its transfer was ended. This is a fault in the server.")
            return self._transport.send(peer, Failed(wanted.key, "damaged", "its pages failed their tag check"))
        holdings = self._holdings.of_block(shelf.count)
        held, leaves = next(item for item in pieces.items() if overlap(item[0], wanted.heads))
        leaves = leaves if wanted.drafter == holdings.drafter else leaves[: holdings.own_arrays]
        frames = as_frames([leaf[holdings.window(leaf.shape[1], wanted.heads, held)] for leaf in leaves])
        self._transport.send(peer, Data(wanted.key, wanted.first, wanted.heads, checksum(frames)), frames)
