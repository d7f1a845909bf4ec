"""A plan, for people."""

from typing import Any

from ...server.engine.planner.memory import GIB
from ..support.tables import print_table
from .search_text import print_calibration, print_search


def print_plan(plan: dict[str, Any]) -> None:
    replicas = f", as {plan['replicas']} replicas, each" if plan["replicas"] > 1 else ","
    flags = f"--mesh {plan['mesh']} --dispatch {plan['dispatch']}"
    print(f"{plan['model']} on {plan['gpus']} x {plan['gpu'].upper()}{replicas} with {flags}")
    if plan["fits"]:
        print(f"It fits, with {plan['kv_tokens']:,} KV tokens and contexts of up to {plan['max_context']:,}.")
    else:
        print(f"It does not fit: {plan['why_not']}.")
    if plan["snapshots"]:
        print(f"It has recurrent state for {plan['max_running']} requests, and {plan['snapshots']} snapshots.")
    print(_drafter(plan["speculation"]))
    if plan["fits"] and plan["images"]:
        print(f"Images: {plan['images']}.")
    sizes = plan["bytes_per_gpu"] | {"allowed": plan["budget_bytes_per_gpu"]}
    print_table("On each GPU", ["Kind", "GiB"], [(kind, _gib(size)) for kind, size in sizes.items()])
    headings = ["Tensor", "Format", "Shape", "On each GPU", "Split over", "Copies"]
    print_table("Sharding", headings, [*map(_tensor, plan["tensors"]), ("KV cache", "", "", "", "", plan["kv_copies"])])
    if steps := plan.get("steps"):
        names = ("temp_bytes_per_gpu", "in_place_bytes_per_gpu", "total_bytes_per_gpu")
        rows = [(phase, step["tokens"], *(_gib(step[name]) for name in names)) for phase, step in steps.items()]
        print_table("Compiled, in GiB on each GPU", ["Step", "Tokens", "Temporary", "Updated in place", "Total"], rows)
        if tower := plan["tower_temp_bytes_per_gpu"]:
            print(f"\nThe vision tower's programs need {_gib(max(tower.values()))} GiB of temporary memory.")
        rows = [(c["step"], c["kind"], c["by"], f"{c['bytes']:,}", c["count"]) for c in plan["collectives"]]
        print_table("Collectives", ["Step", "Kind", "By", "Bytes", "Count"], rows)
        launches, submissions = plan["launches_per_layer"], plan["submissions_per_step"]
        print(f"\nA decode step has {launches:.1f} launches a layer, and at most {submissions} host submissions.")
        counts = ", ".join(f"{name} {count:,}" for name, count in steps["decode"]["launches_by_program"].items())
        print(f"It has {plan['launches_per_step']:,} launches in all: {counts}.")
    headings = [
        "Mesh",
        "Dispatch",
        "Weights GiB",
        "KV tokens",
        "Longest context",
        "First token s",
        "One stream ms/token",
        "Streams",
    ]
    headings += ["Decode tokens/s", "Prefill tokens/s", "Prefill:decode GPUs", "Binds"]
    print_table(
        "Meshes of one server, as `serve` ranks them. Speeds are ESTIMATES without drafts, not measurements",
        headings,
        map(_mesh, plan["meshes"]),
    )
    if plan["estimate"]:
        _print_estimate(plan)
    if plan["speculation"]["estimate"]:
        _print_drafting(plan["speculation"], plan["estimate"])
    if plan["calibration"]:
        print_calibration(plan["calibration"])
    if plan["search"]:
        print_search(plan)
    if plan["caveat"]:
        print(f"\n{plan['caveat']}")


def _drafter(speculation: dict[str, Any]) -> str:
    head, drafts, reason = (speculation[name] for name in ("head", "drafts", "why_not_mtp"))
    if not drafts:
        return f"It drafts nothing, but fills the {head}'s pages." if head else "It drafts nothing."
    source = f"{drafts} from the {head}" if head else f"up to {drafts} from n-grams"
    return f"Drafts in a step: {source}." + f" Not from the MTP layer: {reason}." * bool(reason)


def _print_drafting(speculation: dict[str, Any], plain: dict[str, Any]) -> None:
    def cells(step: dict[str, Any], without: float) -> tuple:
        parts, counts = step["breakdown"], (f"{step[name]:.2f}" for name in ("drafts", "tokens_per_step"))
        times = (f"{1000 * seconds:.2f}" for seconds in (sum(parts.values()), parts.get("draft head", 0)))
        return step["streams"], *counts, *times, f"{step['tokens_per_second']:,.0f}", f"{without:,.0f}"

    rates = 1 / plain["stream_seconds_per_token"], plain["decode_tokens_per_second"]
    headings = ["Streams", "Drafts verified", "Tokens a step", "Step ms", "The head's ms", "Tokens/s", "Without drafts"]
    title = f"ESTIMATES with drafts, at an acceptance length of {speculation['acceptance_length']:g}"
    print_table(title, headings, map(cells, speculation["estimate"].values(), rates))


def _print_estimate(plan: dict[str, Any]) -> None:
    speeds = plan["estimate"]
    steps = speeds["stream_breakdown"], speeds["breakdown"]
    rows = [(part, *(f"{1000 * step[part]:.2f}" for step in steps)) for part in speeds["breakdown"]]
    rows.append(("total", *(f"{1000 * sum(step.values()):.2f}" for step in steps)))
    streams = f"{speeds['streams']} stream{'s' * (speeds['streams'] > 1)}"
    headings = ["Part", "One stream", streams]
    print_table(f"Where a decode step's time goes on {plan['mesh']}, in estimated ms", headings, rows)
    limit = f"--max-running allows no more, though the pool holds {plan['pool_streams']:,}"
    print(
        f"\nWhat binds one stream: {speeds['stream_binds']}.\nWhat binds {streams}: {speeds['binds']}."
        f"\nAssumed: {streams}, each with a context of {speeds['context']:,} tokens "
        f"({limit if plan['pool_streams'] > speeds['streams'] else 'the pool holds no more'}); "
        f"{speeds['launches_per_layer']:.0f} launches a layer."
        f"\nEstimated time to the first token of a lone prompt of {speeds['prompt_tokens']:,} tokens: "
        f"{speeds['ttft_seconds']:.3f} s."
    )


def _tensor(tensor: dict[str, Any]) -> tuple:
    shapes = (" x ".join(map(str, tensor[name])) for name in ("shape", "shape_per_gpu"))
    split = " x ".join(",".join(axes) or "-" for axes in tensor["split_over"])
    return tensor["name"], tensor["storage"], *shapes, split, tensor["copies"]


def _mesh(mesh: dict[str, Any]) -> tuple:
    start, speeds = (mesh["mesh"], mesh["dispatch"], _gib(mesh["weight_bytes_per_gpu"])), mesh["estimate"]
    if not speeds:
        return *start, "does not fit"
    rates = (f"{speeds[f'{phase}_tokens_per_second']:,.0f}" for phase in ("decode", "prefill"))
    latency, ratio = 1000 * speeds["stream_seconds_per_token"], speeds["prefill_gpus_per_decode_gpu"]
    sizes = (f"{mesh[name]:,}" for name in ("kv_tokens", "max_context"))
    times, binds = (f"{speeds['ttft_seconds']:.3f}", f"{latency:.1f}"), speeds["binds"].split()[0]
    return *start, *sizes, *times, speeds["streams"], *rates, f"{ratio:.2f}", binds


def _gib(size: int) -> str:
    return f"{size / GIB:.2f}"
