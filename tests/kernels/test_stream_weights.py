"""The residual streams' weights. tests/model/test_hybrids.py holds the reference to transformers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ascua.kernels import hopper, offline, reference
from ascua.kernels.samples import random_products
from ascua.kernels.stream_weights import Mixer
from support import compiled
from support.backends import backend

FLASH = Mixer(streams=4, values=16384, rounds=20, eps=1e-6, norm_eps=1e-5)


@pytest.mark.parametrize(
    ("tokens", "mixer"), [(2, FLASH), pytest.param(26, Mixer(2, 64, 1, 0.01, 0.1), marks=pytest.mark.exhaustive)]
)
def test_hopper_agrees_with_the_reference(tokens, mixer):
    products, *rest = random_products(np.random.default_rng(0), tokens, mixer)
    inputs = products.at[0].multiply(100), *rest, jnp.int32(1)  # exponentials of that token's logits would overflow
    got, want = (each.stream_weights(*inputs, mixer) for each in (backend("hopper"), reference.kernels()))
    np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-6, equal_nan=False)


@pytest.mark.parametrize("tokens", [pytest.param(8192, marks=[*compiled.MARKS, pytest.mark.slow])])
def test_it_compiles_to_one_launch(tokens):
    inputs = random_products(np.random.default_rng(0), tokens, FLASH)
    weigh = functools.partial(hopper.kernels().stream_weights, mixer=FLASH)
    report = offline.compile_for(weigh, *jax.eval_shape(lambda: (*inputs, jnp.int32(1))))
    compiled.check(report)
    assert len(report.kernels) == 1 and " fusion(" not in report.program.as_text()
