"""An EAGLE-3 head: one dense layer, which reads several of the model's layers. It has the model's embedding."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from ...sharding.layout import Layout
from ..config import Head
from ..layers.block import attention_of
from ..layers.experts import MLP
from ..layers.parameters import Norm, Stack, projection
from ..module import Module
from ..step import ForwardBatch, Memory, Position
from .vocabulary import Vocabulary


class Eagle(Module):
    def __init__(self, head: Head, vocab: int, layout: Layout, dtype: DTypeLike) -> None:
        """`vocab` is the model's."""
        config, top, count = head.config, Stack((head.prefix,), layout), len(head.taps)
        self.shape, self.dtype = head, dtype
        layer, hidden = top.within("layers.0"), config.hidden

        def norm(stack: Stack, name: str, width: int = hidden) -> Norm:
            return Norm(stack, name, width, config.norm_eps)

        self.tap_norms = nnx.List(norm(top, f"fc_norm.{tap}") for tap in range(count * head.norms_each_tap))
        self.taps_norm = norm(top, "input_norm", count * hidden) if head.norms_all_taps else None
        self.join = projection(top, count * hidden, {"fc": hidden})
        self.embedding_norm, self.state_norm = norm(layer, "input_layernorm"), norm(layer, "hidden_norm")
        self.attention = attention_of(layer, config, config.layers[0], 2 * hidden)
        self.mlp_norm = norm(layer, "post_attention_layernorm")
        self.mlp = MLP(layer.within("mlp"), config, hidden, layout.spread("mlp_width", config.mlp_width), "dense")
        self.norm, self.vocabulary = norm(top, "norm"), Vocabulary(top, head, vocab)

    def read(self, hidden: jax.Array, taps: list[jax.Array], step: ForwardBatch) -> jax.Array:
        if self.shape.norms_each_tap:
            taps = [norm(tap, 0) for norm, tap in zip(self.tap_norms, taps, strict=True)]
        joined = jnp.concatenate(taps, axis=1)
        joined = self.taps_norm(joined, 0, self.dtype) if self.taps_norm else joined.astype(self.dtype)
        return self.join(joined, jnp.int32(0), step.count, step.kernels, jnp.float32)

    def __call__(
        self, embeddings: jax.Array, states: jax.Array, memory: Memory, step: ForwardBatch
    ) -> tuple[jax.Array, Memory]:
        at, normed = Position.first(), self.state_norm(states, 0, self.dtype)
        inputs = jnp.concatenate([self.embedding_norm(embeddings, 0, self.dtype), normed], axis=1)
        attended, memory = self.attention(inputs, memory, at, step)
        residual = (normed if self.shape.norms_residual else states) + attended.astype(jnp.float32)
        return residual + self.mlp(self.mlp_norm(residual, 0, self.dtype), at.stack, step), memory

    def finish(self, residual: jax.Array) -> tuple[jax.Array, jax.Array]:
        """What gives logits, and the state for the next draft."""
        hidden = self.norm(residual, 0, self.dtype)
        return hidden, hidden.astype(jnp.float32) if self.shape.norms_output else residual
