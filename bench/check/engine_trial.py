"""The engine that an engine case runs."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...checkpoints.folder import read_config
from ...model.config import Head
from ...server.engine.hosts import Hosts
from ...server.engine.options import Options
from ...server.engine.plan import StepPlan, StepResult
from ...server.engine.process.core import EngineCore
from ...server.engine.process.startup import start_machine
from ..sweep.trials import FORCED, MeshRun
from .workers import Json


class FullPoolTrial(MeshRun):
    """Requests that are scored get only the pool's last pages, where an index that overflows would show."""

    largest_bucket = 0  # that has run

    def describe(self) -> Json:
        decoder, footprint = self.chosen.decoder, self.chosen.footprint
        return {"mesh": str(self.chosen.mesh), "layers": len(decoder.order), "pool_bytes_per_gpu": footprint.pool}

    def start(self, plan: StepPlan) -> Callable[[], StepResult]:
        self.largest_bucket = max(self.largest_bucket, plan.bucket)
        return super().start(plan)

    def first_drafts(self, prompts: int, length: int) -> list[int]:
        """A head's likeliest guess after each of some fixed prompts and a fixed token. Empty if there is no head."""
        if not self.chosen.decoder.drafter:
            return []
        core, drafts = self._submit((length,) * prompts, seed=3, max_tokens=2, temperature=0, **FORCED), {}
        while core.is_busy:
            going_on = (output.id for output in core.step() if not output.finish)
            drafts |= {id: core.scheduler.sequences[id].first_draft for id in going_on}
        return [drafts.get(id, -1) for id in range(prompts)]

    def _submit(
        self, lengths: tuple[int, ...], seed: int, text: list[int] | None = None, **settings: Any
    ) -> EngineCore:
        core = super()._submit(lengths, seed, text, **settings)
        limits = core.scheduler.limits
        needed = (len(lengths) + 1) * (limits.pages_for(limits.max_context) + 1)
        if settings.get("score_prompt"):
            for rank in core.scheduler.ranks:
                rank.cache.pool.allocate(range(limits.pages - needed - -needed % limits.cp))
        return core


class TrialLoader:
    """Claims every device of this host, and loads one trial after another onto them."""

    def __init__(self, path: Path, options: Options, head: Head | None = None) -> None:
        self._config, self._hosts = replace(read_config(path, options.layers), head=head), Hosts(options)
        self._machine = start_machine(self._config, options, self._hosts)
        self.devices = self._machine.devices

    def load(self, path: Path, options: Options, limits: dict[str, int]) -> FullPoolTrial:
        return FullPoolTrial(path, self._config, options, self._machine, self._hosts, **limits)
