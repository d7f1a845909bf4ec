"""Every mesh gives the log-probabilities of one device, which test_parity.py ties to transformers'."""

from itertools import islice

import numpy as np
import pytest

from ascua.checkpoints.convert import convert
from support import releases
from support.meshed import assert_same, logprobs_of

EIGHT_WAYS = {"num_attention_heads": 8, "n_routed_experts": 16, "moe_intermediate_size": 96}
MODELS = {
    "gqa": ("glm-4.7", EIGHT_WAYS),  # with two KV heads, which tp copies
    "mla": ("kimi-k2.5", EIGHT_WAYS),
    "sparse": ("glm-5.2", EIGHT_WAYS | {"num_hidden_layers": 2, "indexer_types": ["full", "shared"]}),
}
# ep uses the devices of dp and tp, so it is alone when nothing else is split over them.
ONLY_EXPERTS = {name: [] for name in ("heads", "shared_width", "mlp_width", "embedding_vocab", "head_vocab")}
ALL_TOGETHER = {"mesh": "dp=2,tp=4,ep=4"}
EACH_ALONE = [{"mesh": "tp=8,ep=1"}, {"mesh": "dp=8,ep=1"}, {"mesh": "tp=8,ep=8", "sharding": ONLY_EXPERTS}]
INT4 = {"weights": "int4"}


def write(folder, kind):
    name, changes = MODELS[kind]
    return releases.write_release(folder, name, **changes)


def check(folder, kinds_and_meshes, hosts):
    """The first mesh of each model is read from Orbax, and is also tried with FP8 pages."""
    cases, fp8 = {}, INT4 | {"kv_dtype": "fp8"}
    for kind, (first, *others) in kinds_and_meshes.items():
        convert(
            source := write(folder / kind, kind),
            converted := folder / f"{kind}-int4",
            {"experts": "int4"},
            lambda _: None,
        )
        cases[kind] = (
            [(source, INT4), (source, fp8)],
            [(source, fp8 | first), (converted, first), *((source, INT4 | mesh) for mesh in others)],
        )
    wanted = iter(logprobs_of([case for alone, _ in cases.values() for case in alone]))
    found = iter(logprobs_of([case for _, meshed in cases.values() for case in meshed], devices=8, hosts=hosts))
    for _, meshed in cases.values():
        (want, want_fp8), (got_fp8, *exact) = islice(wanted, 2), islice(found, len(meshed))
        for got in exact:
            assert_same(got, want)
        # Rounding amplifies noise, so these are held to FP8's own error. Half its square estimates the KL divergence.
        assert 0 < np.mean((got_fp8 - want) ** 2) < 1.5 * np.mean((want_fp8 - want) ** 2)
        assert np.median(np.abs(got_fp8 - want_fp8)) < 0.002


@pytest.mark.slow
def test_each_model_on_one_mesh(tmp_path):
    """test_state.py has a sparse one."""
    check(tmp_path, {"gqa": [EACH_ALONE[0]], "mla": [ALL_TOGETHER]}, hosts=1)


@pytest.mark.slow
def test_one_model_on_two_hosts(tmp_path):
    folder = releases.write_release(tmp_path, "kimi-k2.5", num_hidden_layers=2)
    (got,), (want,) = logprobs_of([(folder, {"mesh": "dp=2,tp=2,ep=4"})], 4, hosts=2), logprobs_of([(folder, {})])
    assert_same(got, want)


@pytest.mark.exhaustive
@pytest.mark.parametrize("hosts", [1, 2])
@pytest.mark.parametrize("kind", MODELS)
def test_every_model_on_every_mesh(tmp_path, kind, hosts):
    check(tmp_path, {kind: [ALL_TOGETHER, *EACH_ALONE]}, hosts)


@pytest.mark.exhaustive
def test_other_formats_and_rules(tmp_path):
    """Shares that begin inside a block of scales, widths that nothing divides, and the reference kernels."""
    by_rank = {"experts": ["dp"], "expert_width": ["tp"], "shared_width": ["tp"], "head_vocab": ["dp"]}
    cases = [
        (releases.write_release(tmp_path / name, name), options)
        for name, options in {
            "kimi-k2": {"mesh": "dp=2,tp=2,ep=1", "sharding": by_rank},
            "glm-4.5-air": {"mesh": "dp=2,tp=2,ep=2", "kernels": "reference"},
            "moonlight": {"mesh": "dp=2,tp=2,ep=4"},
        }.items()
    ]
    for got, want in zip(
        logprobs_of(cases, devices=4), logprobs_of([(folder, {}) for folder, _ in cases]), strict=True
    ):
        assert_same(got, want)
