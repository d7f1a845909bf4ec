"""What a tier holds, and what it gives up first."""

from collections import OrderedDict
from collections.abc import Iterable


class Index:
    """Keys with their sizes in bytes. Spare ones go first, and then the least recently used."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.used = capacity, 0
        self._spare, self._kept = OrderedDict[bytes, int](), OrderedDict[bytes, int]()

    def __contains__(self, key: bytes) -> bool:
        return key in self._kept or key in self._spare

    def add(self, key: bytes, size: int) -> list[bytes]:
        """Gives the keys that made room. That includes its own, if it can never fit."""
        if size > self.capacity:
            return [key]
        self.discard([key])
        self._kept[key], self.used = size, self.used + size
        return self.evict(self.used - self.capacity)

    def evict(self, size: int) -> list[bytes]:
        evicted, most = [], max(self.used - size, 0)
        while self.used > most:
            key, freed = (self._spare or self._kept).popitem(last=False)
            self.used -= freed
            evicted.append(key)
        return evicted

    def touch(self, keys: Iterable[bytes]) -> None:
        """Those that it holds become the most recently used, in this order."""
        for key in keys:
            if key in self._kept:
                self._kept.move_to_end(key)
            elif key in self._spare:
                self._kept[key] = self._spare.pop(key)

    def spare(self, keys: Iterable[bytes]) -> None:
        """There is a copy elsewhere, which will come back before it is lost."""
        for key in keys:
            if key in self._kept:
                self._spare[key] = self._kept.pop(key)

    def discard(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self.used -= self._kept.pop(key, 0) + self._spare.pop(key, 0)
