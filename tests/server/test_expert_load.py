"""A server on two devices, with all-to-all dispatch and a placement: its results, its load, and `ascua place`."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest

import ascua
from ascua.cli import parse_arguments
from ascua.server.engine.options import Options
from ascua.server.http.auth import Keys
from ascua.server.http.errors import ApiError
from support.live import Client, serving
from support.oracle import recorded

LAYERS = {"0": [[3, 0, 1], [1, 2, 3]], "1": [[2, 0, 3], [0, 2, 1]]}
SIZES = ["--dtype=float32", "--kv-tokens=1024", "--max-running=2", "--max-step-tokens=8", "--speculate=off"]


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    (path := tmp_path_factory.mktemp("placed") / "placement.json").write_text(json.dumps({"layers": LAYERS}))
    flags = ["--cpu-devices=2", "--mesh=dp=2", "--dispatch=all-to-all", f"--expert-placement={path}"]
    with serving(tiny_model, *SIZES, *flags, "--operator-key=secret", key="secret") as client:
        assert client.get("/expert_load").json()["load"] == [[0] * 4] * 2  # warm-up does not count
        yield client


def score(server, prompts):
    fields = {"prompt": prompts, "max_tokens": 1, "echo": True, "logprobs": 0}
    return [
        each["logprobs"]["token_logprobs"][1:-1]
        for each in server.post("/v1/completions", json=fields).json()["choices"]
    ]


def test_it_gives_transformers_log_probabilities(server):
    runs = recorded("tiny-granitemoe")["runs"]
    for got, run in zip(score(server, [run["prompt"] for run in runs]), runs, strict=True):
        np.testing.assert_allclose(got, run["logprobs"][: len(got)], rtol=0, atol=0.002)


def test_the_load_has_every_token_and_no_padding_until_it_is_reset(server):
    server.get("/expert_load?reset=true")
    score(server, [list(range(10, 41)), [7, 8]])
    report = server.get("/expert_load").json()
    load, devices = np.array(report["load"]), np.array(report["device_load"])
    assert load.shape == (2, 4) and load.sum(axis=1).tolist() == devices.sum(axis=1).tolist() == [2 * 33] * 2
    assert load[0, 0] < devices[0, 0] < 2 * 33 - load[0, 2]  # these have one copy each, and the others share theirs
    assert server.get("/expert_load?reset=true").json() == report
    assert not np.any(server.get("/expert_load").json()["load"])


@pytest.mark.exhaustive
def test_an_experts_count_is_the_same_under_any_placement(server, tiny_model):
    engine = ascua.Engine(tiny_model, dtype="float32", kv_tokens=64, max_running=1, max_step_tokens=1, speculate="off")
    engine.generate(prompt := list(range(60, 90)), max_tokens=1)
    server.get("/expert_load?reset=true")
    score(server, [prompt])
    assert server.get("/expert_load").json()["load"] == engine._core.expert_load.report()["load"]


def test_the_heat_map_has_a_cell_for_each_expert(server):
    score(server, [[1, 2, 3]])
    response = server.get("/expert_load?format=svg")
    paths = ElementTree.fromstring(response.text).findall(".//{*}path")
    assert response.headers["content-type"] == "image/svg+xml" and sum(each.get("d").count("M") for each in paths) == 8
    assert server.get("/expert_load?format=png").status_code == 400


def test_only_a_replica_without_any_keys_shows_it_to_anyone():
    refusals = [keys.admit("Bearer k", "/expert_load") for keys in (Keys([], []), Keys(["k"], []), Keys([]))]
    assert [isinstance(each, ApiError) for each in refusals] == [False, True, True]


def test_place_reads_the_server_with_its_operators_key(server, tmp_path):
    def place(*words):
        arguments = parse_arguments(["place", server.url, "--ep=2", f"--out={tmp_path}/made.json", *words])
        arguments.run(arguments)

    score(server, [[4, 5, 6]])
    with Client(server.url) as stranger:
        assert stranger.get("/expert_load").status_code == 401
    with pytest.raises(ValueError, match="gave no /expert_load: HTTP 401"):
        place()
    place("--operator-key=secret", "--redundant-experts=2")
    assert Options(expert_placement=tmp_path / "made.json").placement.redundant == 2
