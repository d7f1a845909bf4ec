"""Start-up's choice of kernels. The C++ ones stand in for a GPU's: they too reorder their weights."""

import dataclasses
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from ascua.kernels import check, choose, cpu, portable
from ascua.kernels.check import TOLERANCE, Needs, checks
from ascua.kernels.check_process import faults_here
from ascua.kernels.choose import choose_kernels
from ascua.kernels.grouped_matmul.activation import SWIGLU, Activation
from ascua.kernels.latent_attention import LatentHeads
from ascua.kernels.paged_attention import Heads
from ascua.kernels.prefill_attention import ExpandedHeads, take_none
from ascua.kernels.prefill_attention.reference import prefill_attention
from ascua.kernels.token_selection import IndexHeads

NEEDS = Needs(jnp.bfloat16, jnp.float8_e4m3fn, Heads(4, 2, 64, 0.125), frozenset({("int4", 128), ("bfloat16", 64)}))


def verified(kernels, needs):
    return choose.verified(lambda: kernels, needs, find_faults=faults_here)


def test_sound_kernels_are_kept(caplog):
    kernels = cpu.kernels()
    assert verified(kernels, NEEDS) is kernels
    assert "FAILED" not in caplog.text


@pytest.mark.parametrize("fault", [1.05, jnp.nan])
def test_a_wrong_matmul_is_replaced_with_its_layout(fault, caplog):
    sound = cpu.kernels()
    wrong = dataclasses.replace(sound, grouped_matmul=lambda *inputs: sound.grouped_matmul(*inputs).at[1].mul(fault))
    chosen, plain = verified(wrong, NEEDS), portable.kernels()
    assert (chosen.grouped_matmul, chosen.arrange) == (plain.grouped_matmul, plain.arrange)
    assert chosen.paged_attention is sound.paged_attention
    assert chosen.name.endswith("but portable for grouped matmul")
    assert "KERNEL CHECK FAILED for grouped matmul" in caplog.text


@pytest.mark.parametrize(
    "gate", [Activation(limit=10), pytest.param(Activation(bounds=(4, 25)), marks=pytest.mark.exhaustive)]
)
def test_a_gate_without_its_bounds_is_found(gate):
    def unbounded(*arguments, gated):
        return sound.grouped_matmul(*arguments, gated=gated and SWIGLU)

    sound, matrices = cpu.kernels(), frozenset({("bfloat16", 96)})
    error = checks(dataclasses.replace(NEEDS, matrices=matrices, gate=gate))["grouped_matmul"]
    assert error(sound) < TOLERANCE < error(dataclasses.replace(sound, grouped_matmul=unbounded))


def test_attention_that_does_not_compile_is_replaced(caplog):
    def broken(batch, heads):
        raise NotImplementedError("no such head size")

    chosen = verified(dataclasses.replace(cpu.kernels(), paged_attention=broken), NEEDS)
    assert chosen.paged_attention is portable.kernels().paged_attention
    assert "KERNEL CHECK FAILED for paged attention" in caplog.text and "no such head size" in caplog.text


@pytest.mark.parametrize("operation", ["latent_attention", "sparse_attention", "token_selection"])
def test_a_latent_models_kernels_are_checked_too(operation):
    sound, index = cpu.kernels(), None if operation == "latent_attention" else IndexHeads(4, 64, 64)
    wrong = {
        "latent_attention": lambda batch, heads: sound.latent_attention(batch, dataclasses.replace(heads, scale=1)),
        "sparse_attention": lambda counts, heads: sound.sparse_attention(counts // 2, heads),
        "token_selection": lambda *shapes: lambda *inputs: sound.token_selection(*shapes)(*inputs) + 1,
    }
    needs = Needs(jnp.bfloat16, jnp.bfloat16, LatentHeads(4, 64, 16, 0.1), frozenset({("bfloat16", 32)}), index)
    chosen = verified(dataclasses.replace(sound, **{operation: wrong[operation]}), needs)
    assert chosen.name == f"{sound.name}, but portable for {operation.replace('_', ' ')}"


@pytest.mark.parametrize("fault", ["the norm's layer", "the pool's layer", "no rotation"])
def test_a_wrong_cache_write_is_found(fault):
    def write(rows, parts, layer, places):
        change = {"the norm's layer": {"norm": dataclasses.replace(parts[0].norm, layer=0)}}.get(fault, {})
        first, last = dataclasses.replace(parts[0], **change), parts[1]
        last = dataclasses.replace(last, rotation=None) if fault == "no rotation" else last
        return portable.kernels().cache_write(rows, [first, last], layer * (fault != "the pool's layer"), places)

    needs = dataclasses.replace(NEEDS, heads=LatentHeads(4, 64, 16, 0.1))
    assert checks(needs)["cache_write"](dataclasses.replace(portable.kernels(), cache_write=write)) > TOLERANCE


def test_a_log_sum_exp_in_the_wrong_base_is_found():
    def in_base_two(batch, heads):
        attend = cpu.kernels().paged_attention(batch, heads)
        return lambda *inputs: attend(*inputs)._replace(lse=attend(*inputs).lse / jnp.log(2))

    wrong = dataclasses.replace(cpu.kernels(), paged_attention=in_base_two)
    assert checks(NEEDS)["paged_attention"](wrong) > TOLERANCE


def test_wrong_prefill_attention_leaves_every_chunk_to_the_absorbed_form(monkeypatch):
    def wrong(batch, heads):
        return prefill_attention(batch, dataclasses.replace(heads, scale=1))

    needs = dataclasses.replace(NEEDS, expanded=ExpandedHeads(1, 32, 16, 16, 16, 0.1))
    only = {"prefill_attention": check.checks(needs)["prefill_attention"]}
    monkeypatch.setattr(check, "checks", lambda needs: only)
    for prepare, kept in [(prefill_attention, prefill_attention), (take_none, take_none), (wrong, take_none)]:
        kernels = dataclasses.replace(portable.kernels(), prefill_attention=prepare)
        assert verified(kernels, needs).prefill_attention is kept


@pytest.mark.parametrize(
    ("capability", "dtype"), [*((each, jnp.bfloat16) for each in ("8.0", "8.9", "10.0", "12.0")), ("9.0", jnp.float32)]
)
def test_other_gpus_get_the_portable_kernels(capability, dtype, caplog):
    assert (
        choose_kernels("auto", SimpleNamespace(platform="gpu", compute_capability=capability), dtype).name == "portable"
    )
    assert "Using the portable kernels" in caplog.text and "need a Hopper GPU" in caplog.text


def test_no_compiler_means_the_reference_and_one_warning(monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert choose_kernels("auto", jax.devices()[0], jnp.bfloat16).name == "reference"
    (record,) = caplog.records
    assert "no-such-compiler" in record.getMessage()
