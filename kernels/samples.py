"""Random inputs for comparing a kernel with its reference."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from . import fp8
from .batch import Batch
from .cache_write import Part
from .delta_rule import DeltaHeads, Rows, Runs
from .latent_attention import LatentHeads, LatentPages
from .norm import RowNorm
from .paged_attention import Heads
from .pages import PAGE_SIZE, Pages
from .prefill_attention import ExpandedHeads, Expansion
from .read_streams import Gates, Mixer
from .rotation import Rotation
from .routing import Router
from .token_selection import IndexHeads
from .weights import FP8_BLOCK, INT4_GROUP, MXFP4_GROUP, NVFP4_GROUP, Format, Weights

Sequences = Sequence[tuple[int, int]]  # the new tokens and the context length of each


def random_weights(rng: np.random.Generator, shape: tuple[int, int, int, int], format: Format) -> Weights:
    """[L, G, N, K] weights whose products with unit-normal rows are near unit size."""
    layers, groups, n, k = shape
    size = k**-0.5
    if format == "plain":
        return Weights(jnp.asarray(rng.standard_normal(shape, np.float32) * size, jnp.bfloat16), None, format)
    if format == "fp8":
        values = fp8.encode(jnp.asarray(rng.standard_normal(shape, np.float32) * 100))
        scales = rng.uniform(0.5, 1.5, (layers, groups, -(-k // FP8_BLOCK), n)) * size / 100
        return Weights(values, jnp.asarray(scales, jnp.float32), format)
    values = rng.integers(0, 256, (layers, groups, n, k // 2), np.uint8)
    if format == "mxfp4":
        exponents = rng.integers(-1, 2, (layers, groups, k // MXFP4_GROUP, n)) + round(127 + np.log2(size / 4))
        return Weights(jnp.asarray(values), jnp.asarray(exponents, jnp.uint8), format)
    if format == "nvfp4":
        scales = fp8.encode(jnp.asarray(rng.uniform(0, fp8.MAX, (layers, groups, k // NVFP4_GROUP, n)), jnp.float32))
        gains = rng.uniform(0.5, 1.5, (layers, groups, 1, n)) * size / 750
        return Weights(jnp.asarray(values), scales, format, jnp.asarray(gains, jnp.float32))
    scales = rng.uniform(-1, 1, (layers, groups, k // INT4_GROUP, n)) * size / 2.7
    return Weights(jnp.asarray(values), jnp.asarray(scales, jnp.bfloat16), format)


def rows_exact_in_fp8(rng: np.random.Generator, m: int, k: int) -> jax.Array:
    """Rounding them to FP8 loses nothing, so what is left is a kernel's own error. Each block has its own scale."""
    blocks = rng.standard_normal((m, -(-k // FP8_BLOCK), FP8_BLOCK), np.float32) * 100
    blocks[..., 0] = fp8.MAX
    values = fp8.decode(fp8.encode(jnp.asarray(blocks))) * 2.0 ** rng.integers(-9, -5, (*blocks.shape[:2], 1))
    return values.reshape(m, -1)[:, :k].astype(jnp.bfloat16)


def random_attention(
    rng: np.random.Generator,
    sequences: Sequences,
    heads: Heads,
    kv_dtype: DTypeLike,
    dtype: DTypeLike = jnp.bfloat16,
    padding: int = 3,
) -> tuple[Batch, jax.Array, Pages]:
    """A batch, its queries and two layers of pages.

    Slots and pages are shuffled, and all that a kernel must ignore is NaN: layer 0, unused positions, padding rows.
    """
    batch, used = random_batch(rng, sequences, padding)
    queries = random_rows(rng, batch, (heads.queries, heads.dim), dtype)
    return batch, queries, _random_pages(rng, used, heads.cached_row, kv_dtype)


def random_latent_attention(
    rng: np.random.Generator,
    sequences: Sequences,
    heads: LatentHeads,
    kv_dtype: DTypeLike,
    dtype: DTypeLike = jnp.bfloat16,
    padding: int = 3,
) -> tuple[Batch, jax.Array, LatentPages]:
    batch, used = random_batch(rng, sequences, padding)
    skipped = 128 * (heads.ways > 1 and heads.rotary > 0)  # as gathered queries have
    pages = LatentPages(_random_pages(rng, used, (heads.latent,), kv_dtype), None)
    pages = pages._replace(rotary=_random_pages(rng, used, (heads.rotary,), kv_dtype)) if heads.rotary else pages
    return batch, random_rows(rng, batch, (heads.queries, heads.latent + skipped + heads.rotary), dtype), pages


def random_prefill_attention(
    rng: np.random.Generator,
    sequences: Sequences,
    heads: ExpandedHeads,
    kv_dtype: DTypeLike,
    dtype: DTypeLike = jnp.bfloat16,
    padding: int = 3,
) -> tuple[Batch, jax.Array, LatentPages, Expansion]:
    batch, used = random_batch(rng, sequences, padding)
    pages = LatentPages(*(_random_pages(rng, used, (width,), kv_dtype) for width in (heads.latent, heads.rotary)))
    queries = random_rows(rng, batch, (heads.queries, heads.plain + heads.rotary), dtype)
    return batch, queries, pages, random_expansion(rng, heads)


def random_expansion(rng: np.random.Generator, heads: ExpandedHeads) -> Expansion:
    """Its layer is the last of three, which no pool here has."""
    keys, values = (
        random_weights(rng, (3, heads.queries, width, heads.latent), "plain").values
        for width in (heads.plain, heads.value)
    )
    return Expansion(keys.swapaxes(2, 3), values, jnp.int32(2))


def random_choice(rng: np.random.Generator, batch: Batch, top: int) -> tuple[jax.Array, jax.Array]:
    """For each row, up to `top` places in the pool that it may see, followed by wild numbers; and how many."""
    positions, tables = np.asarray(batch.positions()), np.asarray(batch.page_table[batch.slots])
    chosen, counts = rng.integers(-(2**31), 2**31, (batch.tokens, top), np.int32), np.minimum(positions + 1, top)
    for row, sequence in enumerate(batch.sequence_of_rows().tolist()):
        page, offset = np.divmod(rng.permutation(positions[row] + 1)[:top], PAGE_SIZE)
        chosen[row, : counts[row]] = tables[sequence, page] * PAGE_SIZE + offset
    return jnp.asarray(chosen), jnp.asarray(counts)


def random_selection(
    rng: np.random.Generator,
    sequences: Sequences,
    heads: IndexHeads,
    kv_dtype: DTypeLike,
    dtype: DTypeLike = jnp.bfloat16,
    padding: int = 3,
) -> tuple[Batch, jax.Array, jax.Array, Pages]:
    """A batch, its queries, their heads' weights and two layers of keys."""
    batch, used = random_batch(rng, sequences, padding)
    queries = random_rows(rng, batch, (heads.queries, heads.dim), dtype)
    weights = random_rows(rng, batch, (heads.queries,), jnp.float32)
    is_complete = used[:, heads.pool - 1 :: heads.pool]
    return batch, queries, weights, _random_pages(rng, is_complete, (heads.dim,), kv_dtype)


def random_write(
    rng: np.random.Generator,
    tokens: int,
    heads: LatentHeads | IndexHeads,
    kv_dtype: DTypeLike,
    dtype: DTypeLike = jnp.bfloat16,
    interleaved: bool = True,
) -> tuple[jax.Array, list[Part], jax.Array]:
    """A projection's output, its parts with two empty layers of pages, and places. The last token is padding."""
    page_count = tokens // PAGE_SIZE + 2

    def part(start: int, width: int, *, normed: bool = False, centred: bool = False, pairs: int = 0) -> Part:
        scale, bias = jnp.asarray(rng.normal(1, 0.3, (2, 3, width)), dtype)
        angles = jnp.asarray(rng.uniform(0, 7, (tokens, pairs)), jnp.float32)
        norm = RowNorm(scale, bias if centred else None, jnp.int32(2), 1e-6) if normed else None
        rotation = Rotation(jnp.cos(angles), jnp.sin(angles), interleaved) if pairs else None
        return Part(Pages.empty(2, page_count, (width,), kv_dtype), start, width, norm, rotation)

    if isinstance(heads, IndexHeads):
        parts = [part(0, heads.dim, normed=True, centred=True, pairs=heads.dim // 4)]
    else:  # after some columns of queries
        parts = [part(64, heads.latent, normed=True)]
        parts += [part(64 + heads.latent, heads.rotary, pairs=heads.rotary // 2)] if heads.rotary else []
    rows = rng.normal(0.5, 1, (tokens, parts[-1].start + parts[-1].width)) * rng.uniform(0.1, 10, (tokens, 1))
    places = rng.permutation(page_count * PAGE_SIZE)[:tokens]
    rows[-1], places[-1] = np.nan, page_count * PAGE_SIZE
    return jnp.asarray(rows, dtype), parts, jnp.asarray(places, jnp.int32)


def random_batch(rng: np.random.Generator, sequences: Sequences, padding: int) -> tuple[Batch, np.ndarray]:
    """Also gives which positions of the pool are in use, as [pages, PAGE_SIZE]."""
    counts, lengths = np.array([*sequences, *[(0, 0)] * padding]).T
    needed = -(-lengths // PAGE_SIZE)
    order, slots = rng.permutation(needed.sum() + 1), rng.permutation(len(counts))
    table, used = np.full((len(counts), needed.max() + 1), order[-1]), np.zeros((len(order), PAGE_SIZE), bool)
    for slot, length, owned in zip(slots, lengths, np.split(order, np.cumsum(needed)), strict=False):
        table[slot, : len(owned)] = owned
        page, offset = np.divmod(np.arange(length), PAGE_SIZE)
        used[owned[page], offset] = True
    starts, *indices = (jnp.asarray(array, jnp.int32) for array in (np.cumsum([0, *counts]), lengths, slots, table))
    return Batch(starts, indices[0], indices[1], indices[2], tokens=int(counts.sum()) + padding), used


def dealt(batch: Batch, ways: int) -> Batch:
    """As if its pool were each device's share of one that is dealt over several."""
    return replace(batch, page_table=batch.page_table * ways + jnp.arange(batch.page_table.shape[1]) % ways)


def random_rows(rng: np.random.Generator, batch: Batch, row: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    rows = rng.standard_normal((batch.tokens, *row), np.float32)
    rows[int(batch.query_starts[-1]) :] = np.nan
    return jnp.asarray(rows, dtype)


def pages_on_device(used: jax.Array, row: tuple[int, ...], dtype: DTypeLike) -> Pages:
    """One layer, for pools too large to make on the host. It is NaN where `used` [pages, their rows] is false."""
    shape, (first, second) = (1, len(used), *row[:-1], used.shape[1]), jax.random.split(jax.random.key(row[-1]))
    # With larger keys, rounding FP8 to bfloat16 alone would move the worst of many thousand rows by nearly 2%.
    sizes = jax.random.uniform(first, shape, minval=0.5, maxval=1)
    sizes = jnp.where(used.reshape(len(used), *[1] * len(row[:-1]), -1), sizes, jnp.nan)
    return Pages(jax.random.normal(second, (*shape, row[-1])) * sizes[..., None], None).converted(dtype)


def _random_pages(rng: np.random.Generator, used: np.ndarray, row: tuple[int, ...], dtype: DTypeLike) -> Pages:
    rows = rng.standard_normal((used.size, *row), np.float32)
    rows *= rng.uniform(0.5, 2, (used.size, *row[:-1], 1))
    rows[~used.ravel()] = np.nan

    @jax.jit
    def write(rows: jax.Array) -> Pages:
        page, offset = jnp.divmod(jnp.arange(used.size), used.shape[1])
        pages = Pages.empty(2, len(used), row, dtype, used.shape[1])
        return pages.write(0, page, offset, rows * jnp.nan).write(1, page, offset, rows)

    return write(rows)


def random_logits(rng: np.random.Generator, tokens: int, router: Router) -> tuple[jax.Array, jax.Array | None]:
    """With two layers' biases, if the router takes any."""
    biases = jnp.asarray(rng.normal(0, 0.1, (2, router.experts)), jnp.float32) if router.sigmoid_scale else None
    return jnp.asarray(rng.normal(size=(tokens, router.experts)), jnp.float32), biases


def random_bank(
    rng: np.random.Generator, entries: int, tokens: int, hidden: int, dtype: DTypeLike = jnp.bfloat16
) -> tuple[jax.Array, jax.Array, jax.Array, RowNorm]:
    """With what is added to it, two layers' queries, and the second's norm."""
    rows = jnp.asarray(rng.normal(size=(entries + 1, tokens, hidden)) * rng.uniform(0.1, 3, (entries + 1, 1, 1)), dtype)
    queries, scales = rng.normal(0, 2 / hidden**0.5, (2, 1, hidden)), rng.normal(1, 0.3, (2, hidden))
    norm = RowNorm(jnp.asarray(scales, jnp.float32), None, jnp.int32(1), 1e-2)
    return rows[1:], rows[0], jnp.asarray(queries, jnp.float32), norm


def random_experts(rng: np.random.Generator, tokens: int, router: Router) -> jax.Array:
    """Each token's choices, with some experts far more popular than others."""
    merit = rng.normal(size=(tokens, router.experts)) + rng.normal(size=router.experts)
    return jnp.asarray(merit.argsort(axis=1)[:, : router.per_token], jnp.int32)


# Log-decays for a token are drawn between these, evenly in their logarithm. Kimi-Linear's reach -2,661.
DECAYS = {"none": (0, 0), "slow": (1e-6, 1e-2), "bounded": (1e-3, 5), "any": (1e-5, 3000), "fast": (20, 3000)}


def runs_of(runs: Sequence[tuple[int, int, tuple[int, int], tuple[int, int]]], padding: int = 2) -> Runs:
    """Each is (rows, source, stops, targets)."""
    lengths, *others = zip(*runs, *[(0, -1, (0, 0), (-1, -1))] * padding, strict=True)
    return Runs(*(jnp.asarray(each, jnp.int32) for each in (np.cumsum([0, *lengths]), *others)))


def random_delta_rows(
    rng: np.random.Generator,
    runs: Runs,
    rows: int,
    heads: DeltaHeads,
    dtype: DTypeLike = jnp.bfloat16,
    decay: str = "any",
    parallel: bool = False,
) -> Rows:
    """Padding rows are NaN. With `parallel`, a head's queries and keys point nearly one way, and betas are nearly 1."""
    shape, (slowest, fastest) = (rows, heads.count, heads.dim), DECAYS[decay]
    queries, keys, values = rng.standard_normal((3, *shape), np.float32)
    # As after a SiLU, queries and keys lean one way. So no row's result is nearly zero, and unfit to judge an error by.
    lean = rng.standard_normal(shape[1:], np.float32) * (30 if parallel else 1)
    queries, keys = ((each + lean) * rng.uniform(0.1, 10, (*shape[:2], 1)) for each in (queries, keys))
    # Each key has a pace of its own, from which a token now and then leaps.
    paces = np.where(rng.random(shape) < 0.05, rng.random(shape), rng.random(shape[1:]))
    log_decays = -slowest * (fastest / slowest) ** paces if fastest else np.zeros(shape)
    arrays = queries, keys, values, log_decays, rng.uniform(0.98 if parallel else 0.05, 1, shape[:2])
    for array in arrays:
        array[int(runs.starts[-1]) :] = np.nan
    return Rows(*map(jnp.asarray, arrays, [dtype] * 3 + [jnp.float32] * 2))


def random_streams(rng: np.random.Generator, tokens: int, mixer: Mixer) -> tuple[jax.Array, Gates]:
    """With two layers of gates, in GLM-5.3-Flash's types."""
    values = mixer.streams * mixer.hidden
    streams = rng.normal(size=(tokens, mixer.streams, mixer.hidden)) * rng.uniform(0.01, 10, (tokens, mixer.streams, 1))
    projections = jnp.asarray(rng.normal(0, values**-0.5, (2, mixer.width, values)), jnp.bfloat16)
    others = rng.uniform(0.5, 2, (2, 3)), rng.normal(size=(2, mixer.width))
    return jnp.asarray(streams, jnp.float32), Gates(projections, *(jnp.asarray(each, jnp.float32) for each in others))
