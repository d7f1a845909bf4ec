"""An EAGLE-3 head: one dense layer, which reads several of the model's layers. It has the model's embedding."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from ...sharding.layout import Layout
from ..config import Head
from ..layers.block import attention_of
from ..layers.experts import MLP
from ..layers.parameters import Norm, Stack, Table, projection
from ..step import ForwardBatch, Memory, Position


class Eagle(nnx.Module):
    def __init__(self, head: Head, vocab: int, layout: Layout, dtype: DTypeLike) -> None:
        """`vocab` is the model's."""
        config, top, count = head.config, Stack((head.prefix,), layout), len(head.taps)
        self.shape, self.vocab, self.dtype = head, vocab, dtype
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
        self.norm, logits = norm(top, "norm"), {"lm_head": layout.spread("head_vocab", config.vocab)}
        self.head = projection(top, hidden, logits) if head.has_logits else None
        self.offsets = Table(top, {"d2t": (config.vocab,)}) if config.vocab != vocab else None  # to the model's ids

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

    def spread(self, logits: jax.Array) -> jax.Array:
        """Its own logits, over the model's vocabulary."""
        own = logits[:, : self.shape.config.vocab]
        if not self.offsets:
            return own
        ids = jnp.arange(own.shape[1]) + self.offsets[0].astype(jnp.int32)
        return jnp.full((len(own), self.vocab), -jnp.inf).at[:, ids].set(own, mode="drop")
