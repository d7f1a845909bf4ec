"""Counts what the portable kernels cost, from a forward pass compiled for absent GPUs with INT4 experts and FP8 pages.

python -m ascua.bench.portable MODEL [--gpu a100] [--gpus 16] [--mesh AXES] [--tokens 64] [--kv-tokens N]
"""

import argparse
import json
import math
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..checkpoints.stored import linears
from ..kernels import offline, portable
from ..kernels.grouped_matmul.portable import FUSED_ROWS, fused_lengths, plan_visits
from ..kernels.routing import Router
from ..kernels.routing.reference import choose_experts
from ..kernels.sparse_attention.portable import TILE
from ..kernels.turns import MOST_STRIDES
from ..model.layers.parameters import Linear
from ..server.engine.options import Options
from ..server.engine.planner.machine import suppose_machine
from ..server.engine.planner.memory import own_size, size_of
from ..server.engine.planner.meshes import Planner
from ..server.engine.runner.compiling import Compiler
from ..server.engine.runner.programs import Programs
from ..sharding.devices import Devices
from .plan.collectives import ARRAY, Instruction, Module, _bytes
from .plan.opening import describe

LARGE = 2**26  # bytes; a smaller stack is too easily the size of some activation
SKEWS = 0, 0.5, 1  # of routing, as `Router` has it
DRAWS = 10  # of routing, for each skew


