"""What the shared suites leave out: other instruction sets, edges of the C++, several devices and the build."""

import functools
import os
import platform
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from ascua.kernels import cpu, reference
from ascua.kernels.check import delta_error
from ascua.kernels.delta_rule import DeltaHeads
from ascua.kernels.latent_attention import LatentHeads
from ascua.kernels.native import build
from ascua.kernels.paged_attention import Heads
from ascua.kernels.pages import PAGE_SIZE
from ascua.kernels.samples import (
    random_attention,
    random_choice,
    random_delta_rows,
    random_latent_attention,
    random_selection,
    random_weights,
    runs_of,
)
from ascua.kernels.token_selection import IndexHeads
from ascua.kernels.weights import FOUR_BITS, Weights

AVX2 = ("avx2", "fma", "f16c")
AVX512 = (*AVX2, "avx512f", "avx512bw", "avx512dq")
FEATURES = {"plain loops": (), "avx2": AVX2, "avx512": AVX512, "avx512-vnni": (*AVX512, "avx512vnni")}
LAYER = jnp.int32(1)


def target(name):
    if FEATURES[name] and platform.machine() != "x86_64":
        pytest.skip("needs a compiler for x86-64")
    return [f"-m{feature}" for feature in FEATURES[name]]


def runs_here(name):
    cpuinfo = Path("/proc/cpuinfo")
    return set(FEATURES[name]) <= set(cpuinfo.read_text().replace("_", "").split() if cpuinfo.exists() else ())


@pytest.fixture(scope="module", params=[name for name in FEATURES if runs_here(name)])
def kernels(request):
    built = cpu.kernels(target(request.param))
    assert built.name == f"cpu ({request.param})"
    return built


def multiply(kernels, rows, weights, sizes):
    out = kernels.grouped_matmul(rows, kernels.arrange(weights), LAYER, jnp.array(sizes), jnp.float32)
    return np.asarray(out)[: sum(sizes)]


def error(got, want):
    return np.max(np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1))


@pytest.mark.parametrize("name", [name for name in FEATURES if not runs_here(name)])
def test_instruction_sets_that_this_cpu_lacks_compile(name):
    assert name.encode() + b"\0" in build.build([*target(name), "-O0"]).read_bytes()


SIZES = [1, 2, 3, 0, 4, 5, 6, 67]  # every height of tile, and more than one task


@functools.cache
def matmul_case(storage):
    rng = np.random.default_rng(0)
    weights = random_weights(rng, (2, len(SIZES), 208, 160), "plain" if storage == "float32" else storage)
    if storage == "float32":
        weights = Weights(weights.values.astype(jnp.float32) * 1.001, None, "plain")
    rows = jnp.asarray(rng.normal(size=(sum(SIZES), 160)), jnp.bfloat16)
    return rows, weights, multiply(reference.kernels(), rows.astype(jnp.float32), weights, SIZES)


@pytest.mark.parametrize("storage", ["float32", "plain", "fp8", *FOUR_BITS])
def test_matmul_agrees_with_the_reference(kernels, storage):
    rows, weights, want = matmul_case(storage)
    assert error(multiply(kernels, rows.astype(jnp.float32), weights, SIZES), want) < 2e-6
    assert error(multiply(kernels, rows, weights, SIZES), want) < (0.01 if storage in FOUR_BITS else 2e-6)


@pytest.mark.parametrize("storage", ["plain", "fp8", *FOUR_BITS])
def test_a_row_gives_the_same_bits_alone_and_in_a_batch(kernels, storage):
    rows, weights, _ = matmul_case(storage)
    alone = multiply(kernels, rows[-1:], weights, [0] * (len(SIZES) - 1) + [1])
    np.testing.assert_array_equal(alone, multiply(kernels, rows, weights, SIZES)[-1:])


def test_every_fp8_value_is_read_exactly(kernels):
    bits = np.arange(256, dtype=np.uint8).reshape(256, 1).repeat(32, 1)
    bits[bits % 128 == 127] = 0  # NaN
    weights = Weights(jnp.broadcast_to(bits, (2, 1, 256, 32)), jnp.ones((2, 1, 1, 256)), "fp8")
    got = multiply(kernels, jnp.eye(1, 32), weights, [1])
    np.testing.assert_array_equal(got[0], bits[:, 0].view(ml_dtypes.float8_e4m3fn).astype(np.float32))


