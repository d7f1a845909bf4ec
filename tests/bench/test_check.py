"""`ascua check`: what a CPU can run of it, and the GPU's cases compiled for one that is not here."""

import json
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import fields, replace
from itertools import product

import jax
import numpy as np
import psutil
import pytest

from ascua.bench import resources
from ascua.bench.check.cases import real_cases, small_cases
from ascua.bench.check.device import device_seconds, profiler
from ascua.bench.check.drafting import with_drafts
from ascua.bench.check.engine import (
    GENERATED,
    LEAST_SHARED,
    MEDIAN_TOLERANCE,
    TOP,
    WORST_TOLERANCE,
    EngineCase,
    compare_drafts,
)
from ascua.bench.check.engine_trial import TrialLoader
from ascua.bench.check.kernel import COMPILER_OPTIONS, KERNEL, KernelCase
from ascua.bench.check.problem import bytes_of
from ascua.bench.check.run import MOST_WORKERS
from ascua.bench.check.targets import judge_targets
from ascua.bench.check.workers import Limits, run_cases
from ascua.kernels import hopper, offline, reference
from ascua.kernels.backend import Kernels
from ascua.kernels.gpus import GPUS
from ascua.kernels.mosaic import SMS
from ascua.kernels.weights import Weights
from ascua.server.engine.messages import Logprob
from support.check_cases import Scripted
from support.check_engines import compile_engine
from support.live import with_folder

REAL, SMALL = ({case.name: case for case in cases()} for cases in (real_cases, small_cases))
ENGINES = [name for name, case in REAL.items() if isinstance(case, EngineCase)]
IN_CI = {"matmul kimi ep=8 experts down int4 decode 1", "latent kimi tp=8 fp8 decode 64", "sort kimi ep=8 64 tokens"}
KERNEL_COMPILES = [
    pytest.param(name, marks=pytest.mark.slow if name in IN_CI else pytest.mark.exhaustive)
    for name, case in REAL.items()
    if isinstance(case, KernelCase)
]
ENGINE_IN_CI = "drafts kimi eagle3", "tested", ("h200", 8)  # the quickest
ENGINE_COMPILES = [
    pytest.param(
        *point, *machine, marks=pytest.mark.slow if (*point, machine) == ENGINE_IN_CI else pytest.mark.exhaustive
    )
    for machine, *point in product([("h200", 8), ("h100", 1)], ENGINES, ["tested", "reference"])
]
needs_cuda = pytest.mark.skipif(bool(offline.missing_packages()), reason="compiling for Hopper needs the test extra")

# Python imports this as it starts, so workers are as bare as the command. Flax cannot do without rich.
BARE_MACHINE = """
import sys

ABSENT = '''aiohttp httpx huggingface_hub hypercorn jinja2 llguidance matplotlib prometheus_client psycopg requests rich
msgspec sqlalchemy starlette tiktoken tokenizers yarl zmq'''.split()

class Finder:
    def find_spec(self, name, path=None, target=None):
        if name in ABSENT and not (name == "rich" and "flax" in sys.modules):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

def refuse_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise OSError("there is no network")

sys.meta_path.insert(0, Finder())
sys.addaudithook(refuse_network)
"""


@pytest.mark.parametrize(
    ("only", "count"),
    [
        pytest.param(["--only", "plain", "--only", "engine"], 2, marks=pytest.mark.slow),
        pytest.param([], len(SMALL), marks=pytest.mark.exhaustive),
    ],
)
def test_it_runs_on_a_bare_machine(tmp_path, only, count):
    (tmp_path / "sitecustomize.py").write_text(BARE_MACHINE)
    command = [sys.executable, "-P", "-m", "ascua", "check", "--seconds", "3000", *only]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | with_folder(tmp_path), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "check.json").read_text())
    assert (report["kernels"], report["counts"]) == ("interpret", {"passed": count})
    assert report["cases"]["matmul plain"]["xla"]["seconds"] > 0
    engine = report["cases"]["engine kimi"]
    assert engine["decode_step_ms"]["1"] > 0
    assert (engine["mesh"][:9], engine["largest_step_tokens"]) == ("dp=2,tp=2", 16)


def findings_of(cases, seconds, width):
    return {case.name: findings for case, findings in run_cases(cases, time.monotonic() + seconds, width)}


