"""Estimates of speed on the Hopper kernels, from the shapes on one device. None has been checked on a GPU.

A step costs a fixed time for each launch. Each kernel then takes as long as its bytes or its arithmetic would,
whichever is longer, at the share of the GPU's peak that good kernels attain. Nothing overlaps, and tokens choose their
experts at random. docs/planning.md sets the results beside published ones.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp

from ....checkpoints.stored import linears
from ....kernels.pages import PAGE_SIZE
from ....model.config import Blocks, GroupedQuery, Streams
from ....model.decoder import Decoder
from ....model.drafts.dspark import DSpark
from ....model.drafts.mtp import Mtp
from ....model.layers.experts import Experts
from ....model.layers.parameters import Linear
from ....model.step import attention_heads, context_group, expanded_heads
from ....sharding.split import Split
from .machine import Machine
from .memory import Footprint, size_of

TYPICAL_PROMPT, TYPICAL_CONTEXT, LONG_PROMPT = 7168, 8192, 131072

PALLAS_SECONDS, XLA_SECONDS = 4.5e-6, 1.7e-6  # for a launch that has next to no work
# For a small collective: XLA's own all-reduce over NVLink, a call of NCCL within a host, and one across hosts.
ALL_REDUCE_SECONDS, NCCL_SECONDS, NETWORK_SECONDS = 8e-6, 15e-6, 30e-6
MEMORY_SHARE, LINK_SHARE = 0.75, 0.8  # of peak bandwidth
MATMUL_SHARE, ATTENTION_SHARE = 0.6, 0.75  # of peak arithmetic; only attention's padding is counted apart

ACTIVATION_BYTES = 2
RESIDUAL_BYTES = 24  # that a layer's two sums and two norms move for each value of a row
RECURRENT_BYTES = 48  # likewise, for the convolutions, the decay and the gate of a recurrent layer
RECURRENT_ROW_SECONDS = 5e-8  # about 3 µs for each chunk of 64
RECURRENT_LAUNCHES = 9  # of XLA's, more than a layer with pages has
QUERY_ROWS = 64  # attention multiplies tiles of so many, however few are real
EXPANDED_TOKENS = 195  # a longer chunk expands latents to keys and values
STEP_LAUNCHES = 25  # once a step: the embedding, page tags and schedules
SAMPLING_LAUNCHES, SAMPLING_PASSES = 20, 8  # over the logits


class Launches(NamedTuple):
    """Of a decode step's forward pass. tests/bench/test_full_size.py holds them to the compiled count."""

    pallas: int
    xla: int
    collectives: int


@dataclass(frozen=True)
class Estimate:
    context: int
    streams: int  # as many as may run, and as the pool holds at that context
    prompt_tokens: int
    stream_seconds_per_token: float  # of one stream alone
    decode_tokens_per_second: float  # of them all
    prefill_tokens_per_second: float  # with every rank busy
    ttft_seconds: float  # of a prompt that is alone, and so has one rank
    long_ttft_seconds: float  # likewise, for LONG_PROMPT tokens or the most that the model was made for
    long_decode_tokens_per_second: float  # of as many streams of that length as fit
    breakdown: dict[str, float]  # the seconds of a decode step of all the streams, by part
    stream_breakdown: dict[str, float]  # and of one alone
    launches_per_layer: float