@pytest.mark.parametrize(
    ("format", "most", "least"), [("int4", (7, 7), (8, -8)), ("mxfp4", (7, 6), (15, -6)), ("nvfp4", (7, 6), (15, -6))]
)
def test_four_bit_sums_survive_the_extremes(kernels, format, most, least):
    """`most` and `least` are each a code and its value."""
    # Columns 0 to 3 of every 8 share one int16 sum, and columns 4 to 7 the other.
    signs = np.array([[1, 1], [-1, -1], [1, -1], [-1, 1], [0, 0], [np.nan, 1]])
    pairs = np.array([[most, most], [least, least], [most, least], [least, most]] * 4)
    rows, codes, matrix = (np.tile(halves.repeat(4, 1), 4) for halves in (signs, pairs[..., 0], pairs[..., 1]))
    ones = Weights(
        codes[:, ::2] * 17, {"int4": 1, "mxfp4": 127, "nvfp4": 0x38}[format], format, 1 if format == "nvfp4" else None
    )
    shapes = Weights.abstract((2, 1, 16, 32), format)
    weights = jax.tree.map(lambda value, like: jnp.full(like.shape, value, like.dtype), ones, shapes)
    got = multiply(kernels, jnp.asarray(rows, jnp.bfloat16), weights, [len(rows)])
    np.testing.assert_allclose(got, rows @ matrix.T, rtol=1e-6)


def attend(kernels, batch, heads, queries, pages, layer=LAYER):
    return np.asarray(kernels.paged_attention(batch, heads)(queries, pages, layer).out)[: batch.query_starts[-1]]


@functools.cache
def attention_case(heads, kv_dtype):
    sequences = [(1, 130), (2, 65), (7, 66), (70, 200)]
    batch, queries, pages = random_attention(np.random.default_rng(0), sequences, heads, kv_dtype, jnp.float32)
    return batch, queries, pages, attend(reference.kernels(), batch, heads, queries, pages)


@pytest.mark.parametrize(
    ("heads", "kv_dtype"),
    [
        (Heads(2, 2, 16, 0.25), jnp.float32),
        (Heads(3, 1, 112, 0.1), jnp.bfloat16),
        (Heads(10, 2, 96, 0.1), "float8_e4m3fn"),
    ],
)
def test_attention_agrees_with_the_reference(kernels, heads, kv_dtype):
    batch, queries, pages, want = attention_case(heads, jnp.dtype(kv_dtype))
    assert error(attend(kernels, batch, heads, queries, pages), want) < 5e-6


def attend_latents(kernels, batch, heads, queries, pages, chosen, counts):
    """The real rows of dense attention and of sparse."""

    @jax.jit
    def run(batch, *inputs):
        dense, sparse = kernels.latent_attention(batch, heads), kernels.sparse_attention(counts, heads)
        return dense(*inputs).out, sparse(*inputs, chosen).out

    return np.array(run(batch, queries, pages, LAYER))[:, : batch.query_starts[-1]]


@functools.cache
def latent_case(heads, kv_dtype, sequences):
    rng = np.random.default_rng(0)
    batch, queries, pages = random_latent_attention(rng, sequences, heads, kv_dtype, jnp.float32)
    inputs = batch, heads, queries, pages, *random_choice(rng, batch, 201)
    return inputs, attend_latents(reference.kernels(), *inputs)


LONE_DECODE = LatentHeads(67, 16, 32, 0.2), jnp.bfloat16, ((1, 500),)  # split among threads, in two spans of heads


@pytest.mark.parametrize(
    "case",
    [
        LONE_DECODE,
        (LatentHeads(1, 48, 16, 0.2), jnp.float32, ((64, 130),)),  # split where rows see different tokens
        (LatentHeads(21, 80, 16, 0.1), jnp.float8_e4m3fn, ((1, 130), (2, 65), (70, 300))),
    ],
)
def test_latent_attention_agrees_with_the_reference(kernels, case):
    inputs, want = latent_case(*case)
    assert error(attend_latents(kernels, *inputs), want) < 5e-6


def select(kernels, batch, heads, *inputs):
    run = jax.jit(lambda batch, *inputs: (kernels.token_selection(batch, heads)(*inputs), batch.positions()))
    chosen, positions = jax.device_get(run(batch, *inputs, LAYER))
    return [sorted(row[: position + 1]) for row, position in zip(chosen, positions, strict=True)]


@functools.cache
def selection_case(heads, kv_dtype, sequences):
    batch, *inputs = random_selection(np.random.default_rng(0), sequences, heads, kv_dtype, jnp.float32)
    return (batch, heads, *inputs), select(reference.kernels(), batch, heads, *inputs)


@pytest.mark.parametrize(
    "case",
    [
        (IndexHeads(1, 16, 333), jnp.bfloat16, ((1, 500),)),  # half of the scores tie at 0, across threads
        (IndexHeads(67, 48, 7), jnp.float8_e4m3fn, ((1, 3), (20, 20), (11, 260))),
    ],
)
def test_selection_agrees_with_the_reference(kernels, case):
    inputs, want = selection_case(*case)
    assert select(kernels, *inputs) == want


