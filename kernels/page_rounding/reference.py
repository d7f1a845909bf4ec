"""In plain JAX, which is all that a GPU needs."""

import jax
import jax.numpy as jnp

from ..pages import Pages


def round_pages(part: Pages, pages: jax.Array) -> Pages:
    layers = jnp.arange(len(part.values))[:, None]  # with a slice, XLA may transpose the whole pool
    return Pages(part.values[layers, pages], None).converted(jnp.float8_e4m3fn)
