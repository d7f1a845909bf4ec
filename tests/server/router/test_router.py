"""The router in front of Ascua's own HTTP layer, and as a process."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from ascua.server.http import offer, respond
from ascua.server.http.service import FROZEN_SECONDS
from ascua.server.router.serve import RouterOptions, route
from ascua.server.router.sources import Source
from support.live import wait_for
from support.routing import MockReplica, address, router_process, routing, sessions_of
from support.scripted import scripted_server
from support.scripted_process import scripted_processes
from support.tiny import END

CHAT = "/v1/chat/completions"
HI = {"messages": [{"role": "user", "content": "hi"}]}


def official(router):
    return openai.OpenAI(base_url=router.url + "/v1", api_key="-", max_retries=0, timeout=60)


def text_of(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def test_sessions_keep_their_replica_on_every_route_and_router(tiny_model):
    names = ["@cf/a/b"]
    with (
        scripted_server(tiny_model, names) as one,
        scripted_server(tiny_model, names) as two,
        routing(one, two) as router,
        routing(two, one) as second_router,
        official(router) as client,
    ):
        one.engine.script, two.engine.script = [*b"one", END], [*b"two", END]
        assert [model.id for model in client.models.list()] == names
        for server, text in [(one, "one"), (two, "two")]:
            session = next(sessions_of(server, [one, two]))
            chunks = client.chat.completions.create(model=names[0], **HI, stream=True, extra_headers=session)
            assert text_of(chunks) == text and chunks.response.headers["x-ascua-replica"] == address(server)
            key = session["x-session-affinity"]
            whole = client.chat.completions.create(model=names[0], **HI, prompt_cache_key=key)
            assert whole.choices[0].message.content == text
            run = second_router.post("/client/v4/accounts/a/ai/run/@cf%2Fa%2Fb", json=HI, headers={"x-session-id": key})
            assert run.json()["result"]["response"] == text
        with pytest.raises(openai.NotFoundError):
            client.completions.create(model="other", prompt="hi")


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/responses"])
def test_a_stream_that_waits_on_a_frozen_engine_goes_on_elsewhere_as_one(tiny_model, monkeypatch, path):
    monkeypatch.setattr(respond, "KEEP_ALIVE_SECONDS", 0.05)
    fields = {"stream": True, "max_tokens": 9} | ({"input": "hi"} if "responses" in path else HI)
    with (
        scripted_server(tiny_model, script=[None]) as frozen,
        scripted_server(tiny_model, script=[*b"moved", END]) as other,
        routing(frozen, other) as router,
        router.stream("POST", path, json=fields, headers=next(sessions_of(frozen, [frozen, other]))) as response,
    ):
        first = next(lines := response.iter_lines())
        frozen.loop.call_soon_threadsafe(frozen.service.note_silence, FROZEN_SECONDS)
        events = [json.loads(line[6:]) for line in [first, *lines] if line.startswith("data: {")]
    if path == CHAT:
        assert "".join(event["choices"][0]["delta"].get("content") or "" for event in events) == "moved"
        return
    kinds = [event["type"] for event in events]
    assert kinds.count(kinds[0]) == 1 and kinds[-1] in ("message_stop", "response.completed")
    if "responses" in path:
        assert [event["sequence_number"] for event in events] == [*range(len(events))]
        assert len({event["response"]["id"] for event in events if "response" in event}) == 1


def test_a_probe_names_a_prefill_pool_for_queued_work_or_withdraws_it(tiny_model):
    with scripted_server(tiny_model) as server:
        server.service.secret = b"secret"
        for named, standing in [("host:1", "host:1"), (None, "host:1"), (offer.NONE, "")]:
            server.get("/ready", headers={offer.HEADER: offer.sign_offer(b"secret", named)} if named else {})
            assert server.service.standing_offer == standing


def test_a_disconnect_reaches_the_engine(tiny_model):
    with scripted_server(tiny_model) as server, routing(server) as router:
        for stream, script in [(False, [*b"a", None]), (True, [None]), (True, [*b"a", None])]:
            server.engine.script = script
            with router.begin(CHAT, **HI, stream=stream) as connection:
                wait_for(lambda: server.engine.playing)
                assert not (stream and script[0]) or connection.recv(12) == b"HTTP/1.1 200"
            wait_for(lambda: not server.engine.playing)
        assert server.metric("vllm:request_success_total", finished_reason="abort") == 3


def test_killing_a_replica_under_load_fails_nothing(tiny_model):
    text = "ab" * 100
    with (
        scripted_processes(tiny_model, 2) as (victim, survivor),
        router_process(victim, survivor) as router,
        official(router) as client,
        ThreadPoolExecutor(32) as threads,
    ):
        doomed, safe = (sessions_of(server, [victim, survivor]) for server in (victim, survivor))

        def ask(session, stream):
            return client.chat.completions.create(model="tiny", **HI, stream=stream, extra_headers=session)

        def answer(session, stream):
            reply = ask(session, stream)
            return text_of(reply) if stream else reply.choices[0].message.content

        def load(sessions):
            return [threads.submit(answer, next(sessions), stream) for stream in (True, False) * 3]

        victim.engine(script=[*b"a", None])
        survivor.engine(script=[*text.encode(), END])
        begun, unharmed = ([ask(next(sessions), True) for _ in range(3)] for sessions in (doomed, safe))
        survivor.engine(step=0)
        victim.engine(script=[None])
        waiting = load(doomed) + load(safe)
        wait_for(lambda: victim.engine() == survivor.engine() == 9)

        victim.process.kill()
        arriving = load(doomed)
        survivor.engine(step=50)
        assert [*map(text_of, begun + unharmed), *(future.result() for future in waiting + arriving)] == [text] * 24
        assert router.metric("ascua:router_attempts_total", outcome="cut_short") == 3


def test_sigterm_drains_and_a_second_one_ends_what_is_left():
    turns, event = threading.Semaphore(0), b"data: {}\n\n"

    def act(exchange):
        exchange.stream(event)
        if exchange.path == "/endless":
            exchange.rfile.read()
        else:
            turns.acquire()
            exchange.chunks(event, b"")

    with MockReplica(act) as server, MockReplica() as web_proxy:
        env = os.environ | dict.fromkeys(["http_proxy", "HTTP_PROXY"], web_proxy.url) | {"no_proxy": "", "NO_PROXY": ""}
        with (
            router_process(server, env=env) as router,
            router.stream("POST", "/finite") as finite,
            router.stream("POST", "/endless") as endless,
        ):
            router.process.send_signal(signal.SIGTERM)
            wait_for(lambda: router.get("/ready").status_code == 503)
            assert router.get("/health").is_success and "shutting down" in router.post(CHAT).text
            turns.release()
            assert finite.read() == event * 2
            router.process.send_signal(signal.SIGTERM)
            assert b"the router shut down" in endless.read()
            assert router.process.wait(30) == 0
        assert not web_proxy.seen


def test_the_router_does_not_import_jax():
    check = "import sys, ascua.cli, ascua.server.router.serve; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-P", "-c", check]).returncode == 0


BAD_URLS = ["", "host:8000", "http://host", "http://:1", "http://host:0", "http://host:x", "http://host:99999"]
BAD_URLS += ["ftp://host:1", "http://host:1/v1", "http://host:1?a=b", "http://a b:1", "http://a..b:1", "http://[::1"]


@pytest.mark.parametrize("url", [*BAD_URLS, "http://user:secret@host:1"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(ValueError, match="must be http://HOST:PORT") as error:
        Source.parse(url)
    assert "secret" not in str(error.value)


def test_spellings_of_an_address_agree():
    for url, expected in [("HTTP://Host:80/", "host:80"), ("http://[0:0::1]:8000", "[::1]:8000")]:
        source = Source.parse(url)
        asyncio.run(source.refresh())
        assert source.addresses == {expected}


@pytest.mark.parametrize(
    ("host", "replicas", "reason"),
    [("127.0.0.1", [], "at least one --replica"), ("0.0.0.0", ["http://127.0.0.1:1"], "give an --api-key")],
)
def test_it_refuses_to_start(host, replicas, reason):
    with pytest.raises(ValueError, match=reason):
        asyncio.run(route(RouterOptions(host, 0, [], False, replicas)))
