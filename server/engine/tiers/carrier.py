"""What the tiers' policy asks of whoever has the bytes."""

from collections.abc import Callable

# With the tier, the digests that it did not take, and the fault if there was one.
OnWritten = Callable[[str, list[bytes], str], None]
# With how many of the pages were staged, from the first on, and the fault if there was one.
OnRead = Callable[[int, str], None]
# With the count of pages that was tried, whether its snapshot was staged, and the fault if there was one.
OnSnapshot = Callable[[int, bool, str], None]


class Carrier:
    """This one moves no bytes and takes no time, for replaying traffic without a device.

    Calls and callbacks belong to the engine's loop, and none may wait. A tier does its orders in the order given.
    """

    def write(self, key: bytes, digests: list[bytes], wanted: dict[str, list[bytes]], done: OnWritten) -> None:
        """The next step copies out a block of these pages, of which each tier wants some."""
        for tier in wanted:
            done(tier, [], "")

    def read(self, tier: str, key: bytes, first: int, digests: list[bytes], done: OnRead) -> None:
        """Stages a block for a step to take."""
        done(len(digests), "")

    def read_snapshot(self, tier: str, key: bytes, names: dict[int, bytes], done: OnSnapshot) -> None:
        """Stages the first of these that the tier has. They are by their counts of pages."""
        done(next(iter(names)), True, "")

    def drop(self, key: bytes, first: int) -> None:
        """No step will take this staged block."""

    def delete(self, tier: str, digests: list[bytes]) -> None:
        """Those that it lacks are passed over, here and in `touch`."""

    def touch(self, tier: str, digests: list[bytes]) -> None:
        """For a store whose order of eviction outlives this process."""

    def is_stuck(self, tier: str) -> bool:
        """Whether its store has missed the deadline of a call, and has still not answered."""
        return False
