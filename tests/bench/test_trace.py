import asyncio
import json
import random
import statistics
import types

import pytest

from ascua.bench.load import replay, trace
from ascua.bench.load.reply import Reply
from ascua.bench.load.trace import count_reusable, read_trace, scale_trace
from ascua.bench.load.traffic import Scale
from ascua.cli import parse_arguments
from support.published import DATA
from support.scripted import scripted_server
from support.traces import arrival, conversation, turn, write_trace

SUB_AGENT = {"t": 30, "type": "subagent", "requests": [turn(0, 128, [7, 8], api_time=1), turn(4, 200, [7, 8, 9])]}
FIRST, SECOND = turn(0, 200, [1, 2, 3], api_time=2), turn(12, 330, [1, 2, 3, 4, 5], api_time=3, think_time=9)
AGENTS = [
    conversation(FIRST, SECOND, SUB_AGENT, turn(100, 260, [1, 2, 6, 4])),
    conversation(turn(5, 200, [1, 2, 3], think_time=0)),
]
CHATS = [arrival(7000, 1100, [0, 1, 2]), arrival(5000, 600, [0, 3]), arrival(5250, 1024, [0, 1])]


@pytest.fixture
def read(tmp_path):
    return lambda records: read_trace(write_trace(tmp_path, records))


def test_conversations_have_sessions_pauses_and_ids_of_their_own(read):
    requests = read(AGENTS)
    assert [(each.after, each.pause) for each in requests] == [(None, 0), (0, 9), (1, 15), (2, 3), (1, 85), (None, 5)]
    sessions = [each.session for each in requests]
    assert list(map(sessions.index, sessions)) == [0, 0, 2, 2, 0, 5]
    assert list(count_reusable(requests)) == [0, 192, 0, 128, 128, 0]
    assert list(count_reusable(read([each | {"hash_id_scope": "global"} for each in AGENTS])))[-1] == 192


def test_arrivals_are_timed_from_the_first_and_share_ids(read):
    requests = read(CHATS)
    assert [(each.session, each.after, each.pause) for each in requests] == [(None, None, at) for at in (2, 0, 0.25)]
    assert list(count_reusable(requests)) == [0, 512, 1024]


def count_shared(one, other):
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def summary(requests):
    return [vars(each) | {"prefixes": each.prefixes.tolist()} for each in requests]


def test_other_spellings_read_the_same(read, tmp_path):
    clean = summary(read([conversation(turn(0, 330, [1, 2, 3, 7, 8]))]))
    runs = conversation({"t": "0", "in": 330.0, "out": 4, "hash_runs": [[1, 3], [7, 2]], "think_time": None})
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (path := tmp_path / "saved").write_text(f"\r\n {json.dumps(runs)}\r\n\r\n", encoding)
        assert summary(read_trace(path)) == clean


def test_scaling_and_limits(read):
    requests = scale_trace(read(AGENTS), time=2, length=0.5, max_pause=7, context=120)
    assert [each.pause for each in requests] == [0, 7, 7, 6, 7, 10]
    assert [each.input_tokens for each in requests] == [100, 118, 64, 100, 118, 100]
    assert {each.output_tokens for each in requests} == {2}
    assert list(count_reusable(requests)) == [0, 96, 0, 64, 64, 0]
    requests = scale_trace(
        read([arrival(0, 10, [1], 500), arrival(0, 500, [1], 500), arrival(0, 0, [], 0)]), context=100
    )
    assert [(each.input_tokens, each.output_tokens) for each in requests] == [(10, 90), (50, 50), (1, 1)]


@pytest.mark.parametrize("length", [1, 0.3, 0.004])
def test_texts_share_what_the_trace_shares(read, length):
    rng, chains = random.Random(0), [[]]
    for _ in range(40):  # ids also repeat after different beginnings
        chains.append(rng.choice(chains)[: rng.randrange(30)] + rng.choices(range(5), k=rng.randrange(4, 20)))
    records = [arrival(0, 512 * len(ids), ids, rng.randrange(400)) for ids in chains[1:]]
    requests = scale_trace(read(records), length=length, context=round(9000 * length))
    texts = [replay.prompt_of(each, Scale(1, 0), 1).split() for each in requests]
    assert list(map(len, texts)) == [each.input_tokens for each in requests]
    for place, reusable in enumerate(count_reusable(requests)):
        shared = max((count_shared(texts[place], other) for other in texts[:place]), default=0)
        assert -1 <= shared - reusable <= 3  # words may be alike by chance
    assert replay.prompt_of(requests[0], Scale(1, 0), 2).split()[:4] != texts[0][:4]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"timestamp": 1, "input_le', "not one whole JSON object"),
        ([1], 'it needs "timestamp"'),
        ({"timestamp": 1}, "missing required field `input_length`"),
        (arrival(-1, 10, [1]), r">= 0.* at `\$.timestamp`"),
        (arrival("inf", 10, [1]), "timestamp"),
        (arrival(0, 10**9, [1]), "<= 16777216"),
        (arrival(0, 64, [1, 2, 3, 4]), "64 tokens are 0.125 blocks of 512, but it has 4 ids"),
        (conversation(FIRST, {"t": 3, "in": 5}), 'the request at t=3: it needs "in", "out"'),
        (conversation(FIRST, FIRST | {"in": "many"}), r"requests\[1\].in"),
        (conversation({"t": 0, "in": 64, "out": 1, "hash_runs": [[1, 2**24]] * 999}), "but it has 16760438784 ids"),
        (conversation(FIRST) | {"block_size": 0}, "block_size"),
        ('{"requests":[' * 9999, "recursion|whole JSON"),
    ],
    ids=range(12),
)
def test_a_bad_line_is_named(read, line, message):
    with pytest.raises(ValueError, match=f"trace.jsonl, line 3: .*({message})"):
        read([CHATS[0], "", line])


