"""Estimates of speed, from the shapes on one device. They compare meshes, and have not been checked on a GPU.

Each kernel takes as long as its bytes or its arithmetic would at the GPU's peak, whichever is longer, plus a fixed
cost. Nothing overlaps, and tokens choose their experts at random.
"""

import math
from dataclasses import dataclass

from ...checkpoints.stored import linears
from ...kernels.pages import PAGE_SIZE
from ...model.config import GroupedQuery
from ...model.decoder import Decoder
from ...model.experts import Experts
from ...model.parameters import Linear
from ...model.step import attention_heads
from ...sharding.split import Split
from .machine import Machine
from .memory import Footprint, size_of

TYPICAL_CONTEXT = 8192
KERNEL_SECONDS = 5e-6  # to launch one, with the small operations around it
LINK_SECONDS, NETWORK_SECONDS = 10e-6, 25e-6  # for a collective within a host, and across hosts
ACTIVATION_BYTES = 2


@dataclass(frozen=True)
class Estimate:
    context: int
    streams: int  # as many as may run, and as the pool holds at that context
    stream_seconds_per_token: float  # of one stream alone
    decode_tokens_per_second: float  # of them all
    prefill_tokens_per_second: float


def estimate(decoder: Decoder, footprint: Footprint, machine: Machine, context: int = TYPICAL_CONTEXT) -> Estimate:
    limits, context, step = footprint.limits, min(context, decoder.config.max_context), _Step(decoder, machine)
    streams = limits.ranks * max(1, min(limits.slots, limits.pages * PAGE_SIZE // context))
    chunk = min(limits.step_tokens, context)
    prompts = limits.ranks * (limits.step_tokens // chunk)
    return Estimate(
        context,
        streams,
        step.seconds(1, 1, context),
        streams / step.seconds(streams, 1, context),
        prompts * chunk / step.seconds(prompts, chunk, context // 2),  # a prompt's average token is halfway in
    )


class _Step:
    def __init__(self, decoder: Decoder, machine: Machine) -> None:
        self._decoder, self._machine, self._config = decoder, machine, decoder.config
        self._linears = [(linear, size_of(linear.weights.get_value())) for linear in linears(decoder)]
        self._pool = decoder.pool_shapes(1)

    def seconds(self, sequences: int, tokens: int, context: int) -> float:
        """For sequences of `tokens` new tokens each, spread evenly over the ranks."""
        decoder = self._decoder
        own = math.ceil(sequences / decoder.layout.mesh.dp)
        total = self._attention(own, tokens, context)
        for linear, size in self._linears:
            rows = sequences if linear.source.split.ranks > 1 else own
            total += self._matmul(linear, size, rows if linear is decoder.head else rows * tokens)
        for layers in (decoder.stacks[index] for index in decoder.order):
            mlp = layers.mlp.routed if isinstance(layers.mlp, Experts) else layers.mlp
            total += sum(
                self._collectives(split, own * tokens) for split in (layers.attention.out.source.split, mlp.split)
            )
        return total

    def _matmul(self, linear: Linear, size: int, rows: float) -> float:
        (layers, groups, outputs, inputs), routing, experts = linear.shape, self._config.routing, linear.source.experts
        if routing and experts.size > 1:
            ways, choices = experts.split.ways, rows * routing.per_token
            chance = 1 - (1 - routing.per_token / routing.experts) ** rows
            read, rows = min(_busiest(groups, chance, ways), choices), _busiest(choices, 1 / ways, ways)
        else:
            read, rows = groups, rows * groups
        moved = read * size / layers / groups + rows * (inputs + outputs) * ACTIVATION_BYTES
        return layers * self._kernel(moved, 2 * rows * outputs * inputs)

    def _attention(self, sequences: int, tokens: int, context: int) -> float:
        config, shape, indexer = self._config, self._config.attention, self._config.indexer
        layers, heads = len(config.layers), attention_heads(config, self._decoder.layout).queries
        width = 2 * shape.dim if isinstance(shape, GroupedQuery) else 2 * shape.rank + shape.rotary_dim
        seen = min(context, indexer.top) if indexer else context
        read = sequences * seen * (tokens if indexer else 1)  # sparse queries share no rows
        row = size_of(self._pool.kv) / PAGE_SIZE / layers
        total = layers * self._kernel(read * row, 2 * sequences * tokens * seen * heads * width)
        if indexer:
            layers = sum(kind.has_indexer for kind in config.layers)
            row, scores = size_of(self._pool.index_keys) / PAGE_SIZE / layers, sequences * tokens * context
            total += layers * self._kernel(sequences * context * row, 2 * scores * indexer.heads * indexer.dim)
        return total

    def _collectives(self, split: Split, rows: int) -> float:
        """Gathering and adding up move as much as one all-reduce of every row would."""
        if not split.spans:
            return 0
        machine, gpu = self._machine, self._machine.gpu
        is_across = (split.mesh.devices if split.ranks > 1 else split.mesh.tp) > machine.per_host
        rate = min(
            gpu.link_bytes_per_second, gpu.network_bytes_per_second * machine.per_host if is_across else math.inf
        )
        moved = 2 * (1 - 1 / split.ways) * split.ranks * rows * self._config.hidden * ACTIVATION_BYTES
        count = 2 * ("dp" in split.spans) + ("tp" in split.spans)
        return count * (NETWORK_SECONDS if is_across else LINK_SECONDS) + moved / rate

    def _kernel(self, moved: float, flops: float) -> float:
        return KERNEL_SECONDS + max(moved / self._machine.gpu.bytes_per_second, flops / self._machine.gpu.flops)


def _busiest(tries: float, chance: float, devices: int) -> float:
    """About the largest of several devices' binomial counts: the others wait for it."""
    return min(tries, tries * chance + math.sqrt(2 * tries * chance * (1 - chance) * math.log(devices)))
