"""`ascua check`'s cases of the delta rule."""

from dataclasses import replace

import pytest

from ascua.bench.check import delta_rule
from ascua.bench.check.cases import small_cases
from ascua.kernels import reference

(SMALL,) = (case for case in small_cases() if case.operation == "delta_rule")


@pytest.mark.slow
@pytest.mark.parametrize(("shift", "status"), [(0, "passed"), (1, "failed")])
def test_the_wrong_layer_fails(monkeypatch, shift, status):
    def prepare(*shapes):
        return lambda *arguments: reference.kernels().delta_rule(*shapes)(*arguments[:-1], arguments[-1] - shift)

    monkeypatch.setattr(delta_rule, "own_device", lambda: None)
    monkeypatch.setattr(delta_rule, "kernels_for", lambda _: replace(reference.kernels(), delta_rule=prepare))
    (findings,) = SMALL.prepare()()
    assert findings["status"] == status
