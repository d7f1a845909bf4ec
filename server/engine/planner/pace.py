"""How long a replica takes over a token or a prompt: its passes, a draft head's, and a pipeline's overlap."""

import functools

import numpy as np

from ....model.decoder import Decoder
from ....model.drafts.dspark import DSpark
from ....model.layers.attention import GroupedQueryAttention
from ....model.layers.latent_attention import LatentAttention
from ....model.stages import cut_layers
from ..plan import Limits
from .costs import Number, Times
from .machine import Machine
from .roofline import SAMPLING_LAUNCHES, Rows, Step


class Pace:
    def __init__(self, decoder: Decoder, machine: Machine) -> None:
        self._decoder, self._machine, self.mesh = decoder, machine, decoder.layout.mesh
        self.model = Step(decoder, machine)
        stages = cut_layers(decoder.config, self.mesh.pp)
        self._shares = [len(layers) / len(decoder.config.layers) for layers in stages]

    def plans(self, streams: Number) -> Number:
        """Among which the streams are shared out. A pipeline has one for each stage."""
        return np.clip(streams, 1, self.mesh.pp)

    def slowest_stage(self, passing: Times) -> Number:
        """Its seconds of a pass. The last stage alone samples and drafts."""
        last = passing.of_parts("sampling", "draft head")
        layers = passing.total - last
        return np.maximum(layers * max(self._shares), layers * self._shares[-1] + last)

    def in_a_row(self, passing: Times, chunks: Number) -> Number:
        """The seconds of a prompt's passes, which follow each other closely through a pipeline."""
        return passing.total + (chunks - 1) * self.slowest_stage(passing)

    def decoding(self, streams: Number, context: Number, drafts: Number = 0) -> Rows:
        """The rows of one plan."""
        return self.model.spread(streams / self.plans(streams), 1 + drafts, context, drawn=1 + drafts)

    def turn(self, passing: Times, streams: Number) -> Times:
        """From one of a stream's steps to the next: its plan's pass, and its wait for the host or the other plans."""
        if self.mesh.pp == 1:
            return passing
        behind = self.plans(streams) * self.slowest_stage(passing) / passing.total - 1
        host = self._machine.costs.turn_seconds
        is_full = behind * passing.total > host
        waiting = passing.counted_as("waiting") * (behind * is_full)
        waiting.add("waiting", "turn_seconds", host * (1 - is_full))
        return passing + waiting

    def token(self, streams: Number, context: Number) -> Times:
        """Without drafts."""
        return self.turn(self.model.times(self.decoding(streams, context)), streams)

    def drafting(self, streams: Number, context: Number, drafts: Number, most: int) -> Times:
        """A step with any draft head. If a stream verifies some `drafts`, the head makes its `most`."""
        rows = self.decoding(streams, context, drafts)
        return self.turn(self.model.times(rows) + self.head(rows, most * np.sign(drafts)), streams)

    def prompt_seconds(self, tokens: float, chunk: int, context: float) -> float:
        """Of one that is alone, and whose average token sees `context`."""
        chunks = np.ceil(tokens / chunk)
        return float(self.in_a_row(self.model.times(Rows(1, 1, tokens / chunks, context)), chunks))

    def head(self, streams: Rows, made: Number, *prompts: Rows) -> Times:
        """A draft head fills its pages for all of a pass's rows, and then has `made` drafts for each stream."""
        if not (drafter := self._decoder.drafter):
            return Times()
        head, drafts = self._head, np.sign(made)
        if isinstance(drafter, DSpark):
            attention = drafter.attention
            assert isinstance(attention, LatentAttention | GroupedQueryAttention)
            keys = attention.down if isinstance(attention, LatentAttention) else attention.qkv
            rows = sum(each.own * each.tokens for each in (streams, *prompts))
            times = head.matrix_times(drafter.join, rows) + head.matrix_times(keys, rows)
            times += head.times(streams._replace(tokens=made + drafter.block.lag, drawn=made)) * drafts
            times += head.matrix_times(drafter.markov, streams.own) * made
            times.add("sampling", "xla_seconds", (made - drafts) * SAMPLING_LAUNCHES * self._machine.costs.xla_seconds)
        else:
            times = head.times(streams._replace(drawn=drafts), *prompts)
            times += head.times(streams._replace(tokens=1, drawn=1)) * (made - drafts)
        return times.counted_as("the draft head")

    @functools.cached_property
    def _head(self) -> Step:
        return Step(self._decoder, self._machine, of_head=True)


def drafts_of(limits: Limits) -> int:
    """That a stream has in a step: a head's, without the n-grams that sometimes extend them."""
    return limits.head_drafts or limits.drafts


def kept_tokens(length: float, most: int, drafts: Number) -> Number:
    """Of a step with fewer than the `most` drafts, which give `length`.

    Each is supposed to have the same chance once those before it are right.
    """
    return np.interp(drafts, np.arange(1 + most), _lengths(length, most))


@functools.cache
def _lengths(length: float, most: int) -> list[float]:
    lengths = np.cumsum(np.linspace(0, 1, 1001)[:, None] ** np.arange(1 + most), axis=1)
    return [float(np.interp(length, lengths[:, -1], own)) for own in lengths.T]
