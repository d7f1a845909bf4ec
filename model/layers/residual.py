"""The residual stream, of which only this file knows the shape.

Each sublayer has a connection to it, and so has the decoder, at its output. Sums are in float32, or they would add up
every layer's rounding.
"""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from ...kernels.stream_weights import Mixer
from ...sharding.layout import Shard
from ..config import Blocks, Config, Streams
from ..step import ForwardBatch, Position
from .parameters import Linear, Norm, Source, Stack, Table

Stream = Any  # a tree of arrays
Write = Callable[[jax.Array], Stream]  # takes the sublayer's output
Site = Literal["attention", "mlp", "output"]


class Connection(nnx.Module):
    """To one running sum, [T, hidden]."""

    def __init__(self, stack: Stack, config: Config, site: Site, dtype: DTypeLike) -> None:
        self.config, self.site, self.dtype = config, site, dtype

    def start(self, embeddings: jax.Array) -> Stream:
        return embeddings

    def read(self, stream: Stream, at: Position, step: ForwardBatch) -> tuple[jax.Array, Write]:
        """The sublayer's input, before its norm."""
        return stream, lambda out: stream + out

    def tap(self, stream: Stream) -> jax.Array:
        """[T, hidden]: what a draft head reads between two layers."""
        return stream

    def finish(self, stream: Stream) -> jax.Array:
        """What the last norm reads."""
        return self.tap(stream)


class HyperConnection(Connection):
    """To several sums, [T, streams, hidden], which each token reads, writes and mixes by weights of its own."""

    def __init__(self, stack: Stack, config: Config, site: Site, dtype: DTypeLike) -> None:
        super().__init__(stack, config, site, dtype)
        shape = config.residual
        assert isinstance(shape, Streams)
        self.mixer = Mixer(shape.count, shape.rounds, shape.eps, config.norm_eps)
        if name := {"attention": "hc_attn", "mlp": "hc_ffn"}.get(site):
            width, inputs = self.mixer.width, shape.count * config.hidden
            source = Source(stack, ((f"{name}_fn", (Shard.of(width), Shard.of(inputs))),), "exact")
            self.projection = Linear(source, inputs, width + -width % 16, 1)
            self.scales, self.bases = Table(stack, {f"{name}_scale": (3,)}), Table(stack, {f"{name}_base": (width,)})

    def start(self, embeddings: jax.Array) -> Stream:
        return embeddings[:, None].repeat(self.mixer.streams, axis=1)

    def read(self, stream: Stream, at: Position, step: ForwardBatch) -> tuple[jax.Array, Write]:
        flat, tables = stream.reshape(len(stream), -1), (each.values.get_value() for each in (self.scales, self.bases))
        products = self.projection(flat.astype(self.dtype), at.stack, step.count, step.kernels, jnp.float32)
        weights = step.kernels.stream_weights(products, jnp.mean(flat * flat, axis=1), *tables, at.stack, self.mixer)
        streams = [stream[:, index] for index in range(self.mixer.streams)]

        def write(out: jax.Array) -> Stream:
            return _add([weights[:, row, :, None] * each[:, None] for row, each in enumerate([out, *streams], 1)])

        return _add([weights[:, 0, index, None] * each for index, each in enumerate(streams)]), write

    def tap(self, stream: Stream) -> jax.Array:
        return stream.mean(axis=1)


class BlockAttention(Connection):
    """To the running sum of a block of layers, and a bank [entries, T, hidden] of earlier sums, over which it attends.

    The bank's first entry is the embedding, and its last in use a copy of the running sum. So to begin a block is only
    to count one entry more.
    """

    def __init__(self, stack: Stack, config: Config, site: Site, dtype: DTypeLike) -> None:
        super().__init__(stack, config, site, dtype)
        assert isinstance(config.residual, Blocks)
        self.size = config.residual.size
        name = {"attention": "self_attention", "mlp": "mlp", "output": "model.output_attn"}[site]
        self.norm = Norm(stack, f"{name}_res_norm", config.hidden, config.norm_eps)
        self.query = Table(stack, {f"{name}_res_proj.weight": (1, config.hidden)})

    def start(self, embeddings: jax.Array) -> Stream:
        return embeddings, jnp.zeros((self._last(len(self.config.layers)) + 1, *embeddings.shape), self.dtype)

    def read(self, stream: Stream, at: Position, step: ForwardBatch) -> tuple[jax.Array, Write]:
        mixed, bank = self._attend(stream, self._last(at.model + (self.site == "mlp")), at.stack)
        kept = jnp.where(at.model % self.size > 0, stream[0], 0) if self.site == "attention" else stream[0]
        return mixed, lambda out: (kept + out, bank)

    def tap(self, stream: Stream) -> jax.Array:
        return stream[0]

    def finish(self, stream: Stream) -> jax.Array:
        return self._attend(stream, self._last(len(self.config.layers)), 0)[0]

    def _last[N: (int, jax.Array)](self, layers: N) -> N:
        """The running sum's entry, once so many layers have begun."""
        return (layers + self.size - 1) // self.size

    def _attend(self, stream: Stream, last: jax.Array | int, layer: jax.Array | int) -> tuple[jax.Array, jax.Array]:
        bank = lax.dynamic_update_index_in_dim(stream[1], stream[0].astype(self.dtype), last, 0)
        wide, query = bank.astype(jnp.float32), self.query[layer, 0] * self.norm.scale[layer]
        scores = jnp.sum(wide * query, axis=-1) * lax.rsqrt(jnp.mean(wide * wide, axis=-1) + self.norm.eps)
        weights = jax.nn.softmax(jnp.where(jnp.arange(len(bank))[:, None] <= last, scores, -jnp.inf), axis=0)
        return _add([weight[:, None] * entry for weight, entry in zip(weights, wide, strict=True)]), bank


def connect(stack: Stack, config: Config, site: Site, dtype: DTypeLike) -> Connection:
    kind = {Streams: HyperConnection, Blocks: BlockAttention}.get(type(config.residual), Connection)
    return kind(stack, config, site, dtype)


def _add(terms: list[jax.Array]) -> jax.Array:
    """Term by term, XLA makes one pass of it with what follows."""
    return sum(terms[1:], terms[0])
