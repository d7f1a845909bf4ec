"""Prefill and decode pools as real processes. A decode pool that is asked directly is an unsplit server."""

import contextlib
import itertools
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import openai
import psutil
import pytest

from ascua.server.engine.connectors.transport import Transport
from ascua.server.http.offer import HEADER, sign_offer
from ascua.server.router.pool import PROBE_EVERY_SECONDS
from support import releases, tiny
from support.cluster import by_flags, cluster
from support.live import wait_for
from support.network import SECRET, free_port
from support.relay import relay
from support.routing import routing

COMPLETIONS, MOVED = "/v1/completions", "ascua:transferred_tokens_total"
ENDED, FALLBACKS = "vllm:request_success_total", "ascua:prefill_fallbacks_total"
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "max_tokens": 5}
COMMON = ["--dtype", "float32", "--kv-tokens", "2048", "--transfer-timeout", "4"]
SEEDS = itertools.count()


def new_prompt(length):
    return tiny.random_prompt(length, next(SEEDS))


@contextlib.contextmanager
def split(logs, model, prefill_flags, decode_flags, hosts=(1, 1)):
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict("os.environ", SECRET))
        leaders = [
            stack.enter_context(
                cluster(
                    logs / role,
                    model,
                    "--role",
                    role,
                    *COMMON,
                    *flags.split(),
                    variables=by_flags() if count > 1 else [{}],
                )
            )[0]
            for role, flags, count in zip(["prefill", "decode"], [prefill_flags, decode_flags], hosts, strict=True)
        ]
        prefill, decode = (stack.enter_context(leader.client()) for leader in leaders)
        router, port = (
            stack.enter_context(routing(decode, prefill=[prefill])),
            prefill.get("/ready").json()["transfer_port"],
        )
        yield SimpleNamespace(prefill=prefill, decode=decode, router=router, port=port, leaders=leaders)
        for pool in (prefill, decode):
            pool.wait_until_idle()
            assert pool.metric("ascua:page_tag_mismatches_total") == pool.metric("ascua:compilations_total") == 0


@pytest.fixture(scope="module")
def pools(tiny_model, tmp_path_factory):
    sizes, folder = "--max-running 4 --max-step-tokens 16", tmp_path_factory.mktemp("pools")
    with split(folder, tiny_model, f"{sizes} --max-context 1600", f"{sizes} --store-responses") as pools:
        yield pools


def logprobs(client, prompt, offer=None, **fields):
    headers = {HEADER: sign_offer(SECRET["ASCUA_CLUSTER_SECRET"].encode(), offer)} if offer else {}
    reply = client.post(COMPLETIONS, json={"prompt": prompt} | GREEDY | fields, headers=headers).json()
    return reply["choices"][0]["logprobs"]["token_logprobs"]


def unsplit(pools, prompt, **fields):
    return pytest.approx(logprobs(pools.decode, prompt, cache_salt=f"alone {next(SEEDS)}", **fields), abs=0.002)


@contextlib.contextmanager
def rising(client, name, by, **labels):
    before = client.metric(name, **labels)
    yield
    assert client.metric(name, **labels) == before + by


def falling_back(pools, reason):
    return rising(pools.decode, FALLBACKS, 1, reason=reason)


def test_only_the_pages_that_decode_lacks_travel(pools):
    prompt = new_prompt(300)
    for extra, moved in [(0, 256), (0, 0), (70, 0), (300, 320)]:
        prompt = prompt + new_prompt(extra)
        want = unsplit(pools, prompt)
        with rising(pools.decode, MOVED, moved):
            assert logprobs(pools.router, prompt) == want
    wait_for(lambda: pools.prefill.metric("vllm:prefix_cache_hits_total") == 256)  # it kept its own cache too


