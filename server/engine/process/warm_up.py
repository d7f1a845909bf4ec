"""What the devices run before the first request. Every host takes the same steps by itself, so no plans are sent."""

import math
import time

import numpy as np

from ..hosts import Hosts
from ..messages import Request
from ..runner.pipeline import Pipeline
from ..runner.runner import Runner
from ..runner.step import padding_plans
from ..scheduler.scheduler import Scheduler
from .graphs import choose_graphs

TIMED_STEPS = 3  # of each size, of which the quickest counts


def warm_up(runner: Runner | Pipeline, hosts: Hosts) -> None:
    """Decides on the runner's graphs, and then runs every program. No page is written."""
    has_graphs = all(each.graphs for each in runner.runners)
    if all(hosts.exchange(has_graphs)):  # also, a collective does not wait long for a host that still loads
        choose_graphs(runner, hosts)
    for each in runner.runners:
        each.graphs = {}
    if _is_interpreted(runner):  # it has nothing to load, and takes seconds for each step
        return
    for plan in padding_plans(runner.limits):
        for _ in range(1 if runner.devices.all[0].platform == "cpu" else 2):  # the second run records CUDA graphs
            runner.run(plan)()


def time_steps(runner: Runner | Pipeline) -> np.ndarray:
    """What drafts cost: the seconds of a step of random tokens, for every number of them from 0 on."""
    limits = runner.limits
    sizes = sorted({min(2, limits.step_tokens), *limits.decode_buckets})  # a second token costs the most
    counts = np.arange(limits.step_tokens + 1)
    if not limits.drafts or _is_interpreted(runner):
        return np.ones(len(counts))
    rounds = [[_time_step(runner, size, seed) for size in sizes] for seed in range(TIMED_STEPS)]
    runner.reset()
    seconds = np.maximum.accumulate(np.min(rounds, axis=0))
    return np.interp(counts, sizes, seconds) * np.maximum(counts / sizes[-1], 1)


def _is_interpreted(runner: Runner | Pipeline) -> bool:
    return runner.runners[0].programs.kernels.name == "interpret"


def _time_step(runner: Runner | Pipeline, size: int, seed: int) -> float:
    """With as many requests as fit, so that most of its rows are sampled, as drafts are."""
    limits, rng = runner.limits, np.random.default_rng(seed)
    scheduler, streams = Scheduler(limits, math.inf), max(1, min(size, limits.slots, limits.pages // 2))
    prompts = np.array_split(rng.integers(limits.vocab, size=size), streams) * limits.ranks
    for id, prompt in enumerate(prompts):
        scheduler.submit(Request(id=id, prompt=prompt[: limits.max_context - 1].tolist(), max_tokens=1))
    plan, started = scheduler.plan(), time.perf_counter()
    assert plan
    runner.start(plan)()
    return time.perf_counter() - started
