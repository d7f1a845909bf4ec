"""Reading the residual streams, against NumPy in float64."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Shape

from ascua.kernels import check, hopper, offline, reference
from ascua.kernels.paged_attention import Heads
from ascua.kernels.read_streams import Gates, Mixer
from ascua.kernels.samples import random_streams
from support import compiled
from support.backends import backend

FLASH = Mixer(4, 4096, 20, 1e-6, 1e-5)
NARROW, ODD = Mixer(4, 1024, 3, 0.01, 0.1), Mixer(3, 40, 20, 1e-6, 1e-5)  # large epsilons show where they are added


def exact(streams, gates, mixer):
    count, streams = mixer.streams, np.float64(streams)
    projection, scales, bases = (np.float64(each[1]) for each in gates)
    flat = streams.reshape(len(streams), -1)
    normed = flat / np.sqrt(np.mean(flat**2, 1, keepdims=True) + mixer.norm_eps)
    logits = normed @ projection.T * np.repeat(scales, [count, count, count**2]) + bases
    reads, writes, mixes = np.split(np.exp(logits), [count, 2 * count], axis=1)
    mixes = mixes.reshape(-1, count, count)
    mixes = mixes / mixes.sum(2, keepdims=True) + mixer.eps
    for axis in [1] + [2, 1] * (mixer.rounds - 1):
        mixes /= mixes.sum(axis, keepdims=True) + mixer.eps
    read = np.einsum("ts,tsh->th", reads / (1 + reads) + mixer.eps, streams)
    return read, np.concatenate([(2 * writes / (1 + writes))[:, None], mixes], axis=1)


@pytest.mark.parametrize(
    ("name", "tokens", "mixer"),
    [
        ("reference", 3, NARROW),
        ("hopper", 3, ODD),
        pytest.param("hopper", 2, NARROW, marks=pytest.mark.slow),
        pytest.param("hopper", 10, FLASH, marks=pytest.mark.exhaustive),
    ],
)
def test_the_input_and_the_weights(name, tokens, mixer):
    streams, gates = random_streams(np.random.default_rng(0), tokens, mixer)
    results = jax.jit(backend(name).read_streams, static_argnums=3)(streams, gates, jnp.int32(1), mixer)
    for got, want in zip(results, exact(streams, gates, mixer), strict=True):
        assert got.shape == want.shape and check.row_error(np.asarray(got), want) < 1e-4


@pytest.mark.slow
def test_start_up_finds_transposed_mixing():
    def wrong(*arguments):
        read, weights = reference.kernels().read_streams(*arguments)
        return read, weights.at[:, 1:].set(weights[:, 1:].mT)

    needs = check.Needs(jnp.bfloat16, jnp.bfloat16, Heads(1, 1, 64, 1), frozenset(), mixer=ODD)
    assert check.checks(needs)["read_streams"](dataclasses.replace(reference.kernels(), read_streams=wrong)) > 0.1


@pytest.mark.optimised
@pytest.mark.skipif(bool(compiled.MISSING), reason="compiling for Hopper needs the CUDA packages")
@pytest.mark.parametrize(("tokens", "dtype"), compiled.sampled([(1, jnp.bfloat16), (8192, jnp.float32)], 2))
def test_it_compiles_to_two_launches(tokens, dtype):
    def read(*arguments):
        return hopper.kernels().read_streams(*arguments, FLASH)

    gates = Gates(*(Shape((45, *shape), dtype) for shape in [(24, 4 * 4096), (3,), (24,)]))
    report = offline.compile_for(read, Shape((tokens, 4, 4096), jnp.float32), gates, compiled.integers())
    compiled.check(report)
    assert re.findall(r" (fusion|copy|custom-call)\(", report.program.as_text()) == ["custom-call"] * 2
