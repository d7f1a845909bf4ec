"""The life of a router: listen, find the replicas, serve, drain."""

import asyncio
import gc
import os
import signal
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import hypercorn.asyncio

from ...sharding.cluster import read_secret
from ..http.auth import Keys
from ..http.cors import cors
from ..http.draining import GOODBYE_SECONDS, drain
from ..http.listening import allow_many_sockets, http_config, listen, url_of
from ..http.observer import Observer
from ..http.options import HttpOptions
from ..http.tls import replica_context
from .app import create_app
from .pool import Pool
from .proxy import Proxy
from .sources import Source
from .upstream import open_http


@dataclass(frozen=True)
class RouterOptions(HttpOptions):
    host: str
    port: int
    api_key: list[str]
    allow_no_key: bool
    replica: list[str]
    prefill: list[str] = field(default_factory=list)
    decode: list[str] = field(default_factory=list)
    replica_ca_certs: Path | None = None


async def route(options: RouterOptions) -> None:
    """Returns once a signal has drained the router. Raises if it cannot start."""
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    allow_many_sockets()
    gc.freeze()  # or a full collection walks every module while streams wait
    await run(options, signals, lambda url: print(f"Ascua's router is listening at {url}", flush=True))


async def run(options: RouterOptions, signals: asyncio.Queue[None], announce: Callable[[str], None]) -> None:
    if [bool(options.replica), bool(options.prefill), bool(options.decode)] not in ([1, 0, 0], [0, 1, 1]):
        raise ValueError("give at least one --replica, or else both --prefill and --decode")
    keys, secret = Keys(options.api_key), read_secret(os.environ) if options.prefill else b""
    serving, prefilling = ([*map(Source.parse, urls)] for urls in (options.replica or options.decode, options.prefill))
    has_tls = any(source.has_tls for source in [*serving, *prefilling])
    if options.replica_ca_certs and not has_tls:
        raise ValueError("--replica-ca-certs does nothing without a replica at https://")
    tls, allowing = replica_context(options, options.replica_ca_certs) if has_tls else None, cors(options)
    observer = Observer(keys, options.otlp_traces_endpoint, "router")
    listener = listen(options.host, options.port, beyond_loopback=bool(keys) or options.allow_no_key)
    url, config, closed = url_of(listener, options), http_config(listener, options), asyncio.Event()
    async with open_http(tls) as http, asyncio.TaskGroup() as tasks:
        pools = Pool(serving, http, "decode" if prefilling else None), Pool(prefilling, http, "prefill")
        proxy, following = Proxy(*pools, secret, http), [tasks.create_task(pool.follow()) for pool in pools]
        for pool in pools:
            await pool.known.wait()  # or the first sessions would all go to the replica that answered first
        app = allowing(create_app(proxy, keys, observer))
        answering = tasks.create_task(hypercorn.asyncio.serve(app, config, shutdown_trigger=closed.wait))  # pyright: ignore
        announce(url)
        await signals.get()
        proxy.is_draining = True
        await drain(config, lambda: not signals.empty())
        proxy.stop()
        closed.set()
        await asyncio.wait([answering], timeout=GOODBYE_SECONDS)
        for task in (answering, *following):
            task.cancel()
        await observer.close()
