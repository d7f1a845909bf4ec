"""How pages reach a rank's pool from elsewhere, or leave it."""

from collections.abc import Iterable

from ..sequence import Sequence, Transfer


class KVConnector:
    """This one has nowhere to look. Every call comes from the engine's loop, and none may wait."""

    def count_held(self, sequence: Sequence, first: int) -> int:
        """How many pages from `first` on it is known to have."""
        return 0

    def look_up(self, sequence: Sequence, first: int) -> Transfer | None:
        """Starts to fetch an admitted request's pages from `first` on, if that pays. Blocks then appear in `landed`.

        To give up, it lowers the transfer's `end` or clears `sequence.incoming`. The request computes what it lacks.
        """

    def load(self, transfer: Transfer, first: int, count: int) -> None:
        """The next step takes a block that has landed."""

    def go_on(self, sequence: Sequence, ended: Transfer) -> Transfer | None:
        """As `look_up`, if it has somewhere else to look."""

    def save(self, transfer: Transfer, first: int, count: int) -> None:
        """The next step copies out a block of some request's `outgoing` pages."""

    def poll(self) -> None:
        """After each step, and several times a second without one."""

    # The rest is for one that keeps cached pages, which it gets by `KVCacheManager.copy_out`.

    def begin_step(self) -> None:
        """Before a step is planned."""

    def note_filled(self, rank: int, digests: Iterable[bytes]) -> None:
        """They can be copied out from the step after the one that is being planned."""

    def note_kept(self, rank: int, snapshots: dict[bytes, int]) -> None:
        """Likewise, with their counts of tokens."""

    def note_freed(self, sequence: Sequence) -> None:
        """It is about to give up its pages."""

    def may_evict(self, sequence: Sequence, hits: int, pages: int) -> bool:
        """Whether it can have so many pages, with its hits among them. If not, it is asked again at the next step."""
        return True

    def reset(self, with_disk: bool) -> list[str]:
        """Forgets the pages that it keeps. Gives the tiers that it left as they were."""
        return []

    @property
    def is_saving(self) -> bool:
        """Whether an exit now would lose pages that should outlive this process."""
        return False
