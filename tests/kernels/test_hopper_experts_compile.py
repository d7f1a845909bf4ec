"""The Hopper matmul and routing kernels compile for an H100 at real shapes."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape

from ascua.kernels import hopper, offline
from ascua.kernels.grouped_matmul import Groups
from ascua.kernels.grouped_matmul.activation import SWIGLU, Activation
from ascua.kernels.grouped_matmul.hopper import TRADING_ROWS
from ascua.kernels.grouped_matmul.hopper_plan import choose_tiles
from ascua.kernels.grouped_matmul.hopper_results import BUFFERS
from ascua.kernels.mosaic import SMS
from ascua.kernels.routing import Router
from ascua.kernels.weights import Weights
from support.compiled import MARKS, check, control_flow, integers, sampled

pytestmark = MARKS

KERNELS = hopper.kernels()
FORMATS, TOKENS = ["plain", "fp8", "int4"], [1, 64, 8192]
MATRICES = {  # layers, groups, rows for each token, N, K; the stacks of experts pass 2^31 elements in one layer
    "glm gate+up": (4, 160, 8, 3072, 5120),
    "glm down": (8, 160, 8, 5120, 1536),
    "kimi gate+up": (2, 384, 8, 4096, 7168),
    "kimi down": (4, 384, 8, 7168, 2048),
    "glm qkv": (92, 1, 1, 14336, 5120),
    "glm out": (92, 1, 1, 5120, 12288),
    "glm head": (1, 1, 1, 151552, 5120),
}
OTHER_MATRICES = {
    "k3 gate+up": (92, 56, 16, 6144, 3584),
    "k3 down": (92, 56, 16, 3584, 3072),
    "k3 tp=16 gate+up": (92, 896, 16, 384, 3584),
    "k3 tp=16 down": (92, 896, 16, 3584, 192),
    "k3 tp=32 gate+up": (92, 896, 16, 192, 3584),
    "k3 tp=32 down": (92, 896, 16, 3584, 96),
    "flash gate+up": (42, 288, 8, 1024, 4096),
    "flash ep=2 gate+up": (42, 144, 8, 1024, 4096),
    "flash down": (42, 288, 8, 4096, 512),
    "flash dense gate+up": (3, 1, 1, 6144, 4096),
    "granite down": (24, 32, 8, 1024, 512),
    "granite head": (1, 1, 1, 49280, 1024),
    "smollm qkv": (30, 1, 1, 960, 576),
    "smallest": (1, 2, 3, 16, 32),
    "narrow": (1, 2, 3, 80, 96),
}
# Every matrix meets every format and every size, and so do those two each other.
MATMULS = [
    *((name, TOKENS[(i + j) % 3], format) for i, name in enumerate(MATRICES) for j, format in enumerate(FORMATS)),
    ("granite down", 16, "int4"),
    ("granite head", 3, "plain"),
    ("smollm qkv", 32, "int4"),
    ("smollm qkv", 256, "fp8"),
    ("smallest", 1, "int4"),
    ("narrow", 100, "plain"),
]
FP4_MATMULS = [
    *(
        (name, tokens, "nvfp4" if "flash" in name else "mxfp4")
        for name in OTHER_MATRICES
        if name.startswith(("k3", "flash")) and "ep=" not in name
        for tokens in TOKENS
    ),
    ("smallest", 1, "mxfp4"),
    ("narrow", 100, "nvfp4"),
]
TILES_OF_64_ROWS = [  # the first would spill if it did not trade registers
    ("flash ep=2 gate+up", 256, "fp8"),
    *(("flash ep=2 gate+up", 256, format) for format in ("plain", "int4", "nvfp4", "mxfp4")),
    *(("flash down", 512, format) for format in (*FORMATS, "nvfp4", "mxfp4")),
    *(("glm head", 64, format) for format in ("plain", "int4")),
]
ACTIVATIONS = {"k3": Activation(bounds=(4, 25)), "flash": Activation(limit=10)}


def stack(layers, groups, n, k, format):
    storage = "bfloat16" if format == "plain" else format
    return jax.eval_shape(KERNELS.arrange, Weights.abstract((layers, groups, n, k), storage))


@pytest.mark.parametrize(
    ("name", "tokens", "format"), [*sampled(MATMULS, 7), *sampled(FP4_MATMULS, 20), *sampled(TILES_OF_64_ROWS, 20)]
)
def test_matmul(name, tokens, format):
    layers, groups, copies, n, k = (MATRICES | OTHER_MATRICES)[name]
    m, weights = tokens * copies, stack(layers, groups, n, k, format)
    gated = "gate" in name
    gathers = gated and groups > 1  # as in a model
    multiply = functools.partial(
        KERNELS.grouped_matmul,
        out_dtype=jnp.float32 if "head" in name else jnp.bfloat16,
        gated=ACTIVATIONS.get(name.split()[0], SWIGLU) if gated else None,
    )
    rows, sizes = Shape((tokens if gated else m, k), jnp.bfloat16), integers(groups)
    report = offline.compile_for(multiply, rows, weights, integers(), Groups(sizes, integers(m)) if gathers else sizes)
    tiles = choose_tiles(m, k, weights, SMS, gated=gated)
    check(report)

    (kernel,) = report.kernels
    # Five warpgroups trade registers. If they started with fewer than they share out, one would wait for ever.
    assert tiles.outputs < 256 or tiles.rows < TRADING_ROWS or kernel.registers == 96
    assert not tiles.has_fp8_rows or kernel.registers == 168  # and so do three
    parts = 4 * BUFFERS * tiles.blocks * tiles.outputs * tiles.rows
    rounded_rows = (m + tokens) * k * (1 + 4 / 128) * tiles.has_fp8_rows
    assert report.temporary_bytes < parts + rounded_rows + 2**20
    assert not control_flow(report)


@pytest.mark.parametrize(("tokens", "heads", "n", "k"), sampled([(64, 8, 512, 128), (256, 64, 128, 512)], 2))
def test_matmul_by_head(tokens, heads, n, k):
    multiply = functools.partial(KERNELS.grouped_matmul, out_dtype=jnp.bfloat16)
    rows = Shape((tokens, heads, k + 64), jnp.bfloat16)
    report = offline.compile_for(multiply, rows, stack(61, heads, n, k, "plain"), integers(), integers(1))
    check(report)
    assert len(report.kernels) == 1


@pytest.mark.parametrize(
    ("router", "tokens"), sampled([(Router(896, 16, 1.0), 8192), (Router(384, 8, 2.8), 8192), (Router(10, 3), 6)], 1)
)
def test_routing(router, tokens):
    def route(logits, biases, layer, count, first):
        shares, chosen = KERNELS.choose_experts(logits, biases, layer, count, router)
        return shares, KERNELS.sort_by_expert(chosen, first, router.experts)

    logits, biases = Shape((tokens, router.experts), jnp.float32), Shape((60, router.experts), jnp.float32)
    report = offline.compile_for(route, logits, router.sigmoid_scale and biases, integers(), integers(1), integers())
    check(report)
    assert [kernel.name for kernel in report.kernels] == ["choose_experts", "sort_by_expert"]
