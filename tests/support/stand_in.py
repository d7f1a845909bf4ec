"""The real scheduler, grammars and HTTP layer over the NumPy device, as a replica that stops to order."""

import asyncio
import contextlib
import zlib
from array import array
from collections import deque
from unittest import mock

from starlette.requests import ClientDisconnect

from ascua.server.engine.messages import Logprob, Stats
from ascua.server.engine.process.wire import Report
from ascua.tests.support import fake_device
from ascua.tests.support.agents import VOCAB
from ascua.tests.support.scripted import scripted_server
from ascua.tests.support.tiny import END


class Model:
    """Says `script`, if the pages hold its start. With none, each token follows from the context and the penalty."""

    script, prompt_length = (), 0

    def __call__(self, context, penalty=0, mask=-1):
        if self.script:
            said = context[self.prompt_length :]
            return [*self.script, END][len(said)] if said == self.script[: len(said)] else END
        first = zlib.crc32(array("i", context)) + penalty
        liked = [*(token % 128 for token in range(first, first + 128)), *range(END, VOCAB)]  # ASCII, or else a marker
        return next((token for token in liked if mask >> token & 1), None)


class Engine:
    """Gives one token for each write, so that streams repeat event for event. After `left` of them comes `then`."""

    def __init__(self, model, **sizes):
        sizes |= {"vocab": VOCAB, "page_size": 64, "pages": 32, "max_context": 1024, "step_tokens": 512}
        self._core, self._model, self._outputs = fake_device.make_core(**sizes), model, deque()
        self.requests, self.left, self.then, self.service = [], None, self.hang_up, None

    @property
    def streams(self):
        return {stream for stream, _ in self.service._open.values()} if self.service else set()

    def submit(self, requests):
        self.requests += requests
        self._model.prompt_length = len(requests[0].prompt)
        self._core.scheduler.submit(*requests)

    def abort(self, ids):
        for id in ids:
            self._core.scheduler.end(id)
        self._outputs = deque(output for output in self._outputs if output.id not in ids)

    def hang_up(self):
        for stream in self.streams:
            stream.put(ClientDisconnect())
            self.service.close(stream)

    async def report(self):
        while True:
            await asyncio.sleep(0 if self.streams else 0.002)
            if not self.streams or any(stream._pieces for stream in self.streams):
                continue
            if self.left == 0:
                self.left = None
                self.then()
            elif self._outputs:
                self.left = self.left and self.left - 1
                return Report([self._scored(self._outputs.popleft())], Stats())
            else:
                self._outputs += (each for output in self._core.step() for each in output.one_by_one())

    def _scored(self, output):
        is_wanted = output.token is not None and self.requests[-1].logprobs is not None
        return output._replace(logprob=Logprob(output.token, -output.token / 8, [])) if is_wanted else output


@contextlib.contextmanager
def stand_ins(folder, *sizes):
    """Their model, and a server for each of the `sizes`."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(fake_device, VOCAB=VOCAB, next_token=(model := Model())))
        servers = [
            stack.enter_context(scripted_server(folder, vocab=VOCAB, context=1024, engine=Engine(model, **own)))
            for own in sizes
        ]
        for server in servers:
            server.engine.service = server.service
        yield model, servers
