"""Expanded latent attention: the reference against the absorbed form, and the Hopper kernels against the reference."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ascua.kernels import hopper, reference
from ascua.kernels.batch import Batch
from ascua.kernels.check import LONG_CHUNKS, TOLERANCE, Needs, attended_error, checks
from ascua.kernels.latent_attention import LatentHeads
from ascua.kernels.pages import PAGE_SIZE
from ascua.kernels.prefill_attention import ExpandedHeads
from ascua.kernels.prefill_attention.hopper import prefill_attention
from ascua.kernels.prefill_attention.reference import prefill_attention as expanded_reference
from ascua.kernels.samples import dealt, random_batch, random_prefill_attention

LAYER, FP8 = jnp.int32(1), jnp.float8_e4m3fn


def kimi(heads):
    return ExpandedHeads(heads, 512, 64, 128, 128, 0.07)


def test_the_reference_equals_the_absorbed_form():
    heads, sequences = ExpandedHeads(3, 48, 16, 32, 16, 0.2), [(70, 150), (1, 9), (5, 5)]
    inputs = random_prefill_attention(np.random.default_rng(0), sequences, heads, jnp.float32, jnp.float32)

    @jax.jit
    def both(batch, queries, pages, expansion):
        attend, rest = expanded_reference(batch, heads)
        latent = jnp.einsum("thd,hld->thl", queries[..., :32], expansion.keys[2])
        absorbed = reference.kernels().latent_attention(batch, LatentHeads(3, 48, 16, 0.2))
        out, lse = absorbed(jnp.concatenate([latent, queries[..., 32:]], axis=-1), pages, LAYER)
        return attend(queries, pages, LAYER, expansion), rest, jnp.einsum("thl,hdl->thd", out, expansion.values[2]), lse

    got, rest, out, lse = jax.device_get(both(*inputs))
    taken = np.r_[:70, 71:76]
    assert rest.context_lengths.tolist() == [0, 9, 0, 0, 0, 0]
    assert np.isneginf(np.delete(got.lse, taken, axis=0)).all()
    np.testing.assert_allclose(got.out[taken], out[taken], atol=1e-4)
    np.testing.assert_allclose(got.lse[taken], lse[taken], atol=1e-4)


CASES = {  # heads, (new tokens, context length) of each sequence, pages, SMs, pages in a window
    "rounds, beside decode rows": (1, [(1, 70), (180, 220), (1, 1), (128, 128)], FP8, 2, 2),
    "a part that early rows cannot see": (1, [(256, 530)], jnp.bfloat16, 3, 10),
    "blocks share a page's heads, and take several items": (3, [(256, 256)], jnp.bfloat16, 2, 4),
}


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] * (n > 0)) for n, case in enumerate(CASES)]
)
def test_the_kernels_equal_the_reference(case):
    count, sequences, kv_dtype, sms, window = CASES[case]
    heads = kimi(count)
    inputs = random_prefill_attention(np.random.default_rng(0), sequences, heads, kv_dtype)

    @functools.partial(jax.jit, static_argnums=0)
    def run(prepare, batch, queries, pages, expansion):
        attend, rest = prepare(batch, heads)
        return attend(queries, pages, LAYER, expansion), rest.context_lengths

    options = {"sms": sms, "window_bytes": window * PAGE_SIZE * heads.expanded_bytes}
    got, left = jax.device_get(run(functools.partial(hopper.kernels(True).prefill_attention, **options), *inputs))
    want, wanted_left = jax.device_get(run(expanded_reference, *inputs))
    assert left.tolist() == wanted_left.tolist()
    assert attended_error(got, want) < 0.015


@pytest.mark.slow
def test_the_kernels_attend_to_one_devices_share_of_the_pages():
    """The last of three devices, of which early rows see nothing."""
    heads = dataclasses.replace(kimi(1), ways=3)
    batch, *inputs = random_prefill_attention(np.random.default_rng(0), [(256, 260), (200, 400)], heads, FP8)

    @functools.partial(jax.jit, static_argnums=0)
    def run(prepare, own):
        return prepare(dealt(batch, 3), heads, own).attend(inputs[0], inputs[1], LAYER, inputs[2])

    parts = [run(expanded_reference, own) for own in range(3)]
    whole = expanded_reference(batch, kimi(1)).attend(inputs[0], inputs[1], LAYER, inputs[2])
    assert attended_error(*jax.device_get((parts[0].merge(parts[1]).merge(parts[2]), whole))) < 0.01
    got = run(functools.partial(hopper.kernels(True).prefill_attention, sms=2), 2)
    assert np.isneginf(got.lse[:124]).all() and attended_error(*jax.device_get((got, parts[2]))) < 0.015


def batch_of(sequences, tokens, slots=32, context=262_144):
    counts, lengths = np.array([*sequences, *[(0, 0)] * (slots - len(sequences))]).T
    table = jnp.zeros((slots, context // PAGE_SIZE), jnp.int32)
    return Batch(jnp.asarray(np.cumsum([0, *counts])), jnp.asarray(lengths), jnp.arange(slots), table, tokens)


@pytest.mark.parametrize(
    ("sequences", "taken"),
    [
        ([(1, 9000), (16, 9000), (127, 127), (128, 128), (700, 262_144)], [3, 4]),
        ([(150, 100_000), (256, 100_000), (256, 100_000), (256, 100_000)], [1, 2]),  # the last has no room
        ([(1, 5)] * 32, []),
    ],
)
def test_only_chunks_that_gain_are_taken(sequences, taken):
    left = left_by_64_heads(batch_of(sequences, 1024))
    assert [index for index in range(len(sequences)) if not left[index]] == taken


@pytest.mark.parametrize("heads", [2, 8, 64])
def test_the_check_at_start_up_has_chunks_that_are_taken(heads):
    batch, _ = random_batch(np.random.default_rng(0), LONG_CHUNKS, padding=3)
    left = jax.jit(lambda batch: prefill_attention(batch, kimi(heads)).rest.context_lengths)(batch)
    assert left[:4].tolist() == [70, 0, 1, 0]


@jax.jit
def left_by_64_heads(batch):
    return prefill_attention(batch, kimi(64)).rest.context_lengths


@pytest.mark.parametrize(("tokens", "slots"), [(8, 8), (128, 32), (256, 256), (256, 200), (512, 300)])
def test_a_bucket_that_decoding_needs_gains_nothing(tokens, slots):
    assert prefill_attention(batch_of([], tokens, slots, 64), kimi(8)) is None


def test_other_widths_stay_absorbed():
    assert prefill_attention(batch_of([], 1024), ExpandedHeads(20, 512, 64, 192, 256, 0.06)) is None


@pytest.mark.parametrize(
    "operation",
    [
        pytest.param("latent_attention", marks=pytest.mark.slow),
        pytest.param("prefill_attention", marks=pytest.mark.exhaustive),
    ],
)
def test_both_forms_pass_the_check_at_start_up_with_kimis_large_scale(operation):
    absorbed, expanded = LatentHeads(8, 512, 64, 0.1447), ExpandedHeads(2, 512, 64, 128, 128, 0.1447)
    needs = Needs(jnp.bfloat16, FP8, absorbed, frozenset(), expanded=expanded)
    error = checks(needs)[operation](hopper.kernels(interpret=True))
    assert 0 < error < TOLERANCE / 2
