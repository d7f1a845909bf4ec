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

FORCED: dict[str, object] = {"logit_bias": {1: 1000.0}}
STEPS_BEFORE_DRAFTS = 2  # the host learns of a request's first drafts once its next step has been sent


@dataclasses.dataclass(frozen=True)
class Timing:
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    step_ms: float  # the median, while decoding
    expert_rows: list[int]  # that each device had in those steps
    imbalance: float | None  # the busiest device's rows over the mean, layer by layer: what the others wait for
    drafts_per_step: float  # that a request verified
    tokens_per_step: float  # that it kept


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
        self.chosen, self._load, graphs = (
            chosen.with_limits(**limits),
            np.zeros((machine.devices, 1), int),
            wants_graphs(options, kernels),
        )
        self._runner = load_runner(checkpoint, self.chosen, kernels, graphs=graphs)
        self.expert_load = ExpertLoad.of(chosen.decoder.config, chosen.decoder.layout)
        self._device = Lockstep(self._runner, hosts)
        warm_up(self._runner, hosts)

    def start(self, plan: StepPlan) -> Callable[[], StepResult]:
        wait = self._device.start(plan)

        def keep_load() -> StepResult:
            result = wait()
            if self.expert_load and result.load is not None:
                self._load = self.expert_load.by_device(result.load).T
            return result

        return keep_load

    def logprobs(self, lengths: tuple[int, ...], generated: int, **settings: Any) -> list[float]:
        return [item.logprob if item else math.nan for item in self.score(lengths, generated, **settings)]

    def score(self, lengths: tuple[int, ...], generated: int, top: int = 0, **settings: object) -> list[Logprob | None]:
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

    def time(self, batch: int, context: int, steps: int) -> Timing:
        """Prefill alone first. Then the same number of requests, timed once all of them are decoding."""
        limits = self._runner.limits
        core, started = self._submit((context,) * batch, seed=1, max_tokens=1), time.perf_counter()
        while core.is_busy:
            core.step()
        prefill_seconds = time.perf_counter() - started

        core = self._submit((context,) * batch, seed=2, max_tokens=limits.max_context - context)
        while core.is_busy and len(core.step()) < batch:
            pass
        for _ in range(STEPS_BEFORE_DRAFTS * bool(limits.head_drafts)):
            core.step()
        seconds, loads, before = [], [], core.scheduler.stats()
        for _ in range(steps):
            started = time.perf_counter()
            if len(core.step()) < batch:
                raise ValueError(f"{batch} requests of {context} tokens did not keep running; see --kv-tokens")
            seconds.append(time.perf_counter() - started)
            loads.append(self._load)
        after = core.scheduler.stats()
        core.finish()
        drafts, tokens = after.draft_tokens - before.draft_tokens, after.generated_tokens - before.generated_tokens
        load = np.array(loads)  # [steps, devices, layers]
        imbalance = float(load.max(1).sum() / load.mean(1).sum()) if load.any() else None
        rates = batch * context / prefill_seconds, tokens / sum(seconds)
        each = drafts / batch / steps, tokens / batch / steps
        return Timing(*rates, 1000 * float(np.median(seconds)), load.sum((0, 2)).tolist(), imbalance, *each)

    def _submit(self, lengths: tuple[int, ...], seed: int, **settings: object) -> EngineCore:
        limits, seconds = self._runner.limits, self.step_seconds
        policy = EveryDraft(limits) if limits.head_drafts and seconds is None else None
        scheduler = Scheduler(limits, math.inf, reuse_prefixes=False, step_seconds=seconds, policy=policy)
        core, rng = EngineCore(scheduler, self), np.random.default_rng(seed)
        for id, length in enumerate(lengths):
            prompt = rng.integers(limits.vocab, size=length).tolist()
            core.scheduler.submit(Request(id=id, prompt=prompt, seed=id, **settings))  # pyright: ignore[reportArgumentType]
        return core
