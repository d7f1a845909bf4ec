"""The devices that an engine has, or that a plan supposes."""

import os
from dataclasses import dataclass, field

import jax

from ....kernels import interpreter
from ....kernels.gpus import GPUS, Gpu
from ..host_memory import host_memory
from ..hosts import Hosts
from ..options import Options
from .costs import Costs

GPU_MEMORY_FRACTION = 0.9


@dataclass(frozen=True)
class Machine:
    devices: int
    per_host: int
    gpu: Gpu  # for estimates; a CPU or an unknown GPU has its meshes ranked as an H100 would
    budget: int  # the bytes of each device that weights, pool and working memory may take together
    on_cpu: bool = False
    costs: Costs = field(default_factory=Costs)


def suppose_machine(gpu: str, devices: int, per_host: int, options: Options) -> Machine:
    budget = int(GPUS[gpu].memory_bytes * (options.memory_fraction or GPU_MEMORY_FRACTION))
    return Machine(devices, min(per_host, devices), GPUS[gpu], budget)


def claim_machine(options: Options, hosts: Hosts) -> Machine:
    """Takes every device of every host."""
    # JAX reserves this share of a GPU when it first looks at one, and never grows past it.
    if not {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"} & set(os.environ):
        os.environ["XLA_CLIENT_MEM_FRACTION"] = str(options.memory_fraction or GPU_MEMORY_FRACTION)
    if options.cpu_devices:
        _use_cpu_devices(options.cpu_devices)
    if options.kernels == "interpret":
        interpreter.reserve_threads(options.cpu_devices or 1)
    hosts.start_jax()
    local = jax.local_devices()
    kind, on_cpu = local[0].device_kind, local[0].platform == "cpu"
    hosts.agree({"the devices": f"{len(local)} x {kind}"})
    if on_cpu:
        budget = int(host_memory() * (options.memory_fraction or 1)) // len(local)
    else:
        budget = min(stats["bytes_limit"] - stats["bytes_in_use"] for stats in (each.memory_stats() for each in local))
    gpu = next((gpu for name, gpu in GPUS.items() if name in kind.lower()), GPUS["h100"])
    return Machine(jax.device_count(), len(local), gpu, min(hosts.exchange(budget)), on_cpu)


def _use_cpu_devices(count: int) -> None:
    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError:  # JAX has already looked
        if (jax.default_backend(), jax.local_device_count()) != ("cpu", count):
            found = f"{jax.local_device_count()} x {jax.default_backend()}"
            raise ValueError(f"cpu_devices is {count}, but this process has already started JAX with {found}") from None
    jax.config.update("jax_platforms", "cpu")
