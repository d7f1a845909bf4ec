import json
import logging
import signal
import subprocess

import msgspec
import numpy as np
import pytest

from ascua.bench.plan.known import GLM_4_7
from ascua.bench.sweep.noise import TIMED, differ, summarise
from ascua.bench.sweep.record import Record, resume
from ascua.bench.sweep.report import _rate
from ascua.bench.sweep.run import _compare
from ascua.cli import parse_arguments
from ascua.server.engine.hosts import Hosts
from ascua.server.engine.options import Options
from support.live import COMMAND, wait_for, with_support
from support.network import ADDRESSES, SECRET, started, two_hosts

QUICK = "--context 6 --steps 4 --max-step-tokens 4 --dtype float32"


def sweep(*words, out):
    """What it printed and logged, and its JSON."""
    command = [*COMMAND, "sweep", *words, "--out", out]
    said = subprocess.run(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=600)
    assert said.returncode == 0, said.stdout
    return said.stdout, saved(out)


def sweep_here(*words):
    arguments = parse_arguments(["sweep", *map(str, words)])
    arguments.run(arguments)


def saved(folder):
    return json.loads((folder / "sweep.json").read_text())


def counts(rows):
    """All but the times."""
    timed = {*TIMED, "samples", "spread", "within_noise_of"}
    return [{name: value for name, value in row.items() if name not in timed} for row in rows]


@pytest.mark.slow
def test_a_sweep_writes_its_table_json_plot_and_traces(tiny_model, tmp_path):
    flags = f"--cpu-devices 2 --mesh tp=2,ep=2 --mesh dp=2,ep=1 --weights int4 --skew 0,50 --batch 1,2 {QUICK}"
    table, report = sweep(tiny_model, *flags.split(), "--trace", "--repeats", "1", out=tmp_path)
    rows = report["rows"]
    assert [report[name] for name in ("model", "devices", "device", "context")] == [str(tiny_model), 2, "cpu", 6]
    assert len(rows) == table.count("int4/auto/auto") == 8 and all(row["largest_gap"] < 0.002 for row in rows)
    for row in rows:
        choices = row["batch"] * 4 * 2 * 2  # steps, layers and experts for each token
        if row["mesh"].endswith("ep=1"):
            assert (row["expert_rows"], row["imbalance"]) == ([choices] * 2, 1)
        elif row["skew"]:
            assert (row["expert_rows"], row["imbalance"]) == ([choices, 0], 2)
        else:
            assert sum(row["expert_rows"]) == choices and all(row["expert_rows"])
        assert np.sum(row["load"], 1).tolist() == [choices / 2] * 2
        assert np.sum(row["prefill_load"], 1).tolist() == [row["batch"] * 6 * 2] * 2
        assert all(layer[2:] == [0, 0] for layer in row["load"]) == bool(row["skew"])
        assert row["estimate"]["step_ms"] == pytest.approx(1000 * sum(row["estimate"]["breakdown"].values()))
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
    assert sorted(path.name for path in tmp_path.glob("*.svg")) == ["load-1.svg", "load-5.svg"]
    assert len(list(tmp_path.glob("trace-*/**/*.xplane.pb"))) == 8


@pytest.mark.slow
def test_a_killed_sweep_goes_on_and_its_json_alone_repeats_it(tiny_model, tmp_path, caplog):
    (rules := tmp_path / "rules.toml").write_text("head_vocab = []\n")
    (text := tmp_path / "text.txt").write_text("Seven herons stood in the shallows, and none of them moved.")
    flags = f"--sharding none --sharding {rules} --data {text} --batch 2 --layers 1 {QUICK} --context 6,9 --repeats 2"
    words, out = [tiny_model, *flags.split()], tmp_path / "first"
    with started([*COMMAND, "sweep", *words, "--out", out]) as process:
        wait_for(lambda: process.poll() or (out / "sweep.json").exists(), 300)
    assert process.returncode == -signal.SIGKILL and not (before := saved(out))["finished"]

    sweep_here(*words, "--out", out)
    rows = (first := saved(out))["rows"]
    assert first["finished"] and rows[0]["samples"]["step_ms"][0] == before["rows"][0]["samples"]["step_ms"][0]
    assert [(row["sharding"], row["context"]) for row in rows] == [(a, b) for a in ("none", str(rules)) for b in (6, 9)]
    assert all(len(row["samples"]["step_ms"]) == 2 and row["spread"]["step_ms"] > 0 and row["agrees"] for row in rows)
    assert bytes(first["study"]["tokens"]) == text.read_bytes()[:18]

    rules.unlink()
    text.unlink()
    caplog.clear()
    with caplog.at_level(logging.INFO, "ascua"):
        sweep_here("--rerun", out, "--out", tmp_path / "again")
    again = saved(tmp_path / "again")
    assert again["study"] == first["study"] and counts(again["rows"]) == counts(rows)
    assert [str(rules) in line for line in caplog.messages if line.startswith("Round")] == [False, True, False, True]


