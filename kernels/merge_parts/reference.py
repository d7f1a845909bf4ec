"""The merge in plain JAX."""

import jax
import jax.numpy as jnp

from . import LSE_COLUMNS, NOTHING_SEEN


def merge_parts(parts: jax.Array) -> jax.Array:
    outs, pieces = jnp.split(parts.astype(jnp.float32), [parts.shape[-1] - LSE_COLUMNS], axis=-1)
    lses = pieces.sum(axis=-1, keepdims=True)
    terms = jnp.where(lses > NOTHING_SEEN / 2, outs * jax.nn.softmax(lses, axis=0), 0)
    return terms.sum(axis=0).astype(parts.dtype)
