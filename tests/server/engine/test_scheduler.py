import random
import subprocess
import sys
from array import array

import numpy as np
import pytest

from ascua.server.engine.kv_cache.connector import KVConnector
from ascua.server.engine.messages import Request
from ascua.server.engine.process import core as loop
from ascua.server.engine.process import wire
from ascua.server.engine.sequence import Transfer
from support.fake_device import QUEUE_SECONDS, VOCAB, FakeMatchers, assert_idle, audit, drain, expected, make_core


class Unreliable(KVConnector):
    """Its blocks land late and out of order, and now and then it gives up."""

    def __init__(self, rng, has_state):
        self.rng, self.fetching, self.loaded, self.has_state, self.snapshots = rng, {}, 0, has_state, {}

    def look_up(self, sequence, first):
        if sequence.request.prefill and sequence.computed // 4 < (end := sequence.reusable // 4):
            self.fetching[sequence] = [(at, min(2, end - at)) for at in range(first, end, 2)]
            self.fetching[sequence] += [(end, 0)] * self.has_state
            self.snapshots[key := self.rng.randbytes(8)] = sequence.tokens(0, 4 * end).tolist()
            return Transfer(first, end, key, awaits_snapshot=self.has_state)

    def load(self, transfer, first, count):
        self.loaded += count

    def poll(self):
        for sequence, blocks in self.fetching.items():
            if sequence.incoming and self.rng.random() < 0.05:
                sequence.incoming = None
            if sequence.incoming and blocks:
                sequence.incoming.landed.update([blocks.pop(self.rng.randrange(len(blocks)))])


@pytest.mark.parametrize("seed", range(48))
def test_random_arrivals_aborts_preemptions_drafts_masks_penalties_and_transfers(seed, monkeypatch):
    monkeypatch.setattr(loop, "MASK_SECONDS", -1)
    monkeypatch.setattr(loop, "POLL_SECONDS", 0)
    rng, drafts = random.Random(seed), [0, 3, 15][seed % 3]
    sizes = {"slots": rng.choice([4, 9]), "step_tokens": rng.choice([3, 16, 100]), "block_pages": 2}
    has_state = 24 <= seed < 42
    sizes |= {"snapshots": 2 * sizes["slots"] * has_state, "stages": rng.choice([2, 3]) if seed >= 36 else 1}
    core = make_core(ranks=1 + seed % 2, cp=[1, 1, 1, 2, 3][seed % 5], pages=30, drafts=drafts, **sizes)
    core.scheduler.connect(connector := Unreliable(rng, has_state))
    core._device.snapshot_of = lambda move: connector.snapshots[move.key]
    matchers, requests, outputs, aborted = FakeMatchers(core, rng.choice([0.3, 0.9])), [], [], set()

    def step():
        outputs.extend(each for output in core.step(0) for each in output.one_by_one())
        audit(core)

    for id in range(60):
        earlier = rng.choice(requests[-6:]) if requests and rng.random() < 0.6 else None
        start = (earlier.prompt + expected(earlier))[: rng.randrange(45)] if earlier else [1] * rng.choice([0, 5])
        prompt = (start + rng.choices(range(VOCAB), k=rng.choice([1, 3, 4, 17, 49])))[:49]
        bias = dict.fromkeys(range(rng.choice([0, VOCAB])), 1.0)  # more writes than a step's upload holds
        settings = {"stop_tokens": (0,), "logit_bias": bias, "score_prompt": rng.random() < 0.3}
        settings |= {"scope": rng.choice([b"", b"", b"other"]), "session": rng.choice([b"", b"a", b"b"])}
        settings |= {name: rng.choice(["", "", "yes"]) for name in ("grammar", "prefill")}
        settings |= {"is_queued": seed % 4 > 1 and rng.random() < 0.5, "presence_penalty": rng.choice([0, 0, 1])}
        requests.append(Request(id=id, prompt=prompt, max_tokens=rng.randint(1, 70), **settings))
        core.scheduler.submit(requests[-1])
        for _ in range(rng.randrange(8)):
            step()
        if rng.random() < 0.3:
            aborted.add(victim := rng.choice(list(core.scheduler.sequences) or [id]))
            core.scheduler.end(victim)
    while core.is_busy:
        step()
    step()

    for request in requests:
        own, want = [output for output in outputs if output.id == request.id], expected(request)
        assert [output.token for output in own] == (want[: len(own)] if request.id in aborted else want)
        if request.id not in aborted:
            assert [output.finish for output in own] == [None] * len(own[1:]) + ["length" if want[-1] else "stop"]
        if own and request.score_prompt:
            scores = [(item.logprob, item.token) for item in own[0].prompt_logprobs]
            assert scores == list(enumerate(request.prompt[1:]))
    stats = core.scheduler.stats()
    assert stats.preemptions > 0 and stats.cached_tokens > 0 and stats.tag_mismatches == 0 and connector.loaded > 0
    assert stats.generated_tokens == len(outputs) and (sum(stats.accepted_runs[1:]) > 0) == (drafts > 0)
    assert not matchers.outputs
    assert_idle(core)


