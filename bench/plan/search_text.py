"""The search's answer and its reasons, for people."""

from typing import Any

import numpy as np

from ...server.engine.planner.costs import PARTS
from ..support.tables import print_table

Json = dict[str, Any]

SPEED, THROUGHPUT = "tokens_per_second_per_user", "output_tokens_per_second_per_gpu"
ROWS, MOST_LINES = 14, 20  # of the frontier, and of launch lines
POINT_HEADINGS = ["Streams", "Drafts", "Tokens/s\nper user", "Output tokens/s\nper GPU", "First\ntoken s"]


def print_search(plan: Json) -> None:
    search, frontier = plan["search"], plan["search"]["frontier"]
    print(f"\nSearched {search['cases']:,} cases on {plan['gpus']} GPUs for {describe_workload(plan['workload'])}.")
    print(_drafting(search))
    if frontier:
        rates = [each[THROUGHPUT] for each in frontier]  # of which it shows even steps
        shown = [frontier[row] for row in np.unique(np.searchsorted(rates, np.linspace(rates[0], rates[-1], ROWS)))]
        title = "The frontier, by ESTIMATES: the most throughput at each speed. --plot FILE draws it"
        rows = [(describe_servers(each), *_cells(each), each["binds"].split()[0]) for each in shown]
        print_table(title, ["Layout", *POINT_HEADINGS, "Binds\ndecode"], rows)
    if search["published"]:
        headings = ["Set-up", "Tokens/s\nper user", "Output tokens/s\nper GPU", "The frontier's\nestimate", "Source"]
        print_table("Published for a like workload", headings, map(_beside, search["published"]))
    if best := search["best"]:
        _print_layouts([each for each in search["layouts"] if each["best"]])
        _print_best(best, search)
    else:
        print(f"\nNo layout serves this{_targets(search)}: {search['why_none']}.")


def describe_workload(work: Json) -> str:
    hits = f", {work['cache_hit_rate']:.0%} of them cached," * (work["cache_hit_rate"] > 0)
    return f"requests of {work['input_tokens']:,.0f} tokens in{hits} and {work['output_tokens']:,.0f} out"


def describe_servers(point: Json) -> str:
    def describe(each: Json) -> str:
        mesh = ",".join(axis for axis in each["mesh"].split(",") if not axis.endswith("=1")) or "one GPU"
        role, dispatch = each["role"].replace("both", ""), each["dispatch"].replace("all-gather", "")
        return " ".join(filter(None, [f"{each['count']} x", role, mesh, dispatch]))

    return " + ".join(map(describe, point["servers"]))


def print_calibration(calibration: Json) -> None:
    def cells(each: Json) -> tuple:
        values = (_cost(each["cost"], each[name]) for name in ("assumed", "measured"))
        return each["cost"], each["meaning"], *values, f"{each['uncertainty']:.0%}", ", ".join(each["reports"])

    title = f"Costs fitted to {calibration['times']} times, measured on {' and '.join(calibration['devices'])}"
    print_table(title, ["Cost", "Of", "Assumed", "Measured", "Within", "From"], map(cells, calibration["replaced"]))
    before, after = (calibration[f"median_error_{when}"] for when in ("before", "after"))
    print(f"\nThe estimates' median error on those times was {before:.0%}, and is now {after:.0%}.")
    print(f"Still assumed: {', '.join(calibration['still_assumed']) or 'none'}.")


def print_published(report: Json) -> None:
    def cells(row: Json) -> tuple:
        hits = f", {row['cache_hit_rate']:.0%} cached" * bool(row["cache_hit_rate"])
        about = f"{row['gpus']} {row['gpu'].upper()}", f"{row['input_tokens']}/{row['output_tokens']}{hits}"
        unit = THROUGHPUT if hits else THROUGHPUT.replace("output", "total")
        rates = (_rate(row[whose][name]) for name in (SPEED, unit) for whose in ("published", "estimate"))
        return row["name"], *about, row["clients"], *rates, f"[{1 + sources.index(row['source'])}]"

    sources = list(dict.fromkeys(row["source"] for row in report["published"]))
    headings = ["Set-up", "GPUs", "Tokens in/out", "Clients", "Per user:\npublished", "Ascua's\nESTIMATE"]
    headings += ["Per GPU:\npublished", "Ascua's\nESTIMATE", "Source"]
    print_table("Tokens/s, with the same mesh, clients and drafts", headings, map(cells, report["published"]))
    print("\nPer GPU, the input counts too, unless it is cached. Ascua has no tuned kernels for a B200.")
    for number, source in enumerate(sources, 1):
        print(f"[{number}] {source}")
    for each in report["not_estimated"]:
        print(f"\n{each['name']}: {each['published']} ({each['source']}).\nNot estimated: {each['why_not']}.")


