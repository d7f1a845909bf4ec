"""`ascua check`'s cases of the delta rule."""

import functools
from dataclasses import replace

import jax
import pytest

from ascua.bench.check import delta_rule
from ascua.bench.check.cases import real_cases, small_cases
from ascua.kernels import hopper, offline, reference
from support import compiled

REAL, (SMALL,) = ([case for case in cases() if case.operation == "delta_rule"] for cases in (real_cases, small_cases))


@pytest.mark.parametrize(
    ("shift", "status"),
    [pytest.param(0, "passed", marks=pytest.mark.slow), pytest.param(1, "failed", marks=pytest.mark.slow)],
)
def test_the_wrong_layer_fails(monkeypatch, shift, status):
    def prepare(*shapes):
        return lambda *arguments: reference.kernels().delta_rule(*shapes)(*arguments[:-1], arguments[-1] - shift)

    monkeypatch.setattr(delta_rule, "own_device", lambda: None)
    monkeypatch.setattr(delta_rule, "kernels_for", lambda _: replace(reference.kernels(), delta_rule=prepare))
    (findings,) = SMALL.prepare()()
    assert findings["status"] == status


@pytest.mark.skipif(bool(compiled.MISSING), reason="compiling for Hopper needs the test extra")
@pytest.mark.optimised
@pytest.mark.exhaustive
@pytest.mark.parametrize("case", REAL, ids=lambda case: case.name)
def test_a_gpus_case_compiles_and_updates_in_place(case):
    states, advance = (
        jax.eval_shape(case.states),
        functools.partial(case.advance_layers, hopper.kernels(), case.size.calls),
    )
    report = offline.compile_for(advance, states, *jax.eval_shape(lambda each: each, case.sample()), donate_argnums=0)
    compiled.check(report)
    assert states.size - states.size // len(states) >= 2**32 and report.temporary_bytes < 2**29
