"""Searches meshes, dispatch, replicas, pools, streams and drafts for those that serve a workload best."""

import contextlib
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ...checkpoints.stored import linears
from ...model.decoder import Decoder
from ...server.engine.planner.memory import size_of, step_tokens
from ...server.engine.planner.meshes import Candidate, Planner, meshes_with
from ...server.engine.planner.pace import kept_tokens
from ...server.engine.planner.roofline import Rows, Step
from ...server.engine.scheduler.drafts import GOOD_HEAD
from ...sharding.mesh import Mesh, fixes_devices
from .layouts import TIE, Cases, Curve, Division, Json, Layout, PrefillPool
from .replica import Replica, Setting
from .workload import Workload

# Tokens, that are tried beside the default: a dp rank gets only a part, and a pipeline overlaps small chunks better.
LARGE_STEP, SMALL_STEP = 32768, 2048
NEARLY = 0.97  # of the best prefill pool's rate: a quicker first token makes up for so little
EVERY_MESH, LARGEST_REPLICA = 16, 64  # GPUs
DRAFTS = (1, 2, 3, 5, 7)  # that are tried, below the most
DEFAULT = "serve's default"


@dataclass(frozen=True)
class Search:
    planner: Planner  # with the draft head, if one may be used
    workload: Workload
    gpus: int
    acceptance_length: float | None = None  # with the most drafts
    replicas: int | None = None  # if given, there are so many, and no pools
    ttft_seconds: float = math.inf
    tpot_seconds: float = math.inf

    @property
    def drafts(self) -> int:
        """The most. What n-grams give depends wholly on the text, so they are tried only if that is given."""
        options, head = self.planner.options, self.planner.whole.config.head
        return options.head_drafts(head) or options.drafts * (self.acceptance_length is not None)

    def run(self, default: Candidate) -> Json:
        """`default` is what `serve` would choose by itself."""
        layouts = self._layouts()
        targets = self.ttft_seconds, self.tpot_seconds
        every = Cases([each for own in layouts.values() for each in own], *targets)
        layouts[DEFAULT] = self._default(default)
        kinds = {name: Cases(own, *targets) for name, own in layouts.items()}
        best = None if every.best is None else every.describe(every.best)
        compared = [_kind(name, cases, best) for name, cases in kinds.items() if cases.frontier]
        return {
            "cases": len(every.tpot),
            "best": best,
            "why_none": None if best else self._why_none(every),
            "layouts": sorted(compared, key=lambda each: -each["share_of_best"]),
            "frontier": [every.describe(case) for case in every.frontier],
        }

    def curves(self, replica: Replica, setting: Setting) -> list[Curve]:
        """One for each number of drafts."""
        if not (limits := replica.limits(setting)):
            return []
        drafts = sorted({0, self.drafts, *(each for each in DRAFTS if each < self.drafts)})
        bounds = [replica.most_streams(setting, limits, each) for each in drafts]
        ladders = [replica.ladder(streams) for streams, _ in bounds]
        kept, counts = self.kept(np.array(drafts)), list(map(len, ladders))
        speeds = replica.decode(setting, np.concatenate(ladders), np.repeat(drafts, counts), np.repeat(kept, counts))
        columns = np.array([speeds.tpot_seconds, speeds.ttft_seconds, speeds.tokens_per_second])
        parts = zip(drafts, kept.tolist(), bounds, ladders, np.split(columns, np.cumsum(counts[:-1]), 1), strict=True)
        return [
            Curve(replica, setting, count, tokens, limit, streams, *own)
            for count, tokens, (_, limit), streams, own in parts
        ]

    def kept(self, drafts: np.ndarray | int) -> np.ndarray:
        """A stream's tokens in a step with so many."""
        length = self.acceptance_length or sum(GOOD_HEAD**depth for depth in range(1 + self.drafts))
        return kept_tokens(length, self.drafts, drafts)

    def _layouts(self) -> dict[str, list[Layout]]:
        """By kind."""
        replicas, role = list(self._replicas()), self.planner.options.role
        layouts = defaultdict[str, list[Layout]](list)
        for replica in replicas:
            count, rest = divmod(self.gpus, replica.mesh.devices)
            name = f"{count} x {replica.mesh.devices} GPUs" + ", pipelined" * (replica.mesh.pp > 1)
            for setting in self._settings(role, replica) if not rest else ():
                layouts[name] += [self._copies(curve, count) for curve in self.curves(replica, setting)]
        if role == "both" and not self.replicas:
            layouts["prefill and decode pools"] = self._pools([r for r in replicas if r.mesh.devices < self.gpus])
        return layouts

    def _copies(self, curve: Curve, count: int) -> Layout:
        counts = np.full(len(curve.streams), count)
        return Layout(curve, counts, counts * curve.tokens_per_second, self.gpus, self.workload)

    def _pools(self, replicas: list[Replica]) -> list[Layout]:
        pools = [
            PrefillPool(replica, setting, replica.prefill(limits))
            for replica in replicas
            for setting in self._settings("prefill", replica)
            if (limits := replica.limits(setting))
        ]
        if not (pools := _best_of_each_size([each for each in pools if each.speeds.ttft_seconds < self.ttft_seconds])):
            return []
        divide = functools.cache(lambda size: Division(self.gpus, size, pools, self.workload))
        layouts = []
        for replica in replicas:
            division = divide(replica.mesh.devices)
            for curve in self.curves(replica, *self._settings("decode", replica)):
                counts, rates = division.divide(curve.tokens_per_second)
                layouts.append(Layout(curve, counts, rates, self.gpus, self.workload, division))
        return layouts

    def _default(self, chosen: Candidate) -> list[Layout]:
        planner, limits = self.planner, chosen.footprint.limits
        options = replace(planner.options, max_running=limits.ranks * limits.slots)
        replica = Replica(chosen.decoder, options, planner.machine, self.workload)
        curves = self.curves(replica, Setting(options.role, step_tokens(options, planner.machine)))
        return [self._copies(curve, self.gpus // chosen.mesh.devices) for curve in curves]

    def _settings(self, role: str, replica: Replica) -> list[Setting]:
        options, mesh = self.planner.options, replica.mesh
        more = [LARGE_STEP] * (mesh.pp == 1 or mesh.dp > 1) + [SMALL_STEP] * (mesh.pp > 1)
        more = [] if role == "decode" or options.max_step_tokens else more
        return [Setting(role, tokens) for tokens in (step_tokens(options, self.planner.machine), *more)]

    def _replicas(self) -> Iterator[Replica]:
        """The experts' time does not depend on cp or pp, so each dp and tp has its ways to shard them compared once."""
        planner, ways = self.planner, dict[tuple[int, int], list[tuple[int, str]]]()
        for _, alike in itertools.groupby(self._meshes(), lambda mesh: replace(mesh, ep=1)):
            mesh, *_ = meshes = list(alike)
            if known := ways.get((mesh.dp, mesh.tp)):
                decoders = self._shard((replace(mesh, ep=ep), dispatch) for ep, dispatch in known)
            else:
                decoders = self._ever_fastest(self._shard(itertools.product(meshes, planner.options.strategies)))
                ways[mesh.dp, mesh.tp] = [(each.layout.mesh.ep, each.layout.dispatch) for each in decoders]
            yield from (Replica(each, planner.options, planner.machine, self.workload) for each in decoders)

    def _meshes(self) -> Iterator[Mesh]:
        """Those that differ only in ep come together."""
        axes, machine = self.planner.options.axes, self.planner.machine
        weights = sum(size_of(each.weights.get_value()) for each in linears(self.planner.whole))
        for size in self._sizes():
            meshes = meshes_with(axes, size, pipelines=True) if weights < size * machine.budget else []
            if size > EVERY_MESH and not fixes_devices(axes):
                meshes = [mesh for mesh in meshes if _follows_hosts(mesh, machine.per_host, axes)]
            yield from sorted(meshes, key=lambda mesh: (mesh.pp, mesh.dp, mesh.cp))

    def _shard(self, layouts: Iterable[tuple[Mesh, str]]) -> list[Decoder]:
        """Those that the model can be cut for."""
        decoders = []
        for mesh, dispatch in layouts:
            with contextlib.suppress(ValueError):
                decoders.append(self.planner.shard(mesh, dispatch))
        return decoders

    def _ever_fastest(self, decoders: list[Decoder]) -> list[Decoder]:
        """At some size of step, whether its rows are on every rank or on one."""
        if len(decoders) < 2:
            return decoders
        steps, rows = (Step(each, self.planner.machine) for each in decoders), 2.0 ** np.arange(16)
        seconds = [np.append(*(s.times(r).total for r in (s.spread(rows, 1, 1), Rows(1, 1, rows, 1)))) for s in steps]
        return [decoders[index] for index in np.unique(np.argmin(seconds, axis=0))]

    def _sizes(self) -> list[int]:
        """Of a replica. Those within a host are powers of two, so that any of them can share one."""
        if self.replicas:
            return [self.gpus // self.replicas]
        per_host = self.planner.machine.per_host
        small = [2**power for power in range(per_host.bit_length()) if per_host % 2**power == 0]
        hosts = range(1, min(self.gpus, LARGEST_REPLICA) // per_host + 1)
        large = [per_host * each for each in hosts if self.gpus % (per_host * each) == 0 or each.bit_count() == 1]
        return sorted({*small, per_host, *large})

    def _why_none(self, every: Cases) -> str:
        if not (every.throughput > 0).any():
            return f"no layout holds the model and a request of {self.workload.longest_tokens:,} tokens"
        if not every.frontier:
            return f"the quickest first token takes {1000 * every.ttft[every.throughput > 0].min():,.0f} ms"
        return f"the fastest stream takes {1000 * every.tpot[every.frontier[0]]:.1f} ms a token"


def _follows_hosts(mesh: Mesh, per_host: int, given: dict[str, int]) -> bool:
    """Heads and widths are split within a host, and a stage has whole hosts."""
    is_near = mesh.tp <= per_host and (mesh.etp <= per_host or "ep" in given)
    return is_near and (mesh.stage_devices % per_host == 0 or "pp" in given)


def _best_of_each_size(pools: list[PrefillPool]) -> list[PrefillPool]:
    best = []
    for size in sorted({each.replica.mesh.devices for each in pools}):
        own = [each for each in pools if each.replica.mesh.devices == size]
        least = NEARLY * max(each.speeds.requests_per_second for each in own)
        fast = (each for each in own if each.speeds.requests_per_second >= least)
        best.append(min(fast, key=lambda each: each.speeds.ttft_seconds))
    return best


def _kind(name: str, cases: Cases, best: Json | None) -> Json:
    """Its best case that meets the targets, and the part of the time by which that falls furthest behind."""
    own, share, loss = None if cases.best is None else cases.describe(cases.best), 0.0, None
    if own and best:
        share = own["output_tokens_per_second_per_gpu"] / best["output_tokens_per_second_per_gpu"]
        least = best["gpu_seconds_per_token"]
        more = {part: seconds - least.get(part, 0) for part, seconds in own["gpu_seconds_per_token"].items()}
        loss = max(more, key=more.__getitem__) if share < TIE else None
    frontier = [[float(1 / cases.tpot[case]), float(cases.throughput[case])] for case in cases.frontier]
    return {"kind": name, "best": own, "share_of_best": share, "loses_most_to": loss, "frontier": frontier}
