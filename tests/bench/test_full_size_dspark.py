"""DSpark heads at full size, beside K3's first four layers, compiled for GPUs that are not here."""

import json

import pytest

from ascua.bench.layer import on_eight_h200s
from ascua.bench.plan.compiled import OF_HEAD
from ascua.kernels import offline
from support import dspark
from support.published import DATA, needs_data

pytestmark = [
    needs_data,
    pytest.mark.optimised,
    pytest.mark.skipif(bool(offline.missing_packages()), reason="compiling for Hopper needs the test extra"),
]
CONFIGS = DATA / "newer/configs"


@pytest.mark.exhaustive
@pytest.mark.parametrize(("kind", "mesh"), [("k3", "tp=8,ep=8"), ("k3", "tp=8,cp=8,ep=8"), ("specforge", "tp=8,ep=8")])
def test_a_step_with_a_whole_block_fits(tmp_path, kind, mesh):
    config = dspark.FULL_SIZE if kind == "k3" else json.loads((CONFIGS / "draft-Kimi-K3-dspark.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"target_layer_ids": [0, 0, 2, 2, 3]}))
    options = {"layers": 4, "weights": "auto", "speculate": tmp_path, "max_running": 64}
    chosen, replica = on_eight_h200s(str(CONFIGS / "Kimi-K3.json"), mesh, **options)
    report, footprint = replica.decode(64, only=("forward", *OF_HEAD)), chosen.footprint
    assert footprint.limits.head_drafts == 7 and report["temp_bytes_per_gpu"] < footprint.working
    kernels = [each for each in report["kernels"] if each["name"] != "choose_experts"]  # which no DSpark head has
    assert not [each for each in kernels if each["spilled_bytes"]]
    # One is the model's and one the block's, so filling the head's pages attends to nothing.
    assert sum(each["name"].endswith("attention_fp8") for each in kernels) == 2
