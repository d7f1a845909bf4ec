"""What the layers of one forward pass share, and what they hand on. T is the padded token count."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..kernels.attended import Attended
from ..kernels.backend import Kernels
from ..kernels.batch import Batch
from ..kernels.delta_rule import WIDTH, DeltaHeads
from ..kernels.latent_attention import LatentHeads, LatentPages
from ..kernels.paged_attention import Heads
from ..kernels.pages import Pages
from ..kernels.prefill_attention import AttendExpanded, ExpandedHeads
from ..kernels.rotation import Rotation
from ..kernels.token_selection import IndexHeads
from ..sharding.layout import Layout, Shard
from .config import Config, Delta, GroupedQuery, Rope
from .context import ContextGroup
from .exchange import Exchange, strategy_of
from .pooling import Pooling
from .recurrence import Recurrence, States, plan_recurrence


class Scratch(NamedTuple):
    """[layers, slots, rows, width] each. It is of use only to the request in that slot, and never travels."""

    log: jax.Array | None  # see recurrence.py
    rings: jax.Array | None  # see pooling.py


class Pool(NamedTuple):
    """A page is the same 64 tokens in every part."""

    kv: Pages | LatentPages
    index_keys: Pages | None  # of the layers that have an indexer
    draft: "Pool | None" = None  # the same of a draft head's layer
    states: States | None = None
    scratch: Scratch | None = None

    @property
    def pages(self) -> "Pool":
        return Pool(self.kv, self.index_keys, self.draft and self.draft.pages)

    def with_pages(self, pages: "Pool") -> "Pool":
        draft = self.draft and pages.draft and self.draft.with_pages(pages.draft)
        return self._replace(kv=pages.kv, index_keys=pages.index_keys, draft=draft)


class Choice(NamedTuple):
    """The tokens that an indexer chose, of those on this device."""

    places: jax.Array  # [T, top], in the pool
    counts: jax.Array | None  # [T]. None if it has every page, as the positions then tell


class Memory(NamedTuple):
    pool: Pool
    chosen: Choice | None  # by the last indexer


class Position(NamedTuple):
    """A layer's index among several sets of layers."""

    stack: jax.Array  # those that share its modules
    model: jax.Array
    indexers: jax.Array
    paged: jax.Array
    recurrent: jax.Array

    @staticmethod
    def first() -> "Position":
        return Position(*[jnp.int32(0)] * 5)


@dataclass(frozen=True)
class ForwardBatch:
    """Made once a step. `attend` and `select` hold their kernels' schedules."""

    kernels: Kernels
    heads: Heads | LatentHeads
    attend: Callable[..., Attended]  # in a sparse model, it also takes a Choice
    attend_expanded: AttendExpanded | None  # takes the long chunks of a dense latent model, which `attend` skips
    select: Callable[..., Choice] | None  # with the arguments of a kernel's Select
    group: ContextGroup
    count: jax.Array  # [1]: tokens that are not padding
    absorbed_count: jax.Array  # [1]: tokens up to the last that `attend` takes
    places: jax.Array  # [T]: where each token's row goes, as page * PAGE_SIZE + offset; past the pool for padding
    index_places: jax.Array  # likewise of indexers' keys, but among all the pages, even if this device has only some
    rotate: Rotation | None
    recurrence: Recurrence | None
    pooling: Pooling | None
    exchange: Exchange | None


def begin_step(
    config: Config,
    layout: Layout,
    batch: Batch,
    pool: Pool,
    kernels: Kernels,
    may_write: jax.Array | None,
    chooser: jax.Array | None = None,
) -> ForwardBatch:
    """With `chooser` [T], no indexer runs: each row takes the choice that was made at that earlier position."""
    heads, index, positions = attention_heads(config, layout), index_heads(config), batch.positions()
    expanded, group = expanded_heads(config, layout), context_group(config, layout)
    deal, pages = group.deal, jax.tree.leaves(pool.kv)[0].shape[1]
    prefill, select = expanded and kernels.prefill_attention(batch, expanded, deal.own), None
    if isinstance(heads, Heads):
        attend = kernels.paged_attention(batch, heads)
    elif index:
        counts = index.counts(positions if chooser is None else chooser)
        attend = _attend_to_choice(kernels, heads, counts, is_reused=chooser is not None)
        select = _select(kernels, index, batch, counts, group) if chooser is None else None
    else:
        attend = kernels.latent_attention(deal.rows(prefill.rest if prefill else batch), heads)
    places, count = batch.places(pages * group.ways, may_write), batch.query_starts[-1:]
    log, rings = pool.scratch or (None, None)
    recurrence = pooling = None
    if config.delta:
        assert log is not None
        own = DeltaHeads(delta_heads(config.delta, layout).share, config.delta.dim)
        recurrence = plan_recurrence(batch, own, config.delta.taps, log.shape[2], kernels, may_write)
    if index and index.pool > 1:
        assert rings is not None
        pooling = Pooling.of(batch, index.pool, rings.shape[2], may_write)
    return ForwardBatch(
        kernels=kernels,
        heads=heads,
        attend=attend,
        attend_expanded=prefill.attend if prefill else None,
        select=select,
        group=group,
        count=count,
        absorbed_count=prefill.rows_left() if prefill else count,
        places=deal.places(places, pages),
        index_places=index.key_places(places) if index else places,
        rotate=config.rope and _rotation(config.rope, positions),
        recurrence=recurrence,
        pooling=pooling,
        exchange=config.routing and strategy_of(layout)(config.routing, layout, batch.tokens, count),
    )


