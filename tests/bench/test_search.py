"""`ascua plan`'s search, its reasons and its launch lines."""

import json
import shlex
from dataclasses import replace

import numpy as np
import pytest

from ascua.bench.plan import published
from ascua.bench.plan.known import EAGLE_HEAD
from ascua.bench.plan.launch_lines import launch_lines
from ascua.bench.plan.plot import check_path, plot_search
from ascua.bench.plan.run import Question, plan
from ascua.bench.plan.search import DEFAULT
from ascua.bench.plan.search_text import SPEED, THROUGHPUT, print_published
from ascua.bench.plan.text import print_plan
from ascua.bench.plan.workload import Workload
from ascua.cli import parse_arguments
from ascua.server.engine.options import Options
from ascua.server.flags.engine import options_of

STUDY = Question(gpus=16, input_tokens=32768, output_tokens=1024)
FEW = {"kv_dtype": "fp8", "mesh": "ep=8,cp=1", "language_model_only": True, "dispatch": "all-gather"}  # so it is quick
AIR = {"mesh": "tp=4,ep=4", "layers": 8}


def searched(model, flags, question):
    return plan(model, Options(**flags), question, flags)


@pytest.fixture(scope="module")
def study():
    return searched("kimi-k2.6", FEW, STUDY)


def test_it_tries_replicas_pipelines_pools_and_more_streams_than_a_servers_default(study):
    search = study["search"]
    kinds = {each["kind"]: each for each in search["layouts"]}
    assert kinds.keys() == {"1 x 16 GPUs", "2 x 8 GPUs", "1 x 16 GPUs, pipelined", "prefill and decode pools", DEFAULT}
    assert kinds[DEFAULT]["best"]["streams"] <= 256 < search["best"]["streams"]
    assert kinds[DEFAULT]["share_of_best"] < 0.8 and kinds["1 x 16 GPUs"]["loses_most_to"] == "collectives"
    for each in search["frontier"]:
        assert sum(servers["count"] * servers["gpus"] for servers in each["servers"]) == 16
        assert sum(each["gpu_seconds_per_token"].values()) == pytest.approx(1 / each[THROUGHPUT])
        assert each["binds"].startswith(max(each["breakdown"], key=each["breakdown"].get))
        assert each["streams"] * each[SPEED] >= 0.999 * 16 * each[THROUGHPUT]


def test_no_layout_lies_beyond_the_frontier(study):
    frontier = np.array([(each[SPEED], each[THROUGHPUT]) for each in study["search"]["frontier"]])
    assert (np.diff(frontier[:, 0]) < 0).all() and (np.diff(frontier[:, 1]) > 0).all()
    for kind in study["search"]["layouts"]:
        assert all((frontier >= 0.99 * np.array(point)).all(axis=1).any() for point in kind["frontier"])


def test_it_is_printed_and_drawn(study, tmp_path, capsys):
    print_plan(json.loads(json.dumps(study, allow_nan=False)))
    printed = capsys.readouterr().out
    assert all(line["command"] in printed for line in study["search"]["best"]["launch"])
    assert f"What binds: {study['search']['best']['binds']}" in printed
    plot_search(study, path := tmp_path / "frontier.png")
    assert path.read_bytes().startswith(b"\x89PNG")
    for wrong in (tmp_path / "frontier.txt", tmp_path / "missing/frontier.png"):
        with pytest.raises(ValueError, match="--plot must be"):
            check_path(wrong)


def test_the_launch_lines_start_a_server_that_holds_the_answers_streams(study):
    best = study["search"]["best"]
    arguments = parse_arguments(shlex.split(best["launch"][0]["command"])[1:])
    options, (servers,) = options_of(arguments), best["servers"]
    assert (arguments.model, options.kv_dtype, options.mesh) == ("moonshotai/Kimi-K2.6", "fp8", servers["mesh"])
    alone = plan(arguments.model, options, replace(STUDY, gpus=servers["gpus"]))
    assert min(alone["pool_streams"], alone["max_running"]) * servers["count"] >= best["streams"]
    assert sum(alone["bytes_per_gpu"].values()) == pytest.approx(alone["budget_bytes_per_gpu"], rel=1e-3)


def test_launch_lines_give_every_gpu_to_one_server_and_the_router_knows_them_all():
    common = {"dispatch": "all-gather", "max_step_tokens": 8192, "drafts": 2}
    prefill = common | {"role": "prefill", "count": 2, "gpus": 4, "mesh": "tp=4"}
    decode = common | {"role": "decode", "count": 1, "gpus": 16, "mesh": "dp=16", "max_running": 64}
    *servers, router = launch_lines("M", [prefill, decode], 8, {"sharding": "my rules.toml", "layers": None}, "mtp")
    words = [shlex.split(each["command"]) for each in servers]
    assert [each["host"] for each in servers] == ["host0", "host1", "host2", "host2"]
    assert [each[0] for each in words[2:]] == ["CUDA_VISIBLE_DEVICES=0,1,2,3", "CUDA_VISIBLE_DEVICES=4,5,6,7"]
    parsed = [parse_arguments(each[each.index("serve") :]) for each in words]
    assert [(each.host_index, each.draft_tokens) for each in parsed] == [(0, 2), (1, 2), (None, None), (None, None)]
    assert {(each.sharding, each.speculate) for each in parsed} == {("my rules.toml", "mtp")}
    routes = parse_arguments(shlex.split(router["command"])[1:])
    assert routes.decode + routes.prefill == [
        f"http://{each.host}:{each.port}" for each in parsed if not each.host_index
    ]


