"""Multi-head latent attention (MLA) of a ragged batch, in its absorbed form: all heads share one cached row a token.

A token's key is its latent followed by its rotary part, and its value is the latent alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from ..attended import Attended
from ..batch import Batch
from ..pages import Pages


@dataclass(frozen=True)
class LatentHeads:
    queries: int
    latent: int
    rotary: int  # may be 0
    scale: float  # of the attention logits
    ways: int = 1  # devices to which a context's pages are dealt

    def trim(self, queries: jax.Array) -> jax.Array:
        """Drops any columns between the latent and the rotary part."""
        return jnp.concatenate([queries[..., : self.latent], queries[..., queries.shape[-1] - self.rotary :]], axis=-1)


class LatentPages(NamedTuple):
    """Apart, so that in FP8 each has its own scale: a rotary key is not normed, and can dwarf its latent."""

    latents: Pages  # rows of [latent]
    rotary: Pages | None  # rows of [rotary]

    @property
    def parts(self) -> list[Pages]:
        return [part for part in self if part]


# (queries [tokens, heads, latent + rotary], pages, layer) -> `out` of [tokens, heads, latent].
# Padding rows may hold anything. Multiples of 64 columns between the two parts are skipped, which can spare a copy.
AttendLatents = Callable[[jax.Array, LatentPages, jax.Array], Attended]


class LatentAttention(Protocol):
    def __call__(self, batch: Batch, heads: LatentHeads) -> AttendLatents:
        """Divides the work once per step, outside the loop over layers, and returns what each layer calls."""
        ...