@pytest.mark.exhaustive
def test_each_file_of_rules_is_followed(tiny_model, tmp_path):
    (rules := tmp_path / "rules.toml").write_text('experts = "tp"\nexpert_width = []\n')
    flags = f"--cpu-devices 2 --mesh tp=2,ep=1 --sharding none --sharding {rules} --batch 2 --repeats 1 {QUICK}"
    rows = sweep(tiny_model, *flags.split(), out=tmp_path)[1]["rows"]
    assert [sum(row["expert_rows"]) for row in rows] == [64, 32]  # by the rules, a row goes to one device


@pytest.mark.exhaustive
def test_pipelines_dispatch_and_placements_do_the_same_work(tiny_model, tmp_path):
    (placement := tmp_path / "placed.json").write_text(json.dumps({"layers": dict.fromkeys("01", ([3, 0], [1, 2]))}))
    flags = "--cpu-devices 2 --mesh dp=2,ep=2 --mesh pp=2 --dispatch all-gather --dispatch all-to-all --batch 1,4"
    flags += f" --expert-placement none --expert-placement {placement} --repeats 1 {QUICK}"
    report = sweep(tiny_model, *flags.split(), out=tmp_path)[1]
    rows = [row for row in report["rows"] if row["batch"] == 4]
    assert [(row["dispatch"], "pp" in row["mesh"]) for row in rows] == [
        *[("all-gather", False)] * 2,
        *[("all-to-all", False)] * 2,
        ("all-gather", True),
    ]
    assert all("pp" in each["mesh"] for each in report["skipped"])
    assert all(row["prefill_load"] == rows[0]["prefill_load"] and row["tokens_per_step"] == 1 for row in rows)
    assert rows[1]["expert_rows"][0] == np.array(rows[1]["load"])[:, [3, 0]].sum()


@pytest.mark.exhaustive
def test_two_hosts_go_on_from_what_the_leader_kept(tiny_model, tmp_path):
    flags = f"--cpu-devices 1 --mesh tp=2,ep=2 --mesh pp=2 --batch 2 --repeats 2 {QUICK}"
    flags += f" --coordinator {ADDRESSES[0]}:7000 --hosts 2"

    def start(there, index):
        words = [*there[index], *COMMAND, "sweep", tiny_model, *flags.split(), "--host-index", index]
        return started([*words, "--out", tmp_path / str(index)], env=with_support() | SECRET)

    with two_hosts() as there, start(there, 0), start(there, 1):
        wait_for((tmp_path / "0" / "sweep.json").exists, 300)
    (kept,) = saved(tmp_path / "0")["rows"]
    with two_hosts() as there, start(there, 0) as leader, start(there, 1) as follower:
        assert [leader.wait(300), follower.wait(300)] == [0, 0]
    first, second = (row["samples"]["step_ms"] for row in saved(tmp_path / "0")["rows"])
    assert first[:1] == kept["samples"]["step_ms"] and len(first) == len(second) == 2


def narrow_glm(folder):
    widths = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size"], 128)
    counts = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "n_routed_experts": 8, "num_experts_per_tok": 2}
    config = GLM_4_7 | widths | counts | {"num_attention_heads": 2, "num_key_value_heads": 1}
    (path := folder / "config.json").write_text(json.dumps(config))
    return [str(path), "--random-weights"]


@pytest.mark.slow
def test_every_draft_is_verified_however_few_are_accepted(tmp_path):
    flags = "--speculate mtp --draft-tokens 2 --batch 1,2 --context 6 --steps 12 --max-step-tokens 6"
    table, report = sweep(*narrow_glm(tmp_path), *flags.split(), out=tmp_path)
    assert "Drafts a step" in table and [row["drafts_per_step"] for row in report["rows"]] == [2, 2]
    for row in report["rows"]:
        assert row["expert_rows"] == [row["batch"] * 12 * 3 * 2]  # steps, tokens in each, and experts for a token
        assert 1 <= row["tokens_per_step"] < 3 and row["estimate"]["breakdown"]["draft head"]


