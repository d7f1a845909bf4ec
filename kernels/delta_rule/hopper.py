"""The delta rule for Hopper. One launch takes the short runs; a step with many rows has two more for the long ones."""

import jax
import jax.numpy as jnp

from .. import mosaic
from ..mosaic import Interpret
from . import WIDTH, Advance, DeltaHeads, Rows, Runs, gathering, portable
from .chunked import CHUNK
from .hopper_prepare import Spans, prepare_chunks
from .hopper_recurrent import advance_by_rows
from .hopper_scan import advance_by_chunks
from .schedule import LEGS, Schedule, chunks_in_legs, edges

SHORT_RUN = 64  # rows; drafts and their replay never make more
# Up to so many rows, and two for each run to replay, all runs count as short. So a decode step is one launch.
SHORT_STEP = 320
LONG_RUNS = 16  # a step has room for this many, however their stops fall


def delta_rule(
    runs: Runs,
    rows: int,
    heads: DeltaHeads,
    *,
    interpret: Interpret = None,
    sms: int = mosaic.SMS,
    short_step: int | None = None,
) -> Advance:
    room = rows // CHUNK + LEGS * min(LONG_RUNS, len(runs.sources), rows // (SHORT_RUN + 1))  # for so many chunks
    short_step = SHORT_STEP + 2 * len(runs.sources) if short_step is None else short_step
    is_long, long = plan_chunks(runs, room) if rows > max(short_step, SHORT_RUN) else (False, None)
    short = Schedule.of(runs, jnp.logical_not(is_long))

    @gathering
    def advance(inputs: Rows, states: jax.Array, layer: jax.Array) -> tuple[jax.Array, jax.Array]:
        if states.shape[-1] != WIDTH:
            return portable.delta_rule(runs, rows, heads)(*inputs, states, layer)
        inputs, ref = inputs.widened(WIDTH), jax.new_ref(states)
        shared = ref, layer.reshape(1), heads.dim**-0.5, interpret, sms
        out = advance_by_rows(short, inputs, *shared)
        if long:
            schedule, spans = long
            out = advance_by_chunks(schedule, spans, prepare_chunks(spans, inputs, interpret, sms), out, *shared)
        return out[..., : heads.dim], jax.freeze(ref)

    return advance


def plan_chunks(runs: Runs, room: int) -> tuple[jax.Array, tuple[Schedule, Spans]]:
    """Which runs go by chunks, and how. The longest do, while their chunks fit; any that are left over go by rows."""
    lengths, numbers = jnp.diff(runs.starts), jnp.arange(len(runs.sources))
    is_ahead = (lengths > lengths[:, None]) | ((lengths == lengths[:, None]) & (numbers <= numbers[:, None]))
    needed = jnp.sum(is_ahead * chunks_in_legs(edges(runs), CHUNK).sum(axis=1), axis=1)
    is_long = (lengths > SHORT_RUN) & (needed <= room)
    return is_long, _cut(Schedule.of(runs, is_long), room)


def _cut(schedule: Schedule, room: int) -> tuple[Schedule, Spans]:
    """The schedule with edges that count chunks, and those chunks' rows."""
    counts = chunks_in_legs(schedule.edges, CHUNK)
    ends = jnp.cumsum(counts).reshape(counts.shape)
    starts, chunks = ends - counts, jnp.arange(room)
    run, leg = jnp.divmod(jnp.sum(ends.ravel() <= chunks[:, None], axis=1), LEGS)
    firsts = schedule.edges[run, leg] + (chunks - starts[run, leg]) * CHUNK
    spans = Spans(ends[-1, -1:], firsts, jnp.minimum(firsts + CHUNK, schedule.edges[run, leg + 1]))
    return schedule._replace(edges=jnp.concatenate([starts[:, :1], ends], axis=1)), spans
