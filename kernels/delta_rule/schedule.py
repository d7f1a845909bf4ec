"""The runs that one kernel takes. Its two stops cut each run into three legs, and no chunk spans two legs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from . import Runs

LEGS = 3


class Schedule(NamedTuple):
    """The runs that were taken come first. The others are left with no rows, source or target."""

    count: Any  # [1]
    edges: Any  # [S, LEGS + 1]: the rows at which legs start and end
    sources: Any  # [S]
    targets: Any  # [S, LEGS]: where the state goes after each leg

    @classmethod
    def of(cls, runs: Runs, is_taken: jax.Array) -> "Schedule":
        is_taken &= (jnp.diff(runs.starts) > 0) | (runs.targets >= 0).any(axis=1)
        order = jnp.sum(jnp.cumsum(is_taken) <= jnp.arange(len(is_taken))[:, None], axis=1)

        def taken(array: jax.Array, otherwise: int) -> jax.Array:
            return array.at[order].get(mode="fill", fill_value=otherwise)

        targets = jnp.pad(runs.targets, ((0, 0), (0, 1)), constant_values=-1)
        return cls(is_taken.sum(keepdims=True), taken(edges(runs), 0), taken(runs.sources, -1), taken(targets, -1))


def edges(runs: Runs) -> jax.Array:
    firsts = runs.starts[:-1, None]
    return jnp.concatenate([firsts, firsts + runs.stops, runs.starts[1:, None]], axis=1)


def chunks_in_legs(edges: jax.Array, height: int) -> jax.Array:
    return (jnp.diff(edges, axis=-1) + height - 1) // height
