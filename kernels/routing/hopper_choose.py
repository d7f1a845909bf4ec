"""Each token's experts, on Hopper. A warp has one token's scores in its registers, and takes out the best in turn."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import mosaic
from ..mosaic import Interpret, Ref
from ..token_selection.hopper_best import ABSENT, LANES, SEGMENT, WARPS, load, sortable
from . import Router, reference

MOST_UNROLLED = 512  # experts. With more, choices that overlap would spill registers


def choose_experts(
    logits: jax.Array,
    biases: jax.Array | None,
    layer: jax.Array,
    count: jax.Array,
    router: Router,
    *,
    interpret: Interpret = None,
    sms: int = mosaic.SMS,
) -> tuple[jax.Array, jax.Array]:
    if router.skew:  # for experiments alone
        return reference.choose_experts(logits, biases, layer, count, router)
    tokens, spare = len(logits), -router.experts % LANES
    logits = jnp.pad(logits, ((0, -tokens % WARPS), (0, spare)))
    biases = None if biases is None else jnp.pad(biases, ((0, 0), (0, spare)))
    turns, shape = len(logits) // WARPS, (len(logits), router.per_token)
    blocks = min(turns, 8 * sms)

    def run(logits: Ref, biases: Ref | None, layer: Ref, count: Ref, shares: Ref, experts: Ref) -> None:
        @pl.loop(mosaic.block_index(), turns, step=blocks)
        def _(turn: jax.Array) -> None:
            rows = pl.ds(turn * WARPS, WARPS)
            bias = None if biases is None else biases.at[layer[0]]
            results = _choose(load(logits.at[rows]), bias, count[0] - turn * WARPS, router)
            for target, values in zip((shares, experts), results, strict=True):
                mosaic.store(target.at[rows], values, conflict_free=False)

    out_type = jax.ShapeDtypeStruct(shape, jnp.float32), jax.ShapeDtypeStruct(shape, jnp.int32)
    kernel = mosaic.launch(run, "choose_experts", blocks, 1, out_type=out_type, interpret=interpret)
    shares, experts = kernel(logits, biases, jnp.reshape(layer, 1), count)
    return shares[:tokens], experts[:tokens]


def _choose(logits: jax.Array, bias: Ref | None, count: jax.Array, router: Router) -> tuple[jax.Array, jax.Array]:
    """For [WARPS, experts] logits, of which `count` rows are not padding."""
    scores = merit = logits if router.sigmoid_scale is None else lax.logistic(logits)
    if bias is not None:
        row = plgpu.load(bias, layout=SEGMENT.reduce(0), optimized=False).astype(jnp.float32)
        merit += plgpu.layout_cast(lax.broadcast_in_dim(row, logits.shape, (1,)), SEGMENT)
    numbers = plgpu.broadcasted_iota(jnp.int32, logits.shape, 1, layout=SEGMENT)
    merit = jnp.where(numbers < router.experts, sortable(merit), ABSENT)  # integers reduce in one instruction

    shape = WARPS, router.per_token
    tiling = plgpu.Tiling((shape, (1,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(plgpu.Replicated(LANES),), vector_dim=-1)
    token, choice = (plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout) for axis in range(2))

    def take_best(index: jax.Array | int, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        merit, shares, experts = carry
        is_best = merit == mosaic.spread(merit.max(axis=1), merit.shape, SEGMENT)
        expert = jnp.where(is_best, numbers, router.experts).min(axis=1)
        is_left = numbers != mosaic.spread(expert, merit.shape, SEGMENT)
        merit = jnp.where(is_left, merit, ABSENT)
        share = jnp.where(is_left, 0.0, scores).sum(axis=1)
        shares = jnp.where(choice == index, mosaic.spread(share, shape, layout), shares)
        return merit, shares, jnp.where(choice == index, mosaic.spread(expert, shape, layout), experts)

    carry = merit, mosaic.full(shape, 0, layout), choice
    if router.experts > MOST_UNROLLED:
        _, shares, experts = lax.fori_loop(0, router.per_token, take_best, carry)
    else:
        _, shares, experts = functools.reduce(
            lambda carry, index: take_best(index, carry), range(router.per_token), carry
        )

    if router.sigmoid_scale is None:
        shares = jnp.exp(shares - mosaic.spread(shares.max(axis=1), shape, layout))
    shares *= mosaic.spread((router.sigmoid_scale or 1.0) / (shares.sum(axis=1) + 1e-20), shape, layout)
    return shares, jnp.where(token < count, experts, -1)
