"""The cache write in plain JAX. A CPU uses it too, as launches cost little there."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from ..pages import Pages
from . import Part


def cache_write(rows: jax.Array, parts: Sequence[Part], layer: jax.Array, places: jax.Array) -> list[Pages]:
    def write(part: Part) -> Pages:
        own = rows[:, part.start : part.start + part.width]
        own = part.norm(own) if part.norm else own
        own = part.rotation(own[:, None])[:, 0] if part.rotation else own
        own = jnp.pad(own, ((0, 0), (0, part.pages.values.shape[-1] - part.width)))
        return part.pages.write(layer, *jnp.divmod(places, part.pages.page_rows), own)

    return [write(part) for part in parts]
