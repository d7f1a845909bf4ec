import json
import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save_file

import ascua
from ascua.checkpoints.convert import convert
from ascua.checkpoints.folder import find_model, read_config
from ascua.checkpoints.opening import open_checkpoint
from ascua.checkpoints.orbax import open_converted
from ascua.checkpoints.stored import input_gains
from support import packing, releases
from support.live import COMMAND
from support.loading import load
from support.oracle import assert_matches, recorded


def assert_same_weights(one, other):
    jax.tree.map(np.testing.assert_array_equal, *(jax.tree.leaves(nnx.state(each)) for each in (one, other)))


def test_fp8_converts_to_the_int4_that_serve_would_make(tmp_path):
    source, destination = releases.write_release(tmp_path / "fp8", "kimi-k2"), tmp_path / "new" / "int4"
    subprocess.run([*COMMAND, "convert", source, destination, "--weights", "int4"], check=True)
    converted = load(destination)
    assert (converted.stacks[1].mlp.routed.down.storage, converted.stacks[1].attention.out.storage) == ("int4", "fp8")
    assert_same_weights(converted, load(source, weights="int4"))
    assert "quantization_config" not in (destination / "config.json").read_text()


def test_a_conversion_stands_alone_and_loses_nothing(tmp_path):
    source = releases.write_release(tmp_path / "source", "glm-4.5-air")
    convert(source, tmp_path / "copy", {}, lambda share: None)
    shutil.rmtree(source)
    engine = ascua.Engine(tmp_path / "copy", dtype="float32", kv_tokens=512, max_running=4, max_step_tokens=4)
    assert_matches(engine, recorded("glm-4.5-air")["runs"])
    assert engine.generate([{"role": "user", "content": "hi"}], max_tokens=1)[0].token_ids


def test_mxfp4_is_kept_by_a_conversion(tmp_path):
    source = releases.write_release(tmp_path / "source", "kimi-k3")
    convert(source, tmp_path / "copy", {}, lambda share: None)
    published, copy = releases.make_release("kimi-k3")[1], open_converted(tmp_path / "copy")
    name = "model.layers.1.mlp.experts.10.gate_proj.weight"
    assert copy[name].storage == "mxfp4"
    np.testing.assert_array_equal(
        copy[name].read(range(3, 20), range(32, 64)).dequantise(0, 0), published[name][3:20, 32:64]
    )


def test_an_interrupted_conversion_is_refused_and_can_be_run_again(tiny_model, tmp_path):
    def interrupt(share):
        shares.append(share)
        if sum(shares) > 0.9:
            with pytest.raises(ValueError, match="being written by another"):
                convert(tiny_model, tmp_path, {}, interrupt)
            raise KeyboardInterrupt

    shares = []
    with pytest.raises(KeyboardInterrupt):
        convert(tiny_model, tmp_path, {"experts": "int4"}, interrupt)
    assert (tmp_path / "layer-000").exists() and not (tmp_path / "ascua.json").exists()
    with pytest.raises(ValueError, match="has not finished"):
        find_model(str(tmp_path))

    convert(tiny_model, tmp_path, {"experts": "fp8"}, lambda share: None)
    assert_same_weights(load(find_model(str(tmp_path))), load(tiny_model, weights="fp8"))
    with pytest.raises(ValueError, match="already exists"):
        convert(tiny_model, tmp_path, {}, lambda share: None)


def test_experts_in_different_formats_need_a_choice(tmp_path):
    source = releases.write_release(tmp_path / "source", "glm-4.7-flash")
    name, tensors = "model.layers.1.mlp.experts.3.up_proj.", releases.make_release("glm-4.7-flash")[0]
    packed, _ = packing.block_fp8(tensors[name + "weight"].astype(np.float32))
    (source / "model.safetensors.index.json").unlink()
    save_file(tensors | {name + suffix: array for suffix, array in packed.items()}, source / "model.safetensors")
    with pytest.raises(ValueError, match=r"experts.3.up_proj.weight is fp8 .* choose it with --weights"):
        convert(source, tmp_path / "copy", {}, lambda share: None)
    assert not (tmp_path / "copy").exists()


def test_format_1_still_opens():
    """Written by the first release. It must never be regenerated."""
    checkpoint = open_converted(Path(__file__).parent / "format-1")
    want = np.tile(np.array([0, 1, -2, 3, -4, 6, -6, 2], np.float32), (16, 4))
    assert sorted(stored.storage for stored in checkpoint.values()) == ["bfloat16", "fp8", "int4", "int4", "nvfp4"]
    for name, stored in checkpoint.items():
        matrix = jax.tree.map(jax.numpy.asarray, stored.read_all()).dequantise(0, 0)
        np.testing.assert_array_equal(matrix, want * (2 if "experts.1" in name else 1))


def test_damage_and_later_formats_are_named(tiny_model, tmp_path):
    convert(tiny_model, tmp_path, {}, lambda share: None)
    for path in (tmp_path / "layer-001").glob("ocdbt.process_0/d/*"):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(ValueError, match="layer-001 is truncated or damaged"):
        load(tmp_path)
    shutil.rmtree(tmp_path / "layer-001")
    with pytest.raises(ValueError, match="layer-001 is missing"):
        load(tmp_path)
    (tmp_path / "ascua.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(ValueError, match="format 2 is not known"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["glm-5.3-flash", pytest.param("kimi-linear", marks=pytest.mark.exhaustive)])
def test_a_conversion_keeps_a_hybrids_odd_tensors(tmp_path, name):
    source = releases.write_release(tmp_path / "source", name)
    convert(source, tmp_path / "copy", {}, lambda share: None)
    opened = (open_checkpoint(folder, read_config(folder)) for folder in (source, tmp_path / "copy"))
    jax.tree.map(np.testing.assert_array_equal, *({key: each[key].read_all() for key in each} for each in opened))


def test_latent_experts_are_quantised_without_the_gains_of_the_hidden_width(tmp_path):
    source = releases.write_release(tmp_path / "k3", "kimi-k3")
    checkpoint = open_checkpoint(source, read_config(source))
    gains = {name: input_gains(checkpoint, name) for name in checkpoint if "up_proj" in name}
    assert all(own is None or own.shape == checkpoint[name].shape[1:] for name, own in gains.items())
    assert gains["model.layers.1.mlp.shared_experts.up_proj.weight"] is not None
