"""What a server or a router waits for, once it has been told to stop."""

import asyncio
import logging
from collections.abc import Callable

from .connections import HttpConfig

log = logging.getLogger(__name__)

GOODBYE_SECONDS = 3.0  # for the errors of the requests that outlast a drain


async def drain(config: HttpConfig, is_hurried: Callable[[], bool], is_idle: Callable[[], bool] = lambda: True) -> None:
    """Waits until `is_idle`, and then until clients have the rest of their responses. Probes are answered meanwhile."""
    deadline = asyncio.get_running_loop().time() + (seconds := config.drain_seconds)
    if not is_idle() or any(each.is_busy for each in config.connections):
        log.info("Finishing open requests, for up to %g seconds. A second signal ends them now.", seconds)

    async def may_go_on() -> bool:
        await asyncio.sleep(0.05)
        return not is_hurried() and asyncio.get_running_loop().time() < deadline

    while not is_idle() and await may_go_on():
        pass
    busy = config.connections  # it only shrinks, so later requests cannot prolong the wait
    while (busy := {each for each in busy & config.connections if each.is_busy}) and await may_go_on():
        pass
    if busy:
        log.warning("Cutting short the responses on %d connections", len(busy))
