"""The tiers' programs for full-size models, compiled for eight H200s that are not here."""

import dataclasses

import pytest

from ascua.bench.plan.opening import describe
from ascua.kernels import hopper, offline
from ascua.server.engine.options import Options
from ascua.server.engine.planner.machine import GPUS, Machine
from ascua.server.engine.planner.memory import BLOCK_BYTES
from ascua.server.engine.planner.meshes import Planner
from ascua.server.engine.runner.compiling import Compiler
from ascua.server.engine.runner.programs import Programs
from ascua.server.engine.runner.step import padding_plans
from ascua.sharding.devices import Devices
from support.compiled import MARKS

pytestmark = [*MARKS, pytest.mark.exhaustive]


@pytest.mark.parametrize(("model", "mesh"), [("GLM-5.2-FP8", "tp=8,cp=8"), ("GLM-4.5-Air", "dp=2,tp=4")])
def test_saving_and_loading_copy_no_pool(model, mesh):
    options = Options(mesh=mesh, weights="int4", kv_dtype="fp8", speculate="off", host_cache_gb=1)
    machine, kernels = Machine(8, 8, GPUS["h200"], 120 * 2**30, False), hopper.kernels()
    chosen = Planner(describe(model, options, machine, kernels)[0], options, machine, kernels).choose()
    limits, devices = chosen.footprint.limits, Devices(offline.absent_devices("h200", 1, 8), chosen.mesh.dp)
    plan = dataclasses.replace(padding_plans(limits)[0], spilled_writes=(), histories=())
    programs = Compiler(Programs(chosen.decoder, kernels, limits), devices)._collect(plan, graph=False)
    assert set(programs) == {"save_pages", "load_pages"}
    for jitted, arguments in programs.values():
        assert offline.report_on(jitted, *arguments).temporary_bytes < 4 * BLOCK_BYTES
