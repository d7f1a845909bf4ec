"""GLM's layer for multi-token prediction: one more layer like the model's, with the model's embedding and head."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ...sharding.layout import Layout
from ..config import Head
from ..layers.block import Carry, Layers
from ..layers.parameters import Norm, Stack, projection
from ..module import Module
from ..step import ForwardBatch, Memory, Position


class Mtp(Module):
    def __init__(self, head: Head, vocab: int, layout: Layout, dtype: DTypeLike) -> None:
        config, stack, self.dtype = head.config, Stack((head.prefix,), layout), dtype
        self.embedding_norm, self.state_norm, self.norm = (
            Norm(stack, name, config.hidden, config.norm_eps) for name in ("enorm", "hnorm", "shared_head.norm")
        )
        self.join = projection(stack, 2 * config.hidden, {"eh_proj": config.hidden})
        self.layer = Layers(stack, config, config.layers[0], dtype)

    def read(self, hidden: jax.Array, taps: list[jax.Array], step: ForwardBatch) -> jax.Array:
        return hidden

    def __call__(
        self, embeddings: jax.Array, states: jax.Array, memory: Memory, step: ForwardBatch
    ) -> tuple[jax.Array, Memory]:
        at = Position.first()
        inputs = self.embedding_norm(embeddings, 0, self.dtype), self.state_norm(states, 0, self.dtype)
        residual = self.join(jnp.concatenate(inputs, axis=1), at.stack, step.count, step.kernels, jnp.float32)
        return self.layer(Carry(residual, memory, None), at, step)[:2]

    def finish(self, residual: jax.Array) -> tuple[jax.Array, jax.Array]:
        """What gives logits, and the state for the next draft. Both are normed, as the model's own state is."""
        hidden = self.norm(residual, 0, self.dtype)
        return hidden, hidden
