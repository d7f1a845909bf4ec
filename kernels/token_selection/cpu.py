"""Token selection for CPUs: the call to cpu.cc, which divides the work itself."""

import jax
import jax.numpy as jnp

from ..batch import Batch
from ..native import operands
from ..pages import Pages
from . import IndexHeads, Select, unpooling


def token_selection(handler: str, batch: Batch, heads: IndexHeads) -> Select:
    def select(queries: jax.Array, weights: jax.Array, pages: Pages, layer: jax.Array) -> jax.Array:
        call = jax.ffi.ffi_call(handler, jax.ShapeDtypeStruct((len(queries), heads.top_keys), jnp.int32))
        return call(queries, weights, *operands.of_pages(pages, layer), *operands.of_batch(batch))

    return unpooling(select, batch, heads)
