"""Runs the cases within the time allowed, and keeps the report up to date."""

import json
import os
import time
from collections import Counter
from pathlib import Path

from ... import __version__
from .cases import real_cases, small_cases
from .device import Probe
from .drafting import with_drafts
from .targets import judge_targets
from .workers import Json, run_cases

MOST_WORKERS = 16  # each takes a core, and some 2 GB of the GPU while it waits


def check(
    out: Path, seconds: int, only: list[str], speculate: str | None = None, draft_tokens: int | None = None
) -> bool:
    """Whether some case passed, and none failed. A missed target or a skipped case is no failure."""
    started = time.monotonic()
    out.parent.mkdir(parents=True, exist_ok=True)
    if out.exists() and not out.is_file():
        raise ValueError(f"{out} is not a file")
    ((_, device),) = run_cases([Probe()], started + seconds, width=1)
    if device.pop("status") != "passed":
        _write(out, device)
        raise ValueError(f"the device could not be used: {device['reason']}")
    every = small_cases() if device["platform"] == "cpu" else real_cases()
    if unknown := [word for word in only if not any(word in case.name for case in every)]:
        raise ValueError(f"no case has {unknown[0]!r} in its name: {', '.join(case.name for case in every)}")
    cases = [case for case in every if not only or any(word in case.name for word in only)]
    cases = with_drafts(cases, speculate, draft_tokens)
    print(f"{len(cases)} cases on {device['device']}, with jax {device['jax']} and the {device['kernels']} kernels")

    found: dict[str, Json] = {case.name: {"status": "not run"} for case in cases}
    header = {"ascua": __version__} | {name: device[name] for name in ("jax", "platform", "device", "kernels")}

    def report() -> Json:
        counts = Counter(each["status"] for each in found.values())
        progress = {"seconds": round(time.monotonic() - started, 1), "counts": counts}
        return header | progress | {"targets": judge_targets(found), "cases": found}

    _write(out, report())
    for case, findings in run_cases(cases, started + seconds, min(MOST_WORKERS, _cores())):
        found[case.name] = findings
        _write(out, report())
        print(_describe(case.name, findings), flush=True)

    final = report()
    for each in final["targets"]:
        value = "" if each["value"] is None else f" ({each['value']:.2f})"
        print(f"{each['target']}. {each['case']}: {each['verdict']}{value}")
    counts = ", ".join(f"{count} {status}" for status, count in final["counts"].items())
    print(f"{counts} in {final['seconds']:.0f} s. The report is in {out}.")
    if final["counts"]["skipped"]:
        print("Run the skipped ones with more --seconds, or with --only.")
    return final["counts"].keys() - {"skipped"} == {"passed"}


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _write(out: Path, report: Json) -> None:
    """Whenever the command is stopped, the file holds a whole report."""
    draft = out.with_name(f".{out.name}.draft")
    draft.write_text(json.dumps(report, indent=1, allow_nan=False) + "\n")
    draft.replace(out)


def _describe(name: str, findings: Json) -> str:
    parts = [f"{name:52}{findings['status']:8}"]
    if findings.get("error") is not None:
        parts.append(f"error {findings['error']:.4f}")
    if "share_of_limit" in findings:
        parts.append(f"{findings['seconds'] * 1e6:.1f} us, XLA {findings['xla']['seconds'] * 1e6:.0f} us")
        parts.append(f"{findings['share_of_limit']:.0%} of the {findings['bound']} limit")
    if "reason" in findings:
        parts.append(findings["reason"].partition("\n")[0])
    return "  ".join(parts)
