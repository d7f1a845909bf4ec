"""Requests that begin with part of their reply."""

import dataclasses

import pytest

from ascua.server.engine.messages import Request
from support.fake_device import FakeMatchers, assert_idle, drain, expected, make_core


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("settings", [{}, {"presence_penalty": 1}, {"grammar": "yes"}], ids=str)
def test_a_reply_goes_on_from_every_position_as_it_would_have(settings, drafts):
    request, core = Request(id=0, prompt=[3, 1, 4, 1, 5, 9], max_tokens=24, **settings), make_core(drafts=drafts)
    FakeMatchers(core)
    whole = expected(request)
    core.scheduler.submit(*(dataclasses.replace(request, id=cut, output=tuple(whole[:cut])) for cut in range(24)))
    outputs = drain(core)
    for cut in range(24):
        own = [output for output in outputs if output.id == cut]
        assert [output.token for output in own] == whole[cut:] and own[-1].finish == "length"
        assert [output.queued_seconds is not None for output in own] == [True] + [False] * (23 - cut)
    stats = core.scheduler.stats()
    assert (stats.prompt_tokens, stats.generated_tokens) == (sum(range(6, 30)), sum(range(25)))
    assert_idle(core)
