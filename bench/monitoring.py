"""What logs, metrics and traces cost the host: CPU time for each streamed token, over the stand-in device. Linux only.

python -m ascua.bench.monitoring [--earlier FOLDER]

Servers take turns under the same load, in an order that rotates. One has everything on: JSON logs, tokens by account, a
span for every request, and a scrape of /metrics every 5 s. One has all that can be turned off, off. What cannot shows
against a third, from an earlier release: FOLDER holds its checkout, named ascua.
"""

import argparse
import contextlib
import statistics
import threading
import time
from collections.abc import Iterator
from dataclasses import replace

from ..server.engine.options import DEFAULT_MODEL
from .host import CLIENTS, STAND_IN, STEP_MS, cpu_seconds
from .load.client import CHAT
from .load.run import Load, find_target, measure
from .support.collector import collecting
from .support.processes import Server, running, spread
from .support.tables import print_table

SCRAPE_SECONDS = 5.0
ON = ["ASCUA_LOG_FORMAT=json", "OTEL_BSP_SCHEDULE_DELAY=500"]
EXPORT_SECONDS = 1.0  # after a turn, so that sending its spans counts too


def compare(model: str, earlier: str | None, clients: int, tokens: int, rounds: int, step_ms: float) -> None:
    stand_in = [*STAND_IN, "--model", model, "--step-ms", str(step_ms)]
    with collecting() as collector:
        commands = {
            "Everything on": ["env", *ON, *stand_in, "--observed-by", collector.url],
            "Everything off": ["env", "ASCUA_LOG_LEVEL=error", *stand_in],
        } | ({"The earlier release": ["env", f"PYTHONPATH={earlier}", *stand_in]} if earlier else {})
        costs: list[list[float]] = [[] for _ in commands]
        with running(*commands.values()) as servers:
            for turn in range(1 + rounds):
                for index in ((turn + offset) % len(servers) for offset in range(len(servers))):
                    with _scraping(servers[0]) if index == 0 else contextlib.nullcontext():
                        cost = _microseconds_per_token(servers[index], clients, tokens)
                    costs[index] += [cost] * bool(turn)  # the first turn warms up
        assert len(collector.spans) >= rounds * clients, "the spans did not arrive"
    rows = []
    for name, own in zip(commands, costs, strict=True):
        more = [100 * (on / each - 1) for on, each in zip(costs[0], own, strict=True)]
        error = statistics.stdev(more) / rounds**0.5
        rows.append([name, spread(own), "" if own is costs[0] else f"{statistics.mean(more):.1f} ± {error:.1f}"])
    title = f"{clients} streams of {tokens} tokens, {rounds} rounds. CPU time of the HTTP process and the engine's."
    print_table(title, ["", "Microseconds for each token", "Everything on takes more, %\nmean ± its error"], rows)


def _microseconds_per_token(server: Server, clients: int, tokens: int) -> float:
    target = find_target(load := Load(server.url, requests=1, output_tokens=tokens))
    before = cpu_seconds(server)
    level = measure(replace(target, server=replace(target.server, route=CHAT)), load, clients)
    assert not level.failures and not level.short_replies, level
    time.sleep(EXPORT_SECONDS)
    return 1e6 * (cpu_seconds(server) - before).sum() / level.output_tokens


@contextlib.contextmanager
def _scraping(server: Server) -> Iterator[None]:
    def scrape() -> None:
        while not done.wait(SCRAPE_SECONDS):
            server.metric("ascua:ready")

    done = threading.Event()
    threading.Thread(target=scrape, daemon=True).start()
    try:
        yield
    finally:
        done.set()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="only its tokenizer, template and config are read")
    parser.add_argument("--earlier", metavar="FOLDER")
    parser.add_argument("--clients", type=int, default=CLIENTS)
    parser.add_argument("--tokens", type=int, default=1000, help="in each reply")
    parser.add_argument("--rounds", type=int, default=9, choices=range(2, 100), metavar="N")
    parser.add_argument("--step-ms", type=float, default=STEP_MS, help="how long the device takes")
    compare(**vars(parser.parse_args()))
