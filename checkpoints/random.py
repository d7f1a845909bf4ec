"""Random weights for any config, for experiments. They are made in their final format, so nothing is quantised."""

import functools
import re
import zlib
from collections.abc import Mapping

import jax
import ml_dtypes
import numpy as np

from ..kernels.weights import COLUMNS_PER_VALUE, FOUR_BITS, INT4_GROUP, Storage, Weights
from ..model.config import Config
from ..model.decoder import Decoder
from ..model.layers.parameters import Role, layer_of
from ..model.vision.config import Vision
from ..model.vision.tower import Tower
from .stored import HEAD, Checkpoint, Stored, expected_tensors, stack_of_one

NOISE_LENGTH = 1_000_003  # a prime, so that no two rows of a matrix are alike
TYPICAL_CODE = {"fp8": 1.0, "int4": 4.3, "mxfp4": 3.0, "nvfp4": 2.9}  # the root mean square of each format's noise
E4M3_ONE, E8M0_ONE = 0x38, 127


def random_checkpoint(config: Config, published: Storage | None, wanted: Mapping[Role, Storage]) -> Checkpoint:
    """In the `wanted` formats, or else as a publisher would have them: all in eight bits, or the experts in four."""
    stored: dict[Role, Storage | None] = {"experts": published, "dense": "fp8" if published == "fp8" else None}
    checkpoint = {}
    for name, shape, role in expected_tensors(Decoder(config)):
        storage = wanted.get(role) or (not _is_left_plain(name, config) and stored.get(role)) or "bfloat16"
        checkpoint[name] = Stored(shape, storage, "random weights", functools.partial(_make, name, shape, storage))
    return checkpoint


def _is_left_plain(name: str, config: Config) -> bool:
    """A hybrid's recurrent layers and indexers are, like any model's head."""
    if not config.delta or ".self_attn." not in name:
        return name == HEAD
    return ".indexer." in name or any(kind.is_recurrent for kind in config.layers[layer_of(name) :][:1])


def random_tower(vision: Vision) -> Checkpoint:
    return {
        name: Stored(shape, "bfloat16", "random weights", functools.partial(_make, name, shape, "bfloat16"))
        for name, shape, _ in expected_tensors(Tower(vision))
    }


def _make(name: str, shape: tuple[int, ...], storage: Storage, rows: range, columns: range = range(0)) -> Weights:
    if len(shape) == 1:
        return stack_of_one(np.full(len(rows), bool(re.search(r"norm\d?\.weight$", name)), ml_dtypes.bfloat16))
    width = len(columns) + -len(columns) % INT4_GROUP if storage in FOUR_BITS else len(columns)
    abstract, size = _abstract((len(rows), width), storage), shape[1] ** -0.5
    first = zlib.crc32(name.encode()) + columns.start // COLUMNS_PER_VALUE[abstract.format]
    runs = np.lib.stride_tricks.sliding_window_view(_noise(storage, size), abstract.values.shape[3])
    values = runs[(first + np.arange(rows.start, rows.stop) * shape[1]) % NOISE_LENGTH]

    def fill(leaf: jax.Array) -> np.ndarray:
        scale = size / TYPICAL_CODE[storage]
        code = E8M0_ONE + round(np.log2(scale)) if storage == "mxfp4" else E4M3_ONE
        return np.full(leaf.shape[2:], code if leaf.dtype == np.uint8 else scale, leaf.dtype)

    scales, gains = jax.tree.map(fill, (abstract.scales, abstract.gains))
    return stack_of_one(values, scales, abstract.format, gains)


@functools.cache
def _abstract(shape: tuple[int, int], storage: Storage) -> Weights:
    return Weights.abstract((1, 1, *shape), storage)


@functools.cache
def _noise(storage: Storage, size: float) -> np.ndarray:
    """Twice over, so that a row can start anywhere in it."""
    rng = np.random.default_rng(0)
    if storage in FOUR_BITS:
        nibbles = rng.choice(np.delete(np.arange(16, dtype=np.uint8), 8), (2, NOISE_LENGTH))  # -8 would skew the mean
        return np.tile(nibbles[0] | nibbles[1] << 4, 2)
    normal = np.tile(rng.standard_normal(NOISE_LENGTH), 2)
    if storage == "fp8":
        return normal.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    return (normal * size).astype(ml_dtypes.bfloat16)