def test_targets_are_met_or_it_says_how_near_it_comes(capsys):
    def search(**targets):
        return searched("glm-4.5-air", AIR, Question(replicas=2, **targets))

    free = search()["search"]["best"]
    targets = {"max_tpot_ms": 250 / free[SPEED], "max_ttft_ms": 900 * free["ttft_seconds"]}
    bound = search(**targets)["search"]["best"]
    assert bound[SPEED] >= 4 * free[SPEED] and bound["ttft_seconds"] <= 0.9 * free["ttft_seconds"]
    assert bound[THROUGHPUT] < free[THROUGHPUT] and bound["streams_limited_by"] == "the latency target"
    assert bound["servers"][0]["count"] == 2
    print_plan(none := search(max_tpot_ms=0.01))
    assert not none["search"]["best"] and "0.01 ms a token: the fastest stream takes" in capsys.readouterr().out


def test_drafts_are_used_as_far_as_they_are_accepted():
    def fastest(length):
        search = searched("glm-4.5-air", AIR, Question(acceptance_length=length))["search"]
        return search["frontier"][0]["servers"][0]["drafts"], search["frontier"][0][SPEED]

    (none, plain), (most, fast) = fastest(1), fastest(3.5)
    assert (none, most) == (0, 3) and plain < fast < 3.5 * plain


def test_a_trace_counts_each_request_by_its_work(tmp_path):
    requests = [(1024, 10, [1, 2]), (2048, 30, [1, 2, 3, 4])]
    records = [{"timestamp": 0, "input_length": i, "output_length": o, "hash_ids": ids} for i, o, ids in requests]
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, records)))
    work = Workload.of_trace(path, 4096)
    assert (work.input_tokens, work.new_tokens, work.prefill_context, work.longest_tokens) == (1536, 1024, 1024, 2078)
    assert work.held_tokens == (1034 + 3 * 2078) / 4 and Workload.of_trace(path, 2000).longest_tokens == 2000
    cached, cold = (searched("glm-4.5-air", AIR, Question(trace=path, cache_hit_rate=rate)) for rate in (None, 0))
    assert cached["workload"]["cache_hit_rate"] == pytest.approx(1 / 3)
    assert 1.2 < cached["search"]["best"][THROUGHPUT] / cold["search"]["best"][THROUGHPUT] < 1.6


def test_a_request_that_no_layout_holds_is_said_to_be():
    search = searched("glm-4.5-air", AIR, Question(input_tokens=200_000))["search"]
    assert search["why_none"] == "no layout holds the model and a request of 201,024 tokens"


@pytest.mark.parametrize(
    ("flags", "question", "message"),
    [
        ({}, {"gpus": 16, "replicas": 3}, "16 GPUs do not make 3 replicas"),
        ({}, {"gpus": 24, "replicas": 2}, "24 GPUs do not make 2 replicas"),
        (AIR, {"trace": "trace.jsonl", "input_tokens": 5}, "--trace has its own lengths"),
        ({"role": "prefill"}, {"max_ttft_ms": 5}, "does nothing with --role prefill"),
    ],
)
def test_a_question_that_contradicts_itself_is_refused(flags, question, message):
    with pytest.raises(ValueError, match=message):
        searched("glm-4.5-air", flags, Question(**question))


def test_published_points_stand_beside_a_like_workload_only(study):
    frontier = [{SPEED: 50, THROUGHPUT: 7}, {SPEED: 20, THROUGHPUT: 9}]
    fast, full = published.beside("Kimi-K2.5", "h200", Workload.of_lengths(7168, 1024), frontier)
    assert (fast[f"frontier_{THROUGHPUT}"], full[f"frontier_{THROUGHPUT}"]) == (None, 9)
    assert full["published"]["total_tokens_per_second_per_gpu"] == pytest.approx(1175)
    assert not study["search"]["published"]


@pytest.mark.parametrize(
    "set_up",
    [
        pytest.param(each, id=f"{number}", marks=() if each.prefill and each.gpu == "h200" else pytest.mark.exhaustive)
        for number, each in enumerate(published.SET_UPS)
        if each.source != published.TILERT  # which has none of the launches that bind one stream here
    ],
)
def test_a_published_set_up_is_estimated_within_a_factor_of_two(set_up, capsys):
    rows = published.compare(set_up)
    for row in rows:
        assert all(1 / 2 < row["estimate"][name] / value < 2 for name, value in row["published"].items())
    print_published({"published": rows, "not_estimated": published.NOT_ESTIMATED})
    assert set_up.source in capsys.readouterr().out


@pytest.mark.exhaustive
def test_a_known_head_needs_no_download():
    search = searched("kimi-k2.6", {"mesh": "tp=8,ep=1", "speculate": EAGLE_HEAD}, Question(max_tpot_ms=8))["search"]
    assert search["is_acceptance_assumed"] and f"--speculate {EAGLE_HEAD}" in search["best"]["launch"][0]["command"]
