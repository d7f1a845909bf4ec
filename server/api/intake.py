"""A request's body to prompts that are ready for the engine, without holding up any stream.

Decoding, templates and tokenisers hold the GIL for as long as their input is large, so that is done by other processes.
"""

import asyncio
import atexit
import contextvars
import dataclasses
import functools
import hashlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import msgspec

from ..chat.caller import Caller
from ..chat.errors import ContextOverflow, InvalidRequest
from ..chat.fields import parse_fields
from ..chat.generation import Generation
from ..chat.images.layout import Unfetched
from ..chat.prompts import Files, Prompt, Prompter
from ..chat.sampling import Sampling
from ..engine.messages import Capacity
from ..helpers import Helpers
from ..http.errors import resolve_name
from ..http.service import Service
from ..http.session import session_key
from .dialect import Delivery, Dialect
from .reply import Reply, StreamOptions

SMALL_BYTES, SMALL_OBJECTS, HUGE_BYTES = 2**15, 128, 2**22  # a small body takes a thread a few milliseconds
DEADLINE_SECONDS = 120.0

_helpers = Helpers()
atexit.register(_helpers.close)
# Each size waits in its own line, so that no client's huge bodies delay an agent's ordinary ones.
_small, _large, _huge = (ThreadPoolExecutor(count) for count in (1, min(max((os.cpu_count() or 0) // 4, 2), 8), 1))


@dataclass(frozen=True)
class Served:
    names: list[str]
    prompter: Prompter
    capacity: Capacity
    fetched: Files


@dataclass(frozen=True)
class Prepared:
    model: str
    delivery: Delivery
    caller: Caller
    prompts: list[Prompt]
    sampling: Sampling
    reply: Callable[[Generation, str, StreamOptions], Reply]
    skipped: list[str]


async def read_request[T](service: Service, body: bytes, job: Callable[..., T], *arguments: Any) -> T:
    """Gives `job(body, served, *arguments)`. It is run again once its pictures' URLs have been fetched.

    Likewise if a small body has any picture: a few bytes of a file can be slow to open, and only a helper does that.
    """
    loaded = service.require_ready()
    served = functools.partial(Served, service.names, loaded.prompter, loaded.capacity)
    try:
        return await work_on(body, job, served(None if _is_small(body) else {}), *arguments)
    except Unfetched as error:
        fetched = await service.fetcher.fetch(error.pictures) if error.pictures else {}
    return await _in_helper(sum(map(len, [body, *fetched.values()])), job, body, served(fetched), *arguments)


async def work_on[T](body: bytes, job: Callable[..., T], *arguments: Any) -> T:
    """Gives `job(body, *arguments)`."""
    if not _is_small(body):
        return await _in_helper(len(body), job, body, *arguments)
    context = contextvars.copy_context()
    return await asyncio.get_running_loop().run_in_executor(_small, lambda: context.run(job, body, *arguments))


def _is_small(body: bytes) -> bool:
    return len(body) <= SMALL_BYTES and body.count(b"{") <= SMALL_OBJECTS


async def _in_helper[T](size: int, job: Callable[..., T], *arguments: Any) -> T:
    try:
        line = _large if size <= HUGE_BYTES else _huge
        return await asyncio.wrap_future(line.submit(_helpers.run, DEADLINE_SECONDS, job, *arguments))
    except (ChildProcessError, MemoryError) as error:
        raise InvalidRequest(
            f"The request takes too much memory to read, or over {DEADLINE_SECONDS:g} seconds."
        ) from error


def prepare(body: bytes, served: Served, dialect: Dialect, caller: Caller, model: str | None) -> Prepared:
    """The path's model and the headers' session go before the body's."""
    fields = dialect.fields.read(body)
    delivery = parse_fields(fields, Delivery)
    model = resolve_name(served.names, model or delivery.model)
    if delivery.stream and caller.is_queued:
        raise InvalidRequest("A request in a batch cannot be streamed.", "stream")
    session = caller.session or session_key({}, fields)
    caller = dataclasses.replace(caller, session=session and hashlib.sha256(session).digest())
    try:
        call = dialect.read(served.prompter.defaults.fill(fields))
        call = dataclasses.replace(call, sampling=served.prompter.defaults.limit(call.sampling))
        prompts = served.prompter.prepare(call.sources, call.sampling, served.capacity, caller, served.fetched)
    except ContextOverflow as error:
        error.is_streamed = delivery.stream
        raise
    except RecursionError:
        raise InvalidRequest("The request is nested too deeply.") from None
    sampling = msgspec.structs.replace(call.sampling, response_format=None, structured_outputs=None)  # now grammars
    return Prepared(
        model, delivery, caller, prompts, sampling, call.reply, sorted({kind[:64] for kind in call.skipped})[:16]
    )
