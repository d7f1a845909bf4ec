"""What the page tags cost. One engine decodes, and its steps take turns with and without the check.

python -m ascua.bench.tags [--streams N] [--context N] [--pairs N]
"""

import argparse
import time
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..checkpoints.folder import fetch_weights, find_model, read_config
from ..server.engine.hosts import Hosts
from ..server.engine.messages import Request
from ..server.engine.options import DEFAULT_MODEL, Options
from ..server.engine.process.opening import open_model
from ..server.engine.process.startup import choose_mesh, load_runner, start_machine
from ..server.engine.runner.compiling import Compiler
from ..server.engine.runner.programs import Programs
from ..server.engine.scheduler.scheduler import Scheduler
from .support.processes import random_tokens


class Unchecked(Programs):
    def _guard(self, tables: Any, step: Any, batch: Any) -> Any:
        return tables, jnp.ones(len(step.slots), bool)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--streams", type=int, default=4)
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--pairs", type=int, default=1000)
    arguments = parser.parse_args()
    options = Options(weights="int4", dense_weights="int4", kv_dtype="fp8", max_running=arguments.streams)
    fetch_weights(DEFAULT_MODEL, folder := find_model(DEFAULT_MODEL))
    machine = start_machine(config := read_config(folder), options, Hosts(options))
    checkpoint, whole = open_model(folder, config, options)
    chosen, kernels = choose_mesh(whole, options, machine)
    unchecked = Unchecked(chosen.decoder, kernels, chosen.footprint.limits)
    (runner,) = load_runner(checkpoint, chosen, kernels).runners
    arms = [runner.compiled, Compiler(unchecked, runner.devices).compile_all()]

    scheduler, rng, seconds, host = Scheduler(runner.limits, 3600), np.random.default_rng(0), [], []
    for id in range(arguments.streams):
        scheduler.submit(Request(id=id, prompt=random_tokens(arguments.context), max_tokens=10**6))

    def step(arm: int) -> float:
        runner.compiled, started = arms[arm], time.perf_counter()
        plan = scheduler.plan()
        assert plan
        host.append(time.perf_counter() - started)
        scheduler.commit(runner.start(plan)())
        return time.perf_counter() - started

    while not all(sequence.output for sequence in scheduler.sequences.values()):
        step(0)
    for _ in range(arguments.pairs):
        times = {arm: step(arm) for arm in rng.permutation(2)}
        seconds.append([times[0], times[1]])

    pairs = np.array(seconds)
    resampled = pairs[rng.integers(len(pairs), size=(2000, len(pairs)))]
    print(
        f"{arguments.streams} streams, {len(pairs)} pairs of steps, page tables {runner.limits.max_context} tokens wide"
    )
    for name, measure in {"Mean": np.mean, "p95": lambda times, axis: np.percentile(times, 95, axis)}.items():
        (checked, bare), costs = measure(pairs, 0), 100 * (np.divide(*measure(resampled, 1).T) - 1)
        low, high = np.percentile(costs, [2.5, 97.5])
        print(
            f"{name} step: {1000 * checked:.2f} ms against {1000 * bare:.2f}: {100 * (checked / bare - 1):+.2f}%",
            end=" ",
        )
        print(f"(95% interval {low:+.2f} to {high:+.2f})")
    print(f"Both plan alike. All of planning, tags included, takes {1000 * np.mean(host):.3f} ms a step.")


if __name__ == "__main__":
    main()
