import json
import logging
import os
import subprocess
import sys

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import ascua
from ascua.checkpoints.folder import find_model, read_config
from ascua.checkpoints.opening import open_checkpoint
from ascua.checkpoints.stored import holders
from support import packing, releases, tiny
from support.loading import load

NORM, MATRIX = "model.norm.weight", "model.layers.1.self_attn.o_proj."
ONES = np.ones((128, 128), np.float32)


@pytest.fixture
def folder(tmp_path):
    return tiny.write_model(tmp_path)


def change_tensors(folder, changes):
    tensors = tiny.random_tensors(tiny.CONFIGS["granitemoe"]) | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(tiny.CONFIGS["granitemoe"] | changes))


def as_matrix(tensors):
    return {MATRIX + "weight": None} | {MATRIX + suffix: tensor for suffix, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("name", "experts", "dense"),
    [("kimi-k2", "fp8", {"fp8"}), ("kimi-k2.5", "int4", set()), ("glm-5", "nvfp4", {"nvfp4"})],
)
def test_quantised_weights_stay_exactly_as_published(tmp_path, name, experts, dense):
    decoder = load(releases.write_release(tmp_path, name))
    storages = {(holder.source.role, holder.storage) for holder in holders(decoder) if hasattr(holder, "storage")}
    assert {storage for role, storage in storages if role == "dense"} == dense | {"bfloat16"}
    gate_up, published = decoder.stacks[1].mlp.routed.gate_up, releases.make_release(name)[1]
    assert gate_up.storage == experts
    want = np.concatenate([published[f"model.layers.1.mlp.experts.10.{part}_proj.weight"] for part in ("gate", "up")])
    np.testing.assert_array_equal(gate_up.weights.get_value().dequantise(0, 10), want)


def test_the_formats_own_test_vectors(folder):
    words = np.tile(np.array([0x88888888, 0x76543210], np.uint32).view(np.int32), (128, 8))
    scales = np.full((128, 1), 2, ml_dtypes.bfloat16)  # one group for a whole row
    change_tensors(folder, as_matrix({"weight_packed": words, "weight_scale": scales}))
    matrix = jax.jit(lambda weights: weights.dequantise(0, 0))(
        open_checkpoint(folder, read_config(folder))[MATRIX + "weight"].read_all()
    )
    assert matrix[5, -16:].tolist() == [0] * 8 + list(range(-16, 0, 2))


@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.float8_e8m0fnu])
def test_mxfp4_is_known_by_its_scales(folder, dtype):
    tensors, want = packing.mxfp4(
        np.random.default_rng(0).normal(size=(128, 128)) * np.geomspace(1e-9, 9, 128)[:, None]
    )
    change_tensors(folder, as_matrix(tensors | {"weight_scale": tensors["weight_scale"].view(dtype)}))
    stored = open_checkpoint(folder, read_config(folder))[MATRIX + "weight"]
    assert stored.storage == "mxfp4"
    np.testing.assert_array_equal(stored.read(range(5, 9), range(32, 96)).dequantise(0, 0), want[5:9, 32:96])


def test_layers_in_different_formats_get_stacks_of_their_own(folder):
    change_tensors(folder, as_matrix({"weight": ONES.astype(packing.E4M3), "weight_scale": np.array(3, np.float32)}))
    first, second = (stack.attention.out for stack in load(folder).stacks)
    assert (first.storage, second.storage) == ("bfloat16", "fp8")
    np.testing.assert_array_equal(second.weights.get_value().dequantise(0, 0), 3 * ONES)


def test_fused_matrices_in_different_formats_are_widened(folder):
    packed, want = packing.block_fp8(ONES)
    change_tensors(folder, {name.replace("o_proj", "q_proj"): tensor for name, tensor in as_matrix(packed).items()})
    qkv = load(folder).stacks[1].attention.qkv
    assert qkv.storage == "bfloat16"
    np.testing.assert_array_equal(qkv.weights.get_value().dequantise(0, 0)[:128], want.astype(ml_dtypes.bfloat16))


@pytest.mark.parametrize(("storage", "error"), [("fp8", 0.03), ("int4", 0.1)])
def test_odd_widths_are_padded_with_zeros(tmp_path, storage, error):
    out = load(releases.write_release(tmp_path, "moonlight"), dense_weights=storage).stacks[0].attention.out
    want = np.pad(releases.make_release("moonlight")[1]["model.layers.0.self_attn.o_proj.weight"], ((0, 56), (0, 24)))
    assert np.linalg.norm(out.weights.get_value().dequantise(0, 0) - want) < error * np.linalg.norm(want)


