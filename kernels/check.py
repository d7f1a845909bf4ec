"""Compares kernels with the reference on small inputs of a model's own kind."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from . import reference, samples
from .attended import Attended
from .backend import Kernels
from .batch import Batch
from .delta_rule import WIDTH, DeltaHeads, Rows, Runs
from .depth_attention import Depth
from .grouped_matmul import Groups
from .grouped_matmul.activation import SWIGLU, Activation
from .latent_attention import LatentHeads
from .merge_parts import pack
from .paged_attention import Heads
from .prefill_attention import ExpandedHeads
from .prefill_attention import reference as prefill_reference
from .read_streams import Mixer
from .routing import Router, Tally
from .token_selection import IndexHeads
from .weights import Storage

TOLERANCE = 0.02  # of a row's size; rounding to bfloat16 stays well under it
BATCHES = [(1, 700), (1, 5)], [(1, 130), (90, 200), (3, 3)]  # decode and prefill take different paths
LONG_CHUNKS = [(1, 70), (900, 1100), (1, 1), (500, 500)]
SHORT_RUNS = [(2, 0, (1, 1), (-1, 0)), (20, 1, (3, 18), (2, 3)), (3, -1, (0, 3), (-1, 4))]  # as `runs_of` takes them
LONG_RUNS = [(2, 0, (1, 1), (-1, 0)), (330, 1, (70, 325), (2, 1)), (70, -1, (0, 70), (-1, 4))]


@dataclass(frozen=True)
class Needs:
    """What a model asks of its kernels."""

    activations: DTypeLike
    kv: DTypeLike
    heads: Heads | LatentHeads
    matrices: frozenset[tuple[Storage, int]]  # each with its number of inputs
    index: IndexHeads | None = None
    router: Router | None = None
    expanded: ExpandedHeads | None = None
    gate: Activation = SWIGLU
    delta: DeltaHeads | None = None
    mixer: Mixer | None = None
    bank_width: int = 0  # of attention residuals


def checks(needs: Needs) -> dict[str, Callable[[Kernels], float]]:
    """For each operation that the model uses, what measures an implementation's error."""
    measures: dict[str, Callable[..., float]] = {"grouped_matmul": _matmul_error}
    if needs.router:
        measures |= {"choose_experts": _choosing_error, "sort_by_expert": _sorting_error}
    if isinstance(needs.heads, LatentHeads):
        measures["cache_write"] = _write_error
        measures |= {"merge_parts": _merge_error} if needs.heads.ways > 1 else {}
    if needs.index:
        measures |= {"sparse_attention": _sparse_error, "token_selection": _selection_error}
    else:
        operation = "paged_attention" if isinstance(needs.heads, Heads) else "latent_attention"
        measures[operation] = functools.partial(_dense_error, operation)
    if needs.expanded:
        measures["prefill_attention"] = _prefill_error
    if needs.delta:
        measures["delta_rule"] = _delta_error
    if needs.mixer:
        measures["read_streams"] = _streams_error
    if needs.bank_width:
        measures["depth_attention"] = _depth_error
    return {operation: functools.partial(measure, needs) for operation, measure in measures.items()}


def _matmul_error(needs: Needs, kernels: Kernels) -> float:
    rng, errors = np.random.default_rng(0), []

    def compare(weights: Any, rows: jax.Array, groups: Any, real: int, gated: Activation | None = None) -> None:
        def multiply(each: Kernels, rows: jax.Array, weights: Any, groups: Any) -> jax.Array:
            return each.grouped_matmul(
                rows, each.arrange(weights), jnp.int32(1), groups, needs.activations, gated=gated
            )

        errors.append(row_error(*_both(multiply, kernels, rows.astype(needs.activations), weights, groups), real))

    for storage, inputs in sorted(needs.matrices):
        format = "plain" if storage in ("bfloat16", "float32") else storage
        weights = samples.random_weights(rng, (2, 3, 256, inputs), format)
        rows = samples.rows_exact_in_fp8(rng, 24, inputs)
        compare(weights, rows, jnp.asarray([1, 0, 2]), 3)
        for sizes in [[150, 0, 70]] + [[700, 0, 400]] * (storage == "fp8"):  # then a kernel may round rows
            groups = Groups(jnp.asarray(sizes), jnp.asarray(rng.integers(len(rows), size=sum(sizes))))
            compare(weights, rows, groups, sum(sizes), gated=needs.gate)
    if needs.gate != SWIGLU:  # large enough to reach its bounds
        weights, rows = samples.random_weights(rng, (2, 1, 256, 128), "plain"), samples.rows_exact_in_fp8(rng, 24, 128)
        compare(weights, 32 * rows, jnp.asarray([24]), 24, needs.gate)
    by_head = samples.rows_exact_in_fp8(rng, 3 * 8, 192).reshape(8, 3, 192)
    compare(samples.random_weights(rng, (2, 3, 128, 128), "plain"), by_head, jnp.asarray([5]), 5)
    return float(np.max(errors))


