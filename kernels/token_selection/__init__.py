"""The sparse-attention indexer's choice: for each query, the best tokens of its context up to its own position.

A token's score is the sum over heads h of weights[h] * relu(query[h] . key). Weights may be negative.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import jax

from ..batch import Batch
from ..pages import Pages


@dataclass(frozen=True)
class IndexHeads:
    queries: int
    dim: int
    top: int  # tokens to choose


# (queries [tokens, heads, dim], weights [tokens, heads] float32, pages of [dim] keys, layer) -> [tokens, top] int32.
# A query at position p gets min(p + 1, top) places in the pool (page * PAGE_SIZE + offset), first in its row and in any
# order. Of tokens that tie, the earliest are chosen. The rest of its row, and padding rows, may hold anything.
Select = Callable[[jax.Array, jax.Array, Pages, jax.Array], jax.Array]


class TokenSelection(Protocol):
    def __call__(self, batch: Batch, heads: IndexHeads) -> Select:
        """Divides the work once per step, outside the loop over layers, and returns what each layer calls."""
        ...
