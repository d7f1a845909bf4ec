"""Replies with drafts equal those without, on the real programs."""

import random

import pytest

import ascua
from support import releases
from support.live import SMALL as SMALL_FLAGS
from support.live import serving
from support.oracle import stats

SMALL = {"kv_tokens": 512, "max_running": 4, "max_step_tokens": 16}
FEW = dict.fromkeys(b"abc", 9.0)  # random weights repeat themselves only if few tokens are likely
PATTERN = {"type": "json_schema", "json_schema": {"type": "string", "pattern": "^(abcab[ac]|bb){25}$"}}
SETTINGS = {
    "greedy": {"temperature": 0},
    "seeded": {"temperature": 0.6, "top_k": 5, "top_p": 0.9, "min_p": 0.05},
    "penalties": {"temperature": 0.3, "presence_penalty": 0.5, "frequency_penalty": 0.02, "repetition_penalty": 1.05},
    "stop tokens": {"temperature": 0.5, "stop_token_ids": [ord("c")], "min_tokens": 60},
    "stop strings": {"temperature": 0.5, "stop": ["abca", "cccc", "bbab"], "min_tokens": 50},
    "grammar": {"temperature": 0.5, "response_format": PATTERN},
}


def prompts(seed):
    rng = random.Random(seed)
    return [rng.choices(b"abc", k=length) for length in (3, 62, 70, 129)]


def pair(folder, **options):
    return [ascua.Engine(folder, dtype="float32", speculate=mode, **SMALL | options) for mode in ("ngram", "off")]


@pytest.fixture(scope="module")
def engines(tiny_model):
    return pair(tiny_model)


def assert_exact(engines, given, **settings):
    before = sum(stats(engines[0]).accepted_runs[1:])
    settings |= {"logit_bias": FEW, "seed": 1, "max_tokens": 150, "logprobs": 2}
    for got, want in zip(*(engine.generate(given, **settings) for engine in engines), strict=True):
        assert (got.token_ids, got.text, got.finish_reason) == (want.token_ids, want.text, want.finish_reason)
        for ours, theirs in zip(got.logprobs, want.logprobs, strict=True):
            assert [ours.logprob, *dict(ours.top).values()] == pytest.approx(
                [theirs.logprob, *dict(theirs.top).values()], abs=0.002
            )
    assert sum(stats(engines[0]).accepted_runs[1:]) > before and stats(engines[0]).tag_mismatches == 0


@pytest.mark.parametrize("name", SETTINGS)
def test_replies_are_the_same(engines, name):
    assert_exact(engines, prompts(name), **SETTINGS[name])


def test_through_preemption_and_from_pages_that_drafts_filled(engines):
    before = stats(engines[0]).preemptions
    assert_exact(engines, prompts(0)[1], n=4, temperature=0.5, ignore_eos=True)  # 16 pages, of 8
    assert stats(engines[0]).preemptions > before
    (first,) = engines[0].generate(prompt := prompts(1)[1], max_tokens=150, temperature=0, logit_bias=FEW)
    before = stats(engines[0]).cached_tokens
    assert_exact(engines, prompt + first.token_ids, temperature=0)
    assert stats(engines[0]).cached_tokens - before >= 128


def test_a_reply_may_run_to_the_end_of_the_context(engines):
    got, want = (each.generate([*b"ab"] * 240, temperature=0, logit_bias={97: 99})[0] for each in engines)
    assert got.token_ids == want.token_ids == [97] * 32 and got.finish_reason == "length"


@pytest.mark.slow
@pytest.mark.parametrize("name", [pytest.param("kimi-k2.5", marks=pytest.mark.exhaustive), "glm-5.2"])
def test_with_latent_and_sparse_attention(name, tmp_path):
    assert_exact(pair(releases.write_release(tmp_path, name)), prompts(0), temperature=0)


def test_metrics_count_drafts_by_position_and_usage_counts_only_what_was_kept(tiny_model):
    with serving(tiny_model, *SMALL_FLAGS, "--draft-tokens", "3") as server:
        fields = {"prompt": "a" * 40, "max_tokens": 41, "logit_bias": {"97": 100}, "seed": 0}
        assert server.post("/v1/completions", json=fields).json()["usage"]["completion_tokens"] == 41
        lines = [line.split() for line in server.get("/metrics").text.splitlines() if line.startswith("vllm:")]

    def values(name):
        return [float(line[-1]) for line in lines if line[0].startswith(f"vllm:{name}_total{{")]

    (steps,), (drafted,), (accepted,) = (
        values(f"spec_decode_num_{name}") for name in ("drafts", "draft_tokens", "accepted_tokens")
    )
    by_position = values("spec_decode_num_accepted_tokens_per_pos")
    assert drafted == accepted == sum(by_position) > 20 and len(by_position) == 3 and by_position[0] == steps
    assert values("generation_tokens") == [41]


def test_flags_that_cannot_work_are_refused(tiny_model):
    for options, message in [
        ({"speculate": "off", "draft_tokens": 3}, "--draft-tokens does nothing"),
        ({"draft_tokens": 32}, "--draft-tokens must be at most 31"),
        ({"speculate": "medusa"}, "--speculate must be one of auto, off, ngram"),
    ]:
        with pytest.raises(ValueError, match=message):
            ascua.Engine(tiny_model, **options)
