"""The table and the plot."""

import math
from pathlib import Path

from matplotlib.figure import Figure

from ..support.tables import print_table
from .level import Level, Spread

PERCENTILES = ("p50", "p95", "p99")
BUSY_CLIENT = 0.8
MOST_REASONS = 3


def print_levels(title: str, levels: list[Level]) -> None:
    headings = ["Clients", "Done", "Tokens\nin/out", "Cached", "Output\ntokens/s", "Requests\n/s"]
    headings += [f"{name}, ms\n{'/'.join(PERCENTILES)}" for name in ("First token", "Between tokens")]
    print_table(title, [*headings, "Longest\npause, ms"], map(_cells, levels))
    for level in levels:
        for note in _notes(level):
            print(f"At {level.concurrency}: {note}")


def _cells(level: Level) -> tuple:
    done = level.requests - sum(level.failures.values())
    return (
        level.concurrency,
        f"{done}/{level.requests}",
        f"{level.prompt_tokens / done:.0f}/{level.output_tokens / done:.0f}" if done else "-",
        "-" if level.cached_tokens is None else f"{level.cached_tokens / level.prompt_tokens:.0%}",
        _number(level.output_tokens_per_second),
        f"{level.requests_per_second:.2f}",
        _percentiles(level.first_token_ms),
        _percentiles(level.between_tokens_ms),
        _number(level.between_events_ms.max) if level.between_events_ms else "-",
    )


def _percentiles(spread: Spread | None) -> str:
    return " / ".join(_number(getattr(spread, name)) for name in PERCENTILES) if spread else "-"


def _number(value: float) -> str:
    return f"{value:,.{1 if value < 100 else 0}f}"


def _notes(level: Level) -> list[str]:
    notes = [f"{count} failed: {reason}" for reason, count in level.failures.items()]
    if len(notes) > MOST_REASONS:
        notes[MOST_REASONS:] = ["more failed for other reasons, which the JSON lists"]
    if level.best_cached_tokens is not None and level.prompt_tokens:
        best = f"a cache without limit could serve {level.best_cached_tokens / level.prompt_tokens:.1%}"
        hits = "not reported" if level.cached_tokens is None else f"{level.cached_tokens / level.prompt_tokens:.1%}"
        notes.append(f"the cache's hit rate was {hits}; {best}")
    if level.tokens_per_step:
        notes.append(f"{level.tokens_per_step:.2f} tokens per step with drafts, by the server's metrics")
    if level.short_replies:
        notes.append(f"{level.short_replies} of the replies had fewer tokens than were asked for")
    if level.client_cpu > BUSY_CLIENT:
        notes.append(f"the clients took {level.client_cpu:.0%} of a core, so they may be the limit, not the server")
    return notes


def plot_levels(title: str, levels: list[Level], path: Path) -> None:
    levels = sorted(levels, key=lambda level: level.concurrency)
    clients = [level.concurrency for level in levels]
    figure = Figure((13, 4.2), layout="constrained")
    throughput, first, between = figure.subplots(1, 3)
    throughput.plot(clients, [level.output_tokens_per_second for level in levels], "o-")
    for level in levels:
        if failed := sum(level.failures.values()):
            point = level.concurrency, level.output_tokens_per_second
            throughput.annotate(f"{failed} failed", point, (0, 7), textcoords="offset points", color="red", ha="center")
    for name in PERCENTILES:
        first.plot(clients, [getattr(level.first_token_ms, name, math.nan) for level in levels], "o-", label=name)
        between.plot(clients, [getattr(level.between_tokens_ms, name, math.nan) for level in levels], "o-", label=name)
    for axes, label in {throughput: "Output tokens/s", first: "First token, ms", between: "Between tokens, ms"}.items():
        axes.set(title=label, xlabel="clients", xscale="log", xlim=(clients[0] / 1.3, clients[-1] * 1.3))
        axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
        axes.set_xticks(clients, map(str, clients))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    first.legend()
    between.legend()
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, dpi=120)
