"""Runs each plan through the stages of a pipeline, in turn. Each has a runner, and so a DeviceState, of its own.

Nothing here waits, so a stage begins the next plan as soon as it has handed this one on. The last stage has the
replica's first devices: results, masks, pixels and whole blocks of pages all come and go there, on the leader.
"""

import functools
import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ....model.cache import CacheSpec
from ....sharding.devices import Devices
from ....sharding.link import Link
from ..plan import Move, StepPlan, StepResult
from .programs import Programs
from .runner import Runner
from .step import Blocks, pixels_of, shapes_of
from .uploads import Uploads

ENCODED = jax.ShapeDtypeStruct((4,), jnp.int32)  # StepResult's


class Stage(NamedTuple):
    programs: Programs
    devices: Devices
    runner: Runner | None  # if this host has any of the devices


class Pipeline:
    """To its callers, it is a Runner."""

    def __init__(self, stages: list[Stage], cache: CacheSpec) -> None:
        """`cache` has the layers of every stage."""
        *earlier, last = self._stages = stages
        self.cache, self.limits, self.devices = cache, last.programs.limits, last.devices
        self.runners = [stage.runner for stage in stages if stage.runner]
        uploads = Uploads(last.devices, cache, self.limits)
        self.blocks, self.on_first_device = uploads.blank_blocks(), uploads.on_first_device
        self._onward = [Link(one.devices, other.devices) for one, other in itertools.pairwise(stages)]
        self._back = [Link(last.devices, stage.devices) for stage in earlier]
        self._join, self._splitters = last.devices.jit(_join), {}
        self._relay_shapes = [functools.cache(stage.programs.relay_shapes) for stage in stages]  # as that traces

        self._incoming = [deque[Any]() for _ in stages]  # for each stage, what it will ask for
        self._outgoing = deque[list[Any]]()  # for each block that is to leave, the parts that have been made
        for stage, incoming in zip(stages, self._incoming, strict=True):
            if stage.runner:
                stage.runner.blocks = self._blocks_of(incoming, is_last=stage is last)

    def reset(self) -> None:
        for runner in self.runners:
            runner.reset()

    def start(self, plan: StepPlan) -> Callable[[], StepResult]:
        """Only where the last stage is does the result have tokens."""
        self._deal(plan)
        leaving, relay, waits = (*plan.saves, *plan.exports), None, []
        self._outgoing = deque([] for _ in leaving)
        for number, (_, _, runner) in enumerate(self._stages):
            if number:
                link = self._onward[number - 1]
                if plan.bucket or plan.encodes:
                    relay = link.carry(relay, self._relay_shapes[number](plan.bucket) if plan.bucket else ENCODED)
                for move, parts in zip(leaving, self._outgoing, strict=True):
                    parts[:] = link.carry(parts, [self._part_shapes(move, each) for each in range(number)]) or ()
            if runner:
                waits.append(runner.start(plan, relay if plan.bucket else None))
                relay = runner.relay if plan.bucket or not number else relay

        def wait() -> StepResult:
            jax.block_until_ready(None if plan.bucket else relay)
            return waits[-1]()

        return wait

    def awaits_masks(self) -> bool:
        return self.runners[-1].awaits_masks()

    def sample(self, masks: np.ndarray | None) -> None:
        if runner := self._stages[-1].runner:
            runner.sample(masks)

    run = Runner.run

    def _deal(self, plan: StepPlan) -> None:
        """Sends back what the earlier stages lack. They must wait for it until the last has ended its earlier plans."""
        is_here = bool(self._stages[-1].runner)
        for pixels in pixels_of(plan, self.limits):
            shapes = jax.ShapeDtypeStruct(pixels.shape, pixels.dtype)
            self._receive(0, self._back[0].carry(self.on_first_device(pixels) if is_here else None, shapes))
        for move in plan.imports:
            shapes = [shapes_of(move, stage.programs.cache, self.limits) for stage in self._stages]
            parts = [None] * len(shapes)
            if is_here:
                if (kind := (move.cargo, move.is_tiered)) not in self._splitters:
                    self._splitters[kind] = self.devices.jit(functools.partial(_split, shapes))
                parts = self._splitters[kind]((self.blocks.load if move.is_tiered else self.blocks.take)(move))
            for number, link in enumerate(self._back):
                self._receive(number, link.carry(parts[number], shapes[number]))
            self._receive(-1, parts[-1])

    def _receive(self, stage: int, tree: Any) -> None:
        if tree is not None:
            self._incoming[stage].append(tree)

    def _blocks_of(self, incoming: deque[Any], *, is_last: bool) -> Blocks:
        def take(_: Any) -> Any:
            return incoming.popleft()

        def put(move: Move, part: Any) -> None:
            parts = self._outgoing[0]
            self._outgoing.rotate(-1)
            parts.append(part)
            if is_last:
                (self.blocks.save if move.is_tiered else self.blocks.put)(move, self._join(parts))
                parts.clear()

        return Blocks(take, put, take, put, take)

    def _part_shapes(self, move: Move, stage: int) -> Any:
        """A stage's layers of a block, and whether their tags match."""
        cache = self._stages[stage].programs.cache
        cache = cache if move.is_tiered or move.is_snapshot else replace(cache, dtype=jnp.dtype(move.kv_dtype))
        tags = self.limits.block_pages if move.is_tiered and not move.is_snapshot else 1
        return shapes_of(move, cache, self.limits), jax.ShapeDtypeStruct((tags,), bool)


def _join(parts: list[tuple[Any, jax.Array]]) -> tuple[Any, jax.Array]:
    """Along the layers. Only the last stage has a draft head's arrays, which come after the others."""
    blocks, tags_match = zip(*parts, strict=True)
    arrays = itertools.zip_longest(*map(jax.tree.leaves, blocks))
    joined = [jnp.concatenate([array for array in each if array is not None]) for each in arrays]
    return jax.tree.structure(blocks[-1]).unflatten(joined), jnp.stack(tags_match).all(axis=0)


def _split(shapes: list[Any], block: Any) -> list[Any]:
    rest, parts = jax.tree.leaves(block), []
    for likes, structure in map(jax.tree.flatten, shapes):
        parts.append(structure.unflatten(array[: like.shape[0]] for array, like in zip(rest, likes, strict=False)))
        rest[: len(likes)] = [array[like.shape[0] :] for array, like in zip(rest, likes, strict=False)]
    return parts
