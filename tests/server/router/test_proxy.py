"""What crosses the router, and what happens when a replica or a client fails."""

import contextlib
import gzip
import json
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from ascua.server.http import auth
from ascua.server.http.errors import ApiError
from ascua.server.router import downstream, pool, replica, sources, upstream
from ascua.server.router.events import WholeEvents
from support.live import wait_for
from support.routing import Exchange, MockReplica, address, routing, sessions_of

CHAT, WORKERS = "/v1/chat/completions", "/client/v4/accounts/a1/ai"
EVENT = b'data: {"n": 1}\n\n'


@pytest.fixture
def pair():
    """A router, two replicas, and the headers of a session whose home is the first."""
    with MockReplica() as home, MockReplica() as other, routing(home, other) as router:
        router.headers.update(next(sessions_of(home, [home, other])))
        yield router, home, other


def attempts(router, server, outcome):
    return router.metric("ascua:router_attempts_total", replica=address(server), outcome=outcome)


def wait_for_probes(server, count=2):
    target = server.probes + count
    wait_for(lambda: server.probes >= target)


def raw(router, target, *headers, method=b"POST"):
    with socket.create_connection((router.base_url.host, router.base_url.port)) as connection:
        lines = [b"%s %s HTTP/1.1" % (method, target), b"Host: front", b"Connection: close", *headers, b"", b""]
        connection.sendall(b"\r\n".join(lines))
        return connection.makefile("rb").read()


def test_a_request_arrives_unchanged(pair):
    router, home, _ = pair
    session = b"X-Session-Affinity: " + router.headers["x-session-affinity"].encode()
    target = b"/not/../yet//@cf%2Fa/b%0A%zz?queueRequest=true&x=%2f+%41&x"
    hops = [b"Connection: X-Hop", b"X-Hop: 1", b"TE: trailers", b"Keep-Alive: 5", b"Proxy-Authorization: p"]
    assert raw(router, target, session, b"Authorization: Bearer k", *hops, method=b"DELETE").startswith(b"HTTP/1.1 200")
    (seen,) = home.seen
    assert (seen.method, seen.target) == ("DELETE", target.decode())
    assert seen.headers.keys() - {"content-length"} == {"host", "authorization", "x-session-affinity", "x-request-id"}
    assert (seen.headers["host"], seen.headers["authorization"]) == ("front", "Bearer k")

    body = random.Random(0).randbytes(3 * 2**20)
    router.post("/v1/files", content=iter([body[:5], body[5:]]))
    assert home.seen[1].body == body and "transfer-encoding" not in home.seen[1].headers


def test_a_reply_arrives_unchanged_and_names_its_replica(pair):
    router, home, _ = pair
    headers = {"x-ascua-rank": "3", "content-encoding": "gzip", "location": "/elsewhere", "set-cookie": "a=b"}
    hops = {"connection": "x-hop", "x-hop": "1", "keep-alive": "5"}
    home.act = lambda exchange: exchange.whole(307, gzip.compress(b"moved"), **headers, **hops)
    for method, body in [("POST", b"moved"), ("HEAD", b"")]:
        router.cookies.clear()
        response = router.request(method, CHAT)
        assert (response.status_code, response.content) == (307, body)
        assert (headers | {"x-ascua-replica": address(home)}).items() <= dict(response.headers).items()
        assert not hops.keys() & response.headers.keys() and len(response.headers.get_list("date")) == 1
    assert len(home.seen) == 2 and "cookie" not in home.seen[1].headers


def test_odd_input_is_passed_on_or_refused():
    with MockReplica() as server, routing(server) as router:
        for value in [b"\xff\x01a", b"\xfe\x01a", "café".encode()]:
            assert raw(router, CHAT.encode(), b"x-session-affinity: " + value).startswith(b"HTTP/1.1 200")
        arrived = [seen.headers["x-session-affinity"].encode("latin-1") for seen in server.seen]
        assert arrived == [b"%FF%01a", b"%FE%01a", "café".encode()]
        assert router.post(CHAT, content=b"{not json").is_success and server.seen[-1].body == b"{not json"
        assert b"must be a path" in raw(router, server.url.encode() + b"/v1/models")
        assert len(server.seen) == 4


