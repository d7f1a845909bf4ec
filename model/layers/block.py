"""A whole layer: attention, and then an MLP or experts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ...kernels.routing import Tally
from ..config import Config, GroupedQuery, LayerKind
from ..module import Module
from ..step import ForwardBatch, Memory, Position
from .attention import GroupedQueryAttention
from .delta_attention import DeltaAttention
from .experts import MLP, Experts
from .latent_attention import LatentAttention
from .parameters import Norm, Stack
from .residual import Stream, connect


class Carry(NamedTuple):
    stream: Stream
    memory: Memory
    load: jax.Array | None  # [layers * this device's slots]: the rows that its experts had


class Layers(Module):
    """All the layers of one kind, wherever they are in the model."""

    def __init__(self, stack: Stack, config: Config, kind: LayerKind, dtype: DTypeLike) -> None:
        self.kind, self.residual_scale, self.dtype = kind, config.residual_scale, dtype
        self.to_attention, self.to_mlp = (
            connect(stack, config, "attention", dtype),
            connect(stack, config, "mlp", dtype),
        )
        self.attention_norm = Norm(stack, "input_layernorm", config.hidden, config.norm_eps)
        self.attention = attention_of(stack, config, kind, config.hidden)
        self.mlp_norm = Norm(stack, "post_attention_layernorm", config.hidden, config.norm_eps)
        self.mlp = _mlp_of(stack.within("mlp"), config, kind)

    def __call__(self, carry: Carry, at: Position, step: ForwardBatch) -> Carry:
        stream, memory, load = carry
        x, write = self.to_attention.read(stream, at, step)
        with jax.named_scope("attention"):
            attended, memory = self.attention(self.attention_norm(x, at.stack, self.dtype), memory, at, step)
        x, write = self.to_mlp.read(write(attended.astype(jnp.float32) * self.residual_scale), at, step)
        normed = self.mlp_norm(x, at.stack, self.dtype)
        if isinstance(self.mlp, Experts):
            tally = None if load is None else Tally(jax.new_ref(load), at.model)
            mixed = self.mlp(normed, at.stack, step, tally)
            load = tally and jax.freeze(tally.sizes)
        else:
            with jax.named_scope("mlp"):
                mixed = self.mlp(normed, at.stack, step)
        return Carry(write(mixed.astype(jnp.float32) * self.residual_scale), memory, load)


def _mlp_of(stack: Stack, config: Config, kind: LayerKind) -> MLP | Experts:
    if config.routing and kind.has_experts:
        return Experts(stack, config, config.routing)
    width = stack.layout.spread("mlp_width", config.mlp_width)
    return MLP(stack, config, config.hidden, width, "dense" if config.routing else "experts")


def attention_of(
    stack: Stack, config: Config, kind: LayerKind, inputs: int
) -> GroupedQueryAttention | LatentAttention | DeltaAttention:
    own, shape = stack.within("self_attn"), config.attention
    if config.delta and kind.is_recurrent:
        return DeltaAttention(own, config, config.delta)
    if isinstance(shape, GroupedQuery):
        return GroupedQueryAttention(own, config, shape, inputs)
    return LatentAttention(own, config, shape, config.indexer if kind.has_indexer else None, inputs)
