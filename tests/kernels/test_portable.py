"""What the shared suites do not reach in the portable kernels, against the reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ascua.kernels import check, portable, reference, samples, turns
from ascua.kernels.grouped_matmul import Groups
from ascua.kernels.grouped_matmul import portable as matmul
from ascua.kernels.grouped_matmul.activation import SWIGLU
from ascua.kernels.latent_attention import LatentHeads
from ascua.kernels.paged_attention import Heads
from ascua.kernels.paged_attention import portable as attention
from ascua.kernels.token_selection import IndexHeads
from ascua.kernels.token_selection import portable as selection

LAYER = jnp.int32(1)
# Tiles that span turns, turns that span tiles, and a chunk whose last tile is short.
RAGGED = [(1, 700), (1, 3), (37, 400), (3, 130), (1, 64), (17, 17)]


@functools.cache
def jitted(run):
    return [jax.jit(functools.partial(run, each.kernels())) for each in (portable, reference)]


def both(run, *inputs):
    return [jax.tree.map(np.asarray, each(*inputs)) for each in jitted(run)]


def multiply_gated(kernels, rows, weights, groups):
    return kernels.grouped_matmul(rows, weights, LAYER, groups, jnp.float32, gated=SWIGLU)


def test_every_branch_of_the_matmul(monkeypatch):
    monkeypatch.setattr(matmul, "TURN_BYTES", 1)
    rng = np.random.default_rng(0)
    weights = samples.random_weights(rng, (2, 3, 32, 64), "nvfp4")
    rows, sources = jnp.asarray(rng.normal(size=(50, 64)), jnp.float32), jnp.asarray(rng.integers(50, size=200))
    assert matmul.fused_lengths(200, 3) == [2, 4, 8, 12]
    for sizes in [0, 1, 0], [4, 0, 5], [5, 9, 9], [20, 20, 8], [20, 20, 9], [131, 0, 69]:
        got, want = both(multiply_gated, rows, weights, Groups(jnp.asarray(sizes), sources))
        assert check.row_error(got, want, sum(sizes)) < 1e-5


def test_the_matmul_by_head():
    rng = np.random.default_rng(0)
    rows, weights = samples.rows_exact_in_fp8(rng, 24, 96), samples.random_weights(rng, (2, 3, 32, 64), "plain")
    assert check.row_error(*both(multiply_gated, rows.reshape(8, 3, 96), weights, jnp.asarray([5])), 5) < 1e-5


def test_visits_name_no_group_that_was_not_chosen():
    visits = matmul.plan_visits(jnp.asarray([0, 5, 0, 1, 0]), 12, 4)
    assert (visits.total, visits.groups.tolist()) == (3, [1, 1, 3, 3, 3, 3])
    assert visits.rows[visits.rows < 12].tolist() == list(range(6))


def test_strides_run_every_turn_once_and_under_twice_as_many():
    repeat = jax.jit(lambda count: turns.repeat(count, 500, lambda i, runs: runs.at[i].add(1), jnp.zeros(600, int)))
    for count in range(1, 244):
        runs = np.asarray(repeat(count))
        total = runs.sum()
        assert count <= total < 2 * count and np.all(runs[:total] == 1)
        assert total in [trips * stride for stride in turns.STRIDES for trips in (1, 2, 3)]


@pytest.mark.parametrize("padding", [3, 50], ids=["a plain loop", "strides"])
def test_attention_in_many_turns(padding, monkeypatch):
    heads = Heads(4, 2, 64, 0.125)
    for name, value in {"BLOCK": 128, "TALL_QUERIES": 32, "MOST_ITEMS": 4}.items():
        monkeypatch.setattr(attention, name, value)
    inputs = samples.random_attention(np.random.default_rng(0), RAGGED, heads, jnp.float8_e4m3fn, jnp.float32, padding)
    got, want = both(lambda kernels, batch, *rest: kernels.paged_attention(batch, heads)(*rest, LAYER), *inputs)
    assert check.row_error(got.out, want.out, 60) < 1e-5
    np.testing.assert_allclose(got.lse, want.lse, atol=1e-5)


def test_nan_in_one_sequence_stays_there():
    heads = Heads(4, 2, 64, 0.125)
    batch, queries, pages = samples.random_attention(np.random.default_rng(0), [(1, 9)] * 3, heads, jnp.bfloat16)
    attend = jax.jit(lambda *inputs: portable.kernels().paged_attention(batch, heads)(*inputs, LAYER).out)
    assert np.isnan(attend(queries.at[1].set(jnp.nan), pages)[:3]).any(axis=(1, 2)).tolist() == [False, True, False]


@pytest.mark.parametrize("pool", [1, 4])
def test_selection_in_many_turns(monkeypatch, pool):
    heads = IndexHeads(32, 32, 48, pool)
    monkeypatch.setattr(selection, "TALL_ROWS", 8)
    monkeypatch.setattr(selection, "MOST_ITEMS", 4)
    inputs = samples.random_selection(np.random.default_rng(0), RAGGED, heads, jnp.bfloat16)
    got, want = both(lambda kernels, batch, *rest: kernels.token_selection(batch, heads)(*rest, LAYER), *inputs)
    assert check.choice_error(got, want, inputs[0], heads) == 0


def test_sparse_attention_in_several_tiles():
    rng, heads = np.random.default_rng(0), LatentHeads(4, 64, 16, 0.1)
    batch, queries, pages = samples.random_latent_attention(rng, [(70, 90)], heads, jnp.float8_e4m3fn, jnp.float32, 70)
    chosen, counts = samples.random_choice(rng, batch, 32)
    got, want = both(lambda each, *rest: each.sparse_attention(counts, heads)(*rest), queries, pages, LAYER, chosen)
    assert check.row_error(got.out, want.out, 70) < 1e-5
    np.testing.assert_allclose(got.lse, want.lse, atol=1e-5)
