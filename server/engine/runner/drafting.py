"""A draft head's part of a step, which follows the commit.

Its row t is made of the model's state at t and of token t + 1, and guesses token t + 2. So the rows of the tokens that
a step kept are made from true states, and the last of them gives the first draft. Each later draft adds a row from the
head's own state, which a later step overwrites.

A DSpark head's row t is made of the state alone, and all its drafts come from one block of rows after the kept ones.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ....kernels.backend import Kernels
from ....kernels.batch import Batch
from ....model import sampling
from ....model.decoder import Decoder, Drafted
from ....model.drafts.dspark import DSpark
from ....model.step import Pool
from .. import plan
from ..plan import FOLLOWING_COLUMN, LAST_COLUMN, LENGTH_COLUMN, LONGEST_COLUMN, Limits
from .inputs import Rows
from .tables import Tables

LONG_MATCH = 16  # tokens of an n-gram's, from which its drafts are likelier than a head's that differ


class Fed(NamedTuple):
    """What the forward pass hands on."""

    tokens: jax.Array  # [T]
    states: jax.Array  # [T, hidden]
    query_starts: jax.Array  # of its Batch, as are the next two
    context_lengths: jax.Array
    slots: jax.Array
    may_write: jax.Array  # [S]
    sources: jax.Array  # as in Inputs


def extend(decoder: Decoder, kernels: Kernels, pool: Pool, tables: Tables, fed: Fed) -> tuple[Pool, Drafted | None]:
    """Fills the head's pages for the step's tokens. Gives its rows at those that were sampled from, if it has any."""
    spans = fed.query_starts, fed.context_lengths, fed.slots
    batch = Batch(*spans, tables.pages, len(fed.tokens), written=tables.written(fed.slots))
    if isinstance(decoder.drafter, DSpark):
        return decoder.remember(fed.states, batch, pool, kernels, fed.may_write), None
    owners, positions = batch.sequence_of_rows(), batch.positions()

    def column(index: int) -> jax.Array:
        return tables.settings[fed.slots[owners], index]

    following = jnp.where(
        positions == fed.context_lengths[owners] - 1, column(FOLLOWING_COLUMN), jnp.roll(fed.tokens, -1)
    )
    following = jnp.where(positions >= column(LENGTH_COLUMN) - 2, column(LAST_COLUMN), following)
    drafted, pool = decoder.draft(following, fed.states, batch, pool, kernels, fed.may_write)
    return pool, jax.tree.map(lambda rows: rows[fed.sources], drafted)


@dataclass(frozen=True)
class Drafter:
    decoder: Decoder
    kernels: Kernels
    limits: Limits

    def draft(
        self, pool: Pool, tables: Tables, extended: Drafted | None, rows: Rows, sampled: jax.Array
    ) -> tuple[Pool, Tables, jax.Array, jax.Array]:
        """Puts its drafts in the tables and in one rank's `sampled`. Last are its logits, [drafts, requests, vocab]."""
        # One row for each request that kept a token, with no gaps: an idle row would have experts read for it.
        has_kept, size = (rows.drafts_before == 0) & (sampled[:, plan.KEPT] > 0), min(len(sampled), self.limits.slots)
        count, (firsts,) = has_kept.sum(), jnp.nonzero(has_kept, size=size)
        is_real, slots = jnp.arange(size) < count, rows.slots[firsts]
        first = jax.tree.map(lambda each: each[firsts + jnp.maximum(sampled[firsts, plan.KEPT] - 1, 0)], extended)
        own = jnp.where(is_real, slots, 0)
        pool, made, drafts, logits = (
            self._guess(pool, tables, first, own, count) if first else self._guess_block(pool, tables, own, count)
        )
        offers = _with_matches(made, drafts, sampled[firsts, plan.OFFERED], sampled[firsts, plan.DRAFTS :])

        sampled = sampled.at[jnp.where(is_real, firsts, len(sampled)), plan.OFFERED :].set(offers, mode="drop")
        columns = jnp.array([plan.OFFERED_COLUMN, *range(plan.DRAFTS_COLUMN, plan.DRAFTS_COLUMN + self.limits.drafts)])
        where = jnp.where(is_real, slots, self.limits.slots)[:, None], columns
        return pool, tables._replace(settings=tables.settings.at[where].set(offers, mode="drop")), sampled, logits

    def _guess(
        self, pool: Pool, tables: Tables, first: Drafted, slots: jax.Array, count: jax.Array
    ) -> tuple[Pool, jax.Array, jax.Array, jax.Array]:
        """With the pool: how many drafts each request has, those, and their logits.

        A draft is drawn with the noise that its position will get. So it is right far more often than the likeliest.
        """
        decoder, kernels, size = self.decoder, self.kernels, len(slots)
        is_real, settings = jnp.arange(size) < count, tables.settings_of(slots)
        lengths, longest = tables.settings[slots, LENGTH_COLUMN], tables.settings[slots, LONGEST_COLUMN]
        chooser = jnp.where(is_real, lengths - 2, -1)

        def draw(residual: jax.Array, depth: jax.Array | int) -> tuple[jax.Array, jax.Array, jax.Array]:
            logits, states = decoder.draft_logits(residual, count, kernels)
            return jnp.maximum(sampling.draw(logits, settings, lengths + depth), 0), states, logits

        def go_on(carry: tuple, depth: jax.Array) -> tuple[tuple, tuple]:
            draft_pages, tokens, states, is_sound = carry
            contexts = jnp.minimum(lengths - 1 + depth, longest)
            is_sound &= tables.matches(slots, (contexts - 1) // self.limits.page_size)  # or the host had no page
            starts = jnp.minimum(jnp.arange(size + 1), count)
            batch = Batch(starts, jnp.where(is_real, contexts, 0), slots, tables.pages, size)
            own = pool._replace(draft=draft_pages)
            drafted, own = decoder.draft(tokens, states, batch, own, kernels, is_sound, (chooser, first))
            tokens, states, logits = draw(drafted.residual, depth)
            return (own.draft, tokens, states, is_sound), (tokens, is_sound, logits)

        tokens, states, logits = draw(first.residual, 0)
        start, depths = (pool.draft, tokens, states, is_real), jnp.arange(1, self.limits.head_drafts)
        (draft_pages, *_), (later, are_sound, later_logits) = jax.lax.scan(go_on, start, depths)
        drafts, logits = jnp.column_stack([tokens, later.T]), jnp.concatenate([logits[None], later_logits])
        return pool._replace(draft=draft_pages), 1 + are_sound.sum(axis=0), drafts, logits

    def _guess_block(
        self, pool: Pool, tables: Tables, slots: jax.Array, count: jax.Array
    ) -> tuple[Pool, jax.Array, jax.Array, jax.Array]:
        """Likewise. The block is one pass, and only the bias from each draft to the next is sequential."""
        head, limits, size, rows = self.decoder.drafter, self.limits, len(slots), self.limits.head_rows
        assert isinstance(head, DSpark)
        lengths, last = tables.settings[slots, LENGTH_COLUMN], tables.settings[slots, LAST_COLUMN]
        settings, ends = tables.settings_of(slots), lengths - 1 + rows
        is_sound = (jnp.arange(size) < count) & (ends <= tables.pages.shape[1] * limits.page_size)
        is_sound &= tables.matches(slots, (ends - 1) // limits.page_size)  # or the host had no page
        starts = jnp.minimum(jnp.arange(size + 1), count) * rows
        batch = Batch(starts, jnp.where(is_sound, ends, 0), slots, tables.pages, size * rows)
        unbiased, pool = self.decoder.draft_blocks(last, batch, pool, self.kernels)

        def draw(previous: jax.Array, depth: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            logits = head.follow(unbiased[:, depth], previous, count, self.kernels)
            tokens = jnp.maximum(sampling.draw(logits, settings, lengths + depth), 0)
            return tokens, (tokens, logits)

        _, (drafts, logits) = jax.lax.scan(draw, last, jnp.arange(limits.head_drafts))
        return pool, is_sound * limits.head_drafts, drafts.T, logits


def _with_matches(made: jax.Array, drafts: jax.Array, matched: jax.Array, copied: jax.Array) -> jax.Array:
    """Each request's count of drafts, and then those. An n-gram's extend the head's, or replace them if it is long."""
    depth = drafts.shape[1]
    copies = (matched >= LONG_MATCH) | ((matched > depth) & (copied[:, :depth] == drafts).all(axis=1))
    own = jnp.column_stack([made, drafts, copied[:, depth:]])
    return jnp.where(copies[:, None], jnp.column_stack([matched, copied]), own)
