"""Published safetensors as a Checkpoint. A matrix's format is decided from its tensors: skip lists are unreliable."""

import functools
import logging
import math
import re
from collections.abc import Container
from pathlib import Path

import ml_dtypes
import numpy as np

from ..kernels.weights import FP8_BLOCK, INT4_GROUP, MXFP4_GROUP, NVFP4_GROUP, Weights
from .folder import read_quantisation
from .names import standard_name, standard_tensors
from .shards import Raw, read_headers
from .stored import Checkpoint, Stored, covering, stack_of_one

log = logging.getLogger(__name__)

FLOATS = ("BF16", "F16", "F32", "F64")
EXPONENTS = ("U8", "F8_E8M0")
SCALES = (".weight_scale", ".weight_scale_inv", ".weight_scale_2", ".weight_global_scale")
UNSUPPORTED = {  # by how a name ends
    "qweight": "AWQ or GPTQ",
    "pre_quant_scale": "AWQ",
    "weight_zero_point": "asymmetric quantisation",
    "weight_g_idx": "activation ordering",
}


def open_published(folder: Path, needed: Container[str], only: re.Pattern | None = None) -> Checkpoint:
    """All its tensors, or `only` some. Those that are not `needed` are not looked into, so may be in any format."""

    def is_needed(name: str) -> bool:
        """Or it is a part of a matrix that is."""
        return name in needed or f"{name.rpartition('.')[0]}.weight" in needed

    is_symmetric = bool(read_quantisation(folder))  # or it would have been refused
    raws = standard_tensors(read_headers(folder, lambda name: is_needed(standard_name(name)), only))
    checkpoint: Checkpoint = {}
    for name in [name for name in raws if is_needed(name)]:
        ending = name.rpartition(".")[2]
        if ending in UNSUPPORTED and not (ending == "weight_zero_point" and is_symmetric):
            raise ValueError(f"{raws[name].path}: tensor {name} means {UNSUPPORTED[ending]}, which is not supported")
    for name in [name for name in raws if name.endswith((".weight", ".weight_packed")) and is_needed(name)]:
        module = _Module(name, raws)
        if quantised := _fp8(module) or _int4(module) or _mxfp4(module) or _nvfp4(module):
            checkpoint[name.removesuffix("_packed")] = quantised
    for name, raw in raws.items():
        if name.endswith(SCALES) and is_needed(name):
            raise ValueError(f"{raw.path}: tensor {name} has no place beside values in their format")
    return checkpoint | {name: _plain(name, raw) for name, raw in raws.items()}


class _Module:
    """The tensors of one matrix. Those that are taken leave `raws`."""

    def __init__(self, name: str, raws: dict[str, Raw]) -> None:
        self.values, self.is_packed = raws[name], name.endswith("_packed")
        self._stem, self._raws = name.removesuffix("_packed"), raws

    def has(self, suffix: str, dtypes: tuple[str, ...]) -> bool:
        return self._stem + suffix in self._raws and self._raws[self._stem + suffix].dtype in dtypes

    def take_values(self, per_element: int) -> tuple[int, int]:
        """Gives N and K."""
        self.take("_packed" if self.is_packed else "", dtypes=(self.values.dtype,))
        self._raws.pop(f"{self._stem}_shape", None)  # says again what the other shapes do
        if len(self.values.shape) != 2:
            raise ValueError(f"{self.values.path}: tensor {self._stem} is quantised, but is not a matrix")
        return self.values.shape[0], self.values.shape[1] * per_element

    def take(
        self, *suffixes: str, dtypes: tuple[str, ...] = FLOATS, shapes: list[tuple[int, ...]] | None = None
    ) -> Raw:
        """Whichever of the suffixes is there."""
        name = next((self._stem + suffix for suffix in suffixes if self._stem + suffix in self._raws), None)
        if name is None:
            raise ValueError(f"{self.values.path}: tensor {self._stem + suffixes[0]} is missing")
        raw = self._raws.pop(name)
        if raw.dtype not in dtypes or (shapes is not None and raw.shape not in shapes):
            found = f"{raw.dtype} {list(raw.shape)}, beside values of {self.values.dtype} {list(self.values.shape)}"
            raise ValueError(f"{raw.path}: tensor {name} is {found}; that quantisation is not supported")
        return raw


