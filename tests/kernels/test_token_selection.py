"""One suite for every implementation, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ascua.kernels.cache_write import Part
from ascua.kernels.pages import Pages
from ascua.kernels.samples import random_selection
from ascua.kernels.token_selection import IndexHeads
from support.backends import NAMES, backend, grid
from support.pools import context_places, pool_rows

GLM, SMALL = IndexHeads(32, 128, 2048), IndexHeads(32, 128, 64)
CASES = {  # heads, (new tokens, context length) of each sequence
    "decode": (SMALL, [(1, 1), (1, 64), (1, 65), (1, 700)]),
    "long decode": (GLM, [(1, 2500)]),
    "mixed": (SMALL, [(1, 200), (11, 70), (3, 300)]),
    "pooled": (IndexHeads(32, 128, 256, pool=4), [(5, 5), (1, 1031), (10, 266), (1, 512)]),
}
LONG = {"pooled, in several rounds": (IndexHeads(32, 128, 64, pool=4), [(2, 70), (1, 10_001)])}
KV_DTYPES = {"bf16": jnp.bfloat16, "fp8": jnp.float8_e4m3fn}


def select(name, heads, batch, *arguments):
    run = jax.jit(lambda batch, *arguments: backend(name).token_selection(batch, heads)(*arguments))
    chosen = run(batch, *arguments, jnp.int32(1))
    assert (chosen.shape, chosen.dtype) == ((batch.tokens, heads.width), jnp.int32)
    return np.asarray(chosen)


def check_choice(name, case, kv_dtype, dtype):
    heads, sequences = (CASES | LONG)[case]
    batch, queries, weights, pages = random_selection(np.random.default_rng(0), sequences, heads, kv_dtype, dtype)
    chosen, keys = select(name, heads, batch, queries, weights, pages), pool_rows(pages)
    counts = np.asarray(heads.counts(batch.positions()))
    for row, places in enumerate(context_places(batch)):
        pools, unfinished = divmod(len(places), heads.pool)
        count, lasts = min(pools * heads.pool, heads.top) + unfinished, slice(heads.pool - 1, None, heads.pool)
        is_chosen = np.isin(places, chosen[row, :count])
        assert is_chosen.sum() == count == counts[row]
        assert list(is_chosen) == [*is_chosen[lasts].repeat(heads.pool), *[True] * unfinished]
        is_chosen, own = is_chosen[lasts], keys[places[lasts] // heads.pool]
        scores = np.asarray(weights[row]) @ np.maximum(np.asarray(queries[row], np.float64) @ own.T, 0)
        # Only float32's rounding may put one token ahead of a better one.
        slack = 1e-5 * np.abs(scores).max(initial=0)
        assert scores[is_chosen].min(initial=np.inf) >= scores[~is_chosen].max(initial=-np.inf) - slack


@pytest.mark.parametrize(("name", "case", "kv_dtype"), list(grid(CASES, KV_DTYPES)))
def test_the_best_tokens_are_chosen(name, case, kv_dtype):
    check_choice(name, case, KV_DTYPES[kv_dtype], jnp.bfloat16)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "case", "kv_dtype"), list(grid(LONG, KV_DTYPES)))
def test_long_contexts(name, case, kv_dtype):
    check_choice(name, case, KV_DTYPES[kv_dtype], jnp.bfloat16)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "hopper"])
def test_float32(name):
    check_choice(name, "mixed", jnp.float32, jnp.float32)


@pytest.mark.parametrize("name", NAMES)
def test_ties_go_to_the_earliest(name):
    heads, sequences = CASES["mixed"]
    batch, queries, weights, pages = random_selection(np.random.default_rng(0), sequences, heads, jnp.bfloat16)
    chosen = select(name, heads, batch, queries * 0, weights, pages)
    for row, places in enumerate(context_places(batch)):
        assert sorted(chosen[row, : len(places)]) == sorted(places[: heads.top])


@pytest.mark.parametrize("name", ["reference", "hopper"])
def test_only_the_last_token_of_a_pool_writes_its_key(name):
    heads, _ = CASES["pooled"]
    places = jnp.asarray([62, 63, 64, 67, 2 * 64 + 3])  # the last is past the pool
    rows = jnp.arange(1, 6, dtype=jnp.bfloat16)[:, None].repeat(heads.dim, 1)
    part = Part(Pages.empty(1, 2, (heads.dim,), jnp.bfloat16, heads.page_rows), 0, heads.dim)
    (pages,) = jax.jit(backend(name).cache_write)(rows, [part], jnp.int32(0), heads.key_places(places))
    assert np.asarray(pages.values)[0, :, :, 0].tolist() == [[0] * 15 + [2], [4] + [0] * 15]