def test_keys_and_body_limits_are_the_servers(monkeypatch):
    monkeypatch.setattr(auth, "MAX_BODY_BYTES", 100)
    with MockReplica() as server, routing(server, keys=["a2:secret"]) as router:
        assert [router.get(path).status_code for path in ("/health", "/ready", "/metrics")] == [200] * 3
        assert router.post(CHAT).status_code == 401
        router.headers["authorization"] = "Bearer secret"
        assert router.post(WORKERS + "/run/m").json()["errors"][0]["code"] == 10000
        assert router.post(CHAT, content=b"x" * 101).status_code == 413
        assert not server.seen
        assert router.post(CHAT).is_success and server.seen[0].headers["authorization"] == "Bearer secret"


@pytest.mark.parametrize("kind", ["text/event-stream", "application/jsonl"])
def test_each_piece_is_sent_before_the_next_exists(pair, kind):
    router, home, _ = pair
    taken = threading.Semaphore(0)

    def act(exchange):
        exchange.stream(kind=kind)
        for _ in range(3):
            exchange.chunks(EVENT)
            taken.acquire()
        exchange.chunks(b"unfinished", b"")

    home.act, received = act, b""
    with router.stream("POST", CHAT) as response:
        for chunk in response.iter_bytes():
            received += chunk
            taken.release()
    assert received == EVENT * 3 + b"unfinished"


def test_events_are_whole_however_they_are_split():
    stream, seeded = b"data: a\n\n: b\r\n\r\nevent: c\ndata: d\n\n" * 100, random.Random(0)
    events, sent, at = WholeEvents(), b"", 0
    while at < len(stream):
        sent += events.add(stream[at : (at := at + seeded.randint(1, 20))])
        assert not sent or sent.endswith((b"\n\n", b"\r\n\r\n"))
        assert b"\n\n" not in events.rest and b"\r\n\r\n" not in events.rest
    assert sent == stream


def test_a_client_that_stops_reading_holds_the_replica_back_and_is_dropped(pair, monkeypatch):
    monkeypatch.setattr(downstream, "SEND_SECONDS", 0.2)
    router, home, other = pair
    written = []

    def act(exchange):
        exchange.stream()
        for _ in range(2000):
            exchange.chunks(b"data: " + b"x" * 2**16 + b"\n\n")
            written.append(1)

    home.act = other.act = act
    with router.begin(CHAT):
        wait_for(lambda: router.metric("ascua:router_attempts_total", outcome="client_left"))
    assert len(written) < 1000


FAILED = ApiError(503, "It died.")
FAILURES = {
    "429": (lambda exchange: exchange.whole(429), "busy"),
    "503": (lambda exchange: exchange.whole(503), "failed"),
    "no head": (Exchange.die, "failed"),
    "only a head": (lambda exchange: (exchange.stream(), exchange.die()), "failed"),
    "half an event": (lambda exchange: (exchange.stream(EVENT[:9]), exchange.die()), "failed"),
    "half a reply": (lambda exchange: (exchange.whole(body=b"{", **{"content-length": 9}), exchange.die()), "failed"),
    "half a long reply": (lambda exchange: (exchange.stream(b"{", kind="application/json"), exchange.die()), "failed"),
    "a failed response": (lambda exchange: exchange.stream(FAILED.event("/v1/responses"), b""), "failed"),
    "an error first": (lambda exchange: exchange.stream(b'data: {"error": {}}\n\n', b""), "failed"),
}


@pytest.mark.parametrize(("act", "outcome"), FAILURES.values(), ids=FAILURES)
def test_the_next_replica_takes_over_while_nothing_has_been_sent(pair, act, outcome):
    router, home, other = pair
    home.act, other.act = act, lambda exchange: exchange.stream(EVENT, b"")
    response = router.post(CHAT, content=b"body")
    assert (response.content, response.headers["x-ascua-replica"]) == (EVENT, address(other))
    assert [seen.body for seen in home.seen + other.seen] == [b"body", b"body"]
    assert attempts(router, home, outcome) == attempts(router, other, "answered") == 1


def test_a_prompt_that_is_too_long_for_a_responses_stream_is_not_tried_again(pair):
    router, home, other = pair
    event = ApiError(400, "Too long.", code="context_length_exceeded").event("/v1/responses")
    home.act = lambda exchange: exchange.stream(event, b"")
    assert router.post("/v1/responses").content == event and not other.seen


