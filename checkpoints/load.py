"""Fills a decoder from a checkpoint. Each matrix is converted and written into its stack in place, then let go."""

import functools
import math
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ..kernels import reference
from ..kernels.backend import Kernels
from ..kernels.weights import Storage, Weights
from ..model.config import Config
from ..model.decoder import Decoder
from ..model.parameters import Linear, Role, Source, Table
from .quantise import requantise
from .stored import Checkpoint, holders, layer_of

MOST_AHEAD = 8  # matrices read, but not yet written


def describe_decoder(
    checkpoint: Checkpoint, config: Config, wanted: Mapping[Role, Storage], dtype: DTypeLike, kv_dtype: DTypeLike
) -> Decoder:
    """A decoder that holds only shapes, laid out for the reference kernels. Roles not in `wanted` stay as stored."""
    formats: list[set[tuple[str, Storage]]] = [set() for _ in config.layers]
    for name, stored in checkpoint.items():
        if layer_of(name) >= 0:
            formats[layer_of(name)].add((name.split(".", 3)[3], stored.storage))
    decoder = Decoder(config, dtype, kv_dtype, list(map(frozenset, formats)))
    for holder in holders(decoder):
        storage = wanted.get(holder.source.role) or _as_stored(checkpoint, holder.source, dtype)
        if isinstance(holder, Linear):
            holder.store_as(storage, reference.kernels())
        elif holder is decoder.embedding:  # the other tables are small, and stay in float32
            holder.values.set_value(holder.values.get_value().update(dtype=jnp.dtype(storage)))
    return decoder


def fill_decoder(decoder: Decoder, checkpoint: Checkpoint, kernels: Kernels, advance: Callable[[float], None]) -> None:
    """Reads a layer at a time. `advance` gets the share of the whole that each step loaded."""
    work = [(holder, layer) for holder in holders(decoder) for layer in range(len(holder.source.stack.prefixes))]
    total = sum(_size(holder.source) for holder, _ in work)
    ahead: deque[jax.Array] = deque()
    for holder, layer in sorted(work, key=lambda item: layer_of(item[0].source.stack.prefixes[item[1]])):
        source, param = holder.source, holder.weights if isinstance(holder, Linear) else holder.values
        stack = param.get_value() if layer else jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), param.get_value())
        for expert in range(source.experts):
            parts = [checkpoint[name].read() for name in source.names(layer, expert)]
            if isinstance(holder, Table):
                stack, written = _insert_table(stack, parts, layer)
            else:
                arrange = reference.for_storage(kernels, holder.storage).arrange
                how = holder.shape[2:], holder.storage, source.to_groups, arrange
                stack, written = _insert_matrix(stack, parts, layer, expert, *how)
            ahead.append(written)
            if len(ahead) > MOST_AHEAD:
                ahead.popleft().block_until_ready()
        param.set_value(stack)
        advance(_size(source) / total)
    jax.block_until_ready(list(ahead))


def _as_stored(checkpoint: Checkpoint, source: Source, dtype: DTypeLike) -> Storage:
    names = [name for expert in range(source.experts) for name in source.names(0, expert)]
    storages: dict[Storage, str] = {checkpoint[name].storage: name for name in names}
    if set(storages) == {"bfloat16"}:
        return "bfloat16"
    if source.role == "exact" or set(storages) <= {"bfloat16", "float32"}:
        return "float32" if dtype == jnp.float32 else "bfloat16"
    if len(storages) > 1:
        found = " and ".join(f"{name} is {storage}" for storage, name in storages.items())
        flag = "--weights" if source.role == "experts" else "--dense-weights"
        raise ValueError(f"{checkpoint[names[0]].origin}: {found}, but they need one format; choose it with {flag}")
    return next(iter(storages))


def _size(source: Source) -> int:
    return source.experts * sum(math.prod(shape) for _, shape in source.parts)


# These two also give a scalar to wait on, since the stack itself is donated to the next call.
@functools.partial(jax.jit, donate_argnums=0)
def _insert_table(stack: jax.Array, parts: list[Weights], layer: int) -> tuple[jax.Array, jax.Array]:
    rows = jnp.concatenate([part.dequantise(0, 0).astype(stack.dtype) for part in parts])
    return stack.at[layer].set(rows), jnp.asarray(layer) + 1


@functools.partial(jax.jit, donate_argnums=0, static_argnums=(4, 5, 6, 7))
def _insert_matrix(
    stack: Weights,
    parts: list[Weights],
    layer: int,
    group: int,
    shape: tuple[int, int],
    storage: Storage,
    to_groups: Callable[[jax.Array], jax.Array] | None,
    arrange: Callable[[Weights], Weights],
) -> tuple[Weights, jax.Array]:
    if to_groups:
        piece = Weights(to_groups(parts[0].dequantise(0, 0))[None].astype(storage), None, "plain")
    else:
        piece = jax.tree.map_with_path(_join, *(requantise(part, storage) for part in parts))
    piece = jax.tree.map(_pad, piece, Weights.abstract((1, piece.values.shape[1], *shape), storage))

    def insert(whole: jax.Array, part: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice(whole, part, (layer, group, *[0] * (part.ndim - 2)))

    return jax.tree.map(insert, stack, arrange(piece)), jnp.asarray(layer) + 1


def _join(path: Any, *arrays: jax.Array) -> jax.Array:
    """One leaf of several matrices, joined along N."""
    return jnp.concatenate(arrays, axis=2 if path[0].name == "values" else 3)


def _pad(array: jax.Array, like: jax.Array) -> jax.Array:
    return jnp.pad(array, [(0, wanted - size) for size, wanted in zip(array.shape, like.shape, strict=True)])
