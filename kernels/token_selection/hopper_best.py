"""The exact best of a few thousand tokens, found in one warpgroup's registers.

Tokens come in segments of [WARPS, width], in the order of their positions. Bisection finds the score that the best
reach, and those are then packed into one segment in the same order, which is what settles later ties.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, math, nvvm, vector

from .. import mosaic
from ..mosaic import Index, Interpret, Ref
from ..pages import PAGE_SIZE

WARPS, LANES = 4, 32
NEW_SEGMENTS = 3  # that join the best so far in one round; a thread then holds 64 scores
MOST_TOP = 2048
ABSENT = -(2**31)  # the score of no token; `sortable` never gives it

_TILED = plgpu.Layout.TILED
# A warp has one row, and each of its registers 32 neighbours.
SEGMENT = _TILED(plgpu.Tiling(((WARPS, LANES), (1,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)
# Rows go to the same warps, but every lane has the whole of them.
WARP_PAIRS = _TILED(
    plgpu.Tiling(((WARPS, WARPS),)), warp_dims=(-2,), lane_dims=(plgpu.Replicated(LANES),), vector_dim=-1
)


class Tokens(NamedTuple):
    """[..., WARPS, width] int32 each, in global memory or in registers."""

    scores: Ref  # from `sortable`, or ABSENT
    places: Ref

    def at(self, *index: Index) -> "Tokens":
        return Tokens(self.scores.at[index], self.places.at[index])


def segment_shape(top: int) -> tuple[int, int]:
    """Room for `top` tokens, in rows of whole pages."""
    return WARPS, -(-top // (WARPS * PAGE_SIZE)) * PAGE_SIZE


def sortable(scores: jax.Array) -> jax.Array:
    """Integers in the order of these float32 numbers. Both zeros give 0."""
    bits = lax.bitcast_convert_type(scores, jnp.int32)
    return jnp.where(bits < 0, ABSENT - bits, bits)


def load(segment: Ref) -> jax.Array:
    return plgpu.load(segment, layout=SEGMENT, optimized=False)


class _Search(NamedTuple):
    """The worst score to be kept lies from `low` to `high`."""

    low: jax.Array
    high: jax.Array
    reaching: jax.Array  # no more tokens than this reach `low`
    above: jax.Array  # tokens above `high`


_Packing = tuple[list[jax.Array], jax.Array, jax.Array]  # the scores to come; how many tokens were kept; how many tied


@dataclass(frozen=True)
class Selector:
    top: int
    exchange: Ref  # [WARPS] int32 in shared memory
    interpret: Interpret

    def keep_best(self, sources: Sequence[tuple[Tokens, jax.Array]], target: Tokens) -> None:
        """Chooses among the leading `count` of each (segment, count). `target` may be the first, and ends in ABSENT."""
        order = _order(target.scores.shape[1])
        scores = [jnp.where(order < count, load(tokens.scores), ABSENT) for tokens, count in sources]
        found = self.search(scores, sum(lax.max(count, 0) for _, count in sources))
        mosaic.store(target.scores, plgpu.layout_cast(jnp.full(order.shape, ABSENT), SEGMENT), conflict_free=False)
        self.pack(scores, [tokens.places for tokens, _ in sources], found, target)

    def search(self, scores: list[jax.Array], most_tokens: Index) -> _Search:
        """Narrows the range until no more than `top` tokens reach it, or it is one score."""

        def halve(state: _Search) -> _Search:
            middle = (state.low | state.high) - ((state.low ^ state.high) >> 1)  # rounds up, and cannot overflow
            reached = [(segment >= middle).astype(jnp.int32) for segment in scores]
            count = self.share(functools.reduce(jnp.add, reached).sum(axis=1)).sum()
            higher, lower = state._replace(low=middle, reaching=count), state._replace(high=middle - 1, above=count)
            return jax.tree.map(functools.partial(lax.select, count >= self.top), higher, lower)

        # If the first segment is full, no token below its worst is needed.
        low = jnp.maximum(self.share(scores[0].min(axis=1)).min(), ABSENT + 1)
        high = self.share(functools.reduce(jnp.maximum, scores).max(axis=1)).max()
        start = _Search(low, high, jnp.asarray(most_tokens), jnp.int32(0))
        return lax.while_loop(lambda state: (state.low < state.high) & (state.reaching > self.top), halve, start)

    def pack(self, scores: list[jax.Array], places: list[Ref], found: _Search, target: Tokens) -> None:
        """Takes a segment at a time, or it would spill. Registers cannot be indexed, so the scores queue."""

        def pack_next(index: jax.Array, state: _Packing) -> _Packing:
            (first, *others), kept, ties = state
            tokens = Tokens(first, lax.switch(index, [functools.partial(load, segment) for segment in places]))
            remaining, ties = self.drop_late_ties(first, found, ties)
            ranks, kept = self.rank(remaining >= found.low, kept)
            _scatter(target, ranks, tokens, self.interpret)
            return [*others, others[-1]], kept, ties

        lax.fori_loop(0, len(scores), pack_next, (scores, jnp.int32(0), jnp.int32(0)))

    def drop_late_ties(self, scores: jax.Array, found: _Search, ties: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Of tokens with the worst score to be kept, `ties` came in earlier segments. Also gives the new number."""

        def drop() -> tuple[jax.Array, jax.Array]:
            ranks, seen = self.rank(scores == found.low, ties)
            # The other way round, with the scalar first, Mosaic would take the result for unsigned.
            return jnp.where(ranks < self.top - found.above, scores, ABSENT), seen

        return lax.cond(found.reaching > self.top, drop, lambda: (scores, ties))

    def rank(self, marked: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Numbers a segment's marked tokens in order from `start`, and the others -1. Also gives the next number."""
        counts, pairs = self.share(marked.astype(jnp.int32).sum(axis=1)), (WARPS, WARPS)
        warp, other = (plgpu.broadcasted_iota(jnp.int32, pairs, axis, layout=WARP_PAIRS) for axis in range(2))
        others = plgpu.layout_cast(lax.broadcast_in_dim(counts, pairs, (1,)), WARP_PAIRS)
        firsts = mosaic.spread(start + jnp.where(other < warp, others, 0).sum(axis=1), marked.shape, SEGMENT)
        return jnp.where(marked, firsts + _count_leftwards(marked, self.interpret), -1), start + counts.sum()

    def share(self, own: jax.Array) -> jax.Array:
        """Gives every thread all of [WARPS] values, of which each warp had one."""
        mosaic.store(self.exchange, own, conflict_free=False)
        return plgpu.load(self.exchange, layout=WARP_PAIRS.reduce(0), optimized=False)


def _order(width: int) -> jax.Array:
    """Numbers a segment's tokens. Without the barrier, LLVM would keep them in registers while pages are scored."""
    row, lane = (plgpu.broadcasted_iota(jnp.int32, (WARPS, LANES), axis, layout=SEGMENT) for axis in range(2))
    first = lax.optimization_barrier(row * width + lane)
    return jnp.concatenate([first + column for column in range(0, width, LANES)], axis=1)


# Pallas has neither a scan across lanes nor a scatter. The interpreter runs an equivalent of each function below.


def _count_leftwards(marked: jax.Array, interpret: Interpret) -> jax.Array:
    """For each token, how many to its left in the same row are marked."""
    if interpret:
        return jnp.cumsum(marked, axis=1, dtype=jnp.int32) - marked

    def count(_: Any, marks: Any) -> Any:
        i32 = ir.IntegerType.get_signless(32)
        all_lanes, lower_lanes = mgpu.c(-1, i32), nvvm.read_ptx_sreg_lanemask_lt()
        counts, total = np.empty_like(marks.registers), mgpu.c(0, i32)
        for index, register in np.ndenumerate(marks.registers):  # from left to right
            votes = nvvm.vote_sync(all_lanes, vector.extract(register, [], [0]), nvvm.VoteSyncKind.ballot)
            leftwards = arith.addi(total, math.ctpop(arith.andi(votes, lower_lanes)))
            counts[index] = vector.broadcast(ir.VectorType.get((1,), i32), leftwards)
            total = arith.addi(total, math.ctpop(votes))
        return mgpu.FragmentedArray(_registers=counts, _layout=marks.layout, _is_signed=True)

    result = plgpu.ShapeDtypeStruct(marked.shape, jnp.dtype(jnp.int32), SEGMENT)
    inline: Any = plgpu.inline_mgpu(arg_types=(SEGMENT,), return_type=result)
    return inline(count)(marked)


# start[index] = value, if index >= 0. Written with a branch, it makes LLVM keep a 64-bit offset for every token.
_STORE = "{ .reg .pred p; .reg .b64 a; setp.ge.s32 p, $1, 0; mad.wide.s32 a, $1, 4, $0; @p st.b32 [a], $2; }"


def _scatter(target: Tokens, indices: jax.Array, tokens: Tokens, interpret: Interpret) -> None:
    """Stores tokens in a flattened segment, except those whose index is negative."""
    if interpret:
        for buffer, values in zip(target, tokens, strict=True):
            stored = buffer[...].ravel().at[indices].set(values, mode="drop", wrap_negative_indices=False)
            buffer[...] = stored.reshape(buffer.shape)
        return

    def scatter(_: Any, target: Tokens, indices: Any, tokens: Tokens) -> None:
        starts = [mgpu.utils.memref_ptr(buffer) for buffer in target]
        mgpu.warpgroup_barrier()  # as around any store in Pallas, since other warps use the same addresses
        for register in np.ndindex(indices.registers.shape):
            for start, values in zip(starts, tokens, strict=True):
                operands = [start, *(vector.extract(array.registers[register], [], [0]) for array in (indices, values))]
                llvm.inline_asm(ir.Type.parse("!llvm.void"), operands, _STORE, "l,r,r,~{memory}", has_side_effects=True)
        mgpu.warpgroup_barrier()

    types = Tokens(plgpu.RefType(), plgpu.RefType()), SEGMENT, Tokens(SEGMENT, SEGMENT)
    inline: Any = plgpu.inline_mgpu(arg_types=types)
    inline(scatter)(target, indices, tokens)
