"""A decoder that holds only shapes: first in a checkpoint's formats, then cut for a mesh and its stages."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from ..kernels import reference
from ..kernels.backend import Kernels
from ..kernels.weights import COLUMNS_PER_SCALE, Storage
from ..model.config import Config
from ..model.decoder import Decoder
from ..model.layers.parameters import Linear, Role, Source, Table, layer_of
from ..model.stages import cut_layers
from ..sharding.layout import Layout
from ..sharding.mesh import Mesh
from ..sharding.rules import Rules
from .stored import Checkpoint, holders, linears


def describe_decoder(
    checkpoint: Checkpoint, config: Config, wanted: Mapping[Role, Storage], dtype: DTypeLike, kv_dtype: DTypeLike
) -> Decoder:
    """For one device and the reference kernels. Roles not in `wanted` stay as stored."""
    formats: list[set[tuple[str, Storage]]] = [set() for _ in config.layers]
    for name, stored in checkpoint.items():
        if 0 <= (layer := layer_of(name)) < len(formats):
            formats[layer].add((name.split(".", 3)[3], stored.storage))
    decoder = Decoder(config, dtype, kv_dtype, list(map(frozenset, formats)))
    for holder in holders(decoder):
        storage = wanted.get(holder.source.role) or _as_stored(checkpoint, holder.source, dtype)
        if isinstance(holder, Linear):
            holder.store_as(storage, reference.kernels())
        elif holder is decoder.embedding:  # the other tables are small, and stay in float32
            holder.store_as(jnp.dtype(storage))
    return decoder


def shard_decoder(whole: Decoder, mesh: Mesh, rules: Rules, kernels: Kernels, **of_experts: Any) -> Decoder:
    """One device's share of every layer, as `kernels` want it. Raises ValueError, with the reason, if there is none.

    `of_experts` are a Layout's dispatch and placement.
    """
    blocks: dict[str, int] = {}
    for linear in linears(whole):
        blocks[linear.columns.axis] = max(blocks.get(linear.columns.axis, 1), COLUMNS_PER_SCALE.get(linear.storage, 1))
    share = Decoder(whole.config, whole.dtype, whole.kv_dtype, whole.order, Layout(mesh, rules, blocks, **of_experts))
    for linear, like in zip(linears(share), linears(whole), strict=True):
        linear.store_as(like.storage, kernels)
    share.embedding.store_as(whole.embedding.values.get_value().dtype)
    return share


def stages_of(share: Decoder) -> list[Decoder]:
    """What the devices of each stage hold of a share. Without a pipeline, that is the share itself."""
    if share.layout.mesh.pp == 1:
        return [share]

    def key(holder: Linear | Table, layer: int) -> tuple[str, Any]:
        return holder.source.names(layer, 0)[0], isinstance(holder, Linear) and holder.shape[1:]

    like: dict[Any, Any] = {
        key(each, layer): each for each in holders(share) for layer in range(len(each.source.stack.prefixes))
    }
    stages = [
        Decoder(share.config, share.dtype, share.kv_dtype, share.order, share.layout, layers)
        for layers in cut_layers(share.config, share.layout.mesh.pp)
    ]
    for holder in (each for stage in stages for each in holders(stage)):
        holder.store_like(like[key(holder, 0)])
    stages[0].tower = share.tower
    return stages


def _as_stored(checkpoint: Checkpoint, source: Source, dtype: DTypeLike) -> Storage:
    names = [name for expert in range(source.experts.size) for name in source.names(0, expert)]
    storages: dict[Storage, str] = {checkpoint[name].storage: name for name in names}
    if set(storages) == {"bfloat16"}:
        return "bfloat16"
    is_mixed = source.role == "dense" and len(storages) > 1  # joined matrices need one format, and these are small
    if source.role == "exact" or is_mixed or set(storages) <= {"bfloat16", "float32"}:
        return "float32" if dtype == jnp.float32 else "bfloat16"
    if len(storages) > 1:
        found = " and ".join(f"{name} is {storage}" for storage, name in storages.items())
        raise ValueError(f"{checkpoint[names[0]].origin}: {found}, but they need one format; choose it with --weights")
    return next(iter(storages))
