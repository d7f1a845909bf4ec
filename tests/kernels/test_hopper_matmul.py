"""What the shared suites do not reach in the Hopper matmul, under the interpreter, against the reference."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from ascua.kernels import hopper, reference
from ascua.kernels.grouped_matmul import Groups
from ascua.kernels.grouped_matmul.activation import SWIGLU
from ascua.kernels.grouped_matmul.hopper_plan import Tiles, choose_tiles, resident_clusters
from ascua.kernels.grouped_matmul.hopper_results import Results
from ascua.kernels.grouped_matmul.hopper_visits import list_visits
from ascua.kernels.samples import random_weights, rows_exact_in_fp8
from ascua.kernels.weights import Weights

KERNELS, REFERENCE = hopper.kernels(interpret=True), reference.kernels()
LAYER = jnp.int32(1)


def assert_close(got, want, rows):
    got, want = (np.asarray(array, np.float32)[:rows] for array in (got, want))
    assert np.all(np.linalg.norm(got - want, axis=-1) < 0.01 * np.linalg.norm(want, axis=-1))


def multiply(format, sizes, n, k, tiles, form=""):
    rng, m, gated = np.random.default_rng(0), sum(sizes) + 2, SWIGLU if "gated" in form else None
    weights, groups = random_weights(rng, (2, len(sizes), n, k), format), Groups(jnp.asarray(sizes))
    rows = jnp.asarray(rng.normal(size=(m, k)), jnp.bfloat16).at[sum(sizes) :].set(jnp.nan)
    if "gathered" in form:  # a padding row's source may be anything
        groups = groups._replace(sources=jnp.asarray([*rng.integers(9, size=sum(sizes)), 2**30, -5]))
        rows = rows[:9]
    kernels = hopper.kernels(interpret=True)  # new ones, which are traced anew
    got = kernels.grouped_matmul(rows, KERNELS.arrange(weights), LAYER, groups, jnp.bfloat16, gated=gated, tiles=tiles)
    assert_close(got, REFERENCE.grouped_matmul(rows, weights, LAYER, groups, jnp.float32, gated=gated), sum(sizes))


MATMULS = {  # format, group sizes, N, K, Tiles(rows, outputs, depth, stages, blocks, splits, split_visits)
    "more visits than one band": ("plain", [3, 0, 141, 6], 80, 96, Tiles(8, 64, 32, 2, 2)),
    "uneven splits, in turns": ("int4", [7, 11], 128, 1280, Tiles(16, 64, 256, 2, 3, 3, 3)),
    "too many visits to split": ("plain", [7, 31], 64, 128, Tiles(16, 64, 64, 2, 2, 2, 2)),
    "a split within a scale block": ("fp8", [35], 144, 192, Tiles(32, 128, 64, 2, 4, 2), "gathered"),
    "results staged in parts, and short tiles": (
        "int4",
        [70, 9, 170],
        64,
        256,
        Tiles(128, 64, 128, 3, 2, 1, None, (32, 64)),
    ),
    "four consumers": ("fp8", [1, 70], 288, 256, Tiles(64, 256, 128, 2, 1), "gated gathered"),
    "a gate split over a cluster": (
        "int4",
        [3, 0, 20],
        144,
        512,
        Tiles(32, 128, 256, 2, 2, 2, 2, (16,)),
        "gated gathered",
    ),
    "gains of a gate that ends within a tile": ("nvfp4", [3, 9], 160, 256, Tiles(16, 128, 128, 2, 2, 2), "gated"),
    "one row of scales in a stage": ("mxfp4", [3, 9], 96, 96, Tiles(16, 128, 32, 2, 1), "gated gathered"),
    "a gate whose scales no copy can start at": ("mxfp4", [5], 48, 32, None, "gated"),
    "a gate that is not split after all": ("plain", [3, 20], 32, 128, Tiles(16, 128, 64, 2, 2, 2, 1), "gated"),
}


@pytest.mark.parametrize("case", MATMULS)
def test_matmul_tiles(case):
    multiply(*MATMULS[case])


@pytest.mark.parametrize(("width", "n", "k"), [(192, 128, 128), (48, 32, 32)])
def test_by_head_reads_the_start_of_each_head(width, n, k):
    rng, count = np.random.default_rng(0), jnp.asarray([5])
    weights = random_weights(rng, (2, 3, n, k), "plain")
    rows = jnp.asarray(rng.normal(size=(7, 3, width)), jnp.bfloat16).at[..., k:].set(jnp.nan)
    want = np.einsum("tgk,gnk->tgn", np.float32(rows[..., :k]), np.float32(weights.values[1]))
    assert_close(KERNELS.grouped_matmul(rows, KERNELS.arrange(weights), LAYER, count, jnp.bfloat16), want, 5)


@pytest.mark.parametrize(
    ("experts", "n", "k"), [(384, 512, 7168), (192, 1024, 7168), (256, 512, 6144), (384, 7168, 256)]
)
@pytest.mark.parametrize("skew", [0, 0.5])
def test_a_long_prefill_multiplies_few_more_rows_than_it_has(experts, n, k, skew):
    rng, m, share = np.random.default_rng(0), 8192 * 8, 0.5 if experts == 192 else 1
    popularity = np.exp(skew * rng.normal(size=experts))
    sizes = rng.multinomial(int(m * share), popularity / popularity.sum())
    tiles = choose_tiles(m, k, Weights.abstract((1, experts, n, k), "int4"), 132, gated=k > n)
    (count,), table = list_visits(jnp.asarray(sizes), m, tiles.rows)
    _, first, _, end = np.asarray(table)[:, :count]
    multiplied = np.asarray(tiles.heights)[np.searchsorted(tiles.heights, end - first)]
    assert multiplied.sum() <= 1.2 * sizes.sum()


@pytest.mark.parametrize("sms", [3, 114, 132])
def test_all_blocks_of_a_launch_fit_at_once(sms):
    rng = np.random.default_rng(0)
    for _ in range(40):
        m, groups, n, k = rng.choice([1, 8, 200, 9000]), rng.choice([1, 48]), *32 * rng.integers(1, 200, 2)
        weights, gated = Weights.abstract((1, int(groups), int(n), int(k)), "int4"), bool(rng.integers(2))
        tiles = choose_tiles(int(m), int(k), weights, sms, gated=gated)
        assert tiles.blocks % tiles.splits == 0 and 0 < tiles.blocks // tiles.splits <= resident_clusters(
            tiles.splits, sms
        )
        assert tiles.splits <= k // tiles.depth and tiles.stages >= 2 and tiles.consumers % (1 + gated) == 0


def test_fp8_rows_lose_only_their_rounding():
    rng, sizes = np.random.default_rng(0), jnp.asarray([5, 0, 140])
    weights, tiles = (
        random_weights(rng, (2, 3, 144, 384), "fp8"),
        Tiles(128, 128, 128, 2, 2, short_rows=(32,), has_fp8_rows=True),
    )
    run = jax.jit(functools.partial(KERNELS.grouped_matmul, out_dtype=jnp.bfloat16, tiles=tiles))

    def both(rows):
        rows = rows.at[145:].set(jnp.nan)
        want = REFERENCE.grouped_matmul(rows, weights, LAYER, sizes, jnp.float32)
        return np.asarray(run(rows, KERNELS.arrange(weights), LAYER, sizes), np.float32)[:145], np.asarray(want)[:145]

    assert_close(*both(rows_exact_in_fp8(rng, 147, 384)), 145)
    got, want = both(jnp.asarray(rng.normal(size=(147, 384)) * 10.0 ** rng.integers(-3, 4, (147, 1)), jnp.bfloat16))
    errors = np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)
    assert errors.min() > 0.015 and errors.max() < 2**-4  # e4m3 has three bits after the point


def test_only_fp8_weights_with_many_rows_get_fp8_rows():
    def has_fp8_rows(m, groups, storage, k=6144):
        return choose_tiles(m, k, Weights.abstract((1, groups, 512, k), storage), 132).has_fp8_rows

    assert has_fp8_rows(8192 * 8, 256, "fp8") and has_fp8_rows(8192, 1, "fp8")
    assert not any([has_fp8_rows(256 * 8, 32, "fp8"), has_fp8_rows(256, 1, "fp8"), has_fp8_rows(8192, 1, "int4")])
    assert not has_fp8_rows(8192, 1, "fp8", k=192)


@pytest.mark.parametrize("format", ["fp8", "int4", "mxfp4"])
def test_arranged_weights_still_split_along_n_and_k(format):
    def last_quarter(weights):
        return jax.tree.map(lambda array: array[..., array.shape[2] // 2 :, array.shape[3] // 2 :], weights)

    weights = random_weights(np.random.default_rng(0), (1, 2, 256, 256), format)
    got, want = last_quarter(KERNELS.arrange(weights)), KERNELS.arrange(last_quarter(weights))
    assert jax.tree.all(jax.tree.map(np.array_equal, got, want))


@pytest.mark.parametrize("rows", [8, 16, 128])
def test_visits_cover_each_row_once(rows):
    rng, m = np.random.default_rng(0), 300
    for sizes in [[1] * 40, [7] + [2] * 39, *rng.multinomial(m, rng.dirichlet([0.3] * 40, 30))]:
        (count,), visits = jax.jit(list_visits, static_argnums=(1, 2))(jnp.asarray(sizes), m, rows)
        groups, first, start, end = np.asarray(visits)[:, :count]
        assert np.all((first % 8 == 0) & (first <= start) & (start < end) & (end <= first + rows))
        assert np.array_equal([*start, sum(sizes)], [0, *end])
        assert np.array_equal(np.repeat(groups, end - start), np.repeat(np.arange(40), sizes))


def test_a_race_fails_the_kernel(monkeypatch):
    case = "int4", [1], 16, 64, Tiles(8, 64, 32, 1, 1)
    with monkeypatch.context() as patch, pytest.raises(Exception, match="RACE DETECTED"):
        patch.setattr(plgpu, "commit_smem", lambda: None)  # so nothing orders a stage's loads before its refill
        multiply(*case)
    multiply(*case)


def test_parts_read_without_meeting_are_a_race(monkeypatch):
    monkeypatch.setattr(Results, "meet_cluster", lambda *_: None)
    with pytest.raises(Exception, match="RACE DETECTED"):
        multiply("plain", [1], 16, 64, Tiles(8, 64, 32, 2, 2, 2))


def test_what_the_kernels_cannot_take_is_refused_with_the_reason():
    rng = np.random.default_rng(0)
    with pytest.raises(NotImplementedError, match="bfloat16 rows"):
        KERNELS.grouped_matmul(
            jnp.ones((1, 32)), random_weights(rng, (1, 1, 16, 32), "plain"), 0, jnp.ones(1, int), "f"
        )
    with pytest.raises(ValueError, match="arranged"):
        rows, weights = jnp.ones((1, 32), jnp.bfloat16), random_weights(rng, (1, 1, 16, 32), "int4")
        KERNELS.grouped_matmul(rows, weights, 0, jnp.ones(1, int), "f")


ON_ONE_CORE = """
import jax.numpy as jnp, numpy as np
from ascua.kernels import hopper, interpreter, samples

interpreter.reserve_threads()
kernels = hopper.kernels(interpret=True)
weights = kernels.arrange(samples.random_weights(np.random.default_rng(0), (1, 4, 256, 384), "plain"))
rows, sizes = jnp.zeros((200, 384), jnp.bfloat16), jnp.array([70, 0, 1, 129])
print(kernels.grouped_matmul(rows, weights, 0, sizes, jnp.bfloat16).max())
"""


@pytest.mark.slow
def test_warpgroups_that_wait_leave_threads_for_the_others():
    """Without more threads, this one hangs."""
    variables = os.environ | {"PJRT_NPROC": "1"}
    assert float(subprocess.check_output([sys.executable, "-P", "-c", ON_ONE_CORE], env=variables, timeout=300)) == 0
