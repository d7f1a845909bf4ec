"""The messages between the server and its engine process: MessagePack, each after its length."""

import struct

import msgspec

from .messages import Capacity, Output, Request, Stats
from .options import Options

HEADER = struct.Struct("<Q")


class Start(msgspec.Struct, tag=True):
    model: str
    folder: str
    options: Options


class Submit(msgspec.Struct, tag=True):
    requests: list[Request]


class Abort(msgspec.Struct, tag=True):
    ids: list[int]


class Mask(msgspec.Struct, tag=True):
    id: int
    mask: bytes


class Ping(msgspec.Struct, tag=True):
    """In a cluster, shows that the server has not frozen."""


class Stop(msgspec.Struct, tag=True):
    """Dismisses the other hosts."""


class Ready(msgspec.Struct, tag=True):
    capacity: Capacity


class Refused(msgspec.Struct, tag=True):
    reason: str


class Failed(msgspec.Struct, tag=True):
    reason: str


class Drain(msgspec.Struct, tag=True):
    """Another host was told to stop."""


class Placed(msgspec.Struct, tag=True):
    """Answers a Submit, if there are several dp ranks."""

    ranks: dict[int, int]  # by request id


class Report(msgspec.Struct, tag=True):
    """Sent after every step, and several times a second without one."""

    outputs: list[Output]
    stats: Stats


Command = Start | Submit | Abort | Mask | Ping | Stop
Reply = Ready | Refused | Failed | Drain | Placed | Report
commands = msgspec.msgpack.Decoder(Command)
replies = msgspec.msgpack.Decoder(Reply)


def frame(message: Command | Reply) -> bytes:
    body = msgspec.msgpack.encode(message)
    return HEADER.pack(len(body)) + body
