"""The raw tensors in a folder's safetensors files."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from .folder import read_index, shard_names, why_unreadable

DTYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32, "F64": np.float64}
DTYPES |= {"I32": np.int32, "I64": np.int64, "U8": np.uint8, "F8_E4M3": np.uint8, "F8_E8M0": ml_dtypes.float8_e8m0fnu}


@dataclass(frozen=True, slots=True)
class Raw:
    """A run of bytes. The library reads a whole tensor to give part of it, or maps the file and leaves it resident."""

    path: Path
    offset: int
    size: int  # in bytes
    dtype: str
    shape: tuple[int, ...]

    def read(self, rows: range | None = None, columns: slice | None = None) -> np.ndarray:
        dtype, offset, shape = np.dtype(DTYPES[self.dtype]), self.offset, self.shape
        if rows is not None:
            offset, shape = offset + rows.start * math.prod(shape[1:]) * dtype.itemsize, (len(rows), *shape[1:])
        if columns is None or columns.stop - columns.start == shape[1]:
            return np.fromfile(self.path, dtype, math.prod(shape), offset=offset).reshape(shape)
        return np.array(np.memmap(self.path, dtype, "r", offset, shape)[:, columns])  # touches only their pages

    def split(self, count: int, shape: tuple[int, ...]) -> list["Raw"]:
        size = self.size // max(count, 1)
        return [replace(self, offset=self.offset + index * size, size=size, shape=shape) for index in range(count)]


def read_headers(folder: Path, is_needed: Callable[[str], bool], only: re.Pattern | None = None) -> dict[str, Raw]:
    """A file may be absent if the index puts nothing in it that is needed. `only` spares the reading of the rest."""
    index, tensors = read_index(folder), {}
    files = sorted({index[name] for name in index if only.fullmatch(name)}) if only and index else shard_names(folder)
    for file in files:
        path = folder / file
        if index and not path.exists() and not any(is_needed(name) for name in index if index[name] == file):
            continue
        for name, raw in _read_header(path).items():
            if only and not only.fullmatch(name):
                continue
            if name not in tensors or index.get(name) == file:  # a later upload may have replaced an earlier copy
                tensors[name] = raw
            elif name not in index:
                raise ValueError(f"{path}: tensor {name} is also in {tensors[name].path.name}")
    return tensors


def _read_header(path: Path) -> dict[str, Raw]:
    _check(path)
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    return {
        name: Raw(path, start + first, last - first, entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
        for first, last in [entry["data_offsets"]]
    }


def _check(path: Path) -> None:
    """The library verifies that the header is sound, and that the tensors fill the file exactly."""
    if not path.is_file():
        is_pickled = any(path.parent.glob("pytorch_model*.bin"))
        raise ValueError(
            f"{path} is missing" + "; pickled weights are not read, so save them as safetensors" * is_pickled
        )
    try:
        safe_open(path, "numpy", backend="pread")
    except SafetensorError as error:
        raise ValueError(f"{path} is {why_unreadable(path, f'truncated or damaged ({error})')}") from error
