"""The pure functions that run on the device. Each sees one device, and takes its own rank's part of an upload.

A rank's devices all sample, from the same logits and seeds, so they need not tell each other what they drew. To add a
program, write it here and call it in step.py: compiling and warm-up follow from that.
"""

import inspect
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from ....kernels.backend import Kernels
from ....kernels.batch import Batch
from ....model import sampling
from ....model.decoder import Decoder, Drafted, Handed
from ....model.exchange import own_slots, strategy_of
from ....model.recurrence import States
from ....model.step import Pool, context_group
from ....model.vision.tower import Block, Tower, Workspace
from ....sharding import link
from ....sharding.split import EVERY_AXIS
from .. import plan
from ..messages import MAX_TOP_LOGPROBS
from . import commit, drafting, moving, recurrent, whole_pages
from .inputs import Rows, make_inputs
from .state import program
from .tables import Tables

Leaves = list[jax.Array]


class Relay(NamedTuple):
    """What a stage of a pipeline tells the next about its rank's step."""

    handed: Handed
    tokens: Any  # [bucket], as drafts read them
    tags_match: Any  # [sequences], in every stage so far
    load: Any  # likewise


class Forward(NamedTuple):
    hidden: jax.Array | None  # [bucket, hidden]. Only the last stage has it, and the next
    sampled_hidden: jax.Array | None  # [sampled rows, hidden], so that sampling does not depend on the bucket
    rows: jax.Array  # [sampled rows, 4]: Rows
    tags_match: jax.Array  # as in StepResult, like the next
    load: jax.Array | None
    fed: drafting.Fed | None
    relay: Relay | None = None  # scattered; only the other stages have it


