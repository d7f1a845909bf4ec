"""The publishers' launch lines, started on tiny models whose folders have the real ones' names."""

import contextlib
import os
import re
import subprocess

import pytest

from support import heads, releases
from support.launch_lines import words_of
from support.live import COMMAND, Client, wait_for
from support.network import SECRET, free_port, started

pytestmark = pytest.mark.slow

# Variables leave a line as it is. Only its address is overridden, so that tests can run side by side.
SMALL = {"KV_TOKENS": "1024", "MAX_RUNNING": "1", "MAX_STEP_TOKENS": "4", "QUEUE": "off"}
HERE = ["--host", "127.0.0.1", "--port", "0"]


class Started:
    def __init__(self, stack, folder, words, devices):
        variables = {f"ASCUA_{name}": value for name, value in (SMALL | {"CPU_DEVICES": str(devices)}).items()}
        self._log = folder / f"{id(self)}.log"
        outputs = {"stdout": subprocess.PIPE, "stderr": stack.enter_context(self._log.open("w"))}
        env = os.environ | SECRET | variables
        self._process = stack.enter_context(started([*COMMAND, *words, *HERE], cwd=folder, env=env, **outputs))

    def url(self):
        url = next(
            (found[0] for line in self._process.stdout if (found := re.search(r"http://[\d.]+:\d+", line))), None
        )
        assert url, self._log.read_text()
        return url


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda words, devices=1: Started(stack, tmp_path, words, devices)


def answer(client, model=None, words=1):
    fields = {"model": model, "messages": [{"role": "user", "content": "word " * words}], "ignore_eos": True}
    response = client.post("/v1/chat/completions", json=fields | {"max_tokens": 8})
    assert response.status_code == 200 and response.json()["usage"]["completion_tokens"] == 8, response.text


@pytest.mark.parametrize(
    ("line", "model", "release"),
    [
        ("4.7-vllm", "GLM-4.7-FP8", "glm-4.7"),
        pytest.param("air-sglang", "GLM-4.5-Air-FP8", "glm-4.5-air", marks=pytest.mark.exhaustive),
    ],
)
def test_glm_with_its_drafts(start, tmp_path, line, model, release):
    releases.write_release(tmp_path / "zai-org" / model, release, heads.make_mtp(release)[0])
    with Client(start(words_of(line), 4).url()) as client:
        answer(client, model.lower())
        assert client.metric("vllm:spec_decode_num_drafts_total")


@pytest.mark.parametrize("line", ["k2.5-sglang", pytest.param("k2.5-vllm", marks=pytest.mark.exhaustive)])
def test_kimi_on_one_host(start, tmp_path, line):
    releases.write_release(tmp_path / "moonshotai/Kimi", "kimi-k2.5", num_attention_heads=8, n_routed_experts=8)
    with Client(start(words_of(line), 8).url()) as client:
        answer(client)


@pytest.mark.exhaustive
@pytest.mark.parametrize("line", ["k2-vllm-dp", "k2-sglang-tp"])
def test_kimi_on_two_hosts(start, tmp_path, line):
    releases.write_release(tmp_path / "moonshotai/Kimi", "kimi-k2", num_attention_heads=16, n_routed_experts=16)
    port = str(free_port())
    lines = [[word.replace("50000", port) for word in words_of(f"{line}-{host}", PORT=port)] for host in (0, 1)]
    leader, _ = (start(words, 8) for words in lines)
    with Client(leader.url()) as client:
        answer(client)


@pytest.mark.exhaustive
def test_kimi_in_a_pipeline(start, tmp_path):
    releases.write_release(tmp_path / "moonshotai/Kimi-K2-Instruct", "kimi-k2")
    smaller = "--tp 2 --cp 2 --max-step-tokens 4 --max-context 512"
    with Client(start([*words_of("k2-vllm-pp"), *smaller.split()], 4).url()) as client:
        answer(client)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("line", "devices"), [("air-sglang", 4), ("k2-sglang", 2)])
def test_pools_and_their_router(start, tmp_path, line, devices):
    """Moonshot's are for 16 hosts, so later flags shrink them."""
    releases.write_release(tmp_path / "zai-org/GLM-4.5-Air", "glm-4.5-air")
    releases.write_release(tmp_path / "moonshotai/Kimi", "kimi-k2")
    smaller = "--tp 2 --dp 2 --nnodes 1 --max-running 2 --max-step-tokens 8 --max-context 512 --redundant-experts 2"
    smaller = smaller.split() * (line == "k2-sglang")
    pools = [start([*words_of(f"{line}-{role}", RANK="0"), *smaller], devices) for role in ("prefill", "decode")]
    prefill, decode = (each.url() for each in pools)
    urls = iter([prefill, decode])
    router = start([next(urls) if word.startswith("http:") else word for word in words_of(f"{line}-router")])
    with Client(router.url()) as client, Client(decode) as pool:
        wait_for(lambda: client.get("/ready").status_code == 200)
        answer(client, words=40)
        assert pool.metric("ascua:transferred_tokens_total") == 192
