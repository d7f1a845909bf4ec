"""Attention of some patches to all of their image's, a tile of keys at a time."""

import jax
import jax.numpy as jnp
from jax import lax

from .stages import multiply


def attend(queries: jax.Array, keys: jax.Array, values: jax.Array, count: jax.Array, tile: int) -> jax.Array:
    """[rows, heads, dim] to the first `count` of [heads, patches, dim], which hold whole tiles of finite numbers."""
    rows, heads, dim = queries.shape
    queries = queries.swapaxes(0, 1) * dim**-0.5

    def add_tile(index: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        before, total, out = sums
        own_keys, own_values = (lax.dynamic_slice_in_dim(each, index * tile, tile, 1) for each in (keys, values))
        scores = multiply("hqd,hkd->hqk", queries, own_keys)
        scores = jnp.where(index * tile + jnp.arange(tile) < count, scores, -jnp.inf)
        most = jnp.maximum(before, scores.max(-1, keepdims=True))
        weights, kept = jnp.exp(scores - most), jnp.exp(before - most)
        total = kept * total + weights.sum(-1, keepdims=True)
        return most, total, kept * out + multiply("hqk,hkd->hqd", weights, own_values)

    start = jnp.full((heads, rows, 1), -jnp.inf), jnp.zeros((heads, rows, 1)), jnp.zeros((heads, rows, dim))
    _, total, out = lax.fori_loop(0, -(-count // tile), add_tile, start)
    return (out / total).swapaxes(0, 1).reshape(rows, -1)
