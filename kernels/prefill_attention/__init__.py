"""Multi-head latent attention in its expanded form, for the long chunks of a ragged batch.

Each cached latent is first multiplied into a key and a value for every head. That pays only when many queries share
them, so an implementation says which sequences it takes, and leaves the others to the absorbed form.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from ..attended import Attended
from ..batch import Batch
from ..latent_attention import LatentPages

WINDOW_BYTES = 2**30  # of keys and values that exist at once, however long the contexts are
LATENT, ROTARY, WIDTH = 512, 64, 128  # Kimi's, which the Hopper kernels take; WIDTH is of a plain key and of a value


@dataclass(frozen=True)
class ExpandedHeads:
    queries: int
    latent: int
    rotary: int  # the part of a key that all heads share
    plain: int  # the part that is expanded
    value: int
    scale: float  # of the attention logits
    ways: int = 1  # devices to which a context's pages are dealt

    @property
    def pair_cost(self) -> int:
        """Multiply-adds for one query, key and head."""
        return self.plain + self.rotary + self.value

    @property
    def absorbed_pair_cost(self) -> int:
        return 2 * self.latent + self.rotary

    @property
    def expansion_cost(self) -> int:
        """Multiply-adds for one key and head. The absorbed form spends as many on each query instead."""
        return self.latent * (self.plain + self.value)

    @property
    def expanded_bytes(self) -> int:
        """Of one token's keys and values in bfloat16."""
        return 2 * (self.queries * (self.plain + self.value) + self.rotary)

    @property
    def suits_hopper(self) -> bool:
        return (self.latent, self.rotary, self.plain, self.value) == (LATENT, ROTARY, WIDTH, WIDTH)


class Expansion(NamedTuple):
    """The matrices that the absorbed form multiplies by. Like the pages, they may be padded with zeros."""

    keys: jax.Array  # [layers, heads, latent, plain]
    values: jax.Array  # [layers, heads, value, latent]
    layer: jax.Array  # of these stacks, which need not be the pool's


# (queries [tokens, heads, plain + rotary], pages, their layer, expansion) -> `out` of [tokens, heads, value].
# Rows that were not taken may hold anything, and see nothing.
AttendExpanded = Callable[[jax.Array, LatentPages, jax.Array, Expansion], Attended]


class Prefill(NamedTuple):
    attend: AttendExpanded
    rest: Batch  # for the absorbed form: the sequences that were taken have a context of 0

    def rows_left(self) -> jax.Array:
        """[1]: the rows up to the last that was not taken. Decode rows come first, so these are mostly few."""
        return jnp.max(jnp.where(self.rest.context_lengths > 0, self.rest.query_starts[1:], 0), keepdims=True)


class PrefillAttention(Protocol):
    def __call__(self, batch: Batch, heads: ExpandedHeads, own: jax.Array | int = 0) -> Prefill | None:
        """Divides the work once per step. None if the shapes alone show that it would take no sequence.

        It attends only to the pages that Deal(heads.ways, own) has, though the batch tells of them all.
        """
        ...


def take_none(batch: Batch, heads: ExpandedHeads, own: jax.Array | int = 0) -> None:
    """For kernels that attend only in the absorbed form."""


def without(batch: Batch, sequences: jax.Array) -> Batch:
    """Skips the sequences that the mask [S] marks."""
    return replace(batch, context_lengths=jnp.where(sequences, 0, batch.context_lengths))