def test_a_stored_head_is_used_even_if_the_config_ties_it(folder):
    change_tensors(folder, {"lm_head.weight": np.ones((259, 128), np.float16)})
    assert np.all(load(folder).head.weights.get_value().dequantise(0, 0)[:259] == 1)


def test_what_is_skipped_is_said(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    decoder = load(releases.write_release(tmp_path, "kimi-k2.5"), layers=1)
    assert decoder.order == (0,)
    assert "Tensors not loaded: 122 of layers that are not run" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(folder, encoding):
    path, clean = folder / "config.json", read_config(folder)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    assert read_config(folder) == clean


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NORM: None}, f"tensor {NORM} is missing"),
        ({NORM: np.ones(5, np.float32)}, rf"safetensors: tensor {NORM} is \[5\], where config.json implies \[128\]"),
        ({NORM: np.ones(128, np.int64)}, f"safetensors: tensor {NORM} is I64"),
        ({"norm.weight": ONES[0]}, "norm.weight is also in model.safetensors, by another name"),
        ({MATRIX + "weight_scale": ONES}, "weight_scale has no place"),
        (as_matrix({"weight": ONES.astype(packing.E4M3)}), "o_proj.weight_scale_inv is missing"),
        (
            as_matrix({"weight": ONES.astype(packing.E4M3), "weight_scale": ONES[:2, :2]}),
            r"F32 \[2, 2\].* not supported",
        ),
        (
            as_matrix(packing.mxfp4(ONES)[0] | {"weight_scale": np.ones((128, 8), np.uint8)}),
            r"U8 \[128, 8\].* not supp",
        ),
        (as_matrix({"weight_packed": packing.pack_fp4(ONES)}), "o_proj.weight_scale is missing"),
        (as_matrix({"qweight": ONES}), "AWQ or GPTQ, which is not supported"),
        (as_matrix(packing.int4(ONES)[0] | {"weight_zero_point": ONES}), "asymmetric"),
    ],
)
def test_a_wrong_tensor_is_named(folder, changes, message):
    change_tensors(folder, changes)
    with pytest.raises(ValueError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("quantisation", "message"),
    [
        ({"quant_method": "awq"}, "quant_method 'awq' is not supported"),
        (releases.compressed("int", 8), "8-bit int weights are not supported"),
        (releases.FP8 | {"weight_block_size": [64, 64]}, r"weight_block_size = \[64, 64\] is not supported"),
    ],
)
def test_an_unknown_quantisation_is_named(folder, quantisation, message):
    change_config(folder, quantization_config=quantisation)
    with pytest.raises(ValueError, match=f"config.json: .*{message}"):
        load(folder)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model-2-of-3.safetensors", None, "is missing"),
        ("model-2-of-3.safetensors", lambda data: data[:-100], "truncated or damaged"),
        ("model-2-of-3.safetensors", lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("model.safetensors.index.json", lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("config.json", lambda data: data[:-1], "is not valid JSON"),
        ("config.json", lambda _: b"[]", "must hold a JSON object"),
    ],
)
def test_a_damaged_file_is_named_in_one_line(tmp_path, name, damage, message):
    path = releases.write_release(tmp_path, "moonlight") / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(ValueError, match=rf"\A.*{name} .*{message}.*\Z"):
        load(tmp_path)


def test_a_wrong_path_is_not_taken_for_a_repository(tmp_path):
    with pytest.raises(ValueError, match=r"absent is not a folder$"):
        find_model(str(tmp_path / "absent"))


def test_offline_mode_uses_the_cache_or_says_why_not():
    def find(name):
        program = f"from ascua.checkpoints.folder import find_model; print(find_model({name!r}))"
        offline = os.environ | {"HF_HUB_OFFLINE": "1"}
        return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=offline)

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert str(find_model(name)) == find(name).stdout.strip()
    assert "Hugging Face did not provide it" in find("absent/model").stderr


def test_a_bare_config_starts_with_random_weights(tmp_path):
    config, quantisation, *_ = releases.RELEASES["kimi-k2.5"]
    path = tmp_path / "kimi.json"
    path.write_text(json.dumps(config | {"num_hidden_layers": 61, "quantization_config": quantisation}))
    with pytest.raises(ValueError, match="--random-weights"):
        ascua.Engine(path)
    engine = ascua.Engine(path, random_weights=True, layers=2, kv_tokens=64, max_running=1, max_step_tokens=1)
    (reply,) = engine.generate([{"role": "user", "content": "hi"}], max_tokens=20, ignore_eos=True, logprobs=0)
    assert len(set(reply.token_ids)) > 10 and -7 < np.mean([item.logprob for item in reply.logprobs]) < -3
    assert load(path, random_weights=True, layers=2).stacks[1].mlp.routed.down.storage == "int4"
