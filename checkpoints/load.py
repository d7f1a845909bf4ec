"""Fills a decoder from a checkpoint. Threads read ahead, while the devices convert matrices and write them in place."""

import functools
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..kernels.backend import Kernels
from ..kernels.program_cache import kept
from ..kernels.weights import Storage, Weights
from ..model.decoder import Decoder
from ..model.layers.parameters import Linear, Table, layer_of
from ..sharding.devices import Devices
from .quantise import requantise
from .shares import Share, ShareReader
from .stored import Checkpoint, holders

ROUNDS_AHEAD = 2  # that are being read while one is uploaded
MOST_THREADS = 32

Reshape = Callable[[jax.Array], jax.Array] | None


class _Matrix(NamedTuple):
    """What a device makes of the windows that it is sent."""

    shape: tuple[int, int]
    storage: Storage
    is_cut: bool  # along its columns
    to_groups: Reshape
    arrange: Callable[[Weights], Weights]


def fill_decoder(
    decoder: Decoder, checkpoint: Checkpoint, kernels: Kernels, devices: Devices, advance: Callable[[float], None]
) -> None:
    """Reads this host's shares, a parameter at a time. `advance` gets the part of the whole that each round loaded."""
    readers = plan_reads(decoder, checkpoint, list(devices.local))
    total = sum(reader.round_bytes * len(reader.firsts) for _, reader in readers)
    here = Devices(list(devices.local.values()))  # so that hosts need not keep in step
    with ThreadPoolExecutor(min(MOST_THREADS, 2 * (os.cpu_count() or 1))) as threads:
        rounds = _ahead(reader.start(first, threads) for _, reader in readers for first in reader.firsts)
        for holder, reader in readers:
            param = holder.weights if isinstance(holder, Linear) else holder.values
            recipe = _matrix(holder, kernels), holder.source.experts.share, param.get_value(), reader.shapes
            compile = functools.partial(_compile, here, *recipe)
            zeros, insert = kept(("load", recipe), here.all, compile, has_collectives=False)
            stack = zeros()
            for _ in reader.firsts:
                share = jax.tree.map(lambda *arrays: here.upload(arrays), *next(rounds)())
                stack = insert(jax.block_until_ready(stack), share)  # so a device holds two rounds at most
                del share  # or the next stack would lie beyond it, and leave a hole in the device's memory
                advance(reader.round_bytes / total)
            param.set_value(jax.tree.map(devices.adopt, jax.block_until_ready(stack)))


def plan_reads(
    decoder: Decoder, checkpoint: Checkpoint, devices: Sequence[int]
) -> list[tuple[Linear | Table, ShareReader]]:
    """The embedding and the head come first, as converting them takes the most room."""
    return [
        (each, ShareReader(checkpoint, each.source, each.storage if isinstance(each, Linear) else "float32", devices))
        for each in sorted(holders(decoder), key=lambda holder: layer_of(holder.source.stack.prefixes[0]))
    ]


def _ahead[T](started: Iterable[T]) -> Iterator[T]:
    waiting = deque(itertools.islice(started := iter(started), ROUNDS_AHEAD))
    while waiting:
        waiting.extend(itertools.islice(started, 1))
        yield waiting.popleft()


def _matrix(holder: Linear | Table, kernels: Kernels) -> _Matrix | Reshape:
    if isinstance(holder, Table):
        return holder.source.to_groups
    is_cut = bool(holder.columns.split.axes)
    return _Matrix(holder.shape[2:], holder.storage, is_cut, holder.source.to_groups, kernels.arrange)


def _compile(devices: Devices, matrix: _Matrix | Reshape, groups: int, shapes: Any, sent: Share) -> tuple[Any, Any]:
    """The programs that make a stack, and that write a round into it."""

    def zeros() -> Any:
        return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)

    def insert(stack: Any, share: Share) -> Any:
        def insert_one(index: jax.Array, stack: Any) -> Any:
            parts = jax.tree.map(lambda array: lax.dynamic_index_in_dim(array, index), share.parts)
            layer, group = jnp.divmod(share.place[0] + index, groups)
            if not isinstance(matrix, _Matrix):  # a table
                rows = jnp.concatenate([part.dequantise(0, 0).astype(stack.dtype) for part in parts])
                return lax.dynamic_update_index_in_dim(stack, matrix(rows) if matrix else rows, layer, 0)

            def write(whole: jax.Array, part: jax.Array) -> jax.Array:
                return lax.dynamic_update_slice(whole, part, (layer, group, *[0] * (part.ndim - 2)))

            gains = jax.tree.map(lambda array: array[index], share.gains)
            return jax.tree.map(write, stack, _convert(parts, gains, share.place[1], matrix))

        return lax.fori_loop(0, len(share.parts[0].values), insert_one, stack)

    lowered = devices.jit(zeros).lower(), devices.jit(insert, donated=1).lower(*devices.shapes((shapes, sent)))
    return lowered[0].compile(), lowered[1].compile()


def _convert(parts: list[Weights], gains: list[jax.Array | None], skip: jax.Array, matrix: _Matrix) -> Weights:
    if matrix.to_groups:
        whole = jnp.concatenate([part.dequantise(0, 0) for part in parts])
        piece = Weights(matrix.to_groups(whole)[None].astype(matrix.storage), None, "plain")
    else:
        converted = (requantise(part, matrix.storage, gain) for part, gain in zip(parts, gains, strict=True))
        piece = jax.tree.map_with_path(_join, *converted)
    # A share's padding may so get its neighbour's columns, which meet only zeros in the rows.
    piece = piece.columns(skip, matrix.shape[1]) if matrix.is_cut else piece
    full = Weights.abstract((1, piece.values.shape[1], *matrix.shape), matrix.storage)
    return matrix.arrange(jax.tree.map(_pad, piece, full))


def _join(path: Any, *arrays: jax.Array) -> jax.Array:
    """One leaf of several matrices, joined along N."""
    return jnp.concatenate(arrays, axis=2 if path[0].name == "values" else 3)


def _pad(array: jax.Array, like: jax.Array) -> jax.Array:
    return jnp.pad(array, [(0, wanted - size) for size, wanted in zip(array.shape, like.shape, strict=True)])
