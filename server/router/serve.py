"""The life of a router: listen, find the replicas, serve, drain."""

import asyncio
import contextlib
import logging
import resource
import signal
from collections.abc import Callable
from dataclasses import dataclass

import hypercorn.asyncio

from ..api.gate import Keys
from ..api.listening import http_config, listen, url_of
from .app import create_app
from .pool import Pool
from .proxy import Proxy
from .sources import Source
from .upstream import open_http

log = logging.getLogger(__name__)

DRAIN_SECONDS = 120.0
GOODBYE_SECONDS = 3.0  # for the last bytes of each response


@dataclass(frozen=True)
class RouterOptions:
    host: str
    port: int
    api_key: list[str]
    allow_no_key: bool
    replica: list[str]


async def route(options: RouterOptions) -> None:
    """Returns once a signal has drained the router. Raises if it cannot start."""
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    _allow_many_sockets()
    await run(options, signals, lambda url: print(f"Ascua's router is listening at {url}", flush=True))


async def run(options: RouterOptions, signals: asyncio.Queue[None], announce: Callable[[str], None]) -> None:
    if not options.replica:
        raise ValueError("give at least one --replica, as http://HOST:PORT or dns+http://NAME:PORT")
    keys, sources = Keys(options.api_key), [Source.parse(text) for text in options.replica]
    listener = listen(options.host, options.port, beyond_loopback=bool(keys) or options.allow_no_key)
    url, known, closed = url_of(listener), asyncio.Event(), asyncio.Event()
    async with open_http() as http, asyncio.TaskGroup() as tasks:
        proxy = Proxy(Pool(sources, http), http)
        following = tasks.create_task(proxy.pool.follow(known))
        await known.wait()  # or the first sessions would all go to the replica that answered first
        app, config = create_app(proxy, keys), http_config(listener)
        serving = tasks.create_task(hypercorn.asyncio.serve(app, config, shutdown_trigger=closed.wait))  # pyright: ignore
        announce(url)
        await _drain(proxy, signals)
        proxy.stop()
        closed.set()
        await asyncio.wait([serving], timeout=GOODBYE_SECONDS)
        serving.cancel()
        following.cancel()


async def _drain(proxy: Proxy, signals: asyncio.Queue[None]) -> None:
    await signals.get()
    proxy.is_draining = True
    if proxy.open_requests:
        log.info("Finishing open requests, for up to %.0f seconds. A second signal ends them now.", DRAIN_SECONDS)
    deadline = asyncio.get_running_loop().time() + DRAIN_SECONDS
    while proxy.open_requests and signals.empty() and asyncio.get_running_loop().time() < deadline:
        await asyncio.sleep(0.05)


def _allow_many_sockets() -> None:
    """A stream takes two, and the usual soft limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS reports a hard limit that it does not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
