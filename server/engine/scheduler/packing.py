"""Turns the ranks' batches into the padded, read-only arrays of one step plan."""

import itertools
import struct
from collections.abc import Sequence

import numpy as np

from ..kv_cache.manager import Block, Save
from ..kv_cache.snapshots import Snapshot
from ..plan import SCORED_ROWS, SPILLED_WRITES, Encode, Limits, Move, StepPlan, Upload
from .batch import BatchBuilder

Numbers = Sequence[int] | np.ndarray  # unsigned, in 32 bits


def pack(
    batches: list[BatchBuilder], limits: Limits, least_tokens: int = 0, encodes: tuple[Encode, ...] = ()
) -> StepPlan:
    bucket = fit(max(least_tokens, *(batch.size for batch in batches)), [0, *limits.token_buckets])
    sizes, parts, spilled, rows = Upload._make(limits.upload_sizes(bucket)), [], [], 0
    for batch in batches:
        writes, kept = batch.writes + batch.cache.writes, sizes.writes if bucket else 0
        if batch.cache.tables:
            writes = np.concatenate([writes, *(table.ravel() for table in batch.cache.tables)]).astype(np.uint32)
        row_starts = [0, *itertools.accumulate(batch.rows)]
        parts += Upload(
            tokens=batch.tokens.tobytes().ljust(4 * bucket, b"\0"),
            token_starts=_padded(batch.token_starts, sizes.token_starts, len(batch.tokens)),
            row_starts=_padded(row_starts, sizes.row_starts, row_starts[-1]),
            chunk_ends=_padded(batch.chunk_ends, sizes.chunk_ends, 0),
            slots=_padded(batch.slots, sizes.slots, 0),
            stamps=_padded(batch.cache.stamps, sizes.stamps, limits.slots),
            writes=_padded(writes[:kept], sizes.writes, limits.slots),
        )
        spilled.append(writes[kept:])
        rows = max(rows, row_starts[-1])

    stages = [each for batch in batches for each in batch.stages]
    scored = [[number for item in batch.scored for number in item[:2]] for batch in batches]
    return StepPlan(
        bucket=bucket,
        upload=_joined(parts, len(batches), sum(sizes)),
        rows=fit(rows, [0, *limits.row_buckets]),
        adjust=any(each.adjust for each in stages),
        top_k=any(each.top_k for each in stages),
        nucleus=any(each.nucleus for each in stages),
        logprobs=any(each.logprobs for each in stages),
        is_masked=any(each.mask for each in stages),
        runs_head=any(batch.runs_head for batch in batches),
        spilled_writes=_blocks(spilled, SPILLED_WRITES, 3, limits.slots),
        histories=_histories(batches, limits),
        scored=_blocks(scored, SCORED_ROWS, 2, -1),
        imports=tuple(_move(block, limits) for batch in batches for block in batch.cache.imports),
        exports=tuple(_move(block, limits) for batch in batches for block in batch.cache.exports),
        saves=tuple(_save(each, rank, limits) for rank, batch in enumerate(batches) for each in batch.cache.saves),
        encodes=encodes,
    )


def fit(size: int, buckets: list[int]) -> int:
    return next(bucket for bucket in buckets if bucket >= size)


def _histories(batches: list[BatchBuilder], limits: Limits) -> tuple[np.ndarray, ...]:
    blocks = []
    for histories in itertools.zip_longest(*(batch.histories for batch in batches), fillvalue=limits.slots):
        blocks.append(block := np.empty((len(batches), 1 + limits.vocab), np.int32))
        for row, history in zip(block, histories, strict=True):
            row[:] = history
        block.flags.writeable = False
    return tuple(blocks)


def _move(block: Block, limits: Limits) -> Move:
    if block.snapshot:
        own = block.transfer
        return Move(
            own.key, block.rank, block.first, 0, "", _order(block.snapshot, block.rank, limits), own.is_tiered, True
        )
    stamps, size = block.stamps + [0] * (limits.block_pages - len(block.stamps)), limits.move_size
    order = [block.slot, block.first, block.count, *stamps, *block.tokens]
    upload = _joined(
        [_padded(order * (rank == block.rank), size, 0) for rank in range(limits.ranks)], limits.ranks, size
    )
    transfer = block.transfer
    return Move(transfer.key, block.rank, block.first, block.count, transfer.kv_dtype, upload, transfer.is_tiered)


def _save(save: Save, rank: int, limits: Limits) -> Move:
    if save.snapshot:
        return Move(save.key, rank, 0, 0, "", _order(save.snapshot, rank, limits), is_tiered=True, is_snapshot=True)
    size = limits.block_pages
    parts = [_padded(each if own == rank else [], size, -1) for own in range(limits.ranks) for each in save[1:3]]
    return Move(save.key, rank, 0, len(save.pages), "", _joined(parts, limits.ranks, 2, size), is_tiered=True)


def _order(snapshot: Snapshot, rank: int, limits: Limits) -> np.ndarray:
    return _joined([_padded(snapshot if own == rank else [], 3, -1) for own in range(limits.ranks)], limits.ranks, 3)


def _padded(values: Numbers, size: int, padding: int) -> bytes:
    """Lists go without NumPy, whose every call is slow when it comes once in a step."""
    assert len(values) <= size
    packed = values.tobytes() if isinstance(values, np.ndarray) else struct.pack(f"{len(values)}I", *values)
    return packed + struct.pack("i", padding) * (size - len(values))


def _joined(parts: list[bytes], *shape: int) -> np.ndarray:
    """Read-only, as bytes are."""
    return np.ndarray(shape, np.int32, b"".join(parts))


def _blocks(values_of_ranks: Sequence[Numbers], rows: int, width: int, padding: int) -> tuple[np.ndarray, ...]:
    """As many [ranks, rows, width] arrays as the rank with the most values needs."""
    size, ranks = rows * width, len(values_of_ranks)
    return tuple(
        _joined(
            [_padded(values[start : start + size], size, padding) for values in values_of_ranks], ranks, rows, width
        )
        for start in range(0, max(map(len, values_of_ranks)), size)
    )
