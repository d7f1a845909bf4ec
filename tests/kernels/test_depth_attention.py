"""Attention residuals. tests/model/test_hybrids.py holds the reference to NeMo."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ascua.kernels import hopper, offline, reference
from ascua.kernels.depth_attention import Depth
from ascua.kernels.samples import random_bank
from support import compiled
from support.backends import backend


@pytest.mark.parametrize(
    ("tokens", "hidden", "depth"),
    [
        (2, 256, Depth(3, True, 3)),
        pytest.param(7, 128, Depth(3, False, 3), marks=pytest.mark.exhaustive),
        pytest.param(1, 512, Depth(0, False, 12), marks=pytest.mark.exhaustive),
    ],
)
def test_hopper_agrees_with_the_reference(tokens, hidden, depth):
    bank, added, *weights = random_bank(np.random.default_rng(0), 4, tokens, hidden)
    got, want = (
        each.depth_attention(bank, added, depth, *weights) for each in (backend("hopper"), reference.kernels())
    )
    np.testing.assert_allclose(got[0], want[0], atol=1e-4, equal_nan=False)
    np.testing.assert_array_equal(got[1], want[1])


@pytest.mark.parametrize("tokens", [pytest.param(8192, marks=[*compiled.MARKS, pytest.mark.slow])])
def test_k3s_compiles_to_one_launch_in_place(tokens):
    def attend(bank, added, layer, *weights):
        return hopper.kernels().depth_attention(bank, added, Depth(layer, True, 12), *weights)

    _, _, *weights = jax.eval_shape(lambda: random_bank(np.random.default_rng(0), 1, 1, 7168))
    rows = (jax.ShapeDtypeStruct((*entries, tokens, 7168), jnp.bfloat16) for entries in ([9], []))
    report = offline.compile_for(attend, *rows, compiled.integers(), *weights, donate_argnums=0)
    compiled.check(report)
    assert len(report.kernels) == 1 and report.temporary_bytes < 1024
