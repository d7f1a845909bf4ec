"""What the shared suite does not reach in Hopper's token selection."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Shape
from jax.experimental.pallas import mosaic_gpu as plgpu

from ascua.kernels import offline
from ascua.kernels.batch import Batch
from ascua.kernels.mosaic import SMS
from ascua.kernels.pages import PAGE_SIZE, Pages
from ascua.kernels.token_selection import IndexHeads
from ascua.kernels.token_selection.hopper import BLOCKS_PER_SM, token_selection
from ascua.kernels.token_selection.hopper_schedule import HEIGHTS, PAGE_COSTS, TILE_ROWS, make_schedule
from support.pools import context_places

GLM, HEADS = IndexHeads(32, 128, 2048), IndexHeads(32, 128, 256)  # each fills its segments; a round is 96 or 12 pages
FLASH = dataclasses.replace(GLM, pool=4)
TOKENS, SEQUENCES, PAGES = 3, 2, 112
LAYER = jnp.int32(0)


def make_batch(sequences, tokens, table):
    counts, lengths = np.array([*sequences, *[(0, 0)] * (len(table) - len(sequences))], np.int32).T
    starts = np.cumsum([0, *counts], dtype=np.int32)
    return Batch(*map(jnp.asarray, (starts, lengths, np.arange(len(table), dtype=np.int32), table)), tokens=tokens)


@jax.jit
def interpret(batch, *arguments):
    """On eight blocks, which is more than one level merges. Every case has the same shapes, so it compiles once."""
    races = plgpu.InterpretGPUParams(detect_races=True, on_race="raise")
    return token_selection(batch, HEADS, interpret=races, sms=4)(*arguments, LAYER)


def whole_numbers(sequences, distinct_keys):
    """Inputs on which float32 is exact. Tokens with the same key tie."""
    rng = np.random.default_rng(0)
    batch = make_batch(sequences, TOKENS, np.array([rng.permutation(PAGES) for _ in range(SEQUENCES)], np.int32))
    queries, weights = (rng.integers(-4, 5, shape).astype(np.float32) for shape in [(TOKENS, 32, 128), (TOKENS, 32)])
    keys = rng.choice(rng.integers(-4, 5, (distinct_keys, 128)), PAGES * PAGE_SIZE).astype(np.float32)
    return batch, queries, weights, keys


def choose(batch, queries, weights, keys):
    pages = Pages(jnp.asarray(keys, jnp.bfloat16).reshape(1, PAGES, PAGE_SIZE, -1), None)
    return np.asarray(interpret(batch, jnp.asarray(queries, jnp.bfloat16), weights, pages))


CASES = {  # (new tokens, context length) of each sequence; distinct keys
    "pieces of two rounds, merged in two levels": ([(1, 7150)], 20),
    "a tile in pieces, and negative scores among the best": ([(1, 300), (2, 600)], 5000),
    "a piece that early rows cannot see": ([(3, 322)], 3),
    "no rows": ([(0, 0)], 1),
}


@pytest.mark.parametrize("case", CASES)
def test_the_choice_is_exact(case):
    batch, queries, weights, keys = whole_numbers(*CASES[case])
    chosen, contexts = choose(batch, queries, weights, keys), list(context_places(batch))
    assert len(contexts) == sum(count for count, _ in CASES[case][0])
    for row, places in enumerate(contexts):
        scores = weights[row] @ np.maximum(queries[row] @ keys[places].T, 0)
        best = np.argsort(-scores, kind="stable")[: HEADS.top]
        assert sorted(chosen[row, : len(best)]) == sorted(places[best])


def test_scores_that_are_not_numbers_still_give_places_in_the_context():
    batch, queries, weights, keys = whole_numbers([(3, 300)], 100)
    weights[:3, 0] = np.nan, -np.nan, -np.inf
    for chosen, places in zip(choose(batch, queries, weights, keys), context_places(batch), strict=False):
        assert np.isin(places, chosen).sum() == HEADS.top


@pytest.mark.parametrize(
    "sequences",
    [[(1, 1)], [(1, 2**20)], [(1, 37 * i + 1) for i in range(256)], [(1, 90_000), (700, 5000), (3, 3), (9, 500_000)]],
)
def test_the_schedule_shares_the_pages_in_use_evenly(sequences):
    batch, blocks = make_batch(sequences, 1024, np.zeros((256, 1), np.int32)), SMS * BLOCKS_PER_SM
    schedule = jax.device_get(jax.jit(make_schedule, static_argnums=(1, 2))(batch, GLM, blocks))
    tiles, cut_tiles, cut_pages, piece, pieces = schedule
    assert tiles.rows.sum() == batch.query_starts[-1]

    overhead, page_costs = 17, np.take(PAGE_COSTS, np.searchsorted(HEIGHTS, tiles.rows))
    walked = np.cumsum([0, *((tiles.pages + overhead) * page_costs * (tiles.rows > 0))])
    shares = np.diff(walked[cut_tiles] + cut_pages * page_costs[cut_tiles])
    assert shares.sum() == walked[-1]
    assert 0 <= shares.min() <= shares.max() <= walked[-1] / blocks + 2 * (overhead + 1) * max(PAGE_COSTS)

    for block in np.flatnonzero(cut_pages):  # the merge finds a tile's pieces by counting blocks
        makers = np.flatnonzero((cut_tiles == cut_tiles[block]) & (cut_pages > 0))
        assert (piece[block], pieces[block]) == (block - makers[0] + 1, makers[-1] - makers[0] + 2)
        assert np.all(np.diff([*cut_pages[makers], tiles.pages[cut_tiles[block]]]) > 0)
    assert np.count_nonzero(pieces) == np.count_nonzero(cut_pages)


@pytest.mark.parametrize("queries", [1, 2, 5, 8, 16])
def test_a_few_queries_share_their_keys_and_are_spread_beside_a_prefill(queries):
    batch = make_batch([(queries, 2**20), (512, 512)], 1024, np.zeros((256, 1), np.int32))
    tiles, cut_tiles, *_ = jax.jit(make_schedule, static_argnums=(1, 2))(batch, GLM, SMS * BLOCKS_PER_SM)
    own = np.flatnonzero((tiles.slot == 0) & (tiles.rows > 0))
    assert len(own) == -(-queries // TILE_ROWS)
    assert np.isin(cut_tiles, own).mean() > 0.7


@pytest.mark.parametrize(
    ("change", "dtype", "kv_dtype", "reason"),
    [
        ({"queries": 64}, jnp.bfloat16, jnp.bfloat16, "32 heads of 128"),
        ({"top": 100}, jnp.bfloat16, jnp.bfloat16, "a multiple of 64"),
        ({"top": 4096}, jnp.bfloat16, jnp.bfloat16, "up to 2048"),
        ({"pool": 16}, jnp.bfloat16, jnp.bfloat16, "pools of 1 or 4"),
        ({}, jnp.float32, jnp.bfloat16, "bfloat16 queries"),
        ({}, jnp.bfloat16, jnp.float32, "FP8 pages"),
    ],
)
def test_what_it_cannot_take_is_refused_with_the_reason(change, dtype, kv_dtype, reason):
    heads = dataclasses.replace(GLM, **change)
    with pytest.raises(NotImplementedError, match=reason):
        jax.eval_shape(functools.partial(select, heads), *glm_arguments(1, kv_dtype, dtype))


def select(heads, batch, *arguments):
    return token_selection(batch, heads)(*arguments)


def glm_arguments(tokens, kv_dtype, dtype=jnp.bfloat16, heads=GLM):
    sequences = min(tokens, 256)
    indices = (Shape(shape, jnp.int32) for shape in [(sequences + 1,), (sequences,), (sequences,), (256, 2**14)])
    pages = jax.eval_shape(lambda: Pages.empty(21, 20_000, (128,), kv_dtype, heads.page_rows))
    return Batch(*indices, tokens), Shape((tokens, 32, 128), dtype), Shape((tokens, 32), "f"), pages, Shape((), "i")


@pytest.mark.optimised
@pytest.mark.exhaustive  # CI compiles the whole of GLM-5.2
@pytest.mark.skipif(bool(offline.missing_packages()), reason="compiling for Hopper needs the CUDA packages")
@pytest.mark.parametrize(("tokens", "kv_dtype"), [(1, jnp.bfloat16), (64, jnp.float8_e4m3fn), (8192, jnp.bfloat16)])
@pytest.mark.parametrize("heads", [GLM, FLASH], ids=["glm-5.2", "flash"])
def test_it_compiles_for_glm(heads, tokens, kv_dtype):
    report = offline.compile_for(functools.partial(select, heads), *glm_arguments(tokens, kv_dtype, heads=heads))
    assert len(report.kernels) == 2
    for kernel in report.kernels:
        assert (kernel.spilled_bytes, kernel.warnings) == (0, ())
        assert BLOCKS_PER_SM * (kernel.shared_bytes + 2048) <= 228 * 1024  # with barriers, and the driver's KiB
    assert report.temporary_bytes < 123 * 2**20  # scratch
    assert not re.findall(r" (while|conditional|sort)\(", report.program.as_text())
