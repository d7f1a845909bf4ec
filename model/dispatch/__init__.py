"""The strategies of `--dispatch`. Each is a module here, or a file of the user's, with a class `Dispatch`.

model/exchange.py has their interface, and docs/strategies.md adds one. This file imports no JAX.
"""

import functools
import hashlib
import importlib
import pkgutil
import runpy
from pathlib import Path
from typing import Any

STRATEGIES = tuple(module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__))


def check_name(name: str) -> None:
    if name not in ("auto", *STRATEGIES) and not (name.endswith(".py") and Path(name).expanduser().is_file()):
        raise ValueError(f"--dispatch must be one of auto, {', '.join(STRATEGIES)}, or a .py file, not {name!r}")


def find_strategy(name: str) -> Any:
    """Its class."""
    if name in STRATEGIES:
        return importlib.import_module(f".{name.replace('-', '_')}", __name__).Dispatch
    return _run(path := Path(name).expanduser(), path.read_bytes())


def digest_of(name: str) -> str:
    """By which hosts know that they have the same file."""
    return hashlib.sha256(Path(name).expanduser().read_bytes()).hexdigest()[:16] if name.endswith(".py") else ""


@functools.cache
def _run(path: Path, source: bytes) -> Any:
    """Again only if its `source` has changed."""
    if "Dispatch" not in (names := runpy.run_path(str(path))):
        raise ValueError(f"{path} has no class Dispatch; see docs/strategies.md")
    return names["Dispatch"]
