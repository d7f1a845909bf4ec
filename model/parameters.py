"""The modules that hold weights. Each holds a stack of layers, and is called with an index into it.

They are built holding only shapes, and the published names of their tensors. A loader then sets the values.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from ..kernels.backend import Kernels
from ..kernels.reference import for_storage
from ..kernels.weights import Storage, Weights

# Which option sets a tensor's precision: --weights, --dense-weights, or none, as it must not be quantised.
Role = Literal["experts", "dense", "exact"]


@dataclass(frozen=True)
class Stack:
    """The layers that a module is built for, and where their tensors' names begin."""

    prefixes: tuple[str, ...]

    def within(self, name: str) -> "Stack":
        return Stack(tuple(f"{prefix}{name}." for prefix in self.prefixes))


@dataclass(frozen=True)
class Source:
    """The tensors of one layer of a parameter, which are joined row-wise. A name may hold an {expert}."""

    stack: Stack
    parts: tuple[tuple[str, tuple[int, ...]], ...]  # each name, and its shape
    role: Role
    experts: int = 1
    to_groups: Callable[[jax.Array], jax.Array] | None = None  # makes [G, N, K] of one dequantised tensor

    def names(self, layer: int, expert: int) -> list[str]:
        return [(self.stack.prefixes[layer] + name).format(expert=expert) for name, _ in self.parts]


class Table(nnx.Module):
    """Weights that no kernel reads."""

    def __init__(self, stack: Stack, parts: dict[str, tuple[int, ...]]) -> None:
        self.source = Source(stack, tuple(parts.items()), "exact")
        shapes = list(parts.values())
        shape = len(stack.prefixes), sum(shape[0] for shape in shapes), *shapes[0][1:]
        self.values: nnx.Param[Any] = nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32))

    def __getitem__(self, index: jax.Array | int | tuple) -> jax.Array:
        return self.values.get_value()[index].astype(jnp.float32)


class Linear(nnx.Module):
    def __init__(self, source: Source, inputs: int, outputs: int, groups: int, bias: Table | None = None) -> None:
        self.source, self.outputs, self.bias = source, outputs, bias
        # Kernels take whole tiles, so odd sizes are padded with zeros.
        rows = outputs if outputs % 16 == 0 else outputs + -outputs % 128
        self.shape = len(source.stack.prefixes), groups, rows, inputs + -inputs % 32
        self.storage: Storage = "bfloat16"
        self.weights: nnx.Param[Any] = nnx.Param(jax.ShapeDtypeStruct(self.shape, jnp.bfloat16))

    def store_as(self, storage: Storage, kernels: Kernels) -> None:
        """Gives the weights the shapes that they will have once loaded."""
        self.storage = storage
        arrange = for_storage(kernels, storage).arrange
        self.weights = nnx.Param(jax.eval_shape(arrange, Weights.abstract(self.shape, storage)))

    def __call__(
        self,
        rows: jax.Array,
        layer: jax.Array,
        group_sizes: jax.Array,
        kernels: Kernels,
        dtype: DTypeLike | None = None,
    ) -> jax.Array:
        multiply, dtype = for_storage(kernels, self.storage).grouped_matmul, dtype or rows.dtype
        out = multiply(widen(rows, self.shape[3]), self.weights.get_value(), layer, group_sizes, dtype)[
            :, : self.outputs
        ]
        return out if self.bias is None else (out + self.bias[layer]).astype(dtype)


def widen(x: jax.Array, width: int) -> jax.Array:
    """With zeros, along the last axis."""
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])]) if x.shape[-1] < width else x


def projection(
    stack: Stack, inputs: int, outputs: dict[str, int], role: Role = "dense", *, experts: int = 1, bias: bool = False
) -> Linear:
    """The published modules in `outputs`, fused."""
    parts = tuple((f"{name}.weight", (rows, inputs)) for name, rows in outputs.items())
    biases = Table(stack, {f"{name}.bias": (rows,) for name, rows in outputs.items()}) if bias else None
    return Linear(Source(stack, parts, role, experts), inputs, sum(outputs.values()), experts, biases)


class Norm(nnx.Module):
    """RMSNorm or, if centred, LayerNorm with its bias."""

    def __init__(self, stack: Stack, name: str, width: int, eps: float, *, centred: bool = False) -> None:
        self.scale, self.eps = Table(stack, {f"{name}.weight": (width,)}), eps
        self.bias = Table(stack, {f"{name}.bias": (width,)}) if centred else None

    def __call__(self, x: jax.Array, layer: jax.Array | int, dtype: DTypeLike | None = None) -> jax.Array:
        wide = x.astype(jnp.float32)
        if self.bias is not None:
            wide -= wide.mean(-1, keepdims=True)
        normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + self.eps) * self.scale[layer]
        return (normed if self.bias is None else normed + self.bias[layer]).astype(dtype or x.dtype)
