"""What the router knows of one replica."""

import asyncio
import contextlib
import logging
import re
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from typing import Literal

import aiohttp
import msgspec

log = logging.getLogger(__name__)

PROBE_SECONDS = 5.0
FROZEN_SECONDS = 30.0  # a replica that sends nothing for this long, not even to a probe, will not finish its requests
# Prometheus's own parser would go through every histogram, of every replica, every second.
GAUGE = re.compile(rb"^vllm:num_requests_(running|waiting)(?:\{.*\})? (\d+)", re.MULTILINE)

Outcome = Literal["answered", "busy", "unreachable", "failed", "cut_short", "drained", "declined", "client_left"]


class _Readiness(msgspec.Struct):
    role: str
    transfer_port: int | None


class Replica:
    def __init__(self, address: str, role: str | None = None, tls_name: str | None = None) -> None:
        """With a role, it is not ready unless it says that it has that one."""
        self.address, self._role, self.tls_name = address, role, tls_name
        self.scheme = "https" if tls_name else "http"
        self.transfer_address = ""  # of a prefill pool
        self.state = "unknown"
        self.heard = time.monotonic()  # when it last sent anything
        self.outcomes: Counter[Outcome] = Counter()
        self.responses: set[aiohttp.ClientResponse] = set()  # that are being read
        self._visits: set[asyncio.Timeout] = set()
        self._extra_load = 0

    @property
    def is_ready(self) -> bool:
        return self.state == "ready"

    @property
    def open_requests(self) -> int:
        return len(self._visits) + len(self.responses)

    @property
    def load(self) -> int:
        """Our own requests as of now, and the rest as of the last probe. One that waits counts twice."""
        return self.open_requests + self._extra_load

    @contextlib.asynccontextmanager
    async def visit(self) -> AsyncIterator[None]:
        """Holds one request until its response begins. Raises TimeoutError if the replica is abandoned meanwhile."""
        async with asyncio.timeout(None) as deadline:
            self._visits.add(deadline)
            try:
                yield
            finally:
                self._visits.remove(deadline)

    def expect_request(self) -> None:
        """One that will reach it by another way. The next probe corrects the count."""
        self._extra_load += 1

    def abandon(self) -> None:
        for deadline in self._visits:
            if not deadline.expired():
                deadline.reschedule(0)
        for response in self.responses:
            response.close()  # which fails its next read

    async def probe(self, http: aiohttp.ClientSession, headers: Mapping[str, str]) -> None:
        try:
            async with asyncio.timeout(PROBE_SECONDS):
                state = await self._ask(http, headers)
        except (aiohttp.ClientError, OSError) as error:
            state = "silent" if isinstance(error, TimeoutError) else "unreachable"
            if isinstance(error, aiohttp.ClientSSLError):
                state += f" over TLS: {error.__cause__}"
            # Silence on one request proves nothing: a whole reply or a long prefill may take an hour.
            if time.monotonic() > self.heard + FROZEN_SECONDS:
                self.abandon()
        if state != self.state:
            log.log(logging.INFO if state == "ready" else logging.WARNING, "Replica %s is %s", self.address, state)
        self.state = state

    async def _ask(self, http: aiohttp.ClientSession, headers: Mapping[str, str]) -> str:
        status, body = await self._get(http, "/ready", headers)
        if status != 200:
            return "without this router's ASCUA_CLUSTER_SECRET" if status == 403 and headers else "not ready"
        if self._role and not self._read_role(body):
            return f"not a server with --role {self._role}"
        ours, counts = self.open_requests, Counter[bytes]()
        _, metrics = await self._get(http, "/metrics", {})
        for name, value in GAUGE.findall(metrics):
            counts[name] += int(value)
        others = counts.total() - max(ours, self.open_requests)
        self._extra_load = max(others, 0) + counts[b"waiting"]
        return "ready"

    def _read_role(self, body: bytes) -> bool:
        try:
            said = msgspec.json.decode(body, type=_Readiness)
        except msgspec.DecodeError:
            return False
        self.transfer_address = f"{self.address.rpartition(':')[0]}:{said.transfer_port}"
        return said.role == self._role

    async def _get(self, http: aiohttp.ClientSession, path: str, headers: Mapping[str, str]) -> tuple[int, bytes]:
        url = f"{self.scheme}://{self.address}{path}"
        async with http.get(url, headers=headers, allow_redirects=False, server_hostname=self.tls_name) as response:
            self.heard = time.monotonic()
            return response.status, await response.read()
