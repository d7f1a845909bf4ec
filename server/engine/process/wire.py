"""The messages between the server and its engine process: MessagePack, each after its length."""

import dataclasses
import itertools
import struct
from array import array
from collections.abc import Callable
from typing import Any, Self

import msgspec

from ..messages import Capacity, Image, Logprobs, Output, Prefilled, Request, Stats, StepTime
from ..options import Options

HEADER = struct.Struct("<Q")
HEARTBEAT_SECONDS = 0.5


class Start(msgspec.Struct, tag=True):
    model: str
    folder: str
    options: Options


class Submit(msgspec.Struct, tag=True):
    """Prompts travel apart, as bytes, and once for all their choices: a list of numbers takes milliseconds to read."""

    settings: list[tuple[int, Request]]  # each with the index of its prompt
    prompts: list[tuple[bytes, bytes, tuple[Image, ...]]]  # tokens, digests and images

    @classmethod
    def of(cls, requests: list[Request]) -> Self:
        settings, prompts = [], []
        for _, group in itertools.groupby(requests, key=lambda each: (id(each.prompt), each.digests, each.images)):
            first, *_ = choices = list(group)
            settings += [
                (len(prompts), dataclasses.replace(each, prompt=(), digests=b"", images=())) for each in choices
            ]
            prompts.append((array("i", first.prompt).tobytes(), first.digests, first.images))
        return cls(settings, prompts)

    def pieces(self) -> list[bytes]:
        """Its frame, and then each image's pixels. Within it, copying them would hold the GIL at both ends."""
        pixels = [image.pixels for *_, images in self.prompts for image in images]
        return [frame(self.with_pixels(lambda size: b"")), *pixels]

    def with_pixels(self, read: Callable[[int], bytes]) -> Self:
        def filled(image: Image) -> Image:
            return dataclasses.replace(image, pixels=read(3 * image.height * image.width))

        return type(self)(self.settings, [(ids, digests, (*map(filled, own),)) for ids, digests, own in self.prompts])

    def requests(self) -> list[Request]:
        shared = [
            {"prompt": array("i", tokens), "digests": digests, "images": images}
            for tokens, digests, images in self.prompts
        ]
        return [dataclasses.replace(request, **shared[index]) for index, request in self.settings]


class Abort(msgspec.Struct, tag=True):
    ids: list[int]


class Ping(msgspec.Struct, tag=True):
    """Shows that its sender has not frozen. The engine always sends it, and the server does in a cluster."""


class Stop(msgspec.Struct, tag=True):
    """Saves the last pages, and dismisses the other hosts."""


class Question(msgspec.Struct, tag=True):
    """One of questions.py."""

    id: int
    name: str
    arguments: list[Any]


class Answer(msgspec.Struct, tag=True):
    id: int
    value: Any = None
    refusal: str = ""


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
    scores: dict[int, Logprobs] = {}  # of prompts under way, by request id: all at once would hold up a step
    steps: list[StepTime] = []  # since the last report, as is the next
    prefilled: list[Prefilled] = []


Command = Start | Submit | Abort | Ping | Stop | Question
Reply = Ready | Refused | Failed | Drain | Placed | Report | Ping | Answer
commands = msgspec.msgpack.Decoder(Command)
replies = msgspec.msgpack.Decoder(Reply)


def frame(message: Command | Reply) -> bytes:
    body = msgspec.msgpack.encode(message)
    return HEADER.pack(len(body)) + body
