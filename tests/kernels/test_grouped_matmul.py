"""One suite for every implementation, against NumPy in float64."""

import functools
import itertools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from ascua.kernels.grouped_matmul.activation import Activation
from ascua.kernels.samples import random_weights
from ascua.kernels.weights import Weights
from support.backends import NAMES, backend, grid

FORMATS, FP4 = ["plain", "fp8", "int4"], ["mxfp4", "nvfp4"]
CASES = {  # rows, group sizes, N, K
    "one token, dense": (1, [1], 128, 256),
    "decode": (8, [0, 3, 0, 1, 4, 0], 128, 256),
    "padding rows": (16, [2, 0, 5], 64, 128),
    "nothing to do": (8, [0, 0], 64, 128),
    "prefill": (200, [70, 0, 1, 129], 256, 384),
    "ragged blocks": (24, [9, 15], 192, 576),
    "smallest shape": (3, [1, 2], 16, 32),
}


def read(bits, dtype):
    return bits.view(dtype).astype(np.float64)


def expand(weights, layer):
    values = np.asarray(weights.values[layer])
    if weights.format == "plain":
        return values.astype(np.float64)
    scales = np.asarray(weights.scales[layer]).swapaxes(1, 2)
    if weights.format == "fp8":
        return read(values, ml_dtypes.float8_e4m3fn) * scales.repeat(128, 2)[..., : values.shape[2]]
    nibbles = np.stack([values % 16, values // 16], -1).reshape(*values.shape[:2], -1)
    if weights.format == "int4":
        return read(nibbles, ml_dtypes.int4) * scales.astype(np.float64).repeat(32, 2)
    numbers = read(nibbles, ml_dtypes.float4_e2m1fn)
    if weights.format == "mxfp4":
        return numbers * read(scales, ml_dtypes.float8_e8m0fnu).repeat(32, 2)
    return numbers * read(scales, ml_dtypes.float8_e4m3fn).repeat(16, 2) * np.asarray(weights.gains[layer]).mT


def errors(name, case, format, dtype, out_dtype):
    """Each real row's error, relative to the row's size."""
    m, sizes, n, k = CASES[case]
    rng, kernels = np.random.default_rng(0), backend(name)
    weights = random_weights(rng, (2, len(sizes), n, k), format)
    rows = jnp.asarray(rng.normal(size=(m, k)), dtype).at[sum(sizes) :].set(jnp.nan)
    run = jax.jit(kernels.grouped_matmul, static_argnums=4)
    got = run(rows, kernels.arrange(weights), jnp.int32(1), jnp.asarray(sizes, jnp.int32), out_dtype)
    assert (got.shape, got.dtype) == ((m, n), out_dtype)
    matrices = expand(weights, 1)[np.repeat(np.arange(len(sizes)), sizes)]
    want = np.einsum("mk,mnk->mn", np.asarray(rows, np.float64)[: sum(sizes)], matrices)
    return np.linalg.norm(np.asarray(got[: sum(sizes)], np.float64) - want, axis=1) / np.linalg.norm(want, axis=1)


@pytest.mark.parametrize(("name", "case", "format"), [*grid(CASES, FORMATS), *grid(["ragged blocks"], FP4)])
def test_bfloat16_rows(name, case, format):
    out_dtype = jnp.float32 if "dense" in case else jnp.bfloat16
    assert np.all(errors(name, case, format, jnp.bfloat16, out_dtype) < 0.01)


@pytest.mark.parametrize("format", FP4)
@pytest.mark.parametrize("name", NAMES)
def test_every_fp4_code_meets_every_scale_exactly(name, format):
    """Rows of the identity read the matrix out. Each output has its own scales, and each column meets every code."""
    kernels, codes = backend(name), (np.arange(128)[:, None] + 3 * np.arange(32)).astype(np.uint8) % 16
    if format == "mxfp4":  # from 2^-60 to 2^7
        scales, gains = 67 + np.arange(128)[None] % 68, None
    else:  # zero, subnormal and negative ones too, but not NaN
        scales, gains = np.arange(128) % 127 + np.array([[0], [128]]), 2.0 ** (np.arange(128)[None] % 7 - 20)
        scales[1] = scales[1, ::-1]
    weights = Weights(codes[:, ::2] | codes[:, 1::2] << 4, scales.astype(np.uint8), format, gains)
    weights = jax.tree.map(lambda array: jnp.asarray(array)[None, None], weights)
    run = jax.jit(kernels.grouped_matmul, static_argnums=4)
    got = run(jnp.eye(32, dtype=jnp.bfloat16), kernels.arrange(weights), jnp.int32(0), jnp.asarray([32]), jnp.float32)
    np.testing.assert_allclose(got.T, expand(weights, 0)[0], rtol=3e-7)


@pytest.mark.parametrize(
    ("case", "format"),
    [*itertools.product(["decode", "prefill", "ragged blocks"], FORMATS), *zip(["decode"] * 2, FP4, strict=True)],
)
@pytest.mark.parametrize("name", [name for name in NAMES if name != "hopper"])
def test_float32_rows_are_not_rounded(name, case, format):
    assert np.all(errors(name, case, format, jnp.float32, jnp.float32) < 2e-6)


GATES = {  # as the models' own code has them
    "flash": (
        Activation(limit=10),
        lambda g, u: np.minimum(g, 10) / (1 + np.exp(-np.minimum(g, 10))) * u.clip(-10, 10),
    ),
    "k3": (Activation(bounds=(4, 25)), lambda g, u: 4 * np.tanh(g / 4) / (1 + np.exp(-g)) * 25 * np.tanh(u / 25)),
}


@pytest.mark.parametrize("model", GATES)
@pytest.mark.parametrize("name", NAMES)
def test_gates_that_are_bounded(name, model):
    rng, kernels, (activation, formula) = np.random.default_rng(0), backend(name), GATES[model]
    weights, rows = random_weights(rng, (1, 1, 128, 64), "plain"), jnp.asarray(rng.normal(0, 15, (8, 64)), jnp.bfloat16)
    run = jax.jit(functools.partial(kernels.grouped_matmul, out_dtype=jnp.float32, gated=activation))
    want = formula(*np.split(np.asarray(rows, np.float64) @ expand(weights, 0)[0].T, 2, axis=1))
    np.testing.assert_allclose(run(rows, kernels.arrange(weights), jnp.int32(0), jnp.asarray([8])), want, atol=1e-3)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", [name for name in NAMES if name != "hopper"])
def test_temporaries_do_not_grow_with_the_experts(name, format):
    def temporaries(groups):
        kernels = backend(name)
        weights = kernels.arrange(random_weights(np.random.default_rng(0), (2, groups, 256, 256), format))
        arguments = jnp.zeros((8, 256), jnp.bfloat16), weights, jnp.int32(0), jnp.zeros(groups, jnp.int32)
        program = jax.jit(kernels.grouped_matmul, static_argnums=4).lower(*arguments, jnp.bfloat16).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert temporaries(64) < temporaries(8) + 4096
