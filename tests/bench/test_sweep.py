import json
import subprocess

import numpy as np
import pytest

from ascua.bench.plan.known import GLM_4_7
from ascua.bench.sweep.run import _compare
from ascua.cli import parse_arguments
from ascua.server.engine.options import Options
from support.live import COMMAND


@pytest.mark.slow
def test_a_sweep_writes_its_table_json_plot_and_traces(tiny_model, tmp_path):
    flags = "--cpu-devices 2 --mesh tp=2,ep=2 --mesh dp=2,ep=1 --weights int4 --dtype float32 --skew 0,50 --batch 1,2"
    flags += " --context 6 --steps 4 --max-step-tokens 4 --trace"
    table = subprocess.check_output([*COMMAND, "sweep", tiny_model, "--out", tmp_path, *flags.split()], text=True)
    rows = json.loads((tmp_path / "sweep.json").read_text())["rows"]
    assert len(rows) == table.count("int4/auto/auto") == 8 and all(row["largest_gap"] < 0.002 for row in rows)
    for row in rows:
        choices = row["batch"] * 4 * 2 * 2  # steps, layers and experts for each token
        if row["mesh"].endswith("ep=1"):
            assert (row["expert_rows"], row["imbalance"]) == ([choices] * 2, 1)
        elif row["skew"]:
            assert (row["expert_rows"], row["imbalance"]) == ([choices, 0], 2)
        else:
            assert sum(row["expert_rows"]) == choices and all(row["expert_rows"])
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
    assert len(list(tmp_path.glob("trace-*/**/*.xplane.pb"))) == 8


def narrow_glm(folder):
    widths = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size"], 128)
    counts = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "n_routed_experts": 8, "num_experts_per_tok": 2}
    config = GLM_4_7 | widths | counts | {"num_attention_heads": 2, "num_key_value_heads": 1}
    (path := folder / "config.json").write_text(json.dumps(config))
    return [str(path), "--random-weights", "--out", str(folder)]


@pytest.mark.slow
def test_every_draft_is_verified_however_few_are_accepted(tmp_path):
    flags = "--speculate mtp --draft-tokens 2 --batch 1,2 --context 6 --steps 12 --max-step-tokens 6"
    table = subprocess.check_output([*COMMAND, "sweep", *narrow_glm(tmp_path), *flags.split()], text=True)
    rows = json.loads((tmp_path / "sweep.json").read_text())["rows"]
    assert "Drafts a step" in table and [row["drafts_per_step"] for row in rows] == [2, 2]
    for row in rows:
        assert row["expert_rows"] == [row["batch"] * 12 * 3 * 2]  # steps, tokens in each, and experts for a token
        assert 1 <= row["tokens_per_step"] < 3


@pytest.mark.parametrize("flags", ["--speculate ngram", "--draft-tokens 2"])
def test_drafts_need_a_head(tmp_path, flags):
    arguments = parse_arguments(["sweep", *narrow_glm(tmp_path), *flags.split()])
    with pytest.raises(ValueError, match="give --speculate mtp or a draft head"):
        arguments.run(arguments)


@pytest.mark.parametrize(
    ("dtype", "gaps", "agrees"),
    [
        ("float32", [0, 0.001], True),
        ("float32", [0, 0.01], False),
        ("bf16", [0, 0.2], True),
        ("bf16", [1, 1], False),
        ("bf16", [0, np.nan], False),
    ],
)
def test_a_mesh_must_agree_with_the_first(dtype, gaps, agrees):
    assert _compare(np.array(gaps), np.zeros(2), Options(dtype=dtype))["agrees"] is agrees
