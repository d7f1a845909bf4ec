"""Granite from Ascua and from llama.cpp, side by side over HTTP, and how far each is from the float32 model.

    python -m ascua.bench.llama_cpp --bin FOLDER --gguf PATH --text PATH [CASE ...] [--flags "FLAGS OF ascua serve"]

Linux only. The servers stay up and take turns, so that a noisy machine slows both alike.
"""

import argparse
import itertools
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from ..checkpoints.folder import find_model
from ..cli import parse_arguments
from ..server.chat.prompts import Prompter
from ..server.engine.options import DEFAULT_MODEL
from ..server.flags.engine import options_of
from .accuracy.data import Example, Passage
from .accuracy.run import Comparison
from .support.processes import ASCUA, INT4, Server, complete, cores, decode_rate, running, spread
from .support.tables import print_table

STREAMS, SHORT, LONG, WINDOW = 16, 64, 8000, 512
POOL_TOKENS = str(LONG + WINDOW)
CASES = ("one", "sixteen", "prefill", "long", "divergence")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=CASES, help="default: all")
    parser.add_argument("--bin", type=Path, required=True, help="has llama-server and llama-perplexity, built here")
    parser.add_argument("--gguf", required=True, help="the same model in Q4_0")
    parser.add_argument("--text", type=Path, required=True, help="prose for the prompts, so that routing is natural")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens, for the divergence")
    parser.add_argument("--flags", type=shlex.split, default=INT4, help=f"default: {' '.join(INT4)}")
    parser.add_argument("--llama-flags", type=shlex.split, default=[])
    arguments = parser.parse_args()

    cases = arguments.cases or CASES
    llama = ["-m", arguments.gguf, "-t", str(len(cores())), *arguments.llama_flags]  # XLA uses every core too
    prompter = Prompter(find_model(DEFAULT_MODEL))
    if timed := [case for case in cases if case != "divergence"]:
        tokens = itertools.cycle(prompter.tokenizer.encode(arguments.text.read_text()))
        race(timed, tokens, arguments.rounds, arguments.flags, [str(arguments.bin / "llama-server"), *llama])
    if "divergence" in cases:
        sample = ["-f", str(arguments.text), "-c", str(WINDOW), "--chunks", str(arguments.windows)]
        diverge(prompter, arguments.flags, [str(arguments.bin / "llama-perplexity"), *llama, *sample])


def race(cases: list[str], tokens: Iterator[int], rounds: int, flags: list[str], llama: list[str]) -> None:
    def prompts(count: int, length: int) -> list[list[int]]:
        return [list(itertools.islice(tokens, length)) for _ in range(count)]

    long = prompts(1, LONG)  # both servers find it in their caches after the first round
    trials: dict[str, tuple[Callable[[], list[list[int]]], Callable[[Server, list[list[int]]], float]]] = {
        "one": (lambda: prompts(1, SHORT), lambda server, given: decode_rate(server, given, 128)),
        "sixteen": (lambda: prompts(STREAMS, SHORT), lambda server, given: decode_rate(server, given, 48)),
        "prefill": (lambda: prompts(1, WINDOW), lambda server, given: WINDOW / complete(server, given[0], 1).times[0]),
        "long": (lambda: long, lambda server, given: decode_rate(server, given, 64)),
    }
    ascua, rows = [*ASCUA, "serve", "--kv-tokens", POOL_TOKENS, *flags], []
    with running(ascua) as (ours,):
        for case in cases:
            slots, (make_prompts, measure) = STREAMS if case == "sixteen" else 1, trials[case]
            with running([*llama, "-c", POOL_TOKENS, "-np", str(slots)], ready_path="/health") as (theirs,):
                turns = (make_prompts() for _ in range(1 + rounds))
                speeds = np.array([[measure(each, given) for each in (ours, theirs)] for given in turns])[1:]
            rows.append([case, *(spread(list(column)) for column in [*speeds.T, speeds[:, 0] / speeds[:, 1]])])
        peak = memory_bytes(ours.pid, "VmHWM")
    print_table(f"Tokens/s in {rounds} rounds, with {' '.join(flags)}", ["Case", "Ascua", "llama.cpp", "Ratio"], rows)
    print(f"Ascua started in {ours.start_seconds:.0f} s, and its two processes peaked at {peak / 1e9:.2f} GB")


def diverge(prompter: Prompter, flags: list[str], perplexity: list[str]) -> None:
    """llama.cpp saves its log-probabilities, which then meet the same baseline and arithmetic as ours."""
    with tempfile.NamedTemporaryFile() as saved:
        subprocess.run([*perplexity, "--kl-divergence-base", saved.name], check=True, capture_output=True)
        length, vocab, count = np.fromfile(saved.name, np.int32, 3, offset=8).tolist()
        windows = np.fromfile(saved.name, np.int32, count * length, offset=20).reshape(count, length)
        row = np.dtype([("step", np.float32), ("least", np.float32), ("steps", np.uint16, (vocab + vocab % 2,))])
        theirs = np.memmap(saved.name, row, "r", offset=20 + windows.nbytes)
    half = length // 2 + 1  # the tokens that it does not score
    examples = [Example(Passage(window[:half], window[half:])) for window in windows.tolist()]
    comparison = Comparison(DEFAULT_MODEL, find_model(DEFAULT_MODEL), prompter, examples, kept=vocab)
    _, ours = comparison.rows([options_of(parse_arguments(["serve", *flags]))])
    logprobs = (each["least"] + each["step"] * each["steps"][:vocab] for each in theirs)
    divergence, agreement = np.mean([comparison.baseline.compare(*each) for each in enumerate(logprobs)], axis=0)
    rows = [("Ascua", ours["kl_mean"], ours["top1_agreement"]), ("llama.cpp", divergence, agreement)]
    cells = [(name, f"{mean:.4f}", f"{same:.1%}") for name, mean, same in rows]
    print_table(f"Against float32, on {len(theirs):,} tokens", ["", "Mean KL", "Same top token"], cells)


def memory_bytes(pid: int, field: str) -> int:
    """Summed over a process and its descendants."""
    (kilobytes,) = re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    children = [
        int(child) for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()
    ]
    return 1024 * int(kilobytes) + sum(memory_bytes(child, field) for child in children)


if __name__ == "__main__":
    main()
