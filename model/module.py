"""The base of every module. A planner builds hundreds of decoders, so building and walking one must be quick."""

from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx


class Module(nnx.Module, pytree=False):
    """Flax's own pytrees check each attribute as it is set, which takes most of the time. So JAX splits these."""

    def __init_subclass__(cls, **more: Any) -> None:
        super().__init_subclass__(pytree=False, **more)
        jax.tree_util.register_pytree_node(cls, _flatten, lambda graph, states: nnx.merge(graph, *states))


def modules_of(module: nnx.Module) -> Iterator[nnx.Module]:
    """All those within it, by their attributes' names, and then itself. Unlike Flax, it visits nothing else."""
    attributes = vars(module)
    for name in sorted(attributes):
        if nnx.Module in type(attributes[name]).__mro__:
            yield from modules_of(attributes[name])
    yield module


def _flatten(module: Module) -> tuple[list[Any], Any]:
    graph, state = nnx.split(module)
    return [state], graph