@pytest.mark.parametrize(
    ("next_one", "ending"),
    [
        (lambda exchange: exchange.stream(EVENT, b""), EVENT),
        (lambda exchange: exchange.stream(FAILED.event(CHAT), b""), FAILED.event(CHAT)),
        (lambda exchange: exchange.whole(400, b"{}"), b"no replica could answer it"),
        (lambda exchange: exchange.whole(429, b"{}"), b"no replica could answer it"),
    ],
    ids=["answers", "fails", "400", "429"],
)
def test_a_stream_that_had_only_a_comment_moves_when_its_replica_dies(pair, next_one, ending):
    router, home, other = pair
    taken, comment = threading.Event(), b": keep-alive\n\n"
    home.act, other.act = lambda exchange: (exchange.stream(comment), taken.wait(), exchange.die()), next_one
    with router.stream("POST", CHAT) as response:
        chunks = response.iter_bytes()
        assert next(chunks) == comment
        taken.set()
        rest = b"".join(chunks)
    assert ending in rest and rest.startswith(b"data: ") and rest.count(b"\n\n") == 1


@pytest.mark.parametrize("status", [400, 500])
def test_other_errors_are_not_tried_again(pair, status):
    router, home, other = pair
    home.act = lambda exchange: exchange.whole(status)
    assert router.post(CHAT).status_code == status and not other.seen


def test_every_replica_may_say_that_it_is_busy_but_only_three_may_fail():
    def busy(exchange):
        exchange.whole(429, b"full", **{"retry-after": "7"})

    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(MockReplica(busy)) for _ in range(4)]
        router = stack.enter_context(routing(*servers))
        response = router.post(CHAT)
        assert (response.status_code, response.text, response.headers["retry-after"]) == (429, "full", "7")
        assert [len(server.seen) for server in servers] == [1] * 4
        for server in servers:
            server.act = lambda exchange: exchange.whole(503)
        assert router.post(WORKERS + "/run/m").status_code == 503
        assert sorted(len(server.seen) for server in servers) == [1, 2, 2, 2]


def test_a_stream_without_notes_ends_with_an_error_in_its_dialect(pair, caplog):
    router, home, other = pair
    begun = threading.Semaphore(0)
    home.act = lambda exchange: (exchange.stream(EVENT + EVENT[:9]), begun.acquire(), exchange.die())

    def last_event(path):
        with router.stream("POST", path + "?private") as response:
            chunks = response.iter_bytes()
            assert next(chunks) == EVENT
            begun.release()
            *name, data = b"".join(chunks).decode().removesuffix("\n\n").split("\n")
        return name, json.loads(data.removeprefix("data: "))

    message = "The request was cut short: its replica was lost."
    for path in (CHAT, WORKERS + "/run/m"):
        name, data = last_event(path)
        assert not name and data["error"]["message"] == message
    error = {"type": "error", "error": {"type": "api_error", "message": message}}
    assert last_event("/v1/messages") == (["event: error"], error)
    name, data = last_event(WORKERS + "/v1/responses")
    assert name == ["event: response.failed"] and data["response"]["error"]["message"] == message
    with openai.OpenAI(base_url=router.url + "/v1", api_key="-") as client:
        session = {"x-session-affinity": router.headers["x-session-affinity"]}
        events = client.responses.create(model="m", input="hi", stream=True, extra_headers=session)
        next(events)
        begun.release()
        with pytest.raises(openai.APIError, match="replica was lost"):
            next(events)
    assert not other.seen and attempts(router, home, "cut_short") == 5
    assert "private" not in caplog.text


def test_a_plain_body_that_breaks_off_is_not_passed_as_complete(pair):
    router, home, _ = pair
    begun = threading.Event()
    home.act = lambda exchange: (exchange.stream(b"line\n", kind="application/jsonl"), begun.wait(), exchange.die())
    with router.stream("GET", "/v1/files/1/content") as response, pytest.raises(httpx.RemoteProtocolError):
        begun.set()
        response.read()


def test_a_frozen_replica_loses_its_requests_but_a_slow_one_does_not(pair, monkeypatch):
    router, home, other = pair
    released = threading.Event()
    home.act = lambda exchange: (released.wait(), exchange.whole())
    monkeypatch.setattr(replica, "FROZEN_SECONDS", 0.01)

    async def probe_only_home(self, http, headers, probe=replica.Replica.probe):
        if self.address == address(home):  # on a busy machine, the other might miss a short deadline too
            await probe(self, http, headers)

    monkeypatch.setattr(replica.Replica, "probe", probe_only_home)
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(router.post, CHAT)
        wait_for(lambda: home.seen)
        wait_for_probes(home, 3)
        released.set()
        assert slow.result().headers["x-ascua-replica"] == address(home)

        released.clear()
        unanswered = threads.submit(router.post, CHAT)
        wait_for(lambda: len(home.seen) == 2)
        home.act = lambda exchange: (exchange.stream(EVENT), released.wait())
        with router.stream("POST", CHAT) as stream:
            monkeypatch.setattr(replica, "PROBE_SECONDS", 0.1)
            wait_for_probes(home)
            home.thawed.clear()
            assert b"its replica was lost" in stream.read()
        assert unanswered.result().headers["x-ascua-replica"] == address(other)
    released.set()


