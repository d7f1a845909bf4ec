"""What is made of a DSpark head's files, and which are refused. Nothing is compiled."""

import json
import logging
import math

import pytest
from safetensors.numpy import save_file

from ascua.bench.plan.run import Question, plan
from ascua.checkpoints.folder import read_config, read_head
from ascua.checkpoints.stored import drafter_identity, expected_tensors
from ascua.model.decoder import Decoder
from ascua.model.drafts.configs import parse_head
from ascua.model.families import parse_config
from ascua.server.engine.options import Options
from ascua.server.engine.process.opening import open_model, with_head
from support import dspark, releases
from support.published import DATA, config_path, needs_data

TARGET = parse_config(releases.RELEASES["kimi-k2.5"][0])
K3 = DATA / "newer/configs/Kimi-K3.json"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target_hidden_size": 64}, "target_hidden_size is 64"),
        ({"target_layer_ids": [0, 2]}, r"target_layer_ids is \[0, 2\], but the model has 2 layers"),
        ({"target_layer_ids": []}, r"target_layer_ids is \[\]"),
        ({"target_layer_ids": None}, "target_layer_ids must be a list"),
        ({"mask_token_id": 259}, "mask_token_id must be one of the model's 259 tokens"),
        ({"markov_rank": 0}, "markov_rank must be a positive number"),
        ({"markov_head_type": "rnn"}, "markov_head_type = 'rnn'"),
        ({"mla_use_output_gate": True}, "mla_use_output_gate = True"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types has sliding_attention"),
        ({"aux_hidden_stream": "mean"}, "aux_hidden_stream must be"),
        ({"block_size": 1, "sample_from_anchor": False}, "block_size is 1"),
    ],
)
def test_a_head_that_cannot_be_run_is_refused_with_the_field(change, message):
    with pytest.raises(ValueError, match=message):
        parse_head(dspark.CAUSAL | change, TARGET)


@pytest.mark.parametrize(
    ("size", "options", "made"),
    [(7, {}, 7), (16, {}, 7), (4, {"draft_tokens": 6}, 4), (7, {"draft_tokens": 2}, 2), (7, {"role": "prefill"}, 0)],
)
def test_it_drafts_its_whole_block_unless_fewer_are_asked_for(size, options, made):
    assert Options(**options).head_drafts(parse_head(dspark.CAUSAL | {"block_size": size}, TARGET)) == made


def test_only_unknown_tensors_are_warned_of_and_pools_tell_what_is_tapped(tmp_path, caplog):
    def identity(stream):
        folder, head = dspark.write_case(tmp_path / stream, "k3", aux_hidden_stream=stream)
        tensors, options = dspark.make_head("k3"), Options(speculate=head)
        save_file(tensors | {"stray.weight": tensors["final_norm.weight"]}, head / "model.safetensors")
        checkpoint, decoder = open_model(folder, with_head(read_config(folder), options), options)
        assert decoder.config.head.taps_mix == (stream == "attn_res")
        return drafter_identity(checkpoint, decoder.config)

    assert identity("prefix") != identity("attn_res")
    warnings = [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]
    assert len(warnings) == 2 and all(each.endswith("not loaded: stray.weight") for each in warnings)


@needs_data
def test_specforges_configs_are_read_as_sglang_reads_them():
    k3 = read_head(K3.with_name("draft-Kimi-K3-dspark.json"), read_config(K3))
    glm = read_head(K3.with_name("draft-GLM-5.2-dspark.json"), read_config(config_path("GLM-5.2-FP8")))
    assert (k3.taps, k3.taps_mix, glm.taps, glm.taps_mix) == ((8, 24, 52, 68, 84), True, (2, 20, 39, 58, 77), False)
    assert k3.block.drafts == glm.block.drafts == 7 and not k3.block.is_causal and k3.config.attention.qk_norm


@needs_data
def test_k3s_head_has_its_published_size_and_a_plan_counts_it(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(dspark.FULL_SIZE))
    options = Options(mesh="dp=2,tp=8,ep=16", kv_dtype="fp8", speculate=tmp_path, max_running=16)
    drafter = Decoder(with_head(read_config(K3), options)).drafter
    shapes = {name: shape for name, shape, _ in expected_tensors(drafter)}.values()
    # The file has 68 tensors and 3.56B parameters, with the embedding and two of the confidence head's.
    assert len(shapes) == 65 and round((sum(map(math.prod, shapes)) + 163_840 * 7168) / 1e9, 2) == 3.56

    answer = plan(str(K3), options, Question(acceptance_length=4))
    speculation, plain = answer["speculation"], answer["estimate"]["stream_seconds_per_token"]
    assert answer["fits"] and answer["bytes_per_gpu"]["draft head"] > 2 * 5 * 7168**2
    alone = speculation["estimate"]["one_stream"]
    assert (speculation["head"], speculation["drafts"], alone["tokens_per_step"]) == ("DSpark head", 7, 4)
    assert 0 < alone["breakdown"]["draft head"] < plain / 4 and 1 < alone["tokens_per_second"] * plain < 4