def test_no_fault_stops_the_rest():
    brief = Limits(preparing=60, running=2)
    names = "does not compile", "crashes the compiler", "crashes", "hangs", "same kernel", "other kernel"
    found = findings_of([Scripted(name, "a" if name in names[3:5] else "b", brief) for name in names], 600, width=5)
    assert [(name, each["status"]) for name, each in found.items()] == [
        ("does not compile", "failed"),
        ("crashes the compiler", "crashed"),
        ("crashes", "crashed"),
        ("hangs", "hung"),
        ("other kernel", "passed"),
        ("same kernel", "passed"),  # put off, in case it hung too
    ]
    assert found["does not compile"]["reason"] == "ValueError: no such layout"
    pids = {each["pid"] for each in found.values() if "pid" in each}  # what came before a fault is kept
    assert len(pids) == 4 and not any(map(psutil.pid_exists, pids))


def test_a_case_that_needs_all_memory_starts_once_the_one_before_has_ended():
    alone = Limits(preparing=60, running=60, is_alone=True)
    cases = run_cases([Scripted(name, limits=alone) for name in "ab"], time.monotonic() + 600, width=2)
    for _, findings in cases:
        assert findings["status"] == "passed"
        assert not multiprocessing.active_children()


def test_what_does_not_fit_in_the_time_is_skipped():
    found = findings_of([Scripted("compiles for ever")], 0.3, width=1) | findings_of([Scripted("late")], 0, width=1)
    assert [each["status"] for each in found.values()] == ["skipped", "skipped"]


def run_with(kernels, case):
    """Its last findings, as on an H100."""
    sample = case.problem.sample()
    programs = case.programs(kernels, sample, SMS, lambda function, *_: jax.jit(function))
    *_, findings = case.run(programs, sample, GPUS["h100"], has_cupti=False)
    return findings


@pytest.mark.parametrize(
    "name", ["matmul int4", "sparse bf16", pytest.param("selection bf16", marks=pytest.mark.exhaustive)]
)
def test_a_kernel_that_reads_the_wrong_layer_fails(name):
    def astray(operation):
        def first_layer(argument):
            return 0 * argument if isinstance(argument, jax.Array) and not argument.ndim else argument

        return lambda *arguments, **options: operation(*map(first_layer, arguments), **options)

    case, plain = SMALL[name], reference.kernels()
    right = getattr(plain, case.operation)
    is_direct = case.operation == "grouped_matmul"
    wrong = astray(right) if is_direct else lambda *arguments: astray(right(*arguments))
    findings = run_with(replace(plain, **{case.operation: wrong}), case)
    assert findings["status"] == "failed" and not findings["matches"]
    assert findings["share_of_limit"] == findings["limit_seconds"] / findings["seconds"]


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("choose", lambda shares, chosen: (shares, chosen[:, ::-1])),
        ("choose", lambda shares, chosen: (shares, abs(chosen))),  # padding is routed
        ("sort", lambda groups, places: (groups._replace(sources=groups.sources + 1), places)),
        ("sort", lambda groups, places: (groups, places[:, ::-1])),
        ("sort", lambda groups, places: (groups._replace(sizes=groups.sizes + 1), places)),
    ],
)
def test_wrong_routing_fails(name, fault):
    case, plain = SMALL[name], reference.kernels()
    right = getattr(plain, case.operation)
    assert run_with(plain, case)["status"] == "passed"
    wrong = replace(plain, **{case.operation: lambda *arguments: fault(*right(*arguments))})
    assert run_with(wrong, case)["status"] == "failed"


def test_the_engine_fails_if_only_its_decoding_or_only_one_position_is_wrong():
    case = SMALL["engine kimi"]
    is_decoded = np.concatenate([[False] * length + [True] * (GENERATED - 1) for length in case.prompts])
    is_one = np.arange(len(is_decoded)) == case.prompts[0] - 1 + GENERATED + 2

    def scores(logprobs=0, first_tokens=0):
        rows = zip(*np.broadcast_arrays(logprobs, first_tokens, is_one), strict=True)
        return [Logprob(0, logprob, [(first + n, 0) for n in range(TOP)]) for logprob, first, _ in rows]

    def reason(got):
        return case.compare(got, scores()).get("reason", "none")

    assert reason(scores(0.01 + is_one, 5)) == "none"
    assert reason(scores(0.2 * is_decoded)).startswith("most")
    for got in scores(2 * is_one), scores(0, TOP * is_one):
        assert reason(got) == f"1 of {len(got)} positions are wrong, first token 3 of prompt 1"
    for got in scores(np.where(is_one, np.nan, 0)), scores()[:-1], [None, *scores()[1:]]:
        assert "missing or not finite" in reason(got)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ENGINES)
