"""Runs each number of clients in turn. A client sends its next request as soon as it has a reply."""

import asyncio
import json
import logging
import math
import random
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import aiohttp

from ... import __version__
from ...server.engine.options import flag
from ...server.http.listening import allow_many_sockets
from .acceptance import read_metrics, tokens_per_step
from .client import Server, ask, base_url
from .level import Level, summarise
from .probe import probe
from .replay import count_best_hits, replay
from .reply import Reply
from .report import plot_levels, print_levels
from .trace import TraceRequest, find_followers, read_trace, scale_trace
from .traffic import Scale, Script

log = logging.getLogger(__name__)

WITHOUT_TRACE = ("traffic", "requests", "input_tokens", "output_tokens", "prefix_tokens")
WITH_TRACE = ("trace", "time_scale", "length_scale", "max_pause", "clip_tokens", "duration")


@dataclass(frozen=True)
class Load:
    url: str
    served_name: str | None = None
    api_key: str | None = field(default=None, repr=False)
    traffic: str = "fixed"
    concurrency: Sequence[int] = (1, 4, 16)
    requests: int = 4
    input_tokens: int = 256
    output_tokens: int = 64
    prefix_tokens: int = 1024
    seed: int | None = None
    timeout: float = 600
    out: Path = Path("bench-results")
    trace: Path | None = None
    time_scale: float = 1
    length_scale: float = 1
    max_pause: float | None = None
    clip_tokens: int | None = None
    duration: float | None = None

    @property
    def unused(self) -> tuple[str, ...]:
        return WITHOUT_TRACE if self.trace else WITH_TRACE


@dataclass(frozen=True)
class Target:
    server: Server
    scale: Scale


def load_of(flags: dict[str, Any]) -> Load:
    """Those that were not given are None."""
    given = {name: value for name, value in flags.items() if value is not None}
    load = Load(**given)
    if idle := [flag(name) for name in load.unused if name in given]:
        raise ValueError(f"{', '.join(idle)} would do nothing {'with' if load.trace else 'without'} --trace")
    return replace(load, concurrency=given.get("concurrency", ())) if load.trace else load


def bench(load: Load) -> bool:
    """Prints the table, and writes the JSON and the plot. False if a request failed."""
    load = replace(load, seed=random.randrange(2**32) if load.seed is None else load.seed)
    trace, kind = _read_scaled(load), "trace" if load.trace else load.traffic
    load = replace(load, concurrency=load.concurrency or [len(find_followers(trace)[None])])
    target, levels = find_target(load), []
    server, path = target.server, load.out / f"{kind}.json"
    load.out.mkdir(parents=True, exist_ok=True)
    settings = {name: value for name, value in vars(load).items() if name not in ("api_key", "out", *load.unused)}
    settings |= {"url": server.name, "served_name": server.model, "route": server.route, "extras": server.extras}
    record = {"ascua": __version__, "started": datetime.now(UTC).isoformat(timespec="seconds"), "settings": settings}
    for clients in load.concurrency:
        levels.append(level := measure(target, load, clients, trace))
        log.info("Concurrency %d: %.1f output tokens/s", clients, level.output_tokens_per_second)
        text = json.dumps(record | {"levels": list(map(asdict, levels))}, indent=1, default=str)
        path.write_text(text)  # kept if interrupted
    title = f"{server.model} at {server.name}: {kind} traffic"
    print_levels(title, levels)
    plot_levels(title, levels, path.with_suffix(".png"))
    print(f"\nWrote {path} and {path.with_suffix('.png')}")
    return not any(level.failures for level in levels)


def find_target(load: Load) -> Target:
    server = Server(base_url(load.url), (load.api_key or "").strip(), load.timeout, load.served_name or "")
    return Target(*asyncio.run(probe(server)))


def measure(target: Target, load: Load, clients: int, trace: Sequence[TraceRequest] = ()) -> Level:
    allow_many_sockets()
    rng = random.Random(None if load.seed is None else f"{load.seed} {clients}")  # no level finds another's prompts
    before, started, best = asyncio.run(read_metrics(target.server)), time.thread_time(), None
    if trace:
        seconds = load.duration or math.inf
        sent = asyncio.run(replay(target.server, target.scale, trace, clients, seconds, rng.getrandbits(64)))
        replies, best = [reply for _, reply in sent], count_best_hits(sent, target.scale)
    else:
        replies = asyncio.run(_send_all(target, load, clients, rng))
    level = summarise(replies, clients, time.thread_time() - started)
    after = asyncio.run(read_metrics(target.server))
    return replace(level, tokens_per_step=tokens_per_step(before, after), best_cached_tokens=best)


def _read_scaled(load: Load) -> list[TraceRequest]:
    if not load.trace:
        return []
    trace = scale_trace(read_trace(load.trace), load.time_scale, load.length_scale, load.max_pause, load.clip_tokens)
    ends: list[float] = []
    for request in trace:
        ends.append(request.pause + (0 if request.after is None else ends[request.after]))
    prompts, replies = sum(each.input_tokens for each in trace), sum(each.output_tokens for each in trace)
    sizes = f"{len(trace):,} requests, with {prompts:,} tokens in and {replies:,} out"
    log.info("The trace has %s. Its pauses alone take %s", sizes, timedelta(seconds=round(min(max(ends), 1e12))))
    return trace


async def _send_all(target: Target, load: Load, clients: int, rng: random.Random) -> list[Reply]:
    prefix = "" if load.traffic == "fixed" else target.scale.text(rng, load.prefix_tokens, begins=True)
    sessions = [rng.randbytes(8).hex() if load.traffic == "agent" else None for _ in range(clients)]
    scripts = [Script(target.scale, random.Random(rng.random()), prefix, load.input_tokens, each) for each in sessions]
    async with target.server.connect() as http:
        if prefix:  # as on a server that has been up for a while
            await ask(http, target.server, [prefix], 1)
        each = await asyncio.gather(*(_converse(http, target.server, script, load) for script in scripts))
    return [reply for replies in each for reply in replies]


async def _converse(http: aiohttp.ClientSession, server: Server, script: Script, load: Load) -> list[Reply]:
    replies = []
    for _ in range(load.requests):
        turns = script.next_turns()
        replies.append(reply := await ask(http, server, turns, load.output_tokens, script.session))
        if not reply.failure:
            script.remember(turns, reply.text)
    return replies
