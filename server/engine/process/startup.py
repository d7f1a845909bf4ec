"""From a model's small files and the options, to devices that hold the model. Every host goes the same way."""

import dataclasses
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np
from flax import nnx

from .... import __version__
from ....checkpoints.describe import stages_of
from ....checkpoints.folder import fetch_weights, read_config
from ....checkpoints.load import fill_decoder
from ....checkpoints.stored import Checkpoint, drafter_identity, fingerprint, identity, linears, tower_identity
from ....kernels.backend import Kernels
from ....kernels.check import Needs
from ....kernels.choose import choose_kernels, hopper_kernels, verified
from ....kernels.delta_rule import DeltaHeads
from ....kernels.grouped_matmul.activation import Activation
from ....kernels.weights import Storage
from ....model.config import Blocks, Config
from ....model.decoder import Decoder
from ....model.dispatch import digest_of
from ....model.layers.experts import router_of
from ....model.layers.residual import mixer_of
from ....model.step import attention_heads, delta_heads, expanded_heads, index_heads
from ....sharding.devices import Devices, devices_of_stages
from ...logs import progress_bar
from ..expert_load import ExpertLoad
from ..hosts import Hosts
from ..options import Options, flag
from ..planner.machine import Machine, claim_machine
from ..planner.meshes import Candidate, Planner, allowed_meshes
from ..runner.compiling import Compiler
from ..runner.pipeline import Pipeline, Stage
from ..runner.programs import Programs
from ..runner.runner import Runner
from ..scheduler.scheduler import Scheduler
from ..tiers.opening import Stores
from .core import EngineCore
from .graphs import compile_graphs, fits_in_graphs, wants_graphs
from .opening import activation_dtype, check_draft_travels, open_to_serve, with_head
from .seeing import open_sight
from .summary import log_images, log_summary, warn_of_idle_head
from .warm_up import time_steps, warm_up

if TYPE_CHECKING:
    from ..connectors.pools import PoolLink

log = logging.getLogger(__name__)

OWN_TO_A_HOST = ("coordinator", "host_index", "join_timeout", "transfer_host", "transfer_port")


def start_core(model: str, folder: Path, options: Options, hosts: Hosts) -> tuple[EngineCore, int]:
    """The leader's engine, once every program has run, and the port at which it listens for transfers."""
    started, stores = time.monotonic(), Stores(options) if options.tiers else None
    runner, step_seconds, image_limit, pools = start_runner(model, folder, options, hosts, stores)
    log.info("Loaded and warmed up in %.1f s", time.monotonic() - started)
    warn_of_idle_head(step_seconds, runner.limits)
    reuse = not options.no_prefix_cache
    scheduler = Scheduler(runner.limits, options.queue_timeout, reuse_prefixes=reuse, step_seconds=step_seconds)
    programs = runner.runners[0].programs
    core = EngineCore(scheduler, runner, hosts.send_plan, image_limit, str(programs.layout.mesh))
    core.expert_load = ExpertLoad.of(programs.config, programs.layout)
    if pools:
        scheduler.connect(pools.lead(scheduler, core.defer))
    if stores:
        stores.connect(scheduler, runner, core.defer)
    return core, pools.port if pools else 0


def start_runner(
    model: str, folder: Path, options: Options, hosts: Hosts, stores: Stores | None = None
) -> tuple[Runner | Pipeline, np.ndarray, str, "PoolLink | None"]:
    """Also gives what its steps take, and what limits its images."""
    config = with_head(read_config(folder, options.layers), options)
    machine = start_machine(config, options, hosts)
    allowed_meshes(config, options, machine)
    if not options.random_weights:
        fetch_weights(model, folder)
    checkpoint, planner = open_to_serve(folder, config, options, machine, _kernels(options))
    if hosts.count > 1:
        hosts.agree({"the weights' fingerprint": fingerprint(checkpoint)})
    whole, (chosen, kernels) = planner.whole, _verified_choice(planner, hosts)
    hosts.agree({"the kernels": "cpu" if kernels.name.startswith("cpu") else kernels.name})
    chosen, image_limit = (sight := open_sight(folder, options)).add_to(chosen, options, machine)
    tower = sight.tensors if chosen.decoder.tower else {}
    if hosts.count > 1:
        hosts.agree({"the vision tower": tower_identity(tower), "the limits of images": chosen.footprint.limits.images})
    if options.role != "both":
        check_draft_travels(chosen.decoder.cache)
    if stores:
        stores.suit(checkpoint | tower, whole)
    log_summary(chosen, kernels, machine, options)
    log_images(chosen, image_limit)
    runner = load_runner(checkpoint | tower, chosen, kernels, graphs=wants_graphs(options, kernels))
    warm_up(runner, hosts)
    step_seconds = time_steps(runner)
    if options.role == "both":
        return runner, step_seconds, image_limit, None

    from ..connectors.messages import TOWER
    from ..connectors.pools import PoolLink  # a bare GPU machine need not have its libraries

    identities = (
        identity(checkpoint, whole.config) | {TOWER: tower_identity(tower)},
        drafter_identity(checkpoint, whole.config),
    )
    return runner, step_seconds, image_limit, PoolLink(runner, chosen.decoder, *identities, options, hosts)


