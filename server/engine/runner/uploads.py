"""Arrays that only the leader has, or that no host has yet, as every device must be given them."""

from typing import Any

import jax
import numpy as np

from ....model.cache import CacheSpec
from ....sharding.devices import Devices
from ..plan import Limits, Move
from .step import Blocks, shapes_of


class Uploads:
    def __init__(self, devices: Devices, cache: CacheSpec, limits: Limits) -> None:
        self._devices, self._cache, self._limits = devices, cache, limits
        self._no_blocks: dict[str, Any] = {}

    def on_first_device(self, tree: Any) -> Any:
        """The other devices get zeros. So does that one, if the leaves are only shapes."""

        def upload(leaf: Any) -> jax.Array:
            is_shape = isinstance(leaf, jax.ShapeDtypeStruct)
            return self._devices.upload(
                self._devices.zeros(device, leaf.shape, leaf.dtype) if number or is_shape else leaf
                for number, device in self._devices.local.items()
            )

        return jax.tree.map(upload, tree)

    def blank_blocks(self) -> Blocks:
        """For warm-up; and a follower has no part in the tiers but to run their programs."""

        def wait(_: Move, block: Any) -> None:
            jax.block_until_ready(block)

        return Blocks(self._blank_block, wait, self._no_block, lambda *_: None, self.on_first_device)

    def _no_block(self, move: Move) -> Any:
        if move.cargo not in self._no_blocks:
            self._no_blocks[move.cargo] = self.on_first_device(shapes_of(move, self._cache, self._limits))
        return self._no_blocks[move.cargo]

    def _blank_block(self, move: Move) -> Any:
        devices, shapes = self._devices, shapes_of(move, self._cache, self._limits)
        return jax.tree.map(
            lambda like: devices.upload([np.zeros(like.shape, like.dtype)] * len(devices.local)), shapes
        )