def _print_layouts(layouts: list[Json]) -> None:
    rows = [
        (each["kind"], describe_servers(best := each["best"]), *_cells(best), best["streams_limited_by"])
        for each in layouts
    ]
    print_table("The best of each kind", ["Kind", "Layout", *POINT_HEADINGS, "What limits\nthe streams"], rows)
    costs = [each["best"]["gpu_seconds_per_token"] for each in layouts]
    parts = [part for part in (*PARTS, "idle") if any(own.get(part, 0) > 5e-6 for own in costs)]
    rows = []
    for each, own in zip(layouts, costs, strict=True):
        times = (f"{1000 * seconds:.2f}" for seconds in (*(own.get(part, 0) for part in parts), sum(own.values())))
        rows.append((each["kind"], *times, f"{each['share_of_best']:.0%}", each["loses_most_to"] or "-"))
    title = "Why: the GPU time of a reply's token, with its share of the prompt, in estimated ms"
    print_table(title, ["Kind", *parts, "total", "Of the best's\nthroughput", "Loses\nmost to"], rows)


def _print_best(best: Json, search: Json) -> None:
    print(
        f"\nThe most throughput{_targets(search) or ' at any speed (see --max-tpot-ms)'}: {describe_servers(best)}."
        f"\nBy estimate, {best['streams']:,} streams give {_rate(best[THROUGHPUT])} output tokens/s per GPU, "
        f"at {_rate(best[SPEED])} per user. A first token takes {best['ttft_seconds']:.2f} s, without any queue."
        f"\nWhat limits the streams: {best['streams_limited_by']}."
    )
    for name, prefix in [("A decode step", ""), ("A step with prompts", "prefill_")]:
        if parts := best[f"{prefix}breakdown"]:
            split = ", ".join(f"{part} {1000 * seconds:.1f}" for part, seconds in parts.items())
            print(f"{name} takes {1000 * sum(parts.values()):.1f} ms: {split}.")
            print(f"  What binds: {best[f'{prefix}binds']}.")
    if best["prefill_breakdown"]:
        print(f"Prompts take {best['prefill_share']:.0%} of the GPUs' time.")
    if moved := best["transfer_bytes_per_second"]:
        print(f"Pages must go between the pools at {moved / 1e9:.2f} GB/s in all, which the estimate takes for free.")
    secrets = " and ".join(best["secrets"])
    print(f"\nTo launch it{f', with the same {secrets} on every host' * bool(secrets)}:")
    lines = [f"  {each['command']}" + f"  # on {each['host']}" * (len(best["launch"]) > 1) for each in best["launch"]]
    if len(lines) > MOST_LINES:
        lines[MOST_LINES - 1 :] = [f"  and {len(lines) - MOST_LINES + 1} more lines, which --json gives"]
    print("\n".join(lines))


def _drafting(search: Json) -> str:
    if not search["drafts"]:
        return "Drafts were not tried: that takes a head, or --acceptance-length for n-grams."
    source = f"the {search['head']}" if search["head"] else "n-grams"
    whose = "assumed; see --acceptance-length" if search["is_acceptance_assumed"] else "as given"
    length = search["acceptance_length"]
    return f"Up to {search['drafts']} drafts from {source} give {length:.2f} tokens a step ({whose})."


def _targets(search: Json) -> str:
    names = {"max_ttft_ms": "to the first token", "max_tpot_ms": "a token"}
    given = " and ".join(f"{search[name]:g} ms {meaning}" for name, meaning in names.items() if search[name])
    return given and f" within {given}"


def _cells(point: Json) -> tuple:
    rates = _rate(point[SPEED]), _rate(point[THROUGHPUT])
    return f"{point['streams']:,}", point["servers"][-1]["drafts"], *rates, f"{point['ttft_seconds']:.2f}"


def _beside(row: Json) -> tuple:
    ours = row[f"frontier_{THROUGHPUT}"]
    rates = (_rate(row["published"][name]) for name in (SPEED, THROUGHPUT))
    return row["name"], *rates, _rate(ours) if ours else "not so fast", row["source"]


def _rate(value: float | None) -> str:
    return "-" if value is None else f"{value:,.{1 if value < 100 else 0}f}"


def _cost(name: str, value: float) -> str:
    return f"{value:.0%}" if name.endswith("_share") else f"{1e6 * value:.3g} us"
