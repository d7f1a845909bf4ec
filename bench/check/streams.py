"""What a sublayer reads where a token has several residual sums."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...kernels import samples
from ...kernels.backend import Kernels
from ...kernels.check import row_error
from ...kernels.depth_attention import Depth
from ...kernels.read_streams import Gates, Mixer
from .problem import Call, Demand, Problem, bytes_of


class Residual(Problem):
    def error(self, sample: Any, got: Any, want: Any) -> float:
        return float(np.max([row_error(*pair) for pair in zip(got, want, strict=True)]))


@dataclass(frozen=True)
class Reading(Residual):
    operation = "read_streams"

    mixer: Mixer
    tokens: int

    def sample(self) -> tuple[jax.Array, Gates]:
        return samples.random_streams(np.random.default_rng(0), self.tokens, self.mixer)

    def layer(self, kernels: Kernels, sample: tuple[jax.Array, Gates]) -> Gates:
        return jax.tree.map(lambda stack: stack[:1], sample[1])

    def bind(self, kernels: Kernels, sample: Any, **tuning: Any) -> Call:
        return lambda inputs, gates, layer: kernels.read_streams(inputs[0], gates, layer, self.mixer)

    def demand(self, layer: Gates, sms: int) -> Demand:
        values = self.tokens * self.mixer.streams * self.mixer.hidden
        return Demand(bytes_of(layer) + 4 * values, 2 * values * self.mixer.width)


@dataclass(frozen=True)
class DepthAttention(Residual):
    """Over a full bank. Each call is given the same one, so its time includes a copy."""

    operation = "depth_attention"

    entries: int
    tokens: int
    hidden: int

    def sample(self) -> Any:
        return samples.random_bank(np.random.default_rng(0), self.entries, self.tokens, self.hidden)

    def layer(self, kernels: Kernels, sample: Any) -> tuple[jax.Array, jax.Array]:
        return sample[2][:1], sample[3].scale[:1]

    def bind(self, kernels: Kernels, sample: Any, **tuning: Any) -> Call:
        def attend(inputs: Any, stack: Any, layer: jax.Array) -> Any:
            (bank, added, _, norm), depth = inputs, Depth(jnp.int32(self.entries - 1), False, 1)
            return kernels.depth_attention(bank, added, depth, stack[0], replace(norm, scale=stack[1], layer=layer))

        return attend

    def demand(self, layer: Any, sms: int) -> Demand:
        return Demand(bytes_of(layer) + 2 * (self.entries + 1) * self.tokens * self.hidden, 0)
