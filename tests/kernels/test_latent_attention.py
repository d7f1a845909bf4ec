"""One suite for every implementation of dense and sparse latent attention, against NumPy in float64."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from ascua.kernels.check import Needs, checks
from ascua.kernels.deal import Deal
from ascua.kernels.latent_attention import LatentHeads
from ascua.kernels.pages import PAGE_SIZE
from ascua.kernels.samples import dealt, random_choice, random_latent_attention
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
    """The error of each head of each real row, relative to its size; and the largest of a log-sum-exp."""
    (heads, sequences), rng, kernels = CASES[case], np.random.default_rng(0), backend(name)
    batch, queries, pages = random_latent_attention(rng, sequences, heads, kv_dtype, dtype)
    if kind == "dense":
        run = jax.jit(lambda batch, *arguments: kernels.latent_attention(batch, heads)(*arguments))
        got, places = run(batch, queries, pages, jnp.int32(1)), context_places(batch)
    else:
        chosen, counts = random_choice(rng, batch, TOP)
        run = jax.jit(lambda counts, *arguments: kernels.sparse_attention(counts, heads)(*arguments))
        got = run(counts, queries, pages, jnp.int32(1), chosen)
        places = [row[:count] for row, count in zip(np.asarray(chosen), counts.tolist(), strict=True) if count]
    assert (got.out.shape, got.out.dtype) == ((len(queries), heads.queries, heads.latent), dtype)
    assert (got.lse.shape, got.lse.dtype) == (queries.shape[:2], jnp.float32)
    assert np.all(np.isneginf(got.lse[len(places) :]))

    keys = np.concatenate([pool_rows(part) for part in pages.parts], axis=1)
    real = np.asarray(heads.trim(queries)[: len(places)], np.float64)
    scores = [query @ keys[seen].T * heads.scale for query, seen in zip(real, places, strict=True)]
    want = np.array([softmax(own, -1) @ keys[seen, : heads.latent] for own, seen in zip(scores, places, strict=True)])
    out, lse = (np.asarray(each[: len(want)], np.float64) for each in got)
    return relative_errors(out, want), np.abs(lse - [logsumexp(own, -1) for own in scores]).max()


def relative_errors(got, want):
    got, want = (np.asarray(each, np.float64) for each in (got, want))
    return np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)


@pytest.mark.parametrize(("name", "kind", "case", "kv_dtype"), list(grid(["dense", "sparse"], CASES, KV_DTYPES)))
def test_bfloat16_queries(name, kind, case, kv_dtype):
    of_out, of_lse = errors(name, kind, case, KV_DTYPES[kv_dtype], jnp.bfloat16)
    assert np.all(of_out < 0.015)
    assert of_lse < (0.02 if (name, kv_dtype) == ("hopper", "fp8") else 1e-4)  # it decodes FP8 to bfloat16


@pytest.mark.parametrize("kv_dtype", [jnp.float32, jnp.float8_e4m3fn])
@pytest.mark.parametrize("kind", ["dense", "sparse"])
@pytest.mark.parametrize("name", [name for name in NAMES if name != "hopper"])
def test_float32_queries_are_not_rounded(name, kind, kv_dtype):
    of_out, of_lse = errors(name, kind, "mixed", kv_dtype, jnp.float32)
    assert np.all(of_out < 1e-5) and of_lse < 1e-5


@pytest.mark.parametrize("rotary", [0, pytest.param(64, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", NAMES)
def test_choices_that_are_dealt_with_no_rotary_part_or_one_that_lies_apart(name, rotary, monkeypatch):
    monkeypatch.setitem(CASES, "plain", (LatentHeads(72, 128, rotary, 0.1, ways=2), [(1, 70), (2, 3)]))
    of_out, of_lse = errors(name, "sparse", "plain", jnp.float8_e4m3fn, jnp.bfloat16)
    assert np.all(of_out < 0.015) and of_lse < 0.02


@pytest.mark.parametrize("name", ["reference", "hopper"])
def test_packed_parts_merge_by_their_log_sums(name):
    needs = Needs(jnp.bfloat16, jnp.bfloat16, dataclasses.replace(SHARD, ways=3), frozenset())
    assert 0 < checks(needs)["merge_parts"](backend(name)) < 0.005


def test_the_devices_of_a_deal_merge_to_the_whole():
    """Of three, the last has no page of the short sequences, and a chunk crosses from one device to the next."""
    batch, *inputs = random_latent_attention(np.random.default_rng(0), [(1, 300), (9, 68), (2, 2)], SHARD, jnp.bfloat16)
    chosen, counts = random_choice(np.random.default_rng(0), batch, TOP)
    owners = jnp.zeros(inputs[1].latents.values.shape[1], int).at[batch.page_table].set(jnp.arange(6) % 3)
    kernels, spread = backend("reference"), (chosen // PAGE_SIZE * 3 + owners[chosen // PAGE_SIZE]) * PAGE_SIZE

    @jax.jit(static_argnums=0)
    def attend(ways, own):
        deal = Deal(ways, own)
        places, kept = deal.keep(spread + chosen % PAGE_SIZE, counts) if ways > 1 else (chosen, counts)
        dense = kernels.latent_attention(deal.rows(dealt(batch, ways)), SHARD)(*inputs, jnp.int32(1))
        return dense, kernels.sparse_attention(kept, SHARD)(*inputs, jnp.int32(1), places)

    for whole, *parts in zip(attend(1, 0), *(attend(3, own) for own in range(3)), strict=True):
        assert np.isneginf(parts[2].lse[1:]).all()
        assert_same(parts[0].merge(parts[1]).merge(parts[2]), whole, rows=12)


@pytest.mark.parametrize("name", NAMES)
def test_two_halves_of_a_context_merge_to_the_whole(name):
    """The cut is after the first page, where the first sequence ends."""
    sequences = [(1, 64), (1, 300), (1, 65)]
    batch, *inputs = random_latent_attention(np.random.default_rng(0), sequences, SHARD, jnp.bfloat16)

    @jax.jit(static_argnums=0)
    def attend(name, lengths, table):
        part = dataclasses.replace(batch, context_lengths=lengths, page_table=table)
        return backend(name).latent_attention(part, SHARD)(*inputs, jnp.int32(1))

    lengths, table = batch.context_lengths, batch.page_table
    early = attend(name, jnp.minimum(lengths, PAGE_SIZE), table)
    late = attend(name, jnp.maximum(lengths - PAGE_SIZE, 0), jnp.roll(table, -1, axis=1))
    assert np.isneginf(late.lse).all(axis=1).tolist() == [True, False, False, True, True, True]
    assert_same(early.merge(late), attend("reference", lengths, table), rows=3)


@pytest.mark.parametrize("name", NAMES)
def test_two_halves_of_a_choice_merge_to_the_whole(name):
    rng = np.random.default_rng(0)
    batch, *inputs = random_latent_attention(rng, [(1, 9), (1, 300), (2, 65)], SHARD, jnp.bfloat16)
    chosen, counts = random_choice(rng, batch, TOP)

    @jax.jit(static_argnums=0)
    def attend(name, counts, chosen):
        return backend(name).sparse_attention(counts, SHARD)(*inputs, jnp.int32(1), chosen)

    early = attend(name, jnp.minimum(counts, 64), chosen[:, :64])
    late = attend(name, jnp.maximum(counts - 64, 0), chosen[:, 64:])
    assert np.isneginf(late.lse).all(axis=1).tolist() == [True, False, True, False, True, True, True]
    assert_same(early.merge(late), attend("reference", counts, chosen), rows=4)


def assert_same(got, want, rows):
    assert np.all(relative_errors(got.out[:rows], want.out[:rows]) < 0.01)
    np.testing.assert_allclose(got.lse, want.lse, atol=1e-4)
