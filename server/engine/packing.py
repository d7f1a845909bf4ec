"""Turns the ranks' work into the padded, read-only arrays of one step plan."""

from collections.abc import Sequence

import numpy as np

from .plan import SCORED_ROWS, SPILLED_WRITES, Limits, Move, StepPlan
from .work import Block, Work


def pack(works: list[Work], limits: Limits) -> StepPlan:
    bucket = _fit(max(len(work.tokens) for work in works), [0, *limits.token_buckets])
    upload = np.zeros((len(works), sum(limits.upload_sizes(bucket))), np.int32)
    spilled = []
    for work, row in zip(works, upload, strict=True):
        view, writes = limits.unpack(row, bucket), [(*place, value) for place, value in work.writes.items()]
        _fill(view.tokens, work.tokens, 0)
        _fill(view.query_starts, work.query_starts, len(work.tokens))
        _fill(view.context_lengths, work.context_lengths, 0)
        _fill(view.slots, work.slots, 0)
        _fill(view.sampled, list(work.sampled), len(view.sampled))
        _fill(view.stamps, work.stamps, limits.slots)
        kept = len(view.writes) if bucket else 0
        _fill(view.writes, writes[:kept], limits.slots)
        spilled.append(writes[kept:])
    upload.flags.writeable = False

    requests = [sequence.request for work in works for sequence in work.sampled.values()]
    histories = _blocks([work.histories for work in works], 1, 1 + limits.vocab, limits.slots)
    rows = _fit(max(len(work.sampled) for work in works), limits.row_buckets) if requests else 0
    return StepPlan(
        bucket=bucket,
        upload=upload,
        rows=rows,
        adjust=any(request.is_penalised or request.logit_bias or request.min_tokens for request in requests),
        truncate=any(request.is_truncated for request in requests),
        logprobs=any(request.logprobs is not None for request in requests),
        spilled_writes=_blocks(spilled, SPILLED_WRITES, 3, limits.slots),
        histories=tuple(block[:, 0] for block in histories),
        scored=_blocks([[item[:2] for item in work.scored] for work in works], SCORED_ROWS, 2, -1),
        masks=_masks(works, rows, limits) if any(work.masks for work in works) else None,
        imports=tuple(_move(block, limits) for work in works for block in work.imports),
        exports=tuple(_move(block, limits) for work in works for block in work.exports),
    )


def _masks(works: list[Work], rows: int, limits: Limits) -> np.ndarray:
    masks = np.full((len(works), rows, limits.mask_words), -1, np.int32)
    for own, work in zip(masks, works, strict=True):
        for row, mask in work.masks.items():
            own[row] = np.frombuffer(mask, "<i4")
    masks.flags.writeable = False
    return masks


def _move(block: Block, limits: Limits) -> Move:
    upload = np.zeros((limits.ranks, 3 + limits.block_pages), np.int32)
    _fill(upload[block.rank], [block.slot, block.first, block.count, *block.stamps], 0)
    upload.flags.writeable = False
    return Move(block.transfer.key, block.rank, block.first, block.count, block.transfer.kv_dtype, upload)


def _fit(size: int, buckets: list[int]) -> int:
    return next(bucket for bucket in buckets if bucket >= size)


def _fill(array: np.ndarray, values: Sequence, padding: int) -> None:
    if values:
        array[: len(values)] = np.array(values, np.int64)  # tags wrap around
    array[len(values) :] = padding


def _blocks(items_of_ranks: list[list], size: int, width: int, padding: int) -> tuple[np.ndarray, ...]:
    """As many [ranks, size, width] arrays as the rank with the most items needs."""
    blocks = []
    for start in range(0, max(map(len, items_of_ranks)), size):
        block = np.empty((len(items_of_ranks), size, width), np.int32)
        for array, items in zip(block, items_of_ranks, strict=True):
            _fill(array, items[start : start + size], padding)
        block.flags.writeable = False
        blocks.append(block)
    return tuple(blocks)