def test_what_cannot_run_is_skipped_and_no_earlier_sweep_is_lost(tiny_model, tmp_path, capsys, caplog):
    # The first of four long prompts would pass the model's context while the others are prefilled.
    flags = "--batch 1,4 --context 6,1900 --steps 2 --repeats 1 --max-step-tokens 16 --layers 1 --kernels reference"
    sweep_here(tiny_model, *flags.split(), "--out", tmp_path)
    report = saved(tmp_path)
    assert [(row["context"], row["batch"]) for row in report["rows"]] == [(6, 1), (6, 4), (1900, 1)]
    assert [(each["context"], each["batch"]) for each in report["skipped"]] == [(1900, 4)]
    assert "the model was made for 2048" in capsys.readouterr().out
    with pytest.raises(ValueError, match="give another --out"):
        sweep_here("--rerun", tmp_path, "--out", tmp_path)

    study, path = report["study"], tmp_path / "sweep.json"
    for broken, message in [
        ({"rows": []}, "is from an older release"),
        ({"study": study | {"grid": study["grid"] | {"batch": [0]}}}, r"grid.batch\[0\]"),
        ({"study": study | {"options": {"colour": 1}}}, "'colour' is not an option"),
        ({"study": study | {"sources": {"ring.py": "pass"}}}, "ring.py is absent, or is not as it was"),
        ({"study": study | {"tokens": [259]}}, "not among the model's 259"),
    ]:
        path.write_text(json.dumps(broken))
        with pytest.raises(ValueError, match=message):
            sweep_here("--rerun", path, "--out", tmp_path)

    path.write_text(json.dumps(report | {"finished": False}))
    fresh = msgspec.convert(report | {"rows": [], "setup": report["setup"] | {"weights": "other"}}, Record)
    assert resume(fresh, path, Hosts(Options())) is fresh and "differs in its weights" in caplog.text
    assert json.loads((tmp_path / "sweep-unfinished.json").read_text())["rows"] == report["rows"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--speculate ngram", "give --speculate mtp or a draft head"),
        ("--draft-tokens 2", "give --speculate mtp or a draft head"),
        ("--mesh tp=1 --mesh tp=2", "--mesh tp=2 cannot work"),
        ("--context 6,300000", r"--context and --steps need \d+ tokens"),
        ("--batch 1,9 --max-step-tokens 8", "--batch 9 needs a --max-step-tokens of at least 9"),
        ("--sharding none --sharding absent.toml", "absent.toml: No such file"),
        ("--rerun sweep.json", "--random-weights does nothing with --rerun"),
    ],
)
def test_what_can_never_run_is_refused_before_anything_is_timed(tmp_path, flags, message):
    with pytest.raises(ValueError, match=message):
        sweep_here(*narrow_glm(tmp_path), *flags.split(), "--out", tmp_path)
    assert not (tmp_path / "sweep.json").exists()


def test_the_trace_variable_is_a_switch_here_and_a_file_elsewhere(monkeypatch):
    for value, switch, file in [("1", True, "None"), ("off", False, "None"), ("a.jsonl", False, "a.jsonl")]:
        monkeypatch.setenv("ASCUA_TRACE", value)
        assert (parse_arguments(["sweep"]).trace, str(parse_arguments(["bench"]).trace)) == (switch, file)


def test_one_difference_in_twenty_is_taken_for_real_by_chance():
    rng = np.random.default_rng(0)
    pairs = np.exp(rng.normal(size=(400, 2, 3)) * 0.03)
    assert 0.01 < np.mean([differ(*pair) for pair in pairs]) < 0.07
    assert np.mean([differ(ones, 1.2 * others) for ones, others in pairs]) > 0.95


def test_rows_are_set_against_the_best_that_did_the_same_work():
    samples = [[100, 104, 96], [98, 103, 95], [50, 51, 49], [10, 10.1, 9.9], [200, 201, 202]]
    rows = [{"skew": 0, "context": 8, "batch": 1, "agrees": True, "samples": dict.fromkeys(TIMED, s)} for s in samples]
    rows[3]["batch"], rows[4]["agrees"] = 2, False
    summarise(rows)
    assert [row["within_noise_of"]["decode"] for row in rows] == [[1], [0], [], [], []]
    cells = ["100 ±4%, best (noise)", "98 ±4%, -2% (noise)", "50 ±2%, -50%", "10 ±1%", "201 ±0%"]
    assert [_rate(row, rows, "decode") for row in rows] == cells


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
