"""The modules that hold weights. Each holds a stack of layers, and is called with an index into it.

A module is one device's share. It is built holding only shapes, with the published names of its tensors and how each
is cut. A loader then sets the values.
"""

import functools
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from ...kernels.backend import Kernels
from ...kernels.grouped_matmul import Groups
from ...kernels.grouped_matmul.activation import SWIGLU, Activation
from ...kernels.norm import RowNorm
from ...kernels.weights import COLUMNS_PER_SCALE, Storage, Weights
from ...sharding.layout import Layout, Shard
from ...sharding.split import Split
from ..module import Module

# Which option sets a tensor's precision: --weights, --dense-weights, or none, as it must not be quantised.
Role = Literal["experts", "dense", "exact"]
ONE = Shard.of(1)


@dataclass(frozen=True)
class Stack:
    """The layers that a module is built for, by where their tensors' names begin, and how they are sharded."""

    prefixes: tuple[str, ...]
    layout: Layout
    held: tuple[tuple[int, ...], ...] = ()  # in each layer, the expert of each slot, if they are placed

    def within(self, name: str) -> "Stack":
        return Stack(tuple(f"{prefix}{name}." for prefix in self.prefixes), self.layout)


@dataclass(frozen=True)
class Source:
    """The tensors of one layer of a parameter, whose shares are joined row-wise. A name may hold an {expert}."""

    stack: Stack
    parts: tuple[tuple[str, tuple[Shard, ...]], ...]  # each name, and its axes
    role: Role
    experts: Shard = ONE
    to_groups: Callable[[jax.Array], jax.Array] | None = None  # makes [G, N, K] of one dequantised share

    @property
    def split(self) -> Split:
        """All the devices that have different shares."""
        return functools.reduce(operator.or_, (cut.split for cut in self.parts[0][1]), self.experts.split)

    def names(self, layer: int, slot: int) -> list[str]:
        expert = self.stack.held[layer][slot] if self.stack.held else slot
        return [(self.stack.prefixes[layer] + name).format(expert=expert) for name, _ in self.parts]


def layer_of(name: str) -> int:
    """Of a tensor or a prefix; -1 outside the layers."""
    match = re.match(r"model\.layers\.(\d+)\.", name)
    return int(match[1]) if match else -1


class Table(Module):
    """Weights that no kernel reads."""

    def __init__(self, stack: Stack, parts: Mapping[str, tuple[int | Shard, ...]]) -> None:
        self.source = Source(stack, tuple((name, tuple(map(Shard.of, axes))) for name, axes in parts.items()), "exact")
        shapes = [[cut.share for cut in axes] for _, axes in self.source.parts]
        shape = len(stack.prefixes), sum(shape[0] for shape in shapes), *shapes[0][1:]
        self.values: nnx.Param[Any] = nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32))

    def store_as(self, dtype: DTypeLike) -> None:
        self.values.set_value(self.values.get_value().update(dtype=dtype))

    def store_like(self, other: "Table") -> None:
        self.store_as(other.values.get_value().dtype)

    def __getitem__(self, index: jax.Array | int | tuple) -> jax.Array:
        return self.values.get_value()[index].astype(jnp.float32)


