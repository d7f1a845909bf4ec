"""What each Hopper kernel takes of a GPU while decoding, as a table for docs/: `python -m ascua.bench.resources`.

It compiles the cases of `ascua check` for an absent H100, and works out their traffic from their real schedules.
"""

import functools
import math
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..kernels import hopper, offline
from ..kernels.latent_attention import hopper as latent
from ..kernels.mosaic import SMS, WGMMA_ROWS
from ..kernels.paged_attention import hopper as paged
from ..kernels.paged_attention.hopper_merge import BLOCKS_PER_SM, patch_shape
from ..kernels.paged_attention.hopper_schedule import list_tiles, make_schedule
from ..kernels.pages import PAGE_SIZE
from ..kernels.sparse_attention.hopper import list_choices
from ..kernels.token_selection import hopper_schedule as selection
from ..kernels.token_selection.hopper import BLOCKS_PER_SM as SELECTING_BLOCKS_PER_SM
from ..kernels.token_selection.hopper_merge import FAN_IN
from ..kernels.token_selection.hopper_scores import Buffers
from .check.attention import LatentAttention, PagedAttention, Sample, SparseAttention, TokenSelection, token_bytes
from .check.cases import KV_DTYPES, attention, dense, experts, pooled_selection
from .check.kernel import KernelCase
from .check.matmul import Matmul
from .check.problem import bytes_of

STREAMS = 1, 64
HEADINGS = "Case", "Kernel", "Registers", "Spills", "Shared bytes", "Stages", "Blocks", "With work", "MB read", "Least"


class Launch(NamedTuple):
    stages: int | None
    blocks: int
    busy: int | np.integer
    read_bytes: int | np.integer  # that it asks for, from L2 or from memory


def cases() -> Iterator[KernelCase]:
    kinds = [
        *(functools.partial(experts, "kimi", matrix, "int4", mesh="ep=8") for matrix in ("gate+up", "down")),
        *(functools.partial(experts, "glm-5.2", matrix, "int4", mesh="tp=8") for matrix in ("gate+up", "down")),
        functools.partial(experts, "glm-5.2", "gate+up", "fp8", mesh="tp=8"),
        functools.partial(experts, "k3", "gate+up", "mxfp4", mesh="ep=16"),
        functools.partial(experts, "flash", "gate+up", "nvfp4", mesh="tp=4"),
        functools.partial(dense, "kimi", "plain"),
        *(
            functools.partial(attention, kind, kv_dtype)
            for kind in ("latent", "sparse", "selection", "paged")
            for kv_dtype in KV_DTYPES
        ),
        functools.partial(pooled_selection, "fp8"),
    ]
    return (kind(streams) for kind in kinds for streams in STREAMS)


def rows_of(case: KernelCase) -> list[tuple[object, ...]]:
    """One for the case's kernel, and one for its merge if it has one."""
    problem, kernels, sample = case.problem, hopper.kernels(), case.problem.sample()
    shapes, layer = jax.eval_shape(lambda each: (each, problem.layer(kernels, each)), sample)
    report = offline.compile_for(
        lambda inputs, *rest: problem.bind(kernels, inputs)(inputs, *rest),
        *(shapes, layer, jax.ShapeDtypeStruct((), jnp.int32)),
    )
    launches = launches_of(problem, sample, layer)
    least = f"{problem.demand(layer, SMS).read_bytes / 1e6:.1f}"
    rows = []
    for use, launch in zip(sorted(report.kernels, key=lambda use: "merge" in use.name), launches, strict=True):
        is_merge = "merge" in use.name
        name = "merge" if is_merge else "".join(re.findall(r"\d+x\d+x\d+", use.name)) or "main"
        resources = use.registers, use.spilled_bytes, f"{use.shared_bytes:,}"
        work = launch.stages or "", launch.blocks, launch.busy, f"{launch.read_bytes / 1e6:.1f}"
        rows.append(("", name, *resources, *work, "") if is_merge else (case.name, name, *resources, *work, least))
    return rows


def launches_of(problem: Any, sample: Any, layer: Any) -> list[Launch]:
    if isinstance(problem, Matmul):
        return [_matmul(problem, layer)]
    return (
        _selection(problem, sample, layer)
        if isinstance(problem, TokenSelection)
        else _attention(problem, sample, layer)
    )


