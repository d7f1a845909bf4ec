"""A grouped matmul, as one GPU of a mesh sees it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...kernels import samples
from ...kernels.backend import Kernels
from ...kernels.check import row_error
from ...kernels.grouped_matmul import Groups
from ...kernels.grouped_matmul.activation import Activation
from ...kernels.grouped_matmul.hopper_plan import Tiles, choose_tiles, resident_clusters
from ...kernels.grouped_matmul.hopper_visits import list_visits, tile_rows
from ...kernels.mosaic import WGMMA_ROWS
from ...kernels.weights import Format, Weights
from .problem import Call, Demand, Problem, bytes_of

SMALLEST_BUCKET = 8  # tokens; the engine pads a step to this
DISTINCT_ROWS = 1021  # a prime, so that no two tiles of rows are alike


class Sample(NamedTuple):
    rows: jax.Array
    groups: Groups
    matrix: Weights  # of one layer and one group


@dataclass(frozen=True)
class Matmul(Problem):
    operation = "grouped_matmul"

    format: Format
    n: int
    k: int
    tokens: int
    groups: int = 1
    experts: int = 1  # on all GPUs together
    per_token: int = 1
    gated: Activation | None = None  # and then experts gather their rows, as in a model

    @property
    def m(self) -> int:
        return max(self.tokens, SMALLEST_BUCKET) * self.per_token

    def group_sizes(self) -> np.ndarray:
        """Tokens choose at random, but one of the first token's experts is on this GPU."""
        rng = np.random.default_rng(0)
        chosen = rng.random((self.tokens, self.experts)).argsort(axis=1)[:, : self.per_token]
        own = (chosen - chosen[0, 0] + self.groups - 1) % self.experts
        return np.bincount(own.ravel(), minlength=self.experts)[: self.groups].astype(np.int32)

    def sample(self) -> Sample:
        rng = np.random.default_rng(0)
        sizes, gathers = jnp.asarray(self.group_sizes()), self.gated is not None and self.groups > 1
        count = self.m // self.per_token if gathers else self.m
        rows = np.resize(samples.rows_exact_in_fp8(rng, min(count, DISTINCT_ROWS), self.k), (count, self.k))
        sources = jnp.asarray(rng.integers(count, size=self.m), jnp.int32) if gathers else None
        visits = list_visits(sizes, self.m, tile_rows(self.m, self.groups))
        matrix = samples.random_weights(rng, (1, 1, self.n, self.k), self.format)
        return Sample(jnp.asarray(rows), Groups(sizes, sources, visits), matrix)

    def layer(self, kernels: Kernels, sample: Sample) -> Weights:
        """Each group has the sample's outputs in another order."""
        matrix = sample.matrix

        def turned(group: jax.Array) -> Weights:
            scales, gains = jax.tree.map(lambda array: jnp.roll(array, group, axis=3), (matrix.scales, matrix.gains))
            own = kernels.arrange(Weights(jnp.roll(matrix.values, group, axis=2), scales, matrix.format, gains))
            return jax.tree.map(lambda array: array[0, 0], own)

        return jax.tree.map(lambda array: array[None], lax.map(turned, jnp.arange(self.groups)))

    def bind(self, kernels: Kernels, sample: Sample, **tuning: Any) -> Call:
        def multiply(inputs: Sample, weights: Weights, layer: jax.Array) -> jax.Array:
            rows, groups, _ = inputs
            return kernels.grouped_matmul(rows, weights, layer, groups, jnp.bfloat16, gated=self.gated, **tuning)

        return multiply

    def error(self, sample: Sample, got: np.ndarray, want: np.ndarray) -> float:
        return row_error(got, want, self.group_sizes().sum())

    def demand(self, layer: Weights, sms: int) -> Demand:
        sizes = self.group_sizes()
        rows, chosen = int(sizes.sum()), int(np.count_nonzero(sizes))
        flops = 2 * rows * self.n * self.k / (2 if self.tiles(layer, sms).has_fp8_rows else 1)
        return Demand(bytes_of(layer) // self.groups * chosen + 2 * rows * self.k, flops)

    def tiles(self, layer: Weights, sms: int) -> Tiles:
        return choose_tiles(self.m, self.k, layer, sms, gated=bool(self.gated))

    def visits(self, tiles: Tiles) -> np.ndarray:
        """[the fields of a Visit, visits]."""
        (count,), table = list_visits(jnp.asarray(self.group_sizes()), self.m, tiles.rows)
        return np.asarray(table)[:, :count]

    def splits(self, tiles: Tiles) -> int:
        """As the device will choose."""
        return tiles.splits if tiles.split_visits is None or self.visits(tiles).shape[1] <= tiles.split_visits else 1

    def tunings(self, layer: Weights, sms: int) -> dict[str, dict[str, Any]]:
        """Each differs from the kernel's own choice in one way."""
        own = self.tiles(layer, sms)
        other = 1 if self.splits(own) > 1 else min(2, self.k // own.depth)
        blocks = other * resident_clusters(other, sms)
        tried = {f"{other} splits": replace(own, splits=other, split_visits=None, blocks=blocks)}
        if not own.has_fp8_rows and own.outputs > 2 * WGMMA_ROWS:
            tried[f"{own.outputs // 2} outputs"] = replace(own, outputs=own.outputs // 2)
        if own.depth > 128:
            tried[f"{own.depth // 2} columns"] = replace(own, depth=own.depth // 2, stages=2 * own.stages)
        elif own.stages > 3:
            tried[f"{own.stages - 2} stages"] = replace(own, stages=own.stages - 2)
        return {name: {"tiles": tiles} for name, tiles in tried.items() if tiles != own}


@dataclass(frozen=True)
class ByHead(Matmul):
    """Each token has a row in every group, as when latent attention absorbs its projections."""

    def group_sizes(self) -> np.ndarray:
        return np.full(self.groups, self.tokens, np.int32)

    def sample(self) -> Sample:
        rng = np.random.default_rng(0)
        rows = samples.rows_exact_in_fp8(rng, self.m * self.groups, self.k).reshape(self.m, self.groups, self.k)
        matrix = samples.random_weights(rng, (1, 1, self.n, self.k), self.format)
        return Sample(rows, Groups(jnp.full(1, self.tokens)), matrix)

    def error(self, sample: Sample, got: np.ndarray, want: np.ndarray) -> float:
        return row_error(got, want, self.tokens)

    def tiles(self, layer: Weights, sms: int) -> Tiles:
        return choose_tiles(self.m, self.k, layer, sms, by_head=True)
