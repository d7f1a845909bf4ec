"""Unpacks pictures in helper processes, and keeps the latest, since every turn of a conversation sends them again."""

import os
import threading
import weakref
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor

from ...engine.host_memory import host_memory
from ...engine.messages import Image
from ...helpers import Helpers
from .files import Unreadable
from .tiles import Placed, unpack

DEADLINE_SECONDS = 60.0
ENTRY_BYTES = 1024  # besides its pixels
PROCESSES = min(max((os.cpu_count() or 0) // 4, 2), 8)


class PictureCache:
    """For one model. A scope has its own entries, or a quick answer would tell what another account has sent."""

    def __init__(self) -> None:
        self.most_bytes, self.used_bytes = min(host_memory() // 32, 2**33), 0
        self._entries: OrderedDict[bytes, list[Image]] = OrderedDict()  # the least recently used first
        self._lock, self._helpers, self._threads = threading.Lock(), Helpers(), ThreadPoolExecutor(PROCESSES)
        weakref.finalize(self, self._helpers.close)

    def tiles(self, placed: Placed, scope: bytes) -> Future[list[Image]]:
        """A picture that is known does not wait behind those that are not."""
        if tiles := self._find(key := scope + placed.checksum):
            (known := Future[list[Image]]()).set_result(tiles)
            return known
        return self._threads.submit(self._unpack, key, placed)

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.used_bytes = 0

    def _find(self, key: bytes) -> list[Image] | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def _unpack(self, key: bytes, placed: Placed) -> list[Image]:
        if tiles := self._find(key):  # another request had it too, and was ahead in the line
            return tiles
        try:
            tiles = self._helpers.run(DEADLINE_SECONDS, unpack, placed)
        except Unreadable as error:
            raise placed.picture.refusal(str(error)) from None
        except (ChildProcessError, MemoryError) as error:
            reason = f"takes too much memory to unpack, or over {DEADLINE_SECONDS:g} seconds"
            raise placed.picture.refusal(reason) from error
        with self._lock:
            if self._entries.setdefault(key, tiles) is tiles:
                self.used_bytes += _bytes_of(tiles)
            while self.used_bytes > self.most_bytes:
                self.used_bytes -= _bytes_of(self._entries.popitem(last=False)[1])
        return tiles


def _bytes_of(tiles: list[Image]) -> int:
    return ENTRY_BYTES + sum(len(tile.pixels) for tile in tiles)
