"""The merge of attention over several devices' pages."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...kernels.attended import Attended
from ...kernels.backend import Kernels
from ...kernels.check import row_error
from ...kernels.merge_parts import pack
from .problem import Call, Demand, Problem, bytes_of


@dataclass(frozen=True)
class Merging(Problem):
    """Each call takes its parts out of a stack, so its time includes a copy."""

    operation = "merge_parts"

    ways: int
    rows: int
    dim: int

    def sample(self) -> jax.Array:
        return jnp.asarray(np.random.default_rng(0).normal(10, 2, (self.ways, self.rows)), jnp.float32)

    def layer(self, kernels: Kernels, sample: jax.Array) -> jax.Array:
        outs = jax.random.normal(jax.random.key(0), (*sample.shape, self.dim), jnp.bfloat16)
        return pack(Attended(outs, sample))[None]

    def bind(self, kernels: Kernels, sample: jax.Array, **tuning: Any) -> Call:
        return lambda _, stack, layer: kernels.merge_parts(stack[layer])

    def error(self, sample: jax.Array, got: np.ndarray, want: np.ndarray) -> float:
        return row_error(got, want)

    def demand(self, layer: Any, sms: int) -> Demand:
        return Demand(bytes_of(layer), 0)
