"""What start-up says of the choices that it made."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ....checkpoints.describe import stages_of
from ....checkpoints.stored import holders, linears
from ....kernels.backend import Kernels
from ....model.decoder import Decoder
from ....model.layers.parameters import Role
from ....sharding.mesh import fixes_devices
from ..messages import NO_TOWER
from ..options import Options
from ..plan import Limits
from ..planner.machine import Machine
from ..planner.memory import GIB, image_bytes, own_size, size_of, weight_copies
from ..planner.meshes import Candidate
from ..scheduler.drafts import DraftPolicy

log = logging.getLogger(__name__)


def log_summary(chosen: Candidate, kernels: Kernels, machine: Machine, options: Options) -> None:
    decoder, footprint, each = chosen.decoder, chosen.footprint, " on each device" * (machine.devices > 1)

    def formats(role: Role) -> str:
        return " and ".join(sorted({each.storage for each in linears(decoder) if each.source.role == role})) or "none"

    log.info("Kernels: %s, on %s", kernels.name, jax.local_devices()[0].device_kind)
    if machine.devices > 1:
        how = (
            "as given"
            if "ep" in options.axes and fixes_devices(options.axes)
            else "chosen by its estimates; `ascua plan` ranks the others"
        )
        log.info("Mesh: %s (%s), on %d devices, %d on each host", chosen.mesh, how, machine.devices, machine.per_host)
        if decoder.layout.split("experts").ways > 1:
            log.info("Dispatch: %s%s", decoder.layout.dispatch, " (auto)" * (options.dispatch == "auto"))
        stages = stages_of(decoder)
        if len(stages) > 1:
            log.info("Stages: layers %s", ", ".join(f"{each.layers[0]} to {each.layers[-1]}" for each in stages))
        if chosen.mesh.stage_devices > 1:
            log.info("Copied: %s", describe_copies(stages[0]))
    weights, pool, kv = footprint.weights / GIB, footprint.pool / GIB, jnp.dtype(decoder.kv_dtype).name
    tokens, context = footprint.kv_tokens, footprint.limits.max_context
    log.info(
        "Weights: %.2f GiB%s; experts or MLPs %s, the rest %s", weights, each, formats("experts"), formats("dense")
    )
    if states := footprint.limits.states:
        limits, size = footprint.limits, footprint.states / GIB
        running, snapshots = limits.ranks * limits.slots, limits.ranks * (states - limits.slots)
        log.info("Recurrent state: %d requests and %d snapshots in %.2f GiB%s", running, snapshots, size, each)
    log.info("KV pool: %d tokens of %s in %.2f GiB%s; longest context %d", tokens, kv, pool, each, context)
    limits, head = footprint.limits, decoder.config.head
    if head and limits.drafts:
        more = f", and up to {limits.drafts} from long n-grams" * (limits.drafts > limits.head_drafts)
        log.info("Speculation: %d drafts from the %s%s, where they pay", limits.head_drafts, head.name, more)
    elif head:
        log.info("Speculation: this prefill pool fills the %s's pages", head.name)
    elif limits.drafts:
        log.info("Speculation: up to %d drafts from n-grams, where they pay", limits.drafts)
    else:
        log.info("Speculation: off%s", ", as a prefill pool does not decode" * (options.speculate != "off"))


def warn_of_idle_head(step_seconds: np.ndarray, limits: Limits) -> None:
    if limits.head_drafts and not DraftPolicy(step_seconds, limits).ever_pays(limits.slots):
        log.warning(
            "The draft head will not run, as steps with drafts took too long at warm-up. If the machine was busy, "
            "start again; otherwise --speculate ngram frees the head's memory"
        )


def log_images(chosen: Candidate, limit: str) -> None:
    if limit != NO_TOWER:
        log.info("Images: %s", describe_images(chosen, limit))


def describe_images(chosen: Candidate, limit: str) -> str:
    tower, images = chosen.decoder.tower, chosen.footprint.limits.images
    if not (tower and images):
        return f"refused, as {limit}"
    size = (size_of(nnx.state(tower)) + image_bytes(tower, images)) / GIB
    return f"up to {images.max_patches} patches each, in {size:.2f} GiB of every device" + f"; {limit}" * bool(limit)


def describe_copies(decoder: Decoder) -> str:
    """All that more than one device holds."""
    names, size = set(), 0
    of_tower = holders(decoder.tower) if decoder.tower else []
    for holder in holders(decoder):
        rows = [cuts[0].share for _, cuts in holder.source.parts]
        for part, (name, _) in enumerate(holder.source.parts):
            if weight_copies(holder.source, part) > 1:
                own = "norms" if "norm" in name else name.rpartition(".")[0].rpartition(".")[2] or name
                names.add("the vision tower" if holder in of_tower else own)
                size += own_size(holder) * rows[part] / sum(rows)
    weights = f"{size / GIB:.2f} GiB of each device's weights ({', '.join(sorted(names))})"
    return weights + (f"; the KV cache, {decoder.cache.copies} times" if decoder.cache.copies > 1 else "")
