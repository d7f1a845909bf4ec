"""Latent attention for Hopper, over a page table or over chosen rows. docs/hopper.md gives the design.

Each block walks its stretch of the schedule, 64 rows of queries at a time, with four warpgroups: the loader brings in
keys, the scorer turns them into weights, and two mixers each sum one half of the weighted latents.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import mosaic
from ..attended import Attended
from ..batch import Batch
from ..mosaic import WGMMA_ROWS, Index, Interpret, Ref, Ring
from ..paged_attention.hopper_merge import Results, as_attended, merge
from ..paged_attention.hopper_pages import check_types
from ..paged_attention.hopper_schedule import Schedule, Work, list_tiles, make_schedule
from ..paged_attention.hopper_softmax import MATRIX, PER_ROW, SCORES, Softmax, Sums, scale_rows
from ..pages import PAGE_SIZE
from . import AttendLatents, LatentHeads, LatentPages
from .hopper_pages import Loader, Operands, PageTable, Places, split_row

MIXERS, STAGES = 2, 2
ROW_ALIGNMENT = 8  # of a copy to or from an operand buffer
SCORER, LOADER = MIXERS, MIXERS + 1  # warpgroup indices
# For each thread; all start with 128. None has any to spare, so compile every case after any change to this kernel.
MIXER_REGISTERS, SCORER_REGISTERS, LOADER_REGISTERS = 168, 72, 104


def latent_attention(
    batch: Batch, heads: LatentHeads, *, interpret: Interpret = None, sms: int = mosaic.SMS
) -> AttendLatents:
    schedule = make_schedule(list_tiles(batch, rows_per_token(heads), WGMMA_ROWS), 1, sms)
    return attend_to(
        PageTable(batch.page_table), schedule, batch.positions() >= 0, heads, "latent_attention", interpret
    )


def rows_per_token(heads: LatentHeads) -> int:
    """Heads are padded, so that every tile starts where a copy can."""
    return pl.cdiv(heads.queries, ROW_ALIGNMENT) * ROW_ALIGNMENT


class Walk(Protocol):
    """Like a Schedule, but one that cuts no unit into pieces."""

    @property
    def blocks(self) -> int: ...

    def walk(self, handle: Callable[[Work], None]) -> None: ...


def attend_to(
    places: Places, schedule: Schedule | Walk, sees: jax.Array, heads: LatentHeads, name: str, interpret: Interpret
) -> AttendLatents:
    """The schedule's tiles have 64 rows, of `rows_per_token` for each token. Profiles show the kernel by `name`."""
    if heads.latent not in (128, 512) or heads.rotary not in (0, 64):
        raise NotImplementedError(
            "Hopper attention takes a latent of 128 or 512 with a rotary part of 64 or none, "
            f"not {heads.latent} with {heads.rotary}."
        )
    blocks = len(schedule.pieces) if isinstance(schedule, Schedule) else schedule.blocks

    def attend(queries: jax.Array, pages: LatentPages, layer: jax.Array) -> Attended:
        check_types(queries, pages.latents)
        tokens, group = len(queries), rows_per_token(heads)
        # Apart, since a model has them so: XLA then neither joins nor cuts them.
        parts = jnp.split(queries, [heads.latent], axis=-1) if heads.rotary else [queries]
        rows = [_as_rows(part, group) for part in parts]
        pool = jax.tree.map(lambda array: lax.collapse(array, 1, 3), pages)
        (results,) = mosaic.launch(
            lambda *refs: _Block(heads, interpret, *refs).run(),
            f"{name}_bf16" if pages.latents.scales is None else f"{name}_fp8",
            blocks,
            MIXERS + 2,
            out_type=[Results.allocate((1, len(rows[0]), heads.latent), WGMMA_ROWS, blocks)],
            scratch_types=[_Shared.allocate(heads)],
            interpret=interpret,
        )(rows, pool, jnp.reshape(layer, 1), places, schedule)
        whole = merge(results, schedule, interpret) if isinstance(schedule, Schedule) else results[:2]
        out, log_sums = (
            each[0, : tokens * group].reshape(tokens, group, *each.shape[2:])[:, : heads.queries] for each in whole
        )
        return as_attended(out, log_sums, sees)

    return attend


def _as_rows(queries: jax.Array, group: int) -> jax.Array:
    rows = lax.collapse(jnp.pad(queries, ((0, 0), (0, group - queries.shape[1]), (0, 0))), 0, 2)
    return jnp.pad(rows, ((0, max(WGMMA_ROWS - len(rows), 0)), (0, 0)))  # a copy may overhang, but not be larger


class _Shared(NamedTuple):
    keys: Operands  # [STAGES, ...]
    loaded: Ring
    queries: Operands  # a mixer's results leave through its half, as there is no other room
    asked: Ring  # of one stage, filled once for each unit; with one stage, steps may be skipped
    weights: Ref  # [64, PAGE_SIZE]
    decay: Ref  # [64]: of what was mixed before these weights
    weighed: Ring  # of one stage

    @classmethod
    def allocate(cls, heads: LatentHeads) -> "_Shared":
        def operand(*shape: int) -> Ref:
            return mosaic.operand_buffer(shape, jnp.bfloat16)

        def rotary(*rows: int) -> Ref | None:
            return operand(*rows, heads.rotary) if heads.rotary else None

        half, parts = heads.latent // MIXERS, MIXERS + bool(heads.rotary)
        return cls(
            Operands(operand(STAGES, MIXERS, PAGE_SIZE, half), rotary(STAGES, PAGE_SIZE)),
            Ring.allocate(STAGES, parts, MIXERS),
            Operands(operand(MIXERS, WGMMA_ROWS, half), rotary(WGMMA_ROWS)),
            Ring.allocate(1, parts, MIXERS),
            operand(*SCORES),
            plgpu.SMEM((WGMMA_ROWS,), jnp.float32),
            Ring.allocate(1, 1, MIXERS),
        )


