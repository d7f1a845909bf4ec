"""A checkpoint as the loader sees it, whatever is on disk: each tensor under its published name, read on demand."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import numpy as np
from flax import nnx

from ..kernels.weights import Format, Storage, Weights
from ..model.decoder import Decoder
from ..model.parameters import Linear, Role, Table

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]  # once dequantised
    storage: Storage
    origin: str  # the file, for errors
    read: Callable[[], Weights]  # a stack of one, in NumPy arrays


Checkpoint = dict[str, Stored]


def stack_of_one(
    values: np.ndarray, scales: np.ndarray | None = None, format: Format = "plain", gains: np.ndarray | None = None
) -> Weights:
    weights = Weights(values, scales, format, gains)  # pyright: ignore[reportArgumentType]
    return jax.tree.map(lambda array: array[None, None], weights)


def holders(decoder: Decoder) -> list[Linear | Table]:
    return [module for _, module in nnx.iter_modules(decoder) if isinstance(module, Linear | Table)]


def expected_tensors(decoder: Decoder) -> Iterator[tuple[str, tuple[int, ...], Role]]:
    for source in (holder.source for holder in holders(decoder)):
        for layer, expert in np.ndindex(len(source.stack.prefixes), source.experts):
            for name, (_, shape) in zip(source.names(layer, expert), source.parts, strict=True):
                yield name, shape, source.role


def layer_of(name: str) -> int:
    """-1 outside the layers."""
    match = re.match(r"model\.layers\.(\d+)\.", name)
    return int(match[1]) if match else -1
