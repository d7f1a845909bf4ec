"""Ascua's own checkpoint, format 1: a manifest, and the Orbax checkpoints that it lists, each within one layer.

A leaf is the `values`, `scales` or `gains` of a tensor as kernels/weights.py lays them out, without the axes of layers
and groups. It has the tensor's published name, except that a layer's experts lie end to end along the first axis, under
the name of expert "all". Orbax cuts its chunks along the longest axis, so a chunk then holds little of other experts.
"""

import functools
import gc
import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from ..kernels.weights import COLUMNS_PER_SCALE, COLUMNS_PER_VALUE, Weights
from ..model.layers.parameters import layer_of
from .folder import MANIFEST, read_json
from .stored import Checkpoint, Stored, covering, stack_of_one

FORMAT = 1
CHUNK_BYTES = 2**20  # so that a host can read its share of a leaf
CACHED_BYTES = 64 * CHUNK_BYTES  # for the chunks that several devices or experts share
LEAVES = ("values", "scales", "gains")

Parts = dict[str, dict[str, list[Stored]]]  # by folder, then by name


def group_into_parts(checkpoint: Checkpoint) -> Parts:
    """Orbax copies what it saves, so a layer's three stacks of experts are saved apart."""
    parts: Parts = {}
    for name in sorted(checkpoint, key=lambda name: (layer_of(name), len(name), name)):  # so expert 9 precedes 10
        part = "rest" if layer_of(name) < 0 else f"layer-{layer_of(name):03}"
        stacked, stored = re.sub(r"\.experts\.\d+\.", ".experts.all.", name), checkpoint[name]
        part += "" if stacked == name else f"-{name.split('.')[-2]}"
        group = parts.setdefault(part, {}).setdefault(stacked, [])
        group.append(stored)
        if stored.storage != group[0].storage:
            found = f"{name} is {stored.storage} and expert 0 is {group[0].storage}"
            raise ValueError(f"{stored.origin}: {found}, but they need one format; choose it with --weights")
    return parts


def write_checkpoint(folder: Path, parts: Parts) -> None:
    """Reads each tensor once."""
    manifest = {}
    for part, tensors in parts.items():
        _save(folder / part, {name: _join(group) for name, group in tensors.items()})
        if any(math.prod(group[0].shape) * len(group) > CACHED_BYTES for group in tensors.values()):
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
    context, checkpoint = tensorstore.Context({"cache_pool": {"total_bytes_limit": CACHED_BYTES}}), {}
    for part, tensors in manifest["parts"].items():
        if not (path := folder / part).is_dir():
            raise ValueError(f"{path} is missing")
        for name, entry in tensors.items():
            reader = _Reader(context, path, name, entry["storage"], entry["count"])
            for index in range(entry["count"]):
                stored = Stored(tuple(entry["shape"]), entry["storage"], str(path), functools.partial(reader, index))
                checkpoint[name.replace(".experts.all.", f".experts.{index}.")] = stored
    return checkpoint


def _join(group: list[Stored]) -> dict[str, np.ndarray]:
    leaves: dict[str, np.ndarray] = {}
    for index, weights in enumerate(stored.read_all() for stored in group):
        for leaf in (leaf for leaf in LEAVES if getattr(weights, leaf) is not None):
            array = np.asarray(getattr(weights, leaf))[0, 0]
            if not index:
                leaves[leaf] = np.empty((len(group) * len(array), *array.shape[1:]), array.dtype)
            leaves[leaf][index * len(array) : (index + 1) * len(array)] = array
    return leaves


def _save(path: Path, tree: dict[str, dict[str, np.ndarray]]) -> None:
    import orbax.checkpoint as ocp  # it takes seconds, and reading does without

    chunks = {name: dict.fromkeys(leaves, ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES)) for name, leaves in tree.items()}
    ocp.PyTreeCheckpointer().save(path.absolute(), args=ocp.args.PyTreeSave(tree, save_args=chunks))


class _Reader:
    """Reads through TensorStore, which Orbax writes with. Orbax itself would have all hosts restore in step."""

    def __init__(self, context: Any, path: Path, name: str, storage: Any, count: int) -> None:
        self._context, self._path, self._name, self._storage, self._count = context, path, name, storage, count
        self._opened: dict[str, Any] = {}

    def __call__(self, index: int, rows: range, *columns: range) -> Weights:
        storage = self._storage
        if storage not in COLUMNS_PER_SCALE:
            return stack_of_one(self._read("values", index, *map(covering, (rows, *columns))))
        values = self._read("values", index, covering(rows), covering(columns[0], COLUMNS_PER_VALUE[storage]))
        scales = self._read("scales", index, covering(columns[0], COLUMNS_PER_SCALE[storage]), covering(rows))
        gains = self._read("gains", index, slice(0, 1), covering(rows)) if storage == "nvfp4" else None
        return stack_of_one(values, scales, storage, gains)

    def _read(self, leaf: str, index: int, first: slice, *rest: slice) -> np.ndarray:
        try:
            array = self._opened[leaf] = self._opened[leaf] if leaf in self._opened else self._open(leaf)
            start = index * array.shape[0] // self._count
            return array[start + first.start : start + first.stop, *rest].read().result()
        except (ValueError, IndexError) as error:
            raise ValueError(f"{self._path} is truncated or damaged: {str(error).splitlines()[0][:300]}") from error

    def _open(self, leaf: str) -> Any:
        base = {"driver": "file", "path": f"{self._path.absolute()}/"}
        store = {"driver": "ocdbt", "base": base, "path": f"{self._name}.{leaf}"}
        spec = {"driver": "zarr", "kvstore": store, "recheck_cached_data": False, "fill_missing_data_reads": False}
        return tensorstore.open(spec, read=True, context=self._context).result()
