"""From a router's logits to rows sorted by expert. Ranks exchange their choices between the two operations."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax

from ..grouped_matmul import Groups


@dataclass(frozen=True)
class Router:
    experts: int
    per_token: int
    sigmoid_scale: float | None = None  # None: a softmax over the chosen experts, with no bias
    skew: float = 0  # expert i loses skew * ln(1 + i) standard deviations of a token's scores


class ChooseExperts(Protocol):
    def __call__(
        self, logits: jax.Array, biases: jax.Array | None, layer: jax.Array, count: jax.Array, router: Router
    ) -> tuple[jax.Array, jax.Array]:
        """Each token's shares and experts, [T, per token], best first. Of equals, the lower number is better.

        `logits` are [T, experts] in float32. With a sigmoid, biases[layer] are added to choose, but not to weigh.
        Tokens from count[0] on are padding: their experts are -1, and their shares unspecified.
        """
        ...


class Tally(NamedTuple):
    """Where a sort also leaves its groups' sizes, so that to count them takes no launch."""

    sizes: Any  # a jax.Ref of [layers * experts]
    layer: jax.Array


class SortByExpert(Protocol):
    def __call__(
        self, chosen: jax.Array, first: jax.Array, experts: int, tally: Tally | None = None
    ) -> tuple[Groups, jax.Array]:
        """Gives a row to each of the choices [T, per token] that is one of the `experts` from `first` on.

        Also gives each choice's row, or -1. The order within a group is unspecified.
        """
        ...