def _matmul(problem: Matmul, layer: Any) -> Launch:
    """Every item reads its weights and its tile of rows, and each part of a sum is read back once."""
    tiles = problem.tiles(layer, SMS)
    _, first, _, end = problem.visits(tiles)
    rows = np.asarray(tiles.heights)[np.searchsorted(tiles.heights, end - first)].sum()
    splits, columns = problem.splits(tiles), math.ceil(problem.n / tiles.outputs)
    parts = 4 * splits * rows * problem.n if splits > 1 or problem.gated else 0
    read = len(first) * bytes_of(layer) // problem.groups + 2 * rows * problem.k * columns + parts
    return Launch(tiles.stages, tiles.blocks, min(tiles.blocks, len(first) * columns * splits), read)


def _attention(problem: PagedAttention | LatentAttention, sample: Sample, layer: Any) -> list[Launch]:
    """Every unit, or piece of one, reads 64 rows of queries. The merge reads every piece."""
    if isinstance(problem, PagedAttention):
        kv_heads, width, tile_rows = problem.heads.kv, problem.heads.dim, paged.TILE_ROWS
        tiles = list_tiles(sample.batch, problem.heads.queries // kv_heads, tile_rows)
        stages = paged.stages_for(layer)[0].shape[0]  # where pages land
    else:
        kv_heads, width, tile_rows, stages = 1, problem.heads.latent, WGMMA_ROWS, latent.STAGES
        group, is_sparse = latent.rows_per_token(problem.heads), isinstance(problem, SparseAttention)
        tiles = list_choices(sample.more[1], group) if is_sparse else list_tiles(sample.batch, group, tile_rows)
    schedule = jax.device_get(make_schedule(tiles, kv_heads, SMS))
    works = kv_heads * np.count_nonzero(schedule.tiles.rows) + np.count_nonzero(schedule.pages)
    pages = schedule.steps.sum() * PAGE_SIZE * token_bytes(layer) // kv_heads
    main = Launch(
        stages, SMS, np.count_nonzero(schedule.steps), pages + works * 2 * WGMMA_ROWS * problem.query_shape[1]
    )

    height, columns = patch_shape(width)
    down, across, blocks = tile_rows // height, width // columns, SMS * BLOCKS_PER_SM
    bands = math.ceil(schedule.tiles.rows.max() / height)
    patches = np.flatnonzero(schedule.pieces)[:, None] * down * across + np.arange(bands * across)
    return [
        main,
        Launch(None, blocks, len(np.unique(patches % blocks)), schedule.pieces.sum() * bands * height * width * 2),
    ]


def _selection(problem: TokenSelection, sample: Sample, layer: Any) -> list[Launch]:
    """Scores and places pass through a block's scratch, and the merge reads every piece's best."""
    blocks, top = SMS * SELECTING_BLOCKS_PER_SM, problem.heads.top_keys
    schedule = jax.device_get(selection.make_schedule(sample.batch, problem.heads, blocks))
    busy = np.count_nonzero(np.diff(schedule.cut_tiles) | np.diff(schedule.cut_pages))
    works = np.count_nonzero(schedule.tiles.rows) + np.count_nonzero(schedule.piece)
    keys = schedule.tiles.pages.sum() * PAGE_SIZE * (token_bytes(layer) * problem.heads.pool + 8)
    queries = works * selection.TILE_ROWS * 2 * math.prod(problem.query_shape)
    mergers = np.count_nonzero(schedule.piece % FAN_IN == 1)  # at the first level, with one row to a tile
    main = Launch(Buffers.allocate(layer).keys.shape[0], blocks, busy, keys + queries + works * top * 8)
    return [main, Launch(None, blocks, mergers, (np.count_nonzero(schedule.piece) + mergers) * top * 8)]


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    if missing := offline.missing_packages():
        sys.exit(f"This needs {' and '.join(missing)}, which the test extra installs.")
    print("|", " | ".join(HEADINGS), "|\n" + "|---" * len(HEADINGS) + "|")
    for case in cases():
        for row in rows_of(case):
            print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    main()
