"""Strategies and placements give the log-probabilities of one device. In CI, test_expert_load.py has both."""

import numpy as np
import pytest

from ascua.checkpoints.convert import convert
from ascua.sharding.balance import balance
from support import releases
from support.meshed import logprobs_of

ALL_TO_ALL = {"dispatch": "all-to-all"}


def placed(layers, experts, devices, redundant):
    """Another in each layer."""
    rng = np.random.default_rng(0)
    lists = {layer: balance(rng.pareto(1, experts), devices, redundant) for layer in layers}
    return {"expert_placement": {"layers": lists}}


def check(cases, devices, hosts=1):
    """Each case is a folder, the options that it shares with one device, and the others."""
    alone = list(dict.fromkeys((folder, tuple(shared.items())) for folder, shared, _ in cases))
    wanted = dict(zip(alone, logprobs_of([(folder, dict(shared)) for folder, shared in alone]), strict=True))
    found = logprobs_of([(folder, shared | own) for folder, shared, own in cases], devices, hosts)
    for got, (folder, shared, own) in zip(found, cases, strict=True):
        want = wanted[folder, tuple(shared.items())]
        assert want.std() > 0.5
        np.testing.assert_allclose(got, want, rtol=0, atol=0.002, err_msg=str(own))


@pytest.fixture
def kimi(tmp_path):
    return releases.write_release(tmp_path / "kimi", "kimi-k2.5", num_hidden_layers=3, n_routed_experts=8)


@pytest.mark.exhaustive
def test_all_to_all_with_a_placement_on_two_hosts(kimi):
    check([(kimi, {}, {"mesh": "dp=2,tp=2,ep=4"} | ALL_TO_ALL | placed([1, 2], 8, 4, 4))], 4, hosts=2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("hosts", [1, 2])
def test_each_alone_on_every_kind_of_mesh(kimi, hosts):
    by_rank, in_rank = {"experts": ["dp"], "expert_width": []}, {"experts": ["tp"], "expert_width": []}
    meshes = [
        {"mesh": "dp=4,ep=4"} | ALL_TO_ALL,
        {"mesh": "tp=4,ep=2"} | ALL_TO_ALL,
        {"mesh": "dp=2,tp=2,ep=1", "sharding": by_rank} | ALL_TO_ALL,
        {"mesh": "dp=2,tp=2,ep=1", "sharding": in_rank, "redundant_experts": 2} | ALL_TO_ALL,
        {"mesh": "dp=2,tp=2,ep=2", "dispatch": "all-gather"} | placed([1, 2], 8, 2, 2),
    ]
    check([(kimi, {}, mesh) for mesh in meshes], 4, hosts)


@pytest.mark.exhaustive
def test_every_format_and_family_follows_its_experts(tmp_path, kimi):
    """FP8, NVFP4, and MXFP4 in latent experts, as published; Orbax; and conversion while loading."""
    convert(kimi, converted := tmp_path / "orbax", {"experts": "int4"}, lambda _: None)
    names = "kimi-k2", "glm-5", "kimi-k3"
    cases = [(releases.write_release(tmp_path / name, name), {}) for name in names]
    own = {"mesh": "dp=2,ep=2", "redundant_experts": 2} | ALL_TO_ALL
    check([(*case, own) for case in [*cases, (converted, {}), (kimi, {"weights": "fp8"})]], 2)
