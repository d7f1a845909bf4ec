"""A request's line and its counts, on a replica and on a router."""

import json
import logging
import re

import pytest

from ascua.server.http import request_metrics
from ascua.server.logs import Formatter
from support.agents import agent_server, tool
from support.live import Client, wait_for
from support.routing import address, routing

CHAT, SECRET = "/v1/chat/completions", "xyzzy"
ASKED = {"messages": [{"role": "user", "content": SECRET}]}
KEYS = ["acme:key", "shared"]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    options = {"keys": KEYS, "queue": f"sqlite:///{folder}/queue.db", "by_account": True, "operator_keys": ["op"]}
    with agent_server(folder, "glm", **options) as replica, routing(replica, keys=KEYS) as router:
        replica.headers["authorization"] = router.headers["authorization"] = "Bearer key"
        yield replica, router


@pytest.fixture
def lines(servers, caplog):
    """Waits for so many lines of requests, and gives them: a replica's before a router's."""
    caplog.set_level(logging.INFO, "ascua")
    caplog.handler.setFormatter(Formatter(is_json=True))
    servers[0].play(f"{SECRET}</think>{SECRET}")

    def logged():
        return [line for line in map(json.loads, caplog.text.splitlines()) if line["message"] == "Request"]

    def take(count):
        wait_for(lambda: len(logged()) >= count)
        taken, text = sorted(logged(), key=lambda line: "replicas" in line), caplog.text
        caplog.clear()
        assert len(taken) == count and SECRET not in text
        return taken

    return take


@pytest.mark.parametrize("stream", [False, True])
def test_both_lines_have_what_the_client_saw(servers, lines, stream):
    replica, router = servers
    usage = replica.post(CHAT, json=ASKED).json()["usage"]
    lines(1)
    reply = router.post(CHAT, json=ASKED | {"stream": stream}, headers={"x-request-id": "mine"})
    assert "x-ascua-journal" not in reply.headers and "output_tokens" not in reply.text
    want = {"request_id": "mine", "account": "acme", "route": CHAT, "status": 200, "ended": "stop", "cached_tokens": 0}
    want |= {"prompt_tokens": usage["prompt_tokens"], "output_tokens": usage["completion_tokens"], "level": "INFO"}
    for line in (both := lines(2)):
        assert want.items() <= line.items() and 0 < line["first_token_seconds"] < line["seconds"]
        assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", line["time"])
    assert both[1]["replicas"] == f"{address(replica)}/answered"


def with_tool(**parameters):
    function = {"name": SECRET, "strict": True, "parameters": {"type": "object"} | parameters}
    return {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"model": SECRET}, "The model"),
        ({"messages": [{"role": SECRET}]}, "Invalid messages[0].role"),
        ({"structured_outputs": {"regex": f"({SECRET}"}}, "structured_outputs cannot be enforced"),
        (with_tool(properties={SECRET: {"$ref": f"#/{SECRET}"}}), "cannot be enforced"),
        ({"tools": [tool(SECRET)] * 2}, "needs a name of its own"),
        ({"temperature": -1}, "Invalid temperature"),
    ],
)
def test_a_refusal_has_its_reason_without_the_requests_words(servers, lines, fields, reason):
    reply = servers[1].post(CHAT, json=ASKED | fields)
    for line in lines(2):
        assert (line["status"], line["ended"]) == (reply.status_code, "error") and reason in line["reason"]


def test_a_fault_is_logged_once_with_its_place_and_without_its_message(servers, lines, caplog, monkeypatch):
    monkeypatch.setattr(servers[0].engine, "submit", lambda _: {}[SECRET])
    assert servers[0].post(CHAT, json=ASKED).status_code == 500
    wait_for(lambda: '"status": 500' in caplog.text)
    assert caplog.text.count("KeyError") == 1 and "in _submit" in caplog.text
    assert lines(1)[0]["level"] == "WARNING"


def test_an_error_in_a_stream_and_a_client_that_leaves_are_told_apart(servers, lines):
    replica, router = servers
    before = [[each.metric("ascua:http_errors_total", status=code) for code in ("500", "499")] for each in servers]
    replica.engine.script = [65, "failed"]
    router.post(CHAT, json=ASKED | {"stream": True})
    for line in lines(2):
        assert (line["status"], line["error_status"], line["output_tokens"]) == (200, 500, 1)
        assert "not finite" in line["reason"]
    replica.engine.script = [65, None]
    with router.begin(CHAT, **ASKED):
        wait_for(lambda: any(timing.tokens for _, timing in replica.service._open.copy().values()))
    assert [(line["status"], line["ended"]) for line in lines(2)] == [(499, "client_left")] * 2
    for each, (failed, left) in zip(servers, before, strict=True):
        assert each.metric("ascua:http_errors_total", status="500") == failed + 1
        assert each.metric("ascua:http_errors_total", status="499") == left + 1


def test_queued_work_has_a_line_and_counts_for_its_account(servers, lines):
    replica, _ = servers
    with Client(replica.url, "shared") as client:
        run = "/client/v4/accounts/late/ai/run/tiny?queueRequest=true"
        batch = client.post(run, json={"requests": [ASKED]}).json()["result"]["request_id"]
        (line,) = (line for line in lines(2) if line["method"] == "QUEUED")
        assert (line["request_id"], line["account"], line["ended"]) == (f"{batch}:0", "late", "stop")
        assert replica.metric("ascua:account_generation_tokens_total", account="late") == line["output_tokens"] > 0
        usage = client.post(CHAT, json=ASKED).json()["usage"]
    assert lines(1)[0]["account"] == "key/2"
    assert replica.metric("ascua:account_prompt_tokens_total", account="key/2") == usage["prompt_tokens"]


def test_no_client_adds_series_or_lines_without_end(servers, lines, monkeypatch):
    replica, _ = servers
    monkeypatch.setattr(request_metrics, "MOST_ACCOUNTS", 0)
    with Client(replica.url, "shared") as client:
        client.post(f"/client/v4/accounts/odd%0A%22/ai{CHAT}", json=ASKED)
        client.request("ODD", "/odd")
    assert lines(2)[0]["account"].startswith("sha256/")
    assert replica.metric("ascua:account_prompt_tokens_total", account="others/")
    assert "odd" not in replica.get("/metrics").text.lower()
    record = logging.makeLogRecord({"msg": "Request", "fields": {"route": 'a\n"b c=d', "status": 404}})
    assert Formatter(is_json=False).format(record).endswith(r' Request route="a\n\"b c=d" status=404')


@pytest.mark.parametrize("path", ["/reset_prefix_cache", "/start_profile", "/stop_profile"])
def test_only_an_operators_key_opens_an_operators_route_and_it_opens_no_other(servers, path):
    replica, router = servers
    assert [each.post(path).status_code for each in servers] == [403, 403]
    with Client(replica.url) as stranger, Client(replica.url, "op") as operator:
        assert stranger.post(path).status_code == operator.post(CHAT, json=ASKED).status_code == 401
        assert operator.get(path).status_code == 405
        assert "straight to a replica" in operator.post(router.url + path).text
