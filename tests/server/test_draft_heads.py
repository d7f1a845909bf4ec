"""A trained toy and its heads, whose drafts are often right and sometimes wrong."""

import numpy as np
import pytest

import ascua
from ascua.server.engine.process import startup
from ascua.server.engine.process.warm_up import time_steps
from support import toy
from support.drafting import Stepped, on_a_mesh
from support.oracle import stats

PROMPTS, TOKENS = toy.prompts(4, seed=0), 100
SMALL = {"dtype": "float32", "kv_tokens": 512, "max_running": 4, "max_step_tokens": 16}
PATTERN = {"type": "json_schema", "json_schema": {"type": "string", "pattern": "^[a-o]{90}$"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return toy.write_toy(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="module")
def engines(folder):
    """The first has the MTP layer, by `auto`, and long n-grams."""
    return [ascua.Engine(folder, speculate=mode, **SMALL) for mode in ("auto", "off")]


def accepted(engine):
    return np.array(stats(engine).accepted_runs)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 1, "top_p": 0.95, "frequency_penalty": 0.05},
        {"temperature": 0.5, "stop": ["pa", "ab"], "stop_token_ids": [ord("c")], "min_tokens": 60},
        {"temperature": 0.5, "response_format": PATTERN},
        {"temperature": 0.5, "n": 3},  # more pages than there are
    ],
    ids=["greedy", "seeded", "stops", "grammar", "preempted"],
)
def test_replies_are_the_same(engines, settings):
    before, preemptions = accepted(engines[0]), stats(engines[0]).preemptions
    got, want = (each.generate(PROMPTS[:3], seed=1, max_tokens=TOKENS, **settings) for each in engines)
    assert [(each.token_ids, each.finish_reason) for each in got] == [
        (each.token_ids, each.finish_reason) for each in want
    ]
    runs = accepted(engines[0]) - before
    assert runs[3:].sum() > 0.2 * runs.sum() and runs[:3].any() and stats(engines[0]).tag_mismatches == 0
    assert "n" not in settings or stats(engines[0]).preemptions > preemptions


def test_a_long_match_extends_the_heads_drafts_to_the_end_of_the_context(engines):
    before = accepted(engines[0])
    got, want = (each.generate(PROMPTS[0][:20], temperature=0)[0] for each in engines)  # round its cycle, and again
    assert got.token_ids == want.token_ids and len(got.token_ids) == 492
    assert (accepted(engines[0]) - before)[4:].sum() > 5


def test_pages_that_decoding_filled_draft_as_well_as_a_prompts(engines):
    def second_turn(salt):
        before = accepted(engine)
        (reply,) = engine.generate(PROMPTS[1] + first.token_ids, temperature=0, max_tokens=60, cache_salt=salt)
        return reply.cached_tokens, list(accepted(engine) - before)

    (first,) = (engine := engines[0]).generate(PROMPTS[1], temperature=0, max_tokens=130, cache_salt="warm")
    (hit, warm), (none, cold) = second_turn("warm"), second_turn("cold")
    assert hit >= len(PROMPTS[1]) + 64 and none == 0 and warm == cold


@pytest.mark.slow
def test_acceptance_needs_the_hidden_state_and_is_the_same_warm_cold_split_and_sharded(folder, tmp_path):
    engine, prefill = (Stepped(folder, speculate="mtp", role=role) for role in ("decode", "prefill"))
    cold = engine.tokens_per_step(PROMPTS, TOKENS, scope=b"again")
    assert 2.5 <= cold[0] < 4 and not engine.totals.cached_tokens
    assert engine.tokens_per_step(PROMPTS, TOKENS, scope=b"again") == cold and engine.totals.cached_tokens
    assert engine.tokens_per_step(PROMPTS, TOKENS, prefill=prefill) == cold and engine.totals.transferred_tokens
    assert on_a_mesh(folder, "mtp", "tokens_per_step", PROMPTS, TOKENS) == cold
    blind = Stepped(toy.write_toy(tmp_path, blind=True), speculate="mtp").tokens_per_step(PROMPTS, TOKENS)
    assert blind[0] < 1.5 and blind[1] == cold[1]


@pytest.mark.slow
def test_an_eagle_head_drafts_even_from_the_pages_of_a_pool_with_another_head(folder, caplog):
    engine, prefill = (
        Stepped(folder, speculate=toy.EAGLE, role="decode"),
        Stepped(folder, speculate="mtp", role="prefill"),
    )
    own, replies = engine.tokens_per_step(PROMPTS, TOKENS)
    assert own >= 2.5 and engine.generate(PROMPTS, TOKENS, prefill=prefill) == replies
    assert engine.totals.transferred_tokens and "lacks this pool's draft head" in caplog.text


@pytest.mark.exhaustive
def test_the_pallas_kernels_draft_as_the_reference_does(folder):
    def first_logits(kernels):
        engine = Stepped(folder, speculate="mtp", kernels=kernels, layers=1, dtype="bf16", kv_tokens=128)
        engine.generate([[*b"bcd"]], 4, temperature=50)  # so hot that the noise alone chooses, and alike for both
        return engine.results[0].draft_logits

    # Both round to bfloat16, at different points.
    np.testing.assert_allclose(first_logits("interpret"), first_logits("reference"), atol=0.1)


def test_a_head_that_cannot_pay_is_named_in_the_log(folder, caplog, monkeypatch):
    runner = ascua.Engine(folder, **SMALL)._core._device
    measured = time_steps(runner)
    assert len(measured) == runner.limits.step_tokens + 1 and measured[0] > 0 and (np.diff(measured) >= 0).all()
    assert "will not run" not in caplog.text
    monkeypatch.setattr(startup, "time_steps", lambda _: np.arange(len(measured)))  # a draft costs as much as a step
    ascua.Engine(folder, **SMALL)
    assert "will not run" in caplog.text
