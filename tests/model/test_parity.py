"""In float32, log-probabilities are within 0.002 of transformers', however the work is scheduled."""

import numpy as np
import pytest

import ascua
from support import hybrids, releases, tiny
from support.oracle import assert_cached_runs_match, assert_matches, recorded, stats

# test_hybrids.py takes the models with recurrent layers through their cases without an engine.
MARKS = dict.fromkeys([*hybrids.NAMES, "glm-5"], pytest.mark.exhaustive) | {"kimi-linear": pytest.mark.slow}


@pytest.mark.optimised
@pytest.mark.parametrize("name", [pytest.param("granite", marks=pytest.mark.exhaustive), "smollm"])
def test_trained_model(name):
    oracle = recorded(name)
    runs = oracle["runs"]
    # The longest prompt takes three steps. Three of the second start in a page each, and then need two.
    engine = ascua.Engine(oracle["model"], dtype="float32", kv_tokens=320, max_running=4, max_step_tokens=64)
    for run in runs:
        assert_matches(engine, [run])
    assert stats(engine).preemptions == 0
    assert_matches(engine, [runs[1], runs[1], runs[1], *runs])
    assert stats(engine).preemptions > 0


@pytest.mark.parametrize(("family", "kernels"), [("granitemoe", "reference"), ("llama", "auto")])
def test_random_model(family, kernels, tmp_path):
    folder = tiny.write_model(tmp_path, family)
    engine = ascua.Engine(folder, dtype="float32", kernels=kernels, kv_tokens=1024, max_running=4, max_step_tokens=16)
    assert_matches(engine, recorded(f"tiny-{family}")["runs"])


@pytest.mark.optimised  # a sparse model's choice among near ties follows the last bits
@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in releases.RELEASES])
def test_kimi_and_glm_as_published(name, tmp_path):
    folder = releases.write_release(tmp_path, name)
    engine = ascua.Engine(folder, dtype="float32", kv_tokens=512, max_running=4, max_step_tokens=4)
    assert_matches(engine, recorded(name)["runs"])
    assert_cached_runs_match(engine, recorded(name)["runs"])


@pytest.mark.optimised
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if name == "glm-5.2" else pytest.mark.exhaustive)
        for name in releases.RELEASES
    ],
)
def test_kimi_and_glm_on_the_portable_kernels(name, tmp_path):
    folder, sizes = releases.write_release(tmp_path, name), {"kv_tokens": 512, "max_running": 4, "max_step_tokens": 4}
    assert_matches(ascua.Engine(folder, dtype="float32", kernels="portable", **sizes), recorded(name)["runs"])


@pytest.mark.slow
def test_pallas_kernels_verify_drafts_as_the_reference_decodes(tiny_model):
    options = {"weights": "int4", "kv_dtype": "fp8", "kv_tokens": 256, "max_running": 1, "max_step_tokens": 4}
    settings = {"temperature": 0, "max_tokens": 6, "logit_bias": {7: 100}, "logprobs": 0, "prompt_logprobs": True}
    engine = ascua.Engine(tiny_model, kernels="interpret", layers=1, **options)
    plain = ascua.Engine(tiny_model, kernels="reference", speculate="off", layers=1, **options)
    pallas, reference = (each.generate([3, 7, 7, 7], **settings) for each in (engine, plain))
    assert stats(engine).accepted_runs[3] == 1
    for got, want in zip(pallas, reference, strict=True):
        assert got.token_ids == want.token_ids
        gaps = [
            a.logprob - b.logprob for a, b in zip(*(c.prompt_logprobs + c.logprobs for c in (got, want)), strict=True)
        ]
        # Both round to bfloat16 and FP8, at different points. A wrong kernel is off by about 2.
        assert np.mean(np.abs(gaps)) < 0.05


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("name", "options", "allowed"),
    [
        pytest.param("granite", {"weights": "int4", "kv_dtype": "fp8"}, 1.16, marks=pytest.mark.exhaustive),
        ("smollm", {"weights": "fp8", "dense_weights": "fp8"}, 1.05),
    ],
)
def test_a_quantised_model_keeps_its_perplexity_and_its_sense(name, options, allowed):
    oracle = recorded(name)
    engine = ascua.Engine(oracle["model"], kv_tokens=1024, max_running=1, max_step_tokens=16, **options)
    texts = [run["prompt"] + run["continuation"] for run in oracle["runs"]]
    scored = engine.generate(texts, max_tokens=0, prompt_logprobs=True)
    got = [item.logprob for completion in scored for item in completion.prompt_logprobs]
    want = [logprob for run in oracle["runs"] for logprob in run["logprobs"]]
    assert np.exp(np.mean(want) - np.mean(got)) < allowed  # they need 1.135 and 1.028
    question = [{"role": "user", "content": "What is the capital of France?"}]
    assert "Paris" in engine.generate(question, temperature=0, max_tokens=16)[0].text
