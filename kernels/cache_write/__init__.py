"""Turns a projection's output into cached rows: it norms, turns and rounds each token's, and writes them in place."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import jax

from ..norm import RowNorm
from ..pages import Pages
from ..rotation import Rotation


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Part:
    """Some columns of the output, and what becomes of them. After each stage they are rounded to the output's type."""

    pages: Pages  # of rows [dim]; past `width` they get zeros
    start: int = field(metadata={"static": True})
    width: int = field(metadata={"static": True})
    norm: RowNorm | None = None
    rotation: Rotation | None = None  # after the norm


class CacheWrite(Protocol):
    def __call__(self, rows: jax.Array, parts: Sequence[Part], layer: jax.Array, places: jax.Array) -> list[Pages]:
        """Each part's pages, with token t of `rows` [tokens, columns] at places[t]: page * page_rows + offset.

        A token whose place is past the pool is dropped. No others share a place.
        """
        ...
