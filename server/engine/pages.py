"""Who may use which pages of one rank's pool."""


class PageAllocator:
    """A page may be handed out again at once: the device runs steps in order, so its old owner's are done first."""

    def __init__(self, pages: int) -> None:
        self._free = list(reversed(range(pages)))

    @property
    def available(self) -> int:
        return len(self._free)

    def allocate(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def free(self, pages: list[int]) -> None:
        self._free.extend(reversed(pages))
