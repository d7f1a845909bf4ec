"""Which snapshots of recurrent state the scheduler takes, over a device whose state is the list of its tokens."""

import itertools
import random

import pytest

from ascua.server.engine.messages import Request
from ascua.server.engine.sequence import Transfer
from support.fake_device import VOCAB, assert_idle, drain, expected, make_core

SIZES = {"page_size": 64, "pages": 60, "slots": 3, "snapshots": 12, "max_context": 2048, "step_tokens": 200}
_ids = itertools.count()


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=length)


def run(core, *prompts, tokens=5):
    """Each one's cached tokens, and the first one's reply."""
    requests = [Request(id=next(_ids), prompt=prompt, max_tokens=tokens) for prompt in prompts]
    core.scheduler.submit(*requests)
    outputs = drain(core)
    own = [[output for output in outputs if output.id == request.id] for request in requests]
    assert [[output.token for output in each] for each in own] == list(map(expected, requests))
    assert_idle(core)
    return [each[0].cached_tokens for each in own], expected(requests[0])


@pytest.mark.parametrize(("drafts", "wrong"), [(0, 0), (3, 0.3), (31, 0)])
@pytest.mark.parametrize("lookahead", [0, 1])
def test_an_agents_next_turn_recomputes_under_128_old_tokens(drafts, wrong, lookahead):
    core, rng, history = make_core(drafts=drafts, lookahead=lookahead, **SIZES), random.Random(drafts), []
    core._device.wrong = wrong
    for turn in range(8):
        prompt = history + text(rng.randint(1, 90), turn)
        (cached,), reply = run(core, prompt, tokens=rng.randint(1, 150))
        assert 0 <= len(history) - cached < 128
        history = prompt + reply


def test_a_turn_that_drops_the_reply_starts_at_the_end_of_the_prompt():
    core = make_core(**SIZES)
    run(core, text(700), tokens=400)
    assert len(core.scheduler.ranks[0].cache.snapshots.pool._cached) == 2
    assert run(core, text(700) + text(200, 1))[0] == [640]


def test_where_two_prompts_have_parted_the_third_starts():
    core = make_core(**SIZES)
    assert [run(core, text(450) + text(100, seed))[0] for seed in (1, 2, 3)] == [[0], [0], [448]]


def test_prompts_that_come_together_compute_what_they_share_once():
    prompts = [text(450) + text(100, seed) for seed in (1, 2, 3)]
    assert run(make_core(**SIZES), *prompts)[0] == [0, 448, 448]


def test_a_snapshot_goes_with_its_page_and_none_is_taken_without_a_cache():
    for core in make_core(**SIZES | {"pages": 8}), make_core(reuse_prefixes=False, **SIZES):
        run(core, text(300))
        run(core, text(500, 1))
        cache = core.scheduler.ranks[0].cache
        assert len(cache.snapshots.pool._cached) == cache.reuses_prefixes
        assert all(digest in cache.pool for digest in cache.snapshots.pool._cached)


@pytest.mark.parametrize("lookahead", [0, 1])
@pytest.mark.parametrize("reuse", [False, True])
def test_the_state_is_exported_even_if_no_page_is_wanted_or_computed(lookahead, reuse):
    core = make_core(role="prefill", block_pages=2, lookahead=lookahead, reuse_prefixes=reuse, **SIZES)
    for id, first in enumerate([0, 3, 5]):
        core.scheduler.submit(Request(id=id, prompt=text(320 + lookahead), max_tokens=0))
        sent = core.scheduler.sequences[id].outgoing = Transfer(first, 5, b"%d" % id, 2, "", 9, awaits_snapshot=True)
        while not sent.is_done:
            core.step(0)
        core.scheduler.end(id)
        drain(core)
        assert core._device.exported[sent.key, "snapshot"] == text(320)
    assert_idle(core)
