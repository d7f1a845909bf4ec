"""What the hosts of two pools say to each other. A key names a transfer, and its first page a block.
A model with recurrent state ends with a block of no pages, which is the snapshot after the others.

Pools of different releases meet during an upgrade. So the names of these classes and fields must stay, and a change
that an older pool would misread takes a new VERSION.
"""

import msgspec

from ..messages import Image, Origin

Heads = tuple[int, int]  # a range of KV heads; (0, 1) where all heads share one row
VERSION = 1
IMAGES_VERSION = 2  # of an Ask that has any: a pool that knows none would take their placeholders for text
TOWER = "the vision tower"  # in an identity. It need only match for such an Ask
LEADER = ""  # in place of the address of a pool's own leader


class Message(msgspec.Struct, tag=True):
    key: bytes


class Ask(Message):
    """From the decode leader to the prefill leader."""

    identity: dict[str, str]
    scope: bytes
    session: bytes
    is_queued: bool
    tokens: list[int]  # whole pages
    first: int  # the pages before it are not wanted
    block_pages: int
    kv_dtype: str
    version: int = 1
    following: int = 0  # the token after those pages, for a draft head's last row
    images: tuple[Image, ...] = ()
    origin: Origin | None = None


class Ready(Message):
    """From the prefill leader to the decode leader."""

    first: int
    count: int
    sources: list[tuple[str, Heads]]  # which host has which heads
    cached_tokens: int


class Fetch(Message):
    """From the decode leader to those of its hosts that hold the rank."""

    first: int
    count: int
    sources: list[tuple[str, Heads]]
    rank: int


class Get(Message):
    """From a decode host to a prefill host."""

    first: int
    heads: Heads
    drafter: str = ""  # the hash of its draft head, whose rows are sent only if the prefill pool has the same


class Data(Message):
    """The answer. Its payload is one frame for each array of the pool, of which a draft head's are the last."""

    first: int
    heads: Heads
    checksum: int


class Landed(Message):
    """From a decode host to its leader; and from that, once the block is imported, to the prefill leader."""

    first: int


class Drop(Message):
    """From a leader to its own hosts: the blocks that begin in this range are no longer needed."""

    start: int
    stop: int


class Failed(Message):
    """Ends a transfer, from either side."""

    kind: str
    reason: str


AnyMessage = Ask | Ready | Fetch | Get | Data | Landed | Drop | Failed
