"""What the estimates suppose things to cost, and times that remember which work and which cost they came from."""

from collections import defaultdict
from dataclasses import dataclass, field, fields
from typing import Any

Number = Any  # a float, or an array with one for each of many cases


def _cost(default: float, meaning: str) -> Any:
    return field(default=default, metadata={"meaning": meaning})


@dataclass(frozen=True)
class Costs:
    """Assumed, until `ascua plan --calibrate` replaces some. A share is of the maker's peak."""

    pallas_seconds: float = _cost(4.5e-6, "the latency of Pallas launches")
    xla_seconds: float = _cost(1.7e-6, "the latency of XLA's launches")
    submission_seconds: float = _cost(10e-6, "the host's submissions outside a CUDA graph")
    all_reduce_seconds: float = _cost(8e-6, "the latency of XLA's all-reduce")
    nccl_seconds: float = _cost(15e-6, "NCCL's latency within a host")
    network_seconds: float = _cost(30e-6, "the latency between hosts")
    turn_seconds: float = _cost(1e-3, "the host's turn between a pipeline's tokens")
    recurrent_row_seconds: float = _cost(5e-8, "the order of a recurrent layer's rows")
    matmul_memory_share: float = _cost(0.75, "memory bandwidth in matmuls")
    attention_memory_share: float = _cost(0.75, "memory bandwidth in attention")
    other_memory_share: float = _cost(0.75, "memory bandwidth between kernels")
    matmul_flops_share: float = _cost(0.6, "arithmetic in matmuls")
    attention_flops_share: float = _cost(0.75, "arithmetic in attention")  # whose padding is counted apart
    link_share: float = _cost(0.8, "NVLink's bandwidth")
    network_share: float = _cost(0.8, "the bandwidth between hosts")


MEANINGS = {each.name: each.metadata["meaning"] for each in fields(Costs)}
# The parts that a breakdown has, and the work in each.
PARTS = {
    "weights": ("the experts", "the dense layers"),
    "attention": ("attending", "choosing tokens", "recurrence"),
    "collectives": ("the sums across devices", "dispatch to the experts", "sharing contexts", "hops between stages"),
    "launches": ("launches",),
    "sampling": ("sampling",),
    "draft head": ("the draft head",),
    "waiting": ("waiting",),
}
RARE_PARTS = ("draft head", "waiting")


class Times:
    """Seconds, by a kind of work in PARTS and the name of the cost that sets them."""

    def __init__(self, terms: dict[tuple[str, str], Number] | None = None) -> None:
        self.terms = terms or {}

    def add(self, work: str, cost: str, seconds: Number) -> None:
        self.terms[work, cost] = self.terms.get((work, cost), 0) + seconds

    def add_longer(self, work: str, times: Number, **bounds: Number) -> None:
        """So many `times` the longer of two bounds, each given under its cost's name."""
        (first, one), (second, other) = bounds.items()
        self.add(work, first, times * one * (one >= other))
        self.add(work, second, times * other * (one < other))

    def __add__(self, other: "Times") -> "Times":
        both = Times(dict(self.terms))
        for key, seconds in other.terms.items():
            both.add(*key, seconds)
        return both

    def __mul__(self, factor: Number) -> "Times":
        return Times({key: seconds * factor for key, seconds in self.terms.items()})

    def counted_as(self, work: str) -> "Times":
        return Times({(work, cost): seconds for cost, seconds in self.by_cost().items()})

    @property
    def total(self) -> Number:
        return sum(self.terms.values())

    def by_cost(self) -> dict[str, Number]:
        costs = defaultdict[str, Number](float)
        for (_, cost), seconds in self.terms.items():
            costs[cost] = costs[cost] + seconds
        return dict(costs)

    def by_part(self) -> dict[str, float]:
        """Of one case."""
        parts = {part: float(self.of_parts(part)) for part in PARTS}
        return {part: seconds for part, seconds in parts.items() if seconds or part not in RARE_PARTS}

    def of_parts(self, *parts: str) -> Number:
        return sum(seconds for part in parts for seconds in self._of(part).values())

    def binds(self) -> str:
        """Of one case: its largest part, and the largest term of that."""
        parts = self.by_part()
        terms = self._of(part := max(parts, key=parts.__getitem__))
        work, cost = max(terms, key=terms.__getitem__)
        chiefly = f"chiefly {work}, " * (len(PARTS[part]) > 1)
        return f"{part} ({parts[part] / sum(parts.values()):.0%}), {chiefly}bound by {MEANINGS[cost]}"

    def _of(self, part: str) -> dict[tuple[str, str], Number]:
        return {key: seconds for key, seconds in self.terms.items() if key[0] in PARTS[part]}
