"""The modules that a tower's config names. Rows are float32 between them, and each holds a stack of layers."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from ...kernels.grouped_matmul.activation import Activation
from ..layers.parameters import Norm, Stack, Table
from ..module import Module
from .config import Gate, Gelu, Join, Matrix, Scaling, Stage

Layer = jax.Array | int


class Dense(Module):
    """XLA's own matmul, as it always has many rows and is never quantised."""

    def __init__(self, stack: Stack, shape: Matrix, dtype: DTypeLike) -> None:
        self.weights = Table(stack, {f"{name}.weight": (shape.outputs, shape.inputs) for name in shape.names})
        self.weights.store_as(dtype)
        self.bias = Table(stack, {f"{name}.bias": (shape.outputs,) for name in shape.names}) if shape.has_bias else None

    def __call__(self, rows: jax.Array, layer: Layer, outputs: slice = slice(None)) -> jax.Array:
        weights = self.weights.values.get_value()[layer, outputs]
        out = multiply("tk,nk->tn", rows, weights)
        return out if self.bias is None else out + self.bias[layer, outputs]


class Chain(Module):
    def __init__(self, stack: Stack, stages: tuple[Stage, ...], dtype: DTypeLike) -> None:
        self.stages = stages
        self.modules = nnx.List(
            Dense(stack, each, dtype) if isinstance(each, Matrix) else norm(stack, each)
            for each in stages
            if isinstance(each, Matrix | Scaling)
        )

    def __call__(self, rows: jax.Array, layer: Layer) -> jax.Array:
        modules = iter(self.modules)
        for stage in self.stages:
            match stage:
                case Gate(limit):
                    rows = Activation(limit).of_halves(rows)
                case Gelu(by_tanh):
                    rows = jax.nn.gelu(rows, approximate=by_tanh)
                case Join(patches, by_channel):
                    tokens = rows.reshape(-1, patches, rows.shape[1])
                    rows = (tokens.mT if by_channel else tokens).reshape(len(tokens), -1)
                case _:
                    rows = next(modules)(rows, layer)
        return rows


def norm(stack: Stack, shape: Scaling) -> Norm:
    return Norm(stack, shape.name, shape.width, shape.eps, centred=shape.is_centred)


def multiply(axes: str, rows: jax.Array, stored: jax.Array) -> jax.Array:
    """In the precision of what is stored, summed in float32. A GPU would otherwise round float32 to 10 bits."""
    precision = "highest" if stored.dtype == jnp.float32 else None
    return jnp.einsum(axes, rows.astype(stored.dtype), stored, precision=precision, preferred_element_type=jnp.float32)
