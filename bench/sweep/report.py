"""A sweep's table and plots."""

import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ...server.engine.options import PRECISIONS
from ...server.heat_map import heat_map
from ..support.tables import print_table
from .noise import RATES, rivals
from .record import Record
from .study import NONE, Json

LEGEND = (
    "Rates are medians of {repeats}, ± half of their range. Each is set against the best that did the same work:\n"
    "(noise) marks a difference that the repeats do not show to be real."
)


def write_report(record: Record, folder: Path) -> None:
    rows, strategies = record.rows, _strategies(record)
    cells = [{"Row": at} | _names(row, strategies) | _figures(row, rows) for at, row in enumerate(rows)]
    print_table("Measured on these devices", list(cells[0]), ([*each.values()] for each in cells))
    repeats = record.study.grid.repeats
    print(
        LEGEND.format(repeats=repeats)
        if repeats > 1
        else "One timing cannot tell a difference from noise: see --repeats"
    )
    for (names, reason), count in Counter(
        (_label(each, strategies), each["reason"]) for each in record.skipped
    ).items():
        print(f"Skipped {count} of {names}: {reason}")
    _plot(rows, strategies).savefig(folder / "sweep.png", dpi=120)
    names = ["sweep.json", "sweep.png", *_write_heat_maps(rows, folder)]
    print(f"\nWrote {', '.join(names)} in {folder}")


def _write_heat_maps(rows: list[Json], folder: Path) -> Iterator[str]:
    """Strategies do not change which experts are chosen, so each skew has one, of its largest row."""
    for skew in dict.fromkeys(row["skew"] for row in rows if row["load"]):
        own = (at for at, row in enumerate(rows) if row["skew"] == skew)
        row = rows[at := max(own, key=lambda at: rows[at]["batch"] * rows[at]["context"])]
        load, title = np.add(row["load"], row["prefill_load"]).tolist(), f"Rows for each expert, at skew {skew:g}"
        (folder / f"load-{at}.svg").write_text(heat_map(load, title), "utf-8")
        yield f"load-{at}.svg"


def _strategies(record: Record) -> list[str]:
    """The options, other than the mesh and precisions, that were given or that the planner varied."""
    given = {name for name, values in record.study.variants.items() if values.keys() - {NONE, "auto"}}
    shown = (name for name in record.study.variants if name in given or len({row[name] for row in record.rows}) > 1)
    return [name for name in shown if name not in ("mesh", *PRECISIONS)]


def _precision(row: Json) -> str:
    return "/".join(row[name] for name in PRECISIONS)


def _label(row: Json, strategies: list[str]) -> str:
    words = row["mesh"], *(row[name] for name in strategies), _precision(row)
    return f"{' '.join(map(str, words))} skew {row['skew']:g} context {row['context']}"


def _names(row: Json, strategies: list[str]) -> Json:
    names = {"Mesh": row["mesh"]} | {
        name.removeprefix("expert_").replace("_", " ").capitalize(): row[name] for name in strategies
    }
    return names | {
        "Experts/dense/KV": _precision(row),
        "Skew": row["skew"],
        "Context": row["context"],
        "Batch": row["batch"],
    }


def _figures(row: Json, rows: list[Json]) -> Json:
    estimate = row["estimate"]
    cells = {"Step ms": f"{row['step_ms']:.1f}", f"{estimate['gpu'].upper()} estimate": f"{estimate['step_ms']:.1f}"}
    cells |= {f"{phase.capitalize()} tokens/s": _rate(row, rows, phase) for phase in RATES}
    cells["Imbalance"] = f"{row['imbalance']:.2f}" if row["imbalance"] else "-"
    gap = "not finite" if row["mean_gap"] is None else f"{row['mean_gap']:.1e}"
    cells["Mean logprob gap"] = gap + " DISAGREES" * (not row["agrees"])
    if any(each["drafts_per_step"] for each in rows):
        cells |= {"Drafts a step": f"{row['drafts_per_step']:.2f}", "Tokens a step": f"{row['tokens_per_step']:.2f}"}
    return cells


def _rate(row: Json, rows: list[Json], phase: str) -> str:
    name = RATES[phase]
    text = f"{row[name]:,.0f}" + ("" if (spread := row["spread"][name]) is None else f" ±{spread / 2:.0%}")
    best = max((at for at in rivals(row, rows) if rows[at]["agrees"]), key=lambda at: rows[at][name], default=None)
    if best is None or not row["agrees"]:
        return text
    verdict = "best" if row[name] >= rows[best][name] else f"{row[name] / rows[best][name] - 1:+.0%}"
    return f"{text}, {verdict}" + " (noise)" * (spread is not None and best in row["within_noise_of"][phase])


def _plot(rows: list[Json], strategies: list[str]) -> Figure:
    figure = Figure((15, 4.5), layout="constrained")
    *timed, load = figure.subplots(1, 3)
    for label, group in itertools.groupby(rows, lambda row: _label(row, strategies)):
        case = sorted(group, key=lambda row: row["batch"])
        for axes, name in zip(timed, RATES.values(), strict=True):
            medians = np.array([row[name] for row in case])
            ends = [[end(row["samples"][name]) for row in case] for end in (min, max)]
            axes.errorbar([row["batch"] for row in case], medians, abs(ends - medians), fmt="o-", capsize=3)
        load.plot(case[-1]["expert_rows"], "o-", label=label.replace("$", r"\$"))
    for axes, phase in zip(timed, RATES, strict=True):
        axes.set(xlabel="batch", ylabel=f"{phase} tokens/s", ylim=(0, None))
    load.set(xlabel="device", ylabel="expert rows, at the largest batch", ylim=(0, None))
    for axes in (*timed, load):
        axes.xaxis.get_major_locator().set_params(integer=True)
    figure.legend(loc="outside right upper", fontsize="small")
    return figure
