"""Grouped matmul in plain JAX. It expands one chosen matrix at a time."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from ..weights import Weights

TILE = 64  # rows


def arrange(weights: Weights) -> Weights:
    return weights


def grouped_matmul(
    rows: jax.Array, weights: Weights, layer: jax.Array, group_sizes: jax.Array, out_dtype: DTypeLike
) -> jax.Array:
    m = rows.shape[0]
    tile = min(TILE, m)
    ends = jnp.cumsum(group_sizes)
    (chosen,) = jnp.nonzero(group_sizes, size=len(group_sizes))

    def multiply_group(index: jax.Array, out: jax.Array) -> jax.Array:
        group = chosen[index]
        matrix = weights.dequantise(layer, group).astype(rows.dtype)
        start = ends[group] - group_sizes[group]

        def multiply_tile(step: jax.Array, out: jax.Array) -> jax.Array:
            first = jnp.minimum(start + step * tile, m - tile)
            product = jnp.einsum(
                "mk,nk->mn",
                lax.dynamic_slice_in_dim(rows, first, tile),
                matrix,
                precision=lax.Precision.HIGHEST,
                preferred_element_type=jnp.float32,
            )
            # Rows past this group's end are overwritten by later groups; rows before its start are final.
            is_final = (first + jnp.arange(tile) < start)[:, None]
            merged = jnp.where(is_final, lax.dynamic_slice_in_dim(out, first, tile), product.astype(out_dtype))
            return lax.dynamic_update_slice_in_dim(out, merged, first, 0)

        return lax.fori_loop(0, -(-group_sizes[group] // tile), multiply_tile, out)

    return lax.fori_loop(0, jnp.count_nonzero(group_sizes), multiply_group, jnp.zeros((m, weights.outputs), out_dtype))
