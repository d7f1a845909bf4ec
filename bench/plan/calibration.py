"""Replaces assumed costs with those that fit the times in reports of `ascua check` and `ascua sweep`."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...server.engine.planner.costs import MEANINGS, Costs
from ..support.files import read_text

Json = dict[str, Any]

NOISE, DOUBT = 0.05, 1.5  # standard deviations of logarithms: of one time, and of an assumed cost
LOOSEST = 0.25  # likewise, of a cost that counts as measured
ROUNDS = 50
# Of `ascua check`'s cases by name: the kind of kernel that the planner takes them for, and their launches.
CASES = {r"matmul ": ("matmul", 1), r"(paged|latent|expanded) ": ("attention", 2), r"sparse .*decode": ("attention", 2)}
IDLE_CASE = r"(choose|sort) .* 64 tokens"  # which is a launch with next to no work


class Timed(NamedTuple):
    report: Path
    seconds: float
    by_cost: dict[str, float]  # the estimate, with the assumed costs


def calibrate(paths: Sequence[Path]) -> tuple[Costs, Json]:
    """Also says which costs it replaced, and how well the estimates then fit."""
    reports = {path: _read(path) for path in paths}
    timed, assumed = [each for _, own in reports.values() for each in own], vars(Costs())
    terms = np.array([[each.by_cost.get(cost, 0) for cost in assumed] for each in timed])
    seconds = np.array([each.seconds for each in timed])
    factors, spreads = _fit(terms, seconds)
    replaced = [
        {
            "cost": cost,
            "meaning": MEANINGS[cost],
            "assumed": value,
            "measured": value / factors[index] if cost.endswith("_share") else value * factors[index],
            "uncertainty": spreads[index],
            "reports": list(dict.fromkeys(str(each.report) for each in timed if each.by_cost.get(cost))),
        }
        for index, (cost, value) in enumerate(assumed.items())
        if index in spreads
    ]
    before, after = (float(np.median(abs(terms @ each / seconds - 1))) for each in (np.ones(len(assumed)), factors))
    return replace(Costs(), **{each["cost"]: float(each["measured"]) for each in replaced}), {
        "devices": sorted({device for device, _ in reports.values()}),
        "times": len(timed),
        "replaced": replaced,
        "still_assumed": [cost for index, cost in enumerate(assumed) if index not in spreads],
        "median_error_before": before,
        "median_error_after": after,
    }


def _fit(terms: np.ndarray, seconds: np.ndarray) -> tuple[np.ndarray, dict[int, float]]:
    """A factor for each column's time, and the spread of those that were fitted.

    It is least squares of logarithms. While the times cannot tell some costs apart, the loosest stays as assumed.
    """
    free = np.flatnonzero(terms.any(axis=0)).tolist()
    while free:
        logs, covariance = np.zeros(terms.shape[1]), np.eye(len(free))
        for _ in range(ROUNDS):  # of Gauss-Newton
            parts = terms * np.exp(logs)
            slopes, errors = parts[:, free] / parts.sum(axis=1, keepdims=True), np.log(seconds / parts.sum(axis=1))
            covariance = np.linalg.inv(slopes.T @ slopes / NOISE**2 + np.eye(len(free)) / DOUBT**2)
            logs[free] += np.clip(covariance @ (slopes.T @ errors / NOISE**2 - logs[free] / DOUBT**2), -0.5, 0.5)
        if (spreads := np.sqrt(covariance.diagonal())).max() <= LOOSEST:
            return np.exp(logs), dict(zip(free, spreads.tolist(), strict=True))
        del free[spreads.argmax()]
    return np.ones(terms.shape[1]), {}


def _read(path: Path) -> tuple[str, list[Timed]]:
    """Its device, and its times. A sweep's folder stands for the report in it."""
    path = path / "sweep.json" if path.is_dir() else path
    text = read_text(path)
    try:
        report = json.loads(text.removeprefix("\ufeff"))
        device = str(report["device"])
        pairs = list(_of_check(report["cases"]) if "cases" in report else _of_sweep(report["rows"]))
        timed = [Timed(path, _positive(s), {cost: _positive(own[cost]) for cost in own}) for s, own in pairs]
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"{path} is not a report of `ascua check` or `ascua sweep` ({error!r:.100})") from None
    if device == "cpu":
        raise ValueError(f"{path} was measured on a CPU, whose times say nothing of a GPU's costs")
    if not timed or not all(each.by_cost and each.by_cost.keys() <= MEANINGS.keys() for each in timed):
        raise ValueError(
            f"{path} has no time to calibrate with. That takes a kernel case that passed on a GPU that `ascua plan` "
            "knows, or a row of this release's sweep with no skew"
        )
    return device, timed


def _of_check(cases: Json) -> Iterator[tuple[float, dict[str, float]]]:
    costs = Costs()
    for name, case in cases.items():
        if case["status"] != "passed" or "limit_seconds" not in case:
            continue
        if re.fullmatch(IDLE_CASE, name):
            yield case["seconds"], {"pallas_seconds": costs.pallas_seconds}
        for kind, launches in (each for pattern, each in CASES.items() if re.match(pattern, name)):
            share = f"{kind}_memory_share" if case["bound"] == "memory" else f"{kind}_flops_share"
            if share != "matmul_flops_share" or " fp8 " not in name:  # whose limit may count a product as half
                work = case["limit_seconds"] / getattr(costs, share)
                yield case["seconds"], {"pallas_seconds": launches * costs.pallas_seconds, share: work}


def _of_sweep(rows: list[Json]) -> Iterator[tuple[float, dict[str, float]]]:
    """The estimates suppose even routing."""
    for row in rows:
        if (estimate := row.get("estimate")) and row["agrees"] and not row["skew"]:
            yield row["step_ms"] / 1000, estimate["by_cost"]
            yield row["batch"] * row["context"] / row["prefill_tokens_per_second"], estimate["prefill_by_cost"]


def _positive(value: float) -> float:
    if not 0 < value < 1e6:
        raise ValueError(f"{value} is no time in seconds")
    return value
