"""The scheduler against a device made of NumPy, whose next token depends on every token that it finds in the pages."""

import random
import subprocess
import sys
import zlib

import numpy as np
import pytest

from ascua.server.engine.core import Core
from ascua.server.engine.messages import Request
from ascua.server.engine.plan import LAST_SAMPLED, PAGES_COLUMN, Limits, Ranked, StepResult
from ascua.server.engine.scheduler import Scheduler

VOCAB, QUEUE_SECONDS = 50, 600


def next_token(context):
    return zlib.crc32(bytes(context)) % VOCAB


class FakeDevice:
    """Runs a plan only when its result is asked for, so a plan that is changed after sending gives wrong tokens."""

    def __init__(self, limits):
        self.limits, self.plans = limits, []
        self.tables = np.zeros((limits.ranks, limits.slots + 1, PAGES_COLUMN + limits.pages), int)
        self.pool = np.zeros((limits.ranks, limits.pages, limits.page_size), int)
        self.last = np.zeros((limits.ranks, limits.slots), int)

    def start(self, plan):
        self.plans.append(plan)
        return lambda: self.run(plan)

    def run(self, plan):
        tokens, positions = np.zeros((self.limits.ranks, plan.rows), int), np.zeros((self.limits.ranks, plan.bucket))
        for rank, (table, pool, last) in enumerate(zip(self.tables, self.pool, self.last, strict=True)):
            step = self.limits.unpack(plan.upload[rank], plan.bucket)
            for slot, column, value in np.concatenate([*(block[rank] for block in plan.spilled_writes), step.writes]):
                table[slot, column] = value
            for index in np.flatnonzero(step.context_lengths):
                rows, slot = slice(*step.query_starts[index : index + 2]), step.slots[index]
                context = np.arange(step.context_lengths[index])
                new = np.where(step.tokens[rows] == LAST_SAMPLED, last[slot], step.tokens[rows])
                pages, offsets = np.divmod(context, self.limits.page_size)
                pages = table[slot, PAGES_COLUMN + pages]
                pool[pages[-len(new) :], offsets[-len(new) :]], positions[rank, rows] = new, context[-len(new) :]
                for row in np.flatnonzero(step.sampled == index):
                    tokens[rank, row] = last[slot] = next_token(pool[pages, offsets].tolist())
        # A prompt token's "log-probability" is the position of the row that predicted it.
        scores = [np.take_along_axis(positions, block[..., 0], 1) for block in plan.scored]
        return StepResult(tokens, None, [Ranked(score, score[..., None], score[..., None]) for score in scores])


def make_core(clock=lambda: 0.0, **changes):
    sizes = {"vocab": VOCAB, "page_size": 4, "pages": 40, "slots": 4, "max_context": 160, "step_tokens": 16}
    limits = Limits(**sizes | changes)
    return Core(Scheduler(limits, QUEUE_SECONDS, clock), FakeDevice(limits))


def expected(request):
    tokens = list(request.prompt)
    while len(tokens) - len(request.prompt) < request.max_tokens:
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_tokens:
            break
    return tokens[len(request.prompt) :]


def drain(core):
    outputs = []
    while core.is_busy:
        outputs += core.step()
    return outputs


def assert_idle(core):
    limits, stats = core.scheduler.limits, core.scheduler.stats()
    assert (stats.running, stats.waiting, stats.used_pages) == (0, 0, 0)
    for rank in core.scheduler.ranks:
        assert sorted(rank.free_slots) == list(range(limits.slots))
        pages = rank.allocator.allocate(limits.pages)
        assert sorted(pages) == list(range(limits.pages))
        rank.allocator.free(pages)


@pytest.mark.parametrize("seed", range(12))
def test_random_arrivals_aborts_and_preemptions(seed):
    rng = random.Random(seed)
    core = make_core(ranks=1 + seed % 2, pages=30, slots=rng.choice([4, 9]), step_tokens=rng.choice([3, 16, 100]))
    requests, outputs, aborted = [], [], set()
    for id in range(80):
        prompt = rng.choices(range(VOCAB), k=rng.choice([1, 3, 4, 17, 49]))
        bias = dict.fromkeys(range(rng.choice([0, VOCAB])), 1.0)  # more writes than a step's upload holds
        settings = {"stop_tokens": (0,), "logit_bias": bias, "score_prompt": rng.random() < 0.5}
        requests.append(Request(id=id, prompt=prompt, max_tokens=rng.randint(1, 70), **settings))
        core.scheduler.submit(requests[-1])
        for _ in range(rng.randrange(8)):
            outputs += core.step()
        if rng.random() < 0.3:
            aborted.add(victim := rng.choice(list(core.scheduler.sequences) or [id]))
            core.scheduler.end(victim)
    outputs += drain(core)

    for request in requests:
        own, want = [output for output in outputs if output.id == request.id], expected(request)
        assert [output.token for output in own] == (want[: len(own)] if request.id in aborted else want)
        if request.id not in aborted:
            assert [output.finish for output in own] == [None] * len(own[1:]) + ["length" if want[-1] else "stop"]
        if own and request.score_prompt:
            scores = [(item.logprob, item.token) for item in own[0].prompt_logprobs]
            assert scores == list(enumerate(request.prompt[1:]))
    assert core.scheduler.stats().preemptions > 0
    assert_idle(core)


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
    assert step.tokens.tolist() == [LAST_SAMPLED]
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
        ("server.engine.core", ["jax"]),
        ("server.serve", ["jax"]),
        ("server.engine.startup", ["starlette", "hypercorn", "huggingface_hub", "tokenizers", "msgspec"]),
    ],
)
def test_imports_point_one_way(module, absent):
    program = f"import sys, ascua.{module}; print(*set({absent}) & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""
