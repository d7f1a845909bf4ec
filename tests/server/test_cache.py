"""The prefix cache, as clients of a real server see it."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import ascua
from support import releases
from support.live import Client, serving
from support.oracle import stats
from support.tiny import random_prompt

COMPLETIONS = "/v1/completions"
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def server(tiny_model):
    keys = [f"--api-key={key}" for key in ("a:one", "a:two", "b:three", "four", "five")]
    sizes = ["--dtype", "float32", "--kv-tokens", "1024", "--max-running", "8", "--max-step-tokens", "32"]
    with serving(
        tiny_model, "--served-name", "m", *keys, *sizes, "--cpu-devices", "2", "--dp", "2", key="one"
    ) as client:
        yield client


def cached(usage):
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_accounts_and_salts_have_caches_of_their_own(server):
    def ask(key, path=COMPLETIONS, **fields):
        with Client(server.url, key) as client:
            return cached(client.post(path, json={"prompt": "x" * 70, "max_tokens": 1} | fields).json()["usage"])

    hits = server.metric("vllm:prefix_cache_hits_total")
    assert [ask(key) for key in ("one", "two", "three", "four", "five", "four")] == [0, 64, 0, 0, 0, 64]
    assert [ask("one", cache_salt=salt) for salt in "ppq"] == [0, 64, 0]
    assert [ask("five", f"/client/v4/accounts/{name}/ai{COMPLETIONS}") for name in "ac"] == [64, 0]
    assert server.metric("vllm:prefix_cache_hits_total") == hits + 4 * 64


def test_a_session_keeps_its_rank_and_its_pages_on_every_route(server):
    client, ranks = openai.OpenAI(base_url=f"{server.url}/v1", api_key="one"), set()
    for session in "pq":
        messages, header = [{"role": "user", "content": session * 150}], {"x-session-affinity": session}
        first = client.chat.completions.with_raw_response.create(
            model="m", messages=messages, max_tokens=1, extra_headers=header
        )
        ranks.add(rank := first.headers["x-ascua-rank"])
        options = {"stream": True, "stream_options": {"include_usage": True}, "prompt_cache_key": session}
        stream = client.chat.completions.create(model="m", messages=messages * 2, max_tokens=1, n=2, **options)
        assert stream.response.headers["x-ascua-rank"] == rank
        assert [*stream][-1].usage.prompt_tokens_details.cached_tokens == 128
        run = server.post("/client/v4/accounts/a/ai/run/m", json={"prompt": "other", "max_tokens": 1}, headers=header)
        assert run.headers["x-ascua-rank"] == rank
    assert ranks == {"0", "1"}


def test_s15_cancelling_and_retrying_a_shared_prefix_harms_nobody(server):
    def logprobs(prompt, **fields):
        reply = server.post(COMPLETIONS, json={"prompt": prompt, "max_tokens": 6} | GREEDY | fields).json()
        return reply["choices"][0]["logprobs"]["token_logprobs"]

    def ask(index):
        if index < 4:
            with server.begin(COMPLETIONS, prompt=prompts[index], max_tokens=300, ignore_eos=True):
                time.sleep(rng.uniform(0.01, 0.03))
        return logprobs(prompts[index])

    rng, prefix = random.Random(0), random_prompt(128, 0)
    prompts = [prefix + random_prompt(3, seed) for seed in range(8)] + [
        random_prompt(66, 10 + seed) for seed in range(4)
    ]
    alone = [pytest.approx(logprobs(prompt, cache_salt=str(prompt)), abs=0.002) for prompt in prompts]
    with ThreadPoolExecutor(12) as threads:
        for _ in range(50):
            assert list(threads.map(ask, range(12))) == alone
    server.wait_until_idle()
    assert server.metric("ascua:page_tag_mismatches_total") == 0


@pytest.mark.parametrize("name", [pytest.param("glm-4.7", marks=pytest.mark.exhaustive), "glm-5"])
def test_fp8_pages_give_the_same_under_eviction_and_preemption(tmp_path, name):
    sizes = {"kv_tokens": 384, "max_running": 4, "max_step_tokens": 4}
    engine = ascua.Engine(releases.write_release(tmp_path, name), dtype="float32", kv_dtype="fp8", layers=1, **sizes)
    prompts = [random_prompt(64, seed % 2) + random_prompt(50 + seed, seed + 2) for seed in range(6)]
    alone = [engine.generate(prompt, max_tokens=90, cache_salt=str(prompt), **GREEDY)[0] for prompt in prompts]
    together = engine.generate(prompts * 2, max_tokens=90, **GREEDY)
    for got, want in zip(together, alone * 2, strict=True):
        assert [item.logprob for item in got.logprobs] == pytest.approx(
            [item.logprob for item in want.logprobs], abs=0.002
        )
    assert stats(engine).preemptions > 0 and stats(engine).cached_tokens >= 8 * 64
