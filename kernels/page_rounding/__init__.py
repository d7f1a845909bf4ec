"""Copies pages out of a pool of floats, as FP8, for a decode pool that keeps them so."""

from collections.abc import Callable

import jax

from ..pages import Pages

# (one part of the pool, [N] of its pages) -> those pages in every layer
RoundPages = Callable[[Pages, jax.Array], Pages]
