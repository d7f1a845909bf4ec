"""The host's share of serving, over a stand-in for the device. Linux only.

python -m ascua.bench.host steps      the engine's work in each step, with long requests streaming
python -m ascua.bench.host streams    the tokens that one server streams to 256 clients
"""

import argparse
import asyncio
import os
import random
import signal
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import aiohttp
import numpy as np

from .load.client import CHAT, COMPLETIONS, ask
from .load.run import Load, Target, find_target, measure
from .load.traffic import random_words
from .support.processes import Server, family, running
from .support.tables import print_table

STAND_IN = [sys.executable, "-P", "-m", f"{__package__}.stand_in"]
STEP_MS, CLIENTS = 8, 256  # a decode step on a GPU, as published for Kimi
STEADY_SECONDS, VISITORS, NEW_TOKENS = 6, 3, 1000


def streams() -> None:
    rows = []
    for step_ms in (0, STEP_MS):
        with running([*STAND_IN, "--step-ms", str(step_ms)]) as (server,):
            load = Load(server.url, requests=1, output_tokens=1000)
            target = find_target(load)
            for route in (CHAT, COMPLETIONS):
                before = cpu_seconds(server)
                level = measure(replace(target, server=replace(target.server, route=route)), load, CLIENTS)
                assert level.between_events_ms and not level.failures and not level.short_replies, level
                spent = [*(cpu_seconds(server) - before), level.client_cpu * level.seconds]
                pauses = f"{level.between_events_ms.p50:.0f} / {level.between_events_ms.p99:.0f}"
                costs = [f"{1e6 * seconds / level.output_tokens:.1f}" for seconds in spent]
                rows.append([route, step_ms, f"{level.output_tokens_per_second:,.0f}", pauses, *costs])
    headings = ["Route", "Step, ms", "Tokens/s", "Between events, ms\np50/p99", "HTTP", "Engine", "Clients"]
    print_table(f"{CLIENTS} clients. The last three are CPU microseconds for each token.", headings, rows)


def steps(context: int, counts: list[int], step_ms: float, speculate: str) -> None:
    with (
        tempfile.NamedTemporaryFile() as record,
        running([*STAND_IN, "--step-ms", str(step_ms), "--record", record.name, "--speculate", speculate]) as (server,),
    ):
        target = find_target(Load(server.url))
        spans = asyncio.run(_hold_streams(server, target, context, counts))
        times, spent, dispatch = np.loadtxt(Path(record.name).read_text().splitlines()[:-1]).T
    steady, visits = [], []
    for name, own in spans.items():
        each = [1000 * spent[(start < times) & (times < end)] for start, end in own]
        if len(own) == 1:
            share = 1000 * dispatch[(own[0][0] < times) & (times < own[0][1])].mean()
            figures = each[0].mean(), *np.percentile(each[0], [50, 99, 100]), share
            steady.append([name, len(each[0]), *(f"{figure:.2f}" for figure in figures)])
        else:
            longest = [costs.max() for costs in each if len(costs)]
            visits.append([name, f"{np.median(longest):.2f}", f"{max(longest):.2f}"])
    title = f"CPU milliseconds of the engine's process in a step, at {context:,} tokens of context"
    print_table(title, ["", "Steps", "Mean", "Median", "p99", "Longest", "Dispatch, of the mean"], steady)
    print_table(
        f"The longest step while one more such request comes or goes, of {VISITORS}", ["", "Median", "Most"], visits
    )


async def _hold_streams(server: Server, target: Target, context: int, counts: list[int]) -> dict[str, list]:
    """The spans of time to report on, by name."""
    rng, spans, held = random.Random(0), {}, []
    text = target.scale.text(rng, context, begins=True)

    def hold(http: aiohttp.ClientSession, prompt: str) -> asyncio.Task:
        return asyncio.create_task(ask(http, target.server, [prompt], 10**6))

    async def metric(name: str) -> float:
        return await asyncio.to_thread(server.metric, name)

    async def until_begun(prompts: int) -> None:
        while await metric("vllm:time_to_first_token_seconds_count") < probes + prompts:
            assert not any(task.done() for task in held), next(task.result() for task in held if task.done()).failure
            await asyncio.sleep(0.1)

    probes, sent = server.metric("vllm:time_to_first_token_seconds_count"), 0
    async with target.server.connect() as http:
        for count in counts:
            sent += (missing := count - 1 - len(held))
            held += [hold(http, random_words(rng, 8) + text) for _ in range(missing)]  # no two share a page
            await _pause_engine_until_read(server)
            await until_begun(sent)
            for _ in range(VISITORS):
                prompt = random_words(rng, 8) + text
                for kind in ("a new prompt", f"a cached one with {NEW_TOKENS:,} new tokens"):
                    began, visitor = time.monotonic(), hold(http, prompt)
                    await until_begun(sent := sent + 1)
                    spans.setdefault(f"Admitting {kind}, among {count}", []).append((began, left := time.monotonic()))
                    visitor.cancel()
                    while await metric("vllm:num_requests_running") >= count:
                        await asyncio.sleep(0.1)
                    await asyncio.sleep(0.1)
                    prompt += target.scale.text(rng, NEW_TOKENS, begins=False)
                spans.setdefault(f"Ending it, among {count}", []).append((left, time.monotonic()))
            held.append(hold(http, random_words(rng, 8) + text))
            await until_begun(sent := sent + 1)
            began = time.monotonic()
            await asyncio.sleep(STEADY_SECONDS)
            spans[f"{server.metric('vllm:num_requests_running'):.0f} running"] = [(began, time.monotonic())]
        for task in held:
            task.cancel()
    return spans


async def _pause_engine_until_read(server: Server) -> None:
    """Or the first streams would slow the tokenising of the other prompts, by minutes."""
    os.kill(engine := _engine_pid(server), signal.SIGUSR1)
    try:
        before = -1.0
        while (spent := cpu_seconds_of(family(server.pid)).sum()) > before + 0.02:
            before = spent
            await asyncio.sleep(0.5)
    finally:
        os.kill(engine, signal.SIGUSR1)


def _engine_pid(server: Server) -> int:
    return int(Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text().split()[0])


def cpu_seconds(server: Server) -> np.ndarray:
    """Of the HTTP process, and of the engine's."""
    return cpu_seconds_of([server.pid, _engine_pid(server)])


def cpu_seconds_of(pids: list[int]) -> np.ndarray:
    stats = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids]
    return np.array([int(stat[11]) + int(stat[12]) for stat in stats]) / os.sysconf("SC_CLK_TCK")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["steps", "streams"])
    parser.add_argument("--context", type=int, default=100_000, help="for steps")
    parser.add_argument("--running", type=int, nargs="+", default=[64, 256], help="for steps, in rising order")
    parser.add_argument("--step-ms", type=float, default=STEP_MS, help="for steps: how long the device takes")
    parser.add_argument("--speculate", default="ngram", help="for steps: off, or ngram for drafts in every step")
    arguments = parser.parse_args()
    if arguments.part == "steps":
        steps(arguments.context, arguments.running, arguments.step_ms, arguments.speculate)
    else:
        streams()
