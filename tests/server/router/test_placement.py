"""Where a request goes, without any sockets."""

import asyncio
import contextlib
import json
import subprocess
import sys
import tracemalloc
from collections import Counter
from dataclasses import dataclass

import pytest

from ascua.server.http.session import HEADERS, session_key
from ascua.server.router.affinity import AT_ONCE_BYTES, IN_TURN_BYTES, AffinityReader
from ascua.server.router.placement import PROMPT_SLACK, SESSION_SLACK, Affinity, choose
from ascua.server.router.prompt_start import read_affinity

SESSIONS = [Affinity.of(b"session %d" % index, SESSION_SLACK) for index in range(2000)]
SYSTEM = {"role": "system", "content": "You are a helpful assistant. " * 500}


@dataclass
class Replica:
    address: str
    load: int = 0


def replicas(count):
    return [Replica(f"10.0.0.{index}:8000") for index in range(count)]


def homes(replicas, affinities=SESSIONS):
    return [choose(replicas, affinity).address for affinity in affinities]


def affinity(fields, headers=None):
    body = fields if isinstance(fields, bytes) else json.dumps(fields).encode()
    with contextlib.closing(AffinityReader()) as reader:
        return asyncio.run(reader.read(headers or {}, body))


def user(content):
    return {"role": "user", "content": content}


def test_the_session_is_the_first_of_its_headers_then_the_field():
    assert HEADERS == ("x-session-affinity", "x-session-id", "x-claude-code-session-id", "session_id")
    headers = {name: name for name in reversed(HEADERS)}
    for name in HEADERS:
        assert session_key(headers, {"prompt_cache_key": "field"}) == name.encode()
        headers[name] = ""
    assert session_key(headers, {"prompt_cache_key": "field"}) == b"field"
    assert [session_key({}, {"prompt_cache_key": value}) for value in (None, "", 5, ["x"])] == [None] * 4
    assert session_key({}, {"prompt_cache_key": "\ud800"})


def test_a_session_is_the_same_in_a_header_and_at_the_end_of_a_long_body():
    in_header = affinity({}, {"session_id": "café".encode().decode("latin-1")})
    assert affinity({"messages": [user("x" * 1000)] * 100, "prompt_cache_key": "café"}) == in_header


def test_sessions_spread_evenly_whatever_the_order_of_the_list():
    assert homes(replicas(4)) == homes(replicas(4)[::-1])
    assert all(430 < count < 570 for count in Counter(homes(replicas(4))).values())


def test_the_hash_is_fixed_so_that_routers_of_different_versions_agree():
    assert "".join(home[7] for home in homes(replicas(4), SESSIONS[:20])) == "30333112231220332001"


def test_adding_or_losing_a_replica_moves_only_its_share():
    moved = [new for old, new in zip(homes(replicas(4)), homes(replicas(5)), strict=True) if old != new]
    assert set(moved) == {"10.0.0.4:8000"} and 340 < len(moved) < 460


def test_only_a_clearly_overloaded_replica_spills_and_to_where_its_loss_would():
    pool = replicas(3)
    pool[0].load = SESSION_SLACK
    assert homes(pool) == homes(replicas(3))
    pool[0].load += 1
    assert homes(pool) == homes(pool[1:])


def test_an_empty_newcomer_does_not_draw_everyones_sessions():
    pool = replicas(8)
    for replica in pool[1:]:
        replica.load = 200
    assert homes(pool) == homes(replicas(8))


def test_a_shared_system_prompt_does_not_pin_traffic():
    conversations = [affinity({"messages": [SYSTEM, user(f"Question {index}")]}) for index in range(90)]
    counts = Counter(homes(replicas(3), conversations))
    assert len(counts) == 3 and min(counts.values()) >= 20


def test_prompts_that_begin_alike_stay_together_until_load_spreads_them():
    pool, alike = replicas(3), {affinity({"prompt": f"{SYSTEM['content']} {index}"}) for index in range(3)}
    (shared,) = alike
    for count in range(1, 91):
        choose(pool, shared).load += 1
        assert (max(replica.load for replica in pool) == count) == (count <= PROMPT_SLACK + 1)
    assert min(replica.load for replica in pool) >= 15


