"""Reading the streams in plain JAX."""

import jax
import jax.numpy as jnp
from jax import lax

from ..products import product
from . import Gates, Mixer


def read_streams(streams: jax.Array, gates: Gates, layer: jax.Array, mixer: Mixer) -> tuple[jax.Array, jax.Array]:
    shape, eps, flat = (2 + mixer.streams, mixer.streams), mixer.eps, lax.collapse(streams, 1)
    projection, scales, bases = (each[layer].astype(jnp.float32) for each in gates)
    normed = product("tv,wv->tw", flat, projection) * lax.rsqrt(jnp.mean(flat * flat, axis=1)[:, None] + mixer.norm_eps)
    logits = normed.reshape(-1, *shape) * scales[jnp.minimum(jnp.arange(shape[0]), 2), None] + bases.reshape(shape)

    def normalise(mixes: jax.Array, axis: int) -> jax.Array:
        return mixes / (mixes.sum(axis, keepdims=True) + eps)

    mixes = normalise(jax.nn.softmax(logits[:, 2:]) + eps, 1)
    mixes = lax.fori_loop(1, mixer.rounds, lambda _, mixes: normalise(normalise(mixes, 2), 1), mixes)
    reads, writes = jax.nn.sigmoid(logits[:, 0, :, None]) + eps, 2 * jax.nn.sigmoid(logits[:, 1:2])
    return jnp.sum(reads * streams, axis=1), jnp.concatenate([writes, mixes], axis=1)
