"""Ascua's own checkpoint, format 1: a manifest, and the Orbax checkpoints that it lists, each within one layer.

A leaf is the `values`, `scales` or `gains` of a tensor as kernels/weights.py lays them out, without the axis of layers.
It has the tensor's published name, except that a layer's experts are stacked under the name of expert "all".
"""

import functools
import gc
import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from ..kernels.weights import Weights
from .folder import MANIFEST, read_json
from .stored import Checkpoint, Stored, layer_of, stack_of_one

FORMAT = 1
CHUNK_BYTES = 16 * 2**20  # so that a host can read its share of a leaf
LEAVES = ("values", "scales", "gains")


def write_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    """Reads each tensor once. Orbax copies what it saves, so a layer's three stacks of experts are saved apart."""
    parts: dict[str, dict[str, list[Stored]]] = {}
    for name in sorted(checkpoint, key=lambda name: (layer_of(name), len(name), name)):  # so expert 9 precedes 10
        part = "rest" if layer_of(name) < 0 else f"layer-{layer_of(name):03}"
        stacked = re.sub(r"\.experts\.\d+\.", ".experts.all.", name)
        part += "" if stacked == name else f"-{name.split('.')[-2]}"
        parts.setdefault(part, {}).setdefault(stacked, []).append(checkpoint[name])

    manifest = {}
    for part, tensors in parts.items():
        _save(folder / part, {name: _stack(group) for name, group in tensors.items()})
        if any(math.prod(group[0].shape) * len(group) > CHUNK_BYTES for group in tensors.values()):
            gc.collect()  # Orbax leaves its copies in reference cycles
        manifest[part] = {
            name: {"shape": group[0].shape, "storage": group[0].storage, "count": len(group)}
            for name, group in tensors.items()
        }
    (folder / MANIFEST).write_text(json.dumps({"format": FORMAT, "parts": manifest}))


def open_converted(folder: Path) -> Checkpoint:
    manifest = read_json(folder / MANIFEST)
    if manifest.get("format") != FORMAT:
        raise ValueError(f"{folder / MANIFEST}: format {manifest.get('format')} is not known to this version of Ascua")
    restore, checkpoint = _OneLayer(), {}
    for part, tensors in manifest["parts"].items():
        if not (path := folder / part).is_dir():
            raise ValueError(f"{path} is missing")
        for name, entry in tensors.items():
            for index in range(entry["count"]):
                read = functools.partial(_read, restore, path, name, index, entry["storage"])
                stored = Stored(tuple(entry["shape"]), entry["storage"], str(path), read)
                checkpoint[name.replace(".experts.all.", f".experts.{index}.")] = stored
    return checkpoint


def _stack(group: list[Stored]) -> dict[str, np.ndarray]:
    leaves: dict[str, np.ndarray] = {}
    for index, weights in enumerate(stored.read() for stored in group):
        for leaf, array in _leaves(weights):
            if not index:
                leaves[leaf] = np.empty((len(group), *array.shape[2:]), array.dtype)
            leaves[leaf][index] = np.asarray(array)[0, 0]
    return leaves


def _leaves(weights: Weights) -> Iterable[tuple[str, Any]]:
    return ((leaf, getattr(weights, leaf)) for leaf in LEAVES if getattr(weights, leaf) is not None)


def _save(path: Path, tree: dict[str, dict[str, np.ndarray]]) -> None:
    chunks = {name: dict.fromkeys(leaves, ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES)) for name, leaves in tree.items()}
    ocp.PyTreeCheckpointer().save(path.absolute(), args=ocp.args.PyTreeSave(tree, save_args=chunks))


class _OneLayer:
    """Keeps one layer's parts in memory, as the loader reads layers in turn."""

    def __init__(self) -> None:
        self._layer: int | None = None
        self._held: dict[Path, Any] = {}

    def __call__(self, path: Path, layer: int) -> Any:
        if layer != self._layer:
            was_large = any(leaf.nbytes > CHUNK_BYTES for leaf in jax.tree.leaves(list(self._held.values())))
            self._layer, self._held = layer, {}
            if was_large:
                gc.collect()
        if path not in self._held:
            try:
                self._held[path] = ocp.PyTreeCheckpointer().restore(path.absolute())
            except Exception as error:  # Orbax and TensorStore raise many kinds
                raise ValueError(f"{path} is truncated or damaged: {str(error).splitlines()[0][:300]}") from error
        return self._held[path]


def _read(restore: _OneLayer, path: Path, name: str, index: int, storage: Any) -> Weights:
    leaves = {leaf: array[index] for leaf, array in restore(path, layer_of(name))[name].items()}
    return stack_of_one(**leaves, format=storage if "scales" in leaves else "plain")