def _fp8(module: _Module) -> Stored | None:
    if module.values.dtype != "F8_E4M3":
        return None
    values, (n, k) = module.values, module.take_values(1)
    grid = math.ceil(n / FP8_BLOCK), math.ceil(k / FP8_BLOCK)
    # Despite its name, weight_scale_inv multiplies.
    shapes = [grid, (n, 1), (n,), (1, 1), (1,), ()]
    scales = module.take("_scale_inv", "_scale", dtypes=(*FLOATS, "F8_E8M0"), shapes=shapes)

    def read(rows: range, columns: range) -> Weights:
        given = scales.read().astype(np.float32)
        by_row = given.repeat(FP8_BLOCK, 0)[:n] if given.shape == grid else given.reshape(-1, 1)
        by_block = np.broadcast_to(by_row, (n, grid[1]))[covering(rows), covering(columns, FP8_BLOCK)]
        return stack_of_one(values.read(rows, covering(columns)), by_block.T, "fp8")

    return Stored((n, k), "fp8", str(values.path), read)


def _int4(module: _Module) -> Stored | None:
    if not module.is_packed or module.values.dtype != "I32":
        return None
    values, (n, k) = module.values, module.take_values(8)
    scales = module.take("_scale", shapes=_in_groups(n, k, INT4_GROUP, 64, 128, k))
    if scales.dtype != "BF16":
        _warn_once(f"The checkpoint's INT4 scales are {scales.dtype}. They are rounded to bfloat16.")

    def read(rows: range, columns: range) -> Weights:
        by_group, copies = scales.read(rows).astype(ml_dtypes.bfloat16, copy=False), k // INT4_GROUP // scales.shape[1]
        by_group = by_group.repeat(copies, 1) if copies > 1 else by_group
        signed = values.read(rows, covering(columns, 8)).view(np.uint8)
        signed ^= 0x88  # stored with 8 added
        return stack_of_one(signed, by_group[:, covering(columns, INT4_GROUP)].T, "int4")

    return Stored((n, k), "int4", str(values.path), read)


def _mxfp4(module: _Module) -> Stored | None:
    if module.values.dtype != "U8" or not module.has("_scale", EXPONENTS):
        return None
    values, (n, k) = module.values, module.take_values(2)
    scales = module.take("_scale", dtypes=EXPONENTS, shapes=_in_groups(n, k, MXFP4_GROUP))

    def read(rows: range, columns: range) -> Weights:
        by_group = scales.read(rows, covering(columns, MXFP4_GROUP)).view(np.uint8)
        return stack_of_one(values.read(rows, covering(columns, 2)), by_group.T, "mxfp4")

    return Stored((n, k), "mxfp4", str(values.path), read)


def _nvfp4(module: _Module) -> Stored | None:
    if module.values.dtype != "U8":
        return None
    values, (n, k), divides = module.values, module.take_values(2), module.is_packed
    scales = module.take("_scale", dtypes=("F8_E4M3",), shapes=_in_groups(n, k, NVFP4_GROUP))
    gain = module.take("_global_scale" if divides else "_scale_2", shapes=[(), (1,)])

    def read(rows: range, columns: range) -> Weights:
        given, by_group = gain.read().astype(np.float32), scales.read(rows, covering(columns, NVFP4_GROUP))
        gains = np.full((1, len(rows)), 1 / given if divides else given)
        return stack_of_one(values.read(rows, covering(columns, 2)), by_group.T, "nvfp4", gains)

    return Stored((n, k), "nvfp4", str(values.path), read)


def _in_groups(n: int, k: int, *sizes: int) -> list[tuple[int, ...]]:
    """The shapes of scales for whole groups of these sizes."""
    return [(n, k // size) for size in sizes if k % size == 0]


def _plain(name: str, raw: Raw) -> Stored:
    def read(rows: range, *columns: range) -> Weights:
        if raw.dtype not in (
            ("I32", "I64") if name == "d2t" else FLOATS
        ):  # said only now, as a tensor that is never used may be anything
            raise ValueError(f"{raw.path}: tensor {name} is {raw.dtype}, which is not supported")
        values = raw.read(rows, *map(covering, columns))
        return stack_of_one(values if raw.dtype == "BF16" else values.astype(np.float32, copy=False))

    return Stored(raw.shape, "bfloat16" if raw.dtype == "BF16" else "float32", str(raw.path), read)


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)
