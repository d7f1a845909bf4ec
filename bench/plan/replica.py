"""One replica under a steady workload: how many streams it holds, and how fast they and their prompts go."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...model.decoder import Decoder
from ...server.engine.options import Options
from ...server.engine.plan import SCORED_ROWS, Limits
from ...server.engine.planner.costs import Number, Times
from ...server.engine.planner.estimates import held
from ...server.engine.planner.machine import Machine
from ...server.engine.planner.memory import Memory
from ...server.engine.planner.pace import Pace
from ...server.engine.planner.roofline import Rows
from .workload import Workload

LADDER = np.unique(np.round(1.1 ** np.arange(120)))  # the streams that are tried, for each rank of each plan
BACK_OFF = 0.98  # of the streams at most, when their own slots leave no room for their pages


class Setting(NamedTuple):
    """What a launch chooses besides its mesh and its streams."""

    role: str
    step_tokens: int  # of the whole replica


@dataclass(frozen=True)
class Decoding:
    """Of so many clients, each of which sends its next request when a reply ends."""

    tokens_per_step: Number  # of a stream
    tpot_seconds: Number  # on average, with the steps that carry others' prompts
    ttft_seconds: Number  # without any wait for a turn
    tokens_per_second: Number  # of all the replies; 0 if prompts come faster than the steps have room for them
    step: Times  # from one of a stream's steps to the next, if no prompt is in them
    prompt_step: Times | None  # a pass with the streams and a prompt's chunk
    busy: Times  # the GPU-seconds for each token of a reply
    prefill_share: Number  # of the time


@dataclass(frozen=True)
class Prefilling:
    """Of a prefill pool."""

    requests_per_second: float  # if every step is full
    ttft_seconds: float  # of a prompt that is alone
    step: Times
    busy: Times  # the GPU-seconds for each request


class Replica:
    def __init__(self, decoder: Decoder, options: Options, machine: Machine, workload: Workload) -> None:
        self.decoder, self.mesh, self.options = decoder, decoder.layout.mesh, options
        self._machine, self._workload = machine, workload
        self._memory, self._pace = Memory(decoder), Pace(decoder, machine)

    def limits(self, setting: Setting, max_running: int | None = None) -> Limits | None:
        """None if the longest request would not fit."""
        running = self.options.max_running or max_running
        options = replace(self.options, role=setting.role, max_step_tokens=setting.step_tokens, max_running=running)
        footprint = self._memory.measure(options, self._machine)
        fits = not footprint.fault and footprint.limits.max_context >= self._workload.longest_tokens
        return footprint.limits if fits else None

    def max_running(self, streams: int, drafts: int) -> int:
        """Beyond a few, a rank has a sampled row only for each slot. So drafts need slots too."""
        own = math.ceil(streams / self.mesh.dp)
        return self.options.max_running or self.mesh.dp * own * (1 + drafts * (own * (1 + drafts) > SCORED_ROWS))

    def most_streams(self, setting: Setting, limits: Limits, drafts: int) -> tuple[int, str]:
        """And what allows no more. `limits` are the setting's."""
        ranks, tokens = self.mesh.dp, self._workload.held_tokens
        bounds = {"--max-step-tokens": limits.step_tokens // (1 + drafts) // (1 + (setting.role == "both"))}
        if self.options.max_running:
            bounds["--max-running"] = min(limits.slots, limits.sampled_rows // (1 + drafts))
        bounds["the KV pool"] = held(limits, tokens)
        own = bounds[reason := min(bounds, key=bounds.__getitem__)]
        while own and not self.options.max_running:  # slots take memory too, each about as much as the next
            roomy = self.limits(setting, self.max_running(ranks * own, drafts))
            if roomy and held(roomy, tokens) >= own:
                break
            fitting, reason = own / 2, "the KV pool"
            if roomy and roomy.slots > limits.slots:
                each = (limits.pages - roomy.pages) / (roomy.slots - limits.slots)
                fitting = (limits.pages + each * limits.slots) / (tokens / limits.page_size + each * roomy.slots / own)
            own = int(min(fitting, BACK_OFF * own))
        return ranks * own, reason

    def ladder(self, most: int) -> np.ndarray:
        """Numbers of streams up to the most, in steps of about a tenth."""
        even = self.mesh.dp * self.mesh.pp
        streams = np.concatenate([LADDER[even > LADDER], even * LADDER, [most]])
        return np.unique(streams[(streams <= most) & (streams > 0)])

    def decode(self, setting: Setting, streams: Number, drafts: Number, tokens_per_step: Number) -> Decoding:
        pace, mesh, work = self._pace, self.mesh, self._workload
        rows, plans = pace.decoding(streams, work.decode_context, drafts), pace.plans(streams)
        plain, steps = self._pass(rows, drafts), work.output_tokens / tokens_per_step  # of a request
        step = pace.turn(plain, streams)
        if setting.role == "decode":
            rate, busy = streams * tokens_per_step / step.total, plain * (plans / streams / tokens_per_step)
            tpot = step.total / tokens_per_step
            return Decoding(tokens_per_step, tpot, step.total, rate, step, None, busy * mesh.stage_devices, 0)

        room = math.ceil(setting.step_tokens / mesh.dp) - rows.own * rows.tokens
        chunks = np.ceil(work.new_tokens / room)
        chunk, each = work.new_tokens / chunks, chunks / (steps * plans + chunks) / mesh.dp
        # The others' chunks on one rank, in an average plan. All ranks wait in a step in which any has one.
        load = (streams - 1) * each
        chance = 1 - np.maximum(1 - load, 0) ** mesh.dp
        prompts = np.maximum(mesh.dp * load / np.maximum(chance, 1e-9), 1)
        mixed = self._pass(rows, drafts, Rows(prompts, np.maximum(load, 1), chunk, work.prefill_context))
        # A pipeline empties behind a prompt's last chunk, unless another prompt follows.
        stalled = pace.slowest_stage(mixed) * (1 + (mesh.pp - 1) * (1 - chance) / chunks)
        period = (1 - chance) * step.total + chance * np.maximum(plans * stalled, step.total)
        ttft = pace.in_a_row(mixed, chunks)
        cycle, tokens = steps * period + ttft, streams * work.output_tokens
        passes = plain * ((1 - chance) * steps * plans) + mixed * (chance * steps * plans + chunks)
        return Decoding(
            tokens_per_step=tokens_per_step,
            tpot_seconds=period / tokens_per_step,
            ttft_seconds=ttft,
            tokens_per_second=tokens / cycle * (streams * each * chunk <= room),
            step=step,
            prompt_step=mixed,
            busy=passes * (mesh.stage_devices / tokens),
            prefill_share=1 - steps * step.total / cycle,
        )

    def prefill(self, limits: Limits) -> Prefilling:
        pace, work = self._pace, self._workload
        chunk = min(limits.step_tokens, work.new_tokens)
        own = min(limits.step_tokens / chunk, limits.slots)
        rows = Rows(self.mesh.dp * own, own, chunk, work.prefill_context)
        step, requests = pace.model.times(rows) + pace.head(rows, 0), rows.sequences * chunk / work.new_tokens
        ttft = pace.prompt_seconds(work.new_tokens, limits.step_tokens, work.prefill_context)
        rate = float(requests / pace.slowest_stage(step))
        return Prefilling(rate, ttft, step, step * (self.mesh.stage_devices / requests))

    def _pass(self, streams: Rows, drafts: Number, *prompts: Rows) -> Times:
        """A launch that verifies no drafts has no head."""
        times = self._pace.model.times(streams, *prompts)
        return times + self._pace.head(streams, drafts, *prompts) * np.sign(drafts) if np.any(drafts) else times
