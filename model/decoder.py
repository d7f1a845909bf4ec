"""The one decoder, as one device of a mesh sees it."""

import functools
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from ..kernels.backend import Kernels
from ..kernels.batch import Batch
from ..sharding.layout import Layout
from .cache import CacheSpec
from .config import Config, GroupedQuery
from .drafts.dspark import DSpark, over_blocks
from .drafts.eagle import Eagle
from .drafts.mtp import Mtp
from .layers.block import Carry, Layers
from .layers.parameters import Linear, Norm, Stack, Table, projection
from .layers.residual import Stream, connect
from .module import Module
from .stages import cut_layers
from .step import Choice, ForwardBatch, Memory, Pool, Position, begin_step, index_heads
from .vision.tower import Tower

LONGEST_PERIOD = 8  # layers


class Handed(NamedTuple):
    """From one stage of a pipeline to the next."""

    stream: Stream
    taps: dict[int, Any]  # by layer: the inputs [T, hidden] that a draft head will read


class Passed(NamedTuple):
    hidden: Any  # [T, hidden], after the last norm; or a Handed, if there are more stages
    pool: Pool
    load: jax.Array | None  # [the model's layers, slots]: the rows that experts had, in the whole stage
    states: jax.Array | None  # [T, hidden]: what a draft head reads


class Drafted(NamedTuple):
    """A draft head's layer, at some rows."""

    residual: jax.Array
    chosen: Choice | None