@pytest.mark.parametrize(("limit", "most"), [("MOST_REQUESTS", 2), ("MOST_BLOCKS", 6)])
def test_a_trace_has_limits(read, monkeypatch, limit, most):
    with pytest.raises(ValueError, match="has no requests"):
        read([conversation()])
    monkeypatch.setattr(trace, limit, most)
    with pytest.raises(ValueError, match="line 3: a trace may have"):
        read(CHATS)


@pytest.mark.skipif(not (DATA / "traces").is_dir(), reason="ASCUA_TEST_DATA does not hold traces/")
def test_the_published_traces():
    agents = read_trace(DATA / "traces/claude-code-sessions.jsonl")
    sessions = {each.session for each in agents if each.after is None}
    main = [each for each in agents if each.session in sessions]
    assert (len(sessions), len(main), len({each.session for each in agents})) == (46, 3211, 46 + 12)
    assert statistics.median(each.input_tokens for each in main) == 98_719
    assert round(sum(count_reusable(main)) / sum(each.input_tokens for each in main), 3) == 0.966
    chats = read_trace(DATA / "traces/mooncake-conversation-400.jsonl")
    assert (len(chats), round(chats[-1].pause)) == (400, 141)


def sent_at(monkeypatch, requests, clients=9, seconds=1000):
    """When each was sent and in which session, on a clock that jumps. Every reply takes a second."""
    loop, now, sent = asyncio.new_event_loop(), [0.0], []

    def jump(seconds):
        now[0] += seconds
        return []

    async def ask(http, server, turns, tokens, session):
        sent.append((now[0], session))
        await asyncio.sleep(1)
        return Reply(0)

    loop.time, loop._selector.select = lambda: now[0], jump
    monkeypatch.setattr(replay, "time", types.SimpleNamespace(monotonic=loop.time))
    monkeypatch.setattr(replay, "ask", ask)
    server = types.SimpleNamespace(connect=asyncio.Lock)
    loop.run_until_complete(replay.replay(server, Scale(1, 0), requests, clients, seconds, 0))
    loop.close()
    return [at for at, _ in sent], [session for _, session in sent]


def test_a_pause_runs_from_the_end_of_the_reply(read, monkeypatch):
    times, sessions = sent_at(monkeypatch, read(AGENTS))
    assert times == [0, 5, 10, 26, 30, 96] and list(map(sessions.index, sessions)) == [0, 1, 0, 3, 3, 0]
    assert sent_at(monkeypatch, read(AGENTS), clients=1)[0] == [0, 10, 26, 30, 96, 97]
    assert sent_at(monkeypatch, read(AGENTS), clients=1, seconds=28)[0] == [0, 10, 26, 27]


def test_arrivals_wait_for_no_reply(read, monkeypatch):
    assert sent_at(monkeypatch, read(CHATS)) == ([0, 0.25, 2], [None] * 3)


def run_bench(*words):
    arguments = parse_arguments(["bench", *map(str, words)])
    arguments.run(arguments)


def test_the_command_replays_a_trace(tiny_model, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("ASCUA_TRACE", str(write_trace(tmp_path, AGENTS)))
    flags = f"--time-scale 20 --max-pause 0 --length-scale 2 --clip-tokens 600 --duration 90 --out {tmp_path}"
    with scripted_server(tiny_model, script=list(b"abcdefgh" * 4)) as server:
        run_bench(server.url, *flags.split())
    (level,) = json.loads((tmp_path / "trace.json").read_text())["levels"]
    assert (level["concurrency"], level["requests"], level["output_tokens"]) == (2, 5, 40)  # one was due too late
    first, second, *others = requests = server.engine.requests[-5:]
    assert sorted(len(each.prompt) for each in requests) == pytest.approx([256, 400, 400, 520, 592], abs=2)
    assert 360 < count_shared(first.prompt, second.prompt) <= 384
    assert first.session == second.session and len({each.session for each in others}) == 2
    assert 384 + 256 + 256 < level["best_cached_tokens"] < 1000
    best = level["best_cached_tokens"] / level["prompt_tokens"]
    assert f"hit rate was 0.0%; a cache without limit could serve {best:.1%}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--trace x --requests 4 --traffic fixed", "--traffic, --requests would do nothing with --trace"),
        ("--time-scale 1", "--time-scale would do nothing without --trace"),
        ("--trace x --length-scale nan", "must be a number from 0.0001 to 100"),
    ],
)
def test_flags_that_cannot_work_are_refused(capsys, flags, message):
    with pytest.raises((ValueError, SystemExit)) as caught:
        run_bench("ftp://127.0.0.1", *flags.split())
    assert message in str(caught.value) + capsys.readouterr().err
