"""Draws the frontier, and where the best layout of each kind spends its time."""

from collections import Counter
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ...server.engine.planner.costs import PARTS
from .search import DEFAULT
from .search_text import SPEED, THROUGHPUT, Json, describe_servers, describe_workload

FORMATS = (".png", ".svg", ".pdf")
MARKERS = "osD^vP"


def check_path(path: Path) -> None:
    if path.suffix.lower() not in FORMATS or not path.parent.is_dir():
        raise ValueError(f"--plot must be a file that ends in {' or '.join(FORMATS)}, in a folder that exists: {path}")


def plot_search(plan: Json, path: Path) -> None:
    if not (search := plan["search"]) or not search["frontier"]:
        raise ValueError(f"there is no frontier to plot: {search['why_none'] if search else 'it only prefills'}")
    figure = Figure((12, 6), layout="constrained")
    frontier, costs = figure.subplots(1, 2, width_ratios=(3, 2))
    _plot_frontier(frontier, search)
    _plot_costs(costs, [each for each in search["layouts"] if each["best"]])
    title = f"{plan['model']} on {plan['gpus']} x {plan['gpu'].upper()}, {describe_workload(plan['workload'])}"
    figure.suptitle(f"{title}. ESTIMATES, not measurements", parse_math=False)
    figure.savefig(path, dpi=90)


def _plot_frontier(axes: Axes, search: Json) -> None:
    for each in search["layouts"]:
        style = "k:" if each["kind"] == DEFAULT else "-"
        axes.plot(*np.transpose(each["frontier"]), style, linewidth=1.3, label=each["kind"])
    # The layouts that are named are those that stand out most from their neighbours on the frontier.
    points, worth = search["frontier"], Counter[str]()
    names, places = list(map(describe_servers, points)), np.array([(each[SPEED], each[THROUGHPUT]) for each in points])
    speeds, rates = abs(np.diff(np.log(places), axis=0)).T
    for name, lead in zip(names, np.minimum([*speeds, np.inf], [np.inf, *rates]), strict=True):
        worth[name] += lead
    for (name, _), marker in zip(worth.most_common(), MARKERS, strict=False):
        own = places[np.equal(names, name)].T
        axes.plot(*own, marker, color="black", markerfacecolor="none", markersize=5, label=name)
    if best := search["best"]:
        axes.plot(best[SPEED], best[THROUGHPUT], "*", color="red", markersize=15, label=describe_servers(best))
    if search["max_tpot_ms"]:
        axes.axvline(1000 / search["max_tpot_ms"], color="red", linewidth=0.8, linestyle="--", label="the target")
    if published := [(each["published"][SPEED], each["published"][THROUGHPUT]) for each in search["published"]]:
        axes.plot(*np.transpose(published), "x", color="magenta", markersize=9, label="published, of another server")
    axes.set(xlabel="tokens/s per user", ylabel="output tokens/s per GPU", xlim=(0, None), ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend(fontsize="x-small", loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=2)


def _plot_costs(axes: Axes, layouts: list[Json]) -> None:
    names, left = [each["kind"] for each in layouts], np.zeros(len(layouts))
    for part in (*PARTS, "idle"):
        widths = 1000 * np.array([each["best"]["gpu_seconds_per_token"].get(part, 0) for each in layouts])
        if widths.sum() > left.sum() / 1000:
            axes.barh(names, widths, left=left, label=part, color="lightgrey" if part == "idle" else None)
            left += widths
    axes.set(xlabel="GPU ms per output token, for each kind's best")
    axes.invert_yaxis()
    if layouts:
        axes.legend(fontsize="x-small", loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=3)
