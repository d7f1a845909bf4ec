"""Whether a launch has room for its vision tower, for how large an image, and what the tower's work costs."""

import copy
import math

from ....checkpoints.stored import linears
from ....model.decoder import Decoder
from ....model.vision.config import Matrix, Stage, Vision
from ....model.vision.tower import Tower
from ..options import Options
from ..plan import ImageLimits, Limits
from .estimates import estimate
from .machine import Machine
from .memory import GIB, measure
from .meshes import Candidate

FEWEST_PATCHES = 1024  # of the largest image: below this it could show nothing
KEPT_TOKENS = 4096  # at least, besides the largest image's
CPU_BLOCK, GPU_BLOCK, MOST_ON_A_GPU = 256, 4096, 1024  # patches
# What a score of attention costs besides its two products, in flops of a matmul. XLA passes over the scores in memory.
CPU_SCORE_FLOPS, GPU_SCORE_FLOPS = 200, 2000


def with_tower(chosen: Candidate, vision: Vision, options: Options, machine: Machine) -> tuple[Candidate, str]:
    """The same mesh, with the largest images that cost it no context. The text says why they are not the largest.

    If there are none, it is `chosen` itself.
    """
    if chosen.footprint.fault:
        return chosen, chosen.footprint.fault
    decoder, before, fault = copy.copy(chosen.decoder), chosen.footprint.limits, ""
    decoder.tower = Tower(vision, decoder.dtype, decoder.layout)
    patches = min(vision.max_patches, before.max_context * vision.merge**2)
    fewest = min(patches, FEWEST_PATCHES) if vision.rope else patches  # a tile has one size
    while patches >= fewest:
        footprint = measure(decoder, options, machine, _limits(decoder, vision, before, patches, machine.on_cpu))
        if not footprint.fault and footprint.limits.max_context == before.max_context:
            speeds = estimate(decoder, footprint, machine, chosen.estimate.prompt_tokens, chosen.estimate.context)
            return Candidate(decoder, footprint, speeds), fault and f"with larger ones, {fault}"
        needed = footprint.weights + footprint.working - chosen.footprint.weights - chosen.footprint.working
        context = footprint.limits.max_context
        fault = f"the vision tower needs {needed / GIB:.2f} GiB on each device, " + (
            "for which there is no room; see --kv-tokens, --max-context and --memory-fraction"
            if footprint.fault
            else f"which would lower the longest context from {before.max_context} to {context}; "
            f"--max-context {context} accepts that"
        )
        patches //= 2
    return chosen, fault


def _limits(decoder: Decoder, vision: Vision, limits: Limits, patches: int, on_cpu: bool) -> ImageLimits:
    devices, group = decoder.layout.mesh.stage_devices, vision.merge**2
    rows = (CPU_BLOCK if on_cpu else min(GPU_BLOCK, devices * MOST_ON_A_GPU)) // devices
    block = devices * group * max(rows // group, 1)
    # Every rank's devices do their part of a block, so it takes from each rank's step.
    per_flop = block / (limits.ranks * _token_flops(decoder))
    score = 4 * vision.dim + (CPU_SCORE_FLOPS if on_cpu else GPU_SCORE_FLOPS)
    sweeps = {
        "embed": _flops(vision.embedding),
        "project": _flops(vision.qkv) * 2 / 3,
        "attend": _flops(vision.qkv) / 3 + _flops(vision.out, *vision.mlp),
        "merge": _flops(*vision.projector) / group,
    }
    return ImageLimits(
        patch=vision.patch,
        merge=vision.merge,
        layers=vision.layers,
        max_patches=patches,
        block=block,
        kept=patches // group + max(limits.ranks * limits.step_tokens, KEPT_TOKENS),
        costs={sweep: flops * per_flop for sweep, flops in sweeps.items()},
        key_cost=vision.heads * score * per_flop,
    )


def _flops(*stages: Stage) -> int:
    """For each row."""
    return sum(2 * len(each.names) * each.inputs * each.outputs for each in stages if isinstance(each, Matrix))


def _token_flops(decoder: Decoder) -> int:
    """Of the layers' matrices, on all devices together. A prompt's attention would only add to it."""
    routing, total = decoder.config.routing, 0
    for source in (linear.source for linear in linears(decoder.stacks)):
        uses = len(source.stack.prefixes) * (routing.per_token if routing and source.experts.size > 1 else 1)
        total += 2 * uses * sum(math.prod(cut.size for cut in cuts) for _, cuts in source.parts)
    return total
