"""What a sublayer reads of a token's residual streams (mHC), and the weights with which it then writes to them."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax


@dataclass(frozen=True)
class Mixer:
    streams: int
    hidden: int
    rounds: int  # of Sinkhorn's normalisation
    eps: float  # added to weights, and to the sums that divide them
    norm_eps: float

    @property
    def width(self) -> int:
        return (2 + self.streams) * self.streams


class Gates(NamedTuple):
    """They make a token's logits from all its streams, after an RMS norm."""

    projections: jax.Array  # [layers, width, streams * hidden]
    scales: jax.Array  # [layers, 3]
    bases: jax.Array  # [layers, width]


class ReadStreams(Protocol):
    def __call__(self, streams: jax.Array, gates: Gates, layer: jax.Array, mixer: Mixer) -> tuple[jax.Array, jax.Array]:
        """From [tokens, streams, hidden]: the sublayer's input, and weights [tokens, 1 + streams, streams].

        Their row 0 is what each stream gets of the sublayer's output, and row 1 + i what each gets of stream i. The
        streams, the arithmetic and the results are float32.
        """
        ...
