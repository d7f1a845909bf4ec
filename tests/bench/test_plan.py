import json
import subprocess

import pytest

from ascua.bench.plan.collectives import Collective, collectives_of
from ascua.bench.plan.known import KIMI_EAGLE, KNOWN
from ascua.bench.plan.run import Question, plan
from ascua.bench.plan.text import print_plan
from ascua.checkpoints.convert import convert
from ascua.checkpoints.folder import read_config, read_quantisation, read_vision
from ascua.server.engine.options import Options
from ascua.server.engine.planner.memory import GIB
from support.live import COMMAND
from support.published import config_path, needs_data

PUBLISHED = {"mesh": "tp=8,ep=1", "memory_fraction": 0.85, "speculate": "ngram"}


@needs_data
@pytest.mark.parametrize("name", [name for name in KNOWN if "K3.1" not in name])  # whose config is known at second hand
def test_a_known_model_is_the_published_one(tmp_path, name):
    (ours := tmp_path / "config.json").write_text(json.dumps(KNOWN[name]))
    theirs = config_path(name.split("/")[1])
    assert read_quantisation(ours) == read_quantisation(theirs)
    assert read_vision(ours) == read_vision(theirs)
    assert vars(read_config(ours)) | {"family": None} == vars(read_config(theirs)) | {"family": None}  # K2.5 wraps K2


@pytest.mark.parametrize(
    ("model", "options", "figure", "cloudflare"),
    [
        ("Kimi-K2.6", {"kv_dtype": "bf16"}, "kv_tokens", 686_000),
        ("Kimi-K2.6", {"kv_dtype": "fp8"}, "kv_tokens", 1_370_000),
        ("zai-org/GLM-5.2-FP8", {}, "weight_bytes_per_gpu", 88 * GIB),
        ("zai-org/GLM-5.2-FP8", {"weights": "int4"}, "weight_bytes_per_gpu", 52 * GIB),
    ],
)
def test_cloudflares_figures(model, options, figure, cloudflare):
    answer = plan(model, Options(**PUBLISHED, **options), Question())
    assert answer["fits"] and answer[figure] == pytest.approx(cloudflare, rel=0.1)
    assert (
        0.999 * answer["budget_bytes_per_gpu"] < sum(answer["bytes_per_gpu"].values()) <= answer["budget_bytes_per_gpu"]
    )


def test_the_command_ranks_every_mesh_of_a_bare_config(tmp_path, capsys):
    (path := tmp_path / "config.json").write_text(json.dumps(KNOWN["moonshotai/Kimi-K2.6"]))
    answer = json.loads(
        subprocess.check_output([*COMMAND, "plan", path, "--gpu", "H200", "--kv-dtype", "fp8", "--json"])
    )
    meshes = {each["mesh"]: each for each in answer["meshes"]}
    by_rank, by_head = meshes["dp=8,tp=1,ep=8"], meshes["dp=1,tp=8,ep=8"]
    assert len(meshes) == 40 and by_rank["kv_tokens"] > 8_000_000 > 4 * by_head["kv_tokens"]
    long = [each["estimate"]["long_ttft_seconds"] for each in answer["meshes"] if each["fits"]]
    assert long[0] <= 2 * min(long) < by_rank["estimate"]["long_ttft_seconds"]
    assert by_rank["estimate"]["stream_seconds_per_token"] > by_head["estimate"]["stream_seconds_per_token"]
    print_plan(answer)
    printed, speeds = capsys.readouterr().out, answer["estimate"]
    assert "ESTIMATES" in printed and "plain JAX" not in printed
    assert f"{speeds['streams']} streams, each with a context of 8,192 tokens" in printed
    assert f"--max-running allows no more, though the pool holds {answer['pool_streams']:,}" in printed
    assert f"What binds 256 streams: {answer['binds']}" in printed
    assert {"weights", "attention", "collectives", "launches"} < answer["breakdown"].keys()
    assert f"ascua serve {path} --kv-dtype fp8 --mesh" in printed and "INT4, vLLM" not in printed
    assert f"a lone prompt of 7,168 tokens: {answer['ttft_seconds']:.3f} s" in printed
    assert all(f"\n{part} " in printed for part in answer["breakdown"])
    assert sum(answer["breakdown"].values()) == pytest.approx(speeds["streams"] / speeds["decode_tokens_per_second"])
    assert sum(speeds["stream_breakdown"].values()) == pytest.approx(speeds["stream_seconds_per_token"])


