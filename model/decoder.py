"""The one decoder."""

import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from ..kernels.backend import Kernels
from ..kernels.batch import Batch
from ..kernels.latent_attention import LatentPages
from ..kernels.paged_attention import Heads
from ..kernels.pages import Pages
from .attention import GroupedQueryAttention
from .config import Config, GroupedQuery, LayerKind
from .experts import MLP, Experts
from .latent_attention import LatentAttention
from .parameters import Norm, Stack, Table, projection
from .step import Memory, Pool, Position, Step, attention_heads, begin_step, index_heads

LONGEST_PERIOD = 8  # layers

Carry = tuple[jax.Array, Memory]  # the residual stream stays in float32, or it would sum every layer's rounding


class Layers(nnx.Module):
    """All the layers of one kind, wherever they are in the model."""

    def __init__(self, stack: Stack, config: Config, kind: LayerKind, dtype: DTypeLike) -> None:
        self.kind, self.residual_scale, self.dtype = kind, config.residual_scale, dtype
        attention, mlp, shape = stack.within("self_attn"), stack.within("mlp"), config.attention
        self.attention_norm = Norm(stack, "input_layernorm", config.hidden, config.norm_eps)
        self.attention = (
            GroupedQueryAttention(attention, config, shape)
            if isinstance(shape, GroupedQuery)
            else LatentAttention(attention, config, shape, config.indexer if kind.has_indexer else None)
        )
        self.mlp_norm = Norm(stack, "post_attention_layernorm", config.hidden, config.norm_eps)
        self.mlp = (
            Experts(mlp, config.hidden, config.routing)
            if config.routing and kind.has_experts
            else MLP(mlp, config.hidden, config.mlp_width, "dense" if config.routing else "experts")
        )

    def __call__(self, residual: jax.Array, memory: Memory, at: Position, step: Step) -> Carry:
        attended, memory = self.attention(self.attention_norm(residual, at.stack, self.dtype), memory, at, step)
        residual += attended.astype(jnp.float32) * self.residual_scale
        mixed = self.mlp(self.mlp_norm(residual, at.stack, self.dtype), at.stack, step)
        return residual + mixed.astype(jnp.float32) * self.residual_scale, memory


class Decoder(nnx.Module):
    def __init__(
        self,
        config: Config,
        dtype: DTypeLike = jnp.bfloat16,
        kv_dtype: DTypeLike = jnp.bfloat16,
        formats: Sequence[Hashable] | None = None,
    ) -> None:
        """Layers share a stack if they are of one kind and their `formats` are equal."""
        self.config, self.dtype, self.kv_dtype = config, dtype, kv_dtype
        keys = list(zip(config.layers, formats or config.layers, strict=True))
        distinct = list(dict.fromkeys(keys))
        self.order = tuple(map(distinct.index, keys))  # each layer's stack
        stacks = [
            Stack(tuple(f"model.layers.{n}." for n, other in enumerate(keys) if other == key)) for key in distinct
        ]
        self.stacks = nnx.List(
            Layers(stack, config, key[0], dtype) for stack, key in zip(stacks, distinct, strict=True)
        )

        top = Stack(("",))
        # Apart from the head even when the two are tied, as kernels reorder and quantise the head.
        self.embedding = Table(top, {"model.embed_tokens.weight": (config.vocab, config.hidden)})
        self.norm = Norm(top, "model.norm", config.hidden, config.norm_eps)
        self.head = projection(top, config.hidden, {"lm_head": config.vocab})

    def empty_pool(self, pages: int) -> Pool:
        def empty(*row: int, layers: int = len(self.order)) -> Pages:
            return Pages.empty(layers, pages, row, self.kv_dtype)

        heads, indexer = attention_heads(self.config), index_heads(self.config)
        kv = (
            empty(*heads.cached_row)
            if isinstance(heads, Heads)
            else LatentPages(empty(heads.latent), empty(heads.rotary))
        )
        return Pool(kv, indexer and empty(indexer.dim, layers=sum(kind.has_indexer for kind in self.config.layers)))

    def __call__(self, tokens: jax.Array, batch: Batch, pool: Pool, kernels: Kernels) -> tuple[jax.Array, Pool]:
        """Appends the batch's tokens [T] to the pool, and gives their final hidden states [T, hidden]."""
        step, indexer = begin_step(self.config, batch, pool, kernels), self.config.indexer
        memory = Memory(pool, indexer and jnp.zeros((len(tokens), indexer.top), jnp.int32))
        start = self.embedding[0, tokens] * self.config.embedding_scale, memory
        residual, memory = self._run(self.order, [jnp.int32(0)] * len(self.stacks), step, 0, start)
        return self.norm(residual, 0, self.dtype), memory.pool

    def logits(self, hidden: jax.Array, count: jax.Array, kernels: Kernels) -> jax.Array:
        """[R, vocab] in float32, of which the first `count` rows are computed."""
        return self.head(hidden, jnp.int32(0), count.reshape(1), kernels, jnp.float32) * self.config.logit_scale

    def _run(
        self, order: tuple[int, ...], done: list[jax.Array], step: Step, turn: jax.Array | int, carry: Carry
    ) -> Carry:
        """Runs the layers in `order` for the `turn`-th time, with `done` layers of each stack before the first time.

        Whatever repeats is scanned, so that it compiles once.
        """
        done = [count + turn * order.count(stack) for stack, count in enumerate(done)]
        if len(order) == 1:
            indexers = sum(count * stack.kind.has_indexer for count, stack in zip(done, self.stacks, strict=True))
            return self.stacks[order[0]](
                *carry, Position(done[order[0]], *map(jnp.asarray, (sum(done), indexers))), step
            )
        for body, times in find_repeats(order):
            carry = jax.lax.fori_loop(0, times, functools.partial(self._run, body, done, step), carry)
            done = [count + times * body.count(stack) for stack, count in enumerate(done)]
        return carry


def find_repeats(order: tuple[int, ...]) -> list[tuple[tuple[int, ...], int]]:
    """Cuts a sequence into (body, times), each as long as can be: 0 1 1 2 1 1 2 is 0 once, and 1 1 2 twice."""

    def times(period: int) -> int:
        return next(n for n in range(len(order) + 1) if order[n * period : (n + 1) * period] != order[:period])

    repeats = []
    while order:
        periods = [1, *(period for period in range(2, LONGEST_PERIOD + 1) if times(period) > 1)]
        period = max(periods, key=lambda period: period * times(period))
        repeats.append((order[:period], times(period)))
        order = order[period * times(period) :]
    return repeats
