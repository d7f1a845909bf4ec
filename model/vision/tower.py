"""The one tower, as the sweeps that an image takes. Each call does one block of patches, so work can pause anywhere.

    embed | project, attend | project, attend | ... | merge

A sweep must cover the whole image before the next begins. Every device of the mesh holds the whole tower and all keys
and values, and computes its own rows of each block.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from ...sharding.layout import Layout
from ...sharding.split import EVERY_AXIS
from ..layers.parameters import Stack, Table
from ..module import Module
from .attention import attend
from .config import Vision
from .places import Places
from .stages import Chain, Dense, norm

KEY_TILE = 2048


class Workspace(NamedTuple):
    """Of the one image that is being encoded."""

    stream: jax.Array  # [blocks, this device's rows of a block, width], in float32
    keys: jax.Array  # [heads, blocks * block, dim], of one layer
    values: jax.Array


class Block(NamedTuple):
    number: jax.Array
    layer: jax.Array
    height: jax.Array  # of the image, in patches
    width: jax.Array


class Tower(Module):
    def __init__(self, vision: Vision, dtype: DTypeLike = jnp.bfloat16, layout: Layout | None = None) -> None:
        layout = layout or Layout()
        self.vision, self.dtype, self.devices = vision, dtype, layout.mesh.stage_devices
        top, table = Stack(("",), layout), vision.positions
        self.embedding = Dense(top, vision.embedding, dtype)
        self.positions = table and Table(top, {table.name: (table.rows * table.columns, vision.width)})
        layers = Stack(tuple(f"{vision.prefix}{number}." for number in range(vision.layers)), layout)
        self.norm, self.qk_norms = norm(layers, vision.norm), nnx.List(norm(layers, each) for each in vision.qk_norms)
        self.qkv, self.out = Dense(layers, vision.qkv, dtype), Dense(layers, vision.out, dtype)
        self.mlp, self.projector = Chain(layers, vision.mlp, dtype), Chain(top, vision.projector, dtype)

    def shapes(self, patches: int, block: int, tokens: int) -> tuple[Workspace, jax.ShapeDtypeStruct]:
        """Of the workspace for so many patches, and of so many tokens' embeddings."""
        vision, blocks = self.vision, -(-patches // block)
        stream = jax.ShapeDtypeStruct((blocks, block // self.devices, vision.width), jnp.float32)
        keys = jax.ShapeDtypeStruct((vision.heads, blocks * block, vision.dim), self.dtype)
        seen = jax.ShapeDtypeStruct((tokens, vision.hidden), self.dtype)
        return Workspace(stream, keys, keys), seen  # pyright: ignore[reportArgumentType]

    def embed(self, space: Workspace, block: Block, pixels: jax.Array) -> Workspace:
        """`pixels` are the whole block's, [patches, pixels of a patch, 3] in uint8."""
        vision, count = self.vision, space.stream.shape[1]
        own = lax.dynamic_slice_in_dim(pixels, self._index() * count, count)
        colours = ((own / 255 - jnp.array(vision.mean)) / jnp.array(vision.deviation)).mT
        rows = self.embedding(jnp.repeat(colours, vision.frames, axis=1).reshape(count, -1), 0)
        if self.positions and vision.positions:
            rows += self._places(block, count).look_up(self.positions, vision.positions)
        return space._replace(stream=space.stream.at[block.number].set(rows))

    def project(self, space: Workspace, block: Block) -> Workspace:
        """Stores a layer's keys and values."""
        rows = self.norm(space.stream[block.number], block.layer)
        keys, values = jnp.split(self.qkv(rows, block.layer, slice(self.vision.out.inputs, None)), 2, axis=1)
        keys = self._turn(keys, block, 1)
        both = self._gather(jnp.stack([keys, values.reshape(keys.shape)], axis=1).astype(self.dtype))

        def write(whole: jax.Array, part: jax.Array) -> jax.Array:
            return lax.dynamic_update_slice_in_dim(whole, part.swapaxes(0, 1), block.number * len(part), 1)

        return space._replace(keys=write(space.keys, both[:, 0]), values=write(space.values, both[:, 1]))

    def attend(self, space: Workspace, block: Block) -> Workspace:
        """The rest of that layer."""
        rows, layer = space.stream[block.number], block.layer
        queries = self._turn(self.qkv(self.norm(rows, layer), layer, slice(self.vision.out.inputs)), block, 0)
        tile = key_tile(len(rows) * self.devices)
        rows += self.out(attend(queries, space.keys, space.values, block.height * block.width, tile), layer)
        return space._replace(stream=space.stream.at[block.number].set(rows + self.mlp(rows, layer)))

    def merge(self, space: Workspace, block: Block) -> jax.Array:
        """The embeddings of the whole block's tokens."""
        return self._gather(self.projector(space.stream[block.number], 0).astype(self.dtype))

    def _turn(self, rows: jax.Array, block: Block, which_norm: int) -> jax.Array:
        """Makes heads of queries or keys."""
        vision = self.vision
        heads = rows.reshape(len(rows), vision.heads, vision.dim)
        heads = self.qk_norms[which_norm](heads, block.layer) if vision.qk_norms else heads
        return self._places(block, len(rows)).rotation(vision)(heads) if vision.rope else heads

    def _places(self, block: Block, count: int) -> Places:
        numbers = (block.number * self.devices + self._index()) * count + jnp.arange(count)
        return Places.of(numbers, block.height, block.width, self.vision.merge)

    def _index(self) -> jax.Array | int:
        return lax.axis_index(EVERY_AXIS) if self.devices > 1 else 0

    @jax.named_scope("gather_patches")
    def _gather(self, rows: jax.Array) -> jax.Array:
        return lax.all_gather(rows, EVERY_AXIS, tiled=True) if self.devices > 1 else rows


def key_tile(block: int) -> int:
    """It divides a block, so no tile reads what an earlier image left."""
    return next(size for size in range(min(block, KEY_TILE), 0, -1) if block % size == 0)