class Decoder(Module):
    def __init__(
        self,
        config: Config,
        dtype: DTypeLike = jnp.bfloat16,
        kv_dtype: DTypeLike = jnp.bfloat16,
        formats: Sequence[Hashable] | None = None,
        layout: Layout | None = None,
        layers: range | None = None,
    ) -> None:
        """Layers of one kind share a stack if their `formats` are equal. A pipeline's stage has some `layers`."""
        self.config, self.dtype, self.kv_dtype = config, dtype, kv_dtype
        self.layout = layout = layout or Layout()
        if layout.mesh.ep > 1 and not any(kind.has_experts for kind in config.layers):
            raise ValueError(f"ep is {layout.mesh.ep}, but the model has no experts")
        if layout.mesh.cp > 1 and isinstance(config.attention, GroupedQuery):
            raise ValueError(f"cp is {layout.mesh.cp}, but only latent attention (MLA) splits its pages by position")
        cut_layers(config, layout.mesh.pp)
        self.layers = layers = layers or range(len(config.layers))
        keys = list(zip(config.layers, formats or config.layers, strict=True))[layers.start : layers.stop]
        distinct = list(dict.fromkeys(keys))
        self.order = tuple(map(distinct.index, keys))  # each layer's stack
        stacks = [
            Stack(tuple(f"model.layers.{n}." for n, other in zip(layers, keys, strict=True) if other == key), layout)
            for key in distinct
        ]
        self.stacks = nnx.List(
            Layers(stack, config, key[0], dtype) for stack, key in zip(stacks, distinct, strict=True)
        )

        top, vocab = Stack(("",), layout), layout.spread("embedding_vocab", config.vocab)
        head = config.head if self.is_last else None
        if self.is_first or head:
            # Apart from the head even when the two are tied, as kernels reorder and quantise the head.
            self.embedding = Table(top, {"model.embed_tokens.weight": (vocab, config.hidden)})
        self.residual = connect(top, config, "output", dtype)
        if self.is_last:
            self.norm = Norm(top, "model.norm", config.hidden, config.norm_eps)
            self.head = projection(top, config.hidden, {"lm_head": layout.spread("head_vocab", config.vocab)})
        self.drafter = head and (DSpark if head.block else Eagle if head.taps else Mtp)(
            head, config.vocab, layout, dtype
        )
        self.tower: Tower | None = None  # given to the share that is served, if there is room for it

    @property
    def is_first(self) -> bool:
        return self.layers.start == 0

    @property
    def is_last(self) -> bool:
        return self.layers.stop == len(self.config.layers)

    @property
    def cache(self) -> CacheSpec:
        config, head = self.config, self.config.head if self.is_last else None
        own = replace(config, layers=config.layers[self.layers.start : self.layers.stop], head=head)
        return CacheSpec.of(own, self.layout, self.kv_dtype, self.dtype)

    def handed_shapes(self, tokens: int) -> Handed:
        """Of what it gets from the stage before it."""
        rows, head = jax.ShapeDtypeStruct((tokens, self.config.hidden), jnp.float32), self.config.head
        taps = {layer: rows for layer in (head.taps if head else ()) if layer < self.layers.start}
        return Handed(jax.eval_shape(self.residual.start, rows), taps)

    def __call__(
        self,
        tokens: jax.Array,
        batch: Batch,
        pool: Pool,
        kernels: Kernels,
        may_write: jax.Array | None = None,
        seen: jax.Array | None = None,
        handed: Handed | None = None,
    ) -> Passed:
        """Appends the batch's tokens [T] to the pool.

        A sequence that `may_write` [S] denies leaves the pool as it is, and its results mean nothing.
        A negative token is of an image: its embedding is row ~token of `seen`.
        """
        config, order = self.config, self.order
        step, taps = (
            begin_step(config, self.layout, batch, pool, kernels, may_write),
            config.head.taps if config.head else (),
        )
        stream, inputs = handed or self._begin(tokens, seen)
        memory = self._memory(config, pool._replace(draft=None), len(tokens))
        carry = Carry(stream, memory, step.exchange and step.exchange.no_load(len(config.layers)))
        first, stop, inputs = self.layers.start, self.layers.stop, dict(inputs)
        for start, end in itertools.pairwise(sorted({first, stop, *(layer for layer in taps if layer in self.layers)})):
            if start in taps and start:
                inputs[start] = self._tap(carry.stream, start, step).astype(jnp.float32)
            done = [jnp.int32(order[: start - first].count(stack)) for stack in range(len(self.stacks))]
            carry = self._run(order[start - first : end - first], done, step, 0, carry)
        pool = carry.memory.pool._replace(draft=pool.draft)
        load = step.exchange.whole_load(carry.load) if step.exchange and carry.load is not None else None
        if not self.is_last:
            return Passed(Handed(carry.stream, inputs), pool, load, None)
        if stop in taps:
            inputs[stop] = self._tap(carry.stream, stop, step)
        hidden = self.norm(self.residual.finish(carry.stream, step), 0, self.dtype)
        states = self.drafter and self.drafter.read(hidden, [inputs[layer] for layer in taps], step)
        return Passed(hidden, pool, load, states)

    def logits(self, hidden: jax.Array, count: jax.Array, kernels: Kernels) -> jax.Array:
        """[R, vocab] in float32, of which the first `count` rows are computed."""
        return _project(self.head, hidden, count, kernels)[:, : self.config.vocab] * self.config.logit_scale

    def draft(
        self,
        following: jax.Array,
        states: jax.Array,
        batch: Batch,
        pool: Pool,
        kernels: Kernels,
        may_write: jax.Array,
        first: tuple[jax.Array, Drafted] | None = None,
    ) -> tuple[Drafted, Pool]:
        """Appends the batch's rows to the head's pages. Each is of a state, and of the token that follows it.

        For a later draft, `first` has the positions of the first one's rows, and those rows.
        """
        head = self.config.head
        assert head and isinstance(self.drafter, Eagle | Mtp) and pool.draft
        chooser, memory = None, self._memory(head.config, pool.draft, len(states))
        if first and head.shares_choice:
            chooser, memory = first[0], Memory(pool.draft, first[1].chosen)
        step = begin_step(head.config, self.layout, batch, pool.draft, kernels, may_write, chooser)
        residual, memory = self.drafter(self._embed(following), states, memory, step)
        return Drafted(residual, memory.chosen if head.shares_choice else None), pool._replace(draft=memory.pool)

    def draft_logits(self, residual: jax.Array, count: jax.Array, kernels: Kernels) -> tuple[jax.Array, jax.Array]:
        """As `logits`, with the states that the next draft reads."""
        assert isinstance(self.drafter, Eagle | Mtp)
        hidden, states = self.drafter.finish(residual)
        logits = self._own_logits(hidden, count, kernels)
        return self.drafter.vocabulary.spread(logits) if isinstance(self.drafter, Eagle) else logits, states

    def remember(self, states: jax.Array, batch: Batch, pool: Pool, kernels: Kernels, may_write: jax.Array) -> Pool:
        """Appends the batch's rows to a DSpark head's pages."""
        assert self.config.head and isinstance(self.drafter, DSpark) and pool.draft
        step = begin_step(self.config.head.config, self.layout, batch, pool.draft, kernels, may_write)
        return pool._replace(draft=self.drafter.remember(states, Memory(pool.draft, None), step).pool)

    def draft_blocks(self, last: jax.Array, batch: Batch, pool: Pool, kernels: Kernels) -> tuple[jax.Array, Pool]:
        """Each sequence of the batch is a block, which begins with its `last` token [S].

        Gives [S, drafts, the head's vocabulary], for `DSpark.follow`.
        """
        assert self.config.head and isinstance(self.drafter, DSpark) and pool.draft
        block, rows = self.drafter.block, batch.tokens // len(last)
        drafts, tokens = rows - block.lag, jnp.where(jnp.arange(rows) == 0, last[:, None], block.mask).ravel()
        step = begin_step(self.config.head.config, self.layout, batch, pool.draft, kernels, None)
        step = over_blocks(step, batch, block.together(drafts))
        hidden, memory = self.drafter(self._embed(tokens), Memory(pool.draft, None), step)
        hidden = hidden.reshape(len(last), rows, -1)[:, block.lag :].reshape(len(last) * drafts, -1)
        logits = self._own_logits(hidden, step.count[0] // rows * drafts, kernels)
        return logits.reshape(len(last), drafts, -1), pool._replace(draft=memory.pool)

    def _begin(self, tokens: jax.Array, seen: jax.Array | None) -> Handed:
        embeddings, head = self._embed(tokens) * self.config.embedding_scale, self.config.head
        if seen is not None:
            embeddings = jnp.where(tokens[:, None] < 0, seen[jnp.maximum(~tokens, 0)], embeddings)
        return Handed(self.residual.start(embeddings), {0: embeddings} if head and 0 in head.taps else {})

    def _own_logits(self, hidden: jax.Array, count: jax.Array, kernels: Kernels) -> jax.Array:
        """Over the draft head's vocabulary."""
        assert self.config.head
        if isinstance(self.drafter, Eagle | DSpark) and (own := self.drafter.vocabulary.head):
            return _project(own, hidden, count, kernels)[:, : self.config.head.config.vocab]
        return self.logits(hidden, count, kernels)

    def _tap(self, stream: Stream, layers: int, step: ForwardBatch) -> jax.Array:
        """What a draft head reads after so many layers."""
        if not (self.config.head and self.config.head.taps_mix):
            return self.residual.tap(stream, layers)
        if layers == len(self.config.layers):
            return self.residual.finish(stream, step)
        *before, stack = self.order[: layers - self.layers.start + 1]
        at = Position.first()._replace(stack=jnp.int32(before.count(stack)), model=jnp.int32(layers))
        return self.stacks[stack].to_attention.read(stream, at, step)[0]

    def _memory(self, config: Config, pool: Pool, tokens: int) -> Memory:
        counts = jnp.zeros(tokens, jnp.int32) if self.layout.mesh.cp > 1 else None
        heads = index_heads(config)
        return Memory(pool, heads and Choice(jnp.zeros((tokens, heads.width), jnp.int32), counts))

    @jax.named_scope("embedding")
    def _embed(self, tokens: jax.Array) -> jax.Array:
        vocab = self.embedding.source.parts[0][1][0]
        own = vocab.split.gather(tokens) - vocab.start()
        rows = jnp.where(((own >= 0) & (own < vocab.share))[:, None], self.embedding[0, own], 0)
        return vocab.split.reduce(rows, self.dtype).astype(jnp.float32)

    def _run(
        self, order: tuple[int, ...], done: list[jax.Array], step: ForwardBatch, turn: jax.Array | int, carry: Carry
    ) -> Carry:
        """Runs the layers in `order` for the `turn`-th time, with `done` layers of each stack before the first time.

        Whatever repeats is scanned, so that it compiles once.
        """
        done = [count + turn * order.count(stack) for stack, count in enumerate(done)]
        if len(order) == 1:
            kinds = [(count, stack.kind) for count, stack in zip(done, self.stacks, strict=True)]
            indexers = sum(count for count, kind in kinds if kind.has_indexer)
            paged = sum(count for count, kind in kinds if not kind.is_recurrent)
            recurrent = sum(count for count, kind in kinds if kind.is_recurrent)
            at = Position(
                done[order[0]], *map(jnp.asarray, (self.layers.start + sum(done), indexers, paged, recurrent))
            )
            return self.stacks[order[0]](carry, at, step)
        for body, times in find_repeats(order):
            carry = jax.lax.fori_loop(0, times, functools.partial(self._run, body, done, step), carry)
            done = [count + times * body.count(stack) for stack, count in enumerate(done)]
        return carry


@jax.named_scope("head")
def _project(head: Linear, hidden: jax.Array, count: jax.Array, kernels: Kernels) -> jax.Array:
    split = head.source.split
    rows = split.gather(hidden)
    sizes = jnp.full(1, count if split.ranks == 1 else len(rows))
    return split.join_columns(head(rows, jnp.int32(0), sizes, kernels, jnp.float32))


def find_repeats(order: tuple[int, ...]) -> list[tuple[tuple[int, ...], int]]:
    """Cuts a sequence into (body, times), each as long as can be: 0 1 1 2 1 1 2 is 0 once, and 1 1 2 twice."""

    def times(period: int) -> int:
        return next(n for n in range(len(order) + 1) if order[n * period : (n + 1) * period] != order[:period])

    repeats = []
    while order:
        periods = [1, *(period for period in range(2, LONGEST_PERIOD + 1) if times(period) > 1)]
        period = max(periods, key=lambda period: period * times(period))
        repeats.append((order[:period], times(period)))
        order = order[period * times(period) :]
    return repeats
