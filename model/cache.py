"""What a model keeps of tokens and requests. The pool, the planner and transfers all take their shapes from here."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ..kernels.latent_attention import LatentPages
from ..kernels.paged_attention import Heads
from ..kernels.pages import PAGE_SIZE, Pages
from ..sharding.layout import Layout, Shard
from .config import Config, Delta, GroupedQuery
from .recurrence import States
from .step import Pool, Scratch, attention_heads, delta_heads, index_heads, kv_heads, query_heads, state_width


class Part(NamedTuple):
    """A row for each token, or for each few, in some of the layers."""

    layers: int
    row: tuple[int, ...]  # on one device
    ways: int = 1  # devices to which its pages are dealt
    page_rows: int = PAGE_SIZE


class StateSpec(NamedTuple):
    """What the recurrent layers keep of a request."""

    layers: int
    shape: Delta
    heads: Shard  # how a rank's devices share axis 2 of every array of States
    dtype: DTypeLike  # of activations

    def states(self, count: int) -> States:
        start, width = (self.layers, count, self.heads.share), state_width(self.shape)
        history = jnp.zeros((*start, self.shape.taps - 1, 3, self.shape.dim), self.dtype)
        return States(jnp.zeros((*start, width, width), jnp.float32), history)

    def block(self) -> States:
        """A snapshot outside the pool, as shapes: [layers, 1, 1, heads, ...], like one page that is split by head."""
        shapes = _shapes_of(StateSpec.states, self, 1)
        return jax.tree.map(lambda each: each.update(shape=(each.shape[0], 1, *each.shape[1:])), shapes)

    def logs(self, slots: int, tentative: int) -> jax.Array:
        """A row has the inputs of the three convolutions, of the decay and of beta."""
        heads, dim = self.heads.share, self.shape.dim
        return jnp.zeros((self.layers, slots, tentative, heads * (4 * dim + 1)), self.dtype)


class RingSpec(NamedTuple):
    """What pooled indexers keep of a request."""

    layers: int
    pool: int
    dim: int
    dtype: DTypeLike

    def rings(self, slots: int, tentative: int) -> jax.Array:
        """A row has a key and its gates."""
        return jnp.zeros((self.layers, slots, self.pool - 1 + tentative, 2 * self.dim), self.dtype)


@dataclass(frozen=True)
class CacheSpec:
    parts: dict[str, Part]
    dtype: DTypeLike
    heads: Shard | None  # how a rank's devices share a row; None if each has all of it
    copies: int  # the devices that hold each value
    draft: "CacheSpec | None" = None  # a draft head's. Unless it drafts blocks, a row depends on the next token too
    state: StateSpec | None = None
    ring: RingSpec | None = None

    def __hash__(self) -> int:
        return hash((*self.parts.items(), self.heads, self.state))

    @staticmethod
    def of(config: Config, layout: Layout, dtype: DTypeLike, activations: DTypeLike) -> "CacheSpec":
        """A model that `--layers` cut before its first layer with pages gets them for one: all else counts in pages."""
        heads, shape = attention_heads(config, layout), config.attention
        recurrent = sum(kind.is_recurrent for kind in config.layers)
        layers, indexers = max(len(config.layers) - recurrent, 1), max(sum(k.has_indexer for k in config.layers), 1)
        draft = config.head and CacheSpec.of(config.head.config, layout, dtype, activations)
        if isinstance(heads, Heads):
            assert isinstance(shape, GroupedQuery)
            shard = kv_heads(shape, layout)
            copies = layout.mesh.tp // query_heads(config, layout).split.ways * shard.copies
            return CacheSpec({"kv": Part(layers, heads.cached_row)}, dtype, shard, copies, draft)
        ways, own = heads.ways, config.indexer
        parts = {"latent": Part(layers, (heads.latent,), ways)}
        if heads.rotary:
            parts["rotary"] = Part(layers, (heads.rotary,), ways)
        if indexer := index_heads(config):  # whole on every device, so that one of them can make a row's whole choice
            parts["index_keys"] = Part(indexers, (indexer.dim,), page_rows=indexer.page_rows)
        state = config.delta and StateSpec(recurrent, config.delta, delta_heads(config.delta, layout), activations)
        ring = RingSpec(indexers, own.pool, own.dim, activations) if own and own.pool > 1 else None
        return CacheSpec(parts, dtype, None, layout.mesh.tp // ways, draft, state, ring)

    def empty(self, pages: int, states: int = 0, slots: int = 0, tentative: int = 1) -> Pool:
        """One device's share of a pool. A sequence has at most `tentative` rows in a step that may be taken back.

        Without `states` or `slots`, the pool has None in their place.
        """
        made = {
            name: Pages.empty(layers, pages // ways, row, self.dtype, page_rows)
            for name, (layers, row, ways, page_rows) in self.parts.items()
        }
        kv = made.get("kv") or LatentPages(made["latent"], made.get("rotary"))
        pool = Pool(kv, made.get("index_keys"), self.draft and self.draft.empty(pages, states, slots, tentative))
        if states and self.state:
            pool = pool._replace(states=self.state.states(states))
        if slots and (self.state or self.ring):
            log, rings = (
                self.state and self.state.logs(slots, tentative),
                self.ring and self.ring.rings(slots, tentative),
            )
            pool = pool._replace(scratch=Scratch(log, rings))
        return pool

    def share(self, pages: int, states: int = 0, slots: int = 0, tentative: int = 1) -> Pool:
        """The same, as shapes."""
        return _shapes_of(CacheSpec.empty, self, pages, states, slots, tentative)

    def shapes(self, pages: int) -> Pool:
        """Of a block outside the pool, which has all of its pages."""
        return self._undealt().share(pages)

    @property
    def whole(self) -> "CacheSpec":
        """As one device alone would have it."""
        parts = self._undealt().parts
        if self.heads:
            parts["kv"] = (kv := parts["kv"])._replace(row=(kv.row[0], self.heads.size, *kv.row[2:]))
        state = self.state and self.state._replace(heads=Shard.of(self.state.heads.size))
        return replace(self, parts=parts, heads=None, copies=1, draft=self.draft and self.draft.whole, state=state)

    def _undealt(self) -> "CacheSpec":
        parts = {name: part._replace(ways=1) for name, part in self.parts.items()}
        return replace(self, parts=parts, draft=self.draft and self.draft._undealt())


@functools.lru_cache(1024)
def _shapes_of[T](make: Callable[..., T], *arguments: object) -> T:
    """Tracing is slow, and a planner asks for the same ones for many meshes."""
    return jax.eval_shape(lambda: make(*arguments))
