"""A step's ragged batch, from its upload and from the lengths and drafts that only the device knows yet."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ....kernels.batch import Batch
from ..plan import LAST_COLUMN, LENGTH_COLUMN, LONGEST_COLUMN, OFFERED_COLUMN, Limits, Upload
from . import recurrent
from .tables import Tables


class Rows(NamedTuple):
    """The sampled rows, [R] each, as the host reserved them. Programs pass them as one array, [R, 4]."""

    slots: jax.Array  # one past the last for padding
    positions: jax.Array  # of the tokens to draw
    drafts_before: jax.Array  # of the same request
    drafts_after: jax.Array  # negative if the row was reserved for a draft that there is not


class Inputs(NamedTuple):
    tokens: jax.Array  # [T]
    batch: Batch
    rows: Rows
    sources: jax.Array  # [R]: the token whose hidden state each row samples from


def make_inputs(step: Upload, tables: Tables, limits: Limits) -> Inputs:
    """The batch has no gaps, so a draft that was reserved but not made costs the layers nothing."""
    bucket, settings, slots = len(step.tokens), tables.settings, step.slots
    chunks, reserved = jnp.diff(step.token_starts), jnp.diff(step.row_starts)
    is_decoding, lengths = (chunks == 0) & (reserved > 0), settings[slots, LENGTH_COLUMN]
    most = jnp.minimum(settings[slots, OFFERED_COLUMN], settings[slots, LONGEST_COLUMN] - lengths - 1)
    drafts = jnp.maximum(jnp.minimum(reserved - 1, most), 0)
    contexts = jnp.where(is_decoding, lengths + drafts, step.chunk_ends)
    query_starts = jnp.cumulative_sum(jnp.where(is_decoding, 1 + drafts, chunks), include_initial=True)
    batch = Batch(query_starts, contexts, slots, tables.pages, bucket, written=tables.written(slots))
    if limits.states:
        batch = replace(batch, states=recurrent.locate(step, batch, tables, limits))

    owners = batch.sequence_of_rows()
    offsets = jnp.arange(bucket) - query_starts[owners]
    fed_back, sent = settings[slots[owners], LAST_COLUMN + offsets], step.tokens[step.token_starts[owners] + offsets]
    tokens = jnp.where(jnp.arange(bucket) < query_starts[-1], jnp.where(is_decoding[owners], fed_back, sent), 0)

    numbers = jnp.arange(limits.sampled_rows)
    owners, is_reserved = jnp.sum(numbers[:, None] >= step.row_starts[1:-1], axis=1), numbers < step.row_starts[-1]
    before = jnp.where(is_reserved, numbers - step.row_starts[owners], 0)
    after = jnp.where(is_reserved, drafts[owners] - before, -1)
    rows = Rows(jnp.where(is_reserved, slots[owners], limits.slots), contexts[owners] - after, before, after)
    return Inputs(tokens, batch, rows, jnp.maximum(query_starts[owners + 1] - 1 - jnp.maximum(after, 0), 0))
