import asyncio
import contextlib
import json
import threading

import pytest
from aiohttp import web

from ascua.bench.load.client import base_url
from ascua.bench.load.level import summarise
from ascua.bench.load.reply import Failure, Reply
from ascua.bench.load.report import print_levels
from ascua.bench.load.run import Load, bench, find_target, measure
from ascua.cli import parse_arguments
from support.network import free_port
from support.scripted import scripted_server

KEY = "sk-not-for-reports"


@pytest.fixture(scope="module")
def server(tiny_model):
    with scripted_server(tiny_model, keys=[KEY], script=list(b"abcdefgh" * 4)) as client:
        yield client


def run(server, traffic, clients=2):
    """The level, and the prompts that reached the engine. The tiny tokenizer has five tokens to a word."""
    load = Load(server.url, None, KEY, traffic, requests=3, input_tokens=100, output_tokens=8, prefix_tokens=300)
    target = find_target(load)
    server.engine.requests.clear()
    return measure(target, load, clients), [bytes(min(t, 255) for t in r.prompt) for r in server.engine.requests]


def test_the_command_writes_a_table_json_and_a_plot(server, tmp_path, capsys):
    flags = f"--api-key {KEY} --concurrency 1,3 --requests 2 --output-tokens 8 --out {tmp_path}"
    arguments = parse_arguments(["bench", f"{server.url}/v1/?token=also-secret", *flags.split()])
    arguments.run(arguments)
    text = (tmp_path / "fixed.json").read_text()
    record = json.loads(text)
    assert KEY not in text and "also-secret" not in text and record["settings"]["served_name"] == "tiny"
    assert [(level["requests"], level["output_tokens"]) for level in record["levels"]] == [(2, 16), (6, 48)]
    assert (tmp_path / "fixed.png").read_bytes().startswith(b"\x89PNG")
    assert "6/6" in capsys.readouterr().out


def test_fixed_prompts_have_the_length_asked_for_and_differ(server):
    level, prompts = run(server, "fixed")
    assert all(abs(len(prompt) - 100) <= 2 for prompt in prompts) and len({prompt[:40] for prompt in prompts}) == 6
    assert (level.prompt_tokens, level.cached_tokens, level.short_replies) == (sum(map(len, prompts)), 0, 0)


def test_a_shared_prefix_is_sent_once_before_the_timing(server):
    level, (warming, *prompts) = run(server, "shared-prefix")
    assert level.requests == len(set(prompts)) == 6
    assert all(abs(len(prompt) - 400) <= 2 and prompt[:280] == warming[:280] for prompt in prompts)


def test_an_agent_sends_back_its_history(server):
    _, (_, first, second, third) = run(server, "agent", clients=1)
    assert second.startswith(first + b"abcdefgh") and third.startswith(second + b"abcdefgh")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"api_key": None}, "needs a key"),
        ({"api_key": "wrong", "served_name": "tiny"}, "refused the key"),
        ({"served_name": "huge"}, "check the URL and --model.*Served: tiny"),
        ({"url": "{}/elsewhere"}, "lists no models; check the URL"),
        ({"url": f"127.0.0.1:{free_port()}"}, "cannot be reached"),
        ({"url": "ftp://127.0.0.1"}, "must be like http"),
    ],
    ids=["no key", "key", "model", "path", "port", "scheme"],
)
def test_mistakes_are_named(server, changes, message):
    fields = {"url": "{}", "api_key": KEY} | changes
    with pytest.raises(ValueError, match=message):
        find_target(Load(**fields | {"url": fields["url"].format(server.url)}))


def test_urls():
    paths = {"": "/v1", "/v1/": "/v1", "/v1/chat/completions": "/v1", "/ai": "/ai/v1", "/paas/v4": "/paas/v4"}
    assert {given: base_url(f"https://127.0.0.1{given}").path for given in paths} == paths


def chunk(text="", tokens=None, finish=None, kind="content", **usage):
    usage = None if tokens is None else {"prompt_tokens": 10, "completion_tokens": tokens} | usage
    return {"choices": [] if text is None else [{"delta": {kind: text}, "finish_reason": finish}], "usage": usage}


