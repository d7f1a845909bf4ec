"""The cost model's strategies, and its calibration."""

import json
from dataclasses import replace
from itertools import starmap

import numpy as np
import pytest

from ascua.bench.load.trace import TraceRequest
from ascua.bench.plan.calibration import calibrate
from ascua.bench.plan.opening import open_planner
from ascua.bench.plan.replica import Replica, Setting
from ascua.bench.plan.run import Question, plan
from ascua.bench.plan.text import print_plan
from ascua.bench.plan.workload import Workload
from ascua.bench.support.virtual_server import VirtualServer
from ascua.kernels import hopper
from ascua.server.engine.options import Options
from ascua.server.engine.planner.costs import Costs, Times
from ascua.server.engine.planner.links import Links
from ascua.server.engine.planner.machine import suppose_machine
from ascua.server.engine.planner.pace import Pace
from ascua.server.engine.planner.roofline import Step
from ascua.server.engine.planner.trials import estimate_trial
from ascua.sharding.mesh import Mesh
from ascua.sharding.traffic import Collective

H200 = "NVIDIA H200"


@pytest.fixture(scope="module")
def kimi():
    options = Options(kv_dtype="fp8")
    return open_planner("kimi-k2.6", options, suppose_machine("h200", 16, 8, options), hopper.kernels())[0]


def test_a_ring_crosses_hosts_on_all_their_cards_and_an_all_to_all_on_each_senders(kimi):
    def seconds(kind, axes, mesh):
        Links(mesh, kimi.machine).run(times := Times(), "dispatch to the experts", [Collective(kind, axes, 3e9)])
        return times.total

    card, link = 0.8 * 50e9, 0.8 * 450e9
    assert seconds("all-gather", ("dp",), Mesh(dp=16)) == pytest.approx(30e-6 + 3e9 / (8 * card))
    assert seconds("all-gather", ("dp",), Mesh(dp=2, tp=8)) == pytest.approx(30e-6 + 3e9 / card)
    assert seconds("ragged-all-to-all", ("dp",), Mesh(dp=16)) == pytest.approx(30e-6 + 3e9 * 8 / 15 / card)
    assert seconds("all-reduce", ("tp",), Mesh(dp=2, tp=8)) == pytest.approx(8e-6 + 3e9 / link)


def test_auto_takes_the_dispatch_that_is_estimated_best_except_on_a_cpu(kimi):
    wide = replace(kimi, options=replace(kimi.options, max_step_tokens=2**17, max_running=8192))
    assert kimi.consider(Mesh(tp=16, ep=16)).decoder.layout.dispatch == "all-gather"
    assert wide.consider(Mesh(dp=128, ep=128)).decoder.layout.dispatch == "all-to-all"
    on_cpu = replace(wide, machine=replace(wide.machine, on_cpu=True))
    assert on_cpu.consider(Mesh(dp=128, ep=128)).decoder.layout.dispatch == "all-gather"


def test_redundant_experts_take_memory_and_are_read(kimi):
    plain, spare = (
        replace(kimi, options=replace(kimi.options, redundant_experts=count)).consider(Mesh(dp=16, ep=16), "all-gather")
        for count in (0, 32)
    )
    assert spare.footprint.weights - plain.footprint.weights == pytest.approx(60 * 2 * 3 * 7168 * 2048 * 4.5 / 8, 0.01)
    assert 1.03 < spare.estimate.breakdown["weights"] / plain.estimate.breakdown["weights"] < 416 / 384


def test_a_pipeline_overlaps_streams_and_chunks_but_not_one_stream(kimi):
    one, two = (Pace(kimi.shard(Mesh(tp=8, pp=pp), "all-gather"), kimi.machine) for pp in (1, 2))
    assert 1.1 < two.token(1, 8192).total / one.token(1, 8192).total < 1.2
    assert 1 < two.token(128, 8192).total / one.token(64, 8192).total < 1.1
    for chunks, speed_up in {1: 1, 16: 32 / 17}.items():
        plain, piped = (each.prompt_seconds(chunks * 4096, 4096, 4096) for each in (one, two))
        assert 0.95 * speed_up < plain / piped < speed_up


def test_a_server_takes_a_pipeline_only_if_nothing_else_fits(kimi):
    options = replace(kimi.options, mesh="ep=1,cp=1", max_step_tokens=16, max_running=16)
    ranked = replace(kimi, options=options).rank()
    assert {each.mesh.pp for each in ranked} == {1}
    least = min(each.footprint.weights + each.footprint.working for each in ranked)
    assert replace(kimi, options=options, machine=replace(kimi.machine, budget=least)).choose().mesh.pp > 1


