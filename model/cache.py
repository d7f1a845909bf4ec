"""What a model keeps for each token. The pool, the planner and transfers all take their shapes from here."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
from jax.typing import DTypeLike

from ..kernels.latent_attention import LatentPages
from ..kernels.paged_attention import Heads
from ..kernels.pages import Pages
from ..sharding.layout import Layout, Shard
from .config import Config, GroupedQuery
from .step import Pool, attention_heads, index_heads, kv_heads, query_heads


class Part(NamedTuple):
    """A row for each token, in some of the layers."""

    layers: int
    row: tuple[int, ...]  # on one device
    ways: int = 1  # devices to which its pages are dealt


@dataclass(frozen=True)
class CacheSpec:
    parts: dict[str, Part]
    dtype: DTypeLike
    heads: Shard | None  # how a rank's devices share a row; None if each has all of it
    copies: int  # the devices that hold each value
    draft: "CacheSpec | None" = None  # a draft head's. Its row for a token depends on the next token too

    @staticmethod
    def of(config: Config, layout: Layout, dtype: DTypeLike) -> "CacheSpec":
        heads, layers, shape = attention_heads(config, layout), len(config.layers), config.attention
        draft = config.head and CacheSpec.of(config.head.config, layout, dtype)
        if isinstance(heads, Heads):
            assert isinstance(shape, GroupedQuery)
            shard = kv_heads(shape, layout)
            copies = layout.mesh.tp // query_heads(config, layout).split.ways * shard.copies
            return CacheSpec({"kv": Part(layers, heads.cached_row)}, dtype, shard, copies, draft)
        ways = heads.ways
        parts = {"latent": Part(layers, (heads.latent,), ways), "rotary": Part(layers, (heads.rotary,), ways)}
        if indexer := index_heads(config):  # whole on every device, so that one of them can make a row's whole choice
            parts["index_keys"] = Part(sum(kind.has_indexer for kind in config.layers), (indexer.dim,))
        return CacheSpec(parts, dtype, None, layout.mesh.tp // ways, draft)

    def empty(self, pages: int) -> Pool:
        """One device's share of a pool."""
        made = {
            name: Pages.empty(layers, pages // ways, row, self.dtype)
            for name, (layers, row, ways) in self.parts.items()
        }
        kv = made.get("kv") or LatentPages(made["latent"], made["rotary"])
        return Pool(kv, made.get("index_keys"), self.draft and self.draft.empty(pages))

    def share(self, pages: int) -> Pool:
        """The same, as shapes."""
        return jax.eval_shape(lambda: self.empty(pages))

    def shapes(self, pages: int) -> Pool:
        """Of a block outside the pool, which has all of its pages."""
        return self._undealt().share(pages)

    def _undealt(self) -> "CacheSpec":
        parts = {name: part._replace(ways=1) for name, part in self.parts.items()}
        return replace(self, parts=parts, draft=self.draft and self.draft._undealt())
