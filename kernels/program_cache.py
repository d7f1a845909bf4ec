"""Compiled programs on disk, found without tracing them.

JAX's own cache is keyed by a lowered program, so it spares XLA's work but none of Python's. This one takes its place.
Its key is what a program is made from: the caller's part, Ascua's source, the libraries, their settings and the
devices. A file that is missing, damaged or unloadable costs a compilation.
"""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import inspect
import logging
import os
import pickle
import re
import sys
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache import compilation_cache
from jaxlib import xla_client

from .cache import cache_dir

log = logging.getLogger(__name__)

MOST_BYTES = 8 * 2**30  # past this, the files that were used longest ago are deleted
ROOT = Path(__file__).parents[1]
PACKAGES = ("bench", "checkpoints", "kernels", "model", "server", "sharding")
KNOWN_CODE = (__name__.partition(".")[0], "jax", "numpy", "ml_dtypes", "builtins")  # whose version is in every key
LIBRARIES = re.compile(r"(jax|flax|numpy|ml_dtypes|nvidia).*\.dist-info")
VARIABLES = ("XLA_FLAGS", "JAX_PALLAS", "JAX_MOSAIC", "MOSAIC_GPU")  # how their names begin
DRIVER = Path("/proc/driver/nvidia/version")
NAMED_SCOPE: type[Any] = type(jax.named_scope("any"))
PLAIN_VALUES = str | bytes | int | float | range | enum.Enum | np.dtype | np.generic | None


class Entry:
    """A file's worth of bytes. If `key` holds something that cannot be told apart by its text, nothing is kept."""

    def __init__(self, key: Any, devices: Sequence[Any]) -> None:
        self._path = None
        if _IS_WANTED:
            try:
                text = repr((spell(key), _SOURCE, _libraries(), _settings(), _hardware(devices)))
            except TypeError as error:  # as for an experiment's own code
                log.debug("A program is not kept for the next start: %s", error)
            except (OSError, jax.errors.JaxRuntimeError) as error:
                _warn_once(f"Every start compiles, as this machine's devices and driver cannot be identified: {error}")
            else:
                self._path = _folder() / hashlib.sha256(text.encode()).hexdigest()

    def __bool__(self) -> bool:
        return self._path is not None

    def read(self) -> bytes | None:
        data = b""
        if self._path:
            with contextlib.suppress(OSError):
                data = self._path.read_bytes()
                os.utime(self._path)
        return data[32:] if data and data[:32] == self._checksum(data[32:]) else None

    def write(self, data: bytes) -> None:
        if not self._path or _has_source_changed():  # after an upgrade in place, nobody knows which code ran
            return
        folder, new = self._path.parent, self._path.with_suffix(f".{uuid.uuid4().hex}")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            new.write_bytes(self._checksum(data) + data)
            new.replace(self._path)
        except OSError as error:
            _warn_once(f"Cannot write to {folder} ({error.strerror}), so the next start compiles again")
            with contextlib.suppress(OSError):
                new.unlink()
        _trim(folder)

    def _checksum(self, data: bytes) -> bytes:
        assert self._path
        return hashlib.sha256(self._path.name.encode() + data).digest()


def kept[T](key: Any, devices: Sequence[Any], compile: Callable[[], T], *, has_collectives: bool = True) -> T:
    """What `compile` gives, which is a tree of programs for `devices`, or what it gave in an earlier process."""
    _turn_off_jax_cache()
    if has_collectives and devices[0].platform == "cpu" and len(devices) > 1:  # once read back, those hang
        return compile()
    entry = Entry(key, devices)
    if data := entry.read():
        try:
            tree, programs = pickle.loads(data)
            with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads:
                return tree.unflatten(threads.map(functools.partial(_load, devices), programs))
        except Exception as error:  # whatever the runtime raises, compiling may still work
            _warn_once(f"Compiling again, as a kept program did not load: {error}")
    compiled = compile()
    if entry:
        try:
            programs, tree = jax.tree.flatten(compiled)
            entry.write(pickle.dumps((tree, [serialize_executable.serialize(program) for program in programs])))
        except Exception as error:  # not every backend can
            _warn_once(f"The next start compiles again, as a program could not be kept: {error}")
    return compiled


