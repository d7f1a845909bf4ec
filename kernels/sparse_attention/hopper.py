"""Sparse attention for Hopper: the latent attention kernel, with each 64 of a token's chosen rows as a page."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import mosaic
from ..attended import Attended
from ..latent_attention import LatentHeads, LatentPages
from ..latent_attention.hopper import attend_to, rows_per_token
from ..mosaic import PLACES, WGMMA_ROWS, Interpret, Ref
from ..paged_attention.hopper_schedule import Tiles, Work, make_schedule
from ..pages import PAGE_SIZE
from . import AttendChosen


def sparse_attention(
    counts: jax.Array, heads: LatentHeads, *, interpret: Interpret = None, sms: int = mosaic.SMS
) -> AttendChosen:
    rows = rows_per_token(heads)
    schedule = _InTurn(counts, rows, sms) if heads.ways > 1 else make_schedule(list_choices(counts, rows), 1, sms)

    def attend(queries: jax.Array, pages: LatentPages, layer: jax.Array, chosen: jax.Array) -> Attended:
        if chosen.shape[1] % PAGE_SIZE:
            raise NotImplementedError(f"Hopper attention takes a multiple of 64 chosen tokens, not {chosen.shape[1]}.")
        over_choice = attend_to(_Choice(chosen), schedule, counts > 0, heads, "sparse_attention", interpret)
        return over_choice(queries, pages, layer)

    return attend


class _Choice(NamedTuple):
    chosen: Ref  # [tokens, top]

    def of_page(self, tile: Tiles, page: jax.Array) -> jax.Array:
        first = page * PAGE_SIZE
        places = plgpu.load(self.chosen.at[tile.slot, pl.ds(first, PAGE_SIZE)], layout=PLACES, optimized=False)
        is_chosen = plgpu.broadcasted_iota(jnp.int32, places.shape, 0, layout=PLACES) < tile.length - first
        return jnp.where(is_chosen, places, self.chosen[tile.slot, first])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _InTurn:
    """Blocks take whole tiles in turn. Choices that are dealt over devices are short, and change with each indexer."""

    counts: Ref  # [tokens]
    heads: int = field(metadata={"static": True})
    blocks: int = field(metadata={"static": True})

    def walk(self, handle: Callable[[Work], None]) -> None:
        per_token = pl.cdiv(self.heads, WGMMA_ROWS)

        def visit(place: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            unit, step = place
            token, index = mosaic.divide(unit, per_token)
            length, first_head = self.counts[token], index * WGMMA_ROWS
            rows, pages = jnp.minimum(self.heads - first_head, WGMMA_ROWS), lax.div(length + PAGE_SIZE - 1, PAGE_SIZE)
            tile = Tiles(token * self.heads + first_head, rows, length - 1 - token, length, token, pages)
            pl.when(pages > 0)(lambda: handle(Work(tile, jnp.int32(0), jnp.int32(0), pages, step)))
            return unit + self.blocks, step + pages

        units = self.counts.shape[0] * per_token
        lax.while_loop(lambda place: place[0] < units, visit, (mosaic.block_index(), jnp.int32(0)))


def list_choices(counts: jax.Array, heads: int) -> Tiles:
    """Each token is a sequence of its own, whose context is its choice."""
    per_token = pl.cdiv(heads, WGMMA_ROWS)
    (seeing,) = jnp.nonzero(counts, size=len(counts) + 1, fill_value=len(counts))  # tiles of no rows must come last
    rank, index = jnp.divmod(jnp.arange(len(counts) * per_token + 1), per_token)
    token, first_head = seeing[rank], index * WGMMA_ROWS
    length = jnp.pad(counts, (0, 1))[token]
    rows = jnp.where(length > 0, jnp.minimum(heads - first_head, WGMMA_ROWS), 0)
    return Tiles(token * heads + first_head, rows, length - 1 - token, length, token, -(-length // PAGE_SIZE))
