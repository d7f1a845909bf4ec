"""Kimi K2.6 as a pipeline over two hosts of H200s that are not here."""

import pytest

from ascua.bench.layer import on_eight_h200s
from ascua.bench.plan.run import Question, plan
from ascua.kernels import offline
from ascua.server.engine.options import Options

pytestmark = [
    pytest.mark.optimised,
    pytest.mark.skipif(bool(offline.missing_packages()), reason="compiling for Hopper needs the test extra"),
]
TOKENS, HIDDEN, LAYERS, PER_HOST = 8192, 7168, 61, 8


def planned(mesh):
    options = Options(kv_dtype="fp8", speculate="ngram", mesh=mesh, language_model_only=True, max_step_tokens=TOKENS)
    return plan("Kimi-K2.6", options, Question("h200", compile=True))


def bytes_of(answer, kind):
    own = (each for each in answer["collectives"] if (each["step"], each["kind"]) == ("prefill", kind))
    return sum(each["bytes"] * each["count"] for each in own)


@pytest.mark.slow
def test_stages_compile_and_each_value_of_the_stream_crosses_once():
    step = on_eight_h200s("Kimi-K2.6", "pp=2,tp=4,ep=1", layers=2)[1].decode(64, only=["forward"])
    sent = sum(each["bytes"] * each["count"] for each in step["collectives"] if each["kind"] == "collective-permute")
    assert 1 <= 4 * sent / (64 * HIDDEN * 4) < 1.01 and step["submissions"]["forward"] == 2


@pytest.mark.exhaustive
def test_each_stage_fits_and_little_passes_between_the_hosts():
    answer = planned("pp=2,tp=8,ep=1")
    assert answer["fits"] and answer["launches_per_layer"] <= 30
    for step in answer["steps"].values():
        assert step["in_place_bytes_per_gpu"] >= answer["bytes_per_gpu"]["KV pool"]
        assert step["temp_bytes_per_gpu"] < answer["bytes_per_gpu"]["working"]
        assert not any(kernel["spilled_bytes"] for kernel in step["kernels"])
    assert answer["steps"]["decode"]["submissions"]["forward"] == 2  # one CUDA graph in each stage

    # Every GPU sends to its peer. Under tp=16, each sum must cross at least once in each direction.
    staged, whole = PER_HOST * bytes_of(answer, "collective-permute"), 2 * bytes_of(planned("tp=16,ep=1"), "all-reduce")
    print(f"Bytes between the hosts for {TOKENS} tokens: {staged:,} in a pipeline, and {whole:,} with tp=16")
    assert 4 * TOKENS * HIDDEN <= staged < whole / 20 and whole >= 2 * 2 * LAYERS * 2 * TOKENS * HIDDEN
