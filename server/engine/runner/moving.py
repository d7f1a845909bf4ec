"""The programs that copy a block of a request's pages out of the pool, or into it. Each sees one device.

A part of the pool that has fewer pages than there are tags is dealt over a group. A block is whole on each device.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ....kernels.page_rounding import RoundPages, reference
from ....kernels.pages import Pages
from ....model.context import ALONE, ContextGroup
from ....model.step import Pool
from ..plan import Limits
from .tables import Tables

KV_DTYPES = ("float32", "bfloat16", "float8_e4m3fn")
ALIGNMENT = 64  # bytes, at which a CPU device takes an array without copying it


class Order(NamedTuple):
    """A Move's upload. All but the slot have an entry for each page of a block."""

    slot: jax.Array
    places: jax.Array  # in its table
    is_wanted: jax.Array
    stamps: jax.Array
    token_ids: jax.Array

    @staticmethod
    def of(upload: jax.Array, limits: Limits) -> "Order":
        (slot, first, count), size = upload[:3], limits.block_pages
        offsets, token_ids = jnp.arange(size), upload[3 + size :].reshape(size, -1)
        return Order(slot, first + offsets, offsets < count, upload[3 : 3 + size], token_ids)


def take_pages[T: (Pool, Pages)](pool: T, tables: Tables, pages: jax.Array, group: ContextGroup) -> T:
    def take(whole: jax.Array) -> jax.Array:
        if whole.shape[1] == len(tables.tags):
            return whole[_layers(whole), pages]
        own = whole.at[_layers(whole), group.deal.pages(pages, whole.shape[1])].get(mode="fill", fill_value=0)
        return group.add(as_bits(own)).view(whole.dtype)

    return jax.tree.map(take, pool)


def export_pages(
    dtype: DTypeLike,
    pool: Pool,
    tables: Tables,
    order: Order,
    group: ContextGroup = ALONE,
    round_pages: RoundPages = reference.round_pages,
) -> tuple[Pool, jax.Array]:
    """The block in the other pool's precision, and whether all its tags match, [1]."""
    pages = tables.pages[order.slot, order.places]

    def export(part: Pages) -> Pages:
        if dtype == jnp.float8_e4m3fn and part.scales is None and part.values.shape[1] == len(tables.tags):
            return round_pages(part, pages)
        return take_pages(part, tables, pages, group).converted(dtype)

    block = jax.tree.map(export, pool.pages, is_leaf=lambda part: isinstance(part, Pages))
    return block, (tables.matches(order.slot, order.places) | ~order.is_wanted).all(keepdims=True)


def import_pages(
    pool: Pool, token_ids: jax.Array, tables: Tables, block: Pool, order: Order, group: ContextGroup = ALONE
) -> tuple[Pool, jax.Array, Tables]:
    """A page whose tag has changed is left alone, and the request's next step finds it so."""
    slot, places, is_wanted, stamps, _ = order
    pages = jnp.where(is_wanted & tables.matches(slot, places), tables.pages[slot, places], len(tables.tags))

    def put(whole: jax.Array, part: jax.Array) -> jax.Array:
        own = pages if whole.shape[1] == len(tables.tags) else group.deal.pages(pages, whole.shape[1])
        return whole.at[_layers(whole), own].set(part, mode="drop")

    pool = pool.with_pages(jax.tree.map(put, pool.pages, block))
    tables = tables.stamp(jnp.stack([jnp.where(is_wanted, slot, len(tables.pages)), places, stamps], axis=1))
    return pool, token_ids.at[pages].set(order.token_ids, mode="drop"), tables


def empty_block(like: Any) -> np.ndarray:
    """On the host, to be filled and uploaded."""
    size = math.prod(like.shape) * like.dtype.itemsize
    room = np.empty(size + ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % ALIGNMENT :][:size].view(like.dtype).reshape(like.shape)


def as_bits(array: jax.Array) -> jax.Array:
    return array.view(f"uint{8 * array.dtype.itemsize}")


def _layers(whole: jax.Array) -> jax.Array:
    """As indices, since with a slice XLA may transpose the whole pool."""
    return jnp.arange(len(whole))[:, None]
