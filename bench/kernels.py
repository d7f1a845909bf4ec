"""Times the kernels at real shapes: `python -m ascua.bench.kernels [matmul] [attention] [latent]`.

Matmul and attention are Granite 3.1 1B-A400M's, and latent attention is Moonlight's.
As in the model, a kernel is called once per layer inside a scan, so that weights and pages come from memory.
"""

import sys
import time
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..kernels import cpu
from ..kernels.backend import Kernels
from ..kernels.batch import Batch
from ..kernels.latent_attention import LatentHeads
from ..kernels.paged_attention import Heads
from ..kernels.pages import PAGE_SIZE
from ..kernels.samples import random_attention, random_latent_attention, random_weights
from ..kernels.weights import FOUR_BITS

REPEATS = 10
STACK_BYTES = 256 << 20  # read per run, where MOST_LAYERS allows: more than the caches hold
MOST_LAYERS = 256
HEADS = Heads(16, 8, 64, 1 / 64)
LATENT_HEADS = LatentHeads(16, 512, 64, 192**-0.5)
KV_DTYPES = {"bf16": jnp.bfloat16, "fp8": jnp.float8_e4m3fn}
MATRICES = {  # groups, groups per token, N, K
    "qkv": (1, 1, 2048, 1024),
    "gate and up": (32, 8, 1024, 1024),
    "down": (32, 8, 1024, 512),
    "head": (1, 1, 49280, 1024),
}
BATCHES = {  # (new tokens, context length) of each sequence
    "decode, 1 x 200": [(1, 200)],
    "decode, 16 x 200": [(1, 200)] * 16,
    "decode, 1 x 8000": [(1, 8000)],
    "prefill, 512": [(512, 512)],
    "prefill, 512 of 8000": [(512, 8000)],
}


def report(name: str, call: Callable[..., object], inputs: jax.Array, stack: object, read: int, flops: int) -> None:
    """Prints the best time of call(inputs, stack, layer), which reads `read` bytes, over copies of the last layer."""
    layers = int(np.clip(min(STACK_BYTES // read, 10**10 // flops), 1, MOST_LAYERS))
    stack = jax.tree.map(lambda array: array[-1:].repeat(layers, 0), stack)

    @jax.jit
    def run(inputs: jax.Array, stack: object) -> object:
        first = jax.tree.map(jnp.zeros_like, jax.eval_shape(call, inputs, stack, 0))
        return lax.scan(lambda _, layer: (call(inputs, stack, layer), None), first, jnp.arange(layers))[0]

    def seconds() -> float:
        start = time.perf_counter()
        jax.block_until_ready(run(inputs, stack))
        return (time.perf_counter() - start) / layers

    best = min(seconds() for _ in range(REPEATS))
    print(f"{name:36}{best * 1e6:10.0f} us{read / best / 1e9:8.1f} GB/s{flops / best / 1e9:8.0f} GFLOP/s", flush=True)


def matmul(kernels: Kernels, rng: np.random.Generator) -> None:
    for format in (*FOUR_BITS, "fp8", "plain"):
        for name, (groups, chosen, n, k) in MATRICES.items():
            weights = jax.jit(kernels.arrange)(random_weights(rng, (1, groups, n, k), format))
            group_bytes = sum(array.nbytes for array in jax.tree.leaves(weights)) // groups
            for tokens in (1, 16) if name == "head" else (1, 16, 512):
                choices = [rng.choice(groups, chosen, replace=False) for _ in range(tokens)]
                sizes = np.bincount(np.concatenate(choices), minlength=groups).astype(np.int32)
                report(
                    f"{format} {name}, {tokens} tokens",
                    partial(kernels.grouped_matmul, groups=jnp.asarray(sizes), out_dtype=jnp.bfloat16),
                    jnp.asarray(rng.standard_normal((tokens * chosen, k)), jnp.bfloat16),
                    weights,
                    read=int(np.count_nonzero(sizes)) * group_bytes,
                    flops=2 * tokens * chosen * n * k,
                )


def attention(kernels: Kernels, rng: np.random.Generator) -> None:
    report_batches(
        partial(random_attention, rng, heads=HEADS),
        partial(kernels.paged_attention, heads=HEADS),
        pair_flops=4 * HEADS.queries * HEADS.dim,
    )


def latent(kernels: Kernels, rng: np.random.Generator) -> None:
    report_batches(
        partial(random_latent_attention, rng, heads=LATENT_HEADS),
        partial(kernels.latent_attention, heads=LATENT_HEADS),
        pair_flops=2 * LATENT_HEADS.queries * (2 * LATENT_HEADS.latent + LATENT_HEADS.rotary),
    )


def report_batches(
    sample: Callable[..., tuple[Batch, jax.Array, object]],
    prepare: Callable[[Batch], Callable[..., object]],
    pair_flops: int,
) -> None:
    """Times an attention that spends `pair_flops` on each pair of a new token and one that it sees."""
    for kv_name, kv_dtype in KV_DTYPES.items():
        for name, sequences in BATCHES.items():
            batch, queries, pages = sample(sequences, kv_dtype=kv_dtype)
            token_bytes = sum(array[0, 0].nbytes for array in jax.tree.leaves(pages)) // PAGE_SIZE
            pairs = sum(new * length - new * (new - 1) // 2 for new, length in sequences)
            read = token_bytes * sum(length for _, length in sequences)
            report(f"{kv_name} {name}", prepare(batch), queries, pages, read, flops=pairs * pair_flops)


def main() -> None:
    kernels, benchmarks = cpu.kernels(), {"matmul": matmul, "attention": attention, "latent": latent}
    if unknown := set(sys.argv[1:]) - set(benchmarks):
        sys.exit(f"There is no benchmark {min(unknown)!r}; choose from {', '.join(benchmarks)}.")
    print(kernels.name)
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name](kernels, np.random.default_rng(0))


if __name__ == "__main__":
    main()
