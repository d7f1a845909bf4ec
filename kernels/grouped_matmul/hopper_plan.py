"""How the Hopper matmul is cut up, from its shapes alone."""

import math
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np
from jax.experimental import pallas as pl

from ..mosaic import SHARED_BYTES, WGMMA_ROWS
from ..weights import FP8_BLOCK, Weights
from .hopper_visits import ROW_TILES, most_visits, tile_rows
from .hopper_weights import BYTE_SCALES, WEIGHTS_PER_WORD, scale_rows

FEW_ROWS = 16  # with 8, a group that straddles a multiple of 8 would not fit
MOST_CONSUMERS, FP8_CONSUMERS = 4, 2  # with FP8 rows each holds two sets of sums
FP8_ROWS, FP8_ROWS_PER_GROUP = 1024, 128  # from here on, arithmetic and not memory sets the pace
ENOUGH_STAGES, MOST_STAGES, FP8_STAGES = 3, 8, 6
STAGING_BYTES = 8192  # for each consumer's results
LARGEST_CLUSTER, GPC_SMS = 8, 16  # a cluster lies within one GPC, and most of those have 16 or 18 SMs

# Overheads, as the bytes that one SM would have read meanwhile. They are estimates, not measurements.
ITEM_COST = 16 * 1024
EXCHANGE_COST = 32 * 1024


@dataclass(frozen=True)
class Tiles:
    """One work item multiplies `rows` rows by `outputs` rows of a matrix."""

    rows: int
    outputs: int  # 64 for each consumer warpgroup
    depth: int  # columns in one stage; divides K
    stages: int
    blocks: int
    splits: int = 1  # the blocks of a cluster, which share an item by taking a part of K each
    split_visits: int | None = None  # with more tiles of rows than these to visit, each block has items of its own
    short_rows: tuple[int, ...] = ()  # ascending; an item whose rows fit one of these loads and multiplies only as many
    has_fp8_rows: bool = False

    @property
    def consumers(self) -> int:
        return self.outputs // WGMMA_ROWS

    @property
    def heights(self) -> tuple[int, ...]:
        return *self.short_rows, self.rows


def choose_tiles(m: int, k: int, weights: Weights, sms: int, *, gated: bool = False, by_head: bool = False) -> Tiles:
    """By head, `m` counts tokens."""
    groups, n = weights.values.shape[1:3]
    is_ragged = groups > 1 and not by_head
    rows = tile_rows(m, groups if is_ragged else 1)
    most = most_visits(m, groups, rows) if is_ragged else groups * pl.cdiv(m, rows)
    shorter = (max(FEW_ROWS, rows // 4), ROW_TILES[-2]) if is_ragged else ()
    short_rows = tuple(height for height in shorter if height < rows)

    if weights.format == "fp8" and k % FP8_BLOCK == 0 and m >= max(FP8_ROWS, FP8_ROWS_PER_GROUP * groups):
        outputs = FP8_CONSUMERS * WGMMA_ROWS
        blocks = min(sms, most * pl.cdiv(n, outputs))
        return Tiles(rows, outputs, FP8_BLOCK, FP8_STAGES, blocks, short_rows=short_rows, has_fp8_rows=True)

    # Half of a gated item's consumers take the gate. An item must not reach into the next head's columns.
    widths = [consumers * WGMMA_ROWS for consumers in (MOST_CONSUMERS, 2, 1) if consumers > gated]
    widths = [width for width in widths if width < 2 * n and not (by_head and n % width)] or widths[-1:]
    costs = _Costs(k, weights, sms)
    if not is_ragged:
        candidates = (costs.tiles(rows, width, splits, most) for width in widths for splits in costs.cluster_sizes)
        return min(candidates, key=lambda tiles: costs.of(tiles, most, tiles.splits))

    # Rows may be padding, or belong to another GPU's experts, so only the device learns how many tiles there are.
    candidates = [costs.tiles(rows, widths[0], splits, most) for splits in costs.cluster_sizes]
    counts = [2**power for power in range(most.bit_length())] if m < groups * ROW_TILES[-1] else [most]
    times = np.array([[min(costs.of(t, v, 1), costs.of(t, v, t.splits)) for v in counts] for t in candidates])
    tiles = candidates[(times / times.min(axis=0)).max(axis=1).argmin()]  # the one that is never far from the best
    pays = takewhile(lambda count: costs.of(tiles, count, tiles.splits) < costs.of(tiles, count, 1), range(1, most))
    return replace(tiles, split_visits=max(pays, default=0) if tiles.splits > 1 else None, short_rows=short_rows)


def resident_clusters(size: int, sms: int) -> int:
    """Chips differ in which SMs they lack, so larger clusters count on only 120 of 132."""
    if size <= 2:
        return sms // size
    whole, rest = divmod(sms * 10 // 11, GPC_SMS)
    return whole * (GPC_SMS // size) + rest // size


@dataclass(frozen=True)
class _Costs:
    k: int
    weights: Weights
    sms: int

    @property
    def cluster_sizes(self) -> list[int]:
        return [size for size in range(1, LARGEST_CLUSTER + 1) if resident_clusters(size, self.sms)]

    def stage_bytes(self, rows: int, outputs: int, depth: int) -> int:
        format = self.weights.format
        scale_bytes = scale_rows(depth, format) * (1 if format in BYTE_SCALES else 2)
        return outputs * (2 * depth // WEIGHTS_PER_WORD[format] + scale_bytes) + 2 * rows * depth

    def tiles(self, rows: int, outputs: int, splits: int, visits: int) -> Tiles:
        # A stage takes a 128-byte line from each row of the matrix, or half of one if that would leave too few stages.
        for words in (64, 32):
            depth = math.gcd(self.k, words * WEIGHTS_PER_WORD[self.weights.format])
            stages = (SHARED_BYTES - MOST_CONSUMERS * STAGING_BYTES) // self.stage_bytes(rows, outputs, depth)
            if stages >= ENOUGH_STAGES:
                break
        clusters = min(resident_clusters(splits, self.sms), visits * pl.cdiv(self.weights.outputs, outputs))
        return Tiles(rows, outputs, depth, min(stages, MOST_STAGES), clusters * splits, splits)

    def of(self, tiles: Tiles, visits: int, splits: int) -> float:
        """The time of the busiest block."""
        steps = self.k // tiles.depth
        if splits > steps:
            return math.inf
        waves = pl.cdiv(visits * pl.cdiv(self.weights.outputs, tiles.outputs), tiles.blocks // splits)
        exchange = EXCHANGE_COST + 8 * tiles.rows * tiles.outputs if splits > 1 else 0
        reading = pl.cdiv(steps, splits) * self.stage_bytes(tiles.rows, tiles.outputs, tiles.depth)
        return waves * (reading + ITEM_COST + exchange)
