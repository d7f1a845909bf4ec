"""An all-to-all in which each pair of devices exchanges a number of rows of its own. It runs inside `shard_map`."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Slices(NamedTuple):
    """[devices] each, as `lax.ragged_all_to_all` takes them."""

    starts: jax.Array  # of what goes to each device, among this one's rows
    sizes: jax.Array
    targets: jax.Array  # where it starts there
    coming: jax.Array  # the sizes of what comes from each


def ragged_all_to_all(rows: jax.Array, room: int, slices: Slices, axes: tuple[str, ...], longest: int) -> jax.Array:
    """Gives `room` rows, of which those that nobody sent may hold anything. No slice is longer than `longest`."""
    return lax.platform_dependent(
        rows,
        lax.empty((room, *rows.shape[1:]), rows.dtype),
        *slices,
        cpu=functools.partial(emulated, axis_name=axes, longest=longest),
        default=functools.partial(lax.ragged_all_to_all, axis_name=axes),
    )


def emulated(rows: jax.Array, out: jax.Array, *given: jax.Array, axis_name: tuple[str, ...], longest: int) -> jax.Array:
    """XLA lacks the primitive on a CPU. This pads every slice to the longest, so it saves no bytes."""
    slices, steps = Slices(*given), jnp.arange(longest)
    taken = jnp.where(steps < slices.sizes[:, None], slices.starts[:, None] + steps, len(rows))
    sent = rows.at[taken].get(mode="fill"), slices.targets
    got, starts = (lax.all_to_all(each, axis_name, 0, 0, tiled=True) for each in sent)
    return out.at[jnp.where(steps < slices.coming[:, None], starts[:, None] + steps, len(out))].set(got, mode="drop")
