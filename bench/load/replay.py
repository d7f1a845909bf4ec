"""Sends a trace's requests when they are due, as texts that share what the recorded ones shared."""

import asyncio
import time
from collections.abc import Sequence

import numpy as np

from .client import Server, ask
from .reply import Reply
from .trace import TraceRequest, count_reusable, find_followers
from .traffic import FEWEST_WORDS, WORDS, Scale

_SPELT = np.array([f" {word}" for word in WORDS], bytes)

Sent = list[tuple[TraceRequest, Reply]]


async def replay(
    server: Server, scale: Scale, trace: Sequence[TraceRequest], clients: int, seconds: float, salt: int
) -> Sent:
    """A client plays one conversation at a time, with its sub-agents. Nothing is sent after `seconds`."""
    followers, free, started, sent = find_followers(trace), asyncio.Semaphore(clients), time.monotonic(), Sent()

    async def wait_until(due: float) -> bool:
        if max(due, time.monotonic()) > started + seconds:
            return False
        await asyncio.sleep(due - time.monotonic())
        return True

    async def send(place: int, due: float, conversation: asyncio.TaskGroup) -> None:
        if await wait_until(due):
            request = trace[place]
            session = None if request.session is None else f"{salt:016x}-{request.session}"
            reply = await ask(http, server, [prompt_of(request, scale, salt)], request.output_tokens, session)
            sent.append((request, reply))
            for each in followers[place]:
                conversation.create_task(send(each, time.monotonic() + trace[each].pause, conversation))

    async def converse(first: int) -> None:
        async with free, asyncio.TaskGroup() as conversation:
            await send(first, 0, conversation)

    async with server.connect() as http, asyncio.TaskGroup() as conversations:
        for first in followers[None]:
            if await wait_until(started + trace[first].pause):
                conversations.create_task(converse(first))
    return sent


def prompt_of(request: TraceRequest, scale: Scale, salt: int) -> str:
    """The template stands for its first tokens. Each word depends on all of the recorded prompt up to its place."""
    words = max(FEWEST_WORDS, round((request.input_tokens - scale.template) / scale.per_word))
    ends = np.rint(scale.template + scale.per_word * np.arange(1, words + 1))
    return _SPELT[request.names_at(ends, salt) % len(WORDS)].tobytes().decode()


def count_best_hits(sent: Sent, scale: Scale) -> int:
    """The tokens that a cache without limit could have served, of the requests that succeeded."""
    good = sorted(((request, reply) for request, reply in sent if not reply.failure), key=lambda each: each[1].sent)
    pairs = zip(count_reusable(request for request, _ in good), good, strict=True)
    return sum(min(max(shared, round(scale.template)), reply.prompt_tokens) for shared, (_, reply) in pairs)