def spell(value: Any) -> Any:
    """Plain values whose text is the same in every process, and differs if `value` does. Or else TypeError."""
    if isinstance(value, PLAIN_VALUES):
        return value
    if isinstance(value, jax.ShapeDtypeStruct):
        return value.shape, value.dtype
    if isinstance(value, NAMED_SCOPE):  # which a function that it decorates has captured
        return value.name
    if isinstance(value, functools.partial):
        return spell((value.func, value.args, value.keywords))
    if isinstance(value, type) or inspect.isfunction(value):
        return _spell_code(value)
    if dataclasses.is_dataclass(value):
        return spell((type(value), [getattr(value, field.name) for field in dataclasses.fields(value)]))
    if isinstance(value, Mapping):
        return spell(list(value.items()))
    if isinstance(value, list | tuple):
        return [spell(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(spell, value), key=repr)
    if hasattr(value, "__wrapped__"):  # jitted
        return spell(value.__wrapped__)
    raise TypeError(f"{type(value).__name__} cannot be part of a key")


def _spell_code(code: Any) -> Any:
    name = f"{code.__module__}.{code.__qualname__}"
    if name.partition(".")[0] not in KNOWN_CODE:
        raise TypeError(f"the source of {name} is not known")
    if isinstance(code, type):
        return name
    captured = [cell.cell_contents for cell in code.__closure__ or () if cell.cell_contents is not code]
    return name, code.__code__.co_firstlineno, spell((captured, code.__defaults__, code.__kwdefaults__))


def _load(devices: Sequence[Any], program: tuple[Any, Any, Any]) -> jax.stages.Compiled:
    return serialize_executable.deserialize_and_load(*program, devices[0].client, devices)


def _folder() -> Path:
    given = jax.config.values["jax_compilation_cache_dir"]
    return (Path(given) if given and "://" not in given else cache_dir()) / "programs"


@functools.cache
def _turn_off_jax_cache() -> None:
    """A CPU program that came from there is serialised without its machine code, and then fails only when it runs."""
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()  # which has JAX look at that option again


def _trim(folder: Path) -> None:
    with contextlib.suppress(OSError):  # another process may be doing the same
        files, size = [(each.stat(), each.path) for each in os.scandir(folder) if each.is_file()], 0
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
            if (size := size + status.st_size) > MOST_BYTES:
                os.unlink(path)


def _has_source_changed() -> bool:
    return any(not path.exists() or path.stat().st_mtime_ns != time for path, time in _TIMES.items())


@functools.cache
def _libraries() -> Any:
    """The name of a library's metadata folder holds its version."""
    installed = [name for folder in sys.path if os.path.isdir(folder) for name in sorted(os.listdir(folder))]
    driver = DRIVER.read_text() if DRIVER.exists() else None
    return sys.version, jax.__version__, list(filter(LIBRARIES.fullmatch, installed)), driver


def _settings() -> Any:
    values, variables = jax.config.values, dict(os.environ)
    chosen = sorted(item for item in variables.items() if item[0].startswith(VARIABLES))
    return [str(values[name]) for name in _OPTIONS], chosen


def _hardware(devices: Sequence[Any]) -> Any:
    """The topology's fingerprint is JAX's own test for its cache. It covers a CPU's instruction set."""
    own = [(each.id, each.process_index, each.device_kind) for each in devices]
    topology = xla_client.get_topology_for_devices(list(devices)).fingerprint()
    return own, jax.process_index(), devices[0].client.platform_version, topology


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)


_IS_WANTED = jax.config.values["jax_enable_compilation_cache"]
# The source as it was imported, and JAX's options but for those that later imports add, which VARIABLES covers.
_FILES = sorted(path for package in PACKAGES for path in (ROOT / package).rglob("*.py") if path.is_file())
_TIMES = {path: path.stat().st_mtime_ns for path in _FILES}
_SOURCE = [(str(path.relative_to(ROOT)), hashlib.sha256(path.read_bytes()).digest()) for path in _FILES]
_OPTIONS = sorted(name for name in jax.config.values if not re.search("cache|_log_|logging", name))
