"""Which head a launch gets, and which are refused. Nothing is compiled."""

import json
import logging

import pytest

from ascua.checkpoints.convert import convert
from ascua.checkpoints.describe import shard_decoder
from ascua.checkpoints.folder import read_config, read_head
from ascua.checkpoints.stored import drafter_identity, identity
from ascua.kernels import reference
from ascua.server.engine.kv_cache.prefix import joined_digests, split_digests
from ascua.server.engine.options import Options
from ascua.server.engine.planner.machine import GPUS, Machine
from ascua.server.engine.process.opening import check_draft_travels, open_to_serve, with_head
from ascua.sharding.mesh import Mesh
from support import heads, releases
from support.published import DATA, config_path, needs_data


def opened(folder, gibibytes=4.0, **options):
    options, machine = Options(**options), Machine(1, 1, GPUS["h100"], int(gibibytes * 2**30), True)
    config = with_head(read_config(folder), options)
    checkpoint, planner = open_to_serve(folder, config, options, machine, reference.kernels())
    return checkpoint, planner.whole


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    return heads.write_case(tmp_path_factory.mktemp("glm"), "glm-4.7")[0]


def test_auto_takes_the_mtp_layer_unless_it_costs_context_or_is_missing(glm, tmp_path, caplog):
    caplog.set_level(logging.INFO, "ascua")
    assert opened(glm)[1].drafter and not opened(glm, speculate="ngram")[1].drafter and not caplog.text.count("n-grams")
    tight = {"gibibytes": 0.012, "max_step_tokens": 4, "max_running": 1}
    assert not opened(glm, **tight)[1].drafter and "would lower the longest context from" in caplog.text
    assert opened(glm, **tight, speculate="mtp")[1].drafter and opened(glm, **tight, max_context=512)[1].drafter
    stripped = releases.write_release(tmp_path, "glm-4.7")
    assert not opened(stripped)[1].drafter and "model.layers.2." in caplog.text
    with pytest.raises(ValueError, match=r"tensor model\.layers\.2\..* is"):
        opened(stripped, speculate="mtp")


def test_a_conversion_keeps_the_layer_and_pools_agree_on_the_model_with_or_without_it(glm, tmp_path):
    convert(glm, tmp_path, {"experts": "int4"}, lambda share: None)
    models = [
        (checkpoint, decoder.config)
        for checkpoint, decoder in (opened(glm), opened(tmp_path), opened(glm, speculate="off"))
    ]
    assert models[1][0]["model.layers.2.mlp.experts.0.up_proj.weight"].storage == "int4"
    assert identity(*models[0]) == identity(*models[1]) == identity(*models[2])
    assert drafter_identity(*models[0]) == drafter_identity(*models[1]) != drafter_identity(*models[2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": 64}, "hidden_size is 64, but the model's is 160"),
        ({"target_hidden_size": 64}, "target_hidden_size is 64"),
        ({"vocab_size": 300}, "vocab_size is 300, but the model's is 259"),
        ({"draft_vocab_size": 300}, "draft_vocab_size is 300"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 29, 57]}, r"layer_ids is \[1, 29, 57\], but the model has 2 layers"),
        ({"architectures": ["DFlashDraftModel"]}, "only EAGLE-3 and DSpark heads"),
        ({"num_hidden_layers": 5}, "num_hidden_layers = 5"),
    ],
)
def test_a_head_that_does_not_match_is_refused_by_its_config_alone(glm, tmp_path, change, message):
    (tmp_path / "config.json").write_text(json.dumps(heads.EAGLE_3_1 | change))
    with pytest.raises(ValueError, match=message):
        with_head(read_config(glm), Options(speculate=tmp_path))


def test_mtp_is_refused_for_a_model_without_the_layer(tiny_model):
    with pytest.raises(ValueError, match="--speculate mtp needs a GLM"):
        with_head(read_config(tiny_model), Options(speculate="mtp"))


@needs_data
def test_kimis_published_head_taps_the_layers_that_vllm_and_sglang_do():
    head = read_head(DATA / "newer/configs/draft-Kimi-K2.5-eagle3-mla.json", read_config(config_path("Kimi-K2.6")))
    assert head.taps == (2, 30, 58) and head.config.attention.rank == 512


def test_a_head_whose_kv_heads_are_cut_otherwise_is_refused_between_pools(tmp_path):
    folder, speculate = heads.write_case(tmp_path, "eagle3-llama")
    whole, rules = opened(folder, speculate=speculate)[1], Options().sharding
    check_draft_travels(shard_decoder(whole, Mesh(dp=2), rules, reference.kernels()).cache)
    with pytest.raises(ValueError, match="unless tp is 1"):
        check_draft_travels(shard_decoder(whole, Mesh(tp=2), rules, reference.kernels()).cache)


def test_with_a_head_a_pages_name_covers_the_next_token():
    one, other, short = (
        split_digests(joined_digests(b"", tokens, 2, 1)) for tokens in ([1, 2, 3, 4, 5], [1, 2, 3, 4, 6], [1, 2, 3, 4])
    )
    assert one[0] == other[0] and one[1] != other[1] and short == one[:1]
