"""Carries pages between the leader's first device and the stores, outside the engine's loop."""

import errno
import logging
import math
import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import jax
import numpy as np

from ..plan import Move
from ..runner.moving import empty_block
from .carrier import Carrier, OnRead, OnSnapshot, OnWritten
from .stores import Store, sealed, unseal

log = logging.getLogger(__name__)

STUCK_SECONDS = 5.0  # in one call to a store
COPIERS = 4
Job = Callable[[], object]


class Workers:
    """Unlike an executor's, these threads work on while Python exits, and do not hold it up if a disk has hung."""

    def __init__(self, count: int) -> None:
        jobs = queue.SimpleQueue[Job | None]()
        self.submit: Callable[[Job], None] = jobs.put
        for _ in range(count):
            threading.Thread(target=self._work, args=(jobs,), daemon=True).start()
            weakref.finalize(self, jobs.put, None).atexit = False

    @staticmethod
    def _work(jobs: queue.SimpleQueue[Job | None]) -> None:
        while job := jobs.get():
            job()
            del job


class Lane:
    """A store, with the one thread that does its orders."""

    def __init__(self, name: str, store: Store) -> None:
        self.name, self.store, self.workers, self.busy_since = name, store, Workers(1), math.inf
        self._last_complaint = ""

    def attempt(self, call: Callable[..., Any], *arguments: Any) -> tuple[Any, str]:
        """Its result, or else the kind of its fault."""
        self.busy_since = time.monotonic()
        try:
            return call(*arguments), ""
        except Exception as error:
            complaint = f"The {self.name} tier failed: {getattr(error, 'strerror', None) or repr(error)}"
            log.log(logging.DEBUG if complaint == self._last_complaint else logging.WARNING, complaint)
            self._last_complaint = complaint
            is_full = isinstance(error, MemoryError) or getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT)
            return None, "full" if is_full else "failed"
        finally:
            self.busy_since = math.inf


class ThreadCarrier(Carrier):
    def __init__(
        self,
        stores: dict[str, Store],
        namespace: bytes,
        shapes: tuple[Any, Any],
        device: Any,
        defer: Callable[[Job], None],
    ) -> None:
        """`shapes` are those of a block and of a snapshot, and `defer` hands a call to the engine's loop."""
        self._lanes, self._copiers = {name: Lane(name, store) for name, store in stores.items()}, Workers(COPIERS)
        self._namespace, self._shapes, self._device, self._defer = namespace, shapes, device, defer
        self._expected: dict[bytes, tuple[list[bytes], Future[dict[bytes, np.ndarray]]]] = {}
        self._staged: dict[tuple[bytes, int], Any] = {}

    def put(self, move: Move, saved: Any) -> None:
        """From the runner: a block that the device may not have made yet, with whether each page's tag matched."""
        own = jax.copy_to_host_async(jax.tree.map(lambda array: array.addressable_data(0), saved))
        self._copiers.submit(partial(self._seal, own, *self._expected.pop(move.key)))

    def take(self, move: Move) -> Any:
        """For the runner."""
        return self._staged.pop((move.key, move.first))

    def write(self, key: bytes, digests: list[bytes], wanted: dict[str, list[bytes]], done: OnWritten) -> None:
        _, values = self._expected[key] = digests, Future()
        for tier, own in wanted.items():
            self._lanes[tier].workers.submit(partial(self._write, self._lanes[tier], own, values, done))

    def read(self, tier: str, key: bytes, first: int, digests: list[bytes], done: OnRead) -> None:
        (lane := self._lanes[tier]).workers.submit(
            partial(self._read, lane, (key, first), digests, self._shapes[0], done)
        )

    def read_snapshot(self, tier: str, key: bytes, names: dict[int, bytes], done: OnSnapshot) -> None:
        def find() -> None:
            index, fault = lane.attempt(lane.store.find, self._keys(list(names.values())))
            pages = list(names)[index or 0]
            if fault:
                return self._defer(partial(done, pages, False, fault))
            self._read(
                lane, (key, pages), [names[pages]], self._shapes[1], lambda count, fault: done(pages, count > 0, fault)
            )

        (lane := self._lanes[tier]).workers.submit(find)

    def drop(self, key: bytes, first: int) -> None:
        del self._staged[key, first]

    def delete(self, tier: str, digests: list[bytes]) -> None:
        (lane := self._lanes[tier]).workers.submit(lambda: lane.attempt(lane.store.delete, self._keys(digests)))

    def touch(self, tier: str, digests: list[bytes]) -> None:
        (lane := self._lanes[tier]).workers.submit(lambda: lane.attempt(lane.store.touch, self._keys(digests)))

    def is_stuck(self, tier: str) -> bool:
        return time.monotonic() - self._lanes[tier].busy_since > STUCK_SECONDS

    def _seal(self, saved: Any, digests: list[bytes], values: Future[dict[bytes, np.ndarray]]) -> None:
        try:
            block, tags_match = jax.device_get(saved)
            rows = [(row, key) for row, key in enumerate(self._keys(digests)) if tags_match[row]]
            if len(rows) < len(digests):
                log.error("A page's tag did not match, and it was not saved. This is a fault in the server.")
            leaves = jax.tree.leaves(block)
            values.set_result({key: sealed(key, [leaf[:, row] for leaf in leaves]) for row, key in rows})
        except Exception as error:
            values.set_exception(error)

    def _write(
        self, lane: Lane, digests: list[bytes], copied: Future[dict[bytes, np.ndarray]], done: OnWritten
    ) -> None:
        def put() -> list[bytes]:
            values = copied.result()
            lane.store.put({key: values[key] for key in keys if key in values})
            return [digest for digest, key in zip(digests, keys, strict=True) if key not in values]

        keys, _ = self._keys(digests), copied.exception()  # waiting for the device is no fault of the store's
        lost, fault = lane.attempt(put)
        self._defer(partial(done, lane.name, digests if fault else lost, fault or "damaged" * bool(lost)))

    def _read(self, lane: Lane, place: tuple[bytes, int], digests: list[bytes], shapes: Any, done: OnRead) -> None:
        values, fault = lane.attempt(lane.store.get, keys := self._keys(digests))
        if values:
            self._copiers.submit(partial(self._stage, place, dict(zip(keys, values, strict=False)), shapes, done))
        else:
            self._defer(partial(done, 0, fault))

    def _stage(self, place: tuple[bytes, int], values: dict[bytes, Any], shapes: Any, done: OnRead) -> None:
        try:
            block, count = jax.tree.map(empty_block, shapes), 0
            for key, value in values.items():
                if not unseal(key, value, [leaf[:, count] for leaf in jax.tree.leaves(block)]):
                    break
                count += 1
            if count:
                self._staged[place] = jax.block_until_ready(jax.device_put(block, self._device))
            self._defer(partial(done, count, "damaged" * (count < len(values))))
        except Exception:
            log.exception("A block could not be staged")
            self._defer(partial(done, 0, "failed"))

    def _keys(self, digests: list[bytes]) -> list[bytes]:
        return [key_of(digest, self._namespace) for digest in digests]


def key_of(digest: bytes, namespace: bytes) -> bytes:
    """It is its own inverse, so a folder's files can be indexed as digests, even those of other models."""
    return (int.from_bytes(digest) ^ int.from_bytes(namespace)).to_bytes(len(namespace))
