"""Every implementation of the delta rule, against NumPy in float64."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ascua.kernels import check, samples
from ascua.kernels.delta_rule import WIDTH, DeltaHeads, chunked, hopper, portable
from ascua.kernels.paged_attention import Heads
from support.backends import NAMES, backend

EVERY = [*NAMES, "chunked"]
HEAD, ROWS, RUNS, STATES, NONE = DeltaHeads(1, WIDTH), 200, 4, 6, (-1, -1)
# The Hopper kernels round their products' operands to float16, and their results to bfloat16.
OUT_ERROR, STATE_ERROR, EXACT = 0.006, 0.003, 2e-5
STEPS = {  # each run's rows, source, stops and targets
    "decode": [(3, 0, (1, 1), (0, -1)), (0, 1, (0, 0), (-1, 2)), (2, -1, (0, 2), (3, 4))],
    "mixed": [(2, 1, (2, 2), (4, 5)), (135, 0, (70, 131), (2, 0)), (3, 1, (0, 0), NONE)],
    "to the last row": [(66, -1, (0, 1), (1, 1)), (134, 2, (128, 128), (3, 2))],
    "a long replay": [(19, 0, (17, 18), (0, 1))],
    "nothing": [],
}
PROMPT = [(192, 0, (0, 192), (-1, 0))]


@functools.cache
def jitted(name, rows, heads):
    prepare = chunked.delta_rule if name == "chunked" else backend(name).delta_rule
    options = {"short_step": 0} if name == "hopper" else {}
    return jax.jit(lambda runs, inputs, states: prepare(runs, rows, heads, **options)(*inputs, states, jnp.int32(1)))


def exact(runs, inputs, states):
    queries, keys, values, log_decays, betas = (np.asarray(each, np.float64) for each in inputs)
    queries, keys = (each / np.sqrt((each**2).sum(-1, keepdims=True) + 1e-6) for each in (queries, keys))
    out, after, (_, heads, dim) = [], states.astype(np.float64), keys.shape
    for length, source, stops, targets in runs:
        history = [np.zeros((heads, dim, dim)) if source < 0 else states[1, source, :, :dim, :dim].swapaxes(1, 2)]
        for row in range(len(out), len(out) + length):
            state = np.exp(log_decays[row])[..., None] * history[-1]  # as published: [keys, values]
            update = betas[row, :, None, None] * (values[row, :, None] - keys[row, :, None] @ state)
            history.append(state + keys[row, ..., None] @ update)
            out.append((queries[row, :, None] @ history[-1])[:, 0] / np.sqrt(dim))
        for stop, target in zip(stops, targets, strict=True):
            if target >= 0:
                after[1, target, :, :dim, :dim] = history[stop].swapaxes(1, 2)
    return np.array(out), after


def sample(name, runs, heads=HEAD, width=WIDTH, rows=ROWS, **kind):
    """States that no run starts from are NaN."""
    rng, padded = np.random.default_rng(0), samples.runs_of(runs, max(RUNS - len(runs), 1))
    inputs = samples.random_delta_rows(
        rng, padded, rows, heads, jnp.bfloat16 if name == "hopper" else jnp.float32, **kind
    )
    states = np.zeros((2, STATES, heads.count, width, width), np.float32)
    states[..., : heads.dim, : heads.dim] = np.nan
    for source in {run[1] for run in runs} - {-1}:
        states[1, source, :, : heads.dim, : heads.dim] = rng.normal(0, 0.3, (heads.count, heads.dim, heads.dim))
    return padded, inputs, states


def compare(name, runs, padded, inputs, states):
    shape = inputs.keys.shape
    out, after = jax.device_get(jitted(name, shape[0], DeltaHeads(*shape[1:]))(padded, inputs, states))
    want, want_after = exact(runs, inputs, states)
    targets = sorted({target for run in runs for target in run[3]} - {-1})
    assert (out.shape, out.dtype) == (shape, inputs.values.dtype)
    if len(want):
        assert check.row_error(out, want, len(want)) < (OUT_ERROR if out.dtype == jnp.bfloat16 else EXACT)
    for got, right in zip(after[1, targets], want_after[1, targets], strict=True):
        assert np.linalg.norm(got - right) <= np.linalg.norm(right) * (STATE_ERROR if name == "hopper" else EXACT)
        assert not got[:, shape[2] :].any() and not got[:, :, shape[2] :].any()
    after, states = (
        np.delete(each.reshape(2 * STATES, -1), [STATES + t for t in targets], 0) for each in (after, states)
    )
    np.testing.assert_array_equal(after, states)


def grid(cases, default=(), slow=()):
    """The interpreter takes seconds for each case, so the Hopper kernels get only some in CI."""
    for name, case in itertools.product(EVERY, cases):
        mark = pytest.mark.slow if case in slow else pytest.mark.exhaustive
        yield pytest.param(name, case, marks=[mark] * (name == "hopper" and case not in default), id=f"{name}-{case}")


@pytest.mark.parametrize(("name", "step"), list(grid(STEPS, ["mixed"], ["decode"])))
def test_states_are_carried_and_stored_at_their_stops_and_nothing_else_changes(name, step):
    compare(name, STEPS[step], *sample(name, STEPS[step]))


KINDS = [*((decay, False) for decay in samples.DECAYS), ("none", True), ("slow", True)]


@pytest.mark.parametrize(("name", "kind"), list(grid(KINDS, slow=[("slow", True)])))
def test_decays_from_none_to_thousands_and_nearly_parallel_keys(name, kind):
    compare(name, PROMPT, *sample(name, PROMPT, decay=kind[0], parallel=kind[1]))


@pytest.mark.exhaustive
@pytest.mark.parametrize("size", [1e-3, 1e3])
def test_float16_has_room_for_small_and_large_values_on_hopper(size):
    padded, inputs, states = sample("hopper", PROMPT, decay="slow")
    compare("hopper", PROMPT, padded, inputs._replace(values=inputs.values * size), states * size)


@pytest.mark.parametrize(("name", "rows"), list(grid([3, 130])))
def test_nan_in_one_run_stays_there(name, rows):
    runs = [(1, 0, (0, 1), (-1, 0)), (rows, 1, (0, rows), (-1, 1)), (1, 2, (0, 1), (-1, 2))]
    padded, inputs, states = sample(name, runs)
    inputs = jax.tree.map(lambda each: each.at[jnp.array([0, rows + 1])].set(jnp.nan), inputs)
    out, after = jitted(name, ROWS, HEAD)(padded, inputs, states)
    assert np.isfinite(out[1 : rows + 1]).all() and np.isfinite(after[1, :3]).all(axis=(1, 2, 3)).tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("name", "width"),
    [("cpu", 32), *(pytest.param(name, WIDTH, marks=pytest.mark.slow) for name in ("reference", "hopper"))],
)
def test_several_narrow_heads_in_padded_states(name, width):
    runs = [(2, 0, (1, 2), (0, 1)), (70, 2, (3, 70), (3, 2))]
    compare(name, runs, *sample(name, runs, DeltaHeads(2, 20), width, rows=75))


@pytest.mark.slow
def test_hopper_leaves_other_widths_to_the_portable_path():
    compare("hopper", STEPS["decode"], *sample("portable", STEPS["decode"], DeltaHeads(2, 8), 8, rows=8))


def test_portable_runs_take_several_turns(monkeypatch):
    monkeypatch.setattr(portable, "TURN_STATES", 4)
    monkeypatch.setattr(portable, "TURN_CHUNKS", 4)
    runs = [*STEPS["mixed"], (16, -1, (5, 9), (3, -1)), (17, 1, (0, 0), NONE)]
    compare("portable", runs, *sample("portable", runs, DeltaHeads(2, 8), 16))


@pytest.mark.parametrize("seed", range(5))
def test_on_hopper_the_longest_runs_get_chunks_that_cover_their_legs(seed):
    rng, room = np.random.default_rng(seed), 30
    lengths = rng.integers(0, 300, 12)
    runs = samples.runs_of([(n, -1, tuple(sorted(rng.integers(0, n + 1, 2))), NONE) for n in lengths])
    is_long, (schedule, spans) = jax.device_get(jax.jit(hopper.plan_chunks, static_argnums=1)(runs, room))
    assert room - 8 < spans.count[0] <= room and lengths[is_long[:12]].min() >= lengths[~is_long[:12]].max()
    for edges, run in zip(schedule.edges, np.flatnonzero(is_long), strict=False):
        legs = int(runs.starts[run]) + np.array([0, *runs.stops[run], lengths[run]])
        for leg in range(3):
            own = [range(spans.firsts[chunk], spans.ends[chunk]) for chunk in range(*edges[leg : leg + 2])]
            assert [row for rows in own for row in rows] == list(range(*legs[leg : leg + 2]))
            assert all(0 < len(rows) <= chunked.CHUNK for rows in own)


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        ((ROWS + 1, 0, (0, 0), NONE), "a run is outside the rows"),
        ((5, 0, (3, 2), NONE), "stops must ascend"),
        ((5, 0, (3, 6), NONE), "stops must ascend"),
        ((5, STATES, (0, 0), NONE), "outside the states"),
        ((5, 0, (0, 0), (STATES, -1)), "outside the states"),
    ],
)
def test_the_cpu_kernel_refuses_runs_that_leave_its_arrays(run, reason):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=reason):
        jax.block_until_ready(jitted("cpu", ROWS, HEAD)(samples.runs_of([run], RUNS - 1), *sample("cpu", [])[1:]))


FAULTS = {  # of the runs, the states that go in, and the layer
    "none": lambda runs, states, layer: (runs, states, layer),
    "a transposed state": lambda runs, states, layer: (runs, states.swapaxes(3, 4), layer),
    "a late stop": lambda runs, states, layer: (runs._replace(stops=runs.stops[:, [1, 1]]), states, layer),
    "the wrong layer": lambda runs, states, layer: (runs, states, layer - 1),
}


@pytest.mark.parametrize(
    "fault",
    [pytest.param(each, marks=pytest.mark.exhaustive if n > 1 else pytest.mark.slow) for n, each in enumerate(FAULTS)],
)
def test_start_up_finds_faults(fault):
    def prepare(runs, rows, heads):
        def advance(*arguments):
            wrong, *last = FAULTS[fault](runs, *arguments[5:])
            return backend("cpu").delta_rule(wrong, rows, heads)(*arguments[:5], *last)

        return advance

    needs = check.Needs(jnp.bfloat16, jnp.bfloat16, Heads(1, 1, 64, 1), frozenset(), delta=DeltaHeads(1, 32))
    error = check.checks(needs)["delta_rule"](dataclasses.replace(backend("cpu"), delta_rule=prepare))
    assert (error < check.TOLERANCE) == (fault == "none")
