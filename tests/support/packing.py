"""Quantises a matrix as publishers store it, from each format's description and with none of Ascua's code.

Each function gives the tensors by the suffix of their names, and the matrix that they stand for.
"""

import ml_dtypes
import numpy as np

E4M3 = ml_dtypes.float8_e4m3fn
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


def block_fp8(matrix):
    n, k = matrix.shape
    scales = np.array(
        [[np.abs(matrix[i : i + 128, j : j + 128]).max() / 448 for j in range(0, k, 128)] for i in range(0, n, 128)]
    )
    scales *= 1 + np.arange(scales.size, dtype=np.float32).reshape(scales.shape) % 5  # so that a mix-up shows
    spread = scales[np.arange(n)[:, None] // 128, np.arange(k) // 128]
    values = (matrix / spread).astype(E4M3)
    return {"weight": values, "weight_scale_inv": scales}, values.astype(np.float32) * spread


def channel_fp8(matrix):
    scales = (np.abs(matrix).max(1, keepdims=True) / 440).astype(ml_dtypes.bfloat16)
    values = (matrix / scales.astype(np.float32)).astype(E4M3)
    return {"weight": values, "weight_scale": scales}, values.astype(np.float32) * scales.astype(np.float32)


def pack_int4(integers):
    """Column 8j + c, plus 8, is bits 4c to 4c + 3 of word j."""
    nibbles = (integers + 8).astype(np.uint32).reshape(len(integers), -1, 8)
    return (nibbles << 4 * np.arange(8, dtype=np.uint32)).sum(-1, dtype=np.uint32).view(np.int32)


def int4(matrix):
    scales = (np.abs(matrix).reshape(len(matrix), -1, 32).max(-1) / 7.5).astype(ml_dtypes.bfloat16)
    spread = scales.astype(np.float32).repeat(32, 1)
    integers = np.clip(np.rint(matrix / spread), -8, 7)
    tensors = {"weight_packed": pack_int4(integers), "weight_scale": scales, "weight_shape": np.array(matrix.shape)}
    return tensors, integers * spread


def pack_fp4(numbers):
    """Bit 3 is the sign and the rest index E2M1. The even column is the low half of a byte."""
    nibbles = (np.searchsorted(E2M1, np.abs(numbers)) + 8 * np.signbit(numbers)).astype(np.uint8)
    return nibbles[:, ::2] | nibbles[:, 1::2] << 4


def nvfp4(matrix):
    """As NVIDIA's Model Optimizer names it."""
    gain = np.float32(np.abs(matrix).max() / (6 * 448))
    scales = (np.abs(matrix).reshape(len(matrix), -1, 16).max(-1) / (6 * gain)).astype(E4M3)
    spread = scales.astype(np.float32).repeat(16, 1) * gain
    numbers = np.copysign(E2M1[np.abs(np.abs(matrix / spread)[..., None] - E2M1).argmin(-1)], matrix)
    tensors = {"weight": pack_fp4(numbers), "weight_scale": scales, "weight_scale_2": np.array(gain)}
    return tensors | {"input_scale": np.array(gain)}, numbers * spread


def compressed_nvfp4(matrix):
    """As compressed-tensors names it."""
    tensors, dequantised = nvfp4(matrix)
    renamed = {"weight_packed": tensors["weight"], "weight_scale": tensors["weight_scale"]}
    return renamed | {"weight_global_scale": 1 / tensors["weight_scale_2"].reshape(1)}, dequantised


def mxfp4(matrix):
    """A scale is 2 to the power of its byte less 127."""
    powers = np.ceil(np.log2(np.abs(matrix).reshape(len(matrix), -1, 32).max(-1) / 6))
    spread = np.exp2(powers).repeat(32, 1)
    numbers = np.copysign(E2M1[np.abs(np.abs(matrix / spread)[..., None] - E2M1).argmin(-1)], matrix)
    return {"weight_packed": pack_fp4(numbers), "weight_scale": (powers + 127).astype(np.uint8)}, numbers * spread
