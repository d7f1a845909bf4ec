"""Compiles an engine case of `ascua check` for GPUs that are not here."""

from dataclasses import replace

from ascua.checkpoints.folder import read_config
from ascua.kernels import hopper, offline, reference
from ascua.server.engine.planner.machine import suppose_machine
from ascua.server.engine.planner.meshes import Planner
from ascua.server.engine.process.graphs import wants_graphs
from ascua.server.engine.process.opening import open_model
from ascua.server.engine.runner.compiling import Compiler
from ascua.server.engine.runner.programs import Programs
from ascua.sharding.devices import Devices


def compile_engine(case, side, gpu, count):
    """`side` is tested or reference. Gives the pool and everything, as shares of the budget, and the graphs."""
    (options, limits), kernels = getattr(case, side)(count), (hopper if side == "tested" else reference).kernels()
    machine = suppose_machine(gpu, count, count, options)
    with case.config_file() as path:
        _, whole = open_model(path, replace(read_config(path, options.layers), head=case.head), options)
    chosen = Planner(whole, options, machine, kernels).choose().with_limits(**limits)
    programs = Programs(chosen.decoder, kernels, chosen.footprint.limits)
    compiler = Compiler(programs, Devices(offline.absent_devices(gpu, 1, count), chosen.mesh.dp))
    ordinary, graphs = compiler.compile_all(), compiler.compile_graphs() if wants_graphs(options, kernels) else {}
    temporaries = max(each.memory_analysis().temp_size_in_bytes for each in [*ordinary.values(), *graphs.values()])
    pool, weights = chosen.footprint.pool, chosen.footprint.weights
    return pool / machine.budget, (weights + pool + temporaries) / machine.budget, list(graphs)