def test_clients_see_one_ordinary_server(pools, tiny_model):
    settings = {
        "n": 3,
        "seed": 1,
        "top_p": 0.9,
        "presence_penalty": 1,
        "max_tokens": 8,
        "logprobs": True,
        "top_logprobs": 2,
    }
    settings |= {"model": str(tiny_model), "messages": [{"role": "user", "content": "word " * 40}]}

    def choices(server, salt):
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-")
        chunks = client.chat.completions.create(**settings, stream=True, extra_body={"cache_salt": salt})
        pieces = [choice for chunk in chunks for choice in chunk.choices if choice.logprobs]
        return [
            [item.token for piece in pieces if piece.index == index for item in piece.logprobs.content]
            for index in range(3)
        ]

    with rising(pools.decode, MOVED, 192):  # once for all three
        got = choices(pools.router, "split")
    assert got == choices(pools.decode, "alone") and got[0] != got[1]
    prompt = new_prompt(200)
    assert logprobs(pools.router, prompt, echo=True)[1:] == pytest.approx(
        logprobs(pools.decode, prompt, echo=True)[1:], abs=0.002
    )


def test_a_schema_and_another_dialect_work_across_the_split(pools):
    format = {"format": {"type": "json_schema", "schema": {"enum": ["red", "blue"]}}}
    fields = {"messages": [{"role": "user", "content": "paint " * 30}], "max_tokens": 20, "output_config": format}
    with rising(pools.decode, MOVED, 192):
        assert pools.router.post("/v1/messages", json=fields).json()["content"][0]["text"].strip() in (
            '"red"',
            '"blue"',
        )


def test_the_page_is_told_the_mesh(pools):
    assert pools.router.get("/stats").json()["mesh"] == "dp=1,tp=1,ep=1"


def test_a_stored_conversation_is_split_and_its_next_turn_finds_the_prefix(pools):
    client = openai.OpenAI(base_url=f"{pools.router.url}/v1", api_key="-").responses
    with rising(pools.decode, MOVED, 256):
        first = client.create(input="Stored. " * 35, max_output_tokens=2)
    second = client.create(input="And?", previous_response_id=first.id, max_output_tokens=2)
    assert second.usage.input_tokens_details.cached_tokens == 256 and client.retrieve(second.id) == second


def test_a_decode_pool_drafts_from_pages_that_it_never_computed(pools):
    # Only the first page shows what follows the prompt's last tokens, and a bias makes the model agree.
    ending = [*range(20, 60)]
    prompt = [*ending, *[7] * 24, *[8] * 152, *ending]
    with rising(pools.decode, MOVED, 192):
        before = pools.decode.metric("vllm:spec_decode_num_accepted_tokens_total")
        got = logprobs(pools.router, prompt, logit_bias={"7": 100}, max_tokens=7)
    assert pools.decode.metric("vllm:spec_decode_num_accepted_tokens_total") - before >= 3
    assert got == unsplit(pools, prompt, logit_bias={"7": 100}, max_tokens=7)


def test_an_ask_of_the_first_release_is_read_and_a_later_version_is_refused(pools):
    fields = {"type": "Ask", "key": b"k", "identity": {}, "scope": b"", "session": b"", "is_queued": False}
    fields |= {"tokens": [1] * 64, "first": 0, "block_pages": 1, "kv_dtype": "float32"}
    answers, transport = queue.SimpleQueue(), Transport(SECRET["ASCUA_CLUSTER_SECRET"].encode(), None)
    transport.start(lambda message, *_: answers.put(message), lambda *_: None)
    for more, reason in [({}, "different models"), ({"version": 2}, "version 1 for prefill, but 2 for decode")]:
        transport.send(f"127.0.0.1:{pools.port}", fields | more)
        assert reason in answers.get(timeout=30).reason


