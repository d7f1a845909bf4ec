"""`ascua plan`: will it fit, and how should it be sharded? It needs no GPU and no weights."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from ...checkpoints.stored import holders
from ...kernels import hopper, offline, portable
from ...model.decoder import Decoder
from ...model.drafts.configs import DRAFT
from ...model.layers.parameters import Linear, Table
from ...server.engine.messages import NO_TOWER
from ...server.engine.options import Options
from ...server.engine.plan import Limits
from ...server.engine.planner.drafts import drafts_of, estimate_drafting
from ...server.engine.planner.machine import Machine, suppose_machine
from ...server.engine.planner.memory import own_size, weight_copies
from ...server.engine.planner.meshes import Candidate, Planner
from ...server.engine.planner.roofline import TYPICAL_CONTEXT, TYPICAL_PROMPT
from ...server.engine.process.summary import describe_images
from ...sharding.mesh import MOST_DEVICES, fewest_devices, fixes_devices
from .compiled import AbsentReplica
from .opening import describe, describe_sight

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
    input_tokens: int = TYPICAL_PROMPT
    output_tokens: int = TYPICAL_CONTEXT - TYPICAL_PROMPT
    compile: bool = False
    acceptance_length: float | None = None


def plan(model: str, options: Options, question: Question) -> Json:
    """The best mesh that the options allow, in full, with the ranking of them all under "meshes"."""
    axes = options.axes
    gpus = question.gpus or (
        fewest_devices(axes) if fixes_devices(axes) else max(fewest_devices(axes), question.gpus_per_host)
    )
    if gpus > MOST_DEVICES or gpus % min(gpus, question.gpus_per_host):
        raise ValueError(f"{gpus} GPUs must be whole hosts of {question.gpus_per_host}, and at most {MOST_DEVICES}")
    machine = suppose_machine(question.gpu, gpus, question.gpus_per_host, options)
    has_pallas = (
        question.gpu in offline.HOPPERS and options.kernels in ("auto", "interpret") and options.dtype != "float32"
    )
    kernels = hopper.kernels() if has_pallas else portable.kernels()
    context = question.input_tokens + question.output_tokens
    whole, why_not_mtp = describe(model, options, machine, kernels)
    ranked = Planner(whole, options, machine, kernels, context, question.input_tokens).rank()
    sight = describe_sight(model, options)
    ranked, image_limits = zip(*(sight.add_to(each, options, machine) for each in ranked), strict=True)
    best = ranked[0]
    answer = {"model": model, "gpu": question.gpu, "gpus": gpus, "kernels": kernels.name} | _summary(best, question)
    answer |= {name: answer["estimate"] and answer["estimate"][name] for name in ("ttft_seconds", "breakdown")}
    answer |= {"caveat": None if has_pallas else NOT_FOR_PLAIN_JAX}
    answer |= {"budget_bytes_per_gpu": machine.budget, "bytes_per_gpu": _bytes_by_kind(best)}
    answer |= {"kv_copies": best.decoder.cache.copies, "tensors": _tensors(best.decoder)}
    answer |= {"speculation": _speculation(best, why_not_mtp, machine, question.acceptance_length)}
    answer |= {"images": None if image_limits[0] == NO_TOWER else describe_images(best, image_limits[0])}
    if question.compile and answer["fits"]:
        answer |= _compile(AbsentReplica(best, kernels, machine, question.gpu), machine)
    return answer | {"meshes": [_summary(each, question) for each in ranked]}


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
        speeds = {name: vars(estimate_drafting(best, machine, streams, length)) for name, streams in loads.items()}
    return {
        "head": head and head.name,
        "why_not_mtp": why_not_mtp or None,
        "drafts": drafts_of(limits),
        "acceptance_length": length,
        "estimate": None if best.footprint.fault else speeds,
    }


def _summary(candidate: Candidate, question: Question) -> Json:
    footprint, speeds = candidate.footprint, candidate.estimate
    prefill, decode = (
        question.input_tokens / speeds.prefill_tokens_per_second,
        question.output_tokens / speeds.decode_tokens_per_second,
    )
    return {
        "mesh": str(candidate.mesh),
        "fits": not footprint.fault,
        "why_not": footprint.fault,
        "weight_bytes_per_gpu": footprint.weights,
        "kv_tokens": footprint.kv_tokens,
        "max_running": footprint.limits.ranks * footprint.limits.slots,
        "snapshots": footprint.limits.ranks * footprint.limits.snapshots,
        "max_context": footprint.limits.max_context,
        "estimate": None if footprint.fault else vars(speeds) | {"prefill_gpus_per_decode_gpu": prefill / decode},
    }


def _bytes_by_kind(candidate: Candidate) -> dict[str, int]:
    decoder, sizes = candidate.decoder, Counter[str]()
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
