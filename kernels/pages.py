"""The paged KV cache."""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from . import fp8

PAGE_SIZE = 64  # tokens; one wgmma tile of keys


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pages:
    """A row of [..., dim] for each token and layer. Unused positions hold what the last owner left, NaN included.

    Where tokens share a row, as with pooled index keys, a page has fewer than PAGE_SIZE rows.
    """

    values: jax.Array  # [layers, pages, ..., page_rows, dim]; uint8 holds e4m3 bits
    # FP8 only: [layers, pages, ..., page_rows]. In float32 they would cost 64-wide heads a 17th of the pool.
    scales: jax.Array | None

    @classmethod
    def empty(cls, layers: int, pages: int, row: tuple[int, ...], dtype: DTypeLike, page_rows: int = PAGE_SIZE) -> Self:
        shape, dim = (layers, pages, *row[:-1], page_rows), row[-1]
        if dtype == jnp.float8_e4m3fn:
            return cls(jnp.zeros((*shape, dim), jnp.uint8), jnp.zeros(shape, jnp.bfloat16))
        return cls(jnp.zeros((*shape, dim), dtype), None)

    @property
    def page_rows(self) -> int:
        return self.values.shape[-2]

    def write(
        self,
        layer: jax.Array | int,
        pages: jax.Array,
        offsets: jax.Array,
        rows: jax.Array,
        stretches: jax.Array | float = 1,
    ) -> "Pages":
        """Stores rows [T, ..., dim] at pages[t], offsets[t]. A row whose page is past the pool is dropped.

        FP8 scales are multiplied by `stretches` [T, ...].
        """
        where = (layer, pages, *[slice(None)] * (rows.ndim - 2), offsets)
        if self.scales is None:
            return Pages(self.values.at[where].set(rows.astype(self.values.dtype), mode="drop"), None)
        codes, scales = fp8.quantise(rows.astype(jnp.float32), stretches)
        return Pages(
            self.values.at[where].set(codes, mode="drop"),
            self.scales.at[where].set(scales.astype(self.scales.dtype), mode="drop"),
        )

    def converted(self, dtype: DTypeLike) -> "Pages":
        """All of it, so this is for a few pages."""
        if dtype == jnp.float8_e4m3fn:
            codes, scales = (self.values, self.scales) if self.scales is not None else fp8.quantise(self._read())
            return Pages(codes, scales.astype(jnp.bfloat16))
        return Pages(self._read().astype(dtype), None)

    def read(self, layer: jax.Array | int, pages: jax.Array) -> jax.Array:
        """Whole pages in float32: [len(pages), ..., page_rows, dim]."""
        return self._read(layer, pages)

    def read_rows(self, layer: jax.Array | int, places: jax.Array) -> jax.Array:
        """Rows of [dim] in float32, from places (page * page_rows + offset) in any shape."""
        return self._read(layer, *jnp.divmod(places, self.page_rows))

    def _read(self, *where: jax.Array | int) -> jax.Array:
        if self.scales is None:
            return self.values[where].astype(jnp.float32)
        return fp8.decode(self.values[where]) * self.scales[where].astype(jnp.float32)[..., None]
