"""vLLM's and SGLang's flags for several devices, as a mesh, a cluster and a choice of GPUs."""

import argparse
import logging
from collections.abc import MutableMapping
from typing import Any

from ...sharding.cluster import DEFAULT_PORT
from ...sharding.mesh import fewest_devices, fixes_devices, format_axes, parse_axes
from ..engine.options import Options

log = logging.getLogger(__name__)

AXES = {
    "dp": ["--data-parallel-size", "--dp-size", "-dp"],
    "tp": ["--tensor-parallel-size", "--tp-size", "-tp"],
    "ep": ["--ep-size", "--expert-parallel-size"],
    "cp": ["--decode-context-parallel-size", "--dcp-size", "-dcp"],
    "pp": ["--pipeline-parallel-size", "--pp-size", "-pp"],
}
SWITCHES = {
    "enable_expert_parallel": ["vLLM's: ep is dp x tp", "-ep"],
    "enable_dp_attention": ["SGLang's: the tp that is given counts the devices of all dp ranks"],
}


def mesh_of(arguments: argparse.Namespace) -> str | None:
    given = vars(arguments)
    sizes = {axis: size for axis in AXES if (size := given.get(axis))}
    if given.get("enable_dp_attention") and "dp" in sizes:
        dp, tp = sizes["dp"], sizes.get("tp", 1)
        if tp % dp:
            raise ValueError(f"with --enable-dp-attention, --dp-size {dp} must divide --tp-size {tp}")
        sizes["tp"] = tp // dp
    text = ",".join(filter(None, [given.get("mesh"), format_axes(sizes)]))
    axes = parse_axes(text) if text else {}
    if given.get("enable_expert_parallel"):
        dp, tp = axes.get("dp", 1), axes.get("tp", 1)
        if not fixes_devices(axes):
            log.warning("Ignoring --enable-expert-parallel: with no sizes, the planner chooses the whole mesh")
        elif axes.setdefault("ep", dp * tp) != dp * tp:
            raise ValueError(f"--enable-expert-parallel means ep={dp * tp}, but ep={axes['ep']} is given too")
    return format_axes(axes) or None


def hosts_of(arguments: argparse.Namespace, mesh: str | None) -> dict[str, Any]:
    """Those of --coordinator, --hosts and --host-index that vLLM's flags imply. Ascua's own prevail."""
    given, found = vars(arguments), dict[str, Any]()
    local, first = given.get("data_parallel_size_local"), given.get("data_parallel_start_rank") or 0
    if local:
        ranks = (parse_axes(mesh) if mesh else {}).get("dp", 1)
        if ranks % local or first % local or first >= ranks:
            raise ValueError(
                f"every host needs as many dp ranks: --data-parallel-size-local {local} must divide "
                f"--data-parallel-size {ranks}, and --data-parallel-start-rank {first} be a multiple of it below that"
            )
        found |= {"hosts": ranks // local, "host_index": first // local}
    elif first:
        raise ValueError("--data-parallel-start-rank needs --data-parallel-size-local")
    if address := given.get("master_addr"):
        address = f"[{address.strip('[]')}]" if ":" in address else address
        found["coordinator"] = f"{address}:{given['master_port'] or DEFAULT_PORT}"
    elif given.get("master_port"):
        log.warning("Ignoring the leader's port, as its address is not given")
    return {name: value for name, value in found.items() if given[name] is None}


def choose_gpus(arguments: argparse.Namespace, options: Options, variables: MutableMapping[str, str]) -> None:
    """Ascua takes every GPU that it sees, where the other servers take only as many as their sizes need."""
    first = arguments.base_gpu_id
    if options.cpu_devices or not (arguments.dp or arguments.tp or first is not None):
        return
    first, count = first or 0, max(fewest_devices(options.axes) // (options.hosts or 1), 1)
    listed = variables.get("CUDA_VISIBLE_DEVICES")
    gpus = [*map(str, range(first + count))] if listed is None else listed.split(",")
    if first >= len(gpus):
        raise ValueError(f"--base-gpu-id is {first}, but CUDA_VISIBLE_DEVICES lists only {len(gpus)}")
    if (chosen := ",".join(gpus[first : first + count])) != listed:
        variables["CUDA_VISIBLE_DEVICES"] = chosen
        log.info("Using no other GPUs of this host than %s", chosen)
