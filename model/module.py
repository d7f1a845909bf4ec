"""The base of every module. A planner builds hundreds of decoders, so building and walking one must be quick."""

from collections.abc import Iterator
from typing import Any

from flax import nnx


class Module(nnx.Module, pytree=False):
    """It is split and merged, but never passed to JAX. Flax's checks for that took most of the time to build one."""

    def __init_subclass__(cls, **more: Any) -> None:
        super().__init_subclass__(pytree=False, **more)


def modules_of(module: nnx.Module) -> Iterator[nnx.Module]:
    """All those within it, by their attributes' names, and then itself. Unlike Flax, it visits nothing else."""
    attributes = vars(module)
    for name in sorted(attributes):
        if nnx.Module in type(attributes[name]).__mro__:
            yield from modules_of(attributes[name])
    yield module
