"""One suite for every implementation of dense and sparse latent attention, against NumPy in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from ascua.kernels.latent_attention import LatentHeads
from ascua.kernels.samples import random_choice, random_latent_attention
from support.backends import NAMES, backend, grid
from support.pools import context_places, pool_rows

KIMI, SHARD = LatentHeads(64, 512, 64, 0.07), LatentHeads(8, 512, 64, 0.07)
SMALL = LatentHeads(20, 128, 64, 0.1)  # GLM-4.7-Flash's heads, on the tests' own small models' latent
CASES = {  # heads, (new tokens, context length) of each sequence
    "decode": (KIMI, [(1, 1), (1, 64), (1, 130)]),
    "long decode": (SHARD, [(1, 600)]),
    "mixed": (SMALL, [(1, 130), (9, 70), (2, 2)]),
}
KV_DTYPES = {"bf16": jnp.bfloat16, "fp8": jnp.float8_e4m3fn}
TOP = 128


def errors(name, kind, case, kv_dtype, dtype):
    """The error of each head of each real row, relative to its size."""
    (heads, sequences), rng, kernels = CASES[case], np.random.default_rng(0), backend(name)
    batch, queries, pages = random_latent_attention(rng, sequences, heads, kv_dtype, dtype)
    if kind == "dense":
        run = jax.jit(lambda batch, *arguments: kernels.latent_attention(batch, heads)(*arguments))
        got, places = run(batch, queries, pages, jnp.int32(1)), context_places(batch)
    else:
        chosen, counts = random_choice(rng, batch, TOP)
        run = jax.jit(functools.partial(kernels.sparse_attention, heads=heads))
        got = run(queries, pages, jnp.int32(1), chosen, counts)
        places = [row[:count] for row, count in zip(np.asarray(chosen), counts.tolist(), strict=True) if count]
    assert (got.shape, got.dtype) == ((len(queries), heads.queries, heads.latent), dtype)

    keys = np.concatenate([pool_rows(part) for part in pages], axis=1)
    real = np.asarray(queries[: len(places)], np.float64)
    weights = [softmax(query @ keys[seen].T * heads.scale, -1) for query, seen in zip(real, places, strict=True)]
    want = np.array([share @ keys[seen, : heads.latent] for share, seen in zip(weights, places, strict=True)])
    return np.linalg.norm(np.asarray(got[: len(want)], np.float64) - want, axis=-1) / np.linalg.norm(want, axis=-1)


@pytest.mark.parametrize(("name", "kind", "case", "kv_dtype"), list(grid(["dense", "sparse"], CASES, KV_DTYPES)))
def test_bfloat16_queries(name, kind, case, kv_dtype):
    assert np.all(errors(name, kind, case, KV_DTYPES[kv_dtype], jnp.bfloat16) < 0.015)


@pytest.mark.parametrize("kv_dtype", [jnp.float32, jnp.float8_e4m3fn])
@pytest.mark.parametrize("kind", ["dense", "sparse"])
@pytest.mark.parametrize("name", [name for name in NAMES if name != "hopper"])
def test_float32_queries_are_not_rounded(name, kind, kv_dtype):
    assert np.all(errors(name, kind, "mixed", kv_dtype, jnp.float32) < 1e-5)
