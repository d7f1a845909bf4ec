"""One suite for every implementation, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ascua.kernels.samples import random_selection
from ascua.kernels.token_selection import IndexHeads
from support.backends import NAMES, backend, grid
from support.pools import context_places, pool_rows

GLM, SMALL = IndexHeads(32, 128, 2048), IndexHeads(32, 128, 64)
CASES = {  # heads, (new tokens, context length) of each sequence
    "decode": (SMALL, [(1, 1), (1, 64), (1, 65), (1, 700)]),
    "long decode": (GLM, [(1, 2500)]),
    "mixed": (SMALL, [(1, 200), (11, 70), (3, 300)]),
}
KV_DTYPES = {"bf16": jnp.bfloat16, "fp8": jnp.float8_e4m3fn}


def select(name, heads, batch, *arguments):
    run = jax.jit(lambda batch, *arguments: backend(name).token_selection(batch, heads)(*arguments))
    chosen = run(batch, *arguments, jnp.int32(1))
    assert (chosen.shape, chosen.dtype) == ((batch.tokens, heads.top), jnp.int32)
    return np.asarray(chosen)


def check_choice(name, case, kv_dtype, dtype):
    heads, sequences = CASES[case]
    batch, queries, weights, pages = random_selection(np.random.default_rng(0), sequences, heads, kv_dtype, dtype)
    chosen, keys = select(name, heads, batch, queries, weights, pages), pool_rows(pages)
    for row, places in enumerate(context_places(batch)):
        scores = np.asarray(weights[row]) @ np.maximum(np.asarray(queries[row], np.float64) @ keys[places].T, 0)
        is_chosen = np.isin(places, chosen[row, : len(places)])
        assert is_chosen.sum() == min(len(places), heads.top)
        # Only float32's rounding may put one token ahead of a better one.
        assert scores[is_chosen].min() >= scores[~is_chosen].max(initial=-np.inf) - 1e-5 * np.abs(scores).max()


@pytest.mark.parametrize(("name", "case", "kv_dtype"), list(grid(CASES, KV_DTYPES)))
def test_the_best_tokens_are_chosen(name, case, kv_dtype):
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
