"""The programs that `serve` would run, compiled for GPUs that are not here."""

import tempfile
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flax import nnx

from ...checkpoints.describe import stages_of
from ...kernels import offline
from ...kernels.backend import Kernels
from ...model.decoder import Decoder
from ...server.engine.plan import Limits
from ...server.engine.planner.machine import Machine
from ...server.engine.planner.memory import size_of
from ...server.engine.planner.meshes import Candidate
from ...server.engine.runner.compiling import Compiler, Program
from ...server.engine.runner.programs import Programs
from ...sharding.devices import Devices, devices_of_stages
from ...sharding.link import Link
from .collectives import collectives_of
from .launches import launches_of, submissions_of

Json = dict[str, Any]
Collect = Callable[[Compiler, int], dict[str, Program]]

OF_HEAD = ("extend_head", "draft")
EVERY_STEP = ("forward", "logits", "draw", *OF_HEAD)  # the other programs run only if a request asks for them


class AbsentReplica:
    def __init__(self, candidate: Candidate, kernels: Kernels, machine: Machine, gpu: str) -> None:
        if gpu not in offline.HOPPERS:
            raise ValueError(f"--compile is for {' and '.join(offline.HOPPERS)}, not {gpu}")
        if missing := offline.missing_packages():
            raise ValueError(f"--compile needs {' and '.join(missing)}, which the test extra installs")
        self.limits, self._layers = candidate.footprint.limits, len(candidate.decoder.config.layers)
        absent = offline.absent_devices(gpu, machine.devices // machine.per_host, machine.per_host)
        devices = devices_of_stages(absent, candidate.mesh)
        self._stages = [
            _Stage(decoder, kernels, self.limits, own, before)
            for decoder, own, before in zip(stages_of(candidate.decoder), devices, [None, *devices], strict=False)
        ]

    def decode(self, tokens: int, only: Container[str] | None = None) -> Json:
        """A step of so many streams and drafts on each rank: with every stage of sampling, or `only` some programs."""
        return self._step(Compiler.decode_step, tokens, only)

    def prefill(self, tokens: int) -> Json:
        """The forward pass for so many tokens on each rank, and a draft head's."""
        return self._step(Compiler.prefill_step, tokens, EVERY_STEP)

    def encoding(self) -> dict[str, int]:
        """The temporary bytes of each of the tower's programs."""
        programs = self._stages[0].compiler.encoding_step()
        return {name: _compile(each)[0].temporary_bytes for name, each in programs.items()}

    def _step(self, collect: Collect, tokens: int, only: Container[str] | None) -> Json:
        """Counts are of all a pipeline's stages together, and bytes of the one that has the most."""
        bucket = next(size for size in self.limits.token_buckets if size >= min(tokens, self.limits.step_tokens))
        stages = [stage.step(collect, bucket, only) for stage in self._stages]
        step: Json = {"tokens": bucket * self.limits.ranks}
        for key, first in stages[0].items():
            values = [each[key] for each in stages]
            step[key] = max(values) if isinstance(first, int) else sum(values[1:], first)
        return step | {"launches_per_layer": step["launches_by_program"]["forward"] / self._layers}


class _Stage:
    def __init__(
        self, decoder: Decoder, kernels: Kernels, limits: Limits, own: Devices, before: Devices | None
    ) -> None:
        drafter, tower, images = decoder.drafter, decoder.tower, limits.images
        self._unread_bytes = sum(size_of(nnx.state(each)) for each in (drafter, tower) if each)
        self._unread_bytes += size_of(tower.shapes(images.max_patches, images.block, 0)) if tower and images else 0
        self._programs, self._link = Programs(decoder, kernels, limits), before and Link(before, own)
        self.compiler = Compiler(self._programs, own)

    def step(self, collect: Collect, bucket: int, only: Container[str] | None) -> Json:
        programs = {name: each for name, each in collect(self.compiler, bucket).items() if only is None or name in only}
        if self._link:
            programs["relay"] = self._link.send, (self._link.shapes(self._programs.relay_shapes(bucket)),)
        compiled = {name: _compile(program) for name, program in programs.items()}
        reports = {name: report for name, (report, _) in compiled.items()}
        texts = {name: report.program.as_text() or "" for name, report in reports.items()}
        launches = {name: launches_of(text) for name, text in texts.items()}
        counts = {
            name: sum(each.count for each in own) for name, own in launches.items() if name in ("relay", *EVERY_STEP)
        }
        of_model = [report for name, report in reports.items() if name in ("forward", *OF_HEAD)]
        memory, temporary = _memory(reports["forward"]), max(report.temporary_bytes for report in of_model)
        made = sum(each.output_size_in_bytes - each.alias_size_in_bytes for each in map(_memory, of_model))
        # A program's arguments are only those that it uses, so the forward pass lacks the head's and the tower's.
        kept = memory.argument_size_in_bytes + self._unread_bytes + made
        return {
            "temp_bytes_per_gpu": temporary,
            "in_place_bytes_per_gpu": memory.alias_size_in_bytes,
            "total_bytes_per_gpu": kept + temporary,
            "launches_by_program": Counter(counts),
            "submissions": Counter({name: submissions for name, (_, submissions) in compiled.items()}),
            "collectives": [
                vars(each) for name in ("forward", "relay") if name in texts for each in collectives_of(texts[name])
            ],
            "kernels": [vars(each) for report in of_model for each in report.kernels],
            "launches": [vars(each) for each in launches["forward"]],
        }


def _memory(report: offline.Report) -> Any:
    return report.program.memory_analysis()


def _compile(program: Program) -> tuple[offline.Report, int]:
    """Also gives its submissions, which only XLA's dumps tell."""
    jitted, arguments = program
    with tempfile.TemporaryDirectory() as folder:
        report = offline.report_on(_Dumping(jitted, folder), *arguments)
        # A second dump, "_after_thunk_passes", is written only if XLA made a graph.
        thunks = max(Path(folder).glob("*.thunk_sequence*.txt"))
        return report, submissions_of(report.program.as_text() or "", thunks.read_text())


@dataclass(frozen=True)
class _Dumping:
    """A jitted or lowered function, which has XLA write its dumps when it is compiled."""

    function: Any
    folder: str

    def lower(self, *arguments: Any) -> "_Dumping":
        return _Dumping(self.function.lower(*arguments), self.folder)

    def as_text(self) -> str:
        return self.function.as_text()

    def compile(self) -> Any:
        return self.function.compile({"xla_dump_to": self.folder, "xla_dump_hlo_as_text": True})
