"""The portable kernels in a full-size step, compiled for sm_80 and sm_100."""

import functools
import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from ascua.bench.plan.collectives import Module
from ascua.bench.portable import copies_of, waits_of
from ascua.kernels import offline, portable
from ascua.kernels.batch import Batch
from ascua.kernels.cache_write import Part
from ascua.kernels.latent_attention import LatentHeads, LatentPages
from ascua.kernels.paged_attention import Heads
from ascua.kernels.pages import Pages
from ascua.kernels.token_selection import IndexHeads
from support.compiled import MARKS, integers

KIMI, GLM = "Kimi-K2.6", "GLM-5.2-FP8"
GPUS = {"a100": 16, "b200": 8}
PROGRAM = """HloModule step

%turn (p: u8[8]) -> u8[8] {
  %p = u8[8]{0} parameter(0)
  %small = u8[2]{0} slice(%p)
  %grown = u8[8]{0} fusion(%small), kind=kLoop
  ROOT %moved = u8[2,4]{1,0} copy(%p)
}

%long (p: u8[8]) -> u8[8] {
  ROOT %loop = u8[8]{0} while(%p), body=%turn, metadata={op_name="f/strides/while"}
}

%layer (p: u8[8]) -> u8[8] {
  ROOT %switch = u8[8]{0} conditional(%i, %p, %p), branch_computations={%turn, %long}
}

ENTRY %main (q: u8[8]) -> u8[8] {
  ROOT %layers = u8[8]{0} while(%q), body=%layer, backend_config={"known_trip_count":{"n":"20"}}
}
"""


def test_counting():
    def waits(scope):
        return waits_of(Module(PROGRAM.replace("strides", scope)), "main", 128)

    assert [waits(scope) for scope in ("strides", "query_tiles", "tall_tiles")] == [20 * (2 + n) for n in (3, 2, 0)]
    with pytest.raises(ValueError, match="nothing bounds the turns of loop"):
        waits("other")
    assert set(copies_of(Module(PROGRAM), [jax.ShapeDtypeStruct((8,), jnp.uint8)])) == {"moved u8[2,4]{1,0}"}


def case(*values, in_ci=False):
    return pytest.param(*values, marks=[*MARKS, pytest.mark.slow if in_ci else pytest.mark.exhaustive])


def replicas(*in_ci):
    return [case(model, gpu, in_ci=(model, gpu) in in_ci) for model in (KIMI, GLM) for gpu in GPUS]


@functools.cache
def compiled(model, gpu, *flags):
    """On the mesh that a server would choose. In a process of its own, as this one may have compiled for Hopper."""
    command = [sys.executable, "-m", "ascua.bench.portable", model, f"--gpu={gpu}", f"--gpus={GPUS[gpu]}", *flags]
    counts = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert counts["copies"] == []
    assert counts["bits_per_expert_weight"] == 4.5
    return counts


@pytest.mark.parametrize(("model", "gpu"), replicas((KIMI, "a100")))
def test_a_decode_step_of_64_streams(model, gpu):
    counts = compiled(model, gpu)
    assert 0 < counts["waits"] < 500
    even, skewed, _ = counts["routings"]
    assert skewed["rows_of_busiest_expert"] > 32
    for routing in even, skewed:
        assert routing["share_expanded"] == 0 and 1 <= routing["bytes_over_chosen"] <= 2
    # So no layer's experts or pages are sliced out, let alone widened.
    assert counts["temporary_bytes"] < min(counts["expert_bytes_per_layer"], counts["pool_bytes_per_layer"])


@pytest.mark.parametrize(("model", "gpu"), replicas((KIMI, "b200")))
def test_a_full_step_of_prefill(model, gpu):
    counts = compiled(model, gpu, "--tokens=8192")
    assert counts["temporary_bytes"] < counts["working_bytes"]


@pytest.mark.parametrize(("model", "gpu", "kv_tokens"), [case(KIMI, "a100", 2**19), case(GLM, "b200", 2**20)])
def test_a_step_has_the_same_temporaries_with_a_smaller_pool(model, gpu, kv_tokens):
    full = compiled(model, gpu)
    small = compiled(model, gpu, f"--mesh={full['mesh']}", f"--kv-tokens={kv_tokens}")
    assert small["pool_bytes_per_layer"] < full["pool_bytes_per_layer"] / 2
    assert small["temporary_bytes"] == full["temporary_bytes"]


@pytest.mark.parametrize("tokens", [case(8, in_ci=True), case(128)])
def test_no_kernel_has_temporaries_that_grow_with_the_pool(tokens):
    kernels, heads, grouped = portable.kernels(), LatentHeads(8, 512, 64, 0.1), Heads(8, 1, 128, 0.1)

    def step(pool, batch, queries, layer):
        *latents, keys, paged = pool
        parts = [Part(pages, 0, pages.values.shape[-1]) for pages in (*latents, keys)]
        *latents, keys = kernels.cache_write(queries[:, 0], parts, layer, batch.positions())
        select = kernels.token_selection(batch, IndexHeads(8, 128, 256))
        chosen = select(queries[..., :128], queries[..., 0].astype(jnp.float32), keys, layer)
        return [*latents, keys, paged], (
            kernels.sparse_attention(batch.positions() + 1, heads)(queries, LatentPages(*latents), layer, chosen),
            kernels.latent_attention(batch, heads)(queries, LatentPages(*latents), layer),
            kernels.paged_attention(batch, grouped)(queries[..., :128], paged, layer),
        )

    def temporaries(pages):
        rows = (512,), (64,), (128,), grouped.cached_row
        pool = jax.eval_shape(lambda: [Pages.empty(2, pages, row, jnp.float8_e4m3fn) for row in rows])
        batch = Batch(integers(9), integers(8), integers(8), integers(8, 16), tokens=tokens)
        queries = jax.ShapeDtypeStruct((tokens, 8, 576), jnp.bfloat16)
        return offline.compile_for(step, pool, batch, queries, integers(), donate_argnums=0).temporary_bytes

    assert temporaries(2**10) == temporaries(2**16)
