"""Which rows a step's recurrent layers run, and where their state comes from and goes. It is made once a step.

State lags, so that no rejected draft enters it. A sequence's rows are sure, and then tentative. The inputs of the
tentative ones go to its slot's log, and the next step first replays those that were accepted. So a sequence's run is

    folded            first                sure            context
      | from the log    | new, and folded in | new, and logged |

E is the rows of all runs. A layer joins its inputs in one array, which runs and convolutions index: each sequence's
history (what its state holds for the convolutions), then the rows from the logs, then the new ones.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..kernels.backend import Kernels
from ..kernels.batch import Batch, StateBatch
from ..kernels.delta_rule import Advance, DeltaHeads, Runs

Index = tuple[jax.Array, jax.Array]  # slots, and rows of their logs


class States(NamedTuple):
    """[layers, states, heads, ...] each. A state is a request's working one, or a snapshot."""

    matrices: jax.Array  # [values, keys] in float32
    history: jax.Array  # [taps - 1, 3, dim]: the last inputs of the convolutions of queries, keys and values


@dataclass(frozen=True)
class Recurrence:
    advance: Advance
    count: jax.Array  # [1]: rows of the runs that are not padding
    sources: jax.Array  # as in Runs, like the next
    targets: jax.Array
    replayed: Index
    logged: Index  # [T] each; past the log for a row that does not go there
    windows: jax.Array  # [taps, E]: the joined rows that each row of a run convolves, of which the last is its own
    histories: jax.Array  # [S, 2, taps - 1]: the joined rows that each target gets
    new: jax.Array  # [T]: where each new row is among the runs'

    def join(
        self, rows: jax.Array, history: jax.Array, log: jax.Array, layer: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The joined rows, and the history and the log with this step in them. `rows` begin with [3, heads, dim]."""
        heads, _, parts, dim = history.shape[2:]
        convolved, has_source = parts * heads * dim, (self.sources >= 0)[:, None, None, None, None]
        earlier = jnp.moveaxis(jnp.where(has_source, history[layer, self.sources], 0), 1, 3).reshape(-1, convolved)
        earlier = jnp.pad(earlier, ((0, 0), (0, rows.shape[1] - convolved)))
        joined = jnp.concatenate([earlier, log[layer, *self.replayed], rows])
        # All reads end here. XLA would otherwise move some after the writes, and copy both arrays to allow it.
        joined, history, log = lax.optimization_barrier((joined, history, log))

        kept = joined[self.histories, :convolved].reshape(*self.histories.shape, parts, heads, dim)
        targets = jnp.where(self.targets >= 0, self.targets, history.shape[1])
        history = history.at[layer, targets].set(jnp.moveaxis(kept, 4, 2), mode="drop")
        return joined, history, log.at[layer, *self.logged].set(joined[-len(rows) :], mode="drop")


def plan_recurrence(
    batch: Batch, heads: DeltaHeads, taps: int, tentative: int, kernels: Kernels, may_write: jax.Array | None
) -> Recurrence:
    """A log has `tentative` rows."""
    lengths, sequences, history = jnp.diff(batch.query_starts), len(batch.slots), taps - 1
    first, is_real = batch.context_lengths - lengths, batch.context_lengths > 0
    states = batch.states or StateBatch.all_sure(batch)
    room = sequences * tentative if states.most_replayed is None else states.most_replayed
    replays = jnp.where(is_real, jnp.clip(first - states.folded, 0, tentative), 0)
    replay_starts = jnp.minimum(jnp.cumulative_sum(replays, include_initial=True), room)
    replays, starts = jnp.diff(replay_starts), replay_starts + batch.query_starts

    def joined_row(sequence: jax.Array, offset: jax.Array) -> jax.Array:
        """Of a row of a run. A negative offset is in its history."""
        logged, new = replay_starts[sequence] + offset, room + batch.query_starts[sequence] + offset - replays[sequence]
        later = sequences * history + jnp.where(offset < replays[sequence], logged, new)
        return jnp.where(offset < 0, (sequence + 1) * history + offset, later)

    writes = is_real if may_write is None else is_real & may_write
    takes_snapshot = (states.folded < states.snapshot_at) & (states.snapshot_at <= states.sure)
    stops = jnp.column_stack([jnp.where(takes_snapshot, states.snapshot_at, states.sure), states.sure])
    stops = jnp.clip(stops - states.folded[:, None], 0, jnp.diff(starts)[:, None])
    targets = jnp.column_stack([jnp.where(takes_snapshot, states.snapshot, -1), states.target])
    runs = Runs(starts, jnp.where(states.folded > 0, states.source, -1), stops, jnp.where(writes[:, None], targets, -1))

    (replayers, replayed), (runners, offsets) = _spread(replay_starts, room), _spread(starts, room + batch.tokens)
    owners = batch.sequence_of_rows()
    unsure = batch.positions() - states.sure[owners]
    return Recurrence(
        advance=kernels.delta_rule(runs, room + batch.tokens, heads),
        count=starts[-1:],
        sources=runs.sources,
        targets=runs.targets,
        replayed=(batch.slots[replayers], replayed),
        logged=(batch.slots[owners], jnp.where(writes[owners] & (unsure >= 0), unsure, tentative)),
        windows=joined_row(runners, offsets + jnp.arange(-history, 1)[:, None]),
        histories=joined_row(jnp.arange(sequences)[:, None, None], stops[..., None] + jnp.arange(-history, 0)),
        new=jnp.arange(batch.tokens) + replay_starts[owners + 1],
    )


def _spread(starts: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """For rows that lie in runs from `starts`: each one's run, and its offset there."""
    owners = jnp.sum(jnp.arange(size)[:, None] >= starts[1:-1], axis=1)
    return owners, jnp.arange(size) - starts[owners]
