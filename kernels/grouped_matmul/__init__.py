"""Rows sorted by group, each multiplied by its group's matrix. A dense matmul is the one-group case."""

from typing import Any, NamedTuple, Protocol

import jax
from jax.typing import DTypeLike

from ..weights import Weights
from .activation import Activation


class Groups(NamedTuple):
    sizes: jax.Array  # [G]
    sources: jax.Array | None = None  # [M]: the rows to multiply are rows[sources]
    visits: Any = None  # the Hopper matmul's work list, if whatever sorted the rows has made it


class GroupedMatmul(Protocol):
    def __call__(
        self,
        rows: jax.Array,
        weights: Weights,
        layer: jax.Array,
        groups: Groups | jax.Array,
        out_dtype: DTypeLike,
        *,
        gated: Activation | None = None,
    ) -> jax.Array:
        """[M, K] rows times weights[layer, g].T gives [M, N], summed in float32. `groups` may be their sizes alone.

        The first sizes[0] rows belong to group 0, the next sizes[1] to group 1, and so on. Rows past the last group
        are padding: they may hold anything, cost nothing, and their results are unspecified. The weights of an empty
        group are never read.

        With plain weights, rows of [T, G, K or more] give [T, G, N]: each token has a row in every group, of which
        the first K columns count. Then `groups` is [1], the number of tokens that are not padding.

        If `gated`, the result is half as wide: that activation of the two halves of the outputs.
        """
        ...
