"""A router, a prefill pool and a decode pool of two ranks, as real processes that an operator watches."""

import contextlib
import itertools
import json
import math
import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest

from ascua.bench.support.collector import collecting
from support import tiny
from support.cluster import Host, cluster
from support.live import COMMAND, Client, wait_for
from support.network import SECRET, started
from support.prometheus import RECIPES, needs_prometheus, scraping
from support.routing import address

pytestmark = pytest.mark.slow

COMPLETIONS, OPERATOR = "/v1/completions", {"authorization": "Bearer op"}
SIZES = ["--dtype", "float32", "--max-running", "4", "--max-step-tokens", "16", "--kv-tokens", "2048"]
SEEDS = itertools.count()


@contextlib.contextmanager
def over_grpc(collector):
    export = grpc.unary_unary_rpc_method_handler(lambda request, _: collector.exports.append(request) or b"")
    service = "opentelemetry.proto.collector.trace.v1.TraceService"
    server = grpc.server(ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler(service, {"Export": export})])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"grpc://127.0.0.1:{port}"
    finally:
        server.stop(0)


@pytest.fixture(scope="module")
def fleet(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    variables = SECRET | {"OTEL_BSP_SCHEDULE_DELAY": "100"}
    with contextlib.ExitStack() as stack:
        collector = stack.enter_context(collecting())
        common = [*SIZES, "--log-format", "json", "--operator-key", "op", "--otlp-traces-endpoint"]
        flags = {
            "prefill": [stack.enter_context(over_grpc(collector)), "--host-cache-gb", "0.01", "--speculate", "off"],
            "decode": [collector.url, "--metrics-by-account", "--max-waiting", "0", "--profile-dir", str(folder)],
        }
        flags["decode"] += ["--cpu-devices", "2", "--mesh", "dp=2", "--draft-tokens", "1"]
        hosts = {
            role: stack.enter_context(
                cluster(folder / role, tiny_model, "--role", role, *common, *own, variables=[variables])
            )[0]
            for role, own in flags.items()
        }
        prefill, decode = (stack.enter_context(host.client()) for host in hosts.values())
        command = [*COMMAND, "router", "--port", "0", "--prefill", prefill.url, "--decode", decode.url]
        command += ["--log-format", "json", "--otlp-traces-endpoint", collector.url]
        log = stack.enter_context((folder / "router.log").open("w"))
        process = stack.enter_context(started(command, stdout=subprocess.PIPE, stderr=log, env=os.environ | variables))
        router, hosts["router"] = Client(process.stdout.readline().split()[-1]), Host(process, folder / "router.log")
        with router:
            yield SimpleNamespace(prefill=prefill, decode=decode, router=router, hosts=hosts, collector=collector)


def ask(client, prompt=None, headers=None, **fields):
    fields = {"prompt": prompt or tiny.random_prompt(300, next(SEEDS)), "max_tokens": 5, "ignore_eos": True} | fields
    with Client(client.url) as own:
        return own.post(COMPLETIONS, json=fields | {"temperature": 0}, headers=headers)


def lines_of(host):
    return [json.loads(line) for line in host.log.splitlines()]


def last_request(host):
    return [line for line in lines_of(host) if line["message"] == "Request"][-1]


def test_one_trace_and_one_id_follow_a_request_through_all_three(fleet):
    trace, parent = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
    ask(fleet.router, headers={"traceparent": f"00-{'1' * 32}-{parent}-00"})  # which its client does not sample
    ask(fleet.router, headers={"traceparent": f"00-{trace}-{parent}-01", "x-request-id": "mine"})
    wait_for(lambda: len(fleet.collector.spans) >= 3)
    spans = dict(fleet.collector.spans)
    assert len(spans) == len(fleet.collector.spans)
    for role in ("router", "decode", "prefill"):
        span = spans[f"ascua-{role}"]
        assert (span.trace_id.hex(), span.parent_span_id.hex()) == (trace, parent)
        parent, attributes = span.span_id.hex(), {each.key: each.value for each in span.attributes}
        assert attributes["gen_ai.usage.prompt_tokens"].int_value == (256 if role == "prefill" else 300)
        (line,) = (line for line in lines_of(fleet.hosts[role]) if line.get("request_id") == "mine")
        assert (line["trace_id"], line["status"]) == (trace, 200)
    assert any(line["logger"].endswith("process.summary") for line in lines_of(fleet.hosts["decode"]))  # the engine's


def test_an_operator_empties_the_cache_and_records_a_profile(fleet):
    prompt, decode = tiny.random_prompt(300, next(SEEDS)), fleet.decode

    def cached():
        return ask(fleet.router, prompt).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert decode.post("/stop_profile", headers=OPERATOR).status_code == 409
    assert [decode.post("/start_profile", headers=OPERATOR).status_code for _ in range(2)] == [200, 409]
    assert [cached(), cached()] == [0, 256]
    folder = decode.post("/stop_profile", headers=OPERATOR).json()["folder"]
    (profile,) = fleet.hosts["decode"].log_path.parents[1].glob("plugins/profile/*/*.xplane.pb")
    assert profile.is_relative_to(folder) and b"jit_" in profile.read_bytes()
    assert decode.post("/reset_prefix_cache?reset_external=maybe", headers=OPERATOR).status_code == 400
    for pool in fleet.prefill, decode:
        assert pool.post("/reset_prefix_cache", headers=OPERATOR).json() == {"success": True, "tiers_kept": []}
    assert [cached(), cached()] == [0, 256]


@needs_prometheus
def test_every_panel_has_data_and_alerts_follow_the_fleet(fleet, tmp_path):
    decode, router = fleet.decode, fleet.router
    jobs = {"ascua": [address(fleet.prefill), address(decode)], "ascua-router": [address(router)]}
    panels = json.loads((RECIPES / "grafana.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", [])]
    queries = [query.replace("$instance", ".*").replace("$__rate_interval", "5m") for query in queries]
    with scraping(tmp_path, jobs) as prometheus, ThreadPoolExecutor(2) as threads:

        def await_alerts(names, meanwhile=lambda: None):
            for _ in range(60):
                meanwhile()
                time.sleep(1)
                if prometheus.firing() >= names:
                    break
            assert prometheus.firing() >= names

        for _ in range(10):  # replies that repeat themselves have drafts
            replies = threads.map(lambda _: ask(router, max_tokens=24, logit_bias={"7": 100}), range(2))
            assert all(reply.status_code == 200 for reply in replies)
            time.sleep(1)  # for a scrape
            if not (queries := [each for each in queries if all(math.isnan(v) for _, v in prometheus.query(each))]):
                break
        assert not queries
        for name in set(re.findall(r"\b(?:vllm|ascua):\w+", (RECIPES / "alerts.yaml").read_text())):
            assert prometheus.query(name), name
        assert prometheus.firing() <= {"AscuaSlowFirstTokens"}  # as a test's machine may be

        decode.wait_until_idle()
        for name in ("prompt_tokens_total", "generation_tokens_total", "prefix_cache_hits_total"):
            assert decode.metric(f"ascua:rank_{name}") == decode.metric(f"vllm:{name}")
        assert all(decode.metric("ascua:rank_generation_tokens_total", rank=rank) for rank in "01")
        assert decode.metric("ascua:account_generation_tokens_total") == decode.metric("vllm:generation_tokens_total")

        with decode.begin(COMPLETIONS, prompt=[1], n=4, max_tokens=450, ignore_eos=True):
            wait_for(lambda: decode.metric("vllm:num_requests_running"))
            assert [ask(decode).status_code for _ in range(4)] == [429] * 4
        decode.wait_until_idle()
        fleet.hosts["prefill"].process.kill()
        assert ask(router).status_code == 200
        await_alerts({"AscuaOverloaded", "AscuaDown", "AscuaPrefillFallbacks"})
        fleet.hosts["decode"].process.send_signal(signal.SIGTERM)
        await_alerts({"AscuaNoReplica", "AscuaServerErrors"}, lambda: ask(router, [1]))
    assert ask(router, [1]).status_code == 503  # the last may have come while the replica was only stopping
    wait_for(lambda: last_request(fleet.hosts["router"]).get("reason") == "No replica is ready")
