"""`ascua plan`: will it fit, and how should it be sharded? It needs no GPU and no weights."""

import contextlib
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...checkpoints.describe import stages_of
from ...checkpoints.stored import holders
from ...model.decoder import Decoder
from ...model.drafts.configs import DRAFT
from ...model.layers.parameters import Linear, Table
from ...server.engine.messages import NO_TOWER
from ...server.engine.options import Options
from ...server.engine.plan import Limits
from ...server.engine.planner.estimates import TYPICAL_CONTEXT, TYPICAL_PROMPT, held
from ...server.engine.planner.machine import Machine, suppose_machine
from ...server.engine.planner.memory import own_size, weight_copies
from ...server.engine.planner.meshes import Candidate, Planner
from ...server.engine.planner.pace import Pace, drafts_of, kept_tokens
from ...server.engine.process.summary import describe_images
from ...sharding.mesh import MOST_DEVICES, fewest_devices, fixes_devices
from .calibration import calibrate
from .compiled import AbsentReplica
from .launch_lines import launch_lines, secrets_of
from .opening import describe, describe_sight, full_name, kernels_for, open_planner
from .published import beside
from .search import Search
from .workload import Workload

Json = dict[str, Any]

NOT_FOR_PLAIN_JAX = (
    "This GPU, with these flags, runs the plain JAX path, and the estimates are not for that: they suppose kernels as "
    "good as those for Hopper. Expect it to be slower. The memory figures do hold."
)


@dataclass(frozen=True)
class Question:
    gpu: str = "h200"
    gpus: int | None = None
    gpus_per_host: int = 8
    input_tokens: int | None = None
    output_tokens: int | None = None
    compile: bool = False
    acceptance_length: float | None = None
    cache_hit_rate: float | None = None
    trace: Path | None = None
    max_ttft_ms: float | None = None
    max_tpot_ms: float | None = None
    replicas: int | None = None
    calibrate: Sequence[str] = ()


def plan(model: str, options: Options, question: Question, flags: Json | None = None) -> Json:
    """The mesh that one server would take, in full, with the ranking of them all under "meshes".

    With the engine's `flags` as they were given, it also searches for the best layout, and gives its launch lines.
    """
    machine, calibration = _machine(options, question), None
    if question.calibrate:
        costs, calibration = calibrate([Path(each).expanduser() for each in question.calibrate])
        machine = replace(machine, costs=costs)
    kernels = kernels_for(question.gpu, options)
    planner, why_not_mtp = open_planner(model, options, machine, kernels)
    work = _workload(question, options.max_context or planner.whole.config.max_context)
    sight = describe_sight(model, options)
    blind = planner.rank_for(round(work.input_tokens), round(work.held_tokens))
    ranked, image_limits = zip(*(sight.add_to(each, options, machine) for each in blind), strict=True)
    best, gpus = ranked[0], machine.devices * (question.replicas or 1)
    answer = {"model": model, "gpu": question.gpu, "gpus": gpus, "kernels": kernels.name} | _summary(best, work)
    answer |= {name: answer["estimate"] and answer["estimate"][name] for name in ("ttft_seconds", "breakdown", "binds")}
    answer |= {"caveat": None if kernels.name == "hopper" else NOT_FOR_PLAIN_JAX}
    answer |= {"budget_bytes_per_gpu": machine.budget, "bytes_per_gpu": _bytes_by_kind(best)}
    answer |= {"kv_copies": best.decoder.cache.copies, "tensors": _tensors(best.decoder)}
    answer |= {"speculation": _speculation(best, why_not_mtp, machine, question.acceptance_length)}
    answer |= {"images": None if image_limits[0] == NO_TOWER else describe_images(best, image_limits[0])}
    answer |= {"workload": vars(work) | {"cache_hit_rate": work.cache_hit_rate}, "replicas": question.replicas or 1}
    answer |= {"costs": vars(machine.costs), "calibration": calibration, "search": None}
    if flags is not None and options.role != "prefill":
        # Every device has a whole vision tower, so it takes about as much on any mesh.
        before, after = (each.footprint.weights + each.footprint.working for each in (blind[0], best))
        seeing = replace(planner, machine=replace(machine, budget=machine.budget - (after - before)))
        answer["search"] = _search(model, seeing, planner.rank()[0], work, question, flags)
    if question.compile and answer["fits"]:
        answer |= _compile(AbsentReplica(best, kernels, machine, question.gpu), machine)
    return answer | {"meshes": [_summary(each, work) for each in ranked]}


