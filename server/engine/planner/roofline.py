"""Estimates of one pass on the Hopper kernels, from the shapes on one device. None has been checked on a GPU.

A pass costs a fixed time for each launch. Each kernel then takes as long as its bytes or its arithmetic would,
whichever is longer, at the share of the GPU's peak that good kernels attain. Nothing overlaps, and tokens choose their
experts at random. Sizes may be arrays, so that a search estimates all its cases for a mesh at once.
"""

import math
from collections import Counter
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ....checkpoints.stored import linears
from ....kernels.pages import PAGE_SIZE
from ....model.config import Blocks, GroupedQuery, Streams
from ....model.decoder import Decoder
from ....model.drafts.dspark import DSpark
from ....model.drafts.mtp import Mtp
from ....model.layers.experts import Experts
from ....model.layers.parameters import Linear
from ....model.step import attention_heads, context_group, expanded_heads
from ....sharding.traffic import Collective, gathering, reducing
from .costs import Number, Times
from .links import Links
from .machine import Machine
from .memory import size_of

ACTIVATION_BYTES = 2
RESIDUAL_BYTES = 24  # that a layer's two sums and two norms move for each value of a row
RECURRENT_BYTES = 48  # likewise, for the convolutions, the decay and the gate of a recurrent layer
RECURRENT_LAUNCHES = 9  # of XLA's, more than a layer with pages has
QUERY_ROWS = 64  # attention multiplies tiles of so many, however few are real
EXPANDED_TOKENS = 195  # a longer chunk expands latents to keys and values
STEP_LAUNCHES = 25  # once a step in each stage: the embedding, page tags and schedules
SAMPLING_LAUNCHES, SAMPLING_PASSES = 20, 8  # over the logits


class Launches(NamedTuple):
    """Of a decode step's forward pass. tests/bench/test_full_size.py holds them to the compiled count."""

    pallas: int
    xla: int
    collectives: int


class Rows(NamedTuple):
    """Sequences of a pass that are alike."""

    sequences: Number
    own: Number  # of them on the busiest rank, for which the others wait
    tokens: Number  # new ones, of each
    context: Number  # the others that a token sees
    drawn: Number = 1  # of its tokens, those that are sampled from


class Matrix(NamedTuple):
    """One layer of a Linear, on one device."""

    groups: int
    outputs: int
    inputs: int
    size: float  # in bytes
    ranks: int  # whose rows it gets
    slots: int  # for experts, on all devices; 1 if it is dense
    ways: int  # to which those are dealt

    @staticmethod
    def of(linear: Linear) -> "Matrix":
        source, layers = linear.source, linear.shape[0]
        size = size_of(linear.weights.get_value()) / layers
        return Matrix(*linear.shape[1:], size, source.split.ranks, source.experts.size, source.experts.split.ways)


