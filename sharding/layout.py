"""A mesh and a table of rules, applied to the sizes of a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax import lax

from .mesh import Mesh
from .placement import Placement
from .rules import RULES, Rules
from .split import Split


@dataclass(frozen=True)
class Shard:
    """One axis of a tensor. Each device has `share` of its `size` elements; what lies past the end is zeros."""

    size: int
    share: int
    axis: str = ""  # in the table of rules
    split: Split = field(default_factory=Split)
    copies: int = 1  # neighbours in the split that have the same share

    @staticmethod
    def of(axis: "int | Shard") -> "Shard":
        """A bare size is an axis that is never cut."""
        return axis if isinstance(axis, Shard) else Shard(axis, axis)

    def __mul__(self, width: int) -> "Shard":
        return replace(self, size=self.size * width, share=self.share * width)

    def start(self, device: int | None = None) -> Any:
        return self.split.index(device) // self.copies * self.share

    @jax.named_scope("sum_copies")
    def reduce_copies(self, parts: Any) -> Any:
        """The sum over the devices that have the same share as this one."""
        if self.copies == 1:
            return parts
        everyones = lax.all_gather(parts, self.split.axes).reshape(-1, self.copies, *parts.shape)
        return everyones[self.split.index() // self.copies].sum(axis=0)


@dataclass(frozen=True, eq=False)
class Layout:
    mesh: Mesh = field(default_factory=Mesh)
    rules: Rules = field(default_factory=lambda: RULES)
    blocks: Mapping[str, int] = field(default_factory=dict)  # by logical axis: the elements that share a scale
    dispatch: str = "all-gather"  # a strategy, as model/dispatch finds it
    placement: Placement = field(default_factory=Placement)

    def __post_init__(self) -> None:
        mesh, axes = self.mesh, {*self.rules["experts"], *self.rules["expert_width"]}
        if mesh.stage_devices % mesh.ep:
            raise ValueError(f"ep={mesh.ep} does not divide the {mesh.stage_devices} devices of dp x tp")
        if mesh.ep > 1 and "ep" not in axes:
            raise ValueError(f"ep is {mesh.ep}, but the sharding rules split nothing over it")
        if mesh.ep > 1 and mesh.etp > 1 and "etp" not in axes:
            raise ValueError(f"the sharding rules split nothing over etp, so ep must be {mesh.stage_devices} or 1")
        if mesh.cp > 1 and not self.rules["heads"]:
            raise ValueError(f"cp is {mesh.cp}, which needs the sharding rules to split heads over tp")

    def without(self, mesh_axis: str) -> "Layout":
        """Whatever the rules split over that axis is copied along it instead."""
        return replace(
            self, rules={name: tuple(a for a in axes if a != mesh_axis) for name, axes in self.rules.items()}
        )

    def split(self, axis: str) -> Split:
        return Split(self.mesh, tuple(name for name in self.rules[axis] if getattr(self.mesh, name) > 1))

    def divide(self, axis: str, count: int, what: str, *, may_copy: bool = False) -> Shard:
        """Whole things, the same number for each device. With `may_copy`, too few of them are copied."""
        split = self.split(axis)
        if count % split.ways == 0:
            return Shard(count, count // split.ways, axis, split)
        if may_copy and split.ways % count == 0:
            return Shard(count, 1, axis, split, split.ways // count)
        sizes = " x ".join(f"{name}={getattr(self.mesh, name)}" for name in split.axes)
        raise ValueError(f"{sizes} does not divide the model's {count} {what}")

    def spread(self, axis: str, size: int) -> Shard:
        """Any size, in the smallest equal shares that are whole blocks or fit evenly into one."""
        split, block = self.split(axis), self.blocks.get(axis, 1)
        share = -(-size // split.ways)
        if split.ways > 1:
            share = share + -share % block if share >= block else max(2, 1 << (share - 1).bit_length())
        return Shard(size, share, axis, split)
