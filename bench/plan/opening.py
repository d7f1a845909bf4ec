"""The decoder that `serve` would run, as shapes, whether or not its weights are here."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ...checkpoints.folder import MANIFEST, find_model, read_config, read_head, shard_names
from ...kernels import hopper, offline, portable
from ...kernels.backend import Kernels
from ...model.decoder import Decoder
from ...server.engine.options import DRAFTERS, Options
from ...server.engine.planner.machine import Machine
from ...server.engine.planner.meshes import Planner
from ...server.engine.process.opening import add_head, choose_head, decoder_of, open_tensors, with_head
from ...server.engine.process.seeing import Sight, open_sight
from .known import known_config, known_name


def describe(model: str, options: Options, machine: Machine, kernels: Kernels) -> tuple[Decoder, str]:
    planner, why_not_mtp = open_planner(model, options, machine, kernels)
    return planner.whole, why_not_mtp


def open_planner(model: str, options: Options, machine: Machine, kernels: Kernels) -> tuple[Planner, str]:
    """From the tensors' own formats if they are here, and otherwise from what the config says of them.

    The text says why `auto` passed over the MTP layer, if it did.
    """
    with _found(model, options.revision) as folder:
        config, own = read_config(folder, options.layers), replace(options, random_weights=_lacks(folder, options))
        if options.speculate in DRAFTERS:
            return choose_head(folder, with_head(config, own), own, machine, kernels)[1:]
        tensors = open_tensors(folder, config, own)
    with _found(options.speculate, is_head=True) as head:
        config = replace(config, head=read_head(head, config))
        own = replace(options, random_weights=_lacks(head, options))
        return Planner(decoder_of(*add_head(tensors, head, config, own), options), options, machine, kernels), ""


def kernels_for(gpu: str, options: Options) -> Kernels:
    has_pallas = gpu in offline.HOPPERS and options.kernels in ("auto", "interpret") and options.dtype != "float32"
    return hopper.kernels() if has_pallas else portable.kernels()


def full_name(model: str) -> str:
    """By which `serve` finds it."""
    return model if Path(model).expanduser().exists() else known_name(model) or model


def describe_sight(model: str, options: Options) -> Sight:
    with _found(model, options.revision) as folder:
        return open_sight(folder, replace(options, random_weights=_lacks(folder, options)))


@contextlib.contextmanager
def _found(model: str, revision: str | None = None, *, is_head: bool = False) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        if not revision and not Path(model).expanduser().exists() and (known := known_config(model)):
            (folder := Path(scratch, "config.json")).write_text(json.dumps(known))
        else:
            folder = find_model(model, revision, may_be_config=True, is_head=is_head)
        yield folder


def _lacks(folder: Path, options: Options) -> bool:
    """Whether there are no weights to read."""
    if options.random_weights or not folder.is_dir():
        return True
    return not (folder / MANIFEST).exists() and not all((folder / name).exists() for name in shard_names(folder))
