"""Runs real steps on one mesh after another, in one process for each host.

No plans are sent: every host runs the same requests through a scheduler of its own, which has no clock to disagree by.
"""

import dataclasses
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ...model.config import Config
from ...server.engine.expert_load import ExpertLoad
from ...server.engine.hosts import Hosts
from ...server.engine.messages import Logprob, Output, Request
from ...server.engine.options import Options
from ...server.engine.plan import Limits, StepPlan, StepResult
from ...server.engine.planner.machine import Machine
from ...server.engine.process.core import EngineCore
from ...server.engine.process.graphs import wants_graphs
from ...server.engine.process.lockstep import Lockstep
from ...server.engine.process.opening import open_model
from ...server.engine.process.startup import choose_mesh, load_runner
from ...server.engine.process.warm_up import warm_up
from ...server.engine.scheduler.drafts import DraftPolicy
from ...server.engine.scheduler.scheduler import Scheduler
from ...server.engine.sequence import Sequence

FORCED: dict[str, Any] = {"logit_bias": {1: 1000.0}}
SPARE_STEPS = 4  # that a request has room for, beyond those that are timed
STEPS_BEFORE_DRAFTS = 2  # the host learns of a request's first drafts once its next step has been sent


@dataclasses.dataclass(frozen=True)
class Timing:
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    step_ms: float  # the median, while decoding
    drafts_per_step: float  # that a request verified
    tokens_per_step: float  # that it kept
    expert_rows: list[int]  # that each device had in those steps
    imbalance: float | None = None  # the busiest device's rows over the mean, layer by layer: what the others wait for
    load: list[list[int]] | None = None  # those steps' rows, by layer and expert
    prefill_load: list[list[int]] | None = None


class EveryDraft(DraftPolicy):
    """Verifies all of a head's drafts that there is room for, however few are accepted."""

    def __init__(self, limits: Limits) -> None:
        super().__init__(np.ones(limits.step_tokens + 1), limits)

    def may_pay(self, streams: int) -> bool:
        return True

    def share_out(self, sequences: list[Sequence], size: int, room: int) -> list[int]:
        return [min(self._head, room // len(sequences))] * len(sequences)


class MeshRun:
    """A model loaded onto a mesh. `limits` take the place of a server's, for fewer buckets."""

    step_seconds: np.ndarray | None = None  # without them every step is alike: all of a head's drafts, and no others

    def __init__(
        self, folder: Path, config: Config, options: Options, machine: Machine, hosts: Hosts, **limits: int
    ) -> None:
        checkpoint, whole = open_model(folder, config, options)
        chosen, kernels = choose_mesh(whole, options, machine, hosts)
        self.chosen, self.kernels = chosen.with_limits(**limits), kernels.name
        self._runner = load_runner(checkpoint, self.chosen, kernels, graphs=wants_graphs(options, kernels))
        self.expert_load = ExpertLoad.of(chosen.decoder.config, chosen.decoder.layout)
        self._device = Lockstep(self._runner, hosts)
        self._loads: list[np.ndarray] = []  # of the steps that have ended
        warm_up(self._runner, hosts)

    def start(self, plan: StepPlan) -> Callable[[], StepResult]:
        wait = self._device.start(plan)

        def keep_load() -> StepResult:
            if (result := wait()).load is not None:
                self._loads.append(result.load)
            return result

        return keep_load

    def logprobs(self, lengths: tuple[int, ...], generated: int, **settings: Any) -> list[float]:
        return [item.logprob if item else math.nan for item in self.score(lengths, generated, **settings)]

    def score(self, lengths: tuple[int, ...], generated: int, top: int = 0, **settings: Any) -> list[Logprob | None]:
        """Fixed prompts from their second token on, by prefill, each with a continuation, by cached decode.

        That is fixed too, unless `settings` say how to sample it.
        """
        settings = {"max_tokens": generated, "logprobs": top, "score_prompt": True} | (settings or FORCED)
        core = self._submit(lengths, seed=0, **settings)
        outputs: list[Output] = []
        while core.is_busy:
            outputs += core.step()
        outputs.sort(key=lambda output: output.id)
        return [item for each in outputs for item in [*(each.prompt_logprobs or ()), each.logprob]]

    def time(self, batch: int, context: int, steps: int, text: list[int] | None = None) -> Timing:
        """Prefill alone first. Then the same requests again, timed once all of them are decoding."""
        limits, lengths = self._runner.limits, (context,) * batch
        core, started = self._submit(lengths, seed=1, text=text, max_tokens=1), time.perf_counter()
        while core.is_busy:
            core.step()
        prefill_seconds, prefill_loads = time.perf_counter() - started, self._loads

        core = self._submit(lengths, seed=2, text=text, max_tokens=limits.max_context - context)
        for _ in range(1 + STEPS_BEFORE_DRAFTS * bool(limits.head_drafts)):
            _step_each(core, batch, context)
        self._loads, before = [], core.scheduler.stats()
        seconds = [_step_each(core, batch, context) for _ in range(steps)]
        loads, after = self._loads.copy(), core.scheduler.stats()
        core.finish()
        drafts, tokens = after.draft_tokens - before.draft_tokens, after.generated_tokens - before.generated_tokens
        rates = batch * context / prefill_seconds, tokens / sum(seconds)
        each = drafts / batch / steps, tokens / batch / steps
        return Timing(*rates, 1000 * float(np.median(seconds)), *each, **self._count(loads, prefill_loads))

    def _count(self, loads: list[np.ndarray], prefill_loads: list[np.ndarray]) -> dict[str, Any]:
        if not (self.expert_load and np.any(loads)):
            return {"expert_rows": [0] * self.chosen.mesh.stage_devices}
        by_device = np.array([self.expert_load.by_device(load) for load in loads])  # [steps, layers, devices]
        return {
            "expert_rows": by_device.sum((0, 1)).tolist(),
            "imbalance": float(by_device.max(2).sum() / by_device.mean(2).sum()),
            "load": self.expert_load.by_expert(np.sum(loads, 0)).tolist(),
            "prefill_load": self.expert_load.by_expert(np.sum(prefill_loads, 0)).tolist(),
        }

    def _submit(
        self, lengths: tuple[int, ...], seed: int, text: list[int] | None = None, **settings: Any
    ) -> EngineCore:
        """The prompts are random, or start at even distances in the text, which goes round."""
        limits, seconds, self._loads = self._runner.limits, self.step_seconds, []
        policy = EveryDraft(limits) if limits.head_drafts and seconds is None else None
        scheduler = Scheduler(limits, math.inf, reuse_prefixes=False, step_seconds=seconds, policy=policy)
        core, rng, tokens = EngineCore(scheduler, self), np.random.default_rng(seed), np.array(text or ())
        for id, length in enumerate(lengths):
            places = id * len(tokens) // len(lengths) + np.arange(length)
            prompt = tokens.take(places, mode="wrap") if text else rng.integers(limits.vocab, size=length)
            core.scheduler.submit(Request(id=id, prompt=prompt.tolist(), seed=id, **settings))
        return core


def _step_each(core: EngineCore, batch: int, context: int) -> float:
    """The seconds until every request has had a step. In a pipeline they take turns, so that is several plans."""
    awaited, started = set(range(batch)), time.perf_counter()
    while awaited:
        awaited -= {output.id for output in core.step()}
        if len(core.scheduler.sequences) < batch or core.scheduler.totals.preemptions:
            raise ValueError(f"{batch} requests of {context} tokens did not keep running; see --kv-tokens")
    return time.perf_counter() - started
