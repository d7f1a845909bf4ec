"""Who may use which pages of one rank's pool, and which prefixes they hold."""

import itertools
import operator
from collections import Counter, OrderedDict
from collections.abc import Callable

BITS = 2**32 - 1  # values are packed unsigned, and tags wrap around
TAG_STEP = 0x9E3779B1  # odd, so that 2^32 tags pass before one comes again; large, so that no two are near


# One allocation of a page: its number and its tag. Once the tag is no longer the pool's, it gives no rights.
# A plain tuple, as a long prompt makes thousands in one step.
Page = tuple[int, int]


class PagePool:
    """A page may be handed out again at once: the device runs steps in order, so its old owner's are done first.

    Under context parallelism, page n is on device n mod `ways`, and can only have places in a table that are too.
    Every operation takes a fixed time for each page that it is given, whatever the size of the pool.
    """

    def __init__(self, pages: int, ways: int = 1, on_evict: Callable[[list[bytes]], None] | None = None) -> None:
        self._on_evict = on_evict
        self._ways, self._free = ways, [list(reversed(range(device, pages, ways))) for device in range(ways)]
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached, with no user; the least recently used first
        self._idle_on = [0] * ways
        self._users, self._tags, self._last_tag = [0] * pages, [0] * pages, 0
        self._cached: dict[bytes, Page] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return sum(map(len, self._free)) + len(self._idle)

    @property
    def evenly_available(self) -> int:
        """Without the free pages that only some devices have, which put off no eviction."""
        return self._ways * min(map(len, self._free)) + len(self._idle)

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._cached

    def find(self, digests: list[bytes]) -> list[Page]:
        """The cached pages that they begin with."""
        return list(itertools.takewhile(bool, map(self._cached.get, digests)))  # pyright: ignore[reportReturnType]

    def has_room(self, places: range, hits: list[Page] | None = None) -> bool:
        """For new pages at these places of a table, once it has taken the cached ones."""
        ways = self._ways
        taken = Counter(n % ways for n in filter(self._idle.__contains__, map(operator.itemgetter(0), hits or ())))
        room = (len(self._free[device]) + self._idle_on[device] - taken[device] for device in range(ways))
        return all(map(operator.le, self._deal(places), room))

    def allocate(self, places: range) -> list[Page]:
        """Eviction keeps to one order for all devices, so that a cached prefix never has holes."""
        ways = self._ways
        for device, wanted in enumerate(self._deal(places)):
            while len(self._free[device]) < wanted:
                oldest = next(iter(self._idle))
                if self._on_evict:
                    self._on_evict([self._digests[oldest]])
                self._uncache(oldest)
        pages, tag = [], self._last_tag
        for place in places:
            number, tag = self._free[place % ways].pop(), (tag + TAG_STEP) % 2**32
            self._tags[number], self._users[number] = tag, 1
            pages.append((number, tag))
        self._last_tag = tag
        return pages

    def share(self, pages: list[Page]) -> None:
        for number, _ in pages:
            if number in self._idle:
                del self._idle[number]
                self._idle_on[number % self._ways] -= 1
            self._users[number] += 1

    def cache(self, page: Page, digest: bytes) -> None:
        """It replaces any older copy, so that the pages that follow it are not evicted after it."""
        if self._is_held(*page):
            if older := self._cached.get(digest):
                self._uncache(older[0])
            self._cached[digest], self._digests[page[0]] = page, digest

    def release(self, pages: list[Page]) -> None:
        """The last first: a prefix is evicted from its end."""
        for number, tag in reversed(pages):
            if self._is_held(number, tag):
                self._users[number] -= 1
                if self._users[number]:
                    continue
                if number in self._digests:
                    self._idle[number] = None
                    self._idle_on[number % self._ways] += 1
                else:
                    self._free[number % self._ways].append(number)

    def forget(self, digests: list[bytes]) -> None:
        for digest in digests:
            if page := self._cached.pop(digest, None):
                self._uncache(page[0])

    def forget_all(self) -> None:
        self.forget(list(self._cached))

    def _deal(self, places: range) -> list[int]:
        """How many of them each device has."""
        return [len(places[(device - places.start) % self._ways :: self._ways]) for device in range(self._ways)]

    def _is_held(self, number: int, tag: int) -> bool:
        """So that a fault which takes a page from one request does not spread when that request ends."""
        return self._tags[number] == tag and self._users[number] > 0

    def _uncache(self, number: int) -> None:
        self._cached.pop(self._digests.pop(number, b""), None)
        if number in self._idle:
            del self._idle[number]
            self._idle_on[number % self._ways] -= 1
            self._free[number % self._ways].append(number)
