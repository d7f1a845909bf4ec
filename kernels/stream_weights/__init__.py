"""The weights with which a sublayer reads and writes a token's residual streams (mHC)."""

from dataclasses import dataclass
from typing import Protocol

import jax


@dataclass(frozen=True)
class Mixer:
    streams: int
    values: int  # in all of a token's streams
    rounds: int  # of Sinkhorn's normalisation
    eps: float  # added to weights, and to the sums that divide them
    norm_eps: float

    @property
    def width(self) -> int:
        return (2 + self.streams) * self.streams


class StreamWeights(Protocol):
    def __call__(
        self,
        products: jax.Array,
        squares: jax.Array,
        scales: jax.Array,
        bases: jax.Array,
        layer: jax.Array,
        mixer: Mixer,
    ) -> jax.Array:
        """[tokens, 2 + streams, streams], in float32 like the arguments.

        Row 0 is what the sublayer reads of each stream, row 1 what each gets of its output, and row 2 + i what each
        gets of stream i. `products` [tokens, width or more] are projections of the streams, and are RMS-normed by the
        sums of the streams' `squares` [tokens]. `scales` [layers, 3] and `bases` [layers, width] make logits of them.
        """
        ...