def test_s22_cancels_free_both_sides(pools):
    """It goes by progress and not by the clock. A busy machine may yet miss the transfers' short deadline."""
    metric, survivors = pools.decode.metric, []

    def cancel_two_beside_a_survivor(tokens):
        ended, moved, prompt = metric(ENDED), metric(MOVED), new_prompt(450)
        with ThreadPoolExecutor(1) as thread, contextlib.ExitStack() as cancelled:
            for _ in range(2):
                fields = {"prompt": new_prompt(450), "stream": True, "ignore_eos": True, "max_tokens": 1500}
                cancelled.enter_context(pools.router.begin(COMPLETIONS, **fields))
            wait_for(lambda: metric("vllm:num_requests_running") == 2 or metric(ENDED) > ended)
            survivors.append((prompt, survivor := thread.submit(logprobs, pools.router, prompt)))
            wait_for(lambda: metric(MOVED) >= moved + tokens or survivor.done())
        wait_for(lambda: metric(ENDED) == ended + 3)
        pools.decode.wait_until_idle()

    def faults():
        return metric(FALLBACKS) - metric(FALLBACKS, reason="timeout")

    before, aborted = faults(), metric(ENDED, finished_reason="abort")
    for tokens in range(0, 1280, 128):
        cancel_two_beside_a_survivor(tokens)
    assert metric(ENDED, finished_reason="abort") > aborted + 10
    pools.prefill.wait_until_idle()
    with rising(pools.decode, MOVED, 1536):  # most of either pool, so no page was lost
        logprobs(pools.router, new_prompt(1599))
    assert faults() == before
    assert all(survivor.result() == unsplit(pools, prompt) for prompt, survivor in survivors)


def test_s23_a_stalled_transfer_has_a_deadline_and_its_late_pages_go_nowhere(pools):
    def hold(chunk, passed):
        if passed > 300_000 and not resumed.is_set():
            engine.suspend()
            resumed.wait()
        return chunk

    (engine,), resumed = psutil.Process(pools.leaders[0].process.pid).children(), threading.Event()
    prompt, owner = new_prompt(900), new_prompt(1700)
    want, before = unsplit(pools, prompt), pools.decode.metric(MOVED)
    with relay(pools.port, hold) as address:
        try:
            with falling_back(pools, "timeout"):
                assert logprobs(pools.decode, prompt, address) == want
            assert 0 < (moved := pools.decode.metric(MOVED) - before) < 896
            first = logprobs(pools.decode, owner)  # takes the pages
        finally:
            resumed.set()
            engine.resume()
        pools.prefill.wait_until_idle()
        assert logprobs(pools.decode, owner) == pytest.approx(first, abs=0.002)
    assert pools.decode.metric(MOVED) == before + moved
    # It may have been frozen for long enough to be unready, and later tests need the router to offer it.
    wait_for(lambda: pools.prefill.get("/ready").status_code == 200)
    time.sleep(2 * PROBE_EVERY_SECONDS)
    wait_for(lambda: pools.router.metric("ascua:router_replica_ready") == 2)


def test_s24_a_prompt_too_long_for_prefill_is_computed_where_it_decodes(pools):
    prompt = new_prompt(1700)
    want = unsplit(pools, prompt)
    with falling_back(pools, "refused"):
        assert logprobs(pools.router, prompt) == want
    assert "longer than the prefill pool's context of 1600 tokens" in pools.leaders[1].log


def test_damage_and_absence_are_counted_and_change_nothing(pools):
    def flip(chunk, passed):
        at = 200_000 - passed
        return chunk[:at] + bytes([chunk[at] ^ 1]) + chunk[at + 1 :] if 0 <= at < len(chunk) else chunk

    with relay(pools.port, flip) as damaging:
        for reason, address in {
            "damaged": damaging,
            "unreachable": f"127.0.0.1:{free_port()}",
            "none_offered": None,
        }.items():
            want = unsplit(pools, prompt := new_prompt(400))
            with falling_back(pools, reason):
                assert logprobs(pools.decode, prompt, address) == want


def test_only_a_router_with_the_secret_can_name_a_prefill_pool(pools):
    forged = {
        "json": {"prompt": new_prompt(200)},
        "headers": {HEADER: sign_offer(b"a guess", f"127.0.0.1:{pools.port}")},
    }
    assert pools.decode.post(COMPLETIONS, **forged).status_code == 403
    with rising(pools.decode, MOVED, 192):
        assert pools.router.post(COMPLETIONS, **forged).status_code == 200