REPLY = {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}
GREETING = {"role": "assistant", "content": "How can I help?"}


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (lambda q: {"messages": [SYSTEM, user(q)]}, lambda q: {"messages": [SYSTEM, *[user(q), REPLY] * 50]}),
        (lambda q: {"messages": [GREETING, user(q)]}, lambda q: {"messages": [GREETING, user(q), REPLY, user("?")]}),
        (
            lambda q: {"system": "Be brief", "messages": [user([{"type": "text", "text": q, "cache_control": {}}])]},
            lambda q: {"system": [{"type": "text", "text": "Be brief"}], "messages": [user(q), REPLY]},
        ),
        (
            lambda q: {"input": [user("AGENTS.md"), user(q)]},
            lambda q: {"input": [user("AGENTS.md"), user(q), {"type": "function_call"}, user("?")]},
        ),
        (
            lambda q: {"messages": [user([{"type": "image_url", "image_url": {"url": q}}])]},
            lambda q: {"messages": [user([{"type": "image_url", "image_url": {"url": q}}]), REPLY, user("?")]},
        ),
        (
            lambda q: {"messages": [user([{"text": "What?"}, {"source": {"data": q}, "cache_control": {}}])]},
            lambda q: {"messages": [user([{"text": "What?"}, {"source": {"data": q}}]), REPLY, user("?")]},
        ),
        (
            lambda q: {"messages": [user("What?")], "image": q},
            lambda q: {"messages": [user("What?"), REPLY], "image": q},
        ),
        (lambda q: {"input": q}, lambda q: {"input": [user(q), REPLY]}),
        (lambda q: {"prompt": [ord(q)] * 1000}, lambda q: {"prompt": [ord(q)] * 2000}),
    ],
    ids=[
        "chat",
        "greeting",
        "messages",
        "responses",
        "image",
        "messages-image",
        "run-image",
        "responses-text",
        "token-ids",
    ],
)
def test_the_turns_of_one_conversation_belong_together(first, later):
    assert affinity(first("a")) == affinity(later("a")) != affinity(later("b"))


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"{}", b'{"messages": 3}', b'{"input": "\xff"}', b'{"input": "\\ud800"}', b'{"a":' * 100_000],
    ids=range(8),
)
def test_a_body_without_a_readable_prompt_goes_to_the_least_loaded(body):
    assert choose([Replica("a:1", 2), Replica("b:1", 1), Replica("c:1", 3)], affinity(body)).address == "b:1"
    assert affinity(body) is None


def test_a_large_body_is_skipped_over_and_not_built():
    many = b"[" + b"{}," * 300_000 + b"{}]"
    body = b'{"messages": %s, "prompt": %s, "tools": %s}' % (many, many, many)
    tracemalloc.start()
    try:
        assert read_affinity(body)
        assert tracemalloc.get_traced_memory()[1] < len(many)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("size", [AT_ONCE_BYTES, IN_TURN_BYTES])
def test_a_conversation_stays_where_it_is_as_it_grows(size):
    assert affinity({"messages": [user("a"), REPLY, user("x" * size)]}) == affinity({"messages": [user("a")]})


def test_large_bodies_share_a_process(monkeypatch):
    started, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *command, **how: started.append(1) or start(*command, **how))
    bodies = [json.dumps({"prompt": letter * IN_TURN_BYTES}).encode() for letter in "abc"]
    with contextlib.closing(AffinityReader()) as reader:
        assert [asyncio.run(reader.read({}, body)) for body in bodies] == [*map(read_affinity, bodies)]
    assert len(started) == 1


def test_a_body_whose_process_fails_is_placed_by_load(monkeypatch, caplog):
    monkeypatch.setattr(sys, "executable", "false")
    assert affinity({"prompt": "x" * IN_TURN_BYTES}) is None and "by load alone" in caplog.text
