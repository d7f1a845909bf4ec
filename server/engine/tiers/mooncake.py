"""A store that replicas share: Mooncake's, in which a master indexes the memory that its clients lend."""

import errno
import importlib
import itertools
import json
import logging
import math
import os
import socket
import subprocess
import sys
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import numpy as np

from .stores import Store

log = logging.getLogger(__name__)

SETTINGS = {"lend_gb": "4", "protocol": "tcp", "devices": ""}
FORM = "mooncake://HOST:PORT, and then any of ?lend_gb=4&protocol=tcp|rdma&devices=NAME,NAME"
BUFFER_BYTES = 2**29  # through which values pass; those of one call must fit
JOIN_SECONDS = 20.0
NO_ROOM = -200
TRIAL = """
import json, os, sys
from mooncake.store import MooncakeDistributedStore
os._exit(bool(MooncakeDistributedStore().setup(*json.loads(sys.argv[1]))))
"""


class MooncakeStore(Store):
    def __init__(self, url: str) -> None:
        """A master that is down is no reason not to serve, so it is joined whenever it answers."""
        self._client: Any = None
        try:
            parts = urlsplit(url)
            self._settings = SETTINGS | dict(parse_qsl(parts.query, strict_parsing=True))
            self._master, self._address = parts.netloc, (parts.hostname, parts.port)
            lent = float(self._settings["lend_gb"])
            is_address = (
                parts.scheme == "mooncake" and all(self._address) and "@" not in url and parts.path in ("", "/")
            )
            is_known = len(self._settings) == len(SETTINGS) and self._settings["protocol"] in ("tcp", "rdma")
            if not (is_address and is_known and 0 <= lent < math.inf):
                raise ValueError
        except ValueError:
            raise ValueError(f"--kv-store must be {FORM}, not {url!r}") from None
        self.lent = int(lent * 1e9)
        os.environ.setdefault("GLOG_minloglevel", "3")  # it would log every second while its master is down
        os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
        try:
            self._library = importlib.import_module("mooncake.store")
        except ImportError as error:
            raise ValueError(f"--kv-store needs Ascua's `mooncake` extra, and libibverbs: {error}") from error

    def join(self) -> Any:
        """Joining keeps the interpreter's lock for minutes if the master is silent. So another process tries first."""
        if self._client is None:
            with socket.create_connection(self._address, JOIN_SECONDS / 4) as probe:
                host = probe.getsockname()[0]
            way = self._settings["protocol"], self._settings["devices"], self._master
            trial = [sys.executable, "-P", "-c", TRIAL, json.dumps([host, "P2PHANDSHAKE", 0, 0, *way])]
            try:
                subprocess.run(trial, check=True, capture_output=True, timeout=JOIN_SECONDS)
            except subprocess.SubprocessError:
                raise OSError(f"{self._master} does not answer as a Mooncake master") from None
            client = self._library.MooncakeDistributedStore()
            _check([client.setup(host, "P2PHANDSHAKE", self.lent, BUFFER_BYTES, *way)])
            self._client = client
            log.info("Joined the store at %s. Mooncake now listens on every interface, with no secret", self._master)
        return self._client

    def get(self, keys: list[bytes]) -> list[Any]:
        found = [name for name, _ in itertools.takewhile(lambda item: item[1], self._look_up(keys).items())]
        handles = self.join().batch_get_buffer(found) if found else []
        return [
            np.frombuffer(each, np.uint8).copy() for each in itertools.takewhile(lambda each: each is not None, handles)
        ]

    def find(self, keys: list[bytes]) -> int:
        return next((index for index, is_there in enumerate(self._look_up(keys).values()) if is_there), 0)

    def put(self, values: dict[bytes, np.ndarray]) -> None:
        present = self._look_up(list(values))
        if new := {_name(key): value for key, value in values.items() if not present[_name(key)]}:
            _check([self.join().put_batch(list(new), list(new.values()))])

    def delete(self, keys: list[bytes]) -> None:
        for key in keys:
            self.join().remove(_name(key), True)  # though a reader has a lease on it

    def touch(self, keys: list[bytes]) -> None:
        """The master evicts by when a key was last asked for."""
        self._look_up(keys)

    def _look_up(self, keys: list[bytes]) -> dict[str, int]:
        names = list(map(_name, keys))
        return dict(zip(names, _check(self.join().batch_is_exist(names)), strict=True))


def _name(key: bytes) -> str:
    return f"ascua-{key.hex()}"


def _check(codes: list[int]) -> list[int]:
    if (code := min(codes, default=0)) < 0:
        raise OSError(errno.ENOSPC if code == NO_ROOM else errno.EIO, f"Mooncake's error {code}")
    return codes
