"""Every form of the grouped matmul, from a kernel that only multiplies sorted rows. XLA does the rest."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ..weights import Weights
from . import Groups
from .activation import Activation


def grouped_matmul(
    multiply: Callable[[jax.Array, Weights, jax.Array, jax.Array, DTypeLike], jax.Array],
    rows: jax.Array,
    weights: Weights,
    layer: jax.Array,
    groups: Groups | jax.Array,
    out_dtype: DTypeLike,
    *,
    gated: Activation | None = None,
) -> jax.Array:
    sizes, sources, _ = groups if isinstance(groups, Groups) else Groups(groups)
    if rows.ndim == 3:
        tokens, count, _ = rows.shape
        rows = rows[..., : weights.values.shape[3]].swapaxes(0, 1).reshape(count * tokens, -1)
        out = multiply(rows, weights, layer, jnp.full(count, tokens), out_dtype)
        out = out.reshape(count, tokens, -1).swapaxes(0, 1)
    else:
        out = multiply(rows if sources is None else rows[sources], weights, layer, sizes, out_dtype)
    return gated.of_halves(out) if gated else out
