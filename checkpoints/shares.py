"""Reads one device's share of a tensor, and no more than the scales around it need."""

from typing import NamedTuple

import jax
import numpy as np

from ..kernels.weights import COLUMNS_PER_SCALE, INT4_GROUP, Storage, Weights
from ..model.parameters import Source
from ..sharding.layout import Cut
from .stored import Stored


class Window(NamedTuple):
    """Where a share lies in its tensor. Devices' windows are the same size, so they may reach past its end."""

    axes: tuple[range, ...]
    skip: int  # columns before the share itself


def window_of(cuts: tuple[Cut, ...], device: int, storages: set[Storage]) -> Window:
    """It takes in whole blocks of each of `storages`, so that a share is quantised just as the whole would be."""
    axes = [range(cut.start(device), cut.start(device) + cut.share) for cut in cuts]
    if len(cuts) == 1 or not cuts[1].split.axes:
        return Window(tuple(axes), 0)
    share, block = cuts[1].share, max(INT4_GROUP, *(COLUMNS_PER_SCALE.get(storage, 1) for storage in storages))
    skips = [index * share % block for index in range(cuts[1].split.ways)]
    width, skip = max(skips) + share + -share % INT4_GROUP, axes[1].start % block
    return Window((axes[0], range(axes[1].start - skip, axes[1].start - skip + width + -width % block)), skip)


def read_window(stored: Stored, axes: tuple[range, ...]) -> Weights:
    inside = tuple(range(axis.start, min(axis.stop, size)) for axis, size in zip(axes, stored.shape, strict=True))
    if inside == axes:
        return stored.read(*axes)
    full = Weights.abstract((1, 1, len(axes[0]), len(axes[1]) + -len(axes[1]) % _unit(stored.storage)), stored.storage)
    if not all(inside):
        return jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), full)
    return jax.tree.map(lambda array, like: np.pad(array, padding(array, like)), stored.read(*inside), full)


def names_of(source: Source, layer: int, group: int, device: int) -> list[str]:
    """The tensors that make a device's `group`-th matrix."""
    return source.names(layer, source.experts.start(device) + group)


def padding(array: np.ndarray | jax.Array, like: jax.Array) -> list[tuple[int, int]]:
    return [(0, wanted - size) for size, wanted in zip(array.shape, like.shape, strict=True)]


def _unit(storage: Storage) -> int:
    return INT4_GROUP if storage == "int4" else 1
