"""A transfer that cannot go on says so at once, and does not wait for its deadline."""

import queue
import socket
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

from ascua.server.engine.connectors import transport
from ascua.server.engine.connectors.messages import LEADER, Data, Fetch, Get
from ascua.server.engine.connectors.recv_buffer import RecvBuffer
from ascua.server.engine.connectors.send_buffer import SendBuffer

KEY, HEADS = b"key", (0, 1)
HOLDINGS = SimpleNamespace(
    senders=lambda rank: [0], local=lambda rank: [0], heads_of=lambda device: HEADS, drafter="", own_arrays=1
)
HOLDINGS.of_block = lambda count: HOLDINGS


@pytest.fixture
def link():
    """A transport, with what it has `heard`: messages, and the reasons of losses."""
    link = transport.Transport(b"secret", None)
    link.heard = queue.SimpleQueue()
    link.start(lambda message, *_: link.heard.put(message), lambda _, reason: link.heard.put(reason))
    return link


@pytest.mark.parametrize("broken", ["jax.device_get", "ascua.server.engine.connectors.send_buffer.overlap"])
def test_a_block_that_cannot_be_sent_fails_its_transfer(link, caplog, broken):
    buffer = SendBuffer(link, HOLDINGS, SimpleNamespace(local={0: jax.devices()[0]}), 60)
    with mock.patch(broken, side_effect=MemoryError("the cause")):
        buffer.handle(Get(KEY, 0, HEADS), LEADER, [])
        buffer.put(SimpleNamespace(key=KEY, first=0, count=1, rank=0), (jnp.zeros((1, 1)), jnp.ones(1, bool)))
        assert link.heard.get(timeout=30).kind == "damaged"
    assert "the cause" in caplog.text


def test_a_block_that_cannot_be_staged_fails_its_transfer(link, caplog):
    buffer = RecvBuffer(link, HOLDINGS, SimpleNamespace(local={}), ([jax.ShapeDtypeStruct((1, 1), "int8")], None))
    buffer.handle(Fetch(KEY, 0, 1, [(LEADER, HEADS)], 0), LEADER, [])
    assert link.heard.get(timeout=30) == Get(KEY, 0, HEADS)
    buffer.handle(Data(KEY, 0, HEADS, 0), LEADER, [])  # it lacks its frame
    assert link.heard.get(timeout=30).kind == "damaged" and "ValueError" in caplog.text


def test_a_frozen_pool_is_lost_though_its_kernel_takes_the_connection(link, monkeypatch):
    monkeypatch.setattr(transport, "FROZEN_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        link.send(f"127.0.0.1:{frozen.getsockname()[1]}", Get(KEY, 0, HEADS))
        assert link.heard.get(timeout=20) == "it cannot be reached"
