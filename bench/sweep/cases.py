"""Which of a study's combinations can run, and what the planner expects of them. Nothing is loaded to find out."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax

from ...checkpoints.folder import fetch_weights
from ...kernels.choose import choose_kernels
from ...kernels.gpus import GPUS
from ...kernels.pages import PAGE_SIZE
from ...model.config import Config
from ...model.decoder import Decoder
from ...server.engine.options import PRECISIONS, Options
from ...server.engine.planner.machine import Machine
from ...server.engine.planner.memory import step_tokens
from ...server.engine.planner.meshes import Candidate, Planner, allowed_meshes
from ...server.engine.planner.trials import estimate_trial
from ...server.engine.process.opening import activation_dtype, open_model
from ...sharding.mesh import Mesh
from .study import Json, Study
from .trials import SPARE_STEPS, STEPS_BEFORE_DRAFTS


class Point(NamedTuple):
    context: int
    batch: int


@dataclass(frozen=True)
class Case:
    """One way to load the model, and the points that are timed on it."""

    names: Json  # of its variants and skew, as its rows give them
    config: Config
    options: Options
    estimates: dict[Point, Json]


class CaseFinder:
    """It skips a combination that cannot run, but refuses a value that can run in none."""

    def __init__(self, study: Study, folder: Path, options: Options, machine: Machine) -> None:
        self._study, self._folder, self._options, self._machine = study, folder, options, machine
        self._points = [Point(*each) for each in itertools.product(study.grid.context, study.grid.batch)]
        self._faults: dict[tuple[str, Any], str] = {}  # the first that each value met
        self.skipped: list[Json] = []

    def find(self, configs: dict[float, Config]) -> list[Case]:
        """`configs` has one for each skew."""
        allowed = list(self._allowed(configs))
        self._check([asked | point._asdict() for asked, *_ in allowed for point in self._points])
        if not self._options.random_weights:
            fetch_weights(self._study.model, self._folder)
        cases, used = {}, []
        for asked, options, meshes in allowed:
            whole = open_model(self._folder, config := configs[asked["skew"]], options)[1]
            for mesh in meshes:
                if case := self._fit(asked, config, whole, options, mesh):
                    cases.setdefault(tuple(case.names.values()), case)  # one that was left open may be named too
                    used += [asked | point._asdict() for point in case.estimates]
        self._check(used)
        return list(cases.values())

    def _allowed(self, configs: dict[float, Config]) -> Iterator[tuple[Json, Options, list[Mesh]]]:
        variants = self._study.variants
        lists = (
            {name: variants[name] for name in PRECISIONS} | {"skew": configs} | variants
        )  # strategies change fastest
        for names in itertools.product(*lists.values()):
            asked: Json = dict(zip(lists, names, strict=True))
            try:
                options = dataclasses.replace(self._options, **{name: variants[name][asked[name]] for name in variants})
                yield asked, options, allowed_meshes(configs[asked["skew"]], options, self._machine)
            except ValueError as error:
                self._skip(asked, asked["mesh"], self._points, str(error))

    def _fit(self, asked: Json, config: Config, whole: Decoder, options: Options, mesh: Mesh) -> Case | None:
        """With as many points as there is room for. The largest go first."""
        machine, lengths = self._machine, {}
        kernels = choose_kernels(options.kernels, jax.local_devices()[0], activation_dtype(options))
        for point in self._points:
            try:
                lengths[point] = _longest(point, self._study.grid.steps, config, options, mesh, machine)
            except ValueError as error:
                self._skip(asked, str(mesh), [point], str(error))
        while lengths:
            sized = _sized(options, config, mesh, lengths)
            try:
                chosen = Planner(whole, sized, machine, kernels).rank()[0]
            except ValueError as error:
                return self._skip(asked, str(mesh), list(lengths), str(error))
            if not chosen.footprint.fault:
                estimates = {point: _estimate(chosen, machine, point) for point in lengths}
                dispatch = chosen.decoder.layout.dispatch  # which `auto` left to the planner
                names = asked | {"mesh": str(mesh), "dispatch": dispatch}
                return Case(names, config, dataclasses.replace(sized, dispatch=dispatch), estimates)
            del lengths[largest := max(lengths, key=math.prod)]
            self._skip(asked, str(mesh), [largest], chosen.footprint.fault)

    def _skip(self, asked: Json, mesh: str, points: list[Point], reason: str) -> None:
        for point in points:
            self.skipped.append(asked | {"mesh": mesh} | point._asdict() | {"reason": reason})
            said = reason if mesh in reason else f"on {mesh}, {reason}"
            self._faults = dict.fromkeys((asked | point._asdict()).items(), said) | self._faults

    def _check(self, possible: list[Json]) -> None:
        used = {value for each in possible for value in each.items()}
        for value, reason in self._faults.items():
            if value not in used:
                raise ValueError(reason)


def _longest(point: Point, steps: int, config: Config, options: Options, mesh: Mesh, machine: Machine) -> int:
    """The tokens of a batch's first request, which decodes while the others are prefilled."""
    running, each = math.ceil(point.batch / mesh.dp), 1 + options.head_drafts(config.head)
    if (spare := step_tokens(options, machine) // mesh.dp - running + 1) <= running * (each - 1):
        raise ValueError(f"--batch {point.batch} needs a --max-step-tokens of at least {running * each * mesh.dp}")
    steps += running * math.ceil(point.context / spare) + SPARE_STEPS + STEPS_BEFORE_DRAFTS * bool(config.head)
    length = max(point.context + steps * each, 2 * PAGE_SIZE)
    if length > config.max_context:
        raise ValueError(f"--context and --steps need {length} tokens, but the model was made for {config.max_context}")
    return length


def _sized(options: Options, config: Config, mesh: Mesh, lengths: dict[Point, int]) -> Options:
    running = {point: mesh.dp * math.ceil(point.batch / mesh.dp) for point in lengths}
    kv_tokens = options.kv_tokens or max(running[point] * (lengths[point] + 2 * PAGE_SIZE) for point in lengths)
    slots = max(running.values()) * (
        1 + options.head_drafts(config.head)
    )  # a slot has one sampled row, as a draft needs
    return dataclasses.replace(
        options, mesh=str(mesh), kv_tokens=kv_tokens, max_running=slots, max_context=max(lengths.values())
    )


def _estimate(chosen: Candidate, machine: Machine, point: Point) -> Json:
    name = next(name for name, gpu in GPUS.items() if gpu == machine.gpu)
    return {"gpu": name} | estimate_trial(
        chosen, machine, point.batch, point.context, chosen.footprint.limits.head_drafts
    )
