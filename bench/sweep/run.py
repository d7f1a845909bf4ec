"""`ascua sweep`: times real steps over strategies, precisions, routing skews, contexts and batch sizes."""

import dataclasses
import gc
import hashlib
import logging
import os
from dataclasses import dataclass
from pathlib import Path

import jax
import msgspec
import numpy as np

from ... import __version__
from ...checkpoints.folder import find_model, read_config
from ...checkpoints.stored import fingerprint
from ...model.config import Config
from ...server.engine.hosts import Hosts
from ...server.engine.options import PRECISIONS, Options
from ...server.engine.planner.machine import Machine
from ...server.engine.process.opening import open_tensors, with_head
from ...server.engine.process.startup import start_machine
from .cases import Case, CaseFinder, Point
from .noise import summarise
from .record import Record, differences, resume, write_json
from .report import write_report
from .study import NONE, Json, Study
from .trials import MeshRun

log = logging.getLogger(__name__)

CHECKED_PROMPTS, CHECKED_TOKENS = (70, 9, 33), 4
EXACT_GAP = 0.002  # the largest, when nothing is rounded
ROUNDED_GAP = 0.15  # the mean, as rounding changes some tokens' experts. A misplaced share gives about 1.
TUNING_VARIABLES = ("XLA_FLAGS", "JAX_DISABLE_MOST_OPTIMIZATIONS", "NCCL_ALGO", "NCCL_PROTO")


def sweep(study: Study, options: Options, out: Path, before: Json | None = None) -> bool:
    """Whether every strategy agreed with the first. `options` add the hosts, and `before` is an earlier run's setup."""
    options = study.options_on(options)
    out.mkdir(parents=True, exist_ok=True)
    if study.config:
        write_json(folder := out / "sweep-config.json", study.config)
    else:
        folder = find_model(study.model, options.revision, may_be_config=options.random_weights)
    config = with_head(read_config(folder, options.layers), options)
    if not config.head and (options.speculate == "ngram" or options.draft_tokens):
        raise ValueError("a sweep drafts in every step, which n-grams cannot; give --speculate mtp or a draft head")
    if not all(0 <= token < config.vocab for token in study.tokens):
        raise ValueError(f"{study.data} has tokens that are not among the model's {config.vocab}")
    configs = {skew: _with_skew(config, skew) for skew in study.grid.skew}

    hosts = Hosts(options)
    hosts.agree(_shared(study))
    machine = start_machine(config, options, hosts)
    cases = (finder := CaseFinder(study, folder, options, machine)).find(configs)
    setup = _setup(hosts) | {"weights": fingerprint(open_tensors(folder, config, options))}
    for name in differences(before, setup) if before else ():
        log.warning("The earlier run had other %s: %s, and not %s", name, before and before.get(name), setup.get(name))
    about = {"model": study.model, "devices": machine.devices, "device": jax.local_devices()[0].device_kind}
    fresh = Record(**about, context=study.grid.context[0], setup=setup, study=study)
    record = dataclasses.replace(resume(fresh, out / "sweep.json", hosts), skipped=finder.skipped)
    Rounds(record, folder, machine, hosts, out).run(cases)
    hosts.disband()
    if not hosts.index:
        write_report(record, out)
    return all(row["agrees"] for row in record.rows)


@dataclass
class Rounds:
    """Each round times every row once, so that a machine's drift falls on all rows alike, and shows in their spread."""

    record: Record
    folder: Path
    machine: Machine
    hosts: Hosts
    out: Path
    _loaded: tuple[Case, MeshRun] | None = None

    def run(self, cases: list[Case]) -> None:
        repeats = self.record.study.grid.repeats
        for round in range(repeats):
            for case in cases:
                if due := [
                    point for point in case.estimates if self.record.count(case.names | point._asdict()) <= round
                ]:
                    log.info("Round %d of %d: %s", round + 1, repeats, _in_words(case.names))
                    self._time(case, due)
        self.record.finished = True
        self._save()

    def _time(self, case: Case, points: list[Point]) -> None:
        record, study, trial = self.record, self.record.study, self._load(case)
        is_new = not all(record.row(case.names | point._asdict()) for point in points)
        about = {"kernels": trial.kernels} | self._check(case, trial) if is_new else {}
        for point in points:
            names, work = case.names | point._asdict(), (point.batch, point.context, study.grid.steps, study.tokens)
            if study.grid.trace and not record.row(names):  # in a run of its own, as tracing slows the steps
                with jax.profiler.trace(self.out / f"trace-{len(record.rows)}"):
                    trial.time(*work)
            record.add(names, trial.time(*work), about | {"estimate": case.estimates[point]})
            self._save()

    def _load(self, case: Case) -> MeshRun:
        if not self._loaded or self._loaded[0] is not case:
            self._loaded = None
            gc.collect()  # the last case's weights must go before the next one's come
            self._loaded = case, MeshRun(self.folder, case.config, case.options, self.machine, self.hosts)
        return self._loaded[1]

    def _check(self, case: Case, trial: MeshRun) -> Json:
        logprobs = trial.logprobs(CHECKED_PROMPTS, CHECKED_TOKENS)
        kind = "/".join(getattr(case.options, name) for name in PRECISIONS) + f" skew {case.names['skew']:g}"
        first = self.record.logprobs.setdefault(kind, [*logprobs])
        return _compare(np.array(logprobs), np.array(first, float), case.options)

    def _save(self) -> None:
        summarise(self.record.rows)
        if not self.hosts.index:
            write_json(self.out / "sweep.json", self.record)


def _in_words(names: Json) -> str:
    return ", ".join(f"{name} {value}" for name, value in names.items() if value not in (NONE, "auto", 0))


def _shared(study: Study) -> Json:
    """What every host must have been asked. Each may keep its files elsewhere."""
    contents = {name: list(values.values()) for name, values in study.variants.items()} | {
        "text": study.tokens,
        "sources": study.sources,
    }
    digests = {name: hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:16] for name, value in contents.items()}
    return {f"the sweep's {name}": value for name, value in (vars(study.grid) | digests).items()}


def _setup(hosts: Hosts) -> Json:
    device = jax.local_devices()[0]
    return {
        "versions": {"ascua": __version__, "jax": jax.__version__, "backend": device.client.platform_version},
        "devices": f"{jax.device_count()} x {device.device_kind}",
        "hosts": hosts.count,
        "cores": os.cpu_count(),
        "variables": {name: os.environ[name] for name in TUNING_VARIABLES if name in os.environ},
    }


def _with_skew(config: Config, skew: float) -> Config:
    if not 0 <= skew <= 100 or (skew and not config.routing):
        raise ValueError(f"--skew must be from 0 to 100, and 0 for a model without experts, not {skew}")
    return dataclasses.replace(config, routing=config.routing and dataclasses.replace(config.routing, skew=skew))


def _compare(logprobs: np.ndarray, first: np.ndarray, options: Options) -> Json:
    if logprobs.shape != first.shape or not np.isfinite(gaps := np.abs(logprobs - first)).all():
        return {"agrees": False, "largest_gap": None, "mean_gap": None}
    is_exact = options.dtype == "float32" and options.kv_dtype == "auto"
    agrees = gaps.max() <= EXACT_GAP if is_exact else gaps.mean() <= ROUNDED_GAP
    return {"agrees": bool(agrees), "largest_gap": float(gaps.max()), "mean_gap": float(gaps.mean())}