def test_queued_work_is_split_too(pools, tiny_model):
    run = f"/client/v4/accounts/a/ai/run/{tiny_model}"
    fields = {"prompt": "queued " * 30, "raw": True, "temperature": 0, "max_tokens": 5}
    time.sleep(2 * PROBE_EVERY_SECONDS)  # in which a probe names the prefill pool
    with rising(pools.decode, MOVED, 192):
        poll = pools.router.post(run, json={"requests": [fields], "queueRequest": True}).json()["result"]
        wait_for(lambda: pools.router.post(run, json=poll).status_code == 200)
    (response,) = pools.router.post(run, json=poll).json()["result"]["responses"]
    assert (
        response["result"]["choices"]
        == pools.decode.post(run, json=fields | {"cache_salt": "x"}).json()["result"]["choices"]
    )


def test_a_router_uses_no_pool_in_the_wrong_role(pools):
    with routing(pools.prefill, prefill=[pools.decode]) as router:
        assert router.get("/ready").status_code == 503


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "variables", "kind", "reason"),
    [
        ({"rope_theta": 999.0}, {}, "refused", "the pools serve different models: rope is"),
        ({}, {"ASCUA_CLUSTER_SECRET": "other"}, "unreachable", "it has another ASCUA_CLUSTER_SECRET"),
    ],
    ids=["model", "secret"],
)
def test_a_stranger_is_refused_with_the_reason(pools, tmp_path, changes, variables, kind, reason):
    model, flags = tiny.write_model(tmp_path / "model", **changes), ["--max-running", "1", "--max-step-tokens", "1"]
    with cluster(tmp_path, model, "--role", "prefill", *COMMON, *flags, variables=[variables]) as (host,):
        port = host.client().get("/ready").json()["transfer_port"]
        want = unsplit(pools, prompt := new_prompt(200))
        with falling_back(pools, kind):
            assert logprobs(pools.decode, prompt, f"127.0.0.1:{port}") == want
    assert reason in pools.leaders[1].log


@pytest.mark.slow
def test_requests_do_not_wait_out_the_timeout_behind_a_frozen_prefill_pool(tiny_model, tmp_path):
    sizes = "--max-running 4 --max-step-tokens 16"
    with split(tmp_path, tiny_model, sizes, f"{sizes} --transfer-timeout 600") as pools:
        (engine,) = psutil.Process(pools.leaders[0].process.pid).children()
        with rising(pools.decode, MOVED, 192):
            logprobs(pools.router, new_prompt(200))
        engine.suspend()
        try:
            with rising(pools.decode, FALLBACKS, 1):
                assert logprobs(pools.router, new_prompt(200))
            wait_for(lambda: pools.router.metric("ascua:router_replica_ready") == 1)
            with falling_back(pools, "none_offered"):
                assert logprobs(pools.router, new_prompt(200))
        finally:
            engine.resume()


MESHES = {  # the model, its changes, each pool's flags, and their hosts
    "gqa": ("glm-4.7", {"num_key_value_heads": 4}, "--mesh tp=2,ep=2", "--cpu-devices 2 --mesh tp=4,ep=1", (2, 2)),
    "mla": ("kimi-k2.5", {}, "--cpu-devices 2 --mesh dp=2,ep=2", "--mesh dp=2,ep=1", (1, 2)),
    # With one layer, rounding on the way gives just what the decode pool would have stored itself.
    "sparse, into fp8": ("glm-5", {}, "--layers 1", "--layers 1 --kv-dtype fp8 --cpu-devices 2 --mesh tp=2", (1, 1)),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.exhaustive] * (case == "mla")) for case in MESHES]
)
def test_pages_cross_between_meshes_hosts_and_precisions(tmp_path, case):
    name, changes, *flags, hosts = MESHES[case]
    model = releases.write_release(tmp_path / "model", name, **changes)
    with split(tmp_path, model, *(f"{each} --max-running 1 --max-step-tokens 4" for each in flags), hosts) as pools:
        prompts = [new_prompt(140), new_prompt(200)]
        with rising(pools.decode, MOVED, 128 + 192), ThreadPoolExecutor(2) as threads:
            got = list(threads.map(lambda prompt: logprobs(pools.router, prompt), prompts))
        assert got == [unsplit(pools, prompt) for prompt in prompts]
