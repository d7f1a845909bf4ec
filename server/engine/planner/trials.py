"""The estimate that stands beside a timed row of `ascua sweep`, and that `ascua plan --calibrate` compares it with."""

import math
from typing import Any

from .costs import Times
from .machine import Machine
from .meshes import Candidate
from .pace import Pace
from .roofline import Rows


def estimate_trial(
    chosen: Candidate, machine: Machine, streams: int, context: int, drafts: float = 0
) -> dict[str, Any]:
    """So many prompts of `context` tokens come together, and then decode. Each verifies `drafts` in a step."""
    pace, limits = Pace(chosen.decoder, machine), chosen.footprint.limits
    step = pace.drafting(streams, context, drafts, limits.head_drafts)
    chunks = math.ceil(math.ceil(streams / limits.ranks) * context / limits.step_tokens)
    tokens = math.ceil(streams / limits.ranks) * context / chunks  # of the busiest rank, in each
    own = max(tokens / context, 1)
    prompts = Rows(streams * context / chunks / (tokens / own), own, tokens / own, context / 2)
    passing = pace.model.times(prompts) + pace.head(prompts, 0)
    prefill = passing * (pace.in_a_row(passing, chunks) / passing.total)
    return {
        "step_ms": 1000 * float(step.total),
        "decode_tokens_per_second": streams / float(step.total),
        "prefill_tokens_per_second": streams * context / float(prefill.total),
        "breakdown": step.by_part(),
        "binds": step.binds(),
        "by_cost": _by_cost(step),
        "prefill_by_cost": _by_cost(prefill),
    }


def _by_cost(times: Times) -> dict[str, float]:
    return {cost: float(seconds) for cost, seconds in times.by_cost().items() if seconds}
