"""Grouped matmul in plain JAX, shaped for a GPU: the host waits for the device at every branch and turn of a loop.

A visit is some rows of one group. With few rows, one fusion reads, dequantises and multiplies for all the visits, so
no matrix is written out. With many, a few matrices at a time are expanded for the tensor cores.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from ..products import product
from ..weights import Weights
from . import Groups
from .activation import Activation

FUSED_ROWS = 4  # of a visit
FUSED_PER_GROUP = 4  # visits, which by estimate cost as much as expanding the group's matrix
MOST_FUSED_ROWS = 2048  # a step with more is mostly prefill
TURN_BYTES = 2**27  # of expanded matrices and their rows


class Visits(NamedTuple):
    """Those past `total` have no rows and the last one's group, so that no other matrix is read."""

    total: jax.Array
    groups: jax.Array  # [V]
    rows: jax.Array  # [V, height]; M where a visit has fewer


def grouped_matmul(
    rows: jax.Array,
    weights: Weights,
    layer: jax.Array,
    groups: Groups | jax.Array,
    out_dtype: DTypeLike,
    *,
    gated: Activation | None = None,
) -> jax.Array:
    sizes, sources, _ = groups if isinstance(groups, Groups) else Groups(groups)
    if rows.ndim == 3:
        matrices = weights.values[layer].astype(rows.dtype)
        out = product("gnk,tgk->gnt", matrices, rows[..., : matrices.shape[2]]).transpose(2, 0, 1)
    elif len(sizes) == 1:
        out = _dense(rows if sources is None else rows[sources], weights, layer)
    else:
        out = _grouped(rows, weights, layer, sizes, jnp.arange(len(rows)) if sources is None else sources, out_dtype)
    return gated.of_halves(out.astype(out_dtype)) if gated else out.astype(out_dtype)


def plan_visits(sizes: jax.Array, m: int, height: int, multiple: int = 1) -> Visits:
    most = _most_visits(m, len(sizes), height)
    counts, ends = -(-sizes // height), jnp.cumsum(sizes)
    visit_ends, visits = jnp.cumsum(counts), jnp.arange(most + -most % multiple)
    groups = jnp.sum(visit_ends <= jnp.minimum(visits, visit_ends[-1] - 1)[:, None], axis=1)
    firsts = (ends - sizes)[groups] + (visits - (visit_ends - counts)[groups]) * height
    rows = firsts[:, None] + jnp.arange(height)
    return Visits(visit_ends[-1], groups, jnp.where(rows < ends[groups, None], rows, m))


def fused_lengths(m: int, groups: int) -> list[int]:
    """The visits of each branch: 2, 4, 8, 12, 16, 24 and so on. Every branch is a kernel to compile."""
    most = min(_most_visits(m, groups, FUSED_ROWS), FUSED_PER_GROUP * groups)
    return sorted({min(factor << power, most) for factor in (2, 12) for power in range(most.bit_length())})


def _most_visits(m: int, groups: int, height: int) -> int:
    return min(m, (m + groups * (height - 1)) // height)


def _dense(rows: jax.Array, weights: Weights, layer: jax.Array) -> jax.Array:
    if weights.format != "plain" and len(rows) <= 2 * FUSED_ROWS:
        return _fused(rows[None], weights.planes(layer, slice(1)))[0]
    return product("mk,nk->mn", rows, weights.dequantise(layer, 0).astype(rows.dtype))


def _grouped(
    rows: jax.Array, weights: Weights, layer: jax.Array, sizes: jax.Array, sources: jax.Array, out_dtype: DTypeLike
) -> jax.Array:
    m, expanding = len(sources), functools.partial(_expanding, rows, weights, layer, sizes, sources, out_dtype)
    if m > MOST_FUSED_ROWS:
        return expanding()
    visits, lengths = plan_visits(sizes, m, FUSED_ROWS), fused_lengths(m, len(sizes))
    inputs = sources[visits.rows]
    places = jnp.zeros(m, jnp.int32).at[visits.rows.ravel()].set(jnp.arange(visits.rows.size), mode="drop")

    def fused(length: int) -> jax.Array:
        out = _fused(rows[inputs[:length]], weights.planes(layer, visits.groups[:length]))
        return out.reshape(-1, weights.outputs)[places].astype(out_dtype)

    # Shapes are static, so there is a branch for each of several numbers of visits, and the least that is enough runs.
    branches = [lambda: jnp.zeros((m, weights.outputs), out_dtype), *(functools.partial(fused, n) for n in lengths)]
    branches += [expanding] * (lengths[-1] < len(visits.groups))
    return lax.switch(jnp.sum(visits.total > jnp.array([0, *lengths])), branches)


def _fused(rows: jax.Array, planes: list[jax.Array]) -> jax.Array:
    """Rows [V, height, K] and planes of [V, N, K / planes] give [V, height, N]."""
    products = [
        sum(row[:, None, index :: len(planes)].astype(jnp.float32) * plane for index, plane in enumerate(planes))
        for row in jnp.unstack(rows, axis=1)
    ]
    # As one reduction with several results, they share each weight that is read.
    sums = lax.reduce(products, [jnp.float32(0)] * len(products), lambda a, b: list(map(jnp.add, a, b)), [2])
    return jnp.stack(sums, axis=1)


def _expanding(
    rows: jax.Array, weights: Weights, layer: jax.Array, sizes: jax.Array, sources: jax.Array, out_dtype: DTypeLike
) -> jax.Array:
    m, n, k = len(sources), weights.outputs, rows.shape[1]
    height = min(m, 256 if m > 128 * len(sizes) else 128)
    visit_bytes = (n + height) * k * rows.dtype.itemsize + 4 * height * n
    per_turn = max(1, min(TURN_BYTES // visit_bytes, len(sizes)))
    visits = plan_visits(sizes, m, height, per_turn)

    def turn(index: jax.Array, out: jax.Array) -> jax.Array:
        groups, places = (lax.dynamic_slice_in_dim(each, index * per_turn, per_turn) for each in visits[1:])
        matrices = weights.dequantise(layer, groups).astype(rows.dtype)
        results = product("vmk,vnk->vmn", rows[sources[places]], matrices)
        return out.at[places].set(results.astype(out_dtype), mode="drop")

    with jax.named_scope("expanding"):
        return lax.fori_loop(0, -(-visits.total // per_turn), turn, jnp.zeros((m, n), out_dtype))
