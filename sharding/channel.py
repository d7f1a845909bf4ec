"""The link between a leader and its followers: ZeroMQ, encrypted with keys that only the cluster's secret gives.

ZeroMQ's own thread sends heartbeats, so a host that is busy compiling still answers, and one that is frozen does not.
"""

import functools
import hashlib
import hmac
import logging
import struct
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from .cluster import SECRET_VARIABLE, Cluster

log = logging.getLogger(__name__)

GRACE_SECONDS = 0.5  # after a host has left, to read its last message and close in good order
GREETING = struct.Struct("<32sI")  # proof of the secret, and the host's index
WELCOME = "welcome"
LOOPBACK = {"localhost": "127.0.0.1", "127.0.0.1": "127.0.0.1", "[::1]": "[::1]"}
HANDSHAKE_FAILED = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL


class Channel:
    """For one thread at a time."""

    def __init__(
        self,
        cluster: Cluster,
        secret: bytes,
        join_seconds: float,
        silence_seconds: float,
        on_loss: Callable[[str], Any],
    ) -> None:
        """Waits for every host. From then on, another thread calls `on_loss` if one leaves or falls silent."""
        self.cluster, self._closed = cluster, threading.Event()
        keys = hashlib.scrypt(secret, salt=b"ascua hosts", n=2**14, r=8, p=1, dklen=64)
        key, self._proof = z85.encode(keys[:32]), keys[32:]
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER if cluster.host_index else zmq.ROUTER)
        self._events = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | HANDSHAKE_FAILED)
        self._followers: dict[bytes, int] = {}  # each one's index, by its address
        self._connections: dict[int, int] = {}  # and by its file descriptor
        self._socket.sndhwm = self._socket.rcvhwm = 0  # a full queue would drop plans
        self._socket.heartbeat_ivl, self._socket.heartbeat_timeout = (int(silence_seconds * n) for n in (200, 800))
        self._socket.linger = int(2000 * GRACE_SECONDS)
        try:
            (self._join if cluster.host_index else self._gather)(key, time.monotonic() + join_seconds)
        except BaseException:
            self._context.destroy()
            raise
        self._watcher = threading.Thread(target=self._watch, args=(silence_seconds, on_loss), daemon=True)
        self._watcher.start()

    def send(self, value: Any) -> None:
        """From the leader to every follower, or from a follower to the leader. It never waits."""
        message = _encoder.encode(value)
        if self.cluster.host_index:
            self._socket.send(message)
        for address in self._followers:
            self._socket.send_multipart([address, message])

    def receive(self, seconds: float, kind: Any) -> Any:
        """A value of that type, or None if nothing comes."""
        if not self._socket.poll(int(seconds * 1000)):
            return None
        *sender, message = self._socket.recv_multipart()
        return _decoder(kind).decode(message) if not sender or sender[0] in self._followers else None

    def exchange(self, value: Any) -> list[Any]:
        """Every host's value, on every host. It waits for as long as they all live."""
        if self.cluster.host_index:
            self.send(value)
            return msgspec.msgpack.decode(self._socket.recv())
        values = {0: value}
        while len(values) < self.cluster.hosts:
            sender, *_, message = self._socket.recv_multipart()
            if sender in self._followers:
                values[self._followers[sender]] = msgspec.msgpack.decode(message)
        self.send(ordered := [values[index] for index in sorted(values)])
        return msgspec.to_builtins(ordered)

    def close(self) -> None:
        """Delivers what was sent."""
        self._closed.set()
        self._watcher.join()
        self._context.destroy()

    def _gather(self, key: bytes, deadline: float) -> None:
        cluster, socket = self.cluster, self._socket
        socket.curve_server, socket.curve_secretkey, socket.ipv6 = True, key, cluster.is_ipv6
        try:
            socket.bind(f"tcp://{LOOPBACK.get(cluster.leader, '*')}:{cluster.port}")
        except zmq.ZMQError as error:
            raise ValueError(f"cannot listen for the other hosts at port {cluster.port}: {error.strerror}") from error
        while missing := sorted(set(range(1, cluster.hosts)) - set(self._followers.values())):
            if time.monotonic() > deadline:
                self._refuse(f"host {', '.join(map(str, missing))} did not join in time; see --join-timeout")
            while event := self._next_event(0):
                if event["event"] & HANDSHAKE_FAILED:
                    log.warning("Refused a connection at port %d: it lacks this %s", cluster.port, SECRET_VARIABLE)
                elif event["value"] in self._connections:
                    self._refuse(f"host {self._connections[event['value']]} left before all had joined")
            if socket.poll(100):
                self._admit(*socket.recv_multipart(copy=False))
        self.send(WELCOME)

    def _admit(self, address: zmq.Frame, greeting: zmq.Frame, *_: zmq.Frame) -> None:
        proof, index = GREETING.unpack(greeting.bytes) if len(greeting) == GREETING.size else (b"", 0)
        if not hmac.compare_digest(proof, self._proof):
            return
        is_taken, self._followers[address.bytes] = index in self._followers.values(), index
        self._connections[int(greeting.get(zmq.SRCFD))] = index
        if is_taken:
            self._refuse(f"two hosts have --host-index {index}")
        if index >= self.cluster.hosts:
            self._refuse(f"a host has --host-index {index}, but host 0 has --hosts {self.cluster.hosts}")

    def _refuse(self, reason: str) -> None:
        self.send(reason)
        raise ValueError(reason)

    def _join(self, key: bytes, deadline: float) -> None:
        socket, leader = self._socket, f"host 0 at {self.cluster.coordinator}"
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_serverkey, socket.ipv6 = zmq.curve_public(key), self.cluster.is_ipv6
        socket.connect(f"tcp://{self.cluster.coordinator}")  # it tries again, and looks the name up each time
        socket.send(GREETING.pack(self._proof, self.cluster.host_index))
        while not socket.poll(100):
            if time.monotonic() > deadline:
                raise ValueError(f"{leader}, or another host, did not join in time; see --join-timeout")
            if (event := self._next_event(0)) and not socket.poll(int(1000 * GRACE_SECONDS)):
                is_refused = event["event"] & HANDSHAKE_FAILED
                raise ValueError(f"{leader} has another {SECRET_VARIABLE}" if is_refused else f"{leader} has left")
        if (answer := _decoder(str).decode(socket.recv())) != WELCOME:
            raise ValueError(answer)

    def _watch(self, silence_seconds: float, on_loss: Callable[[str], Any]) -> None:
        while not self._closed.is_set():
            event = self._next_event(0.1)
            if not event or event["event"] != zmq.EVENT_DISCONNECTED:
                continue
            index = 0 if self.cluster.host_index else self._connections.get(event["value"])
            if index is not None and not self._closed.wait(GRACE_SECONDS):
                on_loss(f"host {index} has exited, or was silent for {silence_seconds:g} seconds")

    def _next_event(self, seconds: float) -> Any:
        return recv_monitor_message(self._events) if self._events.poll(int(seconds * 1000)) else None


_encoder = msgspec.msgpack.Encoder(enc_hook=lambda array: (array.shape, array.astype("<i4", copy=False).tobytes()))


@functools.cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder:
    return msgspec.msgpack.Decoder(kind, dec_hook=lambda _, sent: np.frombuffer(sent[1], "<i4").reshape(sent[0]))
