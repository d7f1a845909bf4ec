"""A group of devices that share some work, and the collectives that go with it. These run inside `shard_map`.

Between modules, a dp rank's rows are whole on each of its tp devices. Work that is split over several ranks first
gathers all their rows, and work that is split at all ends by adding up its parts.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import lax
from jax.typing import DTypeLike

from .mesh import Mesh

EVERY_AXIS = ("dp", "tp")  # ep and etp are these same devices, so JAX need not know them


@dataclass(frozen=True)
class Split:
    mesh: Mesh = field(default_factory=Mesh)
    axes: tuple[str, ...] = ()  # only those longer than 1

    def __or__(self, other: "Split") -> "Split":
        return Split(self.mesh if self.axes else other.mesh, self.axes + other.axes)

    @property
    def ways(self) -> int:
        return math.prod(getattr(self.mesh, axis) for axis in self.axes)

    @property
    def spans(self) -> tuple[str, ...]:
        """Which of dp and tp its devices lie along."""
        is_everywhere = self.ways == self.mesh.stage_devices
        return tuple(
            axis for axis in EVERY_AXIS if axis in self.axes or (is_everywhere and getattr(self.mesh, axis) > 1)
        )

    @property
    def ranks(self) -> int:
        """How many ranks' rows it works on."""
        return self.mesh.dp if "dp" in self.spans else 1

    def index(self, device: int | None = None) -> Any:
        """Which part a device has; by default, the one that runs this."""
        index = 0
        for axis in self.axes:
            number = lax.axis_index(EVERY_AXIS) if device is None else device
            index = index * getattr(self.mesh, axis) + self.mesh.coordinate(axis, number)
        return index

    @jax.named_scope("gather_rows")
    def gather(self, rows: jax.Array) -> jax.Array:
        """[T, ...] becomes [ranks * T, ...]."""
        if self.ranks == 1:
            return rows
        if not self._can_share(len(rows)):
            return lax.all_gather(rows, "dp", tiled=True)
        size = len(rows) // self.mesh.tp
        return lax.all_gather(lax.dynamic_slice_in_dim(rows, lax.axis_index("tp") * size, size), EVERY_AXIS, tiled=True)

    @jax.named_scope("sum_parts")
    def reduce(self, parts: jax.Array, dtype: DTypeLike) -> jax.Array:
        """Each device's [ranks * T, ...] become the sum's [T, ...] of this rank. They travel as `dtype`."""
        if not self.spans:
            return parts
        parts = parts.astype(dtype)
        if self.spans == EVERY_AXIS and self._can_share(len(parts) // self.ranks):
            return lax.all_gather(lax.psum_scatter(parts, EVERY_AXIS, tiled=True), "tp", tiled=True)
        parts = lax.psum_scatter(parts, "dp", tiled=True) if "dp" in self.spans else parts
        return lax.psum(parts, "tp") if "tp" in self.spans else parts

    @jax.named_scope("join_columns")
    def join_columns(self, parts: jax.Array) -> jax.Array:
        """Each device's [ranks * T, N] become [T, ways * N] of this rank."""
        parts = parts[:, None, None]
        if "dp" in self.spans:
            parts = lax.all_to_all(parts, "dp", 0, 1, tiled=True)
        if "tp" in self.spans:
            parts = lax.all_gather(parts, "tp", axis=2, tiled=True)
        return parts.reshape(len(parts), -1)

    def _can_share(self, rows: int) -> bool:
        """Whether a rank's devices can each carry some of its rows, so that a row crosses between hosts only once."""
        return self.mesh.tp > 1 and rows % self.mesh.tp == 0
