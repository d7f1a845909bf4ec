"""What the tiers give a turn whose history was evicted, and what saving costs the streams beside it.

python -m ascua.bench.tiers [first-token] [saving]

Linux only. Pages are written under TMPDIR, which should be on the disk to be measured.
"""

import os
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..kernels.pages import PAGE_SIZE
from .prefix_cache import HISTORY, NEW_TOKENS
from .support.processes import ASCUA, INT4, Server, complete, random_tokens, running, spread

SERVE = [*ASCUA, "serve", *INT4, "--max-running", "8"]
TURNS, ROUNDS = 6, 8
STREAMS, PROMPT, REPLY = 4, 128, 66


def first_token(folder: str) -> None:
    """Two conversations take turns in a pool that holds one. The disk is read by a server that did not write it."""
    serve = [*SERVE, "--kv-tokens", str(HISTORY + 2 * PAGE_SIZE), "--disk-cache", folder]
    histories = [random_tokens(HISTORY) for _ in range(2)]

    def turn(server: Server, number: int) -> float:
        drop_from_memory(Path(folder))
        return complete(server, histories[number % 2] + random_tokens(NEW_TOKENS), 1).times[0]

    def report(server: Server, tier: str) -> None:
        times = [turn(server, number) for number in range(TURNS)]
        tokens = server.metric(f'ascua:tier_loaded_tokens_total{{tier="{tier}"}}') / TURNS
        ratio = statistics.median(cold) / statistics.median(times)
        print(f"From the {tier} tier: {spread(times)}, which is {ratio:.1f} times sooner; {tokens:.0f} tokens loaded")

    print(f"Seconds to the first token, for {HISTORY} tokens of history and {NEW_TOKENS} new ones")
    with running([*serve, "--host-cache-gb", "1"]) as (server,):
        print("Computed:", spread(cold := [turn(server, number) for number in range(2)]))
        report(server, "host")
    with running(serve) as (server,):
        report(server, "disk")


def drop_from_memory(folder: Path) -> None:
    os.sync()
    for path in folder.glob("*/*.kv"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def saving(folder: str) -> None:
    """Two servers take turns at the same requests. Their pools are so small that every page is soon evicted."""
    serve = [*SERVE, "--kv-tokens", str(STREAMS * (PROMPT + REPLY + 2 * PAGE_SIZE))]
    with running(serve, [*serve, "--host-cache-gb", "1", "--disk-cache", folder]) as (plain, tiered):
        costs = []
        for number in range(1 + ROUNDS):
            prompts = [random_tokens(PROMPT) for _ in range(STREAMS)]
            seconds = {server: batch_seconds(server, prompts) for server in (plain, tiered)[:: (-1) ** number]}
            costs.append(100 * (seconds[tiered] / seconds[plain] - 1))
        saved = tiered.metric('ascua:tier_saved_tokens_total{tier="disk"}')
    print(f"Saving {saved:.0f} tokens to memory and disk made streams longer by {spread(costs[1:])} %")


def batch_seconds(server: Server, prompts: list[list[int]]) -> float:
    with ThreadPoolExecutor(len(prompts)) as threads:
        return max(threads.map(lambda prompt: complete(server, prompt, REPLY).times[-1], prompts))


if __name__ == "__main__":
    parts = {"first-token": first_token, "saving": saving}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts.get(name, lambda _: sys.exit(__doc__))(scratch)
