"""One stream of Granite from Ascua and from llama.cpp, side by side over HTTP, with Ascua's memory and start time.

    python -m ascua.bench.llama_cpp --llama-server PATH --gguf PATH [-- flags for `ascua serve`]

Linux only. Both servers stay up and take turns, so that a noisy machine slows both alike.
"""

import argparse
import re
from pathlib import Path

from .processes import ASCUA, INT4, Server, complete, cores, running, spread

POOL_TOKENS = "4096"
PROMPT = "Here is a long and detailed history of the lighthouse, from its building to the present day."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-server", required=True, help="llama.cpp's server, built for this CPU")
    parser.add_argument("--gguf", required=True, help="the same model in Q4_0")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("flags", nargs="*", default=INT4, help=f"default: {' '.join(INT4)}")
    arguments = parser.parse_args()

    threads = str(len(cores()))  # what XLA uses
    ascua = [*ASCUA, "serve", "--kv-tokens", POOL_TOKENS, *arguments.flags]
    llama = [arguments.llama_server, "-m", arguments.gguf, "-c", POOL_TOKENS, "-t", threads, "-np", "1"]
    with running(ascua):
        pass  # fills the caches, so that the next is a second start
    with running(ascua) as (ours,), running(llama, ready_path="/health") as (theirs,):
        turns = [[decode_speed(each, arguments.tokens) for each in (ours, theirs)] for _ in range(1 + arguments.rounds)]
        resident, peak = (memory_bytes(ours.pid, field) / 1e9 for field in ("VmRSS", "VmHWM"))

    speeds = turns[1:]
    print(
        f"ascua serve {' '.join(arguments.flags)}: {threads} threads, {arguments.rounds} rounds of {arguments.tokens}"
    )
    print("Ascua, tokens/s     ", spread([our for our, _ in speeds]))
    print("llama.cpp, tokens/s ", spread([their for _, their in speeds]))
    print("Ratio, by round     ", spread([our / their for our, their in speeds]))
    print(f"Ascua's memory       {resident:.2f} GB resident, {peak:.2f} GB at its peak (both processes)")
    print(f"Ascua's second start {ours.start_seconds:.1f} s")


def decode_speed(server: Server, tokens: int) -> float:
    """Tokens per second, from the first token's arrival to the last's."""
    timed = complete(server, PROMPT, tokens)
    return (timed.usage["completion_tokens"] - 1) / (timed.times[-1] - timed.times[0])


def memory_bytes(pid: int, field: str) -> int:
    """Summed over a process and its descendants."""
    (kilobytes,) = re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    children = [
        int(child) for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()
    ]
    return 1024 * int(kilobytes) + sum(memory_bytes(child, field) for child in children)


if __name__ == "__main__":
    main()
