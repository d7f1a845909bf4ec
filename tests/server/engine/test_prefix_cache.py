"""What is shared, with whom, for how long and on which rank. Pages here hold four tokens."""

import itertools

import pytest

from ascua.server.engine.messages import Request
from ascua.server.engine.scheduler.sessions import HOLD_SECONDS
from support.fake_device import assert_idle, drain, expected, make_core

IDS = itertools.count()


def request(prompt, max_tokens=1, **settings):
    return Request(id=next(IDS), prompt=prompt, max_tokens=max_tokens, **settings)


def cached_tokens(core, *requests):
    core.scheduler.submit(*requests)
    outputs = drain(core)
    own = [[output for output in outputs if output.id == each.id] for each in requests]
    assert [[output.token for output in each] for each in own] == list(map(expected, requests))
    return [each[0].cached_tokens for each in own]


def test_a_follow_up_reuses_the_prompt_and_the_reply():
    core, first = make_core(), request([*range(10)], 12)
    assert cached_tokens(core, first) == [0]
    assert cached_tokens(core, request([*first.prompt, *expected(first), 1, 2])) == [20]
    assert cached_tokens(core, request([*range(8)])) == [4]  # its last token is needed for its logits
    assert cached_tokens(core, request([1, 1, 2, 3, *range(4, 10)])) == [0]


def test_requests_that_arrive_together_compute_a_prefix_once():
    core = make_core()
    assert cached_tokens(core, *(request([7] * 41, 5) for _ in range(4))) == [0, 40, 40, 40]
    assert_idle(core)


def test_scopes_scoring_and_the_switch_share_nothing():
    core, prompt = make_core(), [3] * 9
    settings = [{"scope": b"a"}, {"scope": b"b"}, {"scope": b"a", "score_prompt": True}, {"scope": b"a"}]
    assert [cached_tokens(core, request(prompt, **each)) for each in settings] == [[0], [0], [0], [8]]
    assert cached_tokens(make_core(reuse_prefixes=False), request(prompt), request(prompt)) == [0, 0]


def test_the_least_recently_used_go_first_and_from_their_ends():
    core = make_core(pages=12)
    for token in (1, 2, 1):
        cached_tokens(core, request([token] * 17))
    cached_tokens(core, request([3] * 21))  # needs six pages, and four are free
    assert cached_tokens(core, request([1] * 17)) + cached_tokens(core, request([2] * 17)) == [16, 8]


def test_a_session_returns_to_its_rank_until_that_is_full():
    core = make_core(ranks=3, slots=2)
    homes = {}
    for name, turn in itertools.product(b"abc", range(1, 3)):
        (rank,) = core.scheduler.submit(request([name % 50] * 9 * turn, session=bytes([name])))
        assert homes.setdefault(name, rank) == rank
        assert drain(core)[0].cached_tokens == 8 * (turn - 1)
    assert sorted(homes.values()) == [0, 1, 2]
    first, second, third = core.scheduler.submit(*(request([1], session=b"a") for _ in range(3)))
    assert first == second == homes[ord("a")] != third


@pytest.mark.parametrize(("length", "follows"), [(20, False), (600, True)])
def test_without_a_session_only_a_long_prefix_outweighs_load(length, follows):
    core = make_core(ranks=2, pages=400, max_context=1000, step_tokens=200)
    (home,) = core.scheduler.submit(request([5] * length))
    drain(core)
    ranks = core.scheduler.submit(*(request([5] * length + [token] * 4) for token in (1, 2)))
    assert ranks == [home, home if follows else 1 - home]


@pytest.mark.parametrize(("session", "pause", "cached"), [(b"a", 1, 60), (b"", 1, 16), (b"a", HOLD_SECONDS + 1, 16)])
def test_a_full_pool_keeps_a_sessions_pages_for_a_while_from_the_next_in_the_queue(session, pause, cached):
    now = [0.0]
    core, history = make_core(lambda: now[0], step_tokens=200), [1] * 61
    stream = Request(id=0, prompt=[2] * 61, max_tokens=15)
    core.scheduler.submit(stream, Request(id=1, prompt=history, max_tokens=1, session=session))
    core.scheduler.submit(Request(id=2, prompt=[3] * 77, max_tokens=1))
    for step in range(8):
        now[0] = pause * (step > 3)
        core.step()
    core.scheduler.submit(Request(id=3, prompt=[*history, 4], max_tokens=1, session=session))
    outputs = {output.id: output for output in drain(core)}
    assert outputs[3].cached_tokens == pytest.approx(cached, abs=4)
    assert_idle(core)


@pytest.mark.parametrize("sizes", [{}, {"snapshots": 8}, {"ranks": 2}], ids=str)
def test_after_a_reset_nothing_older_is_reused_and_running_requests_go_on(sizes):
    core, old, running = make_core(**sizes), [*range(21)], request([9] * 21, 60)
    assert [cached_tokens(core, request(old)) for _ in range(2)] == [[0], [20]]
    core.scheduler.submit(running)
    outputs = [output for _ in range(8) for output in core.step()]
    core.scheduler.reset_cache(with_disk=False)
    assert [output.token for output in outputs + drain(core)] == expected(running)
    for prompt in old, running.prompt:
        assert [cached_tokens(core, request(prompt)) for _ in range(2)] == [[0], [20]]
    assert_idle(core)
