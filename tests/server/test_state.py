"""Recurrent state in the real engine. Its faults are silent, so everything is compared by log-probabilities."""

import numpy as np
import pytest

from ascua.server.engine.messages import Request
from ascua.server.engine.plan import COUNT_COLUMN
from ascua.server.engine.process.core import EngineCore
from ascua.server.engine.scheduler.scheduler import Scheduler
from support import hybrids, releases, turns
from support.drafting import Stepped
from support.fake_device import drain
from support.tiny import random_prompt

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
DRAFTING = {"speculate": "ngram"}
WARM = [0, 0, 256, 128, 128]  # the second takes the snapshot at which the last two start


def models(*in_ci):
    return [pytest.param(name, marks=slow if name in in_ci else exhaustive) for name in hybrids.NAMES]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Each model's folder, and what it gives with no cache and no drafts, in chunks of another size."""
    made = {}

    def get(name):
        if name not in made:
            folder = releases.write_release(tmp_path_factory.mktemp(name), name)
            made[name] = folder, turns.on_one_device(folder, **turns.PLAIN, max_running=1, max_step_tokens=4)
        return made[name]

    return get


@pytest.fixture(scope="module")
def linear(written):
    return Stepped(written("kimi-linear")[0], **turns.SIZES | DRAFTING)


def afresh(engine):
    """Another scheduler on the same device. It gives its cache."""
    runner = engine.core._device
    runner.reset()
    scheduler = Scheduler(runner.limits, 600, step_seconds=np.ones(runner.limits.step_tokens + 1))
    engine.core, engine.totals = EngineCore(scheduler, runner), scheduler.totals
    return scheduler.ranks[0].cache


@slow
def test_hits_drafts_and_chunks_change_nothing(written, linear):
    afresh(linear)
    turns.assert_same(got := turns.converse(linear), written("kimi-linear")[1])
    assert got["cached"] == WARM and got["accepted"] and got["rejected"]


@slow
def test_a_request_that_is_preempted_goes_on_from_its_snapshot(linear):
    def logprobs(preempts):
        cache, outputs = afresh(linear), []
        linear.core.scheduler.submit(Request(id=0, prompt=random_prompt(100, 0), max_tokens=70, **turns.SAMPLED))
        rank = linear.core.scheduler.ranks[0]
        while len(outputs) < 50:
            outputs += linear.core.step()
        if preempts:
            (sequence,) = rank.live.running
            rank.release(sequence)
            rank.enqueue(sequence)
            assert cache.count_reusable(sequence) == 128
        return [output.logprob.logprob for output in outputs + drain(linear.core)]

    assert logprobs(True) == pytest.approx(logprobs(False), abs=0.002)


def never_written(snapshots):
    begin = snapshots._begin

    def tell_the_device_nothing(sequence, pages):
        began = begin(sequence, pages)
        snapshots._writes = {place: value for place, value in snapshots._writes.items() if place[1] == COUNT_COLUMN}
        return began

    snapshots._begin = tell_the_device_nothing


def of_another_prefix(snapshots):
    first, second = snapshots.pool._cached
    snapshots.pool._cached[second] = snapshots.pool._cached[first]


@slow
@pytest.mark.parametrize("fault", [never_written, of_another_prefix])
def test_a_wrong_snapshot_stops_its_request_and_is_forgotten(linear, fault):
    snapshots = afresh(linear).snapshots

    def run(seed):
        linear.core.scheduler.submit(Request(id=0, prompt=random_prompt(70, seed), max_tokens=1))
        (output,) = drain(linear.core)
        return output.finish, output.cached_tokens

    run(0)
    if fault is never_written:
        fault(snapshots)
    run(1)
    vars(snapshots).pop("_begin", None) or fault(snapshots)
    assert [run(1), run(1), run(1)] == [("corrupt", 0), ("length", 0), ("length", 64)]


@pytest.mark.parametrize("name", models("glm-5.3-flash"))
def test_sharded_and_split_between_unequal_meshes(written, name):
    folder, want = written(name)
    got = turns.on_devices(4, folder, DRAFTING | {"mesh": "dp=2,tp=2,cp=2,ep=2"}, {"mesh": "tp=4,ep=1"})
    turns.assert_same(got, want)
    assert got["transferred"] and got["accepted"] and got["rejected"]


@pytest.mark.parametrize("name", models("kimi-k3.1"))
def test_a_restart_on_another_mesh_starts_from_the_disk(written, tmp_path, name):
    (folder, want), disk = written(name), {"disk_cache": str(tmp_path)}
    turns.assert_same(cold := turns.on_devices(1, folder, disk | DRAFTING), want)
    turns.assert_same(warm := turns.on_devices(2, folder, disk | {"mesh": "tp=2,ep=2", "speculate": "ngram"}), want)
    assert (cold["cached"], warm["cached"]) == (WARM, [192, 192, 256, 128, 192])
