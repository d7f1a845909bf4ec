"""The life of a server: listen, load, serve, drain."""

import asyncio
import gc
import json
import logging
import os
import shlex
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import hypercorn.asyncio

from ..checkpoints.folder import find_model
from ..sharding.cluster import read_secret
from .api.stored.store import ResponseStore
from .batch_worker import open_queue
from .chat.prompts import Prompter
from .engine.options import Options
from .engine.process.client import WORKER, EngineProcess
from .http.app import create_app
from .http.auth import Keys
from .http.connections import HttpConfig
from .http.cors import cors
from .http.draining import GOODBYE_SECONDS, drain
from .http.listening import allow_many_sockets, http_config, listen, url_of
from .http.observer import Observer
from .http.options import HttpOptions
from .http.service import Loaded, Service

log = logging.getLogger(__name__)

SWITCH_SECONDS = 0.0005  # for which each write of the event loop may wait, while a thread reads a request
FAILED_SECONDS = 2.0  # for probes to see that it has


@dataclass(frozen=True)
class ServerOptions(HttpOptions):
    host: str
    port: int
    served_name: list[str]
    api_key: list[str]
    allow_no_key: bool
    max_waiting: int
    queue: str | None
    queue_lease: int
    allowed_media_domains: Sequence[str] = ()
    store_responses: bool = False
    operator_key: Sequence[str] = ()
    profile_dir: Path = Path("profiles")
    metrics_by_account: bool = False


async def serve(model: str, options: Options, server: ServerOptions, worker: Sequence[str] = WORKER) -> None:
    """Returns once a signal has drained the server. Raises if it cannot start, or if its engine dies."""
    allow_many_sockets()
    keys, allowing = Keys(server.api_key, server.operator_key), cors(server)
    role = "" if options.role == "both" else options.role
    observer = Observer(keys, server.otlp_traces_endpoint, role, server.metrics_by_account)
    secret = b"" if options.role == "both" else read_secret(os.environ)
    names = list(dict.fromkeys([*server.served_name, model]))
    service = Service(names, server.max_waiting, secret, server.allowed_media_domains, observer)
    responses, pulls = ResponseStore(server.queue, is_on=server.store_responses), options.role != "prefill"
    store, batch_worker = open_queue(service, responses, server.queue, server.queue_lease, pulls=pulls)
    listener = listen(server.host, server.port, beyond_loopback=bool(keys) or server.allow_no_key)
    url, config = url_of(listener, server), http_config(listener, server)
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.append, number)

    async def load_and_serve(engine: EngineProcess) -> None:
        folder = await _in_background(lambda: find_model(model, options.revision, may_be_config=options.random_weights))
        prompter = await asyncio.to_thread(Prompter.of, folder, options)
        capacity = await engine.load(model, folder, options)
        log.info("Ready")
        print(f"\nAscua is ready at {url}. Try:\n\n{_curl_line(url, prompter.has_template, bool(keys))}\n", flush=True)
        gc.freeze()  # or a full collection walks every module and the vocabulary while streams wait
        watching = asyncio.create_task(engine.watch(service.note_silence))
        try:
            sys.setswitchinterval(SWITCH_SECONDS)
            await service.serve(Loaded(engine, prompter, capacity))
        finally:
            watching.cancel()

    closed = asyncio.Event()
    app = allowing(create_app(service, keys, store, responses, server.profile_dir.absolute()))
    http = asyncio.create_task(hypercorn.asyncio.serve(app, config, shutdown_trigger=closed.wait))  # pyright: ignore
    log.info("Listening at %s, and loading %s", url, model)
    engine = await EngineProcess.spawn(worker)
    tasks = [*map(asyncio.create_task, [load_and_serve(engine), _drain(service, engine, config, signals)])]
    pulling = asyncio.create_task(batch_worker.run() if batch_worker else asyncio.sleep(0))
    try:
        done, _ = await asyncio.wait([http, *tasks], return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        has_failed = bool(service.failure)
        service.fail(service.failure or "the server shut down")
        await pulling
        await engine.stop(is_sound=bool(service.loaded) and not has_failed)
        if has_failed:
            await asyncio.sleep(FAILED_SECONDS)
        closed.set()
        await asyncio.wait([http], timeout=GOODBYE_SECONDS)
        await responses.flush()
        await observer.close()


async def _drain(service: Service, engine: EngineProcess, config: HttpConfig, signals: list[int]) -> None:
    while not signals and not engine.drain_wanted.is_set():
        await asyncio.sleep(0.05)
    service.is_draining = True
    await drain(config, lambda: len(signals) > 1, lambda: service.is_idle)


async def _in_background[T](function: Callable[[], T]) -> T:
    """Like asyncio.to_thread, but the process does not wait for it to exit: a download can take hours."""
    future: Future[T] = Future()

    def run() -> None:
        future.set_running_or_notify_cancel()
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


def _curl_line(url: str, has_template: bool, needs_key: bool) -> str:
    question = {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 100}
    route, body = ("chat/completions", question) if has_template else ("completions", {"prompt": "The sky is"})
    key = ' -H "Authorization: Bearer $KEY"' if needs_key else ""  # the key itself stays out of logs
    return f"curl {shlex.quote(f'{url}/v1/{route}')}{key} -H 'Content-Type: application/json' -d '{json.dumps(body)}'"
