"""The programs that a plan runs, in order. The runner follows this with arrays, and the compiler with their shapes."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from ....model.cache import CacheSpec
from ..plan import SCORED_ROWS, SPILLED_WRITES, Encode, ImageLimits, Limits, Move, Ranked, StepPlan, StepResult
from ..scheduler.batch import BatchBuilder
from ..scheduler.packing import pack
from .moving import KV_DTYPES
from .programs import Forward, Programs

Run = Callable[..., Any]  # takes a program's name, its size and its arguments beside the state


class Blocks(NamedTuple):
    """A connector's side on each host: where imported blocks come from, and exported ones go."""

    take: Callable[[Move], Any]
    put: Callable[[Move, Any], Any]
    load: Callable[[Move], Any]  # the same for the tiers, whose blocks are whole and on the first device
    save: Callable[[Move, Any], Any]
    show: Callable[[Any], Any]  # puts pixels on the first device


def shapes_of(move: Move, cache: CacheSpec, limits: Limits) -> Any:
    """Of its block, on one device."""
    cache = cache.whole if move.is_tiered else cache
    return cache.state.block() if move.is_snapshot and cache.state else cache.shapes(limits.block_pages)


def part_of(plan: StepPlan, programs: Programs) -> StepPlan:
    """What one stage of a pipeline does of it."""
    if not programs.is_first:
        plan = dataclasses.replace(plan, encodes=())
    return plan if programs.is_last else dataclasses.replace(plan, rows=0, is_masked=False, histories=(), scored=())


def pixels_of(plan: StepPlan, limits: Limits) -> Iterator[Any]:
    """For each block that it embeds. Without them, as on a follower, only their shape."""
    for pixels in (each.pixels for each in plan.encodes if each.sweep == "embed"):
        assert limits.images
        shape = limits.images.block, limits.images.patch**2, 3
        yield np.ndarray(shape, np.uint8, pixels) if pixels else jax.ShapeDtypeStruct(shape, np.uint8)


def run_encoding(run: Run, plan: StepPlan, limits: Limits, blocks: Blocks) -> Any:
    """Gives something that is ready once it has ended."""
    pixels, done = pixels_of(plan, limits), None
    for each in plan.encodes:
        shown = [blocks.show(next(pixels))] if each.sweep == "embed" else []
        done = run(f"{each.sweep}_patches", 0, each.order, *shown)
    return done


def run_forward(run: Run, plan: StepPlan, blocks: Blocks, relay: Any) -> tuple[StepResult, Forward | None, Any]:
    """All that needs no masks. It also gives the forward pass and the logits, for `run_sampling`."""
    for move in plan.saves:
        blocks.save(move, run(f"save_{move.cargo}", 0, move.upload))
    for writes in plan.spilled_writes:
        run("write", 0, writes)
    for history in plan.histories:
        run("set_history", 0, history)
    for move in plan.imports:
        name, take = ("load", blocks.load) if move.is_tiered else ("import", blocks.take)
        run(f"{name}_{move.cargo}", 0, take(move), move.upload)
    result, forward, logits = StepResult(None, None, None, []), None, None
    if plan.bucket:
        forward = run("forward", plan.bucket, plan.upload, relay)
        scored = [
            Ranked(*run("score", 0, run("gather_scored", plan.bucket, forward.hidden, block), block))
            for block in plan.scored
        ]
        result = StepResult(forward.tags_match, None, None, scored, forward.load)
        logits = run("logits", plan.rows, forward.sampled_hidden, forward.rows) if plan.rows else None
    return result, forward, logits


def run_sampling(
    run: Run, plan: StepPlan, blocks: Blocks, result: StepResult, forward: Forward | None, logits: Any, masks: Any
) -> StepResult:
    """And all that comes after it."""
    if forward and plan.rows:
        sampled = _sample(run, plan, forward.rows, logits, masks)
        ranked = Ranked(*run("rank", plan.rows, logits, sampled)) if plan.logprobs else None
        result = result._replace(sampled=sampled, ranked=ranked)
    if forward and forward.fed:
        drafted = run("extend_head", plan.bucket, forward.fed)
        if plan.rows and plan.runs_head:
            sampled, shown = run("draft", plan.rows, drafted, forward.rows, result.sampled)
            result = result._replace(sampled=sampled, draft_logits=shown)
    for move in plan.exports:
        blocks.put(
            move, run(f"export_{move.cargo}", 0 if move.is_snapshot else KV_DTYPES.index(move.kv_dtype), move.upload)
        )
    return result


def _sample(run: Run, plan: StepPlan, rows: Any, logits: Any, masks: Any) -> Any:
    if plan.adjust:
        logits = run("adjust", plan.rows, logits, rows)
    if plan.is_masked:
        logits = run("mask", plan.rows, logits, masks)
    if plan.top_k:
        logits = run("keep_top_k", plan.rows, logits, rows)
    if plan.nucleus:
        logits = run("keep_nucleus", plan.rows, logits, rows)
    return run("draw", plan.rows, logits, rows)


def padding_step(limits: Limits, tokens: int, rows: int) -> StepPlan:
    """A step of these buckets, with every stage of sampling and nothing but padding."""
    plan = pack([BatchBuilder(limits) for _ in range(limits.ranks)], limits, least_tokens=tokens)
    return dataclasses.replace(
        plan.through_every_stage() if rows else plan, rows=rows, runs_head=bool(limits.head_drafts)
    )


def decode_plans(limits: Limits) -> list[StepPlan]:
    """Between them they use every program that a step without prefill may."""
    return _every_bucket(limits, limits.decode_buckets)


def padding_plans(limits: Limits) -> list[StepPlan]:
    """Between them they use every program."""

    def filled(value: int, *shape: int) -> np.ndarray:
        return np.full((limits.ranks, *shape), value, np.int32)

    moves = tuple(Move(b"", 0, 0, 0, dtype, filled(0, limits.move_size)) for dtype in KV_DTYPES)
    snapshot = (Move(b"", 0, 0, 0, "", filled(-1, 3), is_snapshot=True),) * bool(limits.states)
    loads = tuple(dataclasses.replace(move, is_tiered=True) for move in moves[:1] + snapshot) * limits.has_tiers
    no_pages = filled(-1, 2, limits.block_pages)
    bulky = dataclasses.replace(
        padding_step(limits, 0, 0),
        spilled_writes=(filled(limits.slots, SPILLED_WRITES, 3),),
        histories=(filled(limits.slots, 1 + limits.vocab),),
        imports=(moves[:1] + snapshot) * (limits.role == "decode") + loads,
        exports=(moves + snapshot) * (limits.role == "prefill"),
        saves=tuple(move if move.is_snapshot else dataclasses.replace(move, upload=no_pages) for move in loads),
        encodes=_padding_encodes(limits.images) if limits.images else (),
    )
    steps, scored = _every_bucket(limits, limits.token_buckets), (filled(-1, SCORED_ROWS, 2),)
    return [bulky, *(dataclasses.replace(plan, scored=scored) for plan in steps)]


def _padding_encodes(images: ImageLimits) -> tuple[Encode, ...]:
    """Of an image of one token, whose embedding is not kept."""
    block, rows = [0, 0, images.merge, images.merge], [images.kept] * images.block_tokens
    return tuple(Encode(sweep, np.array(block + rows * (sweep == "merge"), np.int32)) for sweep in images.costs)


def _every_bucket(limits: Limits, token_buckets: list[int]) -> list[StepPlan]:
    sizes = itertools.zip_longest(token_buckets, limits.row_buckets, fillvalue=0)
    return [padding_step(limits, max(tokens, 1), rows) for tokens, rows in sizes]
