"""The whole steps of the full-size models with recurrent state, compiled for GPUs that are not here."""

import pytest

from ascua.bench.plan.run import Question, plan
from ascua.kernels import offline
from ascua.server.engine.options import Options

needs_compiler = pytest.mark.skipif(
    bool(offline.missing_packages()), reason="compiling for Hopper needs the test extra"
)
K3_MESH = "tp=16,ep=2,cp=8"


@pytest.mark.parametrize("model", ["kimi-k3", "kimi-k3.1-pro"])
def test_sixteen_h200s_hold_sixteen_requests_of_128k_with_their_snapshots(model):
    answer = plan(model, Options(mesh=K3_MESH, kv_dtype="fp8"), Question("h200", 16))
    assert answer["fits"] and answer["kv_tokens"] >= 16 * 2**17
    assert answer["max_running"] >= 16 and answer["snapshots"] >= 2 * answer["max_running"]


@needs_compiler
@pytest.mark.optimised
@pytest.mark.parametrize(
    ("model", "gpu", "gpus", "mesh"),
    [
        pytest.param("kimi-k3", "h200", 16, K3_MESH, marks=pytest.mark.slow),
        pytest.param("glm-5.3-flash", "h100", 8, "tp=8,ep=2,cp=8", marks=pytest.mark.exhaustive),
        pytest.param("glm-5.3-flash", "h200", 4, "tp=4,ep=1", marks=pytest.mark.exhaustive),
        pytest.param("glm-5.3-flash", "h200", 4, "tp=4,ep=1,cp=4", marks=pytest.mark.exhaustive),
        pytest.param("kimi-k3.1-pro", "h200", 16, K3_MESH, marks=pytest.mark.exhaustive),
        pytest.param("kimi-linear-48b-a3b-instruct", "h200", 1, "tp=1", marks=pytest.mark.exhaustive),
    ],
)
def test_it_fits_and_its_state_is_updated_in_place(model, gpu, gpus, mesh):
    answer = plan(model, Options(mesh=mesh, kv_dtype="fp8"), Question(gpu, gpus, compile=True))
    kinds, launches = answer["bytes_per_gpu"], answer["launches_per_layer"]
    print(launches, answer["estimate"]["launches_per_layer"], kinds, answer["kv_tokens"], answer["max_running"])
    assert answer["fits"], answer["why_not"]
    for step in answer["steps"].values():
        assert step["in_place_bytes_per_gpu"] >= kinds["KV pool"] + kinds["states"]
        assert step["temp_bytes_per_gpu"] < kinds["working"]
        assert not any(kernel["spilled_bytes"] for kernel in step["kernels"])
    assert answer["steps"]["decode"]["temp_bytes_per_gpu"] < 10**9
    assert launches <= 40
    assert 0.9 <= answer["estimate"]["launches_per_layer"] / launches <= 1.1