def test_the_delta_rule_agrees_with_the_reference(kernels):
    heads, runs, rng = DeltaHeads(2, 20), runs_of([(19, 0, (2, 18), (1, 0))]), np.random.default_rng(0)
    inputs = *random_delta_rows(rng, runs, 20, heads, jnp.float32), rng.standard_normal((2, 2, 2, 20, 20), np.float32)
    assert delta_error(*(advance(each, runs, heads, *inputs) for each in (kernels, reference.kernels())), 19) < 1e-5


@functools.partial(jax.jit, static_argnums=(0, 2))
def advance(kernels, runs, heads, *inputs):
    return kernels.delta_rule(runs, len(inputs[0]), heads)(*inputs, LAYER)


def test_choices_out_of_range_are_errors():
    (_, heads, queries, pages, chosen, counts), _ = latent_case(*LONE_DECODE)
    past_the_pool = pages.latents.values.shape[1] * PAGE_SIZE
    for choice in (chosen.at[0, 5].set(-1), counts), (chosen.at[0, 5].set(past_the_pool), counts), (chosen, counts + 1):
        with pytest.raises(jax.errors.JaxRuntimeError, match="too many, or outside the pool"):
            cpu.kernels().sparse_attention(choice[1], heads)(queries, pages, LAYER, choice[0]).out.block_until_ready()


def test_indices_out_of_range_are_errors():
    kernels, heads = cpu.kernels(), Heads(2, 2, 16, 0.25)
    rows, weights, _ = matmul_case("int4")
    with pytest.raises(jax.errors.JaxRuntimeError, match="groups do not fit"):
        multiply(kernels, rows[:8], weights, SIZES)
    batch, queries, pages, _ = attention_case(heads, jnp.dtype(jnp.float32))
    with pytest.raises(jax.errors.JaxRuntimeError, match="layer is out of range"):
        attend(kernels, batch, heads, queries, pages, jnp.int32(2))
    with pytest.raises(jax.errors.JaxRuntimeError, match="outside the table or the pool"):
        attend(kernels, batch, heads, queries, jax.tree.map(lambda array: array[:, :2], pages))


SHARDED_MATMULS = """
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import PartitionSpec as P
from ascua.kernels import cpu
from ascua.kernels.samples import random_weights

jax.config.update("jax_num_cpu_devices", 8)
kernels, rng = cpu.kernels(), np.random.default_rng(0)
weights = kernels.arrange(random_weights(rng, (1, 1, 1024, 512), "int4"))
rows = jnp.asarray(rng.normal(size=(8, 512)), jnp.bfloat16)

def multiply(rows, weights):
    return kernels.grouped_matmul(rows, weights, 0, jnp.array([8]), jnp.float32)

def repeat(rows, weights):
    return jax.lax.map(lambda rows: jax.lax.psum(multiply(rows, weights), "k"), jnp.stack([rows] * 100))

mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 4)), ("n", "k"))
specs = dict(in_specs=(P(None, "k"), P(None, None, "n", "k")), out_specs=P(None, None, "n"))
got = jax.jit(jax.shard_map(repeat, mesh=mesh, check_vma=False, **specs))(rows, weights)
assert np.abs(np.asarray(got) - np.asarray(multiply(rows, weights))).max() < 1e-5
"""


def test_devices_that_share_the_thread_pool_do_not_deadlock(tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", SHARDED_MATMULS], cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    with pytest.raises(cpu.BuildError, match=r"cannot run the C\+\+ compiler .*absent"):
        cpu.kernels()


@pytest.fixture
def fake_compiler(monkeypatch, tmp_path):
    """Installs a compiler that runs a shell command when asked for a library. Gives the cache folder."""

    def install(command):
        script, cache = tmp_path / "compiler.sh", tmp_path / "cache"
        script.write_text(f'for out; do :; done\ncase "$*" in *-shared*) {command};; esac')
        cache.mkdir()
        monkeypatch.setenv("CXX", f"sh {script}")
        monkeypatch.setattr(build, "cache_dir", lambda: cache)
        return cache

    return install


def test_a_failing_compiler_is_quoted_and_leaves_nothing(fake_compiler):
    cache = fake_compiler('echo half > "$out"; printf "In file:\\nerror: too old\\nstopped\\n" >&2; exit 1')
    with pytest.raises(cpu.BuildError, match=r"failed: error: too old$"):
        cpu.kernels()
    assert not os.listdir(cache)


def test_a_library_that_does_not_load_is_a_build_error(fake_compiler):
    fake_compiler('echo text > "$out"')
    with pytest.raises(cpu.BuildError, match="cannot store or load"):
        cpu.kernels()


def test_a_library_is_built_once_for_each_target(fake_compiler, tmp_path):
    fake_compiler(f'echo built >> {tmp_path}/log; touch "$out"')
    assert build.build(["-mone"]) == build.build(["-mone"]) != build.build(["-mtwo"])
    assert (tmp_path / "log").read_text().count("built") == 2
