"""Pages that are dealt over devices give the log-probabilities of one device, whatever else is going on."""

import pytest

from ascua.bench.plan.known import known_config
from ascua.bench.plan.run import Question, plan
from ascua.model.decoder import Decoder
from ascua.model.families import parse_config
from ascua.server.engine.options import Options
from ascua.sharding.layout import Layout
from ascua.sharding.mesh import Mesh
from ascua.sharding.rules import RULES
from support import heads, releases, turns
from support.drafting import on_a_mesh
from support.oracle import recorded

DEALT, OTHERWISE = {"mesh": "tp=4,cp=4,ep=1"}, {"mesh": "dp=2,tp=2,cp=2,ep=2"}
MODELS = {
    "mla": ("kimi-k2.5", {"num_hidden_layers": 2}),
    "sparse": ("glm-5.2", {"num_hidden_layers": 2, "indexer_types": ["full", "shared"]}),
}
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("kind", "options", "prefill"),
    [
        pytest.param("sparse", DEALT, None, marks=exhaustive),
        pytest.param("mla", {"mesh": "tp=4,cp=2,ep=1"}, DEALT, marks=slow),
        pytest.param("mla", DEALT | {"kernels": "portable"}, None, marks=exhaustive),
        pytest.param("sparse", DEALT, {"mesh": "dp=2,tp=2,ep=1"}, marks=exhaustive),
        pytest.param("sparse", {"mesh": "tp=4,ep=4"}, OTHERWISE, marks=exhaustive),
        pytest.param("sparse", OTHERWISE | {"kernels": "reference"}, None, marks=exhaustive),
    ],
    ids=str,
)
def test_with_drafts_hits_and_pools(tmp_path, kind, options, prefill):
    name, changes = MODELS[kind]
    folder = releases.write_release(tmp_path, name, **changes)
    got = turns.on_devices(4, folder, options | {"speculate": "ngram"}, prefill)
    turns.assert_same(got, turns.on_one_device(folder, **turns.PLAIN))
    assert got["cached"] == [0, 128, 256, 128, 128]
    assert got["accepted"] and got["rejected"] and bool(got["transferred"]) == bool(prefill)


@pytest.mark.parametrize("name", ["glm-5.2", "eagle3.1-mla", "eagle3-llama"])
@exhaustive
def test_a_head_drafts_as_in_transformers(tmp_path, name):
    run = recorded("heads")["cases"][name][0]
    tokens, logits = on_a_mesh(*heads.write_case(tmp_path, name), "first_drafts", run["prompt"], mesh=OTHERWISE["mesh"])
    assert tokens == [run["token"], *run["drafts"]]
    assert [each[::4] for each in logits] == [pytest.approx(each, abs=0.002) for each in run["logits"]]


@pytest.mark.parametrize(
    ("model", "tokens"), [("kimi-k2.6", 10_000_000), pytest.param("glm-5.2-fp8", 8_000_000, marks=exhaustive)]
)
def test_eight_h200s_hold_eight_times_as_much_and_are_about_as_quick(model, tokens):
    def planned(mesh):
        return plan(model, Options(mesh=mesh, weights="int4", kv_dtype="fp8"), Question(input_tokens=131072))

    dealt, copied = planned("tp=8,ep=1,cp=8"), planned("tp=8,ep=1")
    assert dealt["kv_tokens"] >= tokens and (dealt["kv_copies"], copied["kv_copies"]) == (1, 8)
    assert dealt["ttft_seconds"] <= 1.2 * copied["ttft_seconds"]


@pytest.mark.parametrize("model", [pytest.param("glm-5.2-fp8", marks=exhaustive), "glm-4.7"])  # test_plan.py has Kimi
def test_the_default_mesh_is_not_twice_as_slow_for_a_long_prompt_as_the_best(model):
    meshes = plan(model, Options(kv_dtype="fp8", weights="int4"), Question())["meshes"]
    seconds = [each["estimate"]["long_ttft_seconds"] for each in meshes if each["fits"]]
    assert seconds[0] <= 2 * min(seconds) < max(seconds)


def test_what_cannot_be_dealt_is_refused():
    for text, reason in {"tp=4,cp=8": "must divide tp=4", "dp=2,cp=2": "must divide tp=1"}.items():
        with pytest.raises(ValueError, match=reason):
            Options(mesh=text)
    kimi, glm = (parse_config(known_config(name)) for name in ("kimi-k2.6", "glm-4.7"))
    with pytest.raises(ValueError, match="only latent attention"):
        Decoder(glm, layout=Layout(Mesh(tp=2, cp=2)))
    with pytest.raises(ValueError, match="split heads over tp"):
        Decoder(kimi, layout=Layout(Mesh(tp=2, cp=2), RULES | {"heads": ()}))
