"""One suite for every implementation, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ascua.kernels.paged_attention import Heads
from ascua.kernels.pages import Pages
from ascua.kernels.samples import random_attention
from support.backends import NAMES, backend, grid

GRANITE, SMOLLM, GLM = Heads(4, 2, 64, 0.125), Heads(3, 1, 64, 0.125), Heads(12, 1, 128, 128**-0.5)
CASES = {  # heads, (new tokens, context length) of each sequence
    "decode": (GRANITE, [(1, 64), (1, 65), (1, 1), (1, 200)]),
    "long decode": (GLM, [(1, 1500)]),
    "prefill": (SMOLLM, [(150, 150)]),
    "later chunk": (GLM, [(40, 170)]),
    "mixed": (GRANITE, [(1, 130), (70, 75), (1, 3), (5, 300), (2, 2)]),
}
KV_DTYPES = {"bf16": jnp.bfloat16, "fp8": jnp.float8_e4m3fn}


def dense_attention(batch, queries, pages, heads, decoded):
    starts, out = np.asarray(batch.query_starts), []
    for start, end, length, slot in zip(starts, starts[1:], batch.context_lengths, batch.slots, strict=False):
        read = np.asarray(pages.read(1, batch.page_table[slot]).astype(decoded), np.float64)
        cache = read.transpose(1, 2, 0, 3, 4).reshape(2, heads.kv, -1, heads.dim).repeat(heads.queries // heads.kv, 1)
        for row in range(start, end):
            keys, values = cache[:, :, : int(length) - (end - row) + 1]
            scores = np.einsum("hd,hkd->hk", np.asarray(queries, np.float64)[row], keys) * heads.scale
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            out.append(np.einsum("hk,hkd->hd", weights / weights.sum(-1, keepdims=True), values))
    return np.array(out)


def errors(name, case, kv_dtype, dtype):
    """The error of each head of each real row, relative to its size."""
    heads, sequences = CASES[case]
    batch, queries, pages = random_attention(np.random.default_rng(0), sequences, heads, kv_dtype, dtype)
    run = jax.jit(lambda batch, *arguments: backend(name).paged_attention(batch, heads)(*arguments))
    got = run(batch, queries, pages, jnp.int32(1))
    assert (got.shape, got.dtype) == (queries.shape, queries.dtype)
    # Tensor cores take FP8 pages decoded to bfloat16, which rounds them just as a bfloat16 cache would.
    want = dense_attention(batch, queries, pages, heads, jnp.bfloat16 if name == "hopper" else jnp.float32)
    return np.linalg.norm(np.asarray(got[: len(want)], np.float64) - want, axis=-1) / np.linalg.norm(want, axis=-1)


@pytest.mark.parametrize(("name", "case", "kv_dtype"), list(grid(CASES, KV_DTYPES)))
def test_bfloat16_queries(name, case, kv_dtype):
    assert np.all(errors(name, case, KV_DTYPES[kv_dtype], jnp.bfloat16) < 0.01)


@pytest.mark.parametrize("kv_dtype", [jnp.float32, *KV_DTYPES.values()])
@pytest.mark.parametrize("case", ["long decode", "mixed"])
@pytest.mark.parametrize("name", [name for name in NAMES if name != "hopper"])
def test_float32_queries_are_not_rounded(name, case, kv_dtype):
    assert np.all(errors(name, case, kv_dtype, jnp.float32) < 5e-6)


@pytest.mark.parametrize("kv_dtype", KV_DTYPES)
@pytest.mark.parametrize("name", [name for name in NAMES if name != "hopper"])
def test_temporaries_do_not_grow_with_the_pool(name, kv_dtype):
    batch, queries, _ = random_attention(np.random.default_rng(0), [(1, 70)], GRANITE, KV_DTYPES[kv_dtype])

    def temporaries(size):
        pages = jax.eval_shape(lambda: Pages.empty(2, size, GRANITE.cached_row, KV_DTYPES[kv_dtype]))
        run = jax.jit(lambda batch, *arguments: backend(name).paged_attention(batch, GRANITE)(*arguments))
        return run.lower(batch, queries, pages, jnp.int32(1)).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(4096) == temporaries(8)
