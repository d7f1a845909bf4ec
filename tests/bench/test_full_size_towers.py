"""The real towers compile for H200s, for their largest images, in the memory that the planner sets aside."""

import pytest

from ascua.bench.plan.compiled import AbsentReplica
from ascua.bench.plan.opening import describe, describe_sight
from ascua.kernels import hopper, offline
from ascua.server.engine.options import Options
from ascua.server.engine.planner.machine import suppose_machine
from ascua.server.engine.planner.memory import image_bytes, size_of
from ascua.server.engine.planner.meshes import Planner

pytestmark = [
    pytest.mark.optimised,
    pytest.mark.skipif(bool(offline.missing_packages()), reason="compiling for Hopper needs the test extra"),
]


@pytest.mark.parametrize(
    ("model", "gpus", "patches"),
    [
        pytest.param("Kimi-K3", 16, 68_096, marks=pytest.mark.slow),
        pytest.param("Kimi-K2.6", 8, 18_560, marks=pytest.mark.exhaustive),
        pytest.param("GLM-5.3-Flash", 4, 32_000, marks=pytest.mark.exhaustive),
    ],
)
def test_no_program_holds_an_attention_matrix_or_copies_the_workspace(model, gpus, patches):
    options = Options(layers=4, mesh=f"dp={gpus // 4},tp=4,cp=1,ep={gpus}", speculate="off")
    machine, kernels = suppose_machine("h200", gpus, min(gpus, 8), options), hopper.kernels()
    blind = Planner(describe(model, options, machine, kernels)[0], options, machine, kernels).choose()
    chosen, limit = describe_sight(model, options).add_to(blind, options, machine)
    tower, images = chosen.decoder.tower, chosen.footprint.limits.images
    assert (images.max_patches, limit) == (patches, "")
    needed = AbsentReplica(chosen, kernels, machine, "h200").encoding()
    planned = image_bytes(tower, images) - size_of(tower.shapes(patches, images.block, images.kept))
    assert len(needed) == 4 and max(needed.values()) < planned < 2**30
