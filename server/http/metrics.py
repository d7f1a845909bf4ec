"""Prometheus metrics, under vLLM's names wherever the meaning is the same."""

import bisect
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from ..engine.messages import Capacity, Output, Stats, StepTime

SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 4) for step in (1, 1.5, 2.5, 4, 6)]
TOKENS = [step * 10**power for power in range(7) for step in (1, 2, 5)]
HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token",
    "inter_token_latency_seconds": "Between one step's tokens and the next's",
    "request_time_per_output_token_seconds": "A request's mean time between tokens",
    "e2e_request_latency_seconds": "From arrival to the last token",
    "request_queue_time_seconds": "Waiting for the first step",
    "request_prefill_time_seconds": "From the first step to the first token",
    "request_decode_time_seconds": "From the first token to the last",
    "request_prompt_tokens": "Tokens in a prompt",
    "request_generation_tokens": "Tokens in a reply",
    "iteration_tokens_total": "Tokens in a step",
}


@dataclass
class Timing:
    """One engine request's progress, in seconds of the monotonic clock."""

    arrived: float
    submitted: float
    prompt_tokens: int
    is_queued: bool  # then it counts in no histogram
    tokens: int = 0
    first_token: float = 0
    last_token: float = 0


class Histogram:
    """The library's takes two locks and scans its buckets, which is slow for something done at every token."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._counts, self.sum = [*bounds, math.inf], [0] * (len(bounds) + 1), 0.0
        self.created = time.time()

    def observe(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += 1
        self.sum += value

    def buckets(self) -> list[tuple[str, float]]:
        return list(zip(map(floatToGoString, self._bounds), itertools.accumulate(self._counts), strict=True))


class Metrics:
    def __init__(self, model_name: str, is_ready: Callable[[], bool]) -> None:
        self._is_ready = is_ready
        self.stats = Stats()
        self.capacity: Capacity | None = None
        self.queue_depth, self.is_queue_up = 0, False
        self.queue_items = dict.fromkeys(["completed", "failed", "handed_back", "duplicate"], 0)
        self._first_tokens, self._first_token_seconds = 0, 0.0
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self._labels = {"model_name": model_name, "engine": "0"}
        self._finished = Counter(
            "vllm:request_success", "Requests ended", [*self._labels, "finished_reason"], registry=self.registry
        )
        self._histograms = {name: Histogram(SECONDS if name.endswith("seconds") else TOKENS) for name in HISTOGRAMS}
        self._observe = {name: histogram.observe for name, histogram in self._histograms.items()}
        self._step_seconds = {kind: Histogram(SECONDS) for kind in ("decode", "prefill")}

    @property
    def kv_use(self) -> float:
        return self.stats.used_pages / self.capacity.pages if self.capacity else 0

    def record_steps(self, steps: list[StepTime]) -> None:
        for step in steps:
            self._step_seconds["prefill" if step.has_prompts else "decode"].observe(step.seconds)
            self._observe["iteration_tokens_total"](step.tokens)

    def record_token(self, timing: Timing, output: Output, now: float) -> None:
        if timing.is_queued:
            return
        if output.queued_seconds is None:
            if now > timing.last_token:  # as in vLLM, the tokens of one step count once
                self._observe["inter_token_latency_seconds"](now - timing.last_token)
        else:
            timing.first_token = now
            self._first_tokens += 1
            self._first_token_seconds += now - timing.arrived
            self._observe["time_to_first_token_seconds"](now - timing.arrived)
            self._observe["request_queue_time_seconds"](output.queued_seconds)
            self._observe["request_prefill_time_seconds"](now - timing.submitted - output.queued_seconds)
        timing.last_token, timing.tokens = now, timing.tokens + 1

    def record_end(self, timing: Timing, reason: str) -> None:
        if timing.is_queued:
            return
        self._finished.labels(**self._labels, finished_reason=reason).inc()
        if reason in ("stop", "length"):
            decoding = timing.last_token - timing.first_token
            self._observe["e2e_request_latency_seconds"](timing.last_token - timing.arrived)
            self._observe["request_decode_time_seconds"](decoding)
            self._observe["request_prompt_tokens"](timing.prompt_tokens)
            self._observe["request_generation_tokens"](timing.tokens)
            if timing.tokens > 1:
                self._observe["request_time_per_output_token_seconds"](decoding / (timing.tokens - 1))

    def summary(self) -> dict[str, float | str]:
        """For the page, which takes rates from the totals."""
        stats = self.stats
        totals = {
            name: getattr(stats, name) for name in ("generated_tokens", "prompt_tokens", "cached_tokens", "waiting")
        }
        totals |= {"first_tokens": self._first_tokens, "first_token_seconds": self._first_token_seconds}
        return totals | {
            "seconds": time.monotonic(),
            "kv_use": self.kv_use,
            "queue_depth": self.queue_depth,
            "running": stats.running + stats.queued_running,
            "draft_tokens": stats.draft_tokens,
            "accepted_tokens": sum(length * count for length, count in enumerate(stats.accepted_runs)),
            "mesh": self.capacity.mesh if self.capacity else "",
        }

    def collect(self) -> Iterator[Metric]:
        for name, histogram in self._histograms.items():
            family = HistogramMetricFamily(f"vllm:{name}", HISTOGRAMS[name], labels=list(self._labels))
            family.add_metric(list(self._labels.values()), histogram.buckets(), histogram.sum)
            family.add_sample(f"vllm:{name}_created", self._labels, histogram.created)
            yield family
        steps = HistogramMetricFamily("ascua:step_seconds", "A step; it is prefill with any prompt", labels=["kind"])
        for name, histogram in self._step_seconds.items():
            steps.add_metric([name], histogram.buckets(), histogram.sum)
        yield steps
        yield GaugeMetricFamily("ascua:ready", "Whether it takes new requests", self._is_ready())
        stats, capacity = self.stats, self.capacity
        if capacity is None:
            return
        gauge, counter, usage = GaugeMetricFamily, CounterMetricFamily, self.kv_use
        runs = stats.accepted_runs
        accepted = [sum(runs[position + 1 :]) for position in range(len(runs) - 1)]
        for kind, name, meaning, value in [
            (gauge, "vllm:num_requests_running", "Live requests that hold a slot", stats.running),
            (gauge, "vllm:num_requests_waiting", "Live requests that wait for a slot or for pages", stats.waiting),
            (gauge, "vllm:kv_cache_usage_perc", "Share of the pool in use, from 0 to 1", usage),
            (gauge, "vllm:gpu_cache_usage_perc", "The older name of vllm:kv_cache_usage_perc", usage),
            (gauge, "ascua:device_busy", "Share of the last seconds spent in steps", stats.busy),
            (gauge, "ascua:device_busy_live", "Likewise, in steps with live requests", stats.live_busy),
            (gauge, "ascua:queue_running", "Queued requests that hold a slot", stats.queued_running),
            (gauge, "ascua:queue_depth", "Unfinished items in the whole queue", self.queue_depth),
            (gauge, "ascua:queue_up", "Whether the queue's database answers", self.is_queue_up),
            (counter, "vllm:prompt_tokens", "Prompt tokens read", stats.prompt_tokens),
            (counter, "vllm:generation_tokens", "Tokens generated", stats.generated_tokens),
            (counter, "vllm:prefix_cache_queries", "Prompt tokens looked up", stats.prompt_tokens),
            (counter, "vllm:prefix_cache_hits", "Prompt tokens found in the cache", stats.cached_tokens),
            (counter, "ascua:page_tag_mismatches", "Requests aborted by the page check", stats.tag_mismatches),
            (counter, "ascua:transferred_tokens", "Tokens whose pages went between pools", stats.transferred_tokens),
            (counter, "ascua:encoded_images", "Images or tiles that the tower encoded", stats.encoded_images),
            (counter, "vllm:num_preemptions", "Times that a request gave up its pages", stats.preemptions),
            (counter, "vllm:spec_decode_num_drafts", "Times that a request verified drafts", sum(runs)),
            (counter, "vllm:spec_decode_num_draft_tokens", "Drafted tokens that were verified", stats.draft_tokens),
            (counter, "vllm:spec_decode_num_accepted_tokens", "Those that were accepted", sum(accepted)),
            (counter, "ascua:compilations", "Programs compiled after warm-up", stats.compilations),
        ]:
            family = kind(name, meaning, labels=list(self._labels))
            family.add_metric(list(self._labels.values()), value)
            yield family
        for name, meaning, label, counts in [
            ("ascua:prefill_fallbacks", "Long prompts that a decode pool prefilled itself", "reason", stats.fallbacks),
            ("ascua:queue_items", "Items that this replica took from the queue", "outcome", self.queue_items),
        ]:
            family = counter(name, meaning, labels=[label])
            for value, count in counts.items():
                family.add_metric([value], count)
            yield family
        yield from self._of_ranks(capacity.pages // capacity.ranks)
        yield from self._of_tiers()
        name, labels = "vllm:spec_decode_num_accepted_tokens_per_pos", [*self._labels, "position"]
        family = counter(name, "Accepted tokens, by their place among a step's drafts", labels=labels)
        for position, count in enumerate(accepted):
            family.add_metric([*self._labels.values(), str(position)], count)
        yield family
        info = gauge("vllm:cache_config_info", "The pool's size", labels=["block_size", "num_gpu_blocks"])
        info.add_metric([str(capacity.page_size), str(capacity.pages)], 1)
        yield info

    def _of_ranks(self, pages: int) -> Iterator[Metric]:
        """Under names of their own, so that a query of the replica's needs no sum."""
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for kind, name, field, whole in [
            (gauge, "num_requests_running", "running", 1),
            (gauge, "num_requests_waiting", "waiting", 1),
            (gauge, "kv_cache_usage_perc", "used_pages", pages),
            (counter, "prompt_tokens", "prompt_tokens", 1),
            (counter, "prefix_cache_hits", "cached_tokens", 1),
            (counter, "generation_tokens", "generated_tokens", 1),
            (counter, "num_preemptions", "preemptions", 1),
        ]:
            family = kind(f"ascua:rank_{name}", f"vllm:{name} of one dp rank", labels=["rank"])
            for rank, stats in enumerate(self.stats.ranks):
                family.add_metric([str(rank)], getattr(stats, field) / whole)
            yield family

    def _of_tiers(self) -> Iterator[Metric]:
        counter, labels = CounterMetricFamily, ["tier"]
        families = {
            "is_up": GaugeMetricFamily("ascua:tier_up", "Whether a tier answers", labels=labels),
            "capacity_bytes": GaugeMetricFamily("ascua:tier_capacity_bytes", "0 for a shared store", labels=labels),
            "used_bytes": GaugeMetricFamily("ascua:tier_used_bytes", "Of the pages that a tier holds", labels=labels),
            "loaded_tokens": counter("ascua:tier_loaded_tokens", "Tokens whose pages came from it", labels=labels),
            "saved_tokens": counter("ascua:tier_saved_tokens", "Tokens whose pages went to it", labels=labels),
            "loaded_snapshots": counter("ascua:tier_loaded_snapshots", "Of recurrent state", labels=labels),
            "saved_snapshots": counter("ascua:tier_saved_snapshots", "Of recurrent state", labels=labels),
        }
        faults = counter(
            "ascua:tier_faults", "Times that it lost pages or could not give them", labels=[*labels, "reason"]
        )
        for tier, stats in self.stats.tiers.items():
            for name, family in families.items():
                family.add_metric([tier], getattr(stats, name))
            for reason, count in stats.faults.items():
                faults.add_metric([tier, reason], count)
        yield from (*families.values(), faults) if self.stats.tiers else ()
