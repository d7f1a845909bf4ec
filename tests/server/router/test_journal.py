"""What router and replica tell each other about a stream, and when the router moves one or gives it up."""

import asyncio
import contextlib
import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from ascua.server.api.intake import SMALL_BYTES
from ascua.server.http import auth, respond
from ascua.server.http.journal import CLOSE, ENDED, HEADER, OPEN, RUNNING, Ticket
from ascua.server.router import journal, pool, relay
from ascua.server.router.journal import NotedEvents
from ascua.server.router.placement import SESSION_SLACK, Affinity
from ascua.server.router.replica import Replica
from support.live import wait_for
from support.pictures import drawn, part, saved, write_front
from support.routing import Exchange, MockReplica, address, routing, sessions_of
from support.scripted import scripted_server
from support.tiny import END

CHAT, MIGRATIONS = "/v1/chat/completions", "ascua:router_migrations_total"
HI = {"messages": [{"role": "user", "content": "hi"}], "stream": True}
SCRIPT = [*b"abcdef", END]


@pytest.fixture(autouse=True)
def frequent_probes(monkeypatch):
    """So that the router learns of a failure from the stream alone."""
    monkeypatch.setattr(pool, "PROBE_EVERY_SECONDS", 600)


@pytest.fixture(scope="module")
def servers(tiny_model):
    with scripted_server(tiny_model) as home, scripted_server(tiny_model) as other:
        yield home, other


@pytest.fixture
def pair(servers):
    """The first stalls after three tokens."""
    for server, script in zip(servers, [[*SCRIPT[:3], None], SCRIPT], strict=True):
        server.service.is_draining, server.service.max_waiting = False, 8
        server.engine.script, server.engine.step, server.engine.requests = script, 3, []
    return servers


@contextlib.contextmanager
def front(*servers):
    """A router that tries them in this order."""
    replicas = [Replica(address(server)) for server in servers]
    for session in sessions_of(servers[0], servers):
        weight = Affinity.of(session["x-session-affinity"].encode(), SESSION_SLACK).weight
        if replicas == sorted(replicas, key=weight, reverse=True):
            break
    with routing(*servers) as router:
        router.headers.update(session)
        yield router


def on_loop(server, call):
    async def run():
        call()

    asyncio.run_coroutine_threadsafe(run(), server.loop).result()


def crash(server, reason="the engine process was killed by signal 11"):
    on_loop(server, lambda: (server.service.fail(reason), setattr(server.service, "failure", None)))


def around(router, event, fields=HI):
    """A stream's text and its last event, if `event` happens once it has begun."""
    with router.stream("POST", CHAT, json=fields) as response:
        first = next(lines := response.iter_lines())
        event()
        *chunks, last = (line.removeprefix("data: ") for line in [first, *lines] if line.startswith("data: "))
    return "".join(json.loads(chunk)["choices"][0]["delta"].get("content", "") for chunk in chunks), last


def with_ticket(server, entries=b"", fields=HI, **changes):
    headers = dict(Ticket("0" * 32, 5, len(entries)).headers()) | changes
    return server.post(CHAT, content=entries + json.dumps(fields).encode(), headers=headers)


