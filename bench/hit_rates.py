"""The hit rates that a trace gets from the real scheduler and cache, beside a plain LRU cache of the same size.

python -m ascua.bench.hit_rates TRACE [--copies N] [--only NAME] [--page-size TOKENS]

The sizes and the steps' times are the planner's, for Kimi K2.6 on 8 H200s with FP8 pages.
"""

import argparse
import functools
import itertools
import sys
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ..kernels import hopper
from ..kernels.pages import PAGE_SIZE
from ..server.engine.options import Options
from ..server.engine.plan import Limits
from ..server.engine.planner.machine import suppose_machine
from ..server.engine.planner.memory import size_of
from ..server.engine.planner.meshes import Planner
from ..server.engine.planner.roofline import Step
from ..server.engine.tiers.opening import GB
from ..server.flags.values import whole_number
from .load.trace import TraceRequest, count_reusable, read_trace, scale_trace
from .plan.opening import describe
from .support.tables import print_table
from .support.virtual_server import Arrival, StepSeconds, VirtualServer

MODEL, GPU, GPUS = "kimi-k2.6", "h200", 8
SETUPS = {"tp": ("tp=8", 0), "cp": ("tp=8,cp=8", 0), "tp-host": ("tp=8", 1000), "cp-host": ("tp=8,cp=8", 1000)}
MOST_SHORTFALL = 0.02
LONG = 100_000  # a context, to which the cost of any other is in proportion


def count_lru_hits(arrivals: Iterable[Arrival], pages: int, page_size: int) -> int:
    """In tokens. It serves each prompt the moment it comes, and gives replies no room."""
    cache, hits = OrderedDict[int, None](), 0
    for arrival in arrivals:
        names = arrival.page_names(page_size).tolist()
        hits += page_size * len(list(itertools.takewhile(cache.__contains__, names)))
        for name in reversed(names):  # so that a prefix is evicted from its end
            cache[name] = None
            cache.move_to_end(name)
        while len(cache) > pages:
            cache.popitem(last=False)
    return hits


def plan_server(mesh: str, host_gb: float, page_size: int) -> tuple[Limits, StepSeconds, int]:
    """With the pages that host memory holds."""
    options, kernels = (
        Options(mesh=mesh, kv_dtype="fp8", speculate="off", host_cache_gb=host_gb or None),
        hopper.kernels(),
    )
    machine = suppose_machine(GPU, GPUS, GPUS, options)
    chosen = Planner(describe(MODEL, options, machine, kernels)[0], options, machine, kernels).choose()
    seconds = functools.cache(Step(chosen.decoder, machine).seconds)

    def step_seconds(groups: list[tuple[int, int, float]]) -> float:
        """That of all its tokens without a context, and what each group's context adds."""
        total = seconds(1, _rounded(sum(count * tokens for count, tokens, _ in groups) or 1), 1)
        for count, tokens, context in groups:
            shape = _rounded(count), _rounded(tokens)
            total += (seconds(*shape, LONG) - seconds(*shape, 1)) * context / LONG
        return total

    limits, merged = chosen.footprint.limits, page_size // PAGE_SIZE
    pages, block_pages = limits.pages // merged // limits.cp * limits.cp, -(-limits.block_pages // merged)
    host_pages = int(host_gb * GB) // size_of(chosen.decoder.cache.whole.shapes(merged))
    return replace(limits, page_size=page_size, pages=pages, block_pages=block_pages), step_seconds, host_pages


def _rounded(value: int) -> int:
    """To within 3%, so that few estimates are made."""
    unit = 1 << max(value.bit_length() - 5, 0)
    return round(value / unit) * unit


def compare(
    trace: list[TraceRequest], copies: int, mesh: str, host_gb: float, page_size: int
) -> tuple[list[str], bool]:
    """A row of the table, and whether the cache kept up with the model."""
    limits, step_seconds, host_pages = plan_server(mesh, host_gb, page_size)
    trace = scale_trace(trace, context=limits.max_context)
    server = VirtualServer(limits, step_seconds, host_pages)
    server.replay(trace, copies)
    totals, pages = server.scheduler.totals, limits.pages + host_pages
    real = totals.cached_tokens / totals.prompt_tokens
    lru = count_lru_hits(server.arrivals, pages, page_size) / totals.prompt_tokens
    best = copies * sum(count_reusable(trace)) / totals.prompt_tokens
    row = [mesh, f"{host_gb:g}", f"{pages * page_size:,}", *(f"{rate:.1%}" for rate in (real, lru, best))]
    return [*row, str(totals.preemptions)], real >= lru - MOST_SHORTFALL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--copies", type=whole_number(1), default=4, help="that run at once, and share no page")
    parser.add_argument("--only", choices=SETUPS, action="append")
    sizes = [PAGE_SIZE << power for power in range(5)]
    parser.add_argument(
        "--page-size", type=int, choices=sizes, default=PAGE_SIZE, help="larger is quicker, and rougher"
    )
    arguments = parser.parse_args()
    try:
        trace = read_trace(arguments.trace)
    except (ValueError, OSError) as error:
        sys.exit(str(error))
    results = [
        compare(trace, arguments.copies, *SETUPS[name], arguments.page_size) for name in arguments.only or SETUPS
    ]
    headings = ["Mesh", "Host, GB", "Tokens held", "Hit rate", "Plain LRU", "No limit", "Preemptions"]
    print_table(f"{arguments.copies} x {len(trace):,} requests", headings, [row for row, _ in results])
    if not all(keeps_up for _, keeps_up in results):
        sys.exit(f"A hit rate is more than {100 * MOST_SHORTFALL:g} points under plain LRU's")


if __name__ == "__main__":
    main()
