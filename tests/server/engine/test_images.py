"""When images are encoded, and whether a launch has room for them. The tower here is made of NumPy."""

import json
import random
import zlib
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from ascua.bench.plan.known import KIMI_K2_5
from ascua.checkpoints.convert import convert
from ascua.checkpoints.folder import read_config
from ascua.checkpoints.stored import tower_identity
from ascua.kernels import reference
from ascua.kernels.gpus import GPUS
from ascua.server.engine.connectors.exporter import Exporter
from ascua.server.engine.connectors.importer import Importer
from ascua.server.engine.connectors.messages import TOWER, VERSION, Ask
from ascua.server.engine.messages import Image, Request
from ascua.server.engine.options import Options
from ascua.server.engine.plan import ImageLimits
from ascua.server.engine.planner.machine import Machine
from ascua.server.engine.planner.meshes import Planner
from ascua.server.engine.process.opening import open_model
from ascua.server.engine.process.seeing import open_sight
from support import towers
from support.fake_device import VOCAB, assert_idle, audit, drain, expected, make_core

COSTS = {"embed": 0.5, "project": 1, "attend": 1, "merge": 0.5}
LIMITS = ImageLimits(patch=1, merge=1, layers=2, max_patches=30, block=4, kept=40, costs=COSTS, key_cost=0.05)


