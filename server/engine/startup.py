"""From a folder and options to an engine that has run its first step."""

import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ...checkpoints.folder import read_config, read_quantisation
from ...checkpoints.load import describe_decoder, fill_decoder
from ...checkpoints.opening import open_checkpoint
from ...checkpoints.random import random_checkpoint
from ...checkpoints.stored import Checkpoint, holders
from ...kernels.backend import Kernels
from ...kernels.cache import cache_dir
from ...kernels.check import Needs
from ...kernels.choose import choose_kernels
from ...kernels.weights import Storage
from ...model.decoder import Decoder
from ...model.parameters import Linear, Role
from ...model.step import attention_heads, index_heads
from ..logs import progress_bar
from . import memory
from .core import Core
from .messages import Request
from .options import Options
from .plan import Limits
from .programs import Programs
from .runner import Runner, compile_programs
from .scheduler import Scheduler

log = logging.getLogger(__name__)


def start_core(folder: Path, options: Options) -> Core:
    started = time.monotonic()
    device, budget = _claim_device(options)
    checkpoint, decoder = open_model(folder, options)
    _keep_compiled_programs()
    kernels = choose_kernels(options.kernels, device, needs_of(decoder))
    lay_out(decoder, kernels)
    limits = memory.choose_limits(decoder, options, on_cpu=device.platform == "cpu", budget=budget)
    log.info("Kernels: %s, on %s", kernels.name, device.device_kind)
    _log_sizes(decoder, limits)

    programs = Programs(decoder, kernels, limits)
    with ThreadPoolExecutor(1) as thread, progress_bar("Loading and compiling") as advance:
        compiling = thread.submit(compile_programs, programs)
        fill_decoder(decoder, checkpoint, kernels, advance)
        runner = Runner(programs, compiling.result(), jax.tree.leaves(nnx.state(decoder)))
    _run_one_step(Core(Scheduler(limits), runner))
    log.info("Loaded and warmed up in %.1f s", time.monotonic() - started)
    return Core(Scheduler(limits), runner)


def open_model(folder: Path, options: Options) -> tuple[Checkpoint, Decoder]:
    """The decoder holds only shapes."""
    config, wanted = read_config(folder, options.layers), wanted_storages(options)
    if not options.random_weights:
        checkpoint = open_checkpoint(folder, config)
    elif published := read_quantisation(folder):
        # Publishers quantise everything to eight bits, but only the experts to four.
        stored: dict[Role, Storage] = {"experts": published, "dense": "fp8" if published == "fp8" else "bfloat16"}
        checkpoint = random_checkpoint(config, stored | wanted)
    else:
        checkpoint = random_checkpoint(config, wanted)
    dtype = jnp.float32 if options.dtype == "float32" else jnp.bfloat16
    kv_dtype = {"auto": dtype, "bf16": jnp.bfloat16, "fp8": jnp.float8_e4m3fn}[options.kv_dtype]
    return checkpoint, describe_decoder(checkpoint, config, wanted, dtype, kv_dtype)


def wanted_storages(options: Options) -> dict[Role, Storage]:
    storages: dict[str, Storage] = {"bf16": "bfloat16", "fp8": "fp8", "int4": "int4"}
    choices: dict[Role, str] = {"experts": options.weights, "dense": options.dense_weights}
    return {role: storages[choice] for role, choice in choices.items() if choice != "auto"}


def needs_of(decoder: Decoder) -> Needs:
    matrices: frozenset[tuple[Storage, int]] = frozenset((each.storage, each.shape[3]) for each in _linears(decoder))
    return Needs(
        decoder.dtype, decoder.kv_dtype, attention_heads(decoder.config), matrices, index_heads(decoder.config)
    )


def lay_out(decoder: Decoder, kernels: Kernels) -> None:
    for linear in _linears(decoder):
        linear.store_as(linear.storage, kernels)


def _linears(decoder: Decoder) -> list[Linear]:
    return [holder for holder in holders(decoder) if isinstance(holder, Linear)]


def _log_sizes(decoder: Decoder, limits: Limits) -> None:
    def formats(role: Role) -> str:
        return " and ".join(sorted({each.storage for each in _linears(decoder) if each.source.role == role})) or "none"

    weights, pool = memory.weight_bytes(decoder) / memory.GIB, limits.pages * memory.page_bytes(decoder) / memory.GIB
    tokens, kv = limits.pages * limits.page_size, jnp.dtype(decoder.kv_dtype).name
    log.info("Weights: %.2f GiB; experts or MLPs %s, the rest %s", weights, formats("experts"), formats("dense"))
    log.info("KV pool: %d tokens of %s in %.2f GiB; longest context %d", tokens, kv, pool, limits.max_context)
    if any(linear.storage == "nvfp4" for linear in _linears(decoder)):
        log.warning("NVFP4 weights use the slow reference matmul. --weights int4 requantises them, and is fast.")


def _claim_device(options: Options) -> tuple[Any, int]:
    """The device, and the bytes of it that the engine may use."""
    # JAX reserves this share of a GPU when it first looks at one, and never grows past it.
    if not {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"} & set(os.environ):
        os.environ["XLA_CLIENT_MEM_FRACTION"] = str(options.memory_fraction or memory.GPU_MEMORY_FRACTION)
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return device, int(memory.host_memory() * (options.memory_fraction or 1))
    stats = device.memory_stats()
    return device, stats["bytes_limit"] - stats["bytes_in_use"]


def _keep_compiled_programs() -> None:
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_dir() / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _run_one_step(core: Core) -> None:
    core.scheduler.submit(Request(id=0, prompt=[0], max_tokens=1))
    while core.is_busy:
        core.step()
