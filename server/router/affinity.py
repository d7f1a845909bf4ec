"""What ties a request to earlier ones: its session, or else the way its prompt begins."""

import asyncio
import logging
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from ..helpers import Helpers
from ..http.session import session_key
from . import prompt_start
from .placement import SESSION_SLACK, Affinity

log = logging.getLogger(__name__)

# The decoder holds the GIL for up to 25 ms a mebibyte, so a thread would spare the streams nothing.
AT_ONCE_BYTES, IN_TURN_BYTES = 2**14, 2**20
PROCESSES, PROCESS_SECONDS = 2, 10.0


class AffinityReader:
    def __init__(self) -> None:
        self._turn, self._helpers, self._threads = asyncio.Lock(), Helpers(), ThreadPoolExecutor(PROCESSES)

    async def read(self, headers: Mapping[str, str], body: bytes) -> Affinity | None:
        if key := session_key(headers, {}):
            return Affinity.of(key, SESSION_SLACK)
        if len(body) < AT_ONCE_BYTES or body.startswith(b"--"):  # the decoder gives up on an upload's first byte
            return prompt_start.read_affinity(body)
        if len(body) < IN_TURN_BYTES:
            async with self._turn:
                began, affinity = time.thread_time(), prompt_start.read_affinity(body)
                await asyncio.sleep(time.thread_time() - began)  # leaves half of the time to others
                return affinity
        try:
            job = self._threads.submit(self._helpers.run, PROCESS_SECONDS, prompt_start.read_affinity, body)
            return await asyncio.wait_for(asyncio.wrap_future(job), PROCESS_SECONDS)
        except (OSError, MemoryError) as error:
            log.warning("Placing a large request by load alone, as it could not be read: %r", error)
            return None

    def close(self) -> None:
        self._helpers.close()
