"""Where patches lie in their image. They are numbered token by token, and row by row within a token."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ...kernels.rotation import Rotation
from ..layers.parameters import Table
from .config import Positions, Vision

THETA = 10_000
CUBIC = -0.75  # torch's coefficient. jax.image's is another


class Places(NamedTuple):
    rows: jax.Array  # [patches]
    columns: jax.Array
    height: jax.Array  # of the image, in patches
    width: jax.Array

    @staticmethod
    def of(numbers: jax.Array, height: jax.Array, width: jax.Array, merge: int) -> "Places":
        token, within = jnp.divmod(numbers, merge**2)
        row, column = jnp.divmod(token, width // merge)
        return Places(row * merge + within // merge, column * merge + within % merge, height, width)

    def rotation(self, vision: Vision) -> Rotation:
        frequencies = THETA ** (-jnp.arange(0, vision.dim, 4) / vision.dim)
        down, across = self.rows[:, None] * frequencies, self.columns[:, None] * frequencies
        is_interleaved = vision.rope == "interleaved"
        angles = jnp.stack([across, down], -1).reshape(len(down), -1) if is_interleaved else jnp.hstack([down, across])
        return Rotation(jnp.cos(angles), jnp.sin(angles), is_interleaved)

    def look_up(self, table: Table, shape: Positions) -> jax.Array:
        """As torch's `interpolate` would stretch the whole table."""
        rows, down = _taps(self.rows, self.height, shape.rows, shape.is_bicubic)
        columns, across = _taps(self.columns, self.width, shape.columns, shape.is_bicubic)
        entries = table[0, rows[:, :, None] * shape.columns + columns[:, None]]
        return jnp.sum(entries * (down[:, :, None] * across[:, None])[..., None], axis=(1, 2))


def _taps(places: jax.Array, size: jax.Array, entries: int, is_bicubic: bool) -> tuple[jax.Array, jax.Array]:
    """Along one axis: the entries around each place, and their weights."""
    centres = (places[:, None] + 0.5) * (entries / size) - 0.5
    near = jnp.floor(centres) + (jnp.arange(-1, 3) if is_bicubic else jnp.arange(2))
    gap = jnp.abs(near - centres)
    cubic = jnp.where(gap <= 1, ((CUBIC + 2) * gap - CUBIC - 3) * gap**2 + 1, CUBIC * (gap - 1) * (gap - 2) ** 2)
    return jnp.clip(near.astype(jnp.int32), 0, entries - 1), cubic if is_bicubic else 1 - gap
