"""Attention residuals in plain JAX."""

import jax
import jax.numpy as jnp

from ..norm import RowNorm
from . import Depth


def depth_attention(
    bank: jax.Array, added: jax.Array, depth: Depth, queries: jax.Array, norm: RowNorm
) -> tuple[jax.Array, jax.Array]:
    bank = bank.at[depth.last].set(bank[depth.last] + added)
    scores = jnp.sum(norm(bank, jnp.float32) * queries[norm.layer], axis=-1)
    weights = jax.nn.softmax(jnp.where(jnp.arange(len(bank))[:, None] <= depth.last, scores, -jnp.inf), axis=0)
    return jnp.sum(weights[..., None] * bank, axis=0), bank
