"""The base of every module. A planner builds hundreds of decoders, so building and walking one must be quick."""

from typing import Any

import jax
from flax import nnx


class Module(nnx.Module, pytree=False):
    """Flax checks each attribute of its own pytrees as it is set, which takes most of the time. JAX splits these."""

    __setattr__ = object.__setattr__

    def __init_subclass__(cls, **more: Any) -> None:
        super().__init_subclass__(pytree=False, **more)
        jax.tree_util.register_pytree_node(cls, _flatten, lambda graph, states: nnx.merge(graph, *states))


def modules_of(module: nnx.Module) -> list[nnx.Module]:
    """All those within it, by their attributes' names, and then itself. Unlike Flax, it visits nothing else."""
    own = sorted(item for item in vars(module).items() if nnx.Module in type(item[1]).__mro__)
    return [*(inner for _, each in own for inner in modules_of(each)), module]


def _flatten(module: Module) -> tuple[list[Any], Any]:
    graph, state = nnx.split(module)
    return [state], graph
