"""The rows that experts have had, added up from steps' results."""

from typing import Any

import numpy as np

from ...model.config import Config, Routing
from ...model.exchange import own_slots
from ...sharding.layout import Layout


class ExpertLoad:
    """A step's load is [layers, slots]. Layers go by the model's numbers, and a dense one has zeros."""

    def __init__(self, routing: Routing, layers: int, layout: Layout) -> None:
        split = own_slots(routing, layout).split
        self._held = np.array([layout.placement.held(layer, routing.experts, split.ways) for layer in range(layers)])
        self._owners = [split.index(device) for device in range(layout.mesh.stage_devices)]
        self._total, self._steps = np.zeros(self._held.shape, np.int64), 0

    @staticmethod
    def of(config: Config, layout: Layout) -> "ExpertLoad | None":
        return config.routing and ExpertLoad(config.routing, len(config.layers), layout)

    def add(self, load: np.ndarray) -> None:
        self._total += load
        self._steps += 1

    def report(self, *, reset: bool = False) -> dict[str, Any]:
        """As JSON. With `reset`, the next one starts from here."""
        total, steps = self._total, self._steps
        if reset:
            self._total, self._steps = np.zeros_like(total), 0
        return {"steps": steps, "load": self.by_expert(total).tolist(), "device_load": self.by_device(total).tolist()}

    def by_expert(self, load: np.ndarray) -> np.ndarray:
        """[layers, experts], with an expert's copies added up."""
        rows = np.zeros((len(load), self._held.max() + 1), np.int64)
        np.add.at(rows, (np.arange(len(load))[:, None], self._held), load)
        return rows

    def by_device(self, load: np.ndarray) -> np.ndarray:
        """[layers, a stage's devices]. Those that split an expert's width each have all its rows."""
        return load.reshape(len(load), max(self._owners) + 1, -1).sum(axis=2)[:, self._owners]
