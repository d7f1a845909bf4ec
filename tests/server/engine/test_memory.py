"""Pool sizes, and what the compiled step holds, at real shapes. No weight is needed."""

import dataclasses
import re

import jax
import pytest

from ascua.kernels import cpu, hopper, offline, reference
from ascua.kernels.gpus import GPUS
from ascua.server.engine.options import Options
from ascua.server.engine.planner import memory
from ascua.server.engine.planner.machine import Machine
from ascua.server.engine.process import startup
from support.shapes import GRANITE, WIDE, describe, forward_step, limits_of

pytestmark = pytest.mark.optimised


@pytest.mark.parametrize("config", [GRANITE, WIDE["kimi"], WIDE["glm-5.2"]], ids=["granite", "kimi", "glm-5.2"])
def test_fp8_pages_hold_1_9_times_the_tokens(tmp_path, config):
    fp8, bf16 = (describe(tmp_path, config, reference.kernels(), kv_dtype=kind)[1] for kind in ("fp8", "bf16"))
    for options in ({}, {"memory_fraction": 0.5}):
        assert limits_of(fp8, 8, **options).pages >= 1.9 * limits_of(bf16, 8, **options).pages


@pytest.fixture
def granite(tmp_path):
    return describe(tmp_path, GRANITE, reference.kernels())[1]


def test_the_context_shrinks_to_the_pool(granite):
    limits = limits_of(granite, kv_tokens=1000)
    assert (limits.pages, limits.max_context) == (16, 1024)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_tokens": 10**6}, "1000000 KV tokens need 45.78, but 4.00 GiB is allowed"),
        ({"kv_tokens": 64, "max_context": 65}, "the KV cache holds 64 tokens"),
        ({"max_context": 200_000}, "the model was made for 131072"),
    ],
)
def test_what_cannot_fit_is_refused(granite, options, message):
    with pytest.raises(ValueError, match=message):
        limits_of(granite, **options)


def compile_on_cpu(decoder, kernels, limits, tokens):
    forward, arguments = forward_step(decoder, kernels, limits, tokens)
    used = jax.jit(forward, donate_argnums=(0, 1, 2)).lower(*arguments).compile().memory_analysis()
    assert used.alias_size_in_bytes >= memory.size_of(decoder.cache.share(limits.pages))
    return used.temp_size_in_bytes


@pytest.mark.parametrize(("backend", "kv_dtype"), [(cpu, "bf16"), (cpu, "fp8"), (reference, "fp8")])
def test_a_step_copies_neither_the_pool_nor_a_stack(tmp_path, backend, kv_dtype):
    kernels = backend.kernels()
    _, decoder = describe(tmp_path, GRANITE, kernels, weights="int4", dense_weights="fp8", kv_dtype=kv_dtype)
    # The smallest stack of experts is 192 MiB, and the pool's scales are 37.
    assert compile_on_cpu(decoder, kernels, limits_of(decoder, kv_tokens=50_000), 4) < 32 * 2**20


def test_prefill_memory_does_not_follow_the_context(tmp_path):
    kernels = cpu.kernels()
    config = WIDE["glm-5.2"] | {"num_hidden_layers": 3, "first_k_dense_replace": 3, "index_topk_pattern": "FSS"}
    _, decoder = describe(tmp_path, config, kernels, kv_dtype="fp8")
    short, long = (compile_on_cpu(decoder, kernels, limits_of(decoder, kv_tokens=n), 256) for n in (4096, 200_000))
    assert long < short + 2**20


@pytest.mark.skipif(bool(offline.missing_packages()), reason="compiling for Hopper needs the test extra")
@pytest.mark.exhaustive
def test_a_whole_step_compiles_for_an_h100_and_fits(tmp_path):
    tokens = 8
    kernels, config = hopper.kernels(), WIDE["glm-4.7"] | {"num_hidden_layers": 4, "first_k_dense_replace": 0}
    _, decoder = describe(tmp_path, config, kernels, weights="int4", dense_weights="fp8", kv_dtype="fp8")
    limits = limits_of(decoder, 70, on_cpu=False, max_step_tokens=tokens)
    forward, arguments = forward_step(decoder, kernels, limits, tokens)
    report = offline.compile_for(forward, *arguments, donate_argnums=(0, 1, 2))
    assert report.program.memory_analysis().alias_size_in_bytes >= memory.size_of(decoder.cache.share(limits.pages))
    assert report.temporary_bytes < memory.working_bytes(decoder, limits, on_cpu=False)
    assert not any(kernel.spilled_bytes for kernel in report.kernels)
    # A loop of unknown length, or a branch, would make the host wait for the GPU.
    control = re.findall(r" (?:while|conditional)\(.*", report.program.as_text())
    assert all("known_trip_count" in line for line in control)


def test_a_model_that_fits_only_with_a_failed_kernels_layout_is_refused(granite, monkeypatch):
    def measure_fallback_as_too_large(*_, **__):
        monkeypatch.setattr(memory, "working_bytes", lambda *_: 4 * memory.GIB)
        return reference.kernels()

    monkeypatch.setattr(startup, "choose_kernels", lambda *_: dataclasses.replace(reference.kernels(), name="hopper"))
    monkeypatch.setattr(startup, "verified", measure_fallback_as_too_large)
    with pytest.raises(ValueError, match=r"but 4.00 GiB is allowed"):
        startup.choose_mesh(granite, Options(), Machine(1, 1, GPUS["h100"], 4 * memory.GIB, on_cpu=True))
