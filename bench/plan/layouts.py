"""Ways to use all the GPUs: replicas that are alike, with or without prefill pools, each at many numbers of streams."""

import bisect
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...kernels.pages import PAGE_SIZE
from ...server.engine.planner.costs import Times
from ...server.engine.planner.memory import size_of
from .replica import Prefilling, Replica, Setting
from .workload import Workload

Json = dict[str, Any]

TIE = 0.99  # of the most throughput: of the cases that give so much, the fastest is best


class PrefillPool(NamedTuple):
    replica: Replica
    setting: Setting
    speeds: Prefilling


class Curve(NamedTuple):
    """One replica's cases, with the same number of drafts and ever more streams."""

    replica: Replica
    setting: Setting
    drafts: int
    tokens_per_step: float
    limit: str  # what allows no more streams than the last
    streams: np.ndarray
    tpot_seconds: np.ndarray
    ttft_seconds: np.ndarray
    tokens_per_second: np.ndarray


class Division:
    """Of the GPUs between decode pools of one size and the prefill pools that feed them best."""

    def __init__(self, gpus: int, size: int, pools: list[PrefillPool], workload: Workload) -> None:
        self._fed: list[tuple[int, PrefillPool]] = []  # for 1, 2, ... decode pools
        for count in range(1, (gpus - 1) // size + 1):
            counted = [((gpus - count * size) // each.replica.mesh.devices, each) for each in pools]
            self._fed.append(max(counted, key=lambda pair: pair[0] * pair[1].speeds.requests_per_second))
        requests = [count * pool.speeds.requests_per_second for count, pool in self._fed]
        self._most = workload.output_tokens * np.array(requests)  # tokens a second, of the replies to their prompts
        self.ttft_seconds = np.array([0, *(pool.speeds.ttft_seconds for _, pool in self._fed)])

    def divide(self, tokens_per_second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """If a decode pool can go so fast: the best number of them, and their tokens a second."""
        rates = np.minimum(tokens_per_second[:, None] * np.arange(1, 1 + len(self._most)), self._most)
        return 1 + rates.argmax(axis=1), rates.max(axis=1)

    def prefill_pools(self, decode_pools: int) -> tuple[int, PrefillPool]:
        return self._fed[decode_pools - 1]


@dataclass(frozen=True)
class Layout:
    curve: Curve
    counts: np.ndarray  # of its replicas, in each case
    tokens_per_second: np.ndarray  # of them all
    gpus: int
    workload: Workload
    division: Division | None = None

    @property
    def throughput(self) -> np.ndarray:
        """The replies' tokens a second, for each GPU."""
        return self.tokens_per_second / self.gpus

    @property
    def ttft_seconds(self) -> np.ndarray:
        return self.curve.ttft_seconds + (self.division.ttft_seconds[self.counts] if self.division else 0)

    def describe(self, case: int) -> Json:
        curve, work, count, throughput = self.curve, self.workload, int(self.counts[case]), self.throughput[case]
        streams, replica = int(curve.streams[case]), curve.replica
        speeds = replica.decode(curve.setting, streams, curve.drafts, curve.tokens_per_step)
        running = replica.max_running(streams, curve.drafts)
        servers = [_servers(replica, curve.setting, count) | {"max_running": running, "drafts": curve.drafts}]
        busy, prompt_step, share, moved = speeds.busy, speeds.prompt_step, speeds.prefill_share, 0.0
        if self.division:
            pools, pool = self.division.prefill_pools(count)
            servers.insert(0, _servers(pool.replica, pool.setting, pools) | {"drafts": curve.drafts})
            busy, prompt_step = busy + pool.speeds.busy * (1 / work.output_tokens), pool.speeds.step
            share = pools * pool.replica.mesh.devices / self.gpus
            page = replica.decoder.cache.whole.shapes(1)
            requests = throughput * self.gpus / work.output_tokens
            if not replica.options.max_running:  # a request has its slot while its prompt is being prefilled
                waiting = requests / count * pool.speeds.ttft_seconds
                servers[-1]["max_running"] += replica.mesh.dp * math.ceil(waiting / replica.mesh.dp)
            moved = requests * work.new_tokens * size_of(page) / PAGE_SIZE
        return {
            "servers": servers,
            "streams": count * streams,
            "tokens_per_step": curve.tokens_per_step,
            "tokens_per_second_per_user": float(1 / curve.tpot_seconds[case]),
            "output_tokens_per_second_per_gpu": float(throughput),
            "total_tokens_per_second_per_gpu": float(throughput * (1 + work.input_tokens / work.output_tokens)),
            "ttft_seconds": float(self.ttft_seconds[case]),
            "prefill_share": float(share),
            "transfer_bytes_per_second": float(moved),
            "gpu_seconds_per_token": busy.by_part() | {"idle": max(float(1 / throughput - busy.total), 0)},
            **_step("", speeds.step),
            **_step("prefill_", prompt_step),
        }

    def why_no_more(self, case: int, misses: np.ndarray) -> str:
        """What keeps it from more streams. `misses` says which cases miss a target."""
        if self.tokens_per_second[case] < self.counts[case] * self.curve.tokens_per_second[case]:
            return "the prefill pools' speed"
        if case + 1 == len(self.counts):
            return self.curve.limit
        if not self.curve.tokens_per_second[case + 1]:
            return "the steps' room for prompts"
        return "the latency target" if misses[case + 1] else "little gain from more"


def _servers(replica: Replica, setting: Setting, count: int) -> Json:
    return {
        "role": setting.role,
        "count": count,
        "gpus": replica.mesh.devices,
        "mesh": str(replica.mesh),
        "dispatch": replica.decoder.layout.dispatch,
        "max_step_tokens": setting.step_tokens,
    }


def _step(prefix: str, times: Times | None) -> Json:
    return {f"{prefix}breakdown": times and times.by_part(), f"{prefix}binds": times and times.binds()}


class Cases:
    """All those of some layouts that give any tokens, and a first one soon enough."""

    def __init__(self, layouts: list[Layout], ttft_seconds: float, tpot_seconds: float) -> None:
        self._layouts, self._most_ttft, self._most_tpot = layouts, ttft_seconds, tpot_seconds
        self._starts = np.cumsum([0, *(len(each.counts) for each in layouts)]).tolist()
        columns = [[each.curve.tpot_seconds, each.ttft_seconds, each.throughput] for each in layouts]
        self.tpot, self.ttft, self.throughput = np.concatenate([np.zeros((3, 0)), *columns], axis=1)
        prompt = np.flatnonzero((self.throughput > 0) & (self.ttft <= ttft_seconds))
        order = prompt[np.lexsort((-self.throughput[prompt], self.tpot[prompt]))]
        before = np.maximum.accumulate(np.concatenate([[0], self.throughput[order]]))[:-1]
        # Those that no other beats in both speed and throughput, from the fastest on.
        self.frontier: list[int] = order[self.throughput[order] > before].tolist()
        fast = [case for case in self.frontier if self.tpot[case] <= tpot_seconds]
        self.best = next((case for case in fast if self.throughput[case] >= TIE * self.throughput[fast[-1]]), None)

    def describe(self, case: int) -> Json:
        index = bisect.bisect(self._starts, case) - 1
        layout, own = self._layouts[index], case - self._starts[index]
        misses = (layout.curve.tpot_seconds > self._most_tpot) | (layout.ttft_seconds > self._most_ttft)
        return layout.describe(own) | {"streams_limited_by": layout.why_no_more(own, misses)}
