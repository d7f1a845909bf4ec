"""A DSpark head: a few dense layers that draft a whole block in one pass. It has the model's embedding.

Its pages have a row for each token, which every layer makes straight from the model's state there. A block is the last
token and some masks. Their rows go after those, and a later step overwrites them.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ...kernels.attended import Attended
from ...kernels.backend import Kernels
from ...kernels.batch import Batch
from ...kernels.paged_attention import Heads
from ...sharding.layout import Layout
from ..config import Head
from ..layers.block import attention_of
from ..layers.experts import MLP
from ..layers.parameters import Norm, Stack, Table, projection
from ..module import Module
from ..step import ForwardBatch, Memory, Position
from .vocabulary import Vocabulary


class DSpark(Module):
    def __init__(self, head: Head, vocab: int, layout: Layout, dtype: DTypeLike) -> None:
        """`vocab` is the model's."""
        assert head.block
        config, top, hidden = head.config, Stack((head.prefix,), layout), head.config.hidden
        self.block, self.depth, self.dtype = head.block, len(config.layers), dtype
        layers = Stack(tuple(f"{head.prefix}layers.{number}." for number in range(self.depth)), layout)
        join, *norms = head.block.names
        self.join = projection(top, len(head.taps) * hidden, {join: hidden})
        self.state_norm, self.norm = (Norm(top, name, hidden, config.norm_eps) for name in norms)
        self.attention_norm, self.mlp_norm = (
            Norm(layers, f"{name}_layernorm", hidden, config.norm_eps) for name in ("input", "post_attention")
        )
        self.attention = attention_of(layers, config, config.layers[0], hidden)
        self.mlp = MLP(layers.within("mlp"), config, hidden, layout.spread("mlp_width", config.mlp_width), "dense")
        self.vocabulary = Vocabulary(top, head, vocab)
        # Whole on every device, as cutting them would add two collectives to each draft.
        self.previous = Table(top, {"markov_head.markov_w1.weight": (vocab, head.block.markov_rank)})
        self.previous.store_as(dtype)
        self.markov = projection(top, head.block.markov_rank, {"markov_head.markov_w2": config.vocab})

    def read(self, hidden: jax.Array, taps: list[jax.Array], step: ForwardBatch) -> jax.Array:
        joined = jnp.concatenate(taps, axis=1).astype(self.dtype)
        return self.state_norm(self.join(joined, jnp.int32(0), step.count, step.kernels, jnp.float32), 0, self.dtype)

    def remember(self, states: jax.Array, memory: Memory, step: ForwardBatch) -> Memory:
        """Writes the rows of the step's tokens. What only attention's result needs is dropped by the compiler."""
        return jax.lax.fori_loop(0, self.depth, lambda n, own: self.attention(states, own, _at(n), step)[1], memory)

    def __call__(self, embeddings: jax.Array, memory: Memory, step: ForwardBatch) -> tuple[jax.Array, Memory]:
        """What gives logits, for the rows of some blocks."""

        def run(layer: jax.Array, carry: tuple[jax.Array, Memory]) -> tuple[jax.Array, Memory]:
            residual, memory = carry
            attended, memory = self.attention(
                self.attention_norm(residual, layer, self.dtype), memory, _at(layer), step
            )
            residual += attended.astype(jnp.float32)
            return residual + self.mlp(self.mlp_norm(residual, layer, self.dtype), layer, step), memory

        residual, memory = jax.lax.fori_loop(0, self.depth, run, (embeddings, memory))
        return self.norm(residual, 0, self.dtype), memory

    def follow(self, logits: jax.Array, previous: jax.Array, count: jax.Array, kernels: Kernels) -> jax.Array:
        """A draft's logits over the model's vocabulary, once the tokens before them, [R], are known."""
        rows = self.previous[0, previous].astype(self.dtype)
        return self.vocabulary.spread(logits + self.markov(rows, jnp.int32(0), count[None], kernels, jnp.float32))


def over_blocks(step: ForwardBatch, batch: Batch, together: int) -> ForwardBatch:
    """The step, in which every `together` rows see each other.

    Kernels are causal, so they are given those rows as one token with all their heads. That reads the context once.
    """
    tokens, heads = batch.tokens // together, replace(step.heads, queries=step.heads.queries * together)
    folded = replace(batch, query_starts=batch.query_starts // together, tokens=tokens)
    if isinstance(heads, Heads):
        groups, attend_folded = heads.kv, step.kernels.paged_attention(folded, heads)
    else:
        groups, attend_folded = 1, step.kernels.latent_attention(step.group.deal.rows(folded), heads)

    def swap(rows: jax.Array, outer: int, inner: int, count: int) -> jax.Array:
        """The queries of one KV head must stay neighbours."""
        rest = rows.shape[2:]
        return rows.reshape(tokens, outer, inner, -1, *rest).swapaxes(1, 2).reshape(count, -1, *rest)

    def attend(queries: jax.Array, pages: Any, layer: jax.Array) -> Attended:
        attended = attend_folded(swap(queries, together, groups, tokens), pages, layer)
        return Attended._make(swap(each, groups, together, batch.tokens) for each in attended)

    return replace(step, attend=attend, attend_expanded=None, absorbed_count=step.count)


def _at(layer: jax.Array) -> Position:
    return Position.first()._replace(stack=layer, model=layer, paged=layer)
