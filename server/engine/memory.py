"""How large the pool and the steps may be."""

import dataclasses
import math
import os
from pathlib import Path
from typing import Any

import jax
from flax import nnx

from ...kernels.pages import PAGE_SIZE
from ...model.config import GroupedQuery
from ...model.decoder import Decoder
from .options import Options
from .plan import SCORED_ROWS, Limits

GIB = 2**30
GPU_MEMORY_FRACTION = 0.9
GPU_SCRATCH_BYTES = GIB // 2  # for the parts that kernels split their work into
CPU_POOL_BYTES = GIB  # a CPU shares its memory with everything else on the machine


def choose_limits(decoder: Decoder, options: Options, *, on_cpu: bool, budget: int) -> Limits:
    """`budget` is the bytes that weights, pool and working memory may take together."""
    config = decoder.config
    if (options.max_context or 0) > config.max_context:
        raise ValueError(f"--max-context is {options.max_context}, but the model was made for {config.max_context}")
    step_tokens = options.max_step_tokens or (256 if on_cpu else 8192)
    # Kernels skip padding, so a CPU, where compiling is slow beside the rest of start-up, has few buckets.
    limits = Limits(
        vocab=config.vocab,
        page_size=PAGE_SIZE,
        pages=0,
        slots=options.max_running or (64 if on_cpu else 256),
        max_context=options.max_context or config.max_context,
        step_tokens=step_tokens,
        smallest_bucket=1 if on_cpu else 8,
        bucket_ratio=4 if on_cpu else 2,
    )

    fixed, page = weight_bytes(decoder) + working_bytes(decoder, limits, on_cpu=on_cpu), page_bytes(decoder)
    pages = room = (budget - fixed) // page
    if options.kv_tokens:
        pages = limits.pages_for(options.kv_tokens)
    elif on_cpu and not options.memory_fraction:
        pages = min(pages, CPU_POOL_BYTES // page, limits.slots * limits.pages_for(limits.max_context))
    pages = max(pages, 1)
    if pages > room:
        raise ValueError(
            f"the model needs {fixed / GIB:.2f} GiB and {pages * PAGE_SIZE} KV tokens need {pages * page / GIB:.2f}, "
            f"but {budget / GIB:.2f} GiB is allowed; see --weights, --kv-dtype, --kv-tokens and --memory-fraction"
        )
    if (options.max_context or 0) > pages * PAGE_SIZE:
        raise ValueError(
            f"--max-context is {options.max_context}, but the KV pool holds {pages * PAGE_SIZE} tokens; "
            "see --kv-tokens, --kv-dtype and --memory-fraction"
        )
    return dataclasses.replace(limits, pages=pages, max_context=min(limits.max_context, pages * PAGE_SIZE))


def weight_bytes(decoder: Decoder) -> int:
    return _bytes(nnx.state(decoder))


def page_bytes(decoder: Decoder) -> int:
    return _bytes(jax.eval_shape(lambda: decoder.empty_pool(1)))


def working_bytes(decoder: Decoder, limits: Limits, *, on_cpu: bool) -> int:
    """An upper estimate of a step's activations, and of the logits of the two steps that are in flight."""
    config = decoder.config
    routing, shape = config.routing, config.attention
    mlp = max(3 * config.mlp_width, routing.per_token * (2 * config.hidden + 3 * routing.width) if routing else 0)
    attention = 4 * shape.heads * (shape.dim if isinstance(shape, GroupedQuery) else shape.rank + shape.rotary_dim)
    per_token = max(mlp, attention) + 4 * config.hidden
    floats = limits.step_tokens * per_token + 8 * max(limits.slots, SCORED_ROWS) * config.vocab
    return 4 * floats + (0 if on_cpu else GPU_SCRATCH_BYTES)


def host_memory() -> int:
    """The machine's memory, or its container's limit."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        return min(physical, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return physical


def _bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
