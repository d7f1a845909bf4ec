"""What a compiled program launches on each GPU, and in how many submissions the host hands that over.

A launch is a kernel, a copy or a collective. A submission is one of those outside a CUDA graph, or a whole graph.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from .collectives import KINDS, Instruction, Module

NO_WORK = re.compile(r"parameter|constant|tuple|get-tuple-element|bitcast|.*-done")
UNNAMED = re.compile(r"\w+\(.*\)|shard_map|while|body|cond|closed_call|branch_\w+")  # scopes that JAX adds
THUNK = re.compile(r"^(?P<indent> *)\d+: (?P<kind>k\w+)", re.MULTILINE)


@dataclass(frozen=True)
class Launch:
    kind: str  # "pallas", "xla" or "collective"
    name: str
    shape: str  # of its results
    count: int  # in one step
    source: str  # the file and line that its last operation came from, if XLA still knows
    starts_early: bool | None = None  # by dependent launch; only a Pallas kernel's text tells
    scope: str = ""  # the part of the model, as a profile names it


def launches_of(text: str) -> list[Launch]:
    """In the order of the schedule. Those of a loop stand once, with their count."""
    module, sources = Module(text), _sources(text)

    def describe(each: Instruction, count: int) -> Launch:
        scopes = _attribute(each, "op_name").split("/")
        if "mosaic_gpu_v2" in each.rest:
            kind, name = "pallas", scopes[-2:][0]
        elif each.is_collective_kernel or re.match(KINDS, each.operation):
            kind, name = "collective", scopes[-1] or each.operation
        else:
            kind, name = "xla", f"{each.name} {scopes[-1]}".strip()
        shape = re.sub(r"\{[^}]*\}|/\*.*?\*/", "", each.shape)
        source = sources.get(_attribute(each, "stack_frame_id"), "")
        starts_early = "mosaic_gpu.uses_pdl" in each.rest if kind == "pallas" else None
        named = [scope for scope in scopes[: -2 if kind == "pallas" else -1] if not UNNAMED.fullmatch(scope)]
        return Launch(kind, name, shape, count, source, starts_early, "/".join(named))

    scheduled = _scheduled(module, module.entry)
    return [describe(each, count) for each, count in scheduled if each.operation != "while"]


def submissions_of(text: str, thunks: str) -> int:
    """`thunks` is XLA's dump of the program's thunks, once it has gathered them into graphs: a tree, by indentation."""
    module = Module(text)
    loops = _loops(module, module.entry)
    total, parents = 0, [(-1, 1)]  # the indentation of each, and how often the host submits what is directly in it
    for thunk in THUNK.finditer(thunks):
        depth = len(thunk["indent"])
        while parents[-1][0] >= depth:
            parents.pop()
        times = parents[-1][1]
        if thunk["kind"] == "kWhile":
            parents.append((depth, times * next(loops).trips))
        else:
            parents.append((depth, 0))
            total += 0 if thunk["kind"] == "kAsyncDone" else times
    return total


def _scheduled(module: Module, name: str, count: int = 1) -> Iterator[tuple[Instruction, int]]:
    for each in module.bodies[name]:
        if not NO_WORK.fullmatch(each.operation):
            yield each, count
        if each.operation == "while":
            yield from _scheduled(module, _attribute(each, "body").lstrip("%"), count * each.trips)


def _loops(module: Module, name: str) -> Iterator[Instruction]:
    """In the order of their thunks, so also those in branches."""
    for each in module.bodies[name]:
        if each.operation == "while":
            yield each
        for callee in each.callees:
            yield from _loops(module, callee)


def _attribute(instruction: Instruction, name: str) -> str:
    found = re.search(rf'\b{name}=(?:"([^"]*)"|([%\w.-]+))', instruction.rest)
    return found[1] or found[2] or "" if found else ""


def _sources(text: str) -> dict[str, str]:
    """By the number of a stack frame, from the tables that a module's text starts with."""
    head = text.partition("\n%")[0]
    files = dict(re.findall(r'^(\d+) "(?:.*/ascua/)?(.*\.py)"$', head, re.MULTILINE))
    lines = {
        number: f"{files.get(file, '')}:{line}"
        for number, file, line in re.findall(r"^(\d+) \{file_name_id=(\d+) .*? line=(\d+)", head, re.MULTILINE)
    }
    return {frame: lines[line] for frame, line in re.findall(r"^(\d+) \{file_location_id=(\d+)", head, re.MULTILINE)}
