"""Which meshes can hold a model, and which of them is best."""

import contextlib
import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NoReturn

from ....checkpoints.describe import shard_decoder
from ....kernels.backend import Kernels
from ....model.config import Config
from ....model.decoder import Decoder
from ....sharding.layout import Layout
from ....sharding.mesh import Mesh, all_meshes, fewest_devices, fixes_devices, format_axes
from ..options import Options
from .estimates import TYPICAL_CONTEXT, TYPICAL_PROMPT, Estimate, estimate
from .machine import Machine
from .memory import Footprint, measure

SUGGESTIONS = 3
MOST_SLOWDOWN = 2  # of a long prompt, against the mesh that is quickest at it


@dataclass(frozen=True)
class Candidate:
    decoder: Decoder  # one device's share, as shapes
    footprint: Footprint
    estimate: Estimate

    @property
    def mesh(self) -> Mesh:
        return self.decoder.layout.mesh

    def with_limits(self, **limits: int) -> "Candidate":
        """For an experiment that wants other buckets than a server's."""
        return replace(self, footprint=replace(self.footprint, limits=replace(self.footprint.limits, **limits)))

    @property
    def merit(self) -> float:
        """Half of either latency is worth twice either throughput. A pool is judged by its own half of the work.

        Long contexts count as much as those of the estimate. They are where the pool's size tells.
        """
        speeds, role = self.estimate, self.footprint.limits.role
        throughput = math.sqrt(speeds.decode_tokens_per_second * speeds.long_decode_tokens_per_second)
        decoding = throughput / speeds.stream_seconds_per_token
        prefilling = math.sqrt(speeds.prefill_tokens_per_second / speeds.ttft_seconds) / speeds.long_ttft_seconds
        return {"decode": decoding, "prefill": prefilling, "both": decoding * prefilling}[role]


@dataclass(frozen=True)
class Planner:
    whole: Decoder  # for one device, as shapes
    options: Options
    machine: Machine
    kernels: Kernels

    def shard(self, mesh: Mesh, dispatch: str) -> Decoder:
        """Raises ValueError if the model cannot be cut for the mesh, or the strategy cannot serve it."""
        rules, placement = self.options.sharding, self.options.placement
        return shard_decoder(self.whole, mesh, rules, self.kernels, dispatch=dispatch, placement=placement)

    def consider(self, mesh: Mesh, dispatch: str | None = None) -> Candidate:
        """Raises as `shard` does. Without a strategy, it takes the best that the options allow.

        A CPU only emulates the others' collectives, so it keeps to the first.
        """
        first, *others = (dispatch,) if dispatch else self.options.strategies
        found = [self._candidate(self.shard(mesh, first))]
        for each in () if self.machine.on_cpu else others:
            with contextlib.suppress(ValueError):
                found.append(self._candidate(self.shard(mesh, each)))
        return max(found, key=lambda each: (not each.footprint.fault, each.footprint.limits.max_context, each.merit))

    def rank(self) -> list[Candidate]:
        """The meshes that the options allow and the model can be cut for, best first. The last may not fit.

        Those that are far too slow for a long prompt come after the others. Beyond that, no speed makes up for
        refusing a request, so those that serve the longest context come first. Pipelines that were not asked for are
        tried only if nothing else fits.
        """
        return self._ranked

    def rank_for(self, prompt: int, context: int) -> list[Candidate]:
        """As `rank`, by the estimates for other lengths than the typical ones."""
        if (prompt, context) == (TYPICAL_PROMPT, TYPICAL_CONTEXT):
            return self._ranked
        speeds = (estimate(each.decoder, each.footprint, self.machine, prompt, context) for each in self._ranked)
        return self._sorted([replace(each, estimate=own) for each, own in zip(self._ranked, speeds, strict=True)])

    def choose(self) -> Candidate:
        best = self.rank()[0]
        if fault := best.footprint.fault:
            _refuse(
                self.options, self.machine, fault, [each.mesh for each in self._try_all() if not each.footprint.fault]
            )
        return best

    @functools.cached_property
    def _ranked(self) -> list[Candidate]:
        config, axes, devices = self.whole.config, self.options.axes, self.machine.devices
        _check_options(config, self.options)
        found, reasons = self._try(meshes := meshes_with(axes, devices))
        if not found:
            allowed = allowed_meshes(config, self.options, self.machine)
            _refuse(self.options, self.machine, reasons[allowed[0]], [each.mesh for each in self._try_all()])
        if all(each.footprint.fault for each in found):
            pipelines = self._try(mesh for mesh in meshes_with(axes, devices, pipelines=True) if mesh not in meshes)[0]
            found += [each for each in pipelines if not each.footprint.fault]
        return self._sorted(found)

    def _sorted(self, found: list[Candidate]) -> list[Candidate]:
        quickest = min(
            (each.estimate.long_ttft_seconds for each in found if not each.footprint.fault), default=math.inf
        )

        def place(each: Candidate) -> tuple[float, ...]:
            footprint = each.footprint
            worth = footprint.kv_tokens if footprint.fault else each.merit
            is_slow = self.options.role != "decode" and each.estimate.long_ttft_seconds > MOST_SLOWDOWN * quickest
            needed = footprint.weights + footprint.working
            return bool(footprint.fault), is_slow and not footprint.fault, -footprint.limits.max_context, -worth, needed

        return sorted(found, key=place)

    def _candidate(self, decoder: Decoder) -> Candidate:
        footprint = measure(decoder, self.options, self.machine)
        return Candidate(
            decoder, footprint, estimate(decoder, footprint, self.machine, TYPICAL_PROMPT, TYPICAL_CONTEXT)
        )

    def _try_all(self) -> list[Candidate]:
        return self._try(all_meshes(self.machine.devices, self.options.axes.get("pp", 1)))[0]

    def _try(self, meshes: Iterable[Mesh]) -> tuple[list[Candidate], dict[Mesh, str]]:
        found, reasons = [], {}
        for mesh in meshes:
            try:
                found.append(self.consider(mesh))
            except ValueError as error:
                reasons[mesh] = str(error)
        return found, reasons


