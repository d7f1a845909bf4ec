"""The one table from the model's logical axes to the mesh's, and how it is overridden. Imports no JAX."""

import tomllib
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from .files import read_text

Rules = dict[str, tuple[str, ...]]

RULES: Rules = {
    "heads": ("tp",),
    "experts": ("ep",),
    "expert_width": ("etp",),
    "shared_width": ("dp", "tp"),  # of the expert that every token goes through
    "mlp_width": ("dp", "tp"),  # of a layer without experts
    "embedding_vocab": ("dp", "tp"),
    "head_vocab": ("dp", "tp"),
}
MOST_FILE_BYTES = 2**16


def read_rules(given: str | PathLike[str] | Mapping[str, Any]) -> Rules:
    """The table, with the entries of a TOML file or a mapping in place of its own."""
    origin = "sharding" if isinstance(given, Mapping) else given
    try:
        changes = given if isinstance(given, Mapping) else tomllib.loads(read_text(Path(given), MOST_FILE_BYTES))
        rules = RULES | {name: _read_rule(name, axes) for name, axes in changes.items()}
        _check_experts(rules["experts"] + rules["expert_width"])
    except ValueError as error:
        raise ValueError(f"{origin}: {error}") from error
    return rules


def _read_rule(name: str, given: Any) -> tuple[str, ...]:
    if name not in RULES:
        raise ValueError(f"{name!r} is not a logical axis; they are {', '.join(RULES)}")
    allowed = ("tp",) if name == "heads" else ("dp", "tp", "ep", "etp") if name.startswith("expert") else ("dp", "tp")
    axes = [given] if isinstance(given, str) else [] if given is None else given
    if not isinstance(axes, list | tuple) or any(axis not in allowed or axes.count(axis) > 1 for axis in axes):
        raise ValueError(f"{name} may be split over {', '.join(allowed)}, or over nothing as [], but is {given!r}")
    return tuple(axis for axis in allowed if axis in axes)


def _check_experts(axes: tuple[str, ...]) -> None:
    if len(set(axes)) < len(axes):
        raise ValueError("experts and expert_width must not be split over the same axis")
    if {"dp", "tp"} & set(axes) and {"ep", "etp"} & set(axes):
        raise ValueError(
            "experts and expert_width take either dp and tp, or ep and etp: both pairs are the same devices"
        )
