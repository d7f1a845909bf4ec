"""Expanded latent attention for Hopper. docs/hopper.md gives the reasons for its design."""

import jax
import jax.numpy as jnp
from jax import lax

from .. import mosaic
from ..attended import Attended
from ..batch import Batch
from ..deal import Deal
from ..latent_attention import LatentPages
from ..mosaic import Interpret
from ..paged_attention.hopper_pages import check_types
from . import WINDOW_BYTES, ExpandedHeads, Expansion, Prefill, without
from .hopper_attend import Pieces, attend_to_window
from .hopper_expand import expand
from .hopper_plan import TILE, Sizes, choose_sequences, make_plan


def prefill_attention(
    batch: Batch,
    heads: ExpandedHeads,
    own: jax.Array | int = 0,
    *,
    interpret: Interpret = None,
    sms: int = mosaic.SMS,
    window_bytes: int = WINDOW_BYTES,
) -> Prefill | None:
    # Buckets double, so decoding alone never needs one of twice the slots. No smaller one gets more launches.
    if not heads.suits_hopper or batch.tokens < 2 * max(len(batch.slots), TILE):
        return None
    sizes, deal = Sizes.of(batch, heads, sms, window_bytes), Deal(heads.ways, own)
    taken = choose_sequences(batch, heads, sizes, deal)
    plan, places = make_plan(batch, taken, sizes, deal)

    @jax.jit  # so that it is traced and lowered once, however many stacks of layers call it
    def attend(queries: jax.Array, pages: LatentPages, layer: jax.Array, expansion: Expansion) -> Attended:
        check_types(queries, pages.latents)
        if expansion.keys.dtype != jnp.bfloat16:
            raise NotImplementedError(f"Hopper attention expands by bfloat16 weights, not {expansion.keys.dtype}.")

        @jax.jit
        def run_round(index: jax.Array, pieces: Pieces) -> Pieces:
            index, pieces = lax.optimization_barrier((index, pieces))  # so that only one window exists at a time
            window = expand(plan, index, pages, layer, expansion, interpret)
            return attend_to_window(plan, index, queries, window, pieces, heads.scale, interpret)

        # The host would have to wait for a count of the rounds in use. The others' kernels leave at once.
        # Unrolled, they join the layer's CUDA graph. The host would drive a loop turn by turn.
        return lax.fori_loop(0, sizes.rounds, run_round, Pieces.empty(sizes, interpret), unroll=True).merge(places)

    return Prefill(attend, without(batch, taken))
