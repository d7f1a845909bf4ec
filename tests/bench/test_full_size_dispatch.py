"""All-to-all dispatch and placements at full size, compiled for GPUs that are not here."""

import pytest

from ascua.bench.plan.compiled import AbsentReplica
from ascua.bench.plan.opening import describe
from ascua.kernels import hopper, offline
from ascua.server.engine.options import Options
from ascua.server.engine.planner.machine import suppose_machine
from ascua.server.engine.planner.meshes import Planner

pytestmark = [
    pytest.mark.optimised,
    pytest.mark.skipif(bool(offline.missing_packages()), reason="compiling for Hopper needs the test extra"),
]
KIMI, GLM = "Kimi-K2.6", "GLM-5.2-FP8"
IN_CI = KIMI, "dp=16,ep=16", "all-to-all", 16, "decode"
OTHERS = [
    (KIMI, "dp=32,ep=32", "all-to-all", 0, "prefill"),
    (KIMI, "dp=8,ep=8", "all-to-all", 0, "decode"),
    (KIMI, "dp=8,ep=8", "all-gather", 8, "decode"),
    (GLM, "dp=2,tp=8,ep=16", "all-to-all", 16, "decode"),
]
CASES = [
    pytest.param(*IN_CI, marks=pytest.mark.slow),
    *(pytest.param(*c, marks=pytest.mark.exhaustive) for c in OTHERS),
]


@pytest.mark.parametrize(("model", "mesh", "dispatch", "redundant", "phase"), CASES)
def test_a_step_compiles_fits_and_names_its_parts(model, mesh, dispatch, redundant, phase):
    options = Options(mesh=mesh, dispatch=dispatch, redundant_experts=redundant, kv_dtype="fp8", speculate="off")
    machine, kernels = suppose_machine("h200", options.axes["ep"], 8, options), hopper.kernels()
    chosen = Planner(describe(model, options, machine, kernels)[0], options, machine, kernels).choose()
    replica, ranks = AbsentReplica(chosen, kernels, machine, "h200"), chosen.mesh.dp
    step = replica.decode(256 // ranks, only=["forward"]) if phase == "decode" else replica.prefill(8192 // ranks)
    print(step["launches_per_layer"], chosen.estimate.launches_per_layer, step["submissions"])  # for the docs
    assert step["temp_bytes_per_gpu"] < chosen.footprint.working
    assert step["in_place_bytes_per_gpu"] >= chosen.footprint.pool
    assert not any(kernel["spilled_bytes"] for kernel in step["kernels"])

    routed = sum(kind.has_experts for kind in chosen.decoder.config.layers)
    ragged = sum(each["count"] for each in step["collectives"] if each["kind"] == "ragged-all-to-all")
    assert ragged == 2 * routed * (dispatch == "all-to-all")
    assert not [each for each in step["launches"] if "expert_load" in each["scope"] and each["count"] > 1]
    parts = {each["scope"].partition("/")[0] for each in step["launches"] if each["kind"] == "pallas"}
    assert parts >= {"attention", "routing", "experts", "shared_expert", "mlp"}
    # XLA rewrites a ragged all-to-all, and drops its scope.
    unnamed = [each["name"] for each in step["launches"] if each["kind"] == "collective" and not each["scope"]]
    assert all(name.startswith("ragged-all-to-all") for name in unnamed), unnamed