def test_exported_pages_hold_the_prompt_however_slowly_they_are_fetched():
    core, rng = make_core(role="prefill", block_pages=2, pages=24, step_tokens=7), random.Random(0)
    prompts = {bytes([id]): [id % 2] * 8 + rng.choices(range(VOCAB), k=4 * rng.randint(1, 9)) for id in range(12)}
    for id, (key, prompt) in enumerate(prompts.items()):
        core.scheduler.submit(Request(id=id, prompt=prompt, max_tokens=0))
        core.scheduler.sequences[id].outgoing = Transfer(0, len(prompt) // 4, key, block_pages=2)
    while core.is_busy:
        assert core.step(0) == []
        audit(core)
        for id, sequence in list(core.scheduler.sequences.items()):
            sequence.outgoing.credit += rng.random() < 0.2
            if sequence.outgoing.next == sequence.outgoing.end:
                core.scheduler.end(id)
    assert core._device.exported == prompts


def test_a_block_leaves_in_the_step_that_completes_it_and_the_prefill_goes_on():
    core = make_core(role="prefill", block_pages=2, step_tokens=8)
    core.scheduler.submit(Request(id=0, prompt=[1] * 40, max_tokens=0))
    core.scheduler.sequences[0].outgoing = Transfer(0, 10, b"", block_pages=2, credit=3)
    for _ in range(5):
        core.step(0)
    steps = [(plan.bucket, [move.first for move in plan.exports]) for plan in core._device.plans]
    assert steps == [(8, [0]), (8, [2]), (8, [4]), (8, []), (8, [])]


def test_a_short_turn_starts_beside_long_prompts_and_they_do_not_starve():
    core = make_core(pages=4000, max_context=4000, step_tokens=64, slots=8)
    core.scheduler.submit(*(Request(id=id, prompt=[9] * 8 + [id] * 1500, max_tokens=1) for id in (0, 1)))
    answered = {}
    for step in range(2, 110):  # more turns than there is room for
        core.scheduler.submit(Request(id=step, prompt=[9] * 8 + [step % 50, step // 50] * 16, max_tokens=1))
        answered |= {output.id: step for output in core.step()}
    assert answered[2] <= 2 + 3 and answered[3] <= 3 + 3  # the step that computes it is read one later
    assert answered[0] <= 4 + 1508 / 32 and answered[1] <= 6 + 2 * 1508 / 32


@pytest.mark.parametrize("length", [200, 1020, 1100, 3000])
def test_a_turn_starts_within_two_steps_beside_a_prompt_of_any_length(length):
    core = make_core(pages=2000, max_context=4000, step_tokens=64)
    core.scheduler.submit(Request(id=0, prompt=[0] * length, max_tokens=1))
    core.step()
    core.scheduler.submit(Request(id=1, prompt=[1] * 1023, max_tokens=1))
    core.step()
    assert core.scheduler.sequences[1].computed == 32


def test_long_prompts_of_one_length_finish_in_turn():
    core = make_core(pages=1600, max_context=2400, step_tokens=400)
    core.scheduler.submit(*(Request(id=id, prompt=[id] * 2000, max_tokens=1) for id in range(3)))
    assert [(step, output.id) for step in range(20) for output in core.step(0)] == [(5, 0), (10, 1), (15, 2)]


def test_the_choices_of_a_prompt_share_it():
    prompts = [array("i", [token] * 30_000) for token in (1, 2)]
    requests = [Request(id=n, prompt=prompts[n // 100], max_tokens=1) for n in range(200)]
    frame = wire.frame(wire.Submit.of(requests))
    received = wire.commands.decode(frame[wire.HEADER.size :]).requests()
    assert len(frame) < 3 * 120_000 and received == requests
    assert len({id(request.prompt) for request in received}) == 2


@pytest.mark.parametrize("steps", [0, 1, 3, 4, 6], ids=["queued", "early prefill", "late", "last chunk", "decode"])
def test_s19_an_abort_at_any_point_frees_its_pages(steps):
    core = make_core()
    for id in range(100):
        core.scheduler.submit(Request(id=id, prompt=[1] * (49 + 2 * (id % 8)), max_tokens=50))
        for _ in range(steps):
            core.step()
        core.scheduler.end(id)
    assert drain(core) == []
    assert_idle(core)
    core.scheduler.submit(whole_pool := Request(id=100, prompt=[2] * 150, max_tokens=10))
    assert [output.token for output in drain(core)] == expected(whole_pool)


def test_a_long_prompt_does_not_pause_a_stream():
    core = make_core()
    core.scheduler.submit(Request(id=0, prompt=[1], max_tokens=20))
    core.step()
    core.scheduler.submit(Request(id=1, prompt=[2] * 100, max_tokens=1))
    assert all(0 in {output.id for output in core.step()} for _ in range(10))


def test_a_step_is_sent_before_the_last_one_is_read_and_carries_only_changes():
    core = make_core(page_size=64)
    core.scheduler.submit(Request(id=0, prompt=[1, 2, 3], max_tokens=9))
    assert core.step() == []
    assert len(core.step()) == 1
    limits, (_, plan) = core.scheduler.limits, core._device.plans
    step = limits.unpack(plan.upload[0], plan.bucket)
    assert (step.token_starts.tolist(), step.row_starts.tolist()) == ([0, 0], [0, 1])
    assert np.all(step.writes[:, 0] == limits.slots)
    assert not (plan.spilled_writes or plan.histories or plan.scored or plan.upload.flags.writeable)


def test_a_request_that_never_starts_times_out():
    now = [0.0]
    core = make_core(lambda: now[0], slots=1)
    for id in range(2):
        core.scheduler.submit(Request(id=id, prompt=[1], max_tokens=5))
    core.step()
    now[0] = QUEUE_SECONDS + 1
    core.scheduler.submit(Request(id=2, prompt=[1], max_tokens=5))
    assert {output.id: output.finish for output in drain(core)} == {0: "length", 1: "timeout", 2: "length"}


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("server.engine.process.core", ["jax"]),
        ("server.serve", ["jax"]),
        ("server.engine.process.startup", ["starlette", "hypercorn", "huggingface_hub", "tokenizers", "msgspec"]),
    ],
)
def test_imports_point_one_way(module, absent):
    program = f"import sys, ascua.{module}; print(*set({absent}) & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""
