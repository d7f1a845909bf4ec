"""Reads the shares that a host's devices have of a parameter, in rounds of many matrices.

Each tensor is read once, as far as the shares and the scales around them need, and is then dealt out.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import jax
import numpy as np

from ..kernels.weights import COLUMNS_PER_SCALE, COLUMNS_PER_VALUE, FOUR_BITS, INT4_GROUP, Storage, Weights
from ..model.layers.parameters import Source
from ..sharding.layout import Shard
from .quantise import requantise
from .stored import Checkpoint, covering, input_gains

# Of each device's round, for each device of the host: the more uploads a round takes, the fewer rounds there should be.
ROUND_BYTES, MOST_ROUND_BYTES = 32 * 2**20, 256 * 2**20

Axes = tuple[range, ...]


class Share(NamedTuple):
    """What a device is sent in one round. A parameter's matrices are counted group by group, and layer by layer."""

    parts: list[Weights]  # windows of each, [matrices, 1, ...]
    gains: list[Any]  # of each part's inputs, [matrices, K], where it is yet to become INT4
    place: Any  # [2]: the number of the first matrix, and a window's columns before the share itself


class Window(NamedTuple):
    """Where a share lies in its tensor. Devices' windows are the same size, so they may reach past its end."""

    axes: Axes
    skip: int  # columns before the share itself


class ShareReader:
    def __init__(self, checkpoint: Checkpoint, source: Source, storage: Storage, devices: Sequence[int]) -> None:
        """`storage` is the format that the devices will make of it. `devices` are numbers in the mesh."""
        self._parts = [_Part(checkpoint, source, index, storage, devices) for index in range(len(source.parts))]
        total = len(source.stack.prefixes) * source.experts.share
        one = _size([part.shapes(1) for part in self._parts])
        fitting = max(1, min(ROUND_BYTES * len(devices), MOST_ROUND_BYTES) // one)
        self._count = math.ceil(total / math.ceil(total / fitting))
        # The last round overlaps the one before it, so that one program takes them all.
        self.firsts = [min(first, total - self._count) for first in range(0, total, self._count)]
        windows, gains = zip(*(part.shapes(self._count) for part in self._parts), strict=True)
        self.shapes = Share(list(windows), list(gains), jax.ShapeDtypeStruct((2,), np.int32))
        self.round_bytes = _size(self.shapes)

    def start(self, first: int, threads: Executor) -> Callable[[], list[Share]]:
        """Returns at once. Calling the result waits for the round, and gives each device's share."""
        rounds = [part.start(range(first, first + self._count), threads) for part in self._parts]

        def wait() -> list[Share]:
            windows, gains = zip(*(each() for each in rounds), strict=True)
            places = (np.array([first, window.skip], np.int32) for window in self._parts[0].windows)
            return [Share(parts, list(gains), place) for *parts, place in zip(*windows, places, strict=True)]

        return wait


class _Part:
    """One of the tensors that each matrix is joined from."""

    def __init__(
        self, checkpoint: Checkpoint, source: Source, index: int, storage: Storage, devices: Sequence[int]
    ) -> None:
        self._checkpoint, self._experts = checkpoint, [source.experts.start(device) for device in devices]
        matrices = list(np.ndindex(len(source.stack.prefixes), source.experts.share))
        self._names = {  # by a device's first expert
            first: [source.names(layer, first + group)[index] for layer, group in matrices]
            for first in set(self._experts)
        }
        storages: set[Storage] = {checkpoint[name].storage for names in self._names.values() for name in names}
        self.windows = [window_of(source.parts[index][1], device, {*storages, storage}) for device in devices]
        # Devices run one program, so experts that were stored in different formats are converted beforehand.
        self._storage: Storage = storage if len(storages) > 1 else min(storages)
        self._gains = None
        if storage == "int4" and storages != {storage}:
            by_layer = [
                input_gains(checkpoint, name) for name in self._names[self._experts[0]][:: source.experts.share]
            ]
            if by_layer[0] is not None:
                self._gains = [by_layer[layer] for layer, _ in matrices]

    def shapes(self, count: int) -> tuple[Weights, Any]:
        rows, *columns = map(len, self.windows[0].axes)
        if not columns:
            values: Any = jax.ShapeDtypeStruct((count, 1, rows), self._storage)
            return Weights(values, None, "plain"), None
        unit = COLUMNS_PER_SCALE[self._storage] if self._storage in FOUR_BITS else 1
        windows = Weights.abstract((count, 1, rows, columns[0] + -columns[0] % unit), self._storage)
        is_to_convert = self._gains and self._storage != "int4"
        return windows, jax.ShapeDtypeStruct((count, *columns), np.float32) if is_to_convert else None

    def start(self, matrices: range, threads: Executor) -> Callable[[], tuple[list[Weights], Any]]:
        shapes, gain_shapes = self.shapes(len(matrices))
        # By first expert and window, so devices with the same share have one buffer.
        buffers: dict[int, dict[Axes, Weights]] = {first: {} for first in self._names}
        for first, window in zip(self._experts, self.windows, strict=True):
            if window.axes not in buffers[first]:
                buffers[first][window.axes] = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes)
        reads = [
            threads.submit(self._deal, first, matrix, own, index)
            for index, matrix in enumerate(matrices)
            for first, own in buffers.items()
        ]

        def wait() -> tuple[list[Weights], Any]:
            for read in reads:
                read.result()
            gains = np.array([self._gains[matrix] for matrix in matrices]) if self._gains and gain_shapes else None
            return [buffers[first][axes] for first, (axes, _) in zip(self._experts, self.windows, strict=True)], gains

        return wait

    def _deal(self, first: int, matrix: int, buffers: dict[Axes, Weights], index: int) -> None:
        stored = self._checkpoint[self._names[first][matrix]]
        box = [
            range(min(axis.start for axis in axes), min(size, max(axis.stop for axis in axes)))
            for size, *axes in zip(stored.shape, *buffers, strict=True)
        ]
        if not all(box):
            return
        whole = stored.read(*box)
        if stored.storage != self._storage:
            whole = jax.device_get(requantise(whole, self._storage, self._gains[matrix] if self._gains else None))
        for axes, buffer in buffers.items():
            within = (range(axis.start - at.start, axis.stop - at.start) for axis, at in zip(axes, box, strict=True))
            _copy(whole, buffer, index, *within)