def _rotation(rope: Rope, positions: jax.Array) -> Rotation:
    angles = positions[:, None] * jnp.asarray(rope.frequencies, jnp.float32)
    return Rotation(jnp.cos(angles) * rope.gain, jnp.sin(angles) * rope.gain, rope.interleaved)


def _attend_to_choice(
    kernels: Kernels, heads: LatentHeads, counts: jax.Array, *, is_reused: bool
) -> Callable[..., Attended]:
    """A choice that `is_reused` from an earlier pass has counts for rows that are padding now."""
    everywhere = kernels.sparse_attention(counts, heads) if heads.ways == 1 else None

    def attend(queries: jax.Array, pages: LatentPages, layer: jax.Array, choice: Choice) -> Attended:
        if everywhere:
            return everywhere(queries, pages, layer, choice.places)
        assert choice.counts is not None
        own = kernels.sparse_attention(jnp.where(counts > 0, choice.counts, 0) if is_reused else choice.counts, heads)
        return own(queries, pages, layer, choice.places)

    return attend


def _select(
    kernels: Kernels, heads: IndexHeads, batch: Batch, counts: jax.Array, group: ContextGroup
) -> Callable[..., Choice]:
    """Each device of a group chooses for some of the rows."""
    own, first = group.share_rows(batch)
    select_own, deal = kernels.token_selection(own, heads), group.deal

    def select(queries: jax.Array, weights: jax.Array, pages: Pages, layer: jax.Array) -> Choice:
        if own is batch:
            places = select_own(queries, weights, pages, layer)
        else:
            queries, weights = (jax.lax.dynamic_slice_in_dim(each, first, own.tokens) for each in (queries, weights))
            places = group.gather(select_own(queries, weights, pages, layer), axis=0)
        return Choice(*deal.keep(places, counts)) if group.ways > 1 else Choice(places, None)

    return select


def context_group(config: Config, layout: Layout) -> ContextGroup:
    """Grouped-query attention splits its pages by head instead."""
    return ContextGroup(1 if isinstance(config.attention, GroupedQuery) else layout.mesh.cp, layout.mesh.tp)


def attending_heads(config: Config, layout: Layout) -> Shard:
    """Those that one device attends with: its own, and those of the others that share its pages."""
    heads, ways = query_heads(config, layout), context_group(config, layout).ways
    return replace(heads, share=heads.share * ways, copies=ways)


def query_heads(config: Config, layout: Layout) -> Shard:
    return layout.divide("heads", config.attention.heads, "attention heads")


def kv_heads(shape: GroupedQuery, layout: Layout) -> Shard:
    return layout.divide("heads", shape.kv_heads, "KV heads", may_copy=True)


def delta_heads(shape: Delta, layout: Layout) -> Shard:
    return layout.divide("heads", shape.heads, "KDA heads")


def state_width(shape: Delta) -> int:
    return _kernel_width(shape.dim, WIDTH)


def attention_heads(config: Config, layout: Layout) -> Heads | LatentHeads:
    """Those of one device."""
    shape, queries = config.attention, attending_heads(config, layout).share
    if isinstance(shape, GroupedQuery):
        return Heads(queries, kv_heads(shape, layout).share, _kernel_width(shape.dim, 64, 128), shape.scale)
    widths = _kernel_width(shape.rank, 128, 512), shape.rotary_dim and _kernel_width(shape.rotary_dim, 64)
    return LatentHeads(queries, *widths, shape.scale, layout.mesh.cp)


def expanded_heads(config: Config, layout: Layout) -> ExpandedHeads | None:
    shape, queries = config.attention, attending_heads(config, layout).share
    if isinstance(shape, GroupedQuery) or config.indexer:
        return None
    widths = shape.rank, shape.rotary_dim, shape.plain_dim, shape.value_dim
    return ExpandedHeads(queries, *widths, shape.scale, layout.mesh.cp)


def index_heads(config: Config) -> IndexHeads | None:
    shape = config.indexer
    return shape and IndexHeads(shape.heads, _kernel_width(shape.dim, 128), shape.top, shape.pool)


def _kernel_width(dim: int, *widths: int) -> int:
    """The next width that every kernel takes. Heads are padded to it with zeros, which no real Kimi or GLM needs."""
    return next((width for width in widths if width >= dim), dim + -dim % 16)
