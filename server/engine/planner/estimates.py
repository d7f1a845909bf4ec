"""The few speeds by which a server's meshes are ranked. docs/planning.md sets the estimates beside published ones."""

from dataclasses import dataclass

from ....model.decoder import Decoder
from ..plan import Limits
from .machine import Machine
from .memory import Footprint
from .pace import Pace

TYPICAL_PROMPT, TYPICAL_CONTEXT, LONG_PROMPT = 7168, 8192, 131072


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
    binds: str
    stream_binds: str
    launches_per_layer: float


def estimate(decoder: Decoder, footprint: Footprint, machine: Machine, prompt: int, context: int) -> Estimate:
    limits, pace = footprint.limits, Pace(decoder, machine)
    context = min(context, limits.max_context or decoder.config.max_context)  # there is none if nothing fits
    long = min(LONG_PROMPT, decoder.config.max_context)
    streams, long_streams = (limits.ranks * max(1, min(limits.slots, held(limits, each))) for each in (context, long))
    prompt = min(prompt, context)
    chunk = min(limits.step_tokens, prompt)
    prompts = limits.ranks * min(limits.slots, limits.step_tokens // chunk)
    together, alone = pace.token(streams, context), pace.token(1, context)
    prefill = pace.model.times(pace.model.spread(prompts, chunk, prompt / 2))
    return Estimate(
        context=context,
        streams=streams,
        prompt_tokens=prompt,
        stream_seconds_per_token=float(alone.total),
        decode_tokens_per_second=float(streams / together.total),
        prefill_tokens_per_second=float(prompts * chunk / pace.slowest_stage(prefill)),
        ttft_seconds=pace.prompt_seconds(prompt, limits.step_tokens, prompt / 2),
        long_ttft_seconds=pace.prompt_seconds(long, limits.step_tokens, long / 2),
        long_decode_tokens_per_second=float(long_streams / pace.token(long_streams, long).total),
        breakdown=together.by_part(),
        stream_breakdown=alone.by_part(),
        binds=together.binds(),
        stream_binds=alone.binds(),
        launches_per_layer=sum(pace.model.launches) / len(decoder.order),
    )


def held(limits: Limits, context: float) -> int:
    """The requests of that length for which a rank has pages."""
    return int(limits.pages * limits.page_size // context)
