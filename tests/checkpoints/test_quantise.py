import jax
import numpy as np
import pytest

from ascua.checkpoints.quantise import quantise
from ascua.kernels.weights import Weights


def round_trip(matrix, storage):
    weights = jax.jit(quantise, static_argnums=1)(matrix, storage)
    assert jax.eval_shape(lambda: weights) == Weights.abstract((1, 1, *matrix.shape), storage)
    return np.asarray(weights.dequantise(0, 0))


def test_fp8_blocks_have_their_own_scales_and_ragged_edges():
    matrix = np.random.default_rng(0).normal(size=(144, 160)).astype(np.float32)
    matrix[100:, :128] *= 1e6
    matrix[:128, 128:] *= 1e-6
    error = np.abs(round_trip(matrix, "fp8") / matrix - 1)
    assert np.quantile(error, 0.999) <= 1 / 16  # three bits of mantissa


def test_searched_scales_beat_scaling_by_the_peak():
    groups = np.random.default_rng(0).standard_t(8, (4096, 32)).astype(np.float32)
    scales = np.take_along_axis(groups, np.abs(groups).argmax(-1, keepdims=True), -1) / -8
    by_peak = np.clip(np.rint(groups / scales), -8, 7) * scales
    searched = round_trip(groups.reshape(-1, 256), "int4").reshape(groups.shape)
    assert np.sum((searched - groups) ** 2) < 0.93 * np.sum((by_peak - groups) ** 2)


def test_int4_values_on_a_grid_are_kept_exactly():
    integers = np.random.default_rng(0).integers(-7, 8, (16, 32))
    integers[::2, 0], integers[1::2, 0] = -8, 7
    matrix = (integers * 0.25).astype(np.float32)
    np.testing.assert_array_equal(round_trip(matrix, "int4"), matrix)


@pytest.mark.parametrize("storage", ["fp8", "int4"])
def test_zeros_stay_zeros(storage):
    assert not round_trip(np.zeros((16, 32), np.float32), storage).any()
