"""One host's part in transfers, put together for its pool's role."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp

from ....model.decoder import Decoder
from ....sharding.cluster import read_secret
from ..hosts import Hosts
from ..kv_cache.connector import KVConnector
from ..options import Options
from ..runner.pipeline import Pipeline
from ..runner.runner import Runner
from ..scheduler.scheduler import Scheduler
from .blocks import Holdings
from .exporter import Exporter
from .importer import Importer
from .messages import LEADER
from .recv_buffer import RecvBuffer
from .send_buffer import SendBuffer
from .transport import Peer, Transport


class PoolLink:
    def __init__(
        self,
        runner: Runner | Pipeline,
        decoder: Decoder,
        identity: dict[str, str],
        drafter: str,
        options: Options,
        hosts: Hosts,
    ) -> None:
        """Every host of the pool makes its own at the same point of start-up."""
        is_prefill, seconds = options.role == "prefill", options.transfer_timeout
        host = hosts.address if hosts.index else options.transfer_host or "127.0.0.1"
        self._transport = Transport(
            read_secret(os.environ), (host, options.transfer_port) if is_prefill or hosts.index else None
        )
        address = f"[{host}]:{self._transport.port}" if ":" in host else f"{host}:{self._transport.port}"
        holdings = Holdings(
            decoder.cache, decoder.layout.mesh, hosts.exchange(address if hosts.index else LEADER), hosts.index, drafter
        )
        self._transport.own_hosts = holdings.addresses
        self._buffer: SendBuffer | RecvBuffer
        if is_prefill:
            self._buffer = SendBuffer(self._transport, holdings, runner.devices, 2 * seconds)
            runner.blocks = runner.blocks._replace(put=self._buffer.put)
            self._make_lead = partial(Exporter, self._transport, holdings, identity=identity, seconds=seconds)
        else:
            shapes = (
                decoder.cache.shapes(runner.limits.block_pages),
                decoder.cache.state and decoder.cache.state.block(),
            )
            self._buffer = RecvBuffer(self._transport, holdings, runner.devices, shapes)
            runner.blocks = runner.blocks._replace(take=self._buffer.take)
            self._make_lead = partial(
                Importer,
                self._transport,
                holdings,
                identity=identity,
                kv_dtype=jnp.dtype(decoder.kv_dtype).name,
                seconds=seconds,
                fewest_tokens=options.min_transfer_tokens,
            )
        if hosts.index:
            self._transport.start(self._buffer.handle, self._buffer.lose)

    @property
    def port(self) -> int:
        return self._transport.port

    def lead(self, scheduler: Scheduler, defer: Callable[[Callable[[], None]], None]) -> KVConnector:
        """On the leader. `defer` hands a call to the scheduler's thread."""
        lead = self._make_lead(scheduler)

        def on_message(message: Any, sender: Peer, payload: list[Any]) -> None:
            if not self._buffer.handle(message, sender, payload):
                defer(partial(lead.handle, message, sender))

        def on_loss(peer: Peer, reason: str) -> None:
            self._buffer.lose(peer, reason)
            defer(partial(lead.lose, peer, reason))

        self._transport.start(on_message, on_loss)
        return lead
