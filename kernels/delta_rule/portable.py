"""The delta rule for any GPU, by chunks. A turn takes many short runs whole, or several chunks of one long run."""

import jax
import jax.numpy as jnp

from ..turns import FEW_ROWS
from . import Advance, DeltaHeads, Rows, Runs, gathering
from .chunked import CHUNK, Turn, advance_runs
from .schedule import LEGS, Schedule

TURN_STATES, TURN_CHUNKS = 512, 128  # each counted once for every head; they bound a turn's memory


def delta_rule(runs: Runs, rows: int, heads: DeltaHeads) -> Advance:
    is_long = jnp.diff(runs.starts) > FEW_ROWS
    together = max(min(len(is_long), rows, TURN_STATES // heads.count), 1)
    parts = [(Schedule.of(runs, ~is_long), Turn(together, LEGS, min(rows, FEW_ROWS), is_enough=True))]
    if rows > FEW_ROWS:
        chunks = max(min(rows // CHUNK + LEGS, TURN_CHUNKS // heads.count), 1)
        parts.append((Schedule.of(runs, is_long), Turn(1, chunks, CHUNK)))

    @gathering
    def advance(inputs: Rows, states: jax.Array, layer: jax.Array) -> tuple[jax.Array, jax.Array]:
        out = jnp.zeros_like(inputs.values)
        for schedule, turn in parts:
            out, states = advance_runs(schedule, turn, inputs, out, states, layer)
        return out, states

    return advance