def write_sweep(path, kimi, costs, device=H200):
    """As a machine with those costs would have timed it."""
    rows, chosen = [], kimi.consider(Mesh(tp=8, ep=8, cp=8), "all-gather")
    for batch, context in [(1, 128), (16, 128), (256, 128), (1, 65536), (128, 65536)]:
        machines = kimi.machine, replace(kimi.machine, costs=costs)
        estimate, timed = (estimate_trial(chosen, machine, batch, context) for machine in machines)
        rows.append(timed | {"batch": batch, "context": context, "skew": 0, "agrees": True, "estimate": estimate})
    rows.append(rows[0] | {"skew": 1, "step_ms": 1000})
    path.write_text(json.dumps({"device": device, "rows": rows}))
    return path


def test_a_sweep_gives_back_the_costs_that_its_rows_can_tell_apart(kimi, tmp_path, capsys):
    true = Costs(matmul_memory_share=0.5, attention_flops_share=0.45, network_share=0.1)
    costs, report = calibrate([write_sweep(tmp_path / "sweep.json", kimi, true).parent])
    assert (costs.matmul_memory_share, costs.attention_flops_share) == pytest.approx((0.5, 0.45), rel=0.03)
    assert "network_share" in report["still_assumed"] and costs.network_share == Costs().network_share
    assert report["times"] == 10 and report["median_error_after"] < 0.01 < 0.1 < report["median_error_before"]

    options = Options(mesh="tp=4,ep=4", layers=4)
    assumed, fitted = (plan("glm-4.5-air", options, Question(calibrate=each)) for each in ([], [tmp_path]))
    assert fitted["breakdown"]["weights"] > 1.3 * assumed["breakdown"]["weights"]
    print_plan(fitted)
    assert "Costs fitted to 10 times, measured on NVIDIA H200" in capsys.readouterr().out


def test_a_check_gives_the_kernels_shares_and_a_launch(tmp_path):
    def case(seconds, limit, bound="memory", status="passed"):
        return {"status": status, "seconds": seconds, "limit_seconds": limit, "bound": bound}

    cases = {
        "choose kimi 64 tokens": case(3e-6, 1e-8),
        "matmul kimi ep=8 experts down int4 decode 64": case(203e-6, 100e-6),
        "matmul kimi dense bf16 decode 1": case(1, 1e-6, status="failed"),
        "expanded kimi tp=8 fp8 prefill 2048": case(1006e-6, 400e-6, "compute"),
        "engine kimi tp fp8": {"status": "passed", "decode_step_ms": {"1": 1}},
        "latent kimi tp=8 fp8 decode 64": {"status": "skipped"},
    }
    (path := tmp_path / "check.json").write_text(json.dumps({"device": H200, "cases": cases}), "utf-16")
    costs, report = calibrate([path])
    found = {each["cost"]: each["measured"] for each in report["replaced"]}
    want = {"pallas_seconds": 3e-6, "matmul_memory_share": 0.5, "attention_flops_share": 0.4}
    assert found == pytest.approx(want, rel=0.01) and costs == Costs(**found)


@pytest.mark.parametrize(
    ("report", "message"),
    [
        ([], "is not a report"),
        ({"device": H200}, "is not a report"),
        (
            {"device": H200, "cases": {"choose a 64 tokens": {"status": "passed", "limit_seconds": 1, "seconds": -1}}},
            "-1",
        ),
        ({"device": "cpu", "cases": {}}, "was measured on a CPU"),
        ({"device": H200, "rows": [{"step_ms": 1}]}, "has no time to calibrate with"),
    ],
)
def test_a_report_that_says_nothing_of_a_gpu_is_refused(tmp_path, report, message):
    (path := tmp_path / "report.json").write_text(json.dumps(report))
    with pytest.raises(ValueError, match=message):
        calibrate([path])


@pytest.mark.parametrize("clients", [pytest.param(1, marks=pytest.mark.exhaustive), 12])
def test_the_steady_state_is_what_the_real_scheduler_gives_on_the_same_costs(kimi, clients):
    decoder, setting, requests = kimi.shard(Mesh(tp=8), "all-gather"), Setting("both", 8192), 8 * clients
    replica = Replica(decoder, kimi.options, kimi.machine, Workload.of_lengths(12000, 300))
    step = Step(decoder, kimi.machine)
    server = VirtualServer(replica.limits(setting), lambda groups: step.times(*starmap(step.spread, groups)).total)
    # Each client's replies have the same lengths, in an order of its own.
    lengths = np.random.default_rng(0).permuted(np.tile(np.arange(125, 500, 50), (clients, 1)), axis=1).T.ravel()
    trace = [
        TraceRequest(None, n - clients if n >= clients else None, 0, 12000, int(lengths[n]), 12000, np.uint64([n]))
        for n in range(requests)
    ]
    server.replay(trace, copies=1)
    estimated = replica.decode(setting, clients, 0, 1).tokens_per_second
    print(estimated, lengths.sum() / server.now)
    assert estimated == pytest.approx(lengths.sum() / server.now, rel=0.05)
