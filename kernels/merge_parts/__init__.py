"""Merges attention over several devices' pages. Results come packed in one array, which one collective can carry."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from ..attended import Attended

LSE_PIECES, LSE_COLUMNS = 3, 8  # a float32 is the sum of three bfloat16s; zeros then keep rows aligned
NOTHING_SEEN = -1e30  # a log-sum-exp that, unlike -inf, can be subtracted

# Packed parts [ways, rows, dim + LSE_COLUMNS] -> [rows, dim]. A row that no part saw anything for is zeros.
MergeParts = Callable[[jax.Array], jax.Array]


def pack(part: Attended) -> jax.Array:
    """Each row of `out`, followed by its log-sum-exp."""
    columns, rest = [part.out], jnp.maximum(part.lse, NOTHING_SEEN)[..., None]
    for _ in range(LSE_PIECES):
        piece = lax.reduce_precision(rest, exponent_bits=8, mantissa_bits=7)
        columns, rest = [*columns, piece.astype(part.out.dtype)], rest - piece
    return jnp.concatenate([*columns, jnp.zeros((*part.lse.shape, LSE_COLUMNS - LSE_PIECES), part.out.dtype)], axis=-1)
