"""Expanded latent attention in plain JAX. It only judges other implementations: every page meets every row."""

import jax
import jax.numpy as jnp
from jax import lax

from ..attended import Attended
from ..batch import Batch
from ..deal import Deal
from ..latent_attention import LatentPages
from ..pages import PAGE_SIZE
from . import ExpandedHeads, Expansion, Prefill, without


def prefill_attention(batch: Batch, heads: ExpandedHeads, own: jax.Array | int = 0) -> Prefill:
    """Takes every sequence that has more than one row."""
    taken, sequences, deal = jnp.diff(batch.query_starts) > 1, batch.sequence_of_rows(), Deal(heads.ways, own)
    seen, table = deal.count(batch.positions() + 1), deal.table(batch.page_table)

    def attend(queries: jax.Array, pages: LatentPages, layer: jax.Array, expansion: Expansion) -> Attended:
        to_keys = expansion.keys[expansion.layer, :, : heads.latent, : heads.plain]
        to_values = expansion.values[expansion.layer, :, : heads.value, : heads.latent]
        plain, turned = jnp.split(queries.astype(jnp.float32) * heads.scale, [heads.plain], axis=-1)

        def add_sequence(sequence: jax.Array, so_far: Attended) -> Attended:
            length = deal.count(batch.context_lengths[sequence]) * taken[sequence]

            def add_page(index: jax.Array, so_far: Attended) -> Attended:
                page, places = table[batch.slots[sequence], index], index * PAGE_SIZE + jnp.arange(PAGE_SIZE)
                latents, rotary = (
                    jnp.where(places[:, None] < length, part.read(layer, page)[:, :width], 0)
                    for part, width in zip(pages.parts, (heads.latent, heads.rotary), strict=True)
                )
                keys, values = _product("kl,hld->hkd", latents, to_keys), _product("kl,hdl->hkd", latents, to_values)
                scores = _product("qhd,hkd->qhk", plain, keys) + _product("qhd,kd->qhk", turned, rotary)
                visible = (sequences == sequence)[:, None] & (places < seen[:, None])
                scores = jnp.where(visible[:, None], scores, -jnp.inf)
                out = _product("qhk,hkd->qhd", jax.nn.softmax(scores), values)
                return so_far.merge(Attended(out, jax.nn.logsumexp(scores, axis=-1)))

            return lax.fori_loop(0, -(-length // PAGE_SIZE), add_page, so_far)

        empty = Attended.empty((*queries.shape[:2], heads.value), jnp.float32)
        out, lse = lax.fori_loop(0, len(batch.slots), add_sequence, empty)
        return Attended(out.astype(queries.dtype), lse)

    return Prefill(attend, without(batch, taken))


def _product(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.einsum(subscripts, left, right.astype(jnp.float32), precision=lax.Precision.HIGHEST)
