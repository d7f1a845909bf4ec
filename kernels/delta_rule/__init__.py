"""The recurrence of Kimi Delta Attention, over a ragged batch of runs of rows.

Each head has a state S of [values, keys]. With q and k of unit length, and q also divided by sqrt(dim), a row does

    S = S * exp(log_decay);  u = beta * (v - S @ k);  S = S + outer(u, k);  out = S @ q
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

EPS = 1e-6  # added to a query's or key's sum of squares
WIDTH = 128  # of the states that the Hopper kernels take


@dataclass(frozen=True)
class DeltaHeads:
    count: int
    dim: int


class Runs(NamedTuple):
    """S runs of rows, one after another. All arrays are int32. Padding runs have no rows, and store nothing.

    A target may be its own run's source, but no other run's source or target. Runs may share a source.
    """

    starts: jax.Array  # [S + 1]: rows from starts[-1] on are padding, which may hold NaN
    sources: jax.Array  # [S]: the state that a run starts from; negative for zeros
    stops: (
        jax.Array
    )  # [S, 2]: ascending counts of the run's rows, from 0 to its length, after which its state is stored
    targets: jax.Array  # [S, 2]: to these states, in this order; negative to store nothing


# (queries, keys, values, log_decays, betas, states, layer) -> (out, states)
#
# queries, keys, values and out are [rows, heads, dim] in the activations' type. The first two are not yet normalised.
# log_decays [rows, heads, dim], at most 0, and betas [rows, heads] are float32. Padding rows of out may hold anything.
# states is [layers, states, heads, width, width] in float32, and is updated in place. Its width is at least dim, and
# past dim it holds zeros. The Hopper kernels need a width of WIDTH, and leave other states to the portable path. So a
# smaller model may pad its states for them, but never its rows.
Advance = Callable[
    [jax.Array, jax.Array, jax.Array, jax.Array, jax.Array, jax.Array, jax.Array], tuple[jax.Array, jax.Array]
]


class DeltaRule(Protocol):
    def __call__(self, runs: Runs, rows: int, heads: DeltaHeads) -> Advance:
        """Divides the work once per step. Rows after a run's last stop are computed, but change no state."""
        ...


class Rows(NamedTuple):
    """A layer's first five arguments."""

    queries: Any
    keys: Any
    values: Any
    log_decays: Any
    betas: Any

    def widened(self, width: int) -> "Rows":
        """With zeros, which leave a state's padding as it is."""
        padding = (0, 0), (0, 0), (0, width - self.keys.shape[2])
        queries, keys, values, log_decays = (jnp.pad(each, padding) for each in self[:4])
        return Rows(queries, keys, values, log_decays, self.betas)


def gathering(advance: Callable[[Rows, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]) -> Advance:
    """For an implementation that takes (rows, states, layer)."""
    return lambda *arguments: advance(Rows(*arguments[:5]), arguments[5], jnp.asarray(arguments[6], jnp.int32))
