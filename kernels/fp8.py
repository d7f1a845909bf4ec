"""FP8 e4m3, stored as uint8: on a CPU, any XLA operation on a float8 array converts the whole of it."""

import jax
import jax.numpy as jnp
from jax import lax

MAX = 448.0


def encode(values: jax.Array) -> jax.Array:
    # e4m3 has no infinity: unclipped, a value that overflows would become NaN.
    return lax.bitcast_convert_type(jnp.clip(values, -MAX, MAX).astype(jnp.float8_e4m3fn), jnp.uint8)


def decode(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float8_e4m3fn).astype(jnp.float32)


def quantise(vectors: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The codes of float32 vectors [..., dim], and a scale for each that bfloat16 holds exactly."""
    scales = jnp.maximum(jnp.abs(vectors).max(-1) / MAX, 1e-30)
    scales = lax.reduce_precision(scales, exponent_bits=8, mantissa_bits=7)  # XLA may skip a round trip by astype
    return encode(vectors / scales[..., None]), scales
