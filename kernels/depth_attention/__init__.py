"""Attention residuals: a sublayer reads a softmax-weighted mean of its token's sums of earlier blocks of layers."""

from dataclasses import dataclass, field
from typing import Protocol

import jax
from jax import lax

from ..norm import RowNorm


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Depth:
    """How far a token has come. A kernel works out its last entry, as that would take XLA a launch."""

    layer: jax.Array | int  # of the model
    has_begun: bool = field(metadata={"static": True})  # whether that layer has added anything
    block: int = field(metadata={"static": True})  # layers

    @property
    def last(self) -> jax.Array:
        return lax.div(self.layer + self.has_begun + self.block - 1, self.block)


class DepthAttention(Protocol):
    def __call__(
        self, bank: jax.Array, added: jax.Array, depth: Depth, queries: jax.Array, norm: RowNorm
    ) -> tuple[jax.Array, jax.Array]:
        """Adds [tokens, hidden] to the last entry of `bank` [entries, tokens, hidden], in place, and attends.

        An entry's score is its norm times the norm's layer of `queries` [layers, 1, hidden]. Entries past the last
        are ignored, and must be finite. Gives the mean of the unnormed entries in float32, and the bank.
        """
        ...