@contextlib.contextmanager
def strict_server(route, known, spoil=lambda number, events: events, metrics=None):
    """Has one route, refuses fields that it does not know, and always stops after three tokens."""
    bodies = []

    async def answer(request):
        fields = await request.json()
        if unknown := fields.keys() - {"model", "stream", "stream_options", *known}:
            return web.json_response({"error": {"message": f"Unknown: {unknown}"}}, status=400)
        if fields.get("stream_options", {}).keys() - {"include_usage"}:
            return web.json_response({"detail": [{"msg": "Extra inputs are not permitted"}]}, status=422)
        bodies.append(fields)
        words = len((fields.get("prompt") or fields["messages"][0]["content"]).split())
        events = [chunk("a"), chunk("b"), chunk("c", finish="stop")]
        events += [chunk(None, 3, prompt_tokens=words + 7)] * ("stream_options" in fields)
        events = spoil(len(bodies), events) if words > 100 else events
        body = "".join(f"data:{json.dumps(event)}\r\n\r\n" for event in events)
        return web.Response(text=body, content_type="text/event-stream")

    async def show_metrics(request):
        return web.Response(text=metrics(len(bodies)))

    app, loop, port = web.Application(), asyncio.new_event_loop(), free_port()
    app.router.add_post(f"/v1/{route}", answer)
    if metrics:
        app.router.add_get("/metrics", show_metrics)
    loop.run_until_complete((runner := web.AppRunner(app)).setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", port).start())
    (thread := threading.Thread(target=loop.run_forever)).start()
    try:
        yield f"http://127.0.0.1:{port}", bodies
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@pytest.mark.parametrize(
    ("route", "known"),
    [("chat/completions", ["messages", "max_completion_tokens"]), ("completions", ["prompt", "max_tokens"])],
)
def test_a_strict_server_gets_only_what_it_knows(route, known):
    with strict_server(route, known) as (url, bodies):
        load = Load(url, "m", requests=2)
        level = measure(find_target(load), load, 1)
    assert bodies[-1][known[1]] == 64 and bodies[-1]["stream_options"] == {"include_usage": True}
    assert (level.failures, level.short_replies, level.prompt_tokens, level.cached_tokens) == ({}, 2, 512, None)


def vllms_counters(steps, accepted):
    return "".join(
        f'vllm:spec_decode_num_{name}_total{{engine="{engine}",model_name="a b"}} {count}\n'
        for name, count in {"drafts": steps, "accepted_tokens": accepted, "accepted_tokens_per_pos": steps}.items()
        for engine in range(2)
    )


@pytest.mark.parametrize(
    ("metrics", "length"),
    [
        (lambda replies: vllms_counters(1000 + 2 * replies, 3 * replies), 2.5),
        (lambda _: 'sglang:spec_accept_length{dp_rank="0"} 2.5\nsglang:spec_accept_length{dp_rank="1"} 0.0', 2.5),
        (lambda _: vllms_counters(1000, 2000), None),
        (lambda _: "sglang:spec_accept_length{ nonsense", None),
        (None, None),
    ],
    ids=["vllm", "sglang", "no drafts in the run", "malformed", "no metrics"],
)
def test_tokens_per_step_are_from_the_servers_metrics(capsys, metrics, length):
    with strict_server("chat/completions", ["messages", "max_tokens"], metrics=metrics) as (url, _):
        load = Load(url, "m", requests=2)
        print_levels("", [level := measure(find_target(load), load, 1)])
    assert level.tokens_per_step == length
    assert capsys.readouterr().out.count("2.50 tokens per step" if length else "per step") == bool(length)


def test_failures_are_counted_apart(tmp_path, capsys):
    def spoil(number, events):
        return [events, events[:2], events[:3], [events[0], {"error": {"message": f"{KEY} is spent"}}]][number % 4]

    with strict_server("chat/completions", ["messages", "max_tokens"], spoil) as (url, _):
        assert not bench(Load(url, "m", KEY, concurrency=[1], out=tmp_path))
    (level,) = json.loads((tmp_path / "fixed.json").read_text())["levels"]
    assert (level["requests"], level["output_tokens"]) == (4, 3)
    assert level["failures"] == {
        "the stream ended before the reply did": 1,
        "the stream has no usage, so its tokens cannot be counted": 1,
        "the stream ended in an error: *** is spent": 1,
    }
    assert "1 failed: the stream ended in an error" in capsys.readouterr().out


def reply_of(events):
    reply = Reply(sent=0.0, ended=2.0, asked_tokens=8)
    for now, event in events:
        reply.add(json.dumps(event).encode(), now)
    return reply


HIDDEN = {"completion_tokens_details": {"reasoning_tokens": 50}}
STEADY = {  # after a second, a token every 10 ms
    "one each": [(0.1, chunk()), (1, chunk("a")), (1.01, chunk("long")), (1.02, chunk("b")), (1.5, chunk(None, 3))],
    "counted": [(0.1, chunk("", 0)), (1, chunk("ab", 2)), (1.01, chunk("", 3)), (1.06, chunk("c", 8, "length"))],
    "uncounted": [(1, chunk("abcd")), (1.04, chunk("efgh")), (1.08, chunk("ijkl", 12))],
    "counted singly": [(1, chunk("a", 1)), (1.01, chunk("b", 1)), (1.02, chunk("c", 1)), (1.5, chunk(None, 3))],
    "read together": [(1, chunk("a")), (1.02, chunk("b")), (1.02, chunk("c")), (1.5, chunk(None, 3))],
    "reasoning": [(1, chunk("a", kind="reasoning_content")), (1.01, chunk("b")), (1.5, chunk(None, 2))],
    "hidden reasoning": [(1, chunk("a")), (1.01, chunk("b")), (1.5, chunk(None, 52, **HIDDEN))],
}


@pytest.mark.parametrize("name", STEADY)
def test_the_pace_is_the_same_however_tokens_are_packed(name):
    level = summarise([reply_of(STEADY[name])], 1, 0.0)
    assert level.first_token_ms.p50 == 1000
    assert (level.between_tokens_ms.mean, level.between_tokens_ms.max) == pytest.approx((10, 10))


def test_rates_leave_out_failed_requests_but_not_their_time():
    failed = Reply(sent=1.0, ended=4.0, failure=Failure("HTTP 429"))
    level = summarise([reply_of(STEADY["counted"]), failed], 2, 0.0)
    assert (level.output_tokens_per_second, level.requests_per_second, level.short_replies) == (2, 0.25, 0)
    assert level.between_events_ms.max == pytest.approx(50)
