"""The online softmax of 64 rows of queries, a page of scores at a time, in one warpgroup's registers."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import mosaic
from ..mosaic import WGMMA_ROWS
from ..pages import PAGE_SIZE
from .hopper_schedule import Tiles

MATRIX = plgpu.Layout.WGMMA
PER_ROW = MATRIX.reduce(1)
SCORES = (WGMMA_ROWS, PAGE_SIZE)
# Early rows may see nothing of a late piece. Were their peak -inf and their total 0, they would turn into NaN.
LOWEST_PEAK, LEAST_TOTAL = -1e30, 1e-30


class Sums(NamedTuple):
    peak: jax.Array  # [64]: the largest score so far, scaled
    total: jax.Array  # [64]: the sum of the weights, each exp2(score - peak)

    @classmethod
    def empty(cls) -> "Sums":
        return cls(*(mosaic.full((WGMMA_ROWS,), value, PER_ROW) for value in (LOWEST_PEAK, LEAST_TOTAL)))

    def log(self) -> jax.Array:
        """[64]: in base 2, what the total would be with a peak of 0."""
        return self.peak + jnp.log2(self.total)


@dataclass(frozen=True)
class Softmax:
    positions: jax.Array  # [64]: of the last key that each row sees
    first_position: jax.Array  # the lowest of them
    scale: float  # of the scores, for base 2

    @classmethod
    def of_rows(cls, first_row: jax.Array, tile: Tiles, group: int, scale: float) -> "Softmax":
        rows = first_row + plgpu.broadcasted_iota(jnp.int32, (WGMMA_ROWS,), 0, layout=PER_ROW)
        positions, first_position = (lax.div(row, group) + tile.position_offset for row in (rows, first_row))
        return cls(positions, first_position, scale * math.log2(math.e))

    def weigh(self, page: jax.Array, scores: jax.Array, sums: Sums) -> tuple[jax.Array, jax.Array, Sums]:
        """The page's weights, the factor [64] by which all earlier weights decay, and the new sums."""
        # The branch in here also stops ptxas from putting this arithmetic before a wgmma that it should overlap.
        scores = self.mask(scores, page)
        peak = jnp.maximum(sums.peak, scores.max(axis=1) * self.scale)
        weights = jnp.exp2(scores * self.scale - mosaic.spread(peak, SCORES, MATRIX))
        decay = jnp.exp2(sums.peak - peak)
        return weights, decay, Sums(peak, sums.total * decay + weights.sum(axis=1))

    def mask(self, scores: jax.Array, page: jax.Array) -> jax.Array:
        def hide_later_keys() -> jax.Array:
            # Eight columns at a time: an iota over all of them would be kept in 16 registers throughout.
            keys = page * PAGE_SIZE + plgpu.broadcasted_iota(jnp.int32, (WGMMA_ROWS, 8), 1, layout=MATRIX)
            room = mosaic.spread(self.positions, keys.shape, MATRIX) - keys
            parts = [jnp.where(room >= key, scores[:, key : key + 8], -jnp.inf) for key in range(0, PAGE_SIZE, 8)]
            return jnp.concatenate(parts, axis=1)

        return lax.cond((page + 1) * PAGE_SIZE - 1 > self.first_position, hide_later_keys, lambda: scores)


def scale_rows(matrix: jax.Array, factors: jax.Array) -> jax.Array:
    return matrix * mosaic.spread(factors, matrix.shape, MATRIX)
