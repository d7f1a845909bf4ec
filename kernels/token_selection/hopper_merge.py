"""Merges the pieces of the tiles that were cut between blocks, as a tree with one launch for each level.

At a level, the pieces that still matter are `stride` apart. The first of every FAN_IN absorbs the others in place.
Its rows are shared out between the blocks that made the later pieces under it, since no block has two such roles.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import mosaic
from ..mosaic import Interpret, Ref
from .hopper_best import NEW_SEGMENTS, WARPS, Selector, Tokens, load
from .hopper_schedule import Schedule, piece_slot

FAN_IN = 1 + 2 * NEW_SEGMENTS  # two rounds in a level, and three levels for a piece from every block


def merge(out: jax.Array, best: Tokens, schedule: Schedule, top: int, interpret: Interpret) -> jax.Array:
    """Fills in the rows of `out` [tokens, WARPS, width] that were left as pieces. It costs little if there are none."""

    def run(out: Ref, best: Tokens, schedule: Schedule, stride: Ref, exchange: Ref) -> None:
        _Block(out, best, schedule, stride[0], Selector(top, exchange, interpret)).run()

    blocks, scratch = len(schedule.piece), [plgpu.SMEM((WARPS,), jnp.int32)]
    level = jax.jit(mosaic.launch(run, "token_selection_merge", blocks, 1, scratch_types=scratch, interpret=interpret))
    target, pieces, stride = jax.new_ref(out), jax.tree.map(jax.new_ref, best), 1
    while stride < blocks:
        level(target, pieces, schedule, jnp.array([stride]))
        stride *= FAN_IN
    return jax.freeze(target)


@dataclass(frozen=True)
class _Block:
    out: Ref
    best: Tokens  # [slots, TILE_ROWS, WARPS, width]
    schedule: Schedule
    stride: jax.Array
    selector: Selector

    def run(self) -> None:
        block, span = mosaic.block_index(), self.stride * FAN_IN
        piece, pieces = self.schedule.piece[block], self.schedule.pieces[block]
        first = piece - lax.rem(piece, span)
        end = jnp.minimum(first + span, pieces)

        @pl.when((piece > first) & (first + self.stride < end))
        def _() -> None:
            tile = self.schedule.tile(self.schedule.cut_tiles[block])

            @pl.loop(piece - first - 1, tile.rows, step=end - first - 1)
            def _(row: jax.Array) -> None:
                places = self.merge_row(block - piece, first, end, row).places

                @pl.when(pieces <= span)
                def _() -> None:
                    mosaic.store(self.out.at[tile.first_row + row], load(places), conflict_free=False)

    def merge_row(self, first_block: jax.Array, first: jax.Array, end: jax.Array, row: jax.Array) -> Tokens:
        def source(piece: jax.Array) -> tuple[Tokens, jax.Array]:
            """In place of a piece that is not there, none of the first."""
            present = jnp.where(piece < end, piece, first)
            tokens = self.best.at(piece_slot(first_block + present, present == 0), row)
            return tokens, jnp.where(piece < end, self.selector.top, 0)

        target = source(first)

        @pl.loop(first + self.stride, end, step=NEW_SEGMENTS * self.stride)
        def _(piece: jax.Array) -> None:
            others = [source(piece + index * self.stride) for index in range(NEW_SEGMENTS)]
            self.selector.keep_best([target, *others], target[0])

        return target[0]
