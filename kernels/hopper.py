"""The Pallas kernels for Hopper GPUs (H100 and H200)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from .backend import Kernels
from .cache_write.hopper import cache_write
from .delta_rule.hopper import delta_rule
from .depth_attention.hopper import depth_attention
from .grouped_matmul.hopper import grouped_matmul
from .grouped_matmul.hopper_weights import arrange
from .latent_attention.hopper import latent_attention
from .merge_parts.hopper import merge_parts
from .mosaic import SMS
from .paged_attention.hopper import paged_attention
from .prefill_attention.hopper import prefill_attention
from .read_streams.hopper import read_streams
from .routing.hopper_choose import choose_experts
from .routing.hopper_sort import sort_by_expert
from .sparse_attention.hopper import sparse_attention
from .token_selection.hopper import token_selection

# The interpreter runs blocks one after another. A few are quicker, and give each block several items of work.
INTERPRETED_SMS = 3


def kernels(interpret: bool = False) -> Kernels:
    """With `interpret` they run on any device, slowly, and a race between warpgroups raises an error."""
    if interpret:
        options = {"interpret": plgpu.InterpretGPUParams(detect_races=True, on_race="raise"), "sms": INTERPRETED_SMS}
    else:
        options = {"sms": getattr(jax.local_devices()[0], "core_count", SMS)}  # an H100 PCIe has 114
    # Jitted, so that a kernel which several stacks of layers call is traced and lowered once.
    return Kernels(
        name="interpret" if interpret else "hopper",
        grouped_matmul=jax.jit(
            partial(grouped_matmul, **options), static_argnums=4, static_argnames=["out_dtype", "gated", "tiles"]
        ),
        arrange=arrange,
        choose_experts=jax.jit(partial(choose_experts, **options), static_argnums=4),
        sort_by_expert=jax.jit(partial(sort_by_expert, interpret=options.get("interpret")), static_argnums=2),
        cache_write=jax.jit(partial(cache_write, **options)),
        paged_attention=_jitting(partial(paged_attention, **options)),
        latent_attention=_jitting(partial(latent_attention, **options)),
        prefill_attention=partial(prefill_attention, **options),
        sparse_attention=_jitting(partial(sparse_attention, **options)),
        depth_attention=jax.jit(partial(depth_attention, **options)),
        read_streams=jax.jit(partial(read_streams, **options), static_argnums=3),
        merge_parts=jax.jit(partial(merge_parts, **options)),
        token_selection=_jitting(partial(token_selection, **options)),
        delta_rule=_jitting(partial(delta_rule, **options)),
    )


def _jitting(prepare: Callable[..., Any]) -> Any:
    return lambda *arguments, **options: jax.jit(prepare(*arguments, **options))
