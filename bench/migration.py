"""What a stream's journal costs, and whether streams outlive a replica under load, over stand-in devices. Linux only.

python -m ascua.bench.migration [--clients N] [--tokens N]
"""

import argparse
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

from .host import CLIENTS, STAND_IN, STEP_MS, cpu_seconds_of
from .load.run import Load, find_target, measure
from .support.processes import ASCUA, Server, running
from .support.tables import print_table


def compare(clients: int, tokens: int) -> list[list[str]]:
    with (
        running(*[[*STAND_IN, "--step-ms", str(STEP_MS)]] * 2) as (first, second),
        running(
            *[[*ASCUA, "router", f"--replica={first.url}", *more] for more in ([], [f"--replica={second.url}"])]
        ) as routers,
        ThreadPoolExecutor() as threads,
    ):

        def row(name: str, front: Server, pids: list[int]) -> list[str]:
            load, before = Load(front.url, requests=1, output_tokens=tokens), cpu_seconds_of(pids)
            level = measure(find_target(load), load, clients)
            assert not level.failures and not level.short_replies, level
            spent = cpu_seconds_of(pids) - before
            costs = ", ".join(f"{1e6 * seconds / level.output_tokens:.1f}" for seconds in spent)
            return [name, f"{level.output_tokens_per_second:,.0f}", costs]

        rows = [row("A replica", first, [first.pid]), row("A router", routers[0], [first.pid, routers[0].pid])]
        killing = threads.submit(_kill_after, first, clients * tokens // 8)
        rows.append(row("A router, whose replica is killed", routers[1], []))
        killing.result()
        print(f"{routers[1].metric('ascua:router_migrations_total'):.0f} streams moved, and none failed.")
        return rows


def _kill_after(server: Server, tokens: int) -> None:
    drawn, deadline = server.metric("vllm:generation_tokens_total") + tokens, time.monotonic() + 120
    while server.metric("vllm:generation_tokens_total") < drawn:
        assert time.monotonic() < deadline, "the replica got too little work"
        time.sleep(0.1)
    os.kill(server.pid, signal.SIGKILL)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clients", type=int, default=CLIENTS)
    parser.add_argument("--tokens", type=int, default=1000, help="of each reply")
    arguments = parser.parse_args()
    headings = ["Clients ask", "Tokens/s", "CPU microseconds for a token:\nHTTP, router"]
    print_table(f"{arguments.clients} clients", headings, compare(arguments.clients, arguments.tokens))