class Programs:
    shows_drafts = False  # whether a step's result has the logits of its head's drafts

    def __init__(self, decoder: Decoder, kernels: Kernels, limits: plan.Limits) -> None:
        self._graph, state = nnx.split(decoder)
        self.weight_shapes, self._structure = jax.tree.flatten(state)
        self.kernels, self.limits, self.cache = kernels, limits, decoder.cache
        self.config, self.layout = decoder.config, decoder.layout
        self._mesh, self._devices = decoder.layout.mesh, decoder.layout.mesh.stage_devices
        self._group = context_group(decoder.config, decoder.layout)
        self.is_first, self.is_last, self._handed_shapes = decoder.is_first, decoder.is_last, decoder.handed_shapes
        tower, images = decoder.tower, limits.images
        self._vision = tower and tower.vision
        self._image_shapes = (
            tower.shapes(images.max_patches, images.block, images.kept) if tower and images else (None, None)
        )
        # All that decides what they compile to: the first for every program, and the second for the model's.
        self.key = inspect.getmembers(type(self), inspect.isfunction), kernels, limits
        model = decoder.config, decoder.layout, decoder.dtype, decoder.kv_dtype, decoder.order, self._vision
        model += decoder.layers.start, decoder.layers.stop
        self.model_key = model, self.weight_shapes, str(self._structure), strategy_of(self.layout), self.shows_drafts

    def relay_shapes(self, bucket: int) -> Relay | None:
        """Of what each of its devices is sent."""
        return None if self.is_first else link.scattered(self._whole_relay(bucket), self._mesh.tp)

    @program(of_model=True)
    def empty_state(self) -> tuple[Pool, jax.Array, Tables, jax.Array, Workspace | None, jax.Array | None]:
        """All of DeviceState but the weights."""
        limits = self.limits
        token_ids = jnp.zeros((limits.pages, limits.page_size), jnp.int32)
        history = jnp.zeros((limits.slots, limits.vocab), jnp.int32)
        pool = self.cache.empty(limits.pages, limits.states, limits.slots, 1 + limits.drafts)
        images = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), self._image_shapes)
        return pool, token_ids, Tables.empty(limits), history, *images

    @program("tables")
    def write(self, tables: Tables, writes: jax.Array) -> tuple[Tables, None]:
        return tables.write(self._own(writes)), None

    @program("history")
    def set_history(self, history: jax.Array, upload: jax.Array) -> tuple[jax.Array, None]:
        own = self._own(upload)
        return history.at[own[0]].set(own[1:], mode="drop"), None

    @program("workspace", reads="weights", of_model=True)
    def embed_patches(
        self, workspace: Workspace, weights: Leaves, order: jax.Array, pixels: jax.Array
    ) -> tuple[Workspace, jax.Array]:
        return self._tower(weights).embed(workspace, Block(*order), self._from_first_device(pixels)), order

    @program("workspace", reads="weights", of_model=True)
    def project_patches(self, workspace: Workspace, weights: Leaves, order: jax.Array) -> tuple[Workspace, jax.Array]:
        return self._tower(weights).project(workspace, Block(*order)), order

    @program("workspace", reads="weights", of_model=True)
    def attend_patches(self, workspace: Workspace, weights: Leaves, order: jax.Array) -> tuple[Workspace, jax.Array]:
        return self._tower(weights).attend(workspace, Block(*order)), order

    @program("seen", reads="workspace weights", of_model=True)
    def merge_patches(
        self, seen: jax.Array, workspace: Workspace, weights: Leaves, order: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        block, rows = jnp.split(order, [len(Block._fields)])
        return seen.at[rows].set(self._tower(weights).merge(workspace, Block(*block)), mode="drop"), block

    @program("pool token_ids tables", reads="weights seen", sized=True, of_model=True)
    def forward(
        self,
        bucket: int,
        pool: Pool,
        token_ids: jax.Array,
        tables: Tables,
        weights: Leaves,
        seen: jax.Array | None,
        upload: jax.Array,
        relay: Relay | None = None,
    ) -> tuple[Pool, jax.Array, Tables, Forward]:
        """It fills pages, but advances no request."""
        step = self.limits.unpack(self._own(upload), bucket)
        tables = tables.write(step.writes)
        tokens, batch, rows, sources = make_inputs(step, tables, self.limits)
        tables, tags_match = self._guard(tables, step, batch)
        handed = None
        if relay:
            relay = cast(Relay, link.gather(relay, self._whole_relay(bucket), self._mesh.tp))
            handed, tokens, tags_match = relay.handed, relay.tokens, tags_match & relay.tags_match
        tables = recurrent.advance(tables, batch, tags_match) if batch.states else tables
        hidden, pool, load, states = self._decoder(weights)(tokens, batch, pool, self.kernels, tags_match, seen, handed)
        load = load + relay.load if relay and load is not None else load
        tokens = jnp.where(tokens < 0, self._vision.placeholder, tokens) if self._vision else tokens  # for drafts
        places = jnp.divmod(batch.places(len(token_ids), tags_match), self.limits.page_size)
        token_ids = token_ids.at[places].set(tokens, mode="drop")
        spans = batch.query_starts, batch.context_lengths, batch.slots
        fed = None if states is None else drafting.Fed(tokens, states, *spans, tags_match, sources)

        tags_match = self._of_all_devices(tags_match).reshape(self.limits.ranks, -1, len(step.slots)).all(axis=1)
        forward = Forward(None, None, jnp.column_stack(rows), tags_match, load, fed)
        if self.is_last:
            return pool, token_ids, tables, forward._replace(hidden=hidden, sampled_hidden=hidden[sources])
        relay = link.scatter(Relay(hidden, tokens, self._own(tags_match), load), self._mesh.tp)
        return pool, token_ids, tables, forward._replace(relay=relay)

    @program(reads="weights", sized=True, of_model=True)
    def logits(self, size: int, weights: Leaves, hidden: jax.Array, rows: jax.Array) -> jax.Array:
        count = jnp.sum(Rows(*rows.T).slots < self.limits.slots)
        return self._decoder(weights).logits(hidden[:size], count, self.kernels)

    @program(reads="tables history")
    def adjust(self, tables: Tables, history: jax.Array, logits: jax.Array, rows: jax.Array) -> jax.Array:
        """A row's penalties count the drafts before it."""
        own, count = _first(rows, logits), self.limits.drafts
        drafts = tables.settings[own.slots, plan.DRAFTS_COLUMN : plan.DRAFTS_COLUMN + count]
        is_before = jnp.arange(count) < own.drafts_before[:, None]
        history = history[own.slots].at[jnp.arange(len(logits))[:, None], drafts].add(2 * is_before)
        return sampling.adjust(logits, tables.settings_of(own.slots), history, own.positions)

    @program()
    def mask(self, logits: jax.Array, masks: jax.Array) -> jax.Array:
        return sampling.mask(logits, self._own(self._from_first_device(masks)))

    @program(reads="tables")
    def keep_top_k(self, tables: Tables, logits: jax.Array, rows: jax.Array) -> jax.Array:
        return sampling.keep_top_k(logits, tables.settings_of(_first(rows, logits).slots))

    @program(reads="tables")
    def keep_nucleus(self, tables: Tables, logits: jax.Array, rows: jax.Array) -> jax.Array:
        return sampling.keep_nucleus(logits, tables.settings_of(_first(rows, logits).slots))

    @program("tables history", reads="token_ids")
    def draw(
        self, tables: Tables, history: jax.Array, token_ids: jax.Array, logits: jax.Array, rows: jax.Array
    ) -> tuple[Tables, jax.Array, jax.Array]:
        """Samples, commits and drafts, as each dispatch costs the host. Its result is StepResult's `sampled`."""
        own = _first(rows, logits)
        settings = tables.settings_of(own.slots)
        tokens = sampling.draw(logits, settings, own.positions)
        accepted = commit.accept(tokens, own, tables, settings)
        offered, drafts = commit.draft(accepted, own, tables, token_ids, self.limits)
        history = history.at[own.slots, tokens].add(2 * accepted.is_kept, mode="drop")
        sampled = jnp.column_stack([jnp.where(accepted.is_kept, tokens, -1), accepted.total, offered, drafts])
        return commit.advance(tables, own, accepted, offered, drafts), history, self._of_all_ranks(sampled)

    @program("pool", reads="tables weights", of_model=True)
    def extend_head(
        self, pool: Pool, tables: Tables, weights: Leaves, fed: drafting.Fed
    ) -> tuple[Pool, Drafted | None]:
        return drafting.extend(self._decoder(weights), self.kernels, pool, tables, fed)

    @program("pool tables", reads="weights", of_model=True)
    def draft(
        self, pool: Pool, tables: Tables, weights: Leaves, drafted: Drafted | None, rows: jax.Array, sampled: jax.Array
    ) -> tuple[Pool, Tables, tuple[jax.Array, jax.Array | None]]:
        """Gives `draw`'s result again, with the head's drafts."""
        own, drafter = self._own(sampled), drafting.Drafter(self._decoder(weights), self.kernels, self.limits)
        pool, tables, own, logits = drafter.draft(pool, tables, drafted, _first(rows, own), own)
        return pool, tables, (self._of_all_ranks(own), self._of_all_ranks(logits) if self.shows_drafts else None)

    @program()
    def rank(self, logits: jax.Array, sampled: jax.Array) -> sampling.Ranking:
        return self._rank(logits, jnp.maximum(self._own(sampled)[:, plan.TOKEN], 0))

    @program(of_model=True)
    def gather_scored(self, hidden: jax.Array, block: jax.Array) -> jax.Array:
        return hidden[self._own(block)[:, 0]]

    @program(reads="weights", of_model=True)
    def score(self, weights: Leaves, hidden: jax.Array, block: jax.Array) -> sampling.Ranking:
        rows, tokens = self._own(block).T
        return self._rank(self._decoder(weights).logits(hidden, jnp.sum(rows >= 0), self.kernels), tokens)

    @program(reads="pool tables", sized=True, of_model=True)
    def export_pages(self, kind: int, pool: Pool, tables: Tables, order: jax.Array) -> tuple[Pool, jax.Array]:
        dtype = jnp.dtype(moving.KV_DTYPES[kind])
        own = moving.Order.of(self._own(order), self.limits)
        return moving.export_pages(dtype, pool, tables, own, self._group, self.kernels.round_pages)

    @program("pool token_ids tables", of_model=True)
    def import_pages(
        self, pool: Pool, token_ids: jax.Array, tables: Tables, block: Pool, order: jax.Array
    ) -> tuple[Pool, jax.Array, Tables, None]:
        own = moving.Order.of(self._own(order), self.limits)
        return *moving.import_pages(pool, token_ids, tables, block, own, self._group), None

    @program(reads="pool tables", of_model=True)
    def save_pages(self, pool: Pool, tables: Tables, order: jax.Array) -> tuple[Pool, jax.Array]:
        """A whole block, and whether each page has its tag."""
        pages, tags = self._own(order)
        block = moving.take_pages(pool.pages, tables, jnp.maximum(pages, 0), self._group)
        return whole_pages.gather(block, tables.tags[pages] == tags, pages[0] >= 0, self.cache, self._mesh)

    @program("pool token_ids tables", of_model=True)
    def load_pages(
        self, pool: Pool, token_ids: jax.Array, tables: Tables, block: Pool, order: jax.Array
    ) -> tuple[Pool, jax.Array, Tables, None]:
        return self.import_pages(pool, token_ids, tables, whole_pages.spread(block, self.cache, self._mesh), order)

    @program(reads="pool tables", of_model=True)
    def export_snapshot(self, pool: Pool, tables: Tables, order: jax.Array) -> tuple[States, jax.Array]:
        assert pool.states
        return recurrent.take_snapshot(pool.states, tables, self._own(order))

    @program("pool tables", of_model=True)
    def import_snapshot(self, pool: Pool, tables: Tables, block: States, order: jax.Array) -> tuple[Pool, Tables, None]:
        assert pool.states
        states, tables = recurrent.put_snapshot(pool.states, tables, block, self._own(order))
        return pool._replace(states=states), tables, None

    @program(reads="pool tables", of_model=True)
    def save_snapshot(self, pool: Pool, tables: Tables, order: jax.Array) -> tuple[States, jax.Array]:
        block, has_tag = self.export_snapshot(pool, tables, order)
        return whole_pages.gather(block, has_tag, self._own(order)[0] >= 0, self.cache, self._mesh)

    @program("pool tables", of_model=True)
    def load_snapshot(self, pool: Pool, tables: Tables, block: States, order: jax.Array) -> tuple[Pool, Tables, None]:
        return self.import_snapshot(pool, tables, whole_pages.spread(block, self.cache, self._mesh), order)

    def _whole_relay(self, bucket: int) -> Relay:
        like, routing = jax.ShapeDtypeStruct, self.config.routing
        load = routing and like((len(self.config.layers), own_slots(routing, self.layout).size), jnp.int32)
        tokens, tags_match = like((bucket,), jnp.int32), like((min(bucket, self.limits.slots),), bool)
        return Relay(self._handed_shapes(bucket), tokens, tags_match, load)

    def _rank(self, logits: jax.Array, tokens: jax.Array) -> sampling.Ranking:
        return jax.tree.map(self._of_all_ranks, sampling.rank(logits, tokens, MAX_TOP_LOGPROBS))

    def _guard(self, tables: Tables, step: plan.Upload, batch: Batch) -> tuple[Tables, jax.Array]:
        tables = recurrent.check(tables, batch) if batch.states else tables
        tables, tags_match = tables.check(step.slots, self.limits.pages_for(batch.context_lengths))
        return tables.stamp(step.stamps), tags_match

    @jax.named_scope("spread_upload")
    def _from_first_device(self, upload: jax.Array) -> jax.Array:
        """The others were given zeros, as masks and pixels are too large for the hosts' channel."""
        return lax.psum(upload, EVERY_AXIS) if self._devices > 1 else upload

    @jax.named_scope("gather_tags")
    def _of_all_devices(self, result: jax.Array) -> jax.Array:
        return lax.all_gather(result, EVERY_AXIS) if self._devices > 1 else result[None]

    def _own(self, upload: jax.Array) -> jax.Array:
        return upload[lax.axis_index("dp") if self.limits.ranks > 1 else 0]

    @jax.named_scope("gather_results")
    def _of_all_ranks(self, result: jax.Array) -> jax.Array:
        """The leader reads results from its own first device."""
        return lax.all_gather(result, "dp") if self.limits.ranks > 1 else result[None]

    def _decoder(self, weights: Leaves) -> Decoder:
        return nnx.merge(self._graph, jax.tree.unflatten(self._structure, weights))

    def _tower(self, weights: Leaves) -> Tower:
        tower = self._decoder(weights).tower
        assert tower
        return tower


def _first(rows: jax.Array, logits: jax.Array) -> Rows:
    return Rows(*rows[: len(logits)].T)
