"""How arrays go from one stage of a pipeline to another: each device sends to its peer, and to no other."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .devices import Devices


class Link:
    """A send waits for its receiver. So every host makes the same calls in the same order, whichever end it has."""

    def __init__(self, source: Devices, target: Devices) -> None:
        self._source, self._target = source, target
        self._ends = Devices([*source.all, *target.all], dp=2)
        self.send = self._ends.jit(_send)

    def carry(self, tree: Any, shapes: Any) -> Any:
        """`shapes` are one device's. The arrays are None on a host that has none of that end's devices."""
        if not self._ends.local:
            return None

        def at_both_ends(like: Any, array: jax.Array | None = None) -> jax.Array:
            sent = [] if array is None else [shard.data for shard in array.addressable_shards]
            blanks = [self._target.zeros(device, like.shape, like.dtype) for device in self._target.local.values()]
            return self._ends.join(sent + blanks)

        arrived = self.send(jax.tree.map(at_both_ends, shapes, *[tree] * bool(self._source.local)))
        return jax.tree.map(self._target.adopt, arrived) if self._target.local else None

    def shapes(self, shapes: Any) -> Any:
        """Of what `send` takes."""
        return self._ends.shapes(shapes)


def _send(tree: Any) -> Any:
    with jax.named_scope("stage_send"):
        return lax.ppermute(tree, "dp", [(0, 1)])


def scatter(tree: Any, tp: int) -> Any:
    """This device's piece of arrays that are whole on each of a rank's, so that a value crosses a link only once."""

    def piece(array: jax.Array) -> jax.Array:
        pieces = jnp.pad(array.ravel(), (0, -array.size % tp)).reshape(tp, -1)
        return pieces[lax.axis_index("tp") if tp > 1 else 0]

    return jax.tree.map(piece, tree)


def scattered(shapes: Any, tp: int) -> Any:
    return jax.tree.map(lambda like: jax.ShapeDtypeStruct((-(-math.prod(like.shape) // tp),), like.dtype), shapes)


def gather(pieces: Any, shapes: Any, tp: int) -> Any:
    """Undoes `scatter`."""

    def whole(piece: jax.Array, like: Any) -> jax.Array:
        joined = lax.all_gather(piece, "tp", tiled=True) if tp > 1 else piece
        return joined[: math.prod(like.shape)].reshape(like.shape)

    with jax.named_scope("stage_gather"):
        return jax.tree.map(whole, pieces, shapes)
