"""A sample's batch and pages, as plain NumPy."""

import jax.numpy as jnp
import numpy as np

from ascua.kernels.pages import PAGE_SIZE


def pool_rows(pages):
    """Layer 1 of pages with one-dimensional rows, by place in the pool."""
    read = pages.read(1, jnp.arange(pages.values.shape[1]))
    return np.asarray(read, np.float64).reshape(-1, read.shape[-1])


def context_places(batch):
    """For each row that is not padding, the places in the pool of the tokens that it may see."""
    table, places = np.asarray(batch.page_table), []
    for count, length, slot in zip(
        np.diff(batch.query_starts), batch.context_lengths.tolist(), batch.slots, strict=True
    ):
        context = (table[slot, :, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel()
        places += [context[: end + 1] for end in range(length - count, length)]
    return places
