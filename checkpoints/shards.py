"""The raw tensors in a folder's safetensors files."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from .folder import shard_names, why_unreadable

DTYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32, "I32": np.int32}
DTYPES |= {"U8": np.uint8, "F8_E4M3": np.uint8}


@dataclass(frozen=True, slots=True)
class Raw:
    """A run of bytes. The library reads a whole tensor to give part of it, or maps the file and leaves it resident."""

    path: Path
    offset: int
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
        size = math.prod(shape) * np.dtype(DTYPES[self.dtype]).itemsize
        return [replace(self, offset=self.offset + index * size, shape=shape) for index in range(count)]


def read_headers(folder: Path) -> dict[str, Raw]:
    tensors: dict[str, Raw] = {}
    for path in (folder / name for name in shard_names(folder)):
        _check(path)
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
        header.pop("__metadata__", None)
        if twice := header.keys() & tensors.keys():
            raise ValueError(f"{path}: tensor {min(twice)} is also in {tensors[min(twice)].path.name}")
        for name, entry in header.items():
            tensors[name] = Raw(path, start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
    return tensors


def _check(path: Path) -> None:
    """The library verifies that the header is sound, and that the tensors fill the file exactly."""
    if not path.is_file():
        raise ValueError(f"{path} is missing")
    try:
        safe_open(path, "numpy", backend="pread")
    except SafetensorError as error:
        raise ValueError(f"{path} is {why_unreadable(path, f'truncated or damaged ({error})')}") from error