def start_machine(config: Config, options: Options, hosts: Hosts) -> Machine:
    hosts.agree(
        {"the version of Ascua": __version__, "the version of JAX": jax.__version__}
        | {flag(name): value for name, value in vars(options).items() if name not in OWN_TO_A_HOST}
        | {"the source of --dispatch": digest_of(options.dispatch)}
        | {f"the model's {name}": value for name, value in vars(config).items()}
    )
    machine = claim_machine(options, hosts)
    if options.kernels == "interpret" and machine.devices > 1:
        raise ValueError(f"--kernels interpret runs on one device, but there are {machine.devices}")
    return machine


def choose_mesh(
    whole: Decoder, options: Options, machine: Machine, hosts: Hosts | None = None
) -> tuple[Candidate, Kernels]:
    return _verified_choice(Planner(whole, options, machine, _kernels(options)), hosts)


def _verified_choice(planner: Planner, hosts: Hosts | None) -> tuple[Candidate, Kernels]:
    """Kernels are checked at the shapes that the mesh gives them. All `hosts` do without one that fails on any."""
    whole, options = planner.whole, planner.options
    chosen = planner.choose()
    if planner.kernels.name == "hopper":
        needs, head = needs_of(chosen.decoder), whole.config.head
        of_head = needs_of(chosen.decoder, head.config) if head and head.taps else None
        if of_head and head and head.block:  # its kernel is given a block's rows as one token
            queries = of_head.heads.queries * head.block.together(options.head_drafts(head) or 1)
            of_head = dataclasses.replace(of_head, heads=dataclasses.replace(of_head.heads, queries=queries))
        kernels = verified(hopper_kernels, needs, (hosts or Hosts(Options())).exchange, of_head=of_head)
        if kernels.name != "hopper":
            same_mesh = dataclasses.replace(options, mesh=str(chosen.mesh))
            planner = dataclasses.replace(planner, kernels=kernels, options=same_mesh)
            chosen = planner.choose()  # the portable matmul has a layout of its own, which may not fit
    return chosen, planner.kernels


def load_runner(
    checkpoint: Checkpoint,
    chosen: Candidate,
    kernels: Kernels,
    kind: type[Programs] = Programs,
    *,
    graphs: bool = False,
) -> Runner | Pipeline:
    mesh, stages = chosen.mesh, []
    everyones = sorted(jax.devices(), key=lambda device: device.process_index)
    for decoder, devices in zip(stages_of(chosen.decoder), devices_of_stages(everyones, mesh), strict=True):
        programs = kind(decoder, kernels, chosen.footprint.limits)
        runner = _load_stage(checkpoint, decoder, programs, devices, graphs) if devices.local else None
        if runner and mesh.pp == 1:
            return runner
        stages.append(Stage(programs, devices, runner))
    return Pipeline(stages, chosen.decoder.cache)


def _load_stage(checkpoint: Checkpoint, decoder: Decoder, programs: Programs, devices: Devices, graphs: bool) -> Runner:
    compiler, graphs = Compiler(programs, devices), graphs and fits_in_graphs(decoder, devices)
    with ThreadPoolExecutor(1) as thread, progress_bar("Loading and compiling") as advance:
        compiling = thread.submit(lambda: (compiler.compile_all(), compile_graphs(compiler) if graphs else {}))
        fill_decoder(decoder, checkpoint, programs.kernels, devices, advance)
        return Runner(programs, devices, *compiling.result(), jax.tree.leaves(nnx.state(decoder)))


def _kernels(options: Options) -> Kernels:
    return choose_kernels(options.kernels, jax.local_devices()[0], activation_dtype(options))


def needs_of(decoder: Decoder, config: Config | None = None) -> Needs:
    """`config` may be its draft head's."""
    matrices: frozenset[tuple[Storage, int]] = frozenset((each.storage, each.shape[3]) for each in linears(decoder))
    config, layout = config or decoder.config, decoder.layout
    heads, router = attention_heads(config, layout), config.routing and router_of(config.routing)
    expanded, gate = expanded_heads(config, layout), Activation(config.gate_limit, config.gate_bounds)
    delta = config.delta and DeltaHeads(delta_heads(config.delta, layout).share, config.delta.dim)
    index, residual = index_heads(config), (mixer_of(config), config.hidden * isinstance(config.residual, Blocks))
    return Needs(decoder.dtype, decoder.kv_dtype, heads, matrices, index, router, expanded, gate, delta, *residual)
