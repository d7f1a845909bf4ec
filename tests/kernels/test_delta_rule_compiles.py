"""The delta rule compiles for absent GPUs, at one GPU's share of each real model."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape

from ascua.bench.check.cases import real_cases
from ascua.kernels import hopper, offline, portable
from ascua.kernels.delta_rule import WIDTH, DeltaHeads, Rows, Runs
from support.compiled import MARKS, check, control_flow, integers, sampled

pytestmark = MARKS

LAYERS, STATES, RUNS = 69, 48, 256
HEADS = {"K3 tp=16": 6, "K3 tp=8": 12, "K3 dp": 96, "Flash tp=8": 8, "Flash tp=4": 16, "Flash dp": 64}
HEADS |= {"Kimi-Linear": 32, "Kimi-Linear tp=16": 2}
STEPS = [(model, rows) for model in HEADS for rows in (8192, 1, 256, 300)]
CHUNK_BYTES = 72.5 * 1024  # of one head


def compiled(kernels, heads, rows):
    def advance(states, runs, inputs, layer):
        return kernels.delta_rule(runs, rows, DeltaHeads(heads, WIDTH))(*inputs, states, layer)

    narrow, wide = (Shape((rows, heads, WIDTH), dtype) for dtype in (jnp.bfloat16, jnp.float32))
    runs = Runs(integers(RUNS + 1), integers(RUNS), integers(RUNS, 2), integers(RUNS, 2))
    inputs = Rows(narrow, narrow, narrow, wide, Shape((rows, heads), jnp.float32))
    states = Shape((LAYERS, STATES, heads, WIDTH, WIDTH), jnp.float32)
    report = offline.compile_for(advance, states, runs, inputs, integers(), donate_argnums=0)
    assert report.program.memory_analysis().alias_size_in_bytes == 4 * states.size
    assert not re.search(rf"f32\[{LAYERS},{STATES},[^ ]* copy\(", report.program.as_text())
    return report


@pytest.mark.parametrize(("model", "rows"), sampled(STEPS, len(STEPS)))
def test_hopper_needs_one_launch_for_few_rows_and_three_for_many(model, rows):
    report = compiled(hopper.kernels(), HEADS[model], rows)
    check(report)
    assert not control_flow(report)
    assert report.program.as_text().count(" custom-call(") == len(report.kernels) == (1 if rows <= 256 else 3)
    assert report.temporary_bytes < 2**20 + (rows > 256) * (rows // 64 + 48) * HEADS[model] * CHUNK_BYTES


@pytest.mark.exhaustive
@pytest.mark.parametrize(("model", "rows"), [("Kimi-Linear", 128), ("K3 tp=16", 8192), ("K3 dp", 2048)])
def test_the_portable_path_keeps_to_one_turns_memory(model, rows):
    assert compiled(portable.kernels(), HEADS[model], rows).temporary_bytes < 2**29


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "case", [case for case in real_cases() if case.operation == "delta_rule"], ids=lambda case: case.name
)
def test_a_case_of_ascua_check_compiles_and_updates_in_place(case):
    states, advance = (
        jax.eval_shape(case.states),
        functools.partial(case.advance_layers, hopper.kernels(), case.size.calls),
    )
    report = offline.compile_for(advance, states, *jax.eval_shape(lambda each: each, case.sample()), donate_argnums=0)
    check(report)
    assert states.size - states.size // len(states) >= 2**32 and report.temporary_bytes < 2**29
