"""Lists what a layer launches, from the forward pass compiled for 8 absent H200s, with INT4 experts and FP8 pages.

python -m ascua.bench.layer MODEL [--mesh tp=8,ep=1] [--dispatch NAME] [--tokens N] [--all]
"""

import argparse
from dataclasses import replace
from typing import Any

from ..kernels import hopper
from ..server.engine.options import Options
from ..server.engine.planner.machine import suppose_machine
from ..server.engine.planner.meshes import Candidate, Planner
from .plan.compiled import AbsentReplica
from .plan.opening import describe
from .support.tables import print_table


def on_eight_h200s(model: str, mesh: str, **changes: Any) -> tuple[Candidate, AbsentReplica]:
    options = Options(mesh=mesh, weights="int4", kv_dtype="fp8", speculate="ngram", dispatch="all-gather")
    options = replace(options, **changes)
    machine, kernels = suppose_machine("h200", 8, 8, options), hopper.kernels()
    chosen = Planner(describe(model, options, machine, kernels)[0], options, machine, kernels).choose()
    return chosen, AbsentReplica(chosen, kernels, machine, "h200")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--mesh", default="tp=8,ep=1")
    parser.add_argument("--dispatch", default="all-gather")
    parser.add_argument("--tokens", type=int, default=1, help="in the step, on each dp rank")
    parser.add_argument("--all", action="store_true", help="also list what is launched once in a step")
    arguments = parser.parse_args()

    chosen, replica = on_eight_h200s(arguments.model, arguments.mesh, dispatch=arguments.dispatch)
    tokens = arguments.tokens
    step = replica.decode(tokens, only=["forward"]) if tokens <= replica.limits.slots else replica.prefill(tokens)
    rows = [
        (each["name"], each["scope"], each["kind"], each["count"], each["shape"][:60], each["source"])
        for each in step["launches"]
        if arguments.all or each["count"] > 1
    ]
    headings = ["Launch", "Part", "Kind", "Count", "Result", "From"]
    print_table(f"{chosen.mesh}, {step['tokens']} tokens", headings, rows)
    once = sum(each["count"] == 1 for each in step["launches"])
    print(f"\n{step['launches_per_layer']:.1f} launches a layer, with a share of the {once} that run once.")
    print(f"{step['submissions']['forward']} submissions, and {step['temp_bytes_per_gpu'] >> 20} MiB of temporaries.")


if __name__ == "__main__":
    main()
