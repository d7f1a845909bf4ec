"""A set of like replicas, kept up to date."""

import asyncio
import logging
from collections.abc import Callable

import aiohttp

from .replica import Replica
from .sources import Source

log = logging.getLogger(__name__)

PROBE_EVERY_SECONDS = 1.0
LOOK_UP_EVERY_SECONDS = 5.0


class Pool:
    def __init__(self, sources: list[Source], http: aiohttp.ClientSession, role: str | None = None) -> None:
        self.replicas: dict[str, Replica] = {}  # by address. One that has left its name stays until it is idle.
        self.probe_headers: Callable[[], dict[str, str]] = dict
        self.known = asyncio.Event()  # once every replica that was there at the start has been probed
        self._sources, self._http, self._role = sources, http, role

    @property
    def ready(self) -> list[Replica]:
        listed = self._listed()
        return [replica for replica in self.replicas.values() if replica.is_ready and replica.address in listed]

    async def follow(self) -> None:
        async with asyncio.TaskGroup() as watchers:
            while True:
                await asyncio.gather(*(source.refresh() for source in self._sources))
                unknown = sorted(each for each in self._listed().items() if each[0] not in self.replicas)
                new = [Replica(address, self._role, tls_name) for address, tls_name in unknown]
                await asyncio.gather(*(replica.probe(self._http, self.probe_headers()) for replica in new))
                for replica in new:
                    self.replicas[replica.address] = replica
                    watchers.create_task(self._watch(replica))
                self.known.set()
                await asyncio.sleep(LOOK_UP_EVERY_SECONDS)

    async def _watch(self, replica: Replica) -> None:
        while replica.address in self._listed() or replica.open_requests:
            await asyncio.sleep(PROBE_EVERY_SECONDS)
            await replica.probe(self._http, self.probe_headers())
        del self.replicas[replica.address]
        log.info("Replica %s has left", replica.address)

    def _listed(self) -> dict[str, str | None]:
        """Each address, with the name that its certificate must have."""
        return {address: each.host if each.has_tls else None for each in self._sources for address in each.addresses}