def test_no_mesh_is_chosen_that_holds_less_than_was_asked_or_a_shorter_context():
    roomy = plan("kimi-k2.6", Options(kv_dtype="fp8", kv_tokens=8_000_000, mesh="ep=1"), Question())
    assert roomy["fits"] and roomy["mesh"] == "dp=1,tp=8,ep=1,cp=8"
    tight = plan("glm-5.2-fp8", Options(kv_dtype="fp8", role="decode", mesh="ep=1,cp=1", speculate="ngram"), Question())
    assert 2**20 > tight["max_context"] == max(each["max_context"] for each in tight["meshes"])


def test_estimates_stay_within_the_context_that_is_served():
    speeds = plan("glm-4.5-air", Options(mesh="tp=4,ep=4", max_context=1000), Question())["estimate"]
    assert (speeds["context"], speeds["prompt_tokens"]) == (1000, 875)


def test_what_does_not_fit_says_why(capsys):
    answer = plan("kimi-k2.6", Options(mesh="tp=8,ep=8"), Question("h100"))
    assert (answer["fits"], answer["kv_tokens"], answer["ttft_seconds"], answer["breakdown"]) == (False, 0, None, None)
    print_plan(answer)
    assert "It does not fit: the model needs" in capsys.readouterr().out


def test_if_no_mesh_fits_the_nearest_is_shown():
    answer = plan("kimi-k2.6", Options(), Question("h100"))
    assert not answer["fits"]
    assert answer["weight_bytes_per_gpu"] == min(each["weight_bytes_per_gpu"] for each in answer["meshes"])


def test_estimates_are_not_for_the_plain_path(capsys):
    print_plan(plan("glm-4.5-air", Options(mesh="tp=4,ep=4"), Question("b200")))
    assert "runs the plain JAX path, and the estimates are not for that" in capsys.readouterr().out


def test_copies_are_reported():
    answer = plan("glm-4.7", Options(mesh="tp=16,ep=16", sharding={"head_vocab": []}), Question("b200"))
    copies = {tensor["name"]: tensor["copies"] for tensor in answer["tensors"]}
    assert [copies[name] for name in ("self_attn.q_proj", "self_attn.k_proj", "lm_head")] == [1, 2, 16]
    assert answer["kv_copies"] == 2


def test_longer_prompts_want_more_prefill_gpus():
    def ratio(**lengths):
        answer = plan("glm-4.5-air", Options(mesh="tp=4,ep=4"), Question(**lengths))
        return answer["estimate"]["prefill_gpus_per_decode_gpu"]

    assert ratio(input_tokens=8000, output_tokens=100) > 20 * ratio(input_tokens=2000, output_tokens=2000) > 0


def test_a_checkpoint_that_is_here_counts_as_stored(tiny_model, tmp_path):
    convert(tiny_model, tmp_path, {"experts": "int4"}, lambda share: None)
    converted, asked, plain = (
        plan(str(model), Options(**options), Question(gpus=1))["weight_bytes_per_gpu"]
        for model, options in [(tmp_path, {}), (tiny_model, {"weights": "int4"}), (tiny_model, {})]
    )
    assert converted == asked < plain


@pytest.mark.parametrize(
    ("mesh", "gpus", "message"),
    [
        ("tp=6", None, r"tp=6 does not divide the model's 64 attention heads. The nearest that can: dp=3,tp=2,ep=1;"),
        (
            "dp=2,tp=2",
            8,
            "dp x tp is 4, but must be the number of devices, which is 8. The nearest that can: dp=2,tp=4",
        ),
        ("dp=5,ep=5", None, "ep=5 does not divide the model's 384 experts. The nearest that can: dp=5,tp=1,ep=1"),
        ("ep=3", 8, "ep=3 does not divide the number of devices"),
        (None, 12, "12 GPUs must be whole hosts of 8"),
    ],
)
def test_a_mesh_that_cannot_work_is_refused_with_the_nearest(mesh, gpus, message):
    with pytest.raises(ValueError, match=message):
        plan("kimi-k2.6", Options(mesh=mesh), Question(gpus=gpus))


