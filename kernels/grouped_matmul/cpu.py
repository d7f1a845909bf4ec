"""Grouped matmul for CPUs: the layout that cpu.cc reads, and the call."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ..weights import FOUR_BITS, Weights

PANEL = 16  # outputs


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Panels(Weights):
    """Weights with 16 outputs side by side, so that each lane of a vector sums one output. Only cpu.cc reads them.

    format  values                                            scales                          gains
    plain   [L, G, N/16, K, 16]                               None
    fp8     [L, G, N/16, K, 16]                               [L, G, N/16, ceil(K/128), 16]
    int4    [L, G, N/16, K/8, 16] uint32: eight weights + 8   [L, G, N/16, K/32, 16]
    mxfp4   [L, G, N/16, K/8, 16] uint32: eight codes         [L, G, N/16, K/32, 16]
    nvfp4   [L, G, N/16, K/8, 16] uint32: eight codes         [L, G, N/16, K/16, 16]          [L, G, N/16, 1, 16]
    """

    @property
    def outputs(self) -> int:
        return self.values.shape[2] * PANEL


def arrange(weights: Weights) -> Panels:
    def interleave(array: jax.Array) -> jax.Array:
        return array.reshape(*array.shape[:2], -1, PANEL, array.shape[3]).swapaxes(3, 4)

    values = weights.values.view(jnp.uint32) if weights.format in FOUR_BITS else weights.values
    if weights.format == "int4":
        values ^= jnp.uint32(0x88888888)  # the CPU multiplies unsigned bytes by signed ones
    scales, gains = jax.tree.map(lambda array: interleave(array.swapaxes(2, 3)), (weights.scales, weights.gains))
    return Panels(interleave(values), scales, weights.format, gains)


def grouped_matmul(
    handler: str, rows: jax.Array, weights: Weights, layer: jax.Array, group_sizes: jax.Array, out_dtype: DTypeLike
) -> jax.Array:
    out = jax.ShapeDtypeStruct((len(rows), weights.outputs), out_dtype)
    scratch = jax.ShapeDtypeStruct(rows.shape, jnp.float32)  # for the rows, as the kernel converts them
    scales, gains = (jnp.zeros(0) if array is None else array for array in (weights.scales, weights.gains))
    call = jax.ffi.ffi_call(handler, (out, scratch))
    return call(rows, weights.values, scales, gains, jnp.asarray(layer, jnp.int32), group_sizes)[0]
