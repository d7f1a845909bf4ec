"""`ascua convert`: a checkpoint in another precision, written a layer at a time."""

import contextlib
import dataclasses
import fcntl
import functools
import json
import logging
import math
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from ..kernels.weights import Storage, Weights
from ..model.decoder import Decoder
from ..model.layers.parameters import Role
from .folder import MANIFEST, SHARD_INDEX, SMALL_FILES, UNFINISHED, read_config, read_json, read_vision
from .opening import open_tower, open_with_mtp
from .orbax import group_into_parts, write_checkpoint
from .quantise import requantise
from .stored import Checkpoint, expected_tensors, input_gains

log = logging.getLogger(__name__)


def check_destination(destination: Path) -> None:
    is_empty = destination.is_dir() and all(path.name == "lost+found" for path in destination.iterdir())
    if destination.exists() and not is_empty and not (destination / UNFINISHED).exists():
        raise ValueError(f"{destination} already exists, and is not an empty folder")


def convert(source: Path, destination: Path, wanted: Mapping[Role, Storage], advance: Callable[[float], None]) -> None:
    """Roles not in `wanted` stay as stored. `advance` gets the share of the whole that each step converted."""
    check_destination(destination)
    checkpoint, config, fault = open_with_mtp(source, read_config(source))
    if fault:
        log.warning("Converting without the MTP layer, so the result will draft from n-grams: %s", fault)
    total = sum(math.prod(stored.shape) for stored in checkpoint.values())

    def read(name: str, storage: Storage, *window: range) -> Weights:
        advance(math.prod(checkpoint[name].shape) / total)
        weights = checkpoint[name].read(*window)
        if storage == checkpoint[name].storage:
            return weights
        return requantise(weights, storage, input_gains(checkpoint, name))

    converted: Checkpoint = {}
    for name, _, role in expected_tensors(Decoder(config)):
        stored, storage = checkpoint[name], wanted.get(role, checkpoint[name].storage)
        converted[name] = dataclasses.replace(stored, storage=storage, read=functools.partial(read, name, storage))

    parts = group_into_parts(converted | _tower(source))
    with _unfinished(destination):
        _copy_small_files(source, destination)
        write_checkpoint(destination, parts)


def _tower(source: Path) -> Checkpoint:
    """As it is stored."""
    try:
        return open_tower(source, vision) if (vision := read_vision(source)) else {}
    except ValueError as error:
        log.warning("Converting without the vision tower, so the result will read no images: %s", error)
        return {}


@contextlib.contextmanager
def _unfinished(destination: Path) -> Iterator[None]:
    """Marks the folder until all is on disk. It is not renamed into place, as it may be a mount point."""
    destination.mkdir(parents=True, exist_ok=True)
    with (destination / UNFINISHED).open("w") as mark:
        try:
            fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"{destination} is being written by another conversion") from None
        for path in _own_files(destination):  # what an interrupted run left
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        yield
        for path in filter(Path.is_file, destination.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        (destination / UNFINISHED).unlink()


def _own_files(destination: Path) -> list[Path]:
    return [path for pattern in ("layer-[0-9]*", "rest", "rest.orbax*", MANIFEST) for path in destination.glob(pattern)]


def _copy_small_files(source: Path, destination: Path) -> None:
    for path in (path for pattern in SMALL_FILES for path in source.glob(pattern)):
        if path.name not in (SHARD_INDEX, MANIFEST, "hf_quant_config.json"):
            shutil.copyfile(path, destination / path.name)
    config = read_json(source / "config.json")
    for section in (config, config.get("text_config") or {}):
        section.pop("quantization_config", None)  # no longer true
    (destination / "config.json").write_text(json.dumps(config, indent=2))