def noted(exchange, *chunks):
    exchange.head(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked", HEADER: "1"})
    exchange.chunks(*chunks)


def test_a_stream_takes_its_picture_along(tmp_path):
    folder, options = write_front(tmp_path, "kimi-k2.5"), {"vocab": 300, "max_patches": 1000}
    fields = HI | {"messages": [{"role": "user", "content": [part(saved(drawn()))]}]}
    with (
        scripted_server(folder, script=[*SCRIPT[:3], None], **options) as home,
        scripted_server(folder, script=SCRIPT, **options) as other,
        front(home, other) as router,
    ):
        assert around(router, lambda: crash(home), fields) == ("abcdef", "[DONE]")
    (first,), (moved,) = home.engine.requests, other.engine.requests
    assert moved.output and first.images and (moved.prompt, moved.images) == (first.prompt, first.images)


def test_events_and_entries_agree_wherever_the_bytes_are_cut():
    writes = [(b"data: %d\n\n" % at * at, b"[%d]\n" % at * (at % 3)) for at in range(1, 5)]
    stream = b"".join(events + OPEN + RUNNING + entries + CLOSE for events, entries in writes)
    for cut in range(len(stream)):
        notes, sent, kept = NotedEvents(), b"", b""
        for start, end in [(0, cut // 2), (cut // 2, cut), (cut, None)]:
            if events := notes.add(stream[start:end]):
                sent, kept = sent + events, kept + notes.entries
            whole = writes[: stream[:end].count(CLOSE)]
            assert (sent, kept) == (b"".join(each[0] for each in whole), b"".join(each[1] for each in whole))


def test_a_stream_that_lacks_only_its_end_gets_just_that(pair):
    _, other = pair
    events = NotedEvents().add(whole := with_ticket(other).content)
    unended = whole[: whole.rindex(b"data: [DONE]")]
    for sent, asked in [(unended, 1), (whole, 0)]:
        with (
            MockReplica(lambda exchange, sent=sent: (noted(exchange, sent), exchange.die())) as home,
            front(home, other) as router,
        ):
            assert router.post(CHAT, json=HI).content == events
            assert router.metric(MIGRATIONS) == asked and len(other.engine.requests) == 1


def test_the_models_text_cannot_make_a_note(pair):
    home, other = pair
    text = OPEN + ENDED + CLOSE
    home.engine.script, other.engine.script = [*text, None], [*text, *text, END]
    with front(home, other) as router:
        assert around(router, lambda: crash(home)) == (2 * text.decode(), "[DONE]")


def test_a_clients_ticket_counts_behind_no_router(pair):
    _, other = pair
    assert OPEN in with_ticket(other).content
    with front(other) as router:
        replies = [with_ticket(router), with_ticket(other, connection="keep-alive")]  # as an older router passes it on
        for reply in [*replies, with_ticket(other, **{HEADER: "2 later"})]:
            assert reply.text.endswith("[DONE]\n\n") and OPEN not in reply.content and "0" * 32 not in reply.text
            assert HEADER not in reply.headers
        assert "must be a JSON object" in with_ticket(router, b"[0,[97],0,0]\n").text


@pytest.mark.parametrize(
    ("entries", "reason"),
    [
        (b"[0,[97]", "malformed"),
        (b"[0,[-1],0,0]", "malformed"),
        (b"[1,[97],0,0]", "unknown here"),
        (b"[0,[259],0,0]", "unknown here"),
        (b"[0,[256,97],0,0]", "ended sooner"),
        (b"[0,[97,97,97,97,97],0,0]", "ended sooner"),
        (b"[0,[97],1,0]", "read differently"),
    ],
)
def test_a_journal_that_does_not_fit_is_refused(pair, entries, reason):
    _, other = pair
    response = with_ticket(other, entries + b"\n", HI | {"max_tokens": 4})
    assert response.status_code == 400 and reason in response.text and not other.engine.requests


def test_a_journal_is_for_streams_and_does_not_count_against_the_bodys_limit(pair, monkeypatch):
    _, other = pair
    monkeypatch.setattr(auth, "MAX_BODY_BYTES", len(json.dumps(HI)) + 1)
    entries = b"[0,[],0,0]\n" * 9
    assert with_ticket(other, entries).status_code == 200
    assert with_ticket(other, entries, HI | {"seed": 1}).status_code == 413
    assert "Only a stream" in with_ticket(other, entries, HI | {"stream": False}).text


def test_a_long_reply_moves(pair):
    home, other = pair
    begun = [*b"long" * (SMALL_BYTES // 8)]  # whose journal a helper process reads
    home.engine.script, home.engine.step, other.engine.script = [*begun, None], len(begun), begun + SCRIPT
    with front(home, other) as router:
        assert around(router, lambda: crash(home)) == (bytes(begun).decode() + "abcdef", "[DONE]")
    assert other.engine.requests[0].output == tuple(begun)


def test_a_stream_whose_journal_is_too_long_stays_where_it_is(pair, monkeypatch):
    home, other = pair
    monkeypatch.setattr(journal, "MAX_JOURNAL_BYTES", 10)
    with front(home, other) as router:
        text, last = around(router, lambda: crash(home))
        assert text == "abc" and "signal 11" in last and not other.engine.requests
        assert router.metric(MIGRATIONS, cause="failure", outcome="not_moved") == 1


def test_a_replica_that_knows_no_journals_is_passed_over(pair):
    home, other = pair
    with MockReplica(lambda exchange: exchange.whole(400)) as older, front(home, older, other) as router:
        assert around(router, lambda: crash(home)) == ("abcdef", "[DONE]")
        assert router.metric("ascua:router_attempts_total", replica=address(older), outcome="declined") == 1
        with pytest.raises(json.JSONDecodeError):
            json.loads(older.seen[0].body)
        assert other.engine.requests[0].output == tuple(b"abc")


def test_a_fault_that_no_replica_would_mend_reaches_the_client(pair):
    home, other = pair
    home.engine.script = [*b"abc", "failed"]
    with front(home, other) as router:
        text, last = around(router, lambda: None)
    assert text == "abc" and "not finite" in last and not other.engine.requests


def test_a_broken_stream_waits_for_a_busy_replica_but_not_for_ever(pair, monkeypatch):
    home, other = pair
    monkeypatch.setattr(relay, "BUSY_PAUSE_SECONDS", 0.01)
    other.service.max_waiting, other.engine.script = -1, [None]

    def make_room():
        crash(home)
        wait_for(lambda: router.metric("ascua:router_attempts_total", outcome="busy") > before + 1)
        other.engine.script = SCRIPT
        occupant.close()

    with front(home, other) as router, other.begin(CHAT, **HI) as occupant:
        wait_for(lambda: other.engine.requests)
        with monkeypatch.context() as patch:
            patch.setattr(relay, "BUSY_SECONDS", 0.05)
            assert "signal 11" in around(router, lambda: crash(home))[1]
        before = router.metric("ascua:router_attempts_total", outcome="busy")
        assert around(router, make_room, HI | {"options": {"rejectIfBusy": True}}) == ("abcdef", "[DONE]")


def test_a_draining_replica_is_left_at_once(pair, monkeypatch):
    home, other = pair
    monkeypatch.setattr(respond, "KEEP_ALIVE_SECONDS", 0.05)
    with front(home, other) as router:
        assert around(router, lambda: setattr(home.service, "is_draining", True)) == ("abcdef", "[DONE]")
        wait_for(lambda: home.service.is_idle)
        assert router.metric(MIGRATIONS, cause="drain", outcome="moved") == router.metric(MIGRATIONS) == 1


def test_a_stream_that_nobody_takes_ends_on_its_draining_replica(pair, monkeypatch):
    home, other = pair
    monkeypatch.setattr(respond, "KEEP_ALIVE_SECONDS", 0.05)

    def drain_both():
        other.service.is_draining = home.service.is_draining = True
        wait_for(lambda: router.metric(MIGRATIONS, cause="drain", outcome="not_moved"))
        home.engine.script, rest = SCRIPT, dataclasses.replace(home.engine.requests[0], output=tuple(b"abc"))
        on_loop(home, lambda: home.engine.submit([rest]))

    with front(home, other) as router:
        assert around(router, drain_both) == ("abcdef", "[DONE]") and router.metric(MIGRATIONS) == 1


def test_an_unseeded_stream_keeps_its_tokens(pair):
    home, other = pair
    with front(home, other) as router:
        assert around(router, lambda: crash(home)) == ("abcdef", "[DONE]")
    (first,), (second,) = home.engine.requests, other.engine.requests
    assert (second.prompt, second.output) == (first.prompt, tuple(b"abc"))


@pytest.mark.parametrize("stream", [True, False])
def test_a_request_that_has_killed_two_replicas_is_not_offered_to_a_third(pair, stream):
    first, spared = pair

    def kill():
        wait_for(lambda: first.engine.requests)
        crash(first)

    with MockReplica(Exchange.die) as second, front(first, second, spared) as router:
        if stream:
            text, error = around(router, kill)
            assert text == "abc"
        else:  # a client that would try again by itself
            client = openai.OpenAI(
                base_url=router.url + "/v1",
                api_key="-",
                default_headers={"x-session-affinity": router.headers["x-session-affinity"]},
            )
            with ThreadPoolExecutor() as threads, pytest.raises(openai.InternalServerError) as raised:
                threads.submit(kill)
                client.chat.completions.create(model="tiny", messages=HI["messages"])
            error = raised.value.message
        assert "not offered to a third" in error and router.metric("ascua:router_barred_requests_total") == 1
        assert (len(first.engine.requests), len(second.seen), len(spared.engine.requests)) == (1, 1, 0)


def test_a_replica_that_was_shut_down_was_not_killed(pair):
    first, third = pair
    with MockReplica(Exchange.die) as second, front(first, second, third) as router:
        assert around(router, lambda: crash(first, "the server shut down")) == ("abcdef", "[DONE]")


def test_a_reply_that_is_not_streamed_begins_again_elsewhere(pair):
    home, other = pair
    with front(home, other) as router, ThreadPoolExecutor() as threads:
        answer = threads.submit(router.post, CHAT, json=HI | {"stream": False})
        wait_for(lambda: home.engine.requests)
        crash(home)
        reply = answer.result().json()
    assert (reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]) == ("abcdef", 7)
