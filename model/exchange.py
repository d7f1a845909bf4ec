"""How a step's rows reach the devices of the routed experts, and their results come back. It is made once a step."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from ..sharding.layout import Layout, Shard
from ..sharding.split import EVERY_AXIS, Split
from .config import Routing


@dataclass(frozen=True)
class Exchange:
    """Where several ranks share the experts, each device of a rank carries a stretch of its rows, if they divide.

    It then routes that stretch alone.
    """

    split: Split
    first_expert: jax.Array  # of this device's
    first_row: jax.Array | None  # of its stretch; None if it has all the rank's rows
    count: jax.Array  # [1]: of those rows, the ones that are not padding

    @staticmethod
    def of(routing: Routing, layout: Layout, tokens: int, count: jax.Array) -> "Exchange":
        split = layout.split("expert_width") | layout.split("experts")
        first_expert, (size, rest) = own_experts(routing, layout).start(), divmod(tokens, layout.mesh.tp)
        if rest or split.spans != EVERY_AXIS:
            return Exchange(split, first_expert, None, count)
        first = lax.axis_index("tp") * size
        return Exchange(split, first_expert, first, jnp.clip(count - first, 0, size))

    def take(self, rows: jax.Array) -> jax.Array:
        """This device's, of the rank's."""
        size = len(rows) // self.split.mesh.tp
        return rows if self.first_row is None else lax.dynamic_slice_in_dim(rows, self.first_row, size)

    def gather(self, own: jax.Array) -> jax.Array:
        """Every rank's."""
        return self.split.gather(own) if self.first_row is None else lax.all_gather(own, EVERY_AXIS, tiled=True)

    def reduce(self, parts: jax.Array, dtype: DTypeLike) -> jax.Array:
        """This device's rows of the sum."""
        if self.first_row is None:
            return self.split.reduce(parts, dtype)
        return lax.psum_scatter(parts.astype(dtype), EVERY_AXIS, tiled=True)

    def join(self, own: jax.Array) -> jax.Array:
        """The rank's."""
        return own if self.first_row is None else lax.all_gather(own, "tp", tiled=True)


def own_experts(routing: Routing, layout: Layout) -> Shard:
    return layout.divide("experts", routing.experts, "experts")
