"""Estimates of a decode step with drafts. How many of them are accepted depends on the text, so it is given."""

from dataclasses import dataclass

import numpy as np

from ....model.drafts.dspark import DSpark
from ....model.layers.attention import GroupedQueryAttention
from ....model.layers.latent_attention import LatentAttention
from ..plan import Limits
from .machine import Machine
from .meshes import Candidate
from .roofline import SAMPLING_LAUNCHES, XLA_SECONDS, Step


@dataclass(frozen=True)
class DraftingStep:
    streams: int
    drafts: float  # that a stream verifies, on average
    tokens_per_step: float  # of a stream
    tokens_per_second: float  # of them all
    breakdown: dict[str, float]  # in seconds


def drafts_of(limits: Limits) -> int:
    """That a stream has in a step: a head's, without the n-grams that sometimes extend them."""
    return limits.head_drafts or limits.drafts


def estimate_drafting(chosen: Candidate, machine: Machine, streams: int, acceptance_length: float) -> DraftingStep:
    """`acceptance_length` is the tokens in a step that verifies every draft. The sampled rows may allow fewer."""
    decoder, limits, context = chosen.decoder, chosen.footprint.limits, chosen.estimate.context
    most, own = drafts_of(limits), -(-streams // limits.ranks)
    drafts = min(most, max(min(limits.sampled_rows, limits.step_tokens) / own - 1, 0))
    parts = Step(decoder, machine).parts(streams, 1 + drafts, context, drawn=1 + drafts)
    if isinstance(drafter := decoder.drafter, DSpark):
        head, attention = Step(decoder, machine, of_head=True), drafter.attention
        assert isinstance(attention, LatentAttention | GroupedQueryAttention)
        keys = attention.down if isinstance(attention, LatentAttention) else attention.qkv
        filling = sum(head.matrix_seconds(each, own * (1 + drafts)) for each in (drafter.join, keys))
        block = sum(head.parts(streams, limits.head_rows, context, drawn=most).values())
        in_turn = most * head.matrix_seconds(drafter.markov, own) + (most - 1) * SAMPLING_LAUNCHES * XLA_SECONDS
        parts["draft head"] = filling + bool(drafts) * (block + in_turn)
    elif drafter:
        head = Step(decoder, machine, of_head=True)
        # Its pages are filled in any case, but it drafts only if there are rows to verify with.
        first = head.parts(streams, 1 + drafts, context, drawn=bool(drafts))
        parts["draft head"] = sum(first.values()) + bool(drafts) * (most - 1) * head.seconds(streams, 1, context)
    tokens = _kept(acceptance_length, most, drafts)
    return DraftingStep(streams, drafts, tokens, streams * tokens / sum(parts.values()), parts)


def _kept(length: float, most: int, drafts: float) -> float:
    """With fewer than the `most` drafts, supposing that each has the same chance once those before it are right."""
    depths, chances = np.arange(1 + most), np.linspace(0, 1, 1001)
    lengths = np.cumsum(chances[:, None] ** depths, axis=1)
    return float(np.interp(drafts, depths, [np.interp(length, lengths[:, -1], own) for own in lengths.T]))
