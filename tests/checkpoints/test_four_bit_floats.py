"""The publishers' MXFP4 and NVFP4 models, at full size and from their own configs."""

import numpy as np
import pytest

from ascua.checkpoints.describe import describe_decoder, shard_decoder
from ascua.checkpoints.folder import read_config, read_quantisation
from ascua.checkpoints.random import random_checkpoint
from ascua.kernels import hopper
from ascua.server.engine.options import Options
from ascua.server.engine.planner.memory import size_of
from ascua.sharding.mesh import Mesh
from support import releases
from support.published import config_path, needs_data


@needs_data
def test_flash_in_nvfp4_is_the_same_model():
    assert read_quantisation(config_path("GLM-5.3-Flash-NVFP4")) == "nvfp4"
    assert read_config(config_path("GLM-5.3-Flash-NVFP4")) == read_config(config_path("GLM-5.3-Flash"))


@needs_data
@pytest.mark.parametrize(
    ("name", "bits", "meshes"),
    [
        ("Kimi-K3", 4.25, [Mesh(tp=16), Mesh(tp=8, dp=2, ep=16), Mesh(tp=8, dp=4), Mesh(tp=8, dp=4, ep=4)]),
        ("GLM-5.3-Flash-NVFP4", 4.5, [Mesh(tp=2), Mesh(tp=4, ep=4)]),
    ],
)
def test_experts_take_their_published_bits_on_every_mesh(name, bits, meshes):
    path, kernels = config_path(name), hopper.kernels()
    config = read_config(path, 4)
    whole = describe_decoder(random_checkpoint(config, read_quantisation(path), {}), config, {}, "bfloat16", "bfloat16")
    for mesh in meshes:
        all_experts, own = (
            each.stacks[-1].mlp.routed for each in (whole, shard_decoder(whole, mesh, Options().sharding, kernels))
        )
        weights = np.prod(all_experts.gate_up.shape) + np.prod(all_experts.down.shape)
        held = size_of([own.gate_up.weights.get_value(), own.down.weights.get_value()]) * mesh.devices
        assert 8 * held / weights == pytest.approx(bits, rel=0.01)


@pytest.mark.parametrize("storage", ["mxfp4", "nvfp4"])
def test_random_experts_keep_a_row_at_its_size(tmp_path, storage):
    checkpoint = random_checkpoint(read_config(releases.write_release(tmp_path, "glm-5")), storage, {})
    stored = checkpoint["model.layers.1.mlp.experts.0.up_proj.weight"]
    assert stored.storage == storage
    assert 0.65 < np.linalg.norm(stored.read_all().dequantise(0, 0), axis=1).mean() < 1.5
