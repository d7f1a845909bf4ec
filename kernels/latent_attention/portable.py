"""Latent attention in plain JAX, shaped for a GPU: grouped-query attention with one KV head."""

import jax

from ..attended import Attended
from ..batch import Batch
from ..paged_attention.portable import Cached, attend_blocks, plan_attention
from . import AttendLatents, LatentHeads, LatentPages


def latent_attention(batch: Batch, heads: LatentHeads) -> AttendLatents:
    walk = plan_attention(batch, heads.queries, heads.latent + heads.rotary)

    def attend(queries: jax.Array, pages: LatentPages, layer: jax.Array) -> Attended:
        def read(block: jax.Array, is_used: jax.Array) -> tuple[list[Cached], Cached]:
            keys = [Cached.gather(part, (layer, block), is_used, queries.dtype) for part in pages.parts]
            return keys, keys[0]

        return attend_blocks(walk, heads.trim(queries), read, heads.scale, heads.latent)

    return attend
