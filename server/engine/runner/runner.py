"""The one owner of device state. It runs plans and decides nothing."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ....sharding.devices import Devices
from ..plan import StepPlan, StepResult
from .compiling import Compiled
from .programs import Leaves, Programs
from .state import SIGNATURES, DeviceState
from .step import part_of, run_encoding, run_forward, run_sampling
from .uploads import Uploads


class Runner:
    """It calls nothing but compiled programs, so it cannot compile."""

    def __init__(
        self, programs: Programs, devices: Devices, compiled: Compiled, graphs: Compiled, weights: Leaves
    ) -> None:
        """`graphs` are some of the same programs, for warm-up to put in the others' place if they prove right."""
        self.programs, self.limits, self.devices = programs, programs.limits, devices
        self.compiled, self.graphs = compiled, graphs
        self.cache, uploads = programs.cache, Uploads(devices, programs.cache, self.limits)
        self.blocks, self.on_first_device = uploads.blank_blocks(), uploads.on_first_device
        self.relay: Any = None  # of its last step, for the next stage of a pipeline
        self._state: dict[str, Any] = {"weights": weights}  # DeviceState's fields
        self._unsampled: tuple[Any, ...] = ()  # a step that waits for its masks
        self.reset()

    @property
    def runners(self) -> "list[Runner]":
        """A pipeline has one for each stage on this host."""
        return [self]

    @property
    def state(self) -> DeviceState:
        return DeviceState(**self._state)

    def reset(self) -> None:
        """Empties the pool and the slots. No step may be running."""
        self._state = {"weights": (weights := self._state["weights"])}  # there is no room for two pools
        self._state = DeviceState(weights, *self._run("empty_state", 0))._asdict()

    def start(self, plan: StepPlan, relay: Any = None) -> Callable[[], StepResult]:
        """Sends a step to the device and returns at once. A masked one then needs `sample`, before anything else."""
        sent: list[Callable[[], StepResult]] = []
        plan = part_of(plan, self.programs)
        encoded = run_encoding(self._run, plan, self.limits, self.blocks)
        result, forward, logits = run_forward(self._run, plan, self.blocks, relay)
        self._unsampled = sent, plan, result if encoded is None else result._replace(encoded=encoded), forward, logits
        self.relay = forward.relay if forward else encoded
        if not plan.is_masked:
            self.sample(None)
        return lambda: sent[0]()

    def awaits_masks(self) -> bool:
        return self._unsampled[-1].is_ready()

    def sample(self, masks: np.ndarray | None) -> None:
        """Only the leader's masks count."""
        (sent, plan, *begun), self._unsampled = self._unsampled, ()
        uploaded = self._upload_masks(plan, masks) if plan.is_masked else None
        sent.append(self._read_later(run_sampling(self._run, plan, self.blocks, *begun, masks=uploaded)))

    def run(self, plan: StepPlan, masks: np.ndarray | None = None) -> Callable[[], StepResult]:
        """Both halves at once."""
        wait = self.start(plan)
        if plan.is_masked:
            self.sample(masks)
        return wait

    def _run(self, name: str, size: int, *arguments: Any) -> Any:
        return SIGNATURES[name].call(self.compiled[name, size], self._state, arguments)

    def _upload_masks(self, plan: StepPlan, masks: np.ndarray | None) -> jax.Array:
        shape = self.limits.ranks, plan.rows, self.limits.mask_words
        return self.on_first_device(jax.ShapeDtypeStruct(shape, np.int32) if masks is None else masks)

    def _read_later(self, result: StepResult) -> Callable[[], StepResult]:
        arrays, tree = jax.tree.flatten(result)
        if len(self.devices.all) > 1:
            arrays = [array.addressable_data(0) for array in arrays]
        for array in arrays:
            array.copy_to_host_async()
        return lambda: tree.unflatten(map(np.asarray, arrays))
