"""Stacks of matrices, plain or quantised."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from . import fp8

Format = Literal["plain", "fp8", "int4", "mxfp4", "nvfp4"]
Storage = Literal["bfloat16", "float32", "fp8", "int4", "mxfp4", "nvfp4"]  # a format, with a plain one's type

FP8_BLOCK = 128
INT4_GROUP = 32
MXFP4_GROUP = 32
NVFP4_GROUP = 16
FOUR_BITS = ("int4", "mxfp4", "nvfp4")
COLUMNS_PER_SCALE: dict[str, int] = {"fp8": FP8_BLOCK, "int4": INT4_GROUP, "mxfp4": MXFP4_GROUP, "nvfp4": NVFP4_GROUP}
COLUMNS_PER_VALUE: dict[Format, int] = {"plain": 1, "fp8": 1, "int4": 2, "mxfp4": 2, "nvfp4": 2}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Weights:
    """One [N, K] matrix (outputs by inputs) for each of L layers and G groups. K is a multiple of 32, N of 16.

    format  values                              scales                               gains
    plain   [L, G, N, K] bfloat16 or float32
    fp8     [L, G, N, K] uint8, e4m3 bits       [L, G, ceil(K/128), N] float32
    int4    [L, G, N, K/2] uint8, signed        [L, G, K/32, N] bfloat16
    mxfp4   [L, G, N, K/2] uint8, e2m1 bits     [L, G, K/32, N] uint8, e8m0 bits
    nvfp4   [L, G, N, K/2] uint8, e2m1 bits     [L, G, K/16, N] uint8, e4m3 bits     [L, G, 1, N] float32

    Every output has scales of its own, so matrices can be joined or split along N anywhere, and scales that were
    published by block, by channel or by tensor all fit. A byte of four-bit values has the even column in its low half.
    They are not stored as jnp.int4 because XLA on a CPU unpacks the whole of such an array to slice it.
    """

    values: jax.Array
    scales: jax.Array | None
    format: Format = field(metadata={"static": True})
    gains: jax.Array | None = None

    @classmethod
    def abstract(cls, shape: tuple[int, int, int, int], storage: Storage) -> Self:
        """The shapes and types alone of [L, G, N, K] weights."""
        *stack, n, k = shape

        def leaf(rows: int, columns: int, dtype: DTypeLike) -> Any:
            return jax.ShapeDtypeStruct((*stack, rows, columns), dtype)

        def per_output(columns: int, dtype: DTypeLike) -> Any:
            return leaf(-(-k // columns), n, dtype)

        nibbles = leaf(n, k // 2, jnp.uint8)
        match storage:
            case "fp8":
                return cls(leaf(n, k, jnp.uint8), per_output(FP8_BLOCK, jnp.float32), storage)
            case "int4":
                return cls(nibbles, per_output(INT4_GROUP, jnp.bfloat16), storage)
            case "mxfp4":
                return cls(nibbles, per_output(MXFP4_GROUP, jnp.uint8), storage)
            case "nvfp4":
                return cls(nibbles, per_output(NVFP4_GROUP, jnp.uint8), storage, per_output(k, jnp.float32))
            case _:
                return cls(leaf(n, k, storage), None, "plain")

    @property
    def outputs(self) -> int:
        return self.values.shape[2]

    def columns(self, start: jax.Array, count: int) -> Self:
        """`start` is where a scale's columns start, or else only those left of that scale come out right."""

        def take(array: jax.Array, per_element: int, axis: int) -> jax.Array:
            return jax.lax.dynamic_slice_in_dim(array, start // per_element, -(-count // per_element), axis)

        scales = None if self.scales is None else take(self.scales, COLUMNS_PER_SCALE[self.format], 2)
        return replace(self, values=take(self.values, COLUMNS_PER_VALUE[self.format], 3), scales=scales)

    def dequantise(self, layer: jax.Array | int, group: jax.Array | int | slice) -> jax.Array:
        """The [..., N, K] matrices of a group or of several: as stored if plain, otherwise in float32."""
        planes = self.planes(layer, group)
        return jnp.stack(planes, axis=-1).reshape(*planes[0].shape[:-1], -1)

    def planes(self, layer: jax.Array | int, group: jax.Array | int | slice) -> list[jax.Array]:
        """Like `dequantise`, but four-bit formats give their even and their odd columns apart."""
        values = self.values[layer, group]
        if self.scales is None:
            return [values]
        scales = self.scales[layer, group].mT
        if self.format == "fp8":
            return [fp8.decode(values) * scales.repeat(FP8_BLOCK, -1)[..., : values.shape[-1]]]
        nibbles = [half.astype(jnp.int32) for half in (values & 15, values >> 4)]
        if self.format == "int4":
            numbers, scales = [(half ^ 8) - 8 for half in nibbles], scales.astype(jnp.float32)
        elif self.gains is None:
            numbers, scales = map(_decode_e2m1, nibbles), _decode_e8m0(scales)
        else:
            numbers, scales = map(_decode_e2m1, nibbles), fp8.decode(scales) * self.gains[layer, group].mT
        return [half * scales.repeat(COLUMNS_PER_SCALE[self.format] // 2, -1) for half in numbers]


def _decode_e8m0(bits: jax.Array) -> jax.Array:
    """2^(bits - 127), which is a float32's exponent. The least, which would be subnormal, is read as 0."""
    return jax.lax.bitcast_convert_type(bits.astype(jnp.uint32) << 23, jnp.float32)


def _decode_e2m1(nibbles: jax.Array) -> jax.Array:
    """A sign bit over 0, 0.5, 1, 1.5, 2, 3, 4 or 6. The same bits in a float16 differ only by the exponent's bias."""
    bits = ((nibbles & 8) << 12 | (nibbles & 7) << 9).astype(jnp.uint16)
    return jax.lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32) * 2**14
