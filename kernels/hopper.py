"""The Pallas kernels for Hopper GPUs (H100 and H200)."""

from functools import partial

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from .backend import Kernels
from .grouped_matmul.hopper import grouped_matmul
from .grouped_matmul.hopper_weights import arrange
from .latent_attention.hopper import latent_attention
from .mosaic import SMS
from .paged_attention.hopper import paged_attention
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
    return Kernels(
        name="interpret" if interpret else "hopper",
        grouped_matmul=partial(grouped_matmul, **options),
        arrange=arrange,
        paged_attention=partial(paged_attention, **options),
        latent_attention=partial(latent_attention, **options),
        sparse_attention=partial(sparse_attention, **options),
        token_selection=partial(token_selection, **options),
    )