def test_a_head_takes_memory_but_no_time_from_a_plain_step():
    plain, drafting = (
        plan("glm-5.2-fp8", Options(mesh="tp=8,ep=1", kv_dtype="fp8", speculate=each, max_running=8), Question())
        for each in ("off", "mtp")
    )
    sizes = drafting["bytes_per_gpu"]
    assert sizes["draft head"] == drafting["weight_bytes_per_gpu"] - plain["weight_bytes_per_gpu"]
    assert sizes["draft head"] == pytest.approx(9.95e9 / 8, rel=0.15)
    assert sizes["experts"] == plain["bytes_per_gpu"]["experts"] and drafting["kv_tokens"] < plain["kv_tokens"]
    assert drafting["estimate"] == plain["estimate"]
    assert {"draft.eh_proj", "draft.mlp.experts.down_proj"} < {each["name"] for each in drafting["tensors"]}


@pytest.mark.parametrize(("max_context", "head"), [(100_000, "MTP layer"), (None, None)])
def test_auto_picks_as_a_server_does(capsys, max_context, head):
    answer = plan("glm-5.2-fp8", Options(mesh="tp=8,ep=1", max_context=max_context), Question())
    print_plan(answer)
    assert answer["speculation"]["head"] == head and ("draft head" in answer["bytes_per_gpu"]) == bool(head)
    assert ("3 from the MTP layer" if head else "it would lower the longest context") in capsys.readouterr().out


def test_drafts_are_estimated_as_far_as_there_are_rows_for_them(tmp_path, capsys):
    (head := tmp_path / "config.json").write_text(json.dumps(KIMI_EAGLE))

    def planned(streams, speculate):
        options = Options(mesh="tp=8,ep=1", speculate=speculate, max_running=streams)
        return plan("kimi-k2.6", options, Question(acceptance_length=1 + 0.5 + 0.25 + 0.125))

    print_plan(answer := planned(32, head))
    assert "ESTIMATES with drafts, at an acceptance length of 1.875" in capsys.readouterr().out
    alone, together = answer["speculation"]["estimate"].values()
    assert [(step["drafts"], step["tokens_per_step"]) for step in (alone, together)] == [(3, 1.875), (1, 1.5)]
    assert 1.1 < alone["tokens_per_second"] * answer["estimate"]["stream_seconds_per_token"] < 1.875
    assert alone["breakdown"]["weights"] > 1.3 * answer["estimate"]["stream_breakdown"]["weights"]
    full = planned(64, tmp_path)["speculation"]["estimate"]["all_streams"]
    assert (full["drafts"], full["tokens_per_step"]) == (0, 1)
    assert 0 < full["breakdown"]["draft head"] < together["breakdown"]["draft head"] / 2


@pytest.mark.parametrize(
    ("options", "length", "message"),
    [
        ({"speculate": "off"}, 1, "does nothing"),
        ({"speculate": "mtp", "role": "prefill"}, 2, "does nothing"),
        ({"speculate": "mtp"}, 4.1, "from 1 to 4, with 3 drafts"),
        ({"speculate": "ngram", "draft_tokens": 2}, 0, "from 1 to 3"),
    ],
)
def test_an_acceptance_length_must_be_possible(options, length, message):
    with pytest.raises(ValueError, match=message):
        plan("glm-4.5-air", Options(mesh="tp=4,ep=4", **options), Question(acceptance_length=length))


def test_collectives_are_counted_through_loops():
    text = """
%body (p: f32[4]) -> f32[4] {
  %p = bf16[4,8]{1,0} parameter(0)
  %start = (bf16[4,8]{1,0}, bf16[32,8]{1,0}) all-gather-start(%p), dimensions={0}
  %done = bf16[32,8]{1,0} all-gather-done(%start)
  ROOT %less = bf16[4,8]{1,0} reduce-scatter(%done), dimensions={0}
}

ENTRY %main (q: f32[4]) -> f32[4] {
  %q = f32[4]{0} parameter(0)
  %loop = f32[4]{0} while(%q), body=%body, backend_config={"known_trip_count":{"n":"60"}}
  ROOT %sum = f32[4]{0} all-reduce(%loop)
}
"""
    want = [("all-gather", 512, 60), ("reduce-scatter", 512, 60), ("all-reduce", 16, 1)]
    assert collectives_of(text) == [Collective(*each) for each in want]
