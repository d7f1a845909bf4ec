"""Rows sorted by group, each multiplied by its group's matrix. A dense matmul is the one-group case."""

from typing import Protocol

import jax
from jax.typing import DTypeLike

from ..weights import Weights


class GroupedMatmul(Protocol):
    def __call__(
        self, rows: jax.Array, weights: Weights, layer: jax.Array, group_sizes: jax.Array, out_dtype: DTypeLike
    ) -> jax.Array:
        """[M, K] rows times weights[layer, g].T gives [M, N], summed in float32.

        The first group_sizes[0] rows belong to group 0, the next group_sizes[1] to group 1, and so on. Rows past the
        last group are padding: they may hold anything, cost nothing, and their results are unspecified. The weights
        of an empty group are never read.
        """
        ...
