"""Reading a token's residual streams."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ...kernels import samples
from ...kernels.backend import Kernels
from ...kernels.check import row_error
from ...kernels.read_streams import Gates, Mixer
from .problem import Call, Demand, Problem, bytes_of


@dataclass(frozen=True)
class Reading(Problem):
    operation = "read_streams"

    mixer: Mixer
    tokens: int

    def sample(self) -> tuple[jax.Array, Gates]:
        return samples.random_streams(np.random.default_rng(0), self.tokens, self.mixer)

    def layer(self, kernels: Kernels, sample: tuple[jax.Array, Gates]) -> Gates:
        return jax.tree.map(lambda stack: stack[:1], sample[1])

    def bind(self, kernels: Kernels, sample: Any, **tuning: Any) -> Call:
        return lambda inputs, gates, layer: kernels.read_streams(inputs[0], gates, layer, self.mixer)

    def error(self, sample: Any, got: Any, want: Any) -> float:
        return float(np.max([row_error(*pair) for pair in zip(got, want, strict=True)]))

    def demand(self, layer: Gates, sms: int) -> Demand:
        values = self.tokens * self.mixer.streams * self.mixer.hidden
        return Demand(bytes_of(layer) + 4 * values, 2 * values * self.mixer.width)