def _machine(options: Options, question: Question) -> Machine:
    """Of one replica."""
    axes, replicas, per_host = options.axes, question.replicas or 1, question.gpus_per_host
    if options.role == "prefill" and (question.max_ttft_ms or question.max_tpot_ms):
        raise ValueError("a target for latency does nothing with --role prefill; leave the role to the search")
    least = fewest_devices(axes) if fixes_devices(axes) else max(fewest_devices(axes), per_host)
    gpus = question.gpus or replicas * least
    if gpus > MOST_DEVICES or gpus % min(gpus, per_host):
        raise ValueError(f"{gpus} GPUs must be whole hosts of {per_host}, and at most {MOST_DEVICES}")
    own, rest = divmod(gpus, replicas)
    if rest or (own % per_host and min(gpus, per_host) % own):
        raise ValueError(f"{gpus} GPUs do not make {replicas} replicas, each of whole hosts or an equal part of one")
    return suppose_machine(question.gpu, own, per_host, options)


def _workload(question: Question, context: int) -> Workload:
    lengths = question.input_tokens, question.output_tokens
    if question.trace and any(lengths):
        raise ValueError("--trace has its own lengths, so it does not go with --input-tokens or --output-tokens")
    if question.trace:
        return Workload.of_trace(question.trace, context, question.cache_hit_rate)
    # The defaults shrink to a short context.
    output = lengths[1] or max(min(TYPICAL_CONTEXT, context) * (TYPICAL_CONTEXT - TYPICAL_PROMPT) // TYPICAL_CONTEXT, 1)
    prompt = lengths[0] or max(min(TYPICAL_PROMPT, context - output), 1)
    return Workload.of_lengths(prompt, output, question.cache_hit_rate or 0)


def _search(model: str, planner: Planner, default: Candidate, work: Workload, question: Question, flags: Json) -> Json:
    options, machine, whole = planner.options, planner.machine, planner.whole
    if options.speculate == "auto" and whole.config.mtp and not whole.config.head:
        # The workload says how much context is needed, so only a checkpoint without the layer keeps it out.
        with contextlib.suppress(ValueError):
            whole, _ = describe(model, replace(options, speculate="mtp"), machine, planner.kernels)
    gpus, head = machine.devices * (question.replicas or 1), whole.config.head
    targets = (ms / 1000 if ms else math.inf for ms in (question.max_ttft_ms, question.max_tpot_ms))
    planner = replace(planner, whole=whole)
    search = Search(planner, work, gpus, question.acceptance_length, question.replicas, *targets)
    found = search.run(default)
    if best := found["best"]:
        drafter = ("mtp" if head else "ngram") if options.speculate == "auto" else options.speculate
        hosts = best["servers"], min(gpus, question.gpus_per_host)
        best |= {"launch": launch_lines(full_name(model), *hosts, flags, drafter), "secrets": secrets_of(*hosts)}
    asked = {name: getattr(question, name) for name in ("max_ttft_ms", "max_tpot_ms")}
    drafting = {"head": head and head.name, "drafts": search.drafts, "acceptance_length": search.kept(search.drafts)}
    drafting["is_acceptance_assumed"] = question.acceptance_length is None
    return asked | drafting | found | {"published": beside(model, question.gpu, work, found["frontier"])}


def _check_acceptance(length: float, limits: Limits) -> None:
    if not (drafts := drafts_of(limits)):
        raise ValueError("--acceptance-length does nothing without drafts: see --speculate and --role")
    if not 1 <= length <= 1 + drafts:
        raise ValueError(f"--acceptance-length must be from 1 to {1 + drafts}, with {drafts} drafts, not {length:g}")


def _speculation(best: Candidate, why_not_mtp: str, machine: Machine, length: float | None) -> Json:
    limits, head, speeds = best.footprint.limits, best.decoder.config.head, None
    if length is not None:
        _check_acceptance(length, limits)
        loads = {"one_stream": 1, "all_streams": best.estimate.streams}
        speeds = {name: _drafting(best, machine, streams, length) for name, streams in loads.items()}
    return {
        "head": head and head.name,
        "why_not_mtp": why_not_mtp or None,
        "drafts": drafts_of(limits),
        "acceptance_length": length,
        "estimate": None if best.footprint.fault else speeds,
    }


def _drafting(chosen: Candidate, machine: Machine, streams: int, length: float) -> Json:
    """`length` is the tokens in a step that verifies every draft. The sampled rows may allow fewer."""
    pace, limits, context = Pace(chosen.decoder, machine), chosen.footprint.limits, chosen.estimate.context
    most, own = drafts_of(limits), pace.decoding(streams, context).own
    drafts = float(min(most, max(min(limits.sampled_rows, limits.step_tokens) / own - 1, 0)))
    step, tokens = pace.drafting(streams, context, drafts, most), float(kept_tokens(length, most, drafts))
    speeds = {"tokens_per_step": tokens, "tokens_per_second": float(streams * tokens / step.total)}
    return {"streams": streams, "drafts": drafts} | speeds | {"breakdown": step.by_part()}


def _summary(candidate: Candidate, work: Workload) -> Json:
    footprint, speeds, limits = candidate.footprint, candidate.estimate, candidate.footprint.limits
    prefill, decode = (
        work.new_tokens / speeds.prefill_tokens_per_second,
        work.output_tokens / speeds.decode_tokens_per_second,
    )
    return {
        "mesh": str(candidate.mesh),
        "dispatch": candidate.decoder.layout.dispatch,
        "fits": not footprint.fault,
        "why_not": footprint.fault,
        "weight_bytes_per_gpu": footprint.weights,
        "kv_tokens": footprint.kv_tokens,
        "max_running": limits.ranks * limits.slots,
        "pool_streams": limits.ranks * held(limits, speeds.context),
        "snapshots": limits.ranks * limits.snapshots,
        "max_context": limits.max_context,
        "estimate": None if footprint.fault else vars(speeds) | {"prefill_gpus_per_decode_gpu": prefill / decode},
    }


def _bytes_by_kind(candidate: Candidate) -> dict[str, int]:
    """In a pipeline, of the stage that has the least room."""
    stages = {sum(map(own_size, holders(stage))): stage for stage in stages_of(candidate.decoder)}
    decoder, sizes = stages[candidate.footprint.weights], Counter[str]()
    for holder in _of_text(decoder):
        name = _name(holder, decoder)
        kind = (
            "attention"
            if "self_attn" in name
            else "dense MLPs and routers"
            if "mlp" in name
            else "embedding, head, norms"
        )
        kind = "experts" if holder.source.role == "experts" else kind
        sizes["draft head" if _is_of_head(holder, decoder) else kind] += own_size(holder)
    if decoder.tower:
        sizes["vision tower"] = sum(map(own_size, holders(decoder.tower)))
    states = {"states": candidate.footprint.states} if candidate.footprint.states else {}
    return (
        dict(sizes.most_common())
        | states
        | {"working": candidate.footprint.working, "KV pool": candidate.footprint.pool}
    )


def _tensors(decoder: Decoder) -> list[Json]:
    rows: dict[tuple[str, str], Json] = {}
    for holder in _of_text(decoder):
        source, storage = (
            holder.source,
            holder.storage if isinstance(holder, Linear) else holder.values.get_value().dtype.name,
        )
        for index, (part, own) in enumerate(source.parts):
            cuts = (source.experts, *own) if source.experts.size > 1 else own
            name = _name(holder, decoder, part)
            row = {
                "name": name,
                "storage": storage,
                "shape": [cut.size for cut in cuts],
                "shape_per_gpu": [cut.share for cut in cuts],
                "split_over": [list(cut.split.axes) for cut in cuts],
                "copies": weight_copies(source, index),
            }
            rows.setdefault((name, storage), row)
    return list(rows.values())


def _of_text(decoder: Decoder) -> list[Linear | Table]:
    """Every device has all of the tower's."""
    of_tower = holders(decoder.tower) if decoder.tower else []
    return [holder for holder in holders(decoder) if holder not in of_tower]


def _is_of_head(holder: Linear | Table, decoder: Decoder) -> bool:
    head = decoder.config.head
    return head is not None and holder.source.stack.prefixes[0].startswith(head.prefix)


def _name(holder: Linear | Table, decoder: Decoder, part: str | None = None) -> str:
    """Without its layer's number."""
    name = holder.source.stack.prefixes[0] + (part or holder.source.parts[0][0])
    name = re.sub(r"^(model\.|draft\.)(layers\.\d+\.)?", "", name) if holder.source.stack.prefixes[0] else name
    return DRAFT * _is_of_head(holder, decoder) + name.replace("{expert}.", "").removesuffix(".weight")


def _compile(replica: AbsentReplica, machine: Machine) -> Json:
    """The steps that `serve` would run with every slot decoding, and with a full step of prefill."""
    limits = replica.limits
    steps = {"decode": replica.decode(limits.slots), "prefill": replica.prefill(limits.step_tokens)}
    most = max(step["total_bytes_per_gpu"] for step in steps.values())
    fault = (
        None if most <= machine.budget else f"the compiled step needs {most} bytes, and {machine.budget} are allowed"
    )
    return {
        "fits": not fault,
        "why_not": fault,
        "temp_bytes_per_gpu": max(step["temp_bytes_per_gpu"] for step in steps.values()),
        "launches_per_layer": steps["decode"]["launches_per_layer"],
        "launches_per_step": sum(steps["decode"]["launches_by_program"].values()),
        "submissions_per_step": sum(steps["decode"]["submissions"].values()),
        "collectives": [{"step": phase} | each for phase, step in steps.items() for each in step.pop("collectives")],
        "steps": steps,
        "tower_temp_bytes_per_gpu": replica.encoding() if limits.images else {},
    }
