"""Where each request's recurrent state is, on the device; its tags; and the copying of snapshots.

A state's tag is a name and a count of tokens. A working state is named by its request's nonce. A snapshot is named by
the host, from its allocation and its prefix's hash, but only the step that writes it adds its count. So a request that
would start from another's state, from a stale one or from one that was never written is stopped.
"""

import jax
import jax.numpy as jnp

from ....kernels.batch import Batch, StateBatch
from ....model.recurrence import States
from ..plan import (
    BROKEN_COLUMN,
    FOLDED_COLUMN,
    NONCE_COLUMN,
    SNAPSHOT_AT_COLUMN,
    SOURCE_COLUMN,
    Limits,
    Upload,
)
from .tables import Tables


def locate(step: Upload, batch: Batch, tables: Tables, limits: Limits) -> StateBatch:
    """The rows that are sampled from may be taken back: a draft that is rejected, or a token whose mask was late."""
    folded, source, _, snapshot, snapshot_at = tables.settings[step.slots, FOLDED_COLUMN : SNAPSHOT_AT_COLUMN + 1].T
    is_chunk, is_sampled = jnp.diff(step.token_starts) > 0, jnp.diff(step.row_starts) > 0
    sure = batch.context_lengths - jnp.where(is_chunk, is_sampled, jnp.diff(batch.query_starts))
    most = min(len(step.slots) * (1 + limits.drafts), len(step.slots) + limits.replayed_drafts)
    return StateBatch(folded, source, sure, step.slots, snapshot_at, snapshot, most)


def check(tables: Tables, batch: Batch) -> Tables:
    """A failure stays in its slot, as a page's does."""
    assert batch.states and tables.states is not None
    folded, source, name = tables.settings[batch.slots, FOLDED_COLUMN : SOURCE_COLUMN + 2].T
    is_right = (folded == 0) | (tables.states[source] == jnp.column_stack([name, folded])).all(axis=1)
    is_wrong = ~is_right & (batch.context_lengths > 0)
    return tables._replace(settings=tables.settings.at[batch.slots, BROKEN_COLUMN].add(is_wrong.astype(jnp.int32)))


def advance(tables: Tables, batch: Batch, may_write: jax.Array) -> Tables:
    """Records what the forward pass folds in."""
    states, tags = batch.states, tables.states
    assert states and tags is not None
    writes, nonces = may_write & (batch.context_lengths > 0), tables.settings[batch.slots, NONCE_COLUMN]
    slots = jnp.where(writes, batch.slots, len(tags))
    is_taken = writes & (states.folded < states.snapshot_at) & (states.snapshot_at <= states.sure)
    tags = tags.at[slots].set(jnp.column_stack([nonces, states.sure]), mode="drop")
    tags = tags.at[states.snapshot, 1].add(jnp.where(is_taken, states.snapshot_at, 0), mode="drop")
    own = tables.settings.at[slots, FOLDED_COLUMN : SOURCE_COLUMN + 2]
    return tables._replace(settings=own.set(jnp.column_stack([states.sure, slots, nonces]), mode="drop"), states=tags)


def take_snapshot(states: States, tables: Tables, order: jax.Array) -> tuple[States, jax.Array]:
    """As a block, and whether it has its tag, [1]. `order` is a Snapshot."""
    assert tables.states is not None
    index, (name, count) = jnp.maximum(order[0], 0), tables.states[order[0]]
    block = jax.tree.map(lambda whole: jax.lax.dynamic_slice_in_dim(whole, index, 1, axis=1)[:, None], states)
    return block, ((name == order[1]) & (count == order[2]))[None]


def put_snapshot(states: States, tables: Tables, block: States, order: jax.Array) -> tuple[States, Tables]:
    """A negative index changes nothing."""
    assert tables.states is not None
    index = jnp.where(order[0] >= 0, order[0], len(tables.states))

    def put(whole: jax.Array, part: jax.Array) -> jax.Array:
        return whole.at[jnp.arange(len(whole)), index].set(part[:, 0, 0], mode="drop")

    return jax.tree.map(put, states, block), tables._replace(states=tables.states.at[index].set(order[1:], mode="drop"))
