"""`ascua sweep`: times real steps over meshes, precisions, routing skews and batch sizes."""

import contextlib
import dataclasses
import gc
import itertools
import json
import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ...checkpoints.folder import fetch_weights, find_model, read_config
from ...kernels.pages import PAGE_SIZE
from ...model.config import Config
from ...server.engine.hosts import Hosts
from ...server.engine.options import PRECISIONS, Options
from ...server.engine.planner.machine import Machine
from ...server.engine.planner.memory import step_tokens
from ...server.engine.planner.meshes import allowed_meshes
from ...server.engine.process.opening import with_head
from ...server.engine.process.startup import start_machine
from ...sharding.mesh import Mesh
from .report import write_report
from .trials import STEPS_BEFORE_DRAFTS, MeshRun

log = logging.getLogger(__name__)

CHECKED_PROMPTS, CHECKED_TOKENS = (70, 9, 33), 4
EXACT_GAP = 0.002  # the largest, when nothing is rounded
ROUNDED_GAP = 0.15  # the mean, as rounding changes some tokens' experts. A misplaced share gives about 1.


@dataclass(frozen=True)
class Grid:
    variants: dict[str, list[str]]  # for the mesh and each of PRECISIONS; empty leaves it to the model
    batch: list[int]
    skew: list[float]
    context: int
    steps: int
    trace: bool
    out: Path


def sweep(model: str, options: Options, grid: Grid) -> bool:
    """Whether every mesh agreed with the first. The leader writes the report, again after every trial."""
    values = itertools.product(*(grid.variants[name] or ["auto"] for name in PRECISIONS))
    precisions = [dataclasses.replace(options, **dict(zip(PRECISIONS, each, strict=True))) for each in values]
    given = [dataclasses.replace(options, mesh=mesh) for mesh in grid.variants["mesh"] or [None]]
    folder = find_model(model, options.revision, may_be_config=options.random_weights)
    config = with_head(read_config(folder, options.layers), options)
    if not config.head and (options.speculate == "ngram" or options.draft_tokens):
        raise ValueError("a sweep's random prompts have no n-grams to draft from; give --speculate mtp or a draft head")
    skewed = [_with_skew(config, skew) for skew in grid.skew]
    grid.out.mkdir(parents=True, exist_ok=True)
    hosts = Hosts(options)
    hosts.agree({f"the sweep's {name}": value for name, value in vars(grid).items() if name != "out"})
    machine = start_machine(config, options, hosts)
    meshes = list(dict.fromkeys(mesh for each in given for mesh in allowed_meshes(config, each, machine)))
    if not options.random_weights:
        fetch_weights(model, folder)

    rows: list[dict[str, Any]] = []
    for precision, (skew, config) in itertools.product(precisions, zip(grid.skew, skewed, strict=True)):
        first = None
        for mesh in meshes:
            case = {"mesh": str(mesh), **{name: getattr(precision, name) for name in PRECISIONS}, "skew": skew}
            log.info("Trying %s", " ".join(map(str, case.values())))
            trial = None
            gc.collect()  # the last trial's weights must go before the next one's come
            try:
                trial = MeshRun(folder, config, _sized(precision, mesh, grid, config, machine), machine, hosts)
            except ValueError as error:
                if grid.variants["mesh"] or len(meshes) == 1:
                    raise
                log.warning("Skipped: %s", error)
                continue
            logprobs = np.array(trial.logprobs(CHECKED_PROMPTS, CHECKED_TOKENS))
            first = logprobs if first is None else first
            case |= _compare(logprobs, first, precision)
            for batch in grid.batch:
                with _tracing(grid, len(rows)):
                    rows.append(case | {"batch": batch} | vars(trial.time(batch, grid.context, grid.steps)))
            if not hosts.index:
                about = {"model": model, "devices": machine.devices, "device": jax.local_devices()[0].device_kind}
                (grid.out / "sweep.json").write_text(
                    json.dumps(about | {"context": grid.context, "rows": rows}, indent=1)
                )
    hosts.disband()
    if not rows:
        raise ValueError("no mesh could run")
    if not hosts.index:
        write_report(rows, grid.out)
    return all(row["agrees"] for row in rows)


def _with_skew(config: Config, skew: float) -> Config:
    if not 0 <= skew <= 100 or (skew and not config.routing):
        raise ValueError(f"--skew must be from 0 to 100, and 0 for a model without experts, not {skew}")
    return dataclasses.replace(config, routing=config.routing and dataclasses.replace(config.routing, skew=skew))


def _sized(options: Options, mesh: Mesh, grid: Grid, config: Config, machine: Machine) -> Options:
    """Room for the largest batch, whose first request decodes while the others are prefilled."""
    running, each = math.ceil(max(grid.batch) / mesh.dp), 1 + options.head_drafts(config.head)
    rows = running * each  # there is a sampled row for each slot, so drafts need slots too
    if (spare := step_tokens(options, machine) // mesh.dp - running + 1) <= rows - running:
        raise ValueError(f"--batch {max(grid.batch)} needs a --max-step-tokens of at least {rows * mesh.dp}")
    steps = running * math.ceil(grid.context / spare) + grid.steps + 4 + STEPS_BEFORE_DRAFTS * bool(config.head)
    context = max(grid.context + steps * each, 2 * PAGE_SIZE)
    if context > config.max_context:
        raise ValueError(
            f"--context and --steps need {context} tokens, but the model was made for {config.max_context}"
        )
    kv_tokens = options.kv_tokens or mesh.dp * running * (context + 2 * PAGE_SIZE)
    return dataclasses.replace(
        options, mesh=str(mesh), kv_tokens=kv_tokens, max_running=rows * mesh.dp, max_context=context
    )


def _compare(logprobs: np.ndarray, first: np.ndarray, options: Options) -> dict[str, Any]:
    if logprobs.shape != first.shape or not np.isfinite(gaps := np.abs(logprobs - first)).all():
        return {"agrees": False, "largest_gap": None, "mean_gap": None}
    is_exact = options.dtype == "float32" and options.kv_dtype == "auto"
    agrees = gaps.max() <= EXACT_GAP if is_exact else gaps.mean() <= ROUNDED_GAP
    return {"agrees": bool(agrees), "largest_gap": float(gaps.max()), "mean_gap": float(gaps.mean())}


def _tracing(grid: Grid, row: int) -> contextlib.AbstractContextManager:
    return jax.profiler.trace(grid.out / f"trace-{row}") if grid.trace else contextlib.nullcontext()
