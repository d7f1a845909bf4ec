"""Decides whether decode steps run as whole CUDA graphs: only if, on every host, they agree with the ordinary programs.

The graphs replay the plans that the ordinary programs ran. So hosts stay in step, whatever the graphs compute.
"""

import logging
import math
import threading
from collections.abc import Callable

import numpy as np

from ....kernels.backend import Kernels
from ....model.decoder import Decoder
from ....model.exchange import strategy_of
from ....sharding.devices import Devices
from ..hosts import Hosts, give_up
from ..messages import Request
from ..options import Options
from ..plan import TOKEN, StepPlan, StepResult
from ..runner.compiling import Compiled, Compiler
from ..runner.pipeline import Pipeline
from ..runner.runner import Runner
from ..scheduler.scheduler import Scheduler
from .core import EngineCore
from .lockstep import Lockstep

log = logging.getLogger(__name__)

DECODED = 4  # XLA may run a program without its graph the first time, then records the graph, and then updates it
# Both should give the same bits. These allow for sums in another order, which now and then changes a token's experts.
MEAN_GAP, WORST_GAP = 0.02, 1.0  # in log-probabilities
OTHER_TOKENS = 0.25  # the share of a step's draws, beyond one
MOST_SECONDS = 300.0  # for all the graphs' steps

Step = tuple[StepPlan, StepResult]


def wants_graphs(options: Options, kernels: Kernels) -> bool:
    """Plain JAX kernels have long loops, which a graph would unroll in every layer."""
    return options.cuda_graphs == "auto" and kernels.name == "hopper" and options.role != "prefill"


def fits_in_graphs(decoder: Decoder, devices: Devices) -> bool:
    routing, layout, crosses_hosts = decoder.config.routing, decoder.layout, len(devices.local) < len(devices.all)
    if routing and crosses_hosts and strategy_of(layout).traffic(routing, layout, 1, 1).submissions:
        log.info("Whole-step CUDA graphs: off, as none can hold --dispatch %s across hosts", layout.dispatch)
        return False
    return True


def compile_graphs(compiler: Compiler) -> Compiled:
    try:
        return compiler.compile_graphs()
    except Exception as error:  # the compiler raises several kinds
        log.warning("Whole-step CUDA graphs: off, so decoding is slower; they did not compile: %s", error)
        return {}


def choose_graphs(runner: Runner | Pipeline, hosts: Hosts) -> None:
    """Leaves the runner with the chosen programs, and empty."""
    ordinary = {each: each.compiled for each in runner.runners}
    steps = {size: _record(runner, hosts, size) for size in runner.limits.decode_buckets}
    log.info("Trying whole-step CUDA graphs; --cuda-graphs off does without them")
    for each in ordinary:
        each.compiled = each.compiled | each.graphs
    runner.reset()
    deadline = threading.Timer(MOST_SECONDS, give_up, ["whole-step CUDA graphs hang here; use --cuda-graphs off"])
    deadline.start()
    try:
        faults = hosts.exchange(_replay(runner, steps))
    finally:
        deadline.cancel()
    if any(faults):
        host, fault = next((f"on host {index}, ", fault) for index, fault in enumerate(faults) if fault)
        log.warning("Whole-step CUDA graphs: off, so decoding is slower; %s%s", host * (len(faults) > 1), fault)
        for each, compiled in ordinary.items():
            each.compiled = compiled
    else:
        log.info("Whole-step CUDA graphs: on, as they agree with the ordinary programs")
    runner.reset()


class _Recorder:
    def __init__(self, runner: Runner | Pipeline, hosts: Hosts) -> None:
        self._runner, self._share, self.steps = runner, Lockstep(runner, hosts).share, list[Step]()

    def start(self, plan: StepPlan) -> Callable[[], StepResult]:
        plan = plan.through_every_stage()
        self.steps.append((plan, result := _run(self._runner, plan)))
        return lambda: self._share(result)


def _run(runner: Runner | Pipeline, plan: StepPlan) -> StepResult:
    even_tokens = np.full((runner.limits.ranks, plan.rows, runner.limits.mask_words), 0x55555555, np.int32)
    return runner.run(plan, even_tokens)()


def _record(runner: Runner | Pipeline, hosts: Hosts, bucket: int) -> list[Step]:
    """Streams that decode, streams that draw once, and then one prompt: each fills the bucket as far as it can.

    A bias fixes every token that is fed back, so one that is drawn differently changes no later step. It also makes
    drafts right, and they fill what the streams do not.
    """
    limits, recorder, rng = runner.limits, _Recorder(runner, hosts), np.random.default_rng(bucket)
    step_seconds = np.where(np.arange(limits.step_tokens + 1) <= bucket, 1, np.inf)
    core = EngineCore(Scheduler(limits, math.inf, reuse_prefixes=False, step_seconds=step_seconds), recorder)
    streams, longest = min(bucket, limits.slots), limits.max_context - 1
    decoded = min(DECODED * -(-bucket // streams), longest)
    for count, length, drawn in (streams, 1, decoded), (streams, 1, 1), (1, min(bucket, longest), 1):
        for id in range(limits.ranks * count):
            prompt = rng.integers(limits.vocab, size=length).tolist()
            bias = {prompt[0] & ~1: 1000.0 if drawn > 1 else 1.0}
            core.scheduler.submit(
                Request(id=id, prompt=prompt, max_tokens=drawn, seed=id, top_k=40, top_p=0.9, logit_bias=bias)
            )
        while core.is_busy:
            core.step()
    return recorder.steps


def _replay(runner: Runner | Pipeline, steps: dict[int, list[Step]]) -> str | None:
    """What is wrong with the runner's programs, if anything."""
    try:
        results = {size: [_run(runner, plan) for plan, _ in own] for size, own in steps.items()}
    except Exception as error:  # the runtime raises several kinds
        return f"they failed: {error}"
    faults = {size: _difference(steps[size], results[size]) for size in steps}
    return next((f"in steps of {size} tokens, {fault}" for size, fault in faults.items() if fault), None)


def _difference(steps: list[Step], results: list[StepResult]) -> str | None:
    gaps = []  # and there are none on a host that has only earlier stages
    for (_, want), got in zip(steps, results, strict=True):
        if not np.array_equal(got.tags_match, want.tags_match):  # pyright: ignore[reportArgumentType]
            return "their page tags differ"
        if got.ranked and want.ranked and got.sampled is not None and want.sampled is not None:
            is_real, is_same = want.sampled[..., TOKEN] >= 0, (got.sampled == want.sampled).all(-1)
            of_drawn = np.where(is_same, got.ranked.logprobs - want.ranked.logprobs, 0)
            of_likeliest = got.ranked.top_logprobs - want.ranked.top_logprobs
            gaps.extend(np.maximum(abs(of_drawn), abs(of_likeliest).max(-1))[is_real])
            if (others := np.sum(is_real & ~is_same)) > 1 + OTHER_TOKENS * is_real.sum():
                return f"they drew {others} of {is_real.sum()} tokens differently"
    if gaps and not (np.mean(gaps) <= MEAN_GAP and np.max(gaps) <= WORST_GAP):  # so NaN fails
        return f"their log-probabilities are off by {np.mean(gaps):.3g} on average, and by up to {np.max(gaps):.3g}"
    return None
