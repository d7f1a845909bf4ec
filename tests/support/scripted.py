"""The real tokenizer and HTTP layer over an engine that plays back chosen tokens."""

import asyncio
import contextlib
import socket
import threading

import hypercorn.asyncio

from ascua.server.api.stored.store import ResponseStore
from ascua.server.batch_worker import open_queue
from ascua.server.chat.prompts import Prompter
from ascua.server.engine.messages import Capacity, EngineDied, Logprob, Output, Stats
from ascua.server.engine.process.wire import Report
from ascua.server.http.app import create_app
from ascua.server.http.auth import Keys
from ascua.server.http.listening import http_config
from ascua.server.http.observer import Observer
from ascua.server.http.service import Loaded, Service
from ascua.tests.support.live import Client, wait_for


class ScriptedEngine:
    """Gives every request `script`, `step` tokens at a time. A Finish in the script ends it so; None holds it."""

    def __init__(self):
        self.pause = 0.001
        self.script, self.step, self.requests, self.playing = [], 1, [], {}

    def submit(self, requests):
        self.requests += requests
        self.playing |= {request.id: self._outputs(request, self.script) for request in requests}

    def abort(self, ids):
        for id in ids:
            self.playing.pop(id, None)

    async def report(self):
        while True:
            await asyncio.sleep(self.pause)
            steps = [next(outputs, None) for outputs in self.playing.values() for _ in range(self.step)]
            if outputs := [output for output in steps if output]:
                self.abort([output.id for output in outputs if output.finish])
                return Report(outputs, Stats())

    def _outputs(self, request, script):
        begun = len(request.output)
        for count, token in enumerate(script[begun:], begun + 1):
            if not isinstance(token, int):
                yield token and Output(request.id, finish=token)
                return
            finish = "stop" if token in request.stop_tokens else "length" if count == request.max_tokens else None
            logprob = None if request.logprobs is None else Logprob(token, -0.5, [(token, -0.5)][: request.logprobs])
            yield Output(request.id, token, finish, logprob, queued_seconds=0.0 if count == begun + 1 else None)
            if finish:
                return


@contextlib.contextmanager
def scripted_server(
    folder,
    names=("tiny",),
    keys=(),
    max_waiting=8,
    vocab=259,
    context=100_000,
    queue="off",
    lease=30,
    script=(),
    pause=0.001,
    engine=None,
    max_patches=0,
    media_hosts=(),
    store_responses=False,
    operator_keys=(),
    by_account=False,
):
    """A client of the server, with its `engine`, `service` and `loop`."""
    engine, closed = engine or ScriptedEngine(), threading.Event()
    keys = Keys(keys, operator_keys)
    service = Service(list(names), max_waiting, b"", media_hosts, Observer(keys, by_account=by_account))
    engine.script, engine.pause = script, pause
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"

    async def deliver():
        capacity = Capacity(vocab, context, 2, 16, 64, max_patches=max_patches)
        with contextlib.suppress(EngineDied):
            await service.serve(Loaded(engine, Prompter(folder), capacity))

    async def run():
        delivering, config = asyncio.create_task(deliver()), http_config(listener)
        responses = ResponseStore(queue, is_on=store_responses)
        store, batch_worker = open_queue(service, responses, queue, lease, pulls=True)
        app, pulling = (
            create_app(service, keys, store, responses),
            asyncio.create_task(batch_worker.run() if batch_worker else asyncio.sleep(0)),
        )
        await hypercorn.asyncio.serve(app, config, shutdown_trigger=lambda: asyncio.to_thread(closed.wait))
        service.is_draining = True
        await pulling
        await responses.flush()
        delivering.cancel()

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=lambda: asyncio.run(run(), loop_factory=lambda: loop), daemon=True)
    thread.start()
    try:
        wait_for(lambda: service.loaded)
        with Client(url) as client:
            client.engine, client.service, client.loop = engine, service, loop
            yield client
    finally:
        closed.set()
        thread.join(10)
