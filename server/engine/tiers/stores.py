"""Where bytes are kept, under keys of 16 bytes. A store knows nothing of pages, and values may have any size."""

import contextlib
import fcntl
import os
import re
import shutil
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

CHECKSUM_BYTES = 4
FILE = re.compile(r"([0-9a-f]{32})\.(kv|part)")


def sealed(key: bytes, arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Their bytes end to end, and a checksum. It covers the key, so that a value in the wrong place fails too."""
    value = np.empty(sum(array.nbytes for array in arrays) + CHECKSUM_BYTES, np.uint8)
    for view, array in zip(_views(value, arrays), arrays, strict=True):
        view[...] = array
    value[-CHECKSUM_BYTES:] = _checksum(key, value)
    return value


def unseal(key: bytes, stored: Any, arrays: Sequence[np.ndarray]) -> bool:
    """Fills the arrays, unless the value is damaged."""
    value = np.frombuffer(stored, np.uint8)
    is_whole = len(value) == sum(array.nbytes for array in arrays) + CHECKSUM_BYTES
    if not is_whole or value[-CHECKSUM_BYTES:].tolist() != _checksum(key, value):
        return False
    for view, array in zip(_views(value, arrays), arrays, strict=True):
        array[...] = view
    return True


def _checksum(key: bytes, value: np.ndarray) -> list[int]:
    return list(zlib.crc32(value[:-CHECKSUM_BYTES].data, zlib.crc32(key)).to_bytes(CHECKSUM_BYTES, "little"))


def _views(value: np.ndarray, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    parts = np.split(value, np.cumsum([array.nbytes for array in arrays]))
    return [part.view(array.dtype).reshape(array.shape) for part, array in zip(parts, arrays, strict=False)]


class Store(Protocol):
    """For one thread. Any call may take long, or raise OSError."""

    def get(self, keys: list[bytes]) -> list[Any]:
        """The values, as buffers, up to the first that is missing."""
        ...

    def find(self, keys: list[bytes]) -> int:
        """The index of the first that it has, or else 0. Only a store that others write to is given several."""
        return 0

    def put(self, values: dict[bytes, np.ndarray]) -> None: ...

    def delete(self, keys: list[bytes]) -> None: ...

    def touch(self, keys: list[bytes]) -> None:
        """Makes them the last to be evicted, in this order, if the store keeps an order of its own."""


class MemoryStore(Store):
    def __init__(self) -> None:
        self._values: dict[bytes, np.ndarray] = {}

    def get(self, keys: list[bytes]) -> list[Any]:
        found = next((count for count, key in enumerate(keys) if key not in self._values), len(keys))
        return [self._values[key] for key in keys[:found]]

    def put(self, values: dict[bytes, np.ndarray]) -> None:
        self._values |= values

    def delete(self, keys: list[bytes]) -> None:
        for key in keys:
            self._values.pop(key, None)


class DiskStore(Store):
    """A file for each value, whose time is its last use. Nothing is synced: a checksum shows what a crash tore."""

    def __init__(self, folder: Path) -> None:
        """It touches no file that is not named as its own are."""
        self._folder = folder
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            self._lock = os.open(folder / "ascua.lock", os.O_CREAT | os.O_WRONLY, 0o600)
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # two would each fill it to their limit
            self.found = self._scan()
        except BlockingIOError:
            raise ValueError(f"--disk-cache {folder} is in use by another server; give each its own") from None
        except OSError as error:
            raise ValueError(f"--disk-cache {folder} must be a folder that can be written: {error.strerror}") from error
        self.room = shutil.disk_usage(folder).free + sum(self.found.values())

    def get(self, keys: list[bytes]) -> list[Any]:
        values = []
        with contextlib.suppress(FileNotFoundError):
            for key in keys:
                values.append(self._path(key).read_bytes())
        return values

    def put(self, values: dict[bytes, np.ndarray]) -> None:
        for key, value in values.items():
            part = self._path(key).with_suffix(".part")
            part.parent.mkdir(0o700, parents=True, exist_ok=True)
            try:
                with open(os.open(part, os.O_CREAT | os.O_WRONLY | os.O_TRUNC, 0o600), "wb") as file:
                    file.write(value.data)
                part.replace(self._path(key))
            finally:
                part.unlink(missing_ok=True)

    def delete(self, keys: list[bytes]) -> None:
        for key in keys:
            self._path(key).unlink(missing_ok=True)

    def touch(self, keys: list[bytes]) -> None:
        for now, key in enumerate(keys, time.time_ns()):
            with contextlib.suppress(FileNotFoundError):
                os.utime(self._path(key), ns=(now, now))

    def _scan(self) -> dict[bytes, int]:
        """Each one's size, the least recently used first."""
        found = []
        for path in self._folder.glob("[0-9a-f][0-9a-f]/*"):
            if (name := FILE.fullmatch(path.name)) and path.is_file():
                if name[2] == "part":
                    path.unlink()
                else:
                    found.append(((status := path.stat()).st_mtime_ns, bytes.fromhex(name[1]), status.st_size))
        return {key: size for _, key, size in sorted(found)}

    def _path(self, key: bytes) -> Path:
        return self._folder / f"{key[:1].hex()}/{key.hex()}.kv"