def test_rounding_alone_takes_at_most_half_an_engine_cases_tolerances(name):
    """A narrow copy of the case, in bfloat16 beside float32."""
    widths = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 128, "vocab_size": 32768}
    widths |= {"num_attention_heads": 8, "num_key_value_heads": 1, "q_lora_rank": 128, "kv_lora_rank": 128}
    config = {field: (widths | {"index_topk": 256}).get(field, size) for field, size in REAL[name].config.items()}
    case = replace(REAL[name], config=config, prompts=(290, 290, 290, 160, 70))
    options, limits = case.reference(1)
    exact = replace(options, dtype="float32", kv_dtype="fp8" if options.kv_dtype == "fp8" else "auto")
    with case.config_file() as path:
        trials = [TrialLoader(path, options, case.head).load(path, each, limits) for each in (options, exact)]
        found = case.compare(*(trial.score(case.prompts, GENERATED, TOP) for trial in trials))
    if case.speculate:
        found |= compare_drafts(*(trial.first_drafts(32, 70) for trial in trials))
    print(found)
    assert found["status"] == "passed" and found.get("same_drafts", 1) >= 0.75
    assert 0 < found["error"] <= MEDIAN_TOLERANCE[options.kv_dtype] / 2
    assert found["largest_difference"] <= WORST_TOLERANCE / 2 and found["fewest_shared"] >= 2 * LEAST_SHARED


@pytest.mark.exhaustive
def test_an_engine_case_frees_the_device_before_it_loads_the_reference(monkeypatch):
    small = SMALL["engine kimi"]
    case = replace(small, options=replace(small.options, cpu_devices=None, max_step_tokens=8), prompts=(9,))
    earlier, load, held = jax.live_arrays(), TrialLoader.load, []

    def watched(*arguments):
        held.append(sum(each.nbytes for each in jax.live_arrays() if not any(each is other for other in earlier)))
        return load(*arguments)

    monkeypatch.setattr(TrialLoader, "load", watched)
    *_, findings = case.prepare()()
    assert findings["status"] == "passed" and len(held) == 2 and held[1] < 1000


def test_engine_cases_take_every_gpu_and_all_its_memory():
    cases = [REAL[name] for name in ENGINES if not REAL[name].speculate]
    assert {case.options.kv_dtype for case in cases} == {"bf16", "fp8"}
    assert {case.tested(8).options.mesh for case in cases} == {"dp=1,tp=8", "dp=8,tp=1"}
    assert {case.tested(6).options.mesh for case in cases} == {"dp=3,tp=2", "dp=6,tp=1"}
    for case in cases:
        assert not (case.options.kv_tokens or case.options.memory_fraction or case.options.max_step_tokens)
        assert case.limits.is_alone and sum(case.prompts) > 8192


def test_a_head_fails_if_its_drafts_differ_or_never_vary():
    assert compare_drafts([1, 2, 3, 4], [1, 2, 3, 9]) == {"same_drafts": 0.75}
    assert (
        compare_drafts([1, 2, 3, 4], [1, 7, 8, 9])["status"] == compare_drafts([0] * 4, [0] * 4)["status"] == "failed"
    )


def test_both_heads_follow_the_first_engine_case_and_any_engine_can_have_its_own():
    assert [case.head.name for case in real_cases()[MOST_WORKERS + 1 :][:2]] == ["MTP layer", "EAGLE-3 head"]
    assert with_drafts(real_cases(), None, None) == real_cases()
    cases = with_drafts(real_cases(), "mtp", 5)
    assert {case.name for case in cases} == {name for name in ENGINES if "glm" in name}
    assert {(case.head.name, case.options.head_drafts(case.head)) for case in cases} == {("MTP layer", 5)}
    for asked in ("mtp", None), (None, 2):
        with pytest.raises(ValueError, match="none of these cases has such a draft head"):
            with_drafts([REAL["engine kimi tp fp8"]], *asked)


