"""The collectives of a compiled program, from its text."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

KINDS = "all-reduce|all-gather|reduce-scatter|all-to-all|ragged-all-to-all|collective-permute|collective-broadcast"
COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*)")
CALLEES = re.compile(r"(?:body|condition|calls|to_apply|\w+_computations?)=(%[\w.-]+|\{[^}]*\})")
ARRAY = re.compile(r"\b[a-z]+(\d*)\w*\[([\d,]*)\]")


@dataclass(frozen=True)
class Collective:
    kind: str
    bytes: int  # of its largest array on one GPU, be that an operand or the result
    count: int  # in one step


def collectives_of(text: str) -> list[Collective]:
    found = COMPUTATION.findall(text)
    bodies = {
        name: [match.groups() for match in map(INSTRUCTION.match, body.splitlines()) if match]
        for _, name, body in found
    }
    counts = Counter[tuple[str, int]]()
    for kind, size, times in _walk(bodies, next(name for is_entry, name, _ in found if is_entry), 1):
        counts[kind, size] += times
    collectives = [Collective(kind, size, count) for (kind, size), count in counts.items()]
    return sorted(collectives, key=lambda each: -each.bytes * each.count)


def _walk(bodies: dict[str, list[tuple[str, ...]]], name: str, times: int) -> Iterator[tuple[str, int, int]]:
    shapes = {own: shape for own, shape, _, _ in bodies[name]}
    for _, shape, operation, rest in bodies[name]:
        if kind := re.fullmatch(f"({KINDS})(-start)?", operation):
            operands = sum(_bytes(shapes[each]) for each in re.findall(r"%([\w.-]+)", rest.partition(")")[0]))
            returned = _bytes(shape) - (operands if kind[2] else 0)  # a start gives its operands back too
            yield kind[1], max(operands, returned), times
        trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
        for callee in re.findall(r"%([\w.-]+)", " ".join(CALLEES.findall(rest))):
            yield from _walk(bodies, callee, times * int(trips[1] if trips else 1))


def _bytes(shape: str) -> int:
    arrays = ARRAY.findall(shape)
    return sum(int(bits or 8) * math.prod(int(size or 1) for size in sizes.split(",")) // 8 for bits, sizes in arrays)
