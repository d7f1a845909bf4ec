"""The messages between the server and its engine process: MessagePack, each after its length."""

import struct

import msgspec

from .messages import Capacity, Output, Request, Stats
from .options import Options

HEADER = struct.Struct("<Q")


class Start(msgspec.Struct, tag=True):
    folder: str
    options: Options


class Submit(msgspec.Struct, tag=True):
    requests: list[Request]


class Abort(msgspec.Struct, tag=True):
    ids: list[int]


class Ready(msgspec.Struct, tag=True):
    capacity: Capacity


class Refused(msgspec.Struct, tag=True):
    reason: str


class Report(msgspec.Struct, tag=True):
    """Sent after every step."""

    outputs: list[Output]
    stats: Stats


Command = Start | Submit | Abort
Reply = Ready | Refused | Report
commands = msgspec.msgpack.Decoder(Command)
replies = msgspec.msgpack.Decoder(Reply)


def frame(message: Command | Reply) -> bytes:
    body = msgspec.msgpack.encode(message)
    return HEADER.pack(len(body)) + body
