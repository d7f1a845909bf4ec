"""Pages and batches as operands, in the order in which pages.h and batch.h take them."""

import jax
import jax.numpy as jnp

from ..batch import Batch
from ..pages import Pages


def of_pages(pages: Pages, layer: jax.Array) -> tuple[jax.Array, ...]:
    return pages.values, jnp.zeros(0) if pages.scales is None else pages.scales, jnp.asarray(layer, jnp.int32)


def of_batch(batch: Batch) -> tuple[jax.Array, ...]:
    return batch.query_starts, batch.context_lengths, batch.slots, batch.page_table
