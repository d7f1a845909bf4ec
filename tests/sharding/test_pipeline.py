"""Pipelines: where layers are cut, what a stage holds, how plans overlap, and that nothing changes a result."""

import random

import jax
import pytest

from ascua.bench.plan.known import known_config
from ascua.checkpoints.describe import describe_decoder, shard_decoder, stages_of
from ascua.checkpoints.random import random_checkpoint
from ascua.checkpoints.stored import expected_tensors
from ascua.kernels import reference
from ascua.model.families import parse_config
from ascua.model.stages import cut_layers
from ascua.server.engine.messages import Request
from ascua.server.engine.planner.memory import size_of
from ascua.sharding.mesh import Mesh, parse_axes
from ascua.sharding.rules import RULES
from support import heads, releases
from support.drafting import assert_drafts_match, on_a_mesh
from support.fake_device import VOCAB, drain, expected, make_core
from support.meshed import assert_same, logprobs_of
from support.oracle import recorded


def test_the_mesh_counts_the_devices_of_every_stage():
    mesh = Mesh(**parse_axes("pp=2,tp=8,ep=4"))
    assert (mesh.devices, mesh.stage_devices, mesh.etp, str(mesh)) == (16, 8, 2, "dp=1,tp=8,ep=4,pp=2")


@pytest.mark.parametrize(
    ("model", "stages", "sizes"),
    [("Kimi-K2.6", 2, [31, 30]), ("Kimi-K2.6", 4, [15, 15, 16, 15]), ("GLM-5.2-FP8", 2, [38, 40])],
)
def test_stages_are_even_and_reuse_no_choice_of_another(model, stages, sizes):
    config = parse_config(known_config(model))
    cuts = cut_layers(config, stages)
    assert list(map(len, cuts)) == sizes and [n for cut in cuts for n in cut] == list(range(len(config.layers)))
    assert all(config.layers[cut.start].has_indexer == bool(config.indexer) for cut in cuts)


def test_too_many_stages_are_refused():
    config = parse_config(releases.RELEASES["glm-5.2"][0])
    assert cut_layers(config, 3) == [range(3), range(3, 6), range(6, 8)]
    with pytest.raises(ValueError, match="pp is 4, but the model's 8 layers make at most 3 stages"):
        cut_layers(config, 4)


def test_each_stage_holds_only_its_own_weights_and_cache():
    config = parse_config(releases.RELEASES["glm-5.2"][0])
    whole = describe_decoder(random_checkpoint(config, None, {}), config, {}, "float32", "float32")
    stages = stages_of(share := shard_decoder(whole, Mesh(tp=2, pp=3), RULES, reference.kernels()))
    names = [{name for name, *_ in expected_tensors(stage)} for stage in stages]
    assert sorted(name for own in names for name in own) == sorted({name for name, *_ in expected_tensors(whole)})
    assert "model.embed_tokens.weight" in names[0] and "lm_head.weight" in names[2]
    assert sum(size_of(stage.cache.share(1)) for stage in stages) == size_of(share.cache.share(1))
    assert [len(jax.tree.leaves(stage.cache.empty(1).kv)[0]) for stage in stages] == [3, 3, 2]


def in_flight(core):
    """How many plans the device has, each time that it is given another."""
    counts, start = [], core._device.start
    core._device.start = lambda plan: counts.append(len(core._running)) or start(plan)
    return counts


def test_the_chunks_of_a_prompt_follow_each_other_through_the_stages():
    counts = in_flight(core := make_core(stages=3))
    core.scheduler.submit(request := Request(id=0, prompt=random.Random(0).choices(range(VOCAB), k=96), max_tokens=3))
    assert [output.token for output in drain(core)] == expected(request)
    assert counts == [0, 1, 2, 3, 3, 3, 0, 0]


def test_streams_go_in_one_group_for_each_stage():
    counts = in_flight(core := make_core(stages=3, slots=9, pages=90))
    core.scheduler.submit(*(Request(id=id, prompt=[id], max_tokens=12) for id in range(9)))
    assert len(drain(core)) == 9 * 12
    unpack = core.scheduler.limits.unpack
    assert [unpack(plan.upload[0], plan.bucket).row_starts[-1] for plan in core._device.plans] == [9] + [3] * 33
    assert counts == [0, 0, 1] + [2] * 31


def check(folder, name, devices, hosts, **options):
    releases.write_release(folder, name)
    (got,), (want,) = logprobs_of([(folder, options)], devices, hosts), logprobs_of([(folder, {})])
    assert_same(got, want)


@pytest.mark.slow
def test_a_stage_on_each_of_two_hosts(tmp_path):
    check(tmp_path, "kimi-k2.5", devices=4, hosts=2, mesh="pp=2,tp=2,ep=2")


@pytest.mark.exhaustive
def test_hosts_try_their_graphs_together_though_only_one_has_results(tmp_path):
    check(tmp_path, "kimi-k2.5", devices=2, hosts=2, mesh="pp=2", graphs=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("hosts", [1, 2])
@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        ("glm-4.7", "pp=2,dp=2,ep=2"),
        ("glm-5.2", "pp=3,tp=2,cp=2,ep=1"),  # on two hosts, the middle stage has a device on each
        ("kimi-k3.1", "pp=2,tp=2,ep=1"),
        ("glm-5.3-flash", "pp=2,tp=1"),
    ],
)
def test_every_kind_of_model(tmp_path, name, mesh, hosts):
    check(tmp_path, name, Mesh(**parse_axes(mesh)).devices, hosts, mesh=mesh)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["glm-5.2", "eagle3.1-mla"])
def test_a_head_on_the_last_stage_reads_the_states_of_all(tmp_path, name):
    run = recorded("heads")["cases"][name][0]
    found = on_a_mesh(*heads.write_case(tmp_path, name), "first_drafts", run["prompt"], mesh="pp=2,tp=2,ep=1")
    assert_drafts_match(found, run)
