"""The streams' weights in plain JAX."""

import jax
import jax.numpy as jnp
from jax import lax

from . import Mixer


def stream_weights(
    products: jax.Array, squares: jax.Array, scales: jax.Array, bases: jax.Array, layer: jax.Array, mixer: Mixer
) -> jax.Array:
    shape, eps = (2 + mixer.streams, mixer.streams), mixer.eps
    normed = products[:, : mixer.width] * lax.rsqrt(squares / mixer.values + mixer.norm_eps)[:, None]
    by_row = scales[layer, jnp.minimum(jnp.arange(shape[0]), 2), None]
    reads, writes, mixes = jnp.split(normed.reshape(-1, *shape) * by_row + bases[layer].reshape(shape), [1, 2], axis=1)

    def normalise(mixes: jax.Array, axis: int) -> jax.Array:
        return mixes / (mixes.sum(axis, keepdims=True) + eps)

    mixes = normalise(jax.nn.softmax(mixes) + eps, 1)
    mixes = lax.fori_loop(1, mixer.rounds, lambda _, mixes: normalise(normalise(mixes, 2), 1), mixes)
    return jnp.concatenate([jax.nn.sigmoid(reads) + eps, 2 * jax.nn.sigmoid(writes), mixes], axis=1)
