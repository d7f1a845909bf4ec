"""The one owner of device state. It runs plans and decides nothing."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

from .plan import SCORED_ROWS, SPILLED_WRITES, Ranked, StepPlan, StepResult
from .programs import Leaves, Programs

Compiled = dict[tuple[str, int], Any]  # by name and bucket, which is 0 for a program that has one size


def compile_programs(programs: Programs) -> Compiled:
    """Everything that a plan can ask for, from shapes alone. A runner calls nothing else, so it cannot compile."""
    limits, weights = programs.limits, programs.weight_shapes
    pool, tables, drawn = jax.eval_shape(programs.empty_state)
    futures: dict[tuple[str, int], Future] = {}

    def ints(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((limits.ranks, *shape), jnp.int32)

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads:

        def add(name: str, bucket: int, *arguments: Any, donated: int = 0, bind_bucket: bool = False) -> Any:
            """Starts compiling a program, and gives the shapes of its results."""
            function: Callable = getattr(programs, name)
            function = functools.partial(function, bucket) if bind_bucket else function
            traced = jax.jit(function, donate_argnums=tuple(range(donated))).trace(*arguments)
            futures[name, bucket] = threads.submit(traced.lower().compile)
            return traced.out_info

        add("write", 0, tables, ints(SPILLED_WRITES, 3), donated=1)
        add("set_history", 0, drawn, ints(1 + limits.vocab), donated=1)
        block = ints(SCORED_ROWS, 2)
        last_hidden = rows = scored = None
        for size in limits.token_buckets:
            step = pool, tables, weights, drawn.last, ints(sum(limits.upload_sizes(size)))
            *_, hidden, last_hidden, rows = add("forward", size, *step, donated=2, bind_bucket=True)
            scored = add("gather_scored", size, hidden, block)
        add("score", 0, weights, scored, block)
        for size in limits.row_buckets:
            logits = add("logits", size, weights, last_hidden, rows, bind_bucket=True)
            add("adjust", size, logits, tables, drawn, rows)
            add("truncate", size, logits, tables, rows)
            add("draw", size, drawn, logits, tables, rows, donated=1)
            add("rank", size, logits, ints(size))
    return {key: future.result() for key, future in futures.items()}


class Runner:
    def __init__(self, programs: Programs, compiled: Compiled, weights: Leaves) -> None:
        self._compiled, self._weights = compiled, weights
        self._pool, self._tables, self._drawn = programs.empty_state()

    def start(self, plan: StepPlan) -> Callable[[], StepResult]:
        """Sends a step to the device and returns at once. Calling the result waits for the step."""
        run = self._compiled
        for writes in plan.spilled_writes:
            self._tables = run["write", 0](self._tables, writes)
        for history in plan.histories:
            self._drawn = run["set_history", 0](self._drawn, history)
        self._pool, self._tables, hidden, last_hidden, rows = run["forward", plan.bucket](
            self._pool, self._tables, self._weights, self._drawn.last, plan.upload
        )

        tokens = ranked = None
        if plan.rows:
            logits = raw = run["logits", plan.rows](self._weights, last_hidden, rows)
            if plan.adjust:
                logits = run["adjust", plan.rows](logits, self._tables, self._drawn, rows)
            if plan.truncate:
                logits = run["truncate", plan.rows](logits, self._tables, rows)
            self._drawn, tokens = run["draw", plan.rows](self._drawn, logits, self._tables, rows)
            if plan.logprobs:
                ranked = Ranked(*run["rank", plan.rows](raw, tokens))
        scored = [
            Ranked(*run["score", 0](self._weights, run["gather_scored", plan.bucket](hidden, block), block))
            for block in plan.scored
        ]
        return functools.partial(jax.device_get, jax.copy_to_host_async(StepResult(tokens, ranked, scored)))