def window_of(cuts: tuple[Shard, ...], device: int, storages: set[Storage]) -> Window:
    """It takes in whole blocks of each of `storages`, so that a share is quantised just as the whole would be."""
    axes = [range(cut.start(device), cut.start(device) + cut.share) for cut in cuts]
    if len(cuts) == 1 or not cuts[1].split.axes:
        return Window(tuple(axes), 0)
    share, block = cuts[1].share, max(INT4_GROUP, *(COLUMNS_PER_SCALE.get(storage, 1) for storage in storages))
    skips = [index * share % block for index in range(cuts[1].split.ways)]
    width, skip = max(skips) + share + -share % INT4_GROUP, axes[1].start % block
    return Window((axes[0], range(axes[1].start - skip, axes[1].start - skip + width + -width % block)), skip)


def _copy(whole: Weights, buffer: Weights, index: int, rows: range, *columns: range) -> None:
    """As much of a window as `whole` has."""

    def copy(source: Any, target: Any, *window: slice) -> None:
        part = source[0, 0, *window]
        target[index, 0, *map(slice, part.shape)] = part

    per_value = COLUMNS_PER_VALUE[whole.format]
    copy(whole.values, buffer.values, covering(rows), *(covering(axis, per_value) for axis in columns))
    if whole.scales is not None:
        copy(whole.scales, buffer.scales, covering(columns[0], COLUMNS_PER_SCALE[whole.format]), covering(rows))
    if whole.gains is not None:
        copy(whole.gains, buffer.gains, slice(1), covering(rows))


def _size(shapes: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
