"""The whole step of each full-size model, compiled for GPUs that are not here."""

import functools
import json
import math
from typing import NamedTuple

import pytest

from ascua.bench.layer import on_eight_h200s
from ascua.bench.plan.collectives import ARRAY
from ascua.bench.plan.compiled import EVERY_STEP
from ascua.bench.plan.known import KIMI_EAGLE, known_config
from ascua.bench.plan.run import Question, plan
from ascua.kernels import offline
from ascua.server.engine.options import Options

pytestmark = [
    pytest.mark.optimised,
    pytest.mark.skipif(bool(offline.missing_packages()), reason="compiling for Hopper needs the test extra"),
]
KIMI, GLM = "Kimi-K2.6", "GLM-5.2-FP8"
CASES = {
    "kimi on h200": (KIMI, "h200", {"mesh": "dp=8,ep=8", "memory_fraction": 0.9}),
    "kimi on two hosts of h100": (KIMI, "h100", {"mesh": "dp=2,tp=8,ep=16"}),
    "glm in int4": (GLM, "h200", {"mesh": "tp=8,ep=1", "weights": "int4"}),
    # One context of 2^20 tokens takes 47 GiB, and these weights leave that only if nothing else is on the GPU.
    "glm in fp8": (GLM, "h200", {"mesh": "tp=8,ep=1", "memory_fraction": 1}),
}
# Each takes two minutes. CI has K3 on two hosts.
MARKS = dict.fromkeys(CASES, pytest.mark.exhaustive) | {"glm in int4": pytest.mark.slow}
MOST_LAUNCHES, MOST_SUBMISSIONS = {KIMI: 30, GLM: 34}, 10


def text_config(model):
    return known_config(model).get("text_config") or known_config(model)


@functools.cache
def planned(case):
    model, gpu, options = CASES[case]
    context = text_config(model)["max_position_embeddings"]
    sizes = {"max_context": context, "max_running": 256, "max_step_tokens": 8192}
    options = Options(kv_dtype="fp8", speculate="ngram", **sizes, **options)
    return plan(model, options, Question(gpu, compile=True))


@pytest.mark.parametrize("case", [pytest.param(case, marks=mark) for case, mark in MARKS.items()])
def test_decode_and_prefill_compile_and_fit(case):
    answer, config = planned(case), text_config(CASES[case][0])
    assert answer["fits"], answer["why_not"]
    assert case != "kimi on h200" or answer["kv_tokens"] >= 8_000_000
    assert answer["steps"]["decode"]["temp_bytes_per_gpu"] < 10**9
    for phase, tokens in {"decode": 256, "prefill": 8192}.items():
        step, kinds = answer["steps"][phase], answer["bytes_per_gpu"]
        assert step["tokens"] == tokens
        assert step["in_place_bytes_per_gpu"] >= kinds["KV pool"]
        assert step["temp_bytes_per_gpu"] < kinds["working"]
        assert len(step["kernels"]) >= 2 and not any(kernel["spilled_bytes"] for kernel in step["kernels"])
        # Only rows of activations travel, and with them their choices of experts. Weights or pages would add to this.
        collectives, rows = (
            [each for each in answer["collectives"] if each["step"] == phase],
            tokens * config["hidden_size"] * 2,
        )
        assert 0 < max(each["bytes"] for each in collectives) < 1.01 * rows
        assert sum(each["bytes"] * each["count"] for each in collectives) < 3.1 * rows * config["num_hidden_layers"]


@pytest.mark.slow
def test_the_plan_has_the_counts_of_every_program_of_a_decode_step():
    answer = planned("glm in int4")
    decode = answer["steps"]["decode"]
    assert answer["launches_per_layer"] == sum(each["count"] for each in decode["launches"]) / 78
    assert decode["submissions"].keys() >= {"forward", "logits", "keep_nucleus", "draw"}
    assert decode["launches_by_program"].keys() == {"forward", "logits", "draw"}
    assert answer["launches_per_step"] == sum(decode["launches_by_program"].values())
    assert answer["submissions_per_step"] == sum(decode["submissions"].values())


@pytest.mark.slow
def test_over_nvlink_small_all_reduces_are_xlas_own_kernels():
    sums = [each for each in planned("glm in int4")["collectives"] if each["kind"] == "all-reduce"]
    assert {(each["step"], each["by"], each["count"]) for each in sums if each["count"] > 78} == {
        ("decode", "XLA", 2 * 78 + 1),
        ("prefill", "NCCL", 2 * 78 + 1),
    }


class Step(NamedTuple):
    """On 8 H200s, with INT4 experts and FP8 pages."""

    model: str
    mesh: str
    tokens: int  # of all ranks

    def __str__(self):
        return " ".join(map(str, self))


TP, DP, CP = "tp=8,ep=1", "dp=8,ep=8", "tp=8,ep=1,cp=8"
PLANNED = {(GLM, TP): "glm in int4"}  # whose compiles are shared


def steps(*sizes, slow):
    every = [Step(model, mesh, tokens) for model in (KIMI, GLM) for mesh in (TP, DP) for tokens in sizes]
    return [pytest.param(s, id=str(s), marks=pytest.mark.slow if slow(s) else pytest.mark.exhaustive) for s in every]


DECODES = steps(1, 64, 256, slow=lambda step: step.tokens == 256 and step[:2] != (GLM, DP))
PREFILLS = steps(8192, slow=lambda step: step[:2] in PLANNED)


