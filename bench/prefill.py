"""Counts the arithmetic of Kimi's prefill attention on one GPU of eight: `python -m ascua.bench.prefill`.

It walks the schedules that the Hopper kernels get, so whole tiles count. It needs no GPU, and measures no speed.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..kernels.batch import Batch
from ..kernels.deal import Deal
from ..kernels.mosaic import SMS, WGMMA_ROWS
from ..kernels.paged_attention.hopper_schedule import list_tiles
from ..kernels.pages import PAGE_SIZE
from ..kernels.prefill_attention import WINDOW_BYTES, ExpandedHeads
from ..kernels.prefill_attention.hopper import prefill_attention
from ..kernels.prefill_attention.hopper_plan import TILE, Sizes, make_plan
from ..kernels.samples import Sequences
from .plan.known import KIMI

SLOTS, GPUS = 256, 8  # of the replica; a server's defaults
MATMUL_ROWS = 128  # in the largest tile of the absorbed form's two matmuls

STEPS: dict[str, tuple[int, Sequences]] = {  # ranks, and one rank's sequences
    "`tp=8`, a prompt of 8k": (1, [(8192, 8192)]),
    "`tp=8`, a prompt of 8,128 beside 64 streams at 8k": (1, [(1, 8192)] * 64 + [(8128, 8128)]),
    "`tp=8`, the last 8k of 128k": (1, [(8192, 131_072)]),
    "`dp=8`, prompts of 1,024": (8, [(1024, 1024)]),
    "`dp=8`, prompts of 257": (8, [(257, 257)]),
    "`dp=8`, 1,024 halfway through 8k": (8, [(1024, 4608)]),
    "`dp=8`, the last 1,024 of 128k": (8, [(1024, 131_072)]),
    "`dp=8`, the last 300 of 128k": (8, [(300, 131_072)]),
    "`dp=8`, the last 100 of 128k, absorbed": (8, [(100, 131_072)]),
}


class Count(NamedTuple):
    """Multiply-adds in one layer."""

    attending: int  # issued for scores and weighted sums, in either form
    projecting: int  # issued for expanding keys, or for absorbing queries and results
    pairs: int  # for the pairs of a query and a key that it sees, as if expanded keys and values cost nothing
    least: int  # for each sequence's cheaper form, with its projections and no padding

    @property
    def issued(self) -> int:
        return self.attending + self.projecting


def count(ranks: int, sequences: Sequences) -> Count:
    heads = kimi_heads(GPUS // ranks)
    new, lengths = np.array([*sequences, *[(0, 0)] * (SLOTS // ranks - len(sequences))]).T
    table = jnp.zeros((1, KIMI["max_position_embeddings"] // PAGE_SIZE), jnp.int32)
    starts, slots = jnp.asarray(np.cumsum([0, *new])), jnp.zeros(len(new), jnp.int32)
    bucket = 1 << int(new.sum() - 1).bit_length()
    batch = Batch(starts, jnp.asarray(lengths), slots, table, bucket)
    tile_pages, expanded_pages, absorbed_tile_pages, absorbed_rows = map(int, _walk(batch, heads))

    pairs = new * (2 * lengths - new + 1) // 2
    expanded = pairs * heads.pair_cost + lengths * heads.expansion_cost
    absorbed = pairs * heads.absorbed_pair_cost + new * heads.expansion_cost
    per_key = tile_pages * TILE * heads.pair_cost + absorbed_tile_pages * WGMMA_ROWS * heads.absorbed_pair_cost
    projected = expanded_pages * PAGE_SIZE + absorbed_rows + -absorbed_rows % MATMUL_ROWS
    return Count(
        attending=per_key * PAGE_SIZE,
        projecting=heads.queries * projected * heads.expansion_cost,
        pairs=heads.queries * int(pairs.sum()) * heads.pair_cost,
        least=heads.queries * int(np.minimum(expanded, absorbed).sum()),
    )


def kimi_heads(tp: int) -> ExpandedHeads:
    latent, rotary, plain = KIMI["kv_lora_rank"], KIMI["qk_rope_head_dim"], KIMI["qk_nope_head_dim"]
    queries = KIMI["num_attention_heads"] // tp
    return ExpandedHeads(queries, latent, rotary, plain, KIMI["v_head_dim"], (plain + rotary) ** -0.5)


@functools.partial(jax.jit, static_argnums=1)
def _walk(batch: Batch, heads: ExpandedHeads) -> tuple[jax.Array, ...]:
    def absorbed_pages(batch: Batch) -> jax.Array:
        return list_tiles(batch, heads.queries, WGMMA_ROWS).pages.sum()

    if not (prefill := prefill_attention(batch, heads)):
        return jnp.int32(0), jnp.int32(0), absorbed_pages(batch), batch.query_starts[-1]
    sizes = Sizes.of(batch, heads, SMS, WINDOW_BYTES)
    plan, _ = make_plan(batch, prefill.rest.context_lengths != batch.context_lengths, sizes, Deal())

    def pages_of_round(start: jax.Array) -> tuple[jax.Array, jax.Array]:
        items = jnp.arange(sizes.tiles * sizes.heads * sizes.parts)
        pages = jax.vmap(lambda item: plan.work(item, start).pages)(items)
        return jnp.sum(pages * (items < plan.items_in(start))), plan.pairs_in(start) * 2

    attended, expanded = jax.vmap(pages_of_round)(jnp.arange(sizes.rounds) * sizes.window)
    return attended.sum(), expanded.sum(), absorbed_pages(prefill.rest), prefill.rows_left()[0]


def main() -> None:
    print("| Step | Issued / least | Attending / pairs | Issued / pairs | Least / pairs |\n|---|---|---|---|---|")
    for name, step in STEPS.items():
        each = count(*step)
        ratios = each.issued / each.least, *(part / each.pairs for part in (each.attending, each.issued, each.least))
        print(f"| {name} | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |")


if __name__ == "__main__":
    main()