def count(model: str, gpu: str, gpus: int, mesh: str | None, tokens: int, kv_tokens: int | None) -> dict[str, Any]:
    """`tokens` are the whole replica's. Waits and reads are counted only if they could all be decodes."""
    options = Options(mesh=mesh, weights="int4", kv_dtype="fp8", kv_tokens=kv_tokens, speculate="ngram")
    machine, kernels = suppose_machine(gpu, gpus, 8, options), portable.kernels()
    chosen = Planner(describe(model, options, machine, kernels)[0], options, machine, kernels).choose()
    decoder, limits = chosen.decoder, chosen.footprint.limits
    buckets = {limits.ranks * bucket: bucket for bucket in limits.token_buckets}
    if tokens not in buckets:
        raise ValueError(f"on {chosen.mesh}, --tokens must be one of {', '.join(map(str, buckets))}")
    if not decoder.config.routing:
        raise ValueError(f"{model} has no experts")
    devices = Devices(offline.absent_devices(gpu, gpus // machine.per_host, machine.per_host), limits.ranks)
    jitted, arguments = Compiler(Programs(decoder, kernels, limits), devices).forward(buckets[tokens])
    report = offline.report_on(jitted, *arguments)
    module = Module(report.program.as_text() or "")
    experts = [each for each in linears(decoder) if each.shape[1] > 1 and each.source.role == "experts"]
    stacks = [each.weights.get_value() for each in linears(decoder) if each.shape[0] > 1]
    kept = [each for each in jax.tree.leaves([stacks, decoder.cache.share(limits.pages)]) if size_of(each) >= LARGE]
    counts = {
        "mesh": str(chosen.mesh),
        "bits_per_expert_weight": 8 * sum(map(own_size, experts)) / sum(math.prod(each.shape) for each in experts),
        "expert_bytes_per_layer": sum(own_size(each) // each.shape[0] for each in experts),
        "pool_bytes_per_layer": chosen.footprint.pool // len(decoder.config.layers),
        "temporary_bytes": report.temporary_bytes,
        "working_bytes": chosen.footprint.working,
        "copies": copies_of(module, kept),
    }
    if buckets[tokens] <= limits.slots:
        routing = decoder.config.routing
        routers = [Router(routing.experts, routing.per_token, skew=skew) for skew in SKEWS]
        counts["waits"] = waits_of(module, module.entry, buckets[tokens])
        counts["routings"] = [_reads(module, experts, router, tokens) for router in routers]
    return counts


def waits_of(module: Module, name: str, tokens: int) -> int:
    """The most in a decode step: one for each branch, and one for each test of a loop of unknown length."""
    total = 0
    for each in module.bodies[name]:
        inner = [waits_of(module, callee, tokens) for callee in each.callees if not _expands(module, callee)]
        if each.operation == "conditional":
            total += 1 + max(inner)
        elif each.operation == "while" and "known_trip_count" not in each.rest:
            total += 1 + _most_turns(each, tokens) * (1 + sum(inner))
        else:
            total += each.trips * sum(inner)
    return total


def copies_of(module: Module, arrays: list[Any]) -> list[str]:
    """The instructions that read one of these and write as many elements, of any type. A scatter writes in place."""
    sizes, copies = {math.prod(each.shape) for each in arrays}, []
    shapes = {each.name: each.shape for body in module.bodies.values() for each in body}
    for each in _scheduled(module, module.entry):
        inner = {own.operation for callee in each.callees for own in module.bodies[callee]}
        if each.operation in ("fusion", "copy", "copy-start", "custom-call") and "scatter" not in inner:
            read = {size for name in _operands(each) for size in _sizes(shapes[name])}
            copies += [f"{each.name} {each.shape}"] * bool(sizes & read & set(_sizes(each.shape)))
    return copies


def _most_turns(loop: Instruction, tokens: int) -> int:
    if "/strides/while" in loop.rest:
        return MOST_STRIDES
    if "/query_tiles/while" in loop.rest:
        return -(-tokens // TILE)
    if "/tall_tiles/while" in loop.rest:  # a decode has none
        return 0
    raise ValueError(f"nothing bounds the turns of {loop.name}")


def _expands(module: Module, name: str) -> bool:
    """Whether it is the matmul's branch for many rows. `_reads` says how often a decode takes it."""
    return any(each.operation == "while" and "expanding/while" in each.rest for each in module.bodies[name])


def _reads(module: Module, experts: list[Linear], router: Router, tokens: int) -> dict[str, Any]:
    """Means over all GPUs and random routings. A matrix that is read again counts again, even from a cache."""
    own, rows = experts[0].shape[1], tokens * router.per_token
    lengths = [0, *fused_lengths(rows, own)]
    branch_bytes = np.sum([_branch_reads(module, each)[: len(lengths)] for each in experts], axis=0)
    logits = jnp.asarray(np.random.default_rng(0).normal(size=(DRAWS * tokens, router.experts)))
    _, choices = choose_experts(logits, None, jnp.int32(0), jnp.full(1, len(logits)), router)
    sizes = np.array([np.bincount(each, minlength=router.experts) for each in np.reshape(choices, (DRAWS, rows))])
    shares = sizes.reshape(-1, own)  # what one GPU multiplies in one draw
    branches = np.searchsorted(lengths, [plan_visits(jnp.asarray(each), rows, FUSED_ROWS).total for each in shares])
    is_fused = branches < len(lengths)
    read = int(branch_bytes[branches[is_fused]].sum())
    chosen = np.count_nonzero(shares[is_fused]) * sum(own_size(each) // each.shape[0] // own for each in experts)
    return {
        "skew": router.skew,
        "rows_of_busiest_expert": float(sizes.max(axis=1).mean()),
        "share_expanded": float(np.mean(~is_fused)),  # the bytes leave those out
        "bytes_per_layer": read // len(shares),  # on a GPU
        "bytes_over_chosen": float(read / chosen) if chosen else None,
    }


def _branch_reads(module: Module, experts: Linear) -> list[int]:
    """The bytes that each branch of their matmul gathers from the stack, and reads back if it has written them out."""
    stack = {math.prod(each.shape) for each in jax.tree.leaves(experts.weights.get_value())}

    def fusion_reads(fusion: Instruction) -> int:
        body = module.bodies[fusion.callees[0]]
        shapes = {each.name: each.shape for each in body}
        gathers = [each for each in body if each.operation in ("gather", "dynamic-slice")]
        read = sum(_bytes(each.shape) for each in gathers if stack & set(_sizes(shapes[_operands(each)[0]])))
        return read and read + (0 if any(each.operation == "reduce" for each in body) else _bytes(fusion.shape))

    def branch_reads(name: str) -> int:
        return sum(fusion_reads(each) for each in module.bodies[name] if each.operation == "fusion")

    switches = [each.callees for each in _scheduled(module, module.entry) if each.operation == "conditional"]
    return max(([branch_reads(name) for name in names] for names in switches), key=sum)


def _scheduled(module: Module, name: str) -> Iterator[Instruction]:
    for each in module.bodies[name]:
        yield each
        for callee in each.callees if each.operation in ("while", "conditional", "call") else ():
            yield from _scheduled(module, callee)


def _operands(instruction: Instruction) -> list[str]:
    return re.findall(r"%([\w.-]+)", instruction.rest.partition(")")[0])


def _sizes(shape: str) -> list[int]:
    return [math.prod(int(size or 1) for size in sizes.split(",")) for _, sizes in ARRAY.findall(shape)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--gpu", choices=offline.CHIPS, default="a100")
    parser.add_argument("--gpus", type=int, default=16)
    parser.add_argument("--mesh", help="by default, the one that a server would choose")
    parser.add_argument("--tokens", type=int, default=64, help="in the step, on all dp ranks together")
    parser.add_argument("--kv-tokens", type=int, help="by default, what memory allows")
    print(json.dumps(count(**vars(parser.parse_args())), indent=2))


if __name__ == "__main__":
    main()
