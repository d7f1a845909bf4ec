"""Every device gets every row, and a reduce-scatter adds up the results. No size depends on the routing."""

from typing import Any

import jax
from jax import lax

from ...sharding.layout import Layout
from ...sharding.split import EVERY_AXIS, Split
from ...sharding.traffic import Collective, gathering, reducing
from ..config import Routing
from ..exchange import CHOICE_BYTES, Arrived, Exchange, Traffic, expert_split


class Dispatch(Exchange):
    gathers_all = True

    def send(self, rows: Any, shares: jax.Array, chosen: jax.Array) -> Arrived:
        return Arrived(*jax.tree.map(self._gather, (rows, shares, chosen)), back=self._reduce)

    @classmethod
    def traffic(cls, routing: Routing, layout: Layout, rows: float, row_bytes: int) -> Traffic:
        split, sent = expert_split(layout), row_bytes + routing.per_token * CHOICE_BYTES
        if split.spans != EVERY_AXIS:
            return Traffic(gathering(split, rows * sent) + reducing(split, rows * row_bytes))
        others = (split.ways - 1) * rows
        gather = Collective("all-gather", EVERY_AXIS, others * sent)
        return Traffic([gather, Collective("reduce-scatter", EVERY_AXIS, others * row_bytes)])

    @classmethod
    def check(cls, layout: Layout) -> None:
        """It serves any mesh."""

    @classmethod
    def stretches(cls, split: Split, tokens: int) -> bool:
        """Within one rank, every device has the rows already."""
        return split.spans == EVERY_AXIS and tokens % split.mesh.tp == 0

    def _gather(self, own: jax.Array) -> jax.Array:
        return lax.all_gather(own, EVERY_AXIS, tiled=True) if self.is_stretched else self.split.gather(own)

    def _reduce(self, parts: jax.Array) -> jax.Array:
        if self.is_stretched:
            return lax.psum_scatter(parts, EVERY_AXIS, tiled=True)
        return self.split.reduce(parts, parts.dtype)
