"""The Hopper attention kernels compile for an H100 at real shapes."""

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from ascua.kernels import hopper, mosaic, offline
from ascua.kernels.batch import Batch
from ascua.kernels.latent_attention import LatentHeads, LatentPages
from ascua.kernels.paged_attention import Heads
from ascua.kernels.pages import PAGE_SIZE, Pages
from support.compiled import MARKS, check, control_flow, integers, sampled

pytestmark = MARKS

KV_DTYPES = {"bf16": jnp.bfloat16, "fp8": jnp.float8_e4m3fn}
HEADS = {"glm": Heads(96, 8, 128, 0.09), "glm shard": Heads(12, 1, 128, 0.09), "smollm": Heads(9, 3, 64, 0.125)}
ATTENTIONS = [
    ("glm", 1, "bf16"),
    ("glm", 64, "fp8"),
    ("glm shard", 64, "bf16"),
    ("glm shard", 8192, "fp8"),
    ("smollm", 1, "bf16"),
    ("smollm", 256, "fp8"),
]
LATENT_MODELS = {  # layers, context, pages, latent, chosen tokens
    "kimi": (61, 262_144, 16_384, 512, None),
    "glm-5.2": (78, 1_048_576, 16_384, 512, 2048),
    "small": (2, 1024, 16, 128, None),
}
LATENT_ATTENTIONS = [  # for the first two models, every pair of heads, tokens and pages meets
    ("kimi", 64, 1, "bf16"),
    ("kimi", 64, 8192, "fp8"),
    ("kimi", 8, 64, "fp8"),
    ("kimi", 8, 8192, "bf16"),
    ("glm-5.2", 64, 64, "fp8"),
    ("glm-5.2", 64, 8192, "bf16"),
    ("glm-5.2", 8, 1, "bf16"),
    ("glm-5.2", 8, 8192, "fp8"),
    ("small", 20, 16, "fp8"),
]
SEQUENCES, CONTEXT, LAYERS = 256, 202_752, 92
KERNELS = hopper.kernels()


def batch_of(tokens, context):
    sequences, table = min(tokens, SEQUENCES), integers(SEQUENCES, context // PAGE_SIZE)
    return Batch(integers(sequences + 1), integers(sequences), integers(sequences), table, tokens)


def attention_arguments(heads, tokens, kv_dtype):
    pages = jax.eval_shape(lambda: Pages.empty(LAYERS, 16384 // heads.kv, heads.cached_row, kv_dtype))
    return batch_of(tokens, CONTEXT), Shape((tokens, heads.queries, heads.dim), jnp.bfloat16), pages


@pytest.mark.parametrize(("name", "tokens", "kv_dtype"), sampled(ATTENTIONS, 3))
def test_attention(name, tokens, kv_dtype):
    heads = HEADS[name]
    batch, queries, pages = attention_arguments(heads, tokens, KV_DTYPES[kv_dtype])
    attend = lambda batch, *arguments: KERNELS.paged_attention(batch, heads)(*arguments)  # noqa: E731
    report = offline.compile_for(attend, batch, queries, pages, integers())
    check(report)

    main, _merge = report.kernels
    assert main.registers == 128  # which its four warpgroups share out
    assert report.temporary_bytes < 2 * queries.size * 2 + 10 * 2**20  # queries and results by KV head; pieces
    assert not control_flow(report)


@pytest.mark.parametrize(("name", "head_count", "tokens", "kv_dtype"), sampled(LATENT_ATTENTIONS, 20))
def test_latent_attention_in_a_scan_that_writes_the_pool(name, head_count, tokens, kv_dtype):
    layers, context, page_count, latent, top = LATENT_MODELS[name]
    heads = LatentHeads(head_count, latent, 64, 0.07)

    def step(batch, parts, pages, chosen):
        queries = jnp.concatenate(parts, axis=-1)
        attend = KERNELS.sparse_attention(chosen[:, 0], heads) if top else KERNELS.latent_attention(batch, heads)

        def run_layer(carry, layer):
            rows, pages = carry
            where = layer, *jnp.divmod(chosen[:, 0], PAGE_SIZE)
            pages = LatentPages(pages.latents.write(*where, rows), pages.rotary.write(*where, rows[:, :64]))
            return (attend(queries, pages, layer, *[chosen] * bool(top)).out[:, 0], pages), None

        return jax.lax.scan(run_layer, (parts[0][:, 0], pages), jnp.arange(layers))[0]

    def empty_pages():
        return LatentPages(*(Pages.empty(layers, page_count, (dim,), KV_DTYPES[kv_dtype]) for dim in (latent, 64)))

    queries = Shape((tokens, head_count, latent + 64), jnp.bfloat16)
    parts = [Shape((tokens, head_count, dim), jnp.bfloat16) for dim in (latent, 64)]
    arguments = batch_of(tokens, context), parts, jax.eval_shape(empty_pages), integers(tokens, top or 1)
    report = offline.compile_for(step, *arguments, donate_argnums=2)
    check(report)

    (main,) = (kernel for kernel in report.kernels if not kernel.name.endswith("merge"))
    assert main.registers == 128  # which its four warpgroups share out
    assert report.temporary_bytes < queries.size * 2 + 32 * 2**20  # results; pieces and the rows to write
    assert control_flow(report) == ["while"]  # the scan


def test_a_kernel_that_spills_and_does_not_wait_is_reported():
    def body(source, target):
        values = mosaic.load(source, plgpu.Layout.WGMMA)  # 512 for each thread
        mosaic.store(target, values - lax.broadcast_in_dim(values.sum(1), values.shape, (0,)), conflict_free=False)

    shape = Shape((64, 1024), jnp.float32)
    params = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
    (kernel,) = offline.compile_for(
        plgpu.kernel(body, out_type=shape, kernel_name="wide", compiler_params=params), shape
    ).kernels
    assert kernel.name == "wide" and kernel.spilled_bytes and not kernel.waits_first