def _choosing_error(needs: Needs, kernels: Kernels) -> float:
    rng, router = np.random.default_rng(0), needs.router
    assert router

    def choose(each: Kernels, logits: jax.Array, biases: jax.Array | None) -> jax.Array:
        shares, chosen = each.choose_experts(logits, biases, jnp.int32(1), jnp.asarray([21]), router)
        return jnp.where(chosen[..., None] == jnp.arange(router.experts), shares[..., None], 0).sum(1)

    got, want = _both(choose, kernels, *samples.random_logits(rng, 24, router))
    return np.inf if got[21:].any() else row_error(got, want, 21)


def _sorting_error(needs: Needs, kernels: Kernels) -> float:
    """Through the matmul, which may take its work list from the sort."""
    rng, router = np.random.default_rng(0), needs.router
    assert router
    own, errors = -(-router.experts // 2), []
    weights = samples.random_weights(rng, (1, own, 64, 64), "plain")

    def multiply(each: Kernels, rows: jax.Array, weights: Any, chosen: jax.Array) -> jax.Array:
        tally = Tally(jax.new_ref(jnp.zeros(2 * own, jnp.int32)), jnp.int32(1))
        groups, places = each.sort_by_expert(chosen, jnp.int32(router.experts - own), own, tally)
        out = each.grouped_matmul(rows, each.arrange(weights), jnp.int32(0), groups, jnp.float32)
        is_counted = jnp.all(tally.sizes[...] == jnp.pad(groups.sizes, (own, 0)))
        return jnp.where((places[..., None] >= 0) & is_counted, out[places], 1)

    for tokens in (8, 200):
        rows = samples.rows_exact_in_fp8(rng, tokens, 64).astype(needs.activations)
        errors.append(row_error(*_both(multiply, kernels, rows, weights, samples.random_experts(rng, tokens, router))))
    return float(np.max(errors))


def _write_error(needs: Needs, kernels: Kernels) -> float:
    rng, errors = np.random.default_rng(0), []
    assert isinstance(needs.heads, LatentHeads)

    def write(each: Kernels, rows: jax.Array, parts: Any, places: jax.Array) -> list[jax.Array]:
        return [pages.converted(jnp.float32).values for pages in each.cache_write(rows, parts, jnp.int32(1), places)]

    for heads, interleaved in itertools.product(filter(None, (needs.heads, needs.index)), (True, False)):
        inputs = samples.random_write(rng, 16, heads, needs.kv, needs.activations, interleaved)
        errors += [written_error(*pair, needs.kv) for pair in zip(*_both(write, kernels, *inputs), strict=True)]
    return float(np.max(errors))


def _merge_error(needs: Needs, kernels: Kernels) -> float:
    """Against the merge of parts that were never packed. One of them has seen nothing in half of the rows."""
    rng = np.random.default_rng(0)
    outs, lses = rng.normal(size=(3, 24, 256)), rng.normal(30, 2, (3, 24))
    outs[0, ::2], lses[0, ::2] = np.nan, -np.inf
    parts = Attended(jnp.asarray(outs, needs.activations), jnp.asarray(lses, jnp.float32))
    want = jax.jit(lambda: functools.reduce(Attended.merge, map(Attended, *parts)))()
    return row_error(*jax.device_get((jax.jit(lambda parts: kernels.merge_parts(pack(parts)))(parts), want.out)))


def _dense_error(operation: str, needs: Needs, kernels: Kernels) -> float:
    def attend(each: Kernels, batch: Any, queries: jax.Array, pages: Any) -> Attended:
        return getattr(each, operation)(batch, needs.heads)(_softened(queries, needs.heads.scale), pages, jnp.int32(1))

    sample: Any = samples.random_attention if isinstance(needs.heads, Heads) else samples.random_latent_attention
    rng = np.random.default_rng(0)
    inputs = [sample(rng, sequences, needs.heads, needs.kv, needs.activations) for sequences in BATCHES]
    return float(np.max([attended_error(*_both(attend, kernels, *each)) for each in inputs]))


def _prefill_error(needs: Needs, kernels: Kernels) -> float:
    rng, heads = np.random.default_rng(0), needs.expanded
    assert heads

    def attend(prepare: Any, batch: Batch, queries: jax.Array, pages: Any, expansion: Any) -> Attended | None:
        prefill = prepare(batch, heads, heads.ways - 1)
        return prefill and prefill.attend(_softened(queries, heads.scale), pages, jnp.int32(1), expansion)

    inputs = samples.random_prefill_attention(rng, LONG_CHUNKS, heads, needs.kv, needs.activations)
    inputs = samples.dealt(inputs[0], heads.ways), *inputs[1:]
    run = jax.jit(attend, static_argnums=0)
    if (got := run(kernels.prefill_attention, *inputs)) is None:  # it never takes such heads
        return 0
    return attended_error(*jax.device_get((got, run(prefill_reference.prefill_attention, *inputs))))


def _sparse_error(needs: Needs, kernels: Kernels) -> float:
    rng, errors, heads = np.random.default_rng(0), [], needs.heads
    assert needs.index and isinstance(heads, LatentHeads)

    def attend(each: Kernels, queries: jax.Array, pages: Any, chosen: jax.Array, counts: jax.Array) -> Attended:
        return each.sparse_attention(counts, heads)(queries, pages, jnp.int32(1), chosen)

    for sequences in BATCHES:
        batch, queries, pages = samples.random_latent_attention(rng, sequences, heads, needs.kv, needs.activations)
        got, want = _both(attend, kernels, queries, pages, *samples.random_choice(rng, batch, needs.index.top))
        errors.append(attended_error(got, want))
    return float(np.max(errors))


def _selection_error(needs: Needs, kernels: Kernels) -> float:
    rng, errors, heads = np.random.default_rng(0), [], needs.index
    assert heads

    def select(each: Kernels, batch: Any, queries: jax.Array, weights: jax.Array, pages: Any) -> jax.Array:
        return each.token_selection(batch, heads)(queries, weights, pages, jnp.int32(1))

    for sequences in ([(1, 3 * heads.top)], [(1, 5), (40, heads.top + 20), (3, 2 * heads.top)]):
        batch, *inputs = samples.random_selection(rng, sequences, heads, needs.kv, needs.activations)
        errors.append(choice_error(*_both(select, kernels, batch, *inputs), batch, heads))
    return float(np.max(errors))


def _delta_error(needs: Needs, kernels: Kernels) -> float:
    rng, errors, heads = np.random.default_rng(0), [], needs.delta
    assert heads
    states = np.zeros((2, 5, heads.count, *[max(heads.dim, WIDTH)] * 2), np.float32)
    states[..., : heads.dim, : heads.dim] = rng.standard_normal((*states.shape[:3], heads.dim, heads.dim), np.float32)

    def advance(each: Kernels, runs: Runs, rows: Rows, states: jax.Array) -> tuple[jax.Array, jax.Array]:
        return each.delta_rule(runs, len(rows.keys), heads)(*rows, states, jnp.int32(1))

    tested, plain = (jax.jit(functools.partial(advance, each)) for each in (kernels, reference.kernels()))
    for step, decay in itertools.product((SHORT_RUNS, LONG_RUNS), ("any", "slow")):
        runs, real = samples.runs_of(step), sum(run[0] for run in step)
        rows = samples.random_delta_rows(rng, runs, real + 3, heads, needs.activations, decay, parallel=decay == "slow")
        got, want = jax.device_get([each(runs, rows, states) for each in (tested, plain)])
        errors.append(delta_error(got, want, real))
    return float(np.max(errors))


def _streams_error(needs: Needs, kernels: Kernels) -> float:
    mixer = needs.mixer
    assert mixer

    def read(each: Kernels, streams: jax.Array, gates: Any) -> tuple[jax.Array, jax.Array]:
        return each.read_streams(streams, gates, jnp.int32(1), mixer)

    results = _both(read, kernels, *samples.random_streams(np.random.default_rng(0), 24, mixer))
    return float(np.max([row_error(*pair) for pair in zip(*results, strict=True)]))


def _depth_error(needs: Needs, kernels: Kernels) -> float:
    def attend(each: Kernels, bank: jax.Array, added: jax.Array, *weights: Any) -> tuple[jax.Array, jax.Array]:
        return each.depth_attention(bank, added, Depth(jnp.int32(24), True, 12), *weights)

    inputs = samples.random_bank(np.random.default_rng(0), 5, 24, needs.bank_width, needs.activations)
    return float(np.max(list(map(row_error, *_both(attend, kernels, *inputs)))))


def _softened(queries: jax.Array, scale: float) -> jax.Array:
    """At Kimi's scale, random logits are so large that rounding keys to bfloat16 alone would move a row by over 2%."""
    return queries * (0.5 / scale / queries.shape[-1] ** 0.5)


def _both(run: Callable[..., Any], kernels: Kernels, *inputs: Any) -> tuple[Any, Any]:
    got, want = (jax.jit(functools.partial(run, each))(*inputs) for each in (kernels, reference.kernels()))
    return jax.device_get((got, want))


def row_error(got: np.ndarray, want: np.ndarray, rows: Any = None) -> float:
    """The worst row's, relative to its size. NaN if any value is."""
    got, want = got[:rows].astype(np.float32), want[:rows].astype(np.float32)
    return float(np.max(np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)))