def seeing_core(images=LIMITS, **sizes):
    """A token's embedding is its pixel's red, once every block has been through every sweep in order."""
    core, seen, blocks = make_core(images=images, **sizes), np.full(images.kept + 1, -1), {}
    run, limits = core._device.run, core.scheduler.limits

    def run_with_tower(plan):
        for each in plan.encodes:
            number, layer, height, width, *rows = each.order
            if each.sweep == "embed":
                blocks[number] = [0, list(each.pixels[::3])]
                continue
            sweep = images.sweeps.index((each.sweep, layer))
            assert blocks[number][0] == sweep - 1 <= blocks[(height * width - 1) // images.block][0]
            blocks[number][0] = sweep
            if each.sweep == "merge":
                seen[rows] = blocks[number][1]
        upload = plan.upload.copy()
        for tokens in (limits.unpack(own, plan.bucket).tokens for own in upload):
            tokens[tokens < 0] = seen[~tokens[tokens < 0]]
        return run(replace(plan, upload=upload))

    core._device.run = run_with_tower
    return core


def request(id, *parts, max_tokens=3, **settings):
    """Each part is a list of tokens, or an image as the bytes of its reds."""
    prompt, images = [], []
    for part in parts:
        if isinstance(part, bytes):
            pixels = bytes(value for red in part for value in (red, 0, 0))
            images.append(Image(b"%d" % zlib.crc32(part), len(prompt), len(part), 1, len(part), pixels))
        prompt += [0] * len(part) if isinstance(part, bytes) else part
    return Request(id=id, prompt=prompt, images=tuple(images), max_tokens=max_tokens, **settings)


def reply_to(request):
    prompt = list(request.prompt)
    for image in request.images:
        prompt[image.start : image.start + image.tokens] = image.pixels[::3]
    return expected(replace(request, prompt=prompt))


def reds(count, seed):
    return bytes(random.Random(seed).choices(range(VOCAB), k=count))


def cost_of(plan, images=LIMITS):
    return sum(images.cost(each.sweep, each.order[2] * each.order[3]) for each in plan.encodes)


@pytest.mark.parametrize(
    "sizes",
    [{}, {"ranks": 2}, {"drafts": 3, "lookahead": 1}, {"snapshots": 8}, {"pages": 24, "step_tokens": 5}],
    ids=str,
)
def test_any_traffic_with_images_gets_the_right_replies(sizes):
    """Few embeddings are kept, so they are evicted and waited for. Some requests are queued, and some abandoned."""
    rng, core, requests, outputs = random.Random(0), seeing_core(**sizes), {}, []
    parts = [*(reds(count, count) for count in (1, 4, 7, 19, 30)), reds(7, 0), [1, 2, 3], [4] * 9]
    for id in range(60):
        requests[id] = request(id, *rng.choices(parts, k=2), [5], max_tokens=rng.randint(1, 20), is_queued=id % 4 == 0)
        core.scheduler.submit(requests[id])
        for _ in range(rng.randrange(12)):
            outputs += (each for output in core.step() for each in output.one_by_one())
            audit(core)
        if id % 11 == 0:
            core.scheduler.reset_cache(with_disk=False)
        if id % 7 == 0:
            core.scheduler.end(requests.pop(rng.choice([*requests][-3:])).id)
    outputs += drain(core)
    for id, each in requests.items():
        assert [output.token for output in outputs if output.id == id] == reply_to(each)
    assert_idle(core)


def test_an_image_whose_pages_are_cached_is_not_encoded():
    core, first = seeing_core(), ([1, 2], reds(30, 0), [3] * 6)
    for id, parts in enumerate([first, (reds(30, 1), [1]), (*first, [4] * 5)]):  # the second evicts its embeddings
        core.scheduler.submit(request(id, *parts))
        drain(core)
    assert core.scheduler.stats().encoded_images == 2
    core.scheduler.reset_cache(with_disk=False)
    core.scheduler.submit(request(3, reds(30, 1), [1]))
    drain(core)
    assert core.scheduler.stats().encoded_images == 3


def test_scopes_share_no_embeddings():
    core = seeing_core()
    for id, scope in enumerate([b"a", b"a", b"b"]):
        core.scheduler.submit(request(id, [id], reds(9, 0), [1], scope=scope))
        drain(core)
    assert core.scheduler.stats().encoded_images == 2


def test_a_huge_image_takes_no_more_of_any_step_than_a_prompt_would():
    images = replace(LIMITS, max_patches=65536, block=4096, kept=65536, key_cost=1e-4)
    core = seeing_core(images, pages=17000, max_context=66000)
    core.scheduler.submit(stream := request(0, [1], max_tokens=99), request(1, reds(65536, 0), [1]))
    outputs = []
    for step in range(20):
        core.scheduler.submit(*[request(2, [2] * 8, max_tokens=1)] * (step == 5))
        outputs.append(core.step())
        plan = core._device.plans[-1]
        chunks = core.scheduler.limits.unpack(plan.upload[0], plan.bucket).token_starts[-1]
        assert step == 0 or 0 < cost_of(plan, images) <= 16 - 1 - chunks
    assert [output.token for step in outputs[1:] for output in step if output.id == 0] == expected(stream)[:19]
    assert any(output.id == 2 for output in outputs[6] + outputs[7])  # a short prompt does not wait for it
    assert core.scheduler.stats().encoded_images == 0
    assert not any(each.pixels for plan in core._device.plans for each in plan.for_followers().encodes)


def test_a_block_that_is_over_the_budget_is_saved_up_for():
    images = replace(LIMITS, costs=dict.fromkeys(COSTS, 40), key_cost=0)
    core = seeing_core(images)
    core.scheduler.submit(request(0, [1], max_tokens=99), seeing := request(1, reds(4, 0), [1]))
    assert [output.token for output in drain(core) if output.id == 1] == reply_to(seeing)
    assert [len(plan.encodes) for plan in core._device.plans[:10]] == [0, 0, 0, 1, 0, 0, 1, 0, 0, 1]


def test_a_live_image_takes_the_tower_from_a_queued_one():
    core = seeing_core()
    core.scheduler.submit(queued := request(0, reds(30, 0), [1], is_queued=True))
    core.step(), core.step()
    core.scheduler.submit(live := request(1, reds(8, 1), [1]))
    assert [output.token for output in drain(core)] == reply_to(live) + reply_to(queued)


def ask_of(request):
    sent, core = [], seeing_core(role="decode", block_pages=2)
    link, scheduler = SimpleNamespace(send=lambda _, ask: sent.append(ask)), core.scheduler
    scheduler.connect(Importer(link, None, scheduler, {TOWER: "ours"}, "bfloat16", 30, 1))
    scheduler.submit(replace(request, prefill="pool"))
    assert not any(plan and plan.encodes for plan in (scheduler.plan(), scheduler.plan()))
    return msgspec.msgpack.decode(msgspec.msgpack.encode(*sent), type=Ask)


def test_a_prefill_pool_is_sent_the_images_in_its_pages_and_needs_the_same_tower():
    with_images = request(0, [1], reds(11, 0), reds(2, 1), [1])
    seeing, plain = ask_of(with_images), ask_of(request(0, [1] * 9))
    assert seeing.images == with_images.images[:1] and seeing.version != plain.version == VERSION  # older ones refuse

    def refusal(ask, tower, images=LIMITS):
        return Exporter(None, None, seeing_core(images).scheduler, {TOWER: tower}, 30)._refusal(ask)

    assert refusal(seeing, "ours") is refusal(plain, "none") is None
    assert "the vision tower is none for prefill" in refusal(seeing, "none")
    assert "limit of 10 patches" in refusal(seeing, "ours", replace(LIMITS, max_patches=10))


def test_a_launch_that_fits_without_the_tower_takes_smaller_images_or_none(tmp_path):
    (folder := tmp_path / "config.json").write_text(json.dumps(KIMI_K2_5))

    def launch(spare, **changes):
        options = Options(random_weights=True, layers=1, **changes)
        whole, machine = (
            open_model(folder, read_config(folder, 1), options)[1],
            Machine(1, 1, GPUS["h200"], 2**40, False),
        )
        roomy = Planner(whole, replace(options, kv_tokens=2**18), machine, reference.kernels()).choose().footprint
        machine = replace(machine, budget=roomy.weights + roomy.working + roomy.pool + int(spare * 2**30))
        before = Planner(whole, options, machine, reference.kernels()).choose()
        after, limit = open_sight(folder, options).add_to(before, options, machine)
        used = after.footprint
        assert used.limits.max_context == 2**18 and used.weights + used.working + used.pool <= machine.budget
        needed = (used.weights + used.working - roomy.weights - roomy.working) / 2**30
        return used.limits.images.max_patches if after.decoder.tower else 0, limit, needed

    patches, limit, needed = launch(2)
    assert (patches, limit) == (18560, "")
    patches, limit, _ = launch(needed - 0.01)
    assert 1024 <= patches < 18560 and limit.startswith("with larger ones")
    patches, limit, _ = launch(1.2)
    assert patches == 0 and "would lower the longest context from 262144" in limit
    assert "no room" in launch(1.2, kv_tokens=2**18)[1]


def test_a_tower_that_cannot_be_had_is_explained(tmp_path, caplog):
    folder, options = towers.write_seeing(tmp_path / "model", "kimi-k2.5"), Options()
    whole, other = (open_sight(each, options) for each in (folder, towers.write_seeing(tmp_path / "b", "kimi-k2.5", 1)))
    assert not whole.fault and tower_identity(whole.tensors) != tower_identity(other.tensors)
    assert "--language-model-only" in open_sight(folder, Options(language_model_only=True)).fault
    (folder / "vision.safetensors").unlink()
    assert open_sight(folder, options).fault == "the vision tower cannot be loaded: vision.safetensors is missing"
    convert(folder, tmp_path / "blind", {}, lambda share: None)  # as all conversions once were
    assert (
        "without the vision tower" in caplog.text
        and "convert it again" in open_sight(tmp_path / "blind", options).fault
    )
    assert open_model(tmp_path / "blind", read_config(folder), options)[0]
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vision_config": towers.MOON | {"merge_type": "new"}}))
    assert "merge_type = 'new' is not supported" in open_sight(folder, options).fault
