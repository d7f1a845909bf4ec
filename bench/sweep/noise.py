"""What repeats say of a row: its median, its spread, and the rows that it cannot be told from."""

import statistics

import numpy as np
from scipy.stats import ttest_ind_from_stats

from .study import Json

RATES = {"decode": "decode_tokens_per_second", "prefill": "prefill_tokens_per_second"}
TIMED = (*RATES.values(), "step_ms")
SIGNIFICANCE = 0.05


def summarise(rows: list[Json]) -> None:
    """Sets each row's figures from its samples."""
    for row in rows:
        samples = row["samples"]
        row |= {name: statistics.median(samples[name]) for name in TIMED}
        row["spread"] = {name: _spread(samples[name]) for name in TIMED}
        row["within_noise_of"] = {
            phase: [at for at in rivals(row, rows) if not differ(samples[name], rows[at]["samples"][name])]
            for phase, name in RATES.items()
        }


def rivals(row: Json, rows: list[Json]) -> list[int]:
    """The places of the others that did the same work."""
    work = [(each["skew"], each["context"], each["batch"]) for each in (row, *rows)]
    return [at for at, other in enumerate(rows) if other is not row and work[1 + at] == work[0]]


def differ(ones: list[float], others: list[float]) -> bool:
    """By Welch's test, on logarithms as noise is in proportion. One sample shows nothing."""
    if min(len(ones), len(others)) < 2:
        return False
    moments = [each for logs in map(np.log, (ones, others)) for each in (logs.mean(), logs.std(ddof=1), len(logs))]
    return bool(ttest_ind_from_stats(*moments, equal_var=False).pvalue < SIGNIFICANCE)


def _spread(samples: list[float]) -> float | None:
    return (max(samples) - min(samples)) / statistics.median(samples) if len(samples) > 1 else None
