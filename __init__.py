"""Ascua: a JAX inference server for mixture-of-experts models."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .server.local import Engine

__all__ = ["Engine"]
__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    # Imported on demand: the HTTP process needs no JAX, and the kernels need no tokenizer.
    if name == "Engine":
        from .server.local import Engine

        return Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