@dataclass(frozen=True)
class _Block:
    heads: LatentHeads
    interpret: Interpret
    queries: list[Ref]  # [rows, latent], and then one that ends with the rotary part if there is that
    pool: LatentPages
    layer: Ref  # [1]
    places: Places
    schedule: Schedule | Walk
    results: Results
    shared: _Shared

    def run(self) -> None:
        def load() -> None:
            plgpu.set_max_registers(LOADER_REGISTERS, action="decrease")
            loader = Loader(self.pool, self.layer[0], self.places, self.shared.keys, self.shared.loaded, self.interpret)
            self.schedule.walk(loader.load)

        def score() -> None:
            plgpu.set_max_registers(SCORER_REGISTERS, action="decrease")
            self.schedule.walk(self.score)

        def mix() -> None:
            plgpu.set_max_registers(MIXER_REGISTERS, action="increase")
            self.schedule.walk(self.mix)
            plgpu.wait_smem_to_gmem(0)

        role = mosaic.warpgroup_index()
        lax.cond(role < MIXERS, mix, lambda: lax.cond(role == LOADER, load, score))

    def score(self, work: Work) -> None:
        shared = self.shared
        softmax = Softmax.of_rows(work.tile.first_row, work.tile, rows_per_token(self.heads), self.heads.scale)

        def weigh_page(page: jax.Array, sums: Sums) -> Sums:
            step = page + work.step_offset
            weights, decay, sums = softmax.weigh(page, self.multiply_keys(step), sums)
            # The last page normalises the result, so that the mixers need not hear of the totals.
            weights, decay = lax.cond(
                page == work.end_page - 1,
                lambda: (scale_rows(weights, 1 / sums.total), decay / sums.total),
                lambda: (weights, decay),
            )
            rounded = weights.astype(jnp.bfloat16)
            shared.weighed.claim(step)
            shared.weights[...] = rounded
            mosaic.store(shared.decay, decay, conflict_free=False)
            plgpu.commit_smem()
            shared.weighed.publish(step)
            return sums

        shared.asked.wait(work.first_step)
        sums = lax.fori_loop(work.first_page, work.end_page, weigh_page, Sums.empty())
        self.results.store_log_sums(work, sums.log(), 0, self.interpret)

    def multiply_keys(self, step: jax.Array) -> jax.Array:
        queries, keys, stage = self.shared.queries, self.shared.keys, self.shared.loaded.wait(step)

        def multiply(scores: Ref) -> jax.Array:
            if keys.rotary is not None:
                plgpu.wgmma(scores, queries.rotary, keys.rotary.at[stage].transpose((1, 0)))
            # In a fixed order, the queries' 32 descriptors would be kept in registers from page to page.
            for half in (stage, 1 - stage):
                plgpu.wgmma(scores, queries.halves.at[half], keys.halves.at[stage, half].transpose((1, 0)))
            return scores[...]

        return pl.run_scoped(multiply, plgpu.ACC(SCORES))

    def mix(self, work: Work) -> None:
        shared, mixer, half = self.shared, mosaic.warpgroup_index(), self.heads.latent // MIXERS

        def add_page(step: jax.Array, mixed: jax.Array) -> jax.Array:
            latents = shared.keys.halves.at[shared.loaded.wait(step), mixer]
            shared.weighed.wait(step)
            decay = plgpu.load(shared.decay, layout=PER_ROW, optimized=False)
            mixed = mosaic.multiply_add(scale_rows(mixed, decay), shared.weights, latents)
            shared.loaded.release(step)
            shared.weighed.release(step)
            return mixed

        pl.when(mixer == 0)(lambda: self.load_queries(work))
        mixed = lax.fori_loop(work.first_step, work.end_step, add_page, mosaic.full((WGMMA_ROWS, half), 0, MATRIX))
        self.store(work, mixed)
        shared.asked.release(work.first_step)

    def load_queries(self, work: Work) -> None:
        """Rows past the tile's end belong to other tokens. They touch no other row, and are not stored."""
        rows = mosaic.aligned(work.tile.first_row, WGMMA_ROWS, ROW_ALIGNMENT)
        latent, *rest = self.queries
        sources = split_row(latent.at[rows], *(part.at[rows, part.shape[1] - self.heads.rotary :] for part in rest))
        self.shared.asked.fill(work.first_step, list(zip(sources, self.shared.queries.parts(), strict=True)))

    def store(self, work: Work, mixed: jax.Array) -> None:
        """The last weights have shown that the scorer has done with the queries."""
        mixer, half = mosaic.warpgroup_index(), mixed.shape[1]
        staging = self.shared.queries.halves.at[mixer]
        for column in range(0, half, 64):  # one wide store would keep eight addresses in registers
            staging[:, column : column + 64] = mixed[:, column : column + 64].astype(jnp.bfloat16)

        def copy_out(target: Ref, first_row: Index) -> None:
            copy = staging, target.at[:, pl.ds(mixer * half, half)]
            mosaic.store_rows([copy], 0, first_row, work.tile.rows, ROW_ALIGNMENT)

        self.results.store(work, copy_out)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
