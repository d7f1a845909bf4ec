"""DSpark's logits for a block of three drafts, against speculators'. A wrong draft changes no reply."""

import numpy as np
import pytest

from ascua.server.engine import plan
from support import dspark, tiny
from support.drafting import Stepped, assert_drafts_match, on_a_mesh
from support.oracle import recorded

SLOW, EXHAUSTIVE = pytest.mark.slow, pytest.mark.exhaustive


def runs_of(name):
    return recorded("dspark")["cases"][name]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder, head = dspark.write_case(tmp_path_factory.mktemp("dspark"), "causal")
    return Stepped(folder, speculate=head, max_running=2, max_step_tokens=16, max_context=256)


def test_a_causal_block_cold_and_after_a_hit_that_ends_with_a_page(engine):
    for run, cached in zip(runs_of("causal"), [0, 128, 128], strict=True):
        before = engine.totals.cached_tokens
        assert_drafts_match(engine.first_drafts(run["prompt"], scope=b"shared"), run)
        assert engine.totals.cached_tokens - before == cached


def test_every_block_is_that_of_a_cold_prompt_across_a_pages_end_and_beside_another_request(engine):
    prompts, seeded = [tiny.random_prompt(58, 0), tiny.random_prompt(50, 1)], {"temperature": 3, "seed": 5}
    length, replies = engine.tokens_per_step(prompts, 12, **seeded)
    assert 1 < length < 4  # so some drafts were kept, and some were not
    blocks = [
        each.draft_logits[0, :, request]
        for each in engine.results
        if each.sampled is not None
        for request in range(np.count_nonzero(each.sampled[0, :, plan.KEPT]))
    ]
    texts = [prompt + reply[:count] for prompt, reply in zip(prompts, replies, strict=True) for count in range(12)]
    cold = np.array([engine.first_drafts(text, **seeded)[1] for text in texts])
    assert len(blocks) >= 6 and max(abs(cold - block).max(axis=(1, 2)).min() for block in blocks) < 1e-4


def test_a_draft_gets_the_noise_of_its_position(engine):
    """So hot that logits count for nothing, the head and the model draw alike."""
    assert engine.tokens_per_step([tiny.random_prompt(9, 0)], 18, temperature=1e6, seed=1)[0] == 4


def test_a_block_that_would_pass_the_longest_context_drafts_nothing(engine):
    assert len(engine.generate([tiny.random_prompt(250, 0)], 6)[0]) == 6
    steps = [each.sampled[0, 0] for each in engine.results if each.sampled is not None]
    assert [step[plan.OFFERED] for step in steps if step[plan.KEPT]] == [3, 3, 3, 3, 0, 0]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=SLOW if name == "k3" else EXHAUSTIVE) for name in dspark.CASES]
)
def test_cold_after_a_hit_and_after_a_transfer(tmp_path, name):
    folder, head = dspark.write_case(tmp_path, name)
    engine, prefill = (Stepped(folder, speculate=head, role=role) for role in ("decode", "prefill"))
    for run in runs_of(name):
        assert_drafts_match(engine.first_drafts(run["prompt"], scope=b"shared"), run)
    assert engine.totals.cached_tokens == 2 * 128
    assert_drafts_match(engine.first_drafts(runs_of(name)[0]["prompt"], prefill=prefill), runs_of(name)[0])
    assert engine.totals.transferred_tokens == 128


@pytest.mark.parametrize(
    ("name", "kernels"),
    [pytest.param("specforge", "auto", marks=SLOW), pytest.param("k3", "portable", marks=EXHAUSTIVE)],
)
def test_cold(tmp_path, name, kernels):
    folder, head = dspark.write_case(tmp_path, name)
    run = runs_of(name)[0]
    assert_drafts_match(Stepped(folder, speculate=head, kernels=kernels).first_drafts(run["prompt"]), run)


@EXHAUSTIVE
@pytest.mark.parametrize("name", ["k3", "causal", "speculators"])
def test_on_a_mesh_that_deals_its_pages(tmp_path, name):
    run, case = runs_of(name)[0], dspark.write_case(tmp_path, name)
    assert_drafts_match(on_a_mesh(*case, "first_drafts", run["prompt"], mesh="dp=2,tp=2,cp=2,ep=2"), run)