@pytest.mark.exhaustive
@pytest.mark.parametrize("speculate", ["mtp", "eagle3"])
def test_the_command_times_and_compares_drafts(tmp_path, speculate):
    command = [sys.executable, "-P", "-m", "ascua", "check", "--speculate", speculate, "--draft-tokens", "2"]
    done = subprocess.run([*command, "--seconds", "3000"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (found,) = json.loads((tmp_path / "check.json").read_text())["cases"].values()
    assert found["drafts_per_step"] == {"1": 2} and found["same_drafts"] >= 0.75


def test_the_first_wave_has_every_kernel_and_then_an_engine_runs():
    *wave, engine = real_cases()[: MOST_WORKERS + 1]
    others = {"name", "arrange", "round_pages"}  # only a CPU has a kernel for the last
    assert {case.operation for case in wave} == {field.name for field in fields(Kernels)} - others
    assert engine.operation == "engine"


def test_device_times_are_per_call_and_give_way_to_the_hosts(monkeypatch):
    assert device_seconds(jax.jit(abs), (1,), 1)["clock"].startswith("host")  # there is no GPU
    monkeypatch.setattr(profiler, "measure", lambda *_, **__: lambda: (None, [("a", 1), ("b", 4), ("a", 1)]))
    assert device_seconds(None, (), 2) == {"clock": "device", "seconds": 0.003, "launches": {"b": 0.002, "a": 0.001}}


def test_targets_are_met_missed_or_not_measured():
    def timed(share, seconds, matches=True):
        return {"matches": matches, "share_of_bandwidth": share, "seconds": seconds, "clock": "device"}

    expected = {
        "matmul kimi ep=8 experts gate+up int4 decode 64": (timed(0.70, 1), "met"),
        "matmul kimi ep=8 experts down int4 decode 64": (timed(0.69, 1), "missed"),
        "matmul kimi ep=8 experts down int4 decode 1": (timed(0.9, 1, matches=False), "not measured"),
        "paged glm-4.7 tp=8 bf16 decode 64": (timed(0.75, 100), "met"),
        "latent kimi tp=8 bf16 decode 64": (timed(0.74, 100), "missed"),
        "paged glm-4.7 tp=8 fp8 decode 64": (timed(0.4, 106), "missed"),
        "latent kimi tp=8 fp8 decode 64": (timed(0.4, 105), "met"),
        "sparse glm-5.2 tp=8 fp8 decode 64": (timed(0.4, 1), "not measured"),
    }
    assert expected.keys() <= REAL.keys()
    verdicts = judge_targets({name: findings for name, (findings, _) in expected.items()})
    assert {each["case"]: each["verdict"] for each in verdicts} == {name: each[1] for name, each in expected.items()}


def test_one_stream_spreads_its_expert_over_the_gpu():
    problem = REAL["matmul kimi ep=8 experts gate+up int4 decode 1"].problem
    layer = jax.eval_shape(hopper.kernels().arrange, Weights.abstract((1, 48, problem.n, problem.k), "int4"))
    (launch,) = resources.launches_of(problem, None, layer)
    assert problem.demand(layer, SMS).read_bytes == 4096 * 7168 * 9 // 16 + 2 * 7168 < launch.read_bytes
    assert launch.busy == 16 * 5  # its 16 items, in the largest clusters of which 16 fit on every H100


@needs_cuda
@pytest.mark.optimised
@pytest.mark.parametrize("name", KERNEL_COMPILES)
def test_a_gpus_kernel_case_compiles(name):
    def compile(function, *shapes):
        return offline.compile_for(function, *shapes, compiler_options=COMPILER_OPTIONS)

    programs = REAL[name].programs(hopper.kernels(), REAL[name].problem.sample(), SMS, compile)
    last_starts = max(leaf.size - leaf.size // len(leaf) for leaf in jax.tree.leaves(programs.stack))
    assert last_starts >= 2**32 or name.startswith(("choose", "sort", "streams", "depth", "merge"))
    assert bytes_of(programs.stack) + programs.fill[KERNEL].temporary_bytes < 30 * 2**30
    assert all(report.temporary_bytes < 2**30 for report in programs.call.values())  # so none copies its stack
    kernels = programs.call[KERNEL].kernels
    assert kernels and not any(kernel.spilled_bytes or kernel.warnings for kernel in kernels)


@needs_cuda
@pytest.mark.optimised
@pytest.mark.parametrize(("name", "side", "gpu", "count"), ENGINE_COMPILES)
def test_every_program_of_a_gpus_engine_case_compiles_and_fits(monkeypatch, name, side, gpu, count):
    """In a process of its own: other tests need the logs of these kernels, which Mosaic writes only once."""
    monkeypatch.setenv("JAX_ENABLE_COMPILATION_CACHE", "false")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        pool, everything, graphs = process.submit(compile_engine, REAL[name], side, gpu, count).result()
    assert everything < 1
    largest = REAL[name].options.max_step_tokens or 256  # of its decode steps
    assert side == "reference" or (pool > 0.5 and ("forward", largest) in graphs)


@needs_cuda
@pytest.mark.optimised
@pytest.mark.exhaustive
def test_the_docs_hold_the_resources_as_they_are(capsys, pytestconfig):
    resources.main()
    assert capsys.readouterr().out in (pytestconfig.rootpath / "docs/hopper.md").read_text()