def estimate(decoder: Decoder, footprint: Footprint, machine: Machine, prompt: int, context: int) -> Estimate:
    limits, step = footprint.limits, Step(decoder, machine)
    context = min(context, limits.max_context or decoder.config.max_context)  # there is none if nothing fits
    long = min(LONG_PROMPT, decoder.config.max_context)
    streams, long_streams = (
        limits.ranks * max(1, min(limits.slots, limits.pages * PAGE_SIZE // each)) for each in (context, long)
    )
    prompt = min(prompt, context)
    chunk = min(limits.step_tokens, prompt)
    prompts = limits.ranks * min(limits.slots, limits.step_tokens // chunk)
    together, alone = step.parts(streams, 1, context), step.parts(1, 1, context)
    return Estimate(
        context=context,
        streams=streams,
        prompt_tokens=prompt,
        stream_seconds_per_token=sum(alone.values()),
        decode_tokens_per_second=streams / sum(together.values()),
        prefill_tokens_per_second=prompts * chunk / step.seconds(prompts, chunk, prompt / 2),
        ttft_seconds=step.prompt_seconds(prompt, limits.step_tokens),
        long_ttft_seconds=step.prompt_seconds(long, limits.step_tokens),
        long_decode_tokens_per_second=long_streams / step.seconds(long_streams, 1, long),
        breakdown=together,
        stream_breakdown=alone,
        launches_per_layer=sum(step.launches) / len(decoder.order),
    )


class Step:
    """One pass, up to the tokens that it draws: of the model without its draft head, or of that head alone."""

    def __init__(self, decoder: Decoder, machine: Machine, *, of_head: bool = False) -> None:
        self._decoder, self._machine, self._config, self._head = decoder, machine, decoder.config, decoder.head
        self._pool, blocks = decoder.cache.shapes(1), [decoder.stacks[index] for index in decoder.order]
        matrices = linears(decoder.stacks)
        if of_head:
            drafter, head = decoder.drafter, decoder.config.head
            assert drafter and head and self._pool.draft
            layer, own = (drafter.layer, None) if isinstance(drafter, Mtp) else (drafter, drafter.vocabulary.head)
            self._config, self._pool, self._head = head.config, self._pool.draft, own or decoder.head
            apart = [self._head, drafter.join, drafter.markov] if isinstance(drafter, DSpark) else [self._head]
            blocks, matrices = (
                [layer] * len(head.config.layers),
                [each for each in linears(drafter) if each not in apart],
            )
        self._linears = [(linear, size_of(linear.weights.get_value())) for linear in [*matrices, self._head]]
        self._splits = Counter([decoder.embedding.source.parts[0][1][0].split])  # of each sum across devices
        for layers in blocks:
            mlp = layers.mlp.routed if isinstance(layers.mlp, Experts) else layers.mlp
            self._splits.update([layers.attention.out.source.split, mlp.split])
        self._group = context_group(self._config, decoder.layout)
        self._paged = sum(not kind.is_recurrent for kind in self._config.layers)
        self._state = None if of_head else decoder.cache.state
        self.launches = self._count_launches()

    def seconds(self, sequences: int, tokens: int, context: float) -> float:
        return sum(self.parts(sequences, tokens, context).values())

    def matrix_seconds(self, linear: Linear, rows: float) -> float:
        """Of all its layers, outside the pass."""
        return linear.shape[0] * PALLAS_SECONDS + self._matmul(linear, size_of(linear.weights.get_value()), 1, rows)

    def prompt_seconds(self, prompt: int, chunk: int) -> float:
        """Of one that is alone. Its average token is halfway in."""
        chunks, rest = divmod(prompt, chunk)
        last = self.seconds(1, rest, prompt - rest / 2) if rest else 0
        return chunks * self.seconds(1, chunk, (prompt - rest) / 2) + last

    def parts(self, sequences: int, tokens: float, context: float, drawn: float = 1) -> dict[str, float]:
        """For sequences of `tokens` new tokens each, spread evenly over the ranks. A token sees `context` others.

        Each sequence samples from `drawn` of its tokens.
        """
        config, own = self._config, math.ceil(sequences / self._decoder.layout.mesh.dp)
        parts = defaultdict[str, float](float)
        parts["launches"] = self.launches.pallas * PALLAS_SECONDS + self.launches.xla * XLA_SECONDS
        for linear, size in self._linears:
            ranks, each = linear.source.split.ranks, drawn if linear is self._head else tokens
            if linear.source.experts.size > 1:
                parts["experts"] += self._experts(linear, size, (sequences if ranks > 1 else own) * each)
            else:  # idle ranks' padding is multiplied too
                parts["dense"] += self._matmul(linear, size, linear.shape[1], ranks * own * each * linear.shape[1])
        parts["dense"] += len(config.layers) * self._moving(own * tokens * config.hidden * self._residual_bytes())
        parts["attention"] = self._attention(own, tokens, context) + self._selection(own, tokens, context)
        parts["attention"] += self._recurrence(own, tokens)
        parts["collectives"] = sum(
            count * self._collectives(split, own * tokens) for split, count in self._splits.items()
        )
        parts["collectives"] += self._sharing_context(own * tokens)
        parts["sampling"] = self._sampling(own * drawn)
        return dict(parts)

    def _count_launches(self) -> Launches:
        config, layers, paged = self._config, len(self._config.layers), self._paged
        routed, indexers = (sum(getattr(kind, has) for kind in config.layers) for has in ("has_experts", "has_indexer"))
        matmuls = sum(linear.shape[0] for linear, _ in self._linears if linear is not self._head)
        is_latent = not isinstance(config.attention, GroupedQuery)
        # Attention, its merge and a latent's write; choosing and sorting; an indexer's write, selection and merges.
        pallas = matmuls + (2 + is_latent) * paged + (layers - paged) + 2 * routed + 5 * indexers
        # Norms, rotation, the residual and loops' counters. XLA also writes keys and values, and rounds them to FP8.
        each = 7 if is_latent else 16 if self._decoder.kv_dtype == jnp.float8_e4m3fn else 9
        mixing = 4 if config.routing and config.routing.latent else 1
        xla = each * layers + mixing * routed + 4 * indexers + STEP_LAUNCHES
        xla += RECURRENT_LAUNCHES * (layers - paged)
        pallas += 2 * layers * bool(config.residual)  # each sublayer reads it by a kernel
        collectives = sum(map(_collective_count, self._splits.elements()))
        if self._group.ways > 1:  # a choice that is dealt has no pieces to merge, so one merge replaces another
            pallas, xla = pallas + paged * (not indexers), xla + 2 * paged + 6 * indexers
            collectives += 2 * paged
        return Launches(pallas, xla, collectives)

    def _experts(self, linear: Linear, size: int, tokens: float) -> float:
        routing, ways = self._config.routing, linear.source.experts.split.ways
        assert routing
        choices, chance = tokens * routing.per_token, 1 - (1 - routing.per_token / routing.experts) ** tokens
        read, rows = min(_busiest(linear.shape[1], chance, ways), choices), _busiest(choices, 1 / ways, ways)
        # Each row of results is read again, by the next matmul's activation or by the sum over a token's choices.
        again = linear.shape[0] * self._moving(rows * linear.shape[2] * ACTIVATION_BYTES)
        return self._matmul(linear, size, read, rows) + again

    def _matmul(self, linear: Linear, size: int, groups_read: float, rows: float) -> float:
        layers, groups, outputs, inputs = linear.shape
        moved = groups_read * size / layers / groups + rows * (inputs + outputs) * ACTIVATION_BYTES
        return layers * self._kernel(moved, 2 * rows * outputs * inputs / MATMUL_SHARE)

    def _attention(self, sequences: int, tokens: float, context: float) -> float:
        config, shape, indexer = self._config, self._config.attention, self._config.indexer
        layers, heads = max(self._paged, 1), attention_heads(config, self._decoder.layout).queries
        width = 2 * shape.dim if isinstance(shape, GroupedQuery) else 2 * shape.rank + shape.rotary_dim
        expanded = expanded_heads(config, self._decoder.layout)
        ways = self._group.ways
        if indexer:  # sparse queries share neither rows nor tiles. A device's part of a choice ends within a page
            read = tokens * (min(context, indexer.top) / ways + PAGE_SIZE / 2 * (ways > 1))
            products = read * _whole_tiles(heads) * width
        elif expanded and expanded.suits_hopper and tokens > EXPANDED_TOKENS:
            read = (context + tokens / 2) / ways
            products = heads * (tokens * context / ways * expanded.pair_cost + read * expanded.expansion_cost)
        else:
            rows = tokens * _whole_tiles(heads) if ways > 1 else _whole_tiles(tokens * heads)
            read, products = context / ways, context / ways * rows * width
        row = size_of(self._pool.kv) / PAGE_SIZE / layers
        return layers * self._kernel(sequences * read * row, 2 * sequences * products / ATTENTION_SHARE)

    def _selection(self, sequences: int, tokens: float, context: float) -> float:
        if not (indexer := self._config.indexer):
            return 0
        layers = max(sum(kind.has_indexer for kind in self._config.layers), 1)
        rows, ways = math.ceil(sequences * tokens / self._group.ways), self._group.ways
        row, scores = size_of(self._pool.index_keys) / PAGE_SIZE / layers, rows * context / indexer.pool
        flops = 2 * scores * indexer.heads * indexer.dim / ATTENTION_SHARE
        return layers * self._kernel(math.ceil(sequences / ways) * context * row, flops)

    def _recurrence(self, sequences: int, tokens: float) -> float:
        """Each state is read and written once. Its rows follow each other, so few heads leave most SMs idle."""
        if not (state := self._state):
            return 0
        width = state.heads.share * state.shape.dim
        moved = 2 * sequences * size_of(state.block()) + state.layers * sequences * tokens * width * RECURRENT_BYTES
        return max(self._moving(moved), state.layers * tokens * RECURRENT_ROW_SECONDS)

    def _residual_bytes(self) -> float:
        match self._config.residual:
            case Streams(count):
                return RESIDUAL_BYTES * count
            case Blocks(size):  # each sublayer reads half of the blocks, on average
                return RESIDUAL_BYTES + ACTIVATION_BYTES * len(self._config.layers) / size
        return RESIDUAL_BYTES

    def _collectives(self, split: Split, rows: float) -> float:
        """Gathering and adding up move as much as one all-reduce of every row would."""
        moved = 2 * (1 - 1 / split.ways) * split.ranks * rows * self._config.hidden * ACTIVATION_BYTES
        return self._add_up(split, moved)

    def _sharing_context(self, rows: float) -> float:
        """All of a group's queries come to each device, and its results go back. XLA lays out each before and after."""
        config, shape, ways = self._config, self._config.attention, self._group.ways
        if ways == 1 or isinstance(shape, GroupedQuery):
            return 0
        values = self._paged * rows * attention_heads(config, self._decoder.layout).queries * ACTIVATION_BYTES
        sent, indexers = values * (shape.plain_dim + shape.rotary_dim + shape.value_dim), 0
        if config.indexer:
            indexers = sum(kind.has_indexer for kind in config.layers)
            sent += indexers * rows * config.indexer.top * 4
        passes = self._moving((1 - 1 / ways) * 4 * sent)
        return passes + self._exchange(ways, 2 * self._paged, (1 - 1 / ways) * sent)

    def _sampling(self, rows: float) -> float:
        split, logits = self._head.source.split, 4 * rows * self._config.vocab
        joining = self._add_up(split, (1 - 1 / split.ways) * logits)
        return joining + SAMPLING_LAUNCHES * XLA_SECONDS + self._moving(SAMPLING_PASSES * logits)

    def _add_up(self, split: Split, moved: float) -> float:
        devices, fixed = (split.mesh.devices, NCCL_SECONDS) if split.ranks > 1 else (split.mesh.tp, ALL_REDUCE_SECONDS)
        return self._exchange(devices, _collective_count(split), moved, fixed)

    def _exchange(self, devices: int, count: int, moved: float, fixed: float = NCCL_SECONDS) -> float:
        machine, gpu = self._machine, self._machine.gpu
        rate = gpu.link_bytes_per_second
        if devices > machine.per_host:
            fixed, rate = NETWORK_SECONDS, min(rate, gpu.network_bytes_per_second * machine.per_host)
        return count * fixed + moved / (LINK_SHARE * rate)

    def _kernel(self, moved: float, flops: float) -> float:
        return max(self._moving(moved), flops / self._machine.gpu.flops)

    def _moving(self, size: float) -> float:
        return size / (MEMORY_SHARE * self._machine.gpu.bytes_per_second)


def _collective_count(split: Split) -> int:
    """Ranks gather their rows and scatter the sums, and a rank's own devices add theirs up."""
    return 2 * ("dp" in split.spans) + ("tp" in split.spans)


def _whole_tiles(rows: float) -> float:
    return rows + -rows % QUERY_ROWS


def _busiest(tries: float, chance: float, devices: int) -> float:
    """About the largest of several devices' binomial counts: the others wait for it."""
    return min(tries, tries * chance + math.sqrt(2 * tries * chance * (1 - chance) * math.log(devices)))
