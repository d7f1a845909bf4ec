"""The residual stream, of which only this file knows the shape.

Each sublayer has a connection to it, and so has the decoder, at its output.
"""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ...kernels.depth_attention import Depth
from ...kernels.read_streams import Gates, Mixer
from ..config import Blocks, Config, Streams
from ..module import Module
from ..step import ForwardBatch, Position
from .parameters import Norm, Stack, Table

Stream = Any  # a tree of arrays
Write = Callable[[jax.Array], Stream]  # takes the sublayer's output
Site = Literal["attention", "mlp", "output"]


class Connection(Module):
    """To one running sum, [T, hidden]. It is in float32, or it would sum every layer's rounding."""

    def __init__(self, stack: Stack, config: Config, site: Site, dtype: DTypeLike) -> None:
        self.config, self.site, self.dtype = config, site, dtype

    def start(self, embeddings: jax.Array) -> Stream:
        return embeddings

    def read(self, stream: Stream, at: Position, step: ForwardBatch) -> tuple[jax.Array, Write]:
        """The sublayer's input, before its norm."""
        return stream, lambda out: stream + out

    def tap(self, stream: Stream, layers: int) -> jax.Array:
        """[T, hidden]: what a draft head reads after so many layers."""
        return stream

    def finish(self, stream: Stream, step: ForwardBatch) -> jax.Array:
        """What the last norm reads."""
        return self.tap(stream, len(self.config.layers))


class HyperConnection(Connection):
    """To several sums, [T, streams, hidden], which each token reads, writes and mixes by weights of its own."""

    def __init__(self, stack: Stack, config: Config, site: Site, dtype: DTypeLike) -> None:
        super().__init__(stack, config, site, dtype)
        mixer = mixer_of(config)
        assert mixer
        self.mixer = mixer
        if name := {"attention": "hc_attn", "mlp": "hc_ffn"}.get(site):
            width = mixer.width
            self.projections = Table(stack, {f"{name}_fn": (width, mixer.streams * mixer.hidden)})
            self.scales, self.bases = Table(stack, {f"{name}_scale": (3,)}), Table(stack, {f"{name}_base": (width,)})

    def start(self, embeddings: jax.Array) -> Stream:
        return embeddings[:, None].repeat(self.mixer.streams, axis=1)

    def read(self, stream: Stream, at: Position, step: ForwardBatch) -> tuple[jax.Array, Write]:
        gates = Gates(*(each.values.get_value() for each in (self.projections, self.scales, self.bases)))
        read, weights = step.kernels.read_streams(stream, gates, at.stack, self.mixer)
        streams = [stream[:, index] for index in range(self.mixer.streams)]

        def write(out: jax.Array) -> Stream:
            return _add([weights[:, row, :, None] * each[:, None] for row, each in enumerate([out, *streams])])

        return read, write

    def tap(self, stream: Stream, layers: int) -> jax.Array:
        return stream.mean(axis=1)


class BlockAttention(Connection):
    """To a bank [1 + blocks, T, hidden] of the embedding and each block of layers' sum, over which a sublayer attends.

    They have the activations' type, as Moonshot's do: each sublayer reads them all, and each sums only a few layers.
    Beside the bank is the last sublayer's output, which the next adds as it reads.
    """

    def __init__(self, stack: Stack, config: Config, site: Site, dtype: DTypeLike) -> None:
        super().__init__(stack, config, site, dtype)
        assert isinstance(config.residual, Blocks)
        self.size = config.residual.size
        name = {"attention": "self_attention", "mlp": "mlp", "output": "model.output_attn"}[site]
        self.norm = Norm(stack, f"{name}_res_norm", config.hidden, config.norm_eps)
        self.query = Table(stack, {f"{name}_res_proj.weight": (1, config.hidden)})

    def start(self, embeddings: jax.Array) -> Stream:
        entries = 1 + -(-len(self.config.layers) // self.size)
        return jnp.zeros((entries, *embeddings.shape), self.dtype), embeddings.astype(self.dtype)

    def read(self, stream: Stream, at: Position, step: ForwardBatch) -> tuple[jax.Array, Write]:
        mixed, bank = self._attend(stream, Depth(at.model, self.site == "mlp", self.size), at.stack, step)
        return mixed, lambda out: (bank, out.astype(self.dtype))

    def tap(self, stream: Stream, layers: int) -> jax.Array:
        """The sum of the last layer's block, so far."""
        bank, added = stream
        return (bank[Depth(layers, False, self.size).last] + added).astype(jnp.float32)

    def finish(self, stream: Stream, step: ForwardBatch) -> jax.Array:
        return self._attend(stream, Depth(len(self.config.layers), False, self.size), 0, step)[0]

    def _attend(
        self, stream: Stream, depth: Depth, layer: jax.Array | int, step: ForwardBatch
    ) -> tuple[jax.Array, jax.Array]:
        bank, added = stream
        return step.kernels.depth_attention(
            bank, added, depth, self.query.values.get_value(), self.norm.of_layer(layer)
        )


def connect(stack: Stack, config: Config, site: Site, dtype: DTypeLike) -> Connection:
    kind = {Streams: HyperConnection, Blocks: BlockAttention}.get(type(config.residual), Connection)
    return kind(stack, config, site, dtype)


def mixer_of(config: Config) -> Mixer | None:
    if not isinstance(shape := config.residual, Streams):
        return None
    return Mixer(shape.count, config.hidden, shape.rounds, shape.eps, config.norm_eps)


def _add(terms: list[jax.Array]) -> jax.Array:
    """Term by term, XLA makes one pass of it with what follows."""
    return sum(terms[1:], terms[0])
