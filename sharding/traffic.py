"""What collectives move, for the planner."""

from typing import NamedTuple

from .split import Split


class Collective(NamedTuple):
    kind: str  # as XLA calls it
    axes: tuple[str, ...]  # of the mesh, along which its devices lie
    sent: float  # the bytes that leave each device


def gathering(split: Split, size: float) -> list[Collective]:
    """Of `Split.gather`, if a rank's rows take so many bytes."""
    return [_spread("all-gather", split, size)] * (split.ranks > 1)


def reducing(split: Split, size: float) -> list[Collective]:
    """Likewise of `Split.reduce`."""
    if split.spans == ("tp",):
        return [Collective("all-reduce", ("tp",), 2 * (1 - 1 / split.ways) * size)]
    return [_spread("reduce-scatter", split, size)] * (split.ranks > 1) + joining(split, size)


def joining(split: Split, size: float) -> list[Collective]:
    """A rank's devices each have a stretch of its rows, and get the others."""
    return [Collective("all-gather", ("tp",), (1 - 1 / split.mesh.tp) * size)] * ("tp" in split.spans)


def _spread(kind: str, split: Split, size: float) -> Collective:
    """Between one device's part of its rank's rows and all ranks'."""
    return Collective(kind, split.spans, (1 - 1 / split.ways) * split.ranks * size)
