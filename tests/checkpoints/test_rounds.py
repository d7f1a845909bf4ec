"""Loading in rounds of many matrices."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from ascua.bench.plan.known import INT4, KIMI
from ascua.bench.startup import count_uploads, kimi_uploads
from ascua.checkpoints import load as loading
from ascua.checkpoints import shares
from ascua.checkpoints.describe import shard_decoder
from ascua.checkpoints.folder import read_config
from ascua.checkpoints.quantise import requantise
from ascua.checkpoints.stored import input_gains
from ascua.kernels import hopper, offline, reference
from ascua.server.engine.options import Options
from ascua.server.engine.process.opening import open_model
from ascua.sharding.devices import Devices
from ascua.sharding.mesh import Mesh
from support import packing, releases, shapes
from support.loading import load


def opened(folder):
    return open_model(folder, read_config(folder), Options())


@pytest.mark.parametrize("mesh", [Mesh(tp=8), Mesh(dp=8, ep=8)], ids=str)
def test_kimi_takes_few_uploads(mesh):
    assert kimi_uploads(mesh) <= 20_000


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.skipif(bool(offline.missing_packages()), reason="compiling for Hopper needs the test extra")
def test_a_gpu_writes_a_round_of_kimis_experts_in_place(tmp_path):
    """There is no room for a second copy of the stack."""
    kernels = hopper.kernels()
    checkpoint, whole = shapes.describe(tmp_path, KIMI | INT4, kernels)
    decoder = shard_decoder(whole, Mesh(tp=8), Options().sharding, kernels)
    holder, devices = decoder.stacks[1].mlp.routed.gate_up, Devices(offline.absent_devices("h200", 1, 8))
    reader = shares.ShareReader(checkpoint, holder.source, holder.storage, range(8))
    recipe = loading._matrix(holder, kernels), holder.source.experts.share, holder.weights.get_value(), reader.shapes
    memory = loading._compile(devices, *recipe)[1].memory_analysis()
    assert memory.alias_size_in_bytes > 40 * 2**30 and memory.temp_size_in_bytes < reader.round_bytes


def test_rounds_are_as_counted_and_read_a_little_ahead(tmp_path, monkeypatch):
    """A round has five experts of 24, so some span two layers and the last overlaps."""
    monkeypatch.setattr(shares, "ROUND_BYTES", 5 * 2 * 32 * 160 * 9 // 16)
    checkpoint, decoder = opened(releases.write_release(tmp_path, "kimi-k2.5", first_k_dense_replace=0))
    start, put, started, uploads, leads = shares.ShareReader.start, jax.device_put, [], [], []
    monkeypatch.setattr(shares.ShareReader, "start", lambda *arguments: (started.append(1), start(*arguments))[1])
    monkeypatch.setattr(jax, "device_put", lambda arrays, *rest: (uploads.extend(arrays), put(arrays, *rest))[1])
    want, gate_up = count_uploads(decoder, checkpoint), decoder.stacks[0].mlp.routed.gate_up
    assert dict(loading.plan_reads(decoder, checkpoint, [0]))[gate_up].firsts == [0, 5, 10, 15, 19]

    with jax.transfer_guard_host_to_device("disallow"):  # so no upload goes uncounted
        loading.fill_decoder(
            decoder,
            checkpoint,
            reference.kernels(),
            Devices(jax.devices()[:1]),
            lambda _: leads.append(len(started) - len(leads) - 1),
        )
    assert len(uploads) == want and leads == [2] * (len(leads) - 2) + [1, 0]
    published = releases.make_release("kimi-k2.5", first_k_dense_replace=0)[1]
    for layer, expert in np.ndindex(2, 12):
        parts = [published[name] for name in gate_up.source.names(layer, expert)]
        np.testing.assert_array_equal(gate_up.weights.get_value().dequantise(layer, expert), np.concatenate(parts))


@pytest.mark.parametrize("name", ["kimi-k2", "kimi-k2.5", "glm-5", "glm-4.7-flash", "kimi-k3"])
def test_a_tensor_is_read_once_and_each_device_gets_its_window(tmp_path, name):
    """Of a width that leaves the last device of each split with padding."""
    wide, reads = {"moe_intermediate_size": 224}, []
    checkpoint, whole = opened(releases.write_release(tmp_path, name, **wide))
    decoder = shard_decoder(whole, Mesh(dp=8, ep=2), Options().sharding, reference.kernels())
    down, published = decoder.stacks[1].mlp.routed.down, releases.make_release(name, **wide)[1]
    counted = {
        key: dataclasses.replace(each, read=lambda *box, key=key, each=each: (reads.append(key), each.read(*box))[1])
        for key, each in checkpoint.items()
    }
    with ThreadPoolExecutor(2) as threads:
        sent = shares.ShareReader(counted, down.source, down.storage, range(8)).start(0, threads)()
    assert len(reads) == len(set(reads)) == 12 * down.shape[0]
    for device, share in enumerate(sent):
        start, skip, width = down.columns.start(device), share.place[1], down.columns.share
        (tensor,) = down.source.names(0, down.source.experts.start(device) + 5)
        want = np.pad(published[tensor], ((0, 0), (0, 256)))[:, start : start + width]
        np.testing.assert_array_equal(share.parts[0].dequantise(5, 0)[:, skip : skip + width], want)


def test_experts_in_different_formats_are_each_converted_from_their_own(tmp_path):
    source = releases.write_release(tmp_path, "glm-4.7-flash")
    odd, tensors = "model.layers.1.mlp.experts.3.up_proj.", releases.make_release("glm-4.7-flash")[0]
    packed, _ = packing.block_fp8(tensors[odd + "weight"].astype(np.float32))
    (source / "model.safetensors.index.json").unlink()
    save_file(tensors | {odd + suffix: array for suffix, array in packed.items()}, source / "model.safetensors")
    gate_up = load(source, weights="int4").stacks[1].mlp.routed.gate_up
    checkpoint, _ = open_model(source, read_config(source), Options(weights="int4"))
    for expert in (3, 4):
        names = gate_up.source.names(0, expert)
        parts = [requantise(checkpoint[name].read_all(), "int4", input_gains(checkpoint, name)) for name in names]
        want = np.concatenate([part.dequantise(0, 0) for part in parts])
        np.testing.assert_array_equal(gate_up.weights.get_value().dequantise(0, expert), want)