def meshes_with(axes: Mapping[str, int], devices: int, *, pipelines: bool = False) -> list[Mesh]:
    """Those that have the axes that were given. If pp is left open, it is 1 unless `pipelines` are wanted."""
    if fixes_devices(axes) and fewest_devices(axes) != devices:
        return []
    given = {"cp": 1, "pp": 1, **axes} if fixes_devices(axes) else axes
    stages = [given.get("pp", 1)] if "pp" in given or not pipelines else range(1, devices + 1)
    return [mesh for pp in stages for mesh in all_meshes(devices, pp) if given.items() <= vars(mesh).items()]


def _check_options(config: Config, options: Options) -> None:
    if (options.max_context or 0) > config.max_context:
        raise ValueError(f"--max-context is {options.max_context}, but the model was made for {config.max_context}")
    placement, routed = options.placement, {number for number, kind in enumerate(config.layers) if kind.has_experts}
    placement.check_model(config.routing.experts if config.routing else 0, routed, config.unused_layers)
    if not routed and options.strategies[0] != "all-gather":
        raise ValueError(f"--dispatch {options.dispatch} does nothing, as the model has no experts")


def allowed_meshes(config: Config, options: Options, machine: Machine) -> list[Mesh]:
    """Those with the axes that were given, as far as the config alone can tell. So it can refuse before a download."""
    _check_options(config, options)

    def fault(mesh: Mesh) -> str | None:
        try:
            Decoder(config, layout=Layout(mesh, options.sharding, {}, options.strategies[0], options.placement))
        except ValueError as error:
            return str(error)

    axes, meshes = options.axes, all_meshes(machine.devices, options.axes.get("pp", 1))
    faults = {mesh: fault(mesh) for mesh in meshes_with(axes, machine.devices)}
    if fixes_devices(axes) and fewest_devices(axes) != machine.devices:
        product = "pp x " * ("pp" in axes) + "dp x tp"
        reason = f"{product} is {fewest_devices(axes)}, but must be the number of devices, which is {machine.devices}"
        if machine.on_cpu:
            reason += " (see --cpu-devices)"
        elif fewest_devices(axes) > machine.devices:
            reason += "; for several hosts, run this line on each (see --hosts)"
    elif not faults:
        odd = {axis: size for axis, size in axes.items() if machine.devices % size} or axes
        reason = f"{format_axes(odd)} does not divide the number of devices, which is {machine.devices}"
    elif allowed := [mesh for mesh, reason in faults.items() if not reason]:
        return allowed
    else:
        reason = str([*faults.values()][-1 if options.placement else 0])  # the last spreads experts most widely
    _refuse(options, machine, reason, [mesh for mesh in meshes or all_meshes(machine.devices) if not fault(mesh)])


def _refuse(options: Options, machine: Machine, reason: str, others: list[Mesh]) -> NoReturn:
    if not options.mesh:
        raise ValueError(reason if machine.devices == 1 else f"no mesh of {machine.devices} devices can work: {reason}")
    nearest = sorted(others, key=lambda mesh: _distance(mesh, options.axes))[:SUGGESTIONS]
    advice = f"The nearest that can: {'; '.join(map(str, nearest))}" if nearest else "No other mesh can either"
    raise ValueError(f"--mesh {options.mesh} cannot work: {reason}. {advice}")


def _distance(mesh: Mesh, axes: Mapping[str, int]) -> float:
    return sum(abs(math.log(getattr(mesh, axis) / size)) for axis, size in axes.items())