class Linear(Module):
    """If its inputs are cut, it gives one device's part of a sum."""

    def __init__(self, source: Source, inputs: int, outputs: int, groups: int, bias: Table | None = None) -> None:
        self.source, self.inputs, self.outputs, self.bias = source, inputs, outputs, bias
        self.columns = source.parts[0][1][1]
        # Kernels take whole tiles, so odd sizes are padded with zeros.
        rows = outputs if outputs % 16 == 0 else outputs + -outputs % 128
        self.shape = len(source.stack.prefixes), groups, rows, inputs + -inputs % 32
        self.storage: Storage = "bfloat16"
        self.weights: nnx.Param[Any] = nnx.Param(jax.ShapeDtypeStruct(self.shape, jnp.bfloat16))

    def pad_outputs(self, multiple: int) -> None:
        """Its results then end in zeros."""
        layers, groups, rows, columns = self.shape
        self.outputs = rows + -rows % multiple
        self.shape = layers, groups, self.outputs, columns
        self.weights.set_value(self.weights.get_value().update(shape=self.shape))

    def store_as(self, storage: Storage, kernels: Kernels) -> None:
        """Gives the weights the shapes that they will have once loaded."""
        share, block = self.columns.share, COLUMNS_PER_SCALE.get(storage, 1)
        if self.columns.split.axes and share % block and block % share:
            name = self.source.parts[0][0].removesuffix(".weight")
            raise ValueError(
                f"each device would have {share} inputs of {name}, whose {storage} scales each span {block}"
            )
        self.storage = storage
        self.weights.set_value(_arranged(kernels.arrange, self.shape, storage))

    def store_like(self, other: "Linear") -> None:
        """That has the same matrix for other layers too."""
        self.storage = other.storage
        self.weights.set_value(_stacked(other.weights.get_value(), self.shape[0]))

    def __call__(
        self,
        rows: jax.Array,
        layer: jax.Array,
        groups: Groups | jax.Array,
        kernels: Kernels,
        dtype: DTypeLike | None = None,
    ) -> jax.Array:
        dtype = dtype or rows.dtype
        out = self._multiply(rows, layer, groups, kernels, dtype)[..., : self.outputs]
        return out if self.bias is None else (out + self.bias[layer] / self.columns.split.ways).astype(dtype)

    def by_head(self, rows: jax.Array, layer: jax.Array, count: jax.Array, kernels: Kernels) -> jax.Array:
        """Multiplies the start of each head of [T, heads, inputs or more] by its own matrix."""
        return self(rows if self.inputs == self.shape[3] else rows[..., : self.inputs], layer, count, kernels)

    def gated(
        self,
        rows: jax.Array,
        layer: jax.Array,
        groups: Groups | jax.Array,
        kernels: Kernels,
        activation: Activation = SWIGLU,
    ) -> jax.Array:
        """The first half of the outputs is the gate, and the second is up."""
        if self.outputs != self.shape[2] or self.bias is not None:
            return activation.of_halves(self(rows, layer, groups, kernels))
        return self._multiply(rows, layer, groups, kernels, rows.dtype, activation)

    def _multiply(
        self,
        rows: jax.Array,
        layer: jax.Array,
        groups: Groups | jax.Array,
        kernels: Kernels,
        dtype: DTypeLike,
        gated: Activation | None = None,
    ) -> jax.Array:
        rows, weights = widen(rows, self.shape[3]), self.weights.get_value()
        return kernels.grouped_matmul(rows, weights, layer, groups, dtype, gated=gated)


@functools.cache
def _arranged(arrange: Callable[[Weights], Weights], shape: tuple[int, int, int, int], storage: Storage) -> Weights:
    """Tracing is slow, so stacks of any depth share one layer's."""
    if shape[0] > 1:
        return _stacked(_arranged(arrange, (1, *shape[1:]), storage), shape[0])
    return jax.eval_shape(arrange, Weights.abstract(shape, storage))


def _stacked(shapes: Weights, layers: int) -> Weights:
    return jax.tree.map(lambda like: jax.ShapeDtypeStruct((layers, *like.shape[1:]), like.dtype), shapes)


def widen(x: jax.Array, width: int) -> jax.Array:
    """With zeros, along the last axis."""
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])]) if x.shape[-1] < width else x


def projection(
    stack: Stack,
    inputs: int | Shard,
    outputs: Mapping[str, int | Shard],
    role: Role = "dense",
    *,
    experts: Shard = ONE,
    bias: bool = False,
) -> Linear:
    """The published modules in `outputs`, fused."""
    columns = Shard.of(inputs)
    parts = tuple((f"{name}.weight", (Shard.of(rows), columns)) for name, rows in outputs.items())
    biases = Table(stack, {f"{name}.bias": (rows,) for name, rows in outputs.items()}) if bias else None
    width = sum(rows.share for _, (rows, _) in parts)
    return Linear(Source(stack, parts, role, experts), columns.share, width, experts.share, biases)


class Norm(Module):
    """RMSNorm or, if centred, LayerNorm with its bias."""

    def __init__(self, stack: Stack, name: str, width: int, eps: float, *, centred: bool = False) -> None:
        self.scale, self.eps = Table(stack, {f"{name}.weight": (width,)}), eps
        self.bias = Table(stack, {f"{name}.bias": (width,)}) if centred else None

    def __call__(self, x: jax.Array, layer: jax.Array | int, dtype: DTypeLike | None = None) -> jax.Array:
        return self.of_layer(layer)(x, dtype)

    def of_layer(self, layer: jax.Array | int) -> RowNorm:
        bias = None if self.bias is None else self.bias.values.get_value()
        return RowNorm(self.scale.values.get_value(), bias, layer, self.eps)