@functools.cache
def compiled(step):
    """Its report, the planner's launches a layer, and the memory that is set aside."""
    phase = "prefill" if step.tokens == 8192 else "decode"
    if step[:2] in PLANNED and step.tokens >= 256:
        answer = planned(PLANNED[step[:2]])
        return answer["steps"][phase], answer["estimate"]["launches_per_layer"], answer["bytes_per_gpu"]["working"]
    chosen, replica = on_eight_h200s(step.model, step.mesh)
    report = getattr(replica, phase)(math.ceil(step.tokens / chosen.mesh.dp))
    return report, chosen.estimate.launches_per_layer, chosen.footprint.working


@pytest.mark.parametrize("step", DECODES)
def test_a_decode_layer_has_few_launches(step):
    assert compiled(step)[0]["launches_per_layer"] <= MOST_LAUNCHES[step.model]


@pytest.mark.parametrize("step", DECODES)
def test_a_decode_step_has_few_submissions(step):
    assert sum(compiled(step)[0]["submissions"].values()) <= MOST_SUBMISSIONS


@pytest.mark.parametrize("step", [*DECODES, pytest.param(Step("GLM-4.7", TP, 64), marks=pytest.mark.exhaustive)])
def test_the_planner_knows_the_launches(step):
    report, supposed, _ = compiled(step)
    assert 0.9 <= supposed / report["launches_per_layer"] <= 1.1


@pytest.mark.parametrize("step", PREFILLS)
def test_a_prefill_layer_writes_at_most_one_array_with_a_row_for_each_choice(step):
    config = text_config(step.model)
    choices, hidden = step.tokens * config["num_experts_per_tok"], config["hidden_size"]

    def is_wide(sizes):
        *rows, width = map(int, (sizes or "0").split(","))
        return width == hidden and math.prod(rows) >= choices

    launches = compiled(step)[0]["launches"]
    wide = [each for each in launches for _, sizes in ARRAY.findall(each["shape"]) if is_wide(sizes)]
    assert sum(each["count"] for each in wide) <= config["num_hidden_layers"] - config["first_k_dense_replace"], wide


@pytest.mark.parametrize("step", DECODES + PREFILLS)
def test_every_pallas_kernel_starts_early(step):
    kernels = [each for each in compiled(step)[0]["launches"] if each["kind"] == "pallas"]
    assert kernels and not [each["name"] for each in kernels if not each["starts_early"]]


@pytest.mark.parametrize("step", DECODES + PREFILLS)
def test_temporaries_fit_in_what_is_set_aside(step):
    report, _, working = compiled(step)
    assert report["temp_bytes_per_gpu"] < working


@pytest.mark.parametrize(
    "model", [pytest.param(KIMI, marks=pytest.mark.slow), pytest.param(GLM, marks=pytest.mark.exhaustive)]
)
def test_dealing_pages_adds_few_launches(model):
    (report, supposed, working), plain = compiled(Step(model, CP, 256)), compiled(Step(model, TP, 256))[0]
    print(report["launches_per_layer"], plain["launches_per_layer"])  # for the docs
    assert report["launches_per_layer"] <= plain["launches_per_layer"] + 6
    assert 0.9 <= supposed / report["launches_per_layer"] <= 1.1
    assert report["temp_bytes_per_gpu"] < working and report["submissions"]["forward"] == 1
    assert not any(kernel["spilled_bytes"] for kernel in report["kernels"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", [KIMI, GLM])
def test_a_prefill_over_dealt_pages_fits(model):
    report, _, working = compiled(Step(model, CP, 8192))
    assert report["temp_bytes_per_gpu"] < working and not any(kernel["spilled_bytes"] for kernel in report["kernels"])


@pytest.fixture
def heads(tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(KIMI_EAGLE))
    return {KIMI: path, GLM: "mtp"}


@pytest.mark.parametrize("step", steps(256, slow=lambda step: step[:2] == (KIMI, TP)))
def test_a_step_with_three_drafts_fits_and_has_few_more_launches(step, heads):
    """With the weights as published. The plain step is the one above: INT4 experts launch as FP8 ones do."""
    chosen, replica = on_eight_h200s(step.model, step.mesh, weights="auto", speculate=heads[step.model], draft_tokens=3)
    report, footprint = replica.decode(step.tokens // chosen.mesh.dp, only=EVERY_STEP), chosen.footprint
    assert report["total_bytes_per_gpu"] < footprint.weights + footprint.pool + footprint.working
    assert report["temp_bytes_per_gpu"] < footprint.working
    assert not any(kernel["spilled_bytes"] for kernel in report["kernels"])
    assert report["submissions"] == dict.fromkeys(EVERY_STEP, 1)
    launches, plain = report["launches_by_program"], compiled(step)[0]["launches_by_program"]
    print(launches, plain)  # for the docs
    # The plain step's own draw looks for n-grams, which would flatter the ratio.
    assert sum(launches.values()) <= 1.15 * (plain["forward"] + plain["logits"] + launches["draw"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", [KIMI, GLM])
def test_a_plan_compiles_its_head_for_decode_and_prefill(model, heads):
    answer = plan(model, Options(mesh=TP, kv_dtype="fp8", speculate=heads[model]), Question(compile=True))
    assert answer["fits"], answer["why_not"]
    decode, prefill = answer["steps"].values()
    assert list(decode["launches_by_program"]) == list(EVERY_STEP)
    assert list(prefill["launches_by_program"]) == ["forward", "extend_head"]
    assert answer["temp_bytes_per_gpu"] < answer["bytes_per_gpu"]["working"]
    assert not any(kernel["spilled_bytes"] for kernel in decode["kernels"] + prefill["kernels"])
