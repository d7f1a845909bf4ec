"""Where requests come in: each gets its affinity, a prefill pool if there are any, and a relay."""

import random

import aiohttp
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from ..http import offer
from ..http.errors import ApiError
from .affinity import AffinityReader
from .downstream import serving
from .placement import choose
from .pool import Pool
from .relay import Fleet, Relay
from .replica import Replica


class Proxy:
    def __init__(self, pool: Pool, prefill: Pool, secret: bytes, http: aiohttp.ClientSession) -> None:
        """`pool` answers. If it is of decode pools, each request offers one of `prefill` to them."""
        self.pool, self.prefill, self._secret, self.fleet = pool, prefill, secret, Fleet(pool, http)
        # Queued work passes through no router, so a decode pool's probes name a prefill pool for it, or none.
        if secret:
            pool.probe_headers = lambda: self._offer(random.choice([*prefill.ready] or [None]))
        self._affinities = AffinityReader()
        self.is_draining = False

    def refusal(self) -> ApiError | None:
        if self.is_draining:
            return ApiError(503, "The router is shutting down.")
        return None if self.pool.ready else ApiError(503, "No replica is ready.")

    def stop(self) -> None:
        """Gives every open request an error."""
        self.is_draining = self.fleet.has_stopped = True
        for replica in self.pool.replicas.values():
            replica.abandon()
        self._affinities.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with serving(receive, send) as client:
            affinity = await self._affinities.read(Headers(scope=scope), scope["body"])
            scope["headers"] = [header for header in scope["headers"] if header[0] != offer.HEADER.encode()]
            # Once for all attempts: it has the prompt's pages, and a deadly request can kill no second one.
            if scope["body"] and (prefill := choose(self.prefill.ready, affinity)):
                prefill.expect_request()
                scope["headers"] += [(name.encode(), value.encode()) for name, value in self._offer(prefill).items()]
            await Relay(self.fleet, scope, affinity, client).run()

    def _offer(self, prefill: Replica | None) -> dict[str, str]:
        return {offer.HEADER: offer.sign_offer(self._secret, prefill.transfer_address if prefill else offer.NONE)}