def attended_error(got: Any, want: Any) -> float:
    """The worse of the two results', in the rows that see anything. The others must say that they see nothing."""
    sees = np.isfinite(want.lse)
    if not np.isneginf(got.lse[~sees]).all():
        return np.inf
    of_lse = np.abs(got.lse[sees] - want.lse[sees]) / (1 + np.abs(want.lse[sees]))
    return float(np.max([row_error(got.out[sees], want.out[sees]), of_lse.max()]))


def written_error(got: np.ndarray, want: np.ndarray, kv: DTypeLike) -> float:
    """Of rows that were read back from pages of type `kv`. Those that were not written must still be zeros."""
    is_written = want.any(axis=-1)
    if got[~is_written].any():
        return np.inf
    errors = np.linalg.norm((got - want)[is_written], axis=-1) / np.linalg.norm(want[is_written], axis=-1)
    # Now and then a last bit changes a row's FP8 scale, and so all its codes. That moves it by up to 6%.
    return float(np.max([errors.mean(), errors.max() / (3 if kv == jnp.float8_e4m3fn else 1)]))


def delta_error(got: Any, want: Any, rows: int | None = None) -> float:
    """The worse of the results' and of the states', head by head. A state that should be zeros must be."""
    difference, size = (np.linalg.norm(each, axis=(-2, -1)) for each in (got[1] - want[1], want[1]))
    return float(np.max([row_error(got[0], want[0], rows), np.max(difference / (size + 1e-20))]))


def choice_error(got: np.ndarray, want: np.ndarray, batch: Batch, heads: IndexHeads) -> float:
    """The largest share of a row's tokens that the reference did not choose."""
    rows = zip(got, want, np.asarray(heads.counts(batch.positions())), strict=True)
    return float(max(1 - np.isin(right[:count], chosen[:count]).mean() for chosen, right, count in rows if count))
