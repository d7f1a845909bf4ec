"""Opens a model's vision tower. Nothing about the tower keeps the model from serving text."""

from dataclasses import dataclass, field
from pathlib import Path

from ....checkpoints.folder import read_vision
from ....checkpoints.opening import open_tower
from ....checkpoints.random import random_tower
from ....checkpoints.stored import Checkpoint
from ....model.vision.config import Vision
from ..messages import NO_TOWER
from ..options import Options
from ..planner.images import with_tower
from ..planner.machine import Machine
from ..planner.meshes import Candidate


@dataclass(frozen=True)
class Sight:
    vision: Vision | None = None
    tensors: Checkpoint = field(default_factory=dict)
    fault: str = ""  # why there is no tower

    def add_to(self, chosen: Candidate, options: Options, machine: Machine) -> tuple[Candidate, str]:
        """If there is room. The text is Capacity's `image_limit`."""
        return with_tower(chosen, self.vision, options, machine) if self.vision else (chosen, self.fault)


def open_sight(folder: Path, options: Options) -> Sight:
    if options.language_model_only:
        return Sight(fault="the server was started with --language-model-only")
    try:
        if not (vision := read_vision(folder)):
            return Sight(fault=NO_TOWER)
        return Sight(vision, random_tower(vision) if options.random_weights else open_tower(folder, vision))
    except ValueError as error:  # clients are told this, so it names no folder
        reason = str(error).replace(f"{folder}: ", "").replace(f"{folder}/", "")
        return Sight(fault=f"the vision tower cannot be loaded: {reason}")
