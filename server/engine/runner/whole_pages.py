"""Pages for the tiers have all their heads, and pass through the mesh's first device. So only the leader needs stores.

Values move as bits, in sums to which all devices but one add zeros.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ....model.cache import CacheSpec
from ....model.recurrence import States
from ....model.step import Pool
from ....sharding.layout import Shard
from ....sharding.mesh import Mesh
from ....sharding.split import EVERY_AXIS
from .moving import as_bits

HEADS_AXIS = 3  # of [layers, pages, keys and values, heads, ...]


@jax.named_scope("gather_pages")
def gather[B: (Pool, States)](
    block: B, tags_match: jax.Array, is_own: jax.Array, cache: CacheSpec, mesh: Mesh
) -> tuple[B, jax.Array]:
    """From each device's share of a block, where `is_own` on the rank that saves it. A tag must match on them all."""
    if mesh.stage_devices == 1:
        return block, tags_match

    def join(share: jax.Array, heads: Shard | None) -> jax.Array:
        starts = [heads.start(device) if heads else 0 for device in range(mesh.tp)]
        firsts = [starts.index(start) == device for device, start in enumerate(starts)]
        bits = jnp.where(is_own & jnp.array(firsts)[lax.axis_index(EVERY_AXIS) % mesh.tp], as_bits(share), 0)
        if heads:
            whole = jnp.zeros((*bits.shape[:HEADS_AXIS], heads.size, *bits.shape[HEADS_AXIS + 1 :]), bits.dtype)
            bits = lax.dynamic_update_slice_in_dim(whole, bits, heads.start(), HEADS_AXIS)
        return lax.psum(bits, EVERY_AXIS).view(share.dtype)

    return _each_array(join, block, cache), lax.psum((is_own & ~tags_match).astype(jnp.int32), EVERY_AXIS) == 0


@jax.named_scope("spread_pages")
def spread[B: (Pool, States)](block: B, cache: CacheSpec, mesh: Mesh) -> B:
    """Each device's share of the block that the first one has. The others have zeros."""

    def share(whole: jax.Array, heads: Shard | None) -> jax.Array:
        whole = lax.psum(as_bits(whole), EVERY_AXIS).view(whole.dtype)
        return lax.dynamic_slice_in_dim(whole, heads.start(), heads.share, HEADS_AXIS) if heads else whole

    return _each_array(share, block, cache) if mesh.stage_devices > 1 else block


def _each_array(change: Callable[[jax.Array, Shard | None], jax.Array], block: Any, cache: CacheSpec) -> Any:
    """A snapshot's arrays are cut by heads of their own, and so are a draft head's."""
    if isinstance(block, States):
        return jax.tree.map(lambda array: change(array, cache.state and cache.state.heads), block)
    own = jax.tree.map(lambda array: change(array, cache.heads), block._replace(draft=None))
    return own._replace(draft=block.draft and cache.draft and _each_array(change, block.draft, cache.draft))