def test_a_replica_that_answers_only_probes_has_a_deadline_too(monkeypatch):
    monkeypatch.setattr(upstream, "QUIET_SECONDS", 0.2)
    with MockReplica(lambda exchange: exchange.rfile.read()) as server, routing(server) as router:
        wait_for(lambda: router.post(CHAT).status_code == 503 and attempts(router, server, "failed"))


def test_readiness_is_followed(pair):
    router, home, other = pair
    home.is_ready = False
    wait_for_probes(home)
    assert router.post(CHAT).headers["x-ascua-replica"] == address(other) and not home.seen
    other.is_ready = False
    wait_for_probes(other)
    assert [router.get(path).status_code for path in ("/health", "/ready", "/v1/models")] == [200, 503, 503]
    assert router.post(CHAT).json()["error"]["message"] == "No replica is ready."
    home.is_ready = other.is_ready = True
    wait_for(lambda: router.metric("ascua:router_replica_ready") == 2)
    assert router.post(CHAT).headers["x-ascua-replica"] == address(home)


def test_a_replica_that_has_gone_since_its_last_probe_is_skipped(monkeypatch):
    monkeypatch.setattr(pool, "PROBE_EVERY_SECONDS", 60)
    monkeypatch.setattr(Exchange, "protocol_version", "HTTP/1.0")  # so no connection outlives the port
    with MockReplica() as gone, MockReplica() as other, routing(gone, other) as router:
        gone.server_close()
        assert router.post(CHAT, headers=next(sessions_of(gone, [gone, other]))).is_success
        assert attempts(router, gone, "unreachable") == 1


def test_load_that_others_put_on_a_replica_spills_its_sessions(pair):
    router, home, other = pair
    line = 'vllm:num_requests_{}{{engine="{}",model_name="a b"}} {}.0\n'.format
    home.metrics = line("running", 0, 4) + line("running", 1, 4) + line("waiting", 0, 5)
    wait_for(lambda: router.metric("ascua:router_replica_load") == 4 + 4 + 2 * 5)
    assert router.post(CHAT).headers["x-ascua-replica"] == address(other)
    home.metrics = line("running", 0, 4)
    wait_for_probes(home)
    assert router.post(CHAT).headers["x-ascua-replica"] == address(home)


def test_a_burst_is_spread_before_any_replica_reports_it(pair):
    router, home, other = pair
    home.act = other.act = lambda exchange: exchange.rfile.read()
    with contextlib.ExitStack() as stack:
        for count in range(1, 9):
            stack.enter_context(router.begin(CHAT, prompt="the same"))
            wait_for(lambda count=count: len(home.seen + other.seen) == count)
        assert sorted([len(home.seen), len(other.seen)]) == [2, 6]
    wait_for(lambda: router.metric("ascua:router_open_requests") == 0)


def test_a_dns_name_is_followed(monkeypatch):
    hosts, failures, released = ["127.0.0.1"], [], threading.Event()

    async def look_up(name):
        if not hosts:
            failures.append(name)
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure")
        return hosts

    monkeypatch.setattr(sources, "look_up", look_up)
    with (
        MockReplica(lambda exchange: (exchange.stream(EVENT), released.wait(), exchange.chunks(EVENT, b""))) as old,
        MockReplica(host="127.0.0.2", port=old.server_port) as new,
        routing(f"dns+http://replicas.test:{old.server_port}") as router,
    ):
        with router.stream("POST", CHAT) as stream:
            hosts[:] = ["127.0.0.2"]
            wait_for(lambda: router.metric("ascua:router_replica_ready", replica=address(new)))
            for headers, _ in zip(sessions_of(old, [old, new]), range(3), strict=False):
                assert router.post(CHAT, headers=headers).headers["x-ascua-replica"] == address(new)
            released.set()
            assert stream.read() == EVENT * 2
        wait_for(lambda: address(old) not in router.get("/metrics").text)
        hosts.clear()
        wait_for(lambda: len(failures) > 1)
        assert router.post(CHAT).is_success


def test_a_real_name_is_looked_up():
    with MockReplica() as server, routing(f"dns+http://localhost:{server.server_port}") as router:
        assert router.post(CHAT).headers["x-ascua-replica"] == address(server)