class Step:
    """One pass through every stage, up to the tokens that it draws: of the model without its head, or of that alone."""

    def __init__(self, decoder: Decoder, machine: Machine, *, of_head: bool = False) -> None:
        self._decoder, self._machine, self._config, head = decoder, machine, decoder.config, decoder.head
        self._mesh, self._links = decoder.layout.mesh, Links(decoder.layout.mesh, machine)
        pool, blocks = decoder.cache.shapes(1), [decoder.stacks[index] for index in decoder.order]
        matrices = linears(decoder.stacks)
        if of_head:
            drafter, declared = decoder.drafter, decoder.config.head
            assert drafter and declared and pool.draft
            layer, own = (drafter.layer, None) if isinstance(drafter, Mtp) else (drafter, drafter.vocabulary.head)
            self._config, pool, head = declared.config, pool.draft, own or decoder.head
            apart = [head, drafter.join, drafter.markov] if isinstance(drafter, DSpark) else [head]
            blocks, matrices = [layer] * len(self._config.layers), [m for m in linears(drafter) if m not in apart]
        self._matrices, self._head, self._head_split = Counter[Matrix](), Matrix.of(head), head.source.split
        for linear in matrices:
            self._matrices[Matrix.of(linear)] += linear.shape[0]
        self._sums = Counter([decoder.embedding.source.parts[0][1][0].split])  # by the devices that add them up
        self._sums.update(layers.attention.out.source.split for layers in blocks)
        self._sums.update(layers.mlp.split for layers in blocks if not isinstance(layers.mlp, Experts))
        self._routed = [layers.mlp for layers in blocks if isinstance(layers.mlp, Experts)]
        self._heads = attention_heads(self._config, decoder.layout).queries
        self._expanded = expanded_heads(self._config, decoder.layout)
        self._ways = context_group(self._config, decoder.layout).ways
        self._paged = sum(not kind.is_recurrent for kind in self._config.layers)
        self._indexers = sum(kind.has_indexer for kind in self._config.layers)
        self._token_bytes, self._key_bytes = (size_of(part) / PAGE_SIZE for part in (pool.kv, pool.index_keys))
        self._state = None if of_head else decoder.cache.state
        self._state_bytes = size_of(self._state.block()) if self._state else 0
        self._stages = 1 if of_head else self._mesh.pp
        self._handed_bytes = size_of(decoder.handed_shapes(1)) if self._stages > 1 else 0
        self.launches = self._count_launches()

    def spread(self, sequences: Number, tokens: Number, context: Number, drawn: Number = 1) -> Rows:
        """Evenly over the ranks."""
        return Rows(sequences, np.ceil(sequences / self._mesh.dp), tokens, context, drawn)

    def seconds(self, sequences: int, tokens: int, context: float) -> float:
        return float(self.times(self.spread(sequences, tokens, context)).total)

    def times(self, *batch: Rows) -> Times:
        times, costs = Times(), self._machine.costs
        rows, drawn = sum(each.own * each.tokens for each in batch), sum(each.own * each.drawn for each in batch)
        times.add("launches", "pallas_seconds", self.launches.pallas * costs.pallas_seconds)
        times.add("launches", "xla_seconds", self.launches.xla * costs.xla_seconds)
        self._weights(times, rows, sum(each.sequences * each.tokens for each in batch), drawn)
        for each in batch:
            self._attention(times, each)
            self._selection(times, each)
            self._recurrence(times, each)
        self._collectives(times, rows)
        self._sharing_context(times, rows)
        self._sampling(times, drawn)
        return times

    def matrix_times(self, linear: Linear, rows: Number) -> Times:
        """Of all its layers, outside the pass."""
        times = Times({("launches", "pallas_seconds"): linear.shape[0] * self._machine.costs.pallas_seconds})
        self._matmul(times, "the dense layers", Matrix.of(linear), linear.shape[0], 1, rows)
        return times

    def _count_launches(self) -> Launches:
        config, layers, paged, indexers = self._config, len(self._config.layers), self._paged, self._indexers
        routed, is_latent = len(self._routed), not isinstance(config.attention, GroupedQuery)
        # Attention, its merge and a latent's write; choosing and sorting; an indexer's write, selection and merges.
        pallas = self._matrices.total() + (2 + is_latent) * paged + (layers - paged) + 2 * routed + 5 * indexers
        # Norms, rotation, the residual and loops' counters. XLA also writes keys and values, and rounds them to FP8.
        each = 7 if is_latent else 16 if self._decoder.kv_dtype == jnp.float8_e4m3fn else 9
        xla = each * layers + routed + 4 * indexers + STEP_LAUNCHES * self._stages
        xla += RECURRENT_LAUNCHES * (layers - paged)
        pallas += 2 * layers * bool(config.residual)  # each sublayer reads it by a kernel
        if isinstance(config.residual, Streams):  # which it projects first, and writes apart from the next norm
            pallas, xla = pallas + 2 * layers, xla + 2 * layers
        collectives = sum(len(gathering(split, 1) + reducing(split, 1)) for split in self._sums.elements())
        if self._routed:
            traffic = self._routed[0].traffic(1, ACTIVATION_BYTES)
            xla, collectives = xla + routed * traffic.launches, collectives + routed * len(traffic.collectives)
        if self._ways > 1:  # a choice that is dealt has no pieces to merge, so one merge replaces another
            pallas, xla = pallas + paged * (not indexers), xla + 2 * paged + 6 * indexers
            collectives += 2 * paged
        return Launches(pallas, xla, collectives)

    def _weights(self, times: Times, rows: Number, all_rows: Number, drawn: Number) -> None:
        config, work = self._config, "the dense layers"
        for matrix, layers in self._matrices.items():
            if matrix.slots > 1:
                self._experts(times, matrix, layers, all_rows if matrix.ranks > 1 else rows)
            else:  # idle ranks' padding is multiplied too
                self._matmul(times, work, matrix, layers, matrix.groups, matrix.ranks * rows * matrix.groups)
        self._matmul(times, work, self._head, 1, 1, self._head.ranks * drawn)
        self._move(times, work, len(config.layers) * rows * config.hidden * self._residual_bytes())

    def _experts(self, times: Times, matrix: Matrix, layers: int, tokens: Number) -> None:
        """A redundant copy is one more expert to read: with even routing it has nothing to even out."""
        routing = self._config.routing
        assert routing
        choices, chance = tokens * routing.per_token, 1 - (1 - routing.per_token / matrix.slots) ** tokens
        read = np.minimum(_busiest(matrix.groups, chance, matrix.ways), choices)
        rows = _busiest(choices, 1 / matrix.ways, matrix.ways)
        self._matmul(times, "the experts", matrix, layers, read, rows)
        # Each row of results is read again, by the next matmul's activation or by the sum over a token's choices.
        self._move(times, "the experts", layers * rows * matrix.outputs * ACTIVATION_BYTES)

    def _matmul(self, times: Times, work: str, matrix: Matrix, layers: int, groups_read: Number, rows: Number) -> None:
        moved = groups_read * (matrix.size / matrix.groups) + rows * (matrix.inputs + matrix.outputs) * ACTIVATION_BYTES
        self._kernel(times, work, "matmul", layers, moved, rows * (2 * matrix.outputs * matrix.inputs))

    def _attention(self, times: Times, rows: Rows) -> None:
        shape, indexer, heads, ways = self._config.attention, self._config.indexer, self._heads, self._ways
        width = 2 * shape.dim if isinstance(shape, GroupedQuery) else 2 * shape.rank + shape.rotary_dim
        tokens, context, expanded = rows.tokens, rows.context, self._expanded
        if indexer:  # sparse queries share neither rows nor tiles. A device's part of a choice ends within a page
            read = tokens * (np.minimum(context, indexer.top) / ways + PAGE_SIZE / 2 * (ways > 1))
            products = read * _whole_tiles(heads) * width
        else:
            queries = tokens * _whole_tiles(heads) if ways > 1 else _whole_tiles(tokens * heads)
            read, products = context / ways, context / ways * queries * width
            if expanded and expanded.suits_hopper:
                is_long, reached = tokens > EXPANDED_TOKENS, (context + tokens / 2) / ways
                wide = heads * (tokens * context / ways * expanded.pair_cost + reached * expanded.expansion_cost)
                read, products = np.where(is_long, reached, read), np.where(is_long, wide, products)
        moved, flops = rows.own * read * self._token_bytes, 2 * rows.own * products * max(self._paged, 1)
        self._kernel(times, "attending", "attention", 1, moved, flops)

    def _selection(self, times: Times, rows: Rows) -> None:
        if indexer := self._config.indexer:
            scores = np.ceil(rows.own * rows.tokens / self._ways) * rows.context / indexer.pool
            moved = np.ceil(rows.own / self._ways) * rows.context * self._key_bytes
            flops = 2 * scores * indexer.heads * indexer.dim * max(self._indexers, 1)
            self._kernel(times, "choosing tokens", "attention", 1, moved, flops)

    def _recurrence(self, times: Times, rows: Rows) -> None:
        """Each state is read and written once. Its rows follow each other, so few heads leave most SMs idle."""
        if state := self._state:
            costs, values = self._machine.costs, state.layers * rows.tokens * state.heads.share * state.shape.dim
            moved = rows.own * (2 * self._state_bytes + values * RECURRENT_BYTES)
            moving = moved / (costs.other_memory_share * self._machine.gpu.bytes_per_second)
            in_turn = state.layers * rows.tokens * costs.recurrent_row_seconds
            times.add_longer("recurrence", 1, other_memory_share=moving, recurrent_row_seconds=in_turn)

    def _residual_bytes(self) -> float:
        match self._config.residual:
            case Streams(count):
                return RESIDUAL_BYTES * count
            case Blocks(size):  # each sublayer reads half of the blocks, on average
                return RESIDUAL_BYTES + ACTIVATION_BYTES * len(self._config.layers) / size
        return RESIDUAL_BYTES

    def _collectives(self, times: Times, rows: Number) -> None:
        size = rows * self._config.hidden * ACTIVATION_BYTES
        for split, count in self._sums.items():
            self._links.run(times, "the sums across devices", gathering(split, size) + reducing(split, size), count)
        if layers := len(self._routed):
            work, traffic = "dispatch to the experts", self._routed[0].traffic(rows, ACTIVATION_BYTES)
            self._links.run(times, work, traffic.collectives, layers)
            self._move(times, work, layers * traffic.copied)
            if self._mesh.stage_devices > self._machine.per_host:  # within one host, it is part of the CUDA graph
                submitting = layers * traffic.submissions * self._machine.costs.submission_seconds
                times.add("launches", "submission_seconds", submitting)
        if self._handed_bytes:
            self._links.hop(times, rows * self._handed_bytes)

    def _sharing_context(self, times: Times, rows: Number) -> None:
        """All of a group's queries come to each device, and its results go back. XLA lays out each before and after."""
        shape, indexer = self._config.attention, self._config.indexer
        if self._ways == 1 or isinstance(shape, GroupedQuery) or not self._paged:
            return
        others, head = (1 - 1 / self._ways) * rows, self._heads * ACTIVATION_BYTES
        choices = indexer.top * 4 * self._indexers / self._paged if indexer else 0
        queries = Collective("all-gather", ("cp",), others * (head * (shape.plain_dim + shape.rotary_dim) + choices))
        results = Collective("all-to-all", ("cp",), others * head * shape.value_dim)
        self._links.run(times, "sharing contexts", [queries, results], self._paged)
        self._move(times, "sharing contexts", 4 * self._paged * (queries.sent + results.sent))

    def _sampling(self, times: Times, rows: Number) -> None:
        split, logits = self._head_split, 4 * rows * self._config.vocab
        joining = gathering(split, rows * self._config.hidden * ACTIVATION_BYTES)
        joining += [Collective("all-to-all", ("dp",), logits / split.ways * (split.ranks - 1))] * (split.ranks > 1)
        joining += [Collective("all-gather", ("tp",), logits * (1 - 1 / split.mesh.tp))] * ("tp" in split.spans)
        self._links.run(times, "sampling", joining)
        times.add("sampling", "xla_seconds", SAMPLING_LAUNCHES * self._machine.costs.xla_seconds)
        self._move(times, "sampling", SAMPLING_PASSES * logits)

    def _kernel(self, times: Times, work: str, kind: str, count: int, moved: Number, flops: Number) -> None:
        gpu, costs, memory, arithmetic = self._machine.gpu, vars(self._machine.costs), *_SHARES[kind]
        moving, computing = moved / (costs[memory] * gpu.bytes_per_second), flops / (costs[arithmetic] * gpu.flops)
        times.add_longer(work, count, **{memory: moving, arithmetic: computing})

    def _move(self, times: Times, work: str, size: Number) -> None:
        rate = self._machine.costs.other_memory_share * self._machine.gpu.bytes_per_second
        times.add(work, "other_memory_share", size / rate)


_SHARES = {kind: (f"{kind}_memory_share", f"{kind}_flops_share") for kind in ("matmul", "attention")}


def _whole_tiles(rows: Number) -> Number:
    return rows + -rows % QUERY_ROWS


def _busiest(tries: Number, chance: Number, devices: int) -> Number:
    """About the largest of several devices' binomial counts: the others wait for it."""
    return np.minimum(tries, tries * chance + np.sqrt(2 * tries * chance * (1 - chance) * math.log(devices)))
