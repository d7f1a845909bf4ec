"""Latent attention in plain JAX: grouped-query attention with one KV head."""

import jax
import jax.numpy as jnp

from ..attended import Attended
from ..batch import Batch
from ..paged_attention.reference import attend_blocks
from . import AttendLatents, LatentHeads, LatentPages


def latent_attention(batch: Batch, heads: LatentHeads) -> AttendLatents:
    def attend(queries: jax.Array, pages: LatentPages, layer: jax.Array) -> Attended:
        def read(block: jax.Array) -> tuple[jax.Array, jax.Array]:
            keys = jnp.concatenate([part.read(layer, block) for part in pages.parts], axis=-1)[:, None]
            return keys, keys[..., : heads.latent]

        return attend_blocks(batch, heads.trim(queries), read, heads.scale)

    return attend
