"""The one owner of device state. It runs plans and decides nothing."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ....sharding.devices import Devices
from ..plan import Move, StepPlan, StepResult
from .compiling import Compiled
from .programs import Leaves, Programs
from .state import SIGNATURES, DeviceState
from .step import Blocks, run_encoding, run_forward, run_sampling, shapes_of


class Runner:
    """It calls nothing but compiled programs, so it cannot compile."""

    def __init__(
        self, programs: Programs, devices: Devices, compiled: Compiled, graphs: Compiled, weights: Leaves
    ) -> None:
        """`graphs` are some of the same programs, for warm-up to put in the others' place if they prove right."""
        self.programs, self.limits, self.devices = programs, programs.limits, devices
        self.compiled, self.graphs = compiled, graphs
        self.blocks = Blocks(  # for warm-up; and a follower has no part in the tiers but to run their programs
            self._blank_block, lambda _, block: jax.block_until_ready(block), self._no_block, lambda *_: None
        )
        self._state: dict[str, Any] = {"weights": weights}  # DeviceState's fields
        self._unsampled: tuple[Any, ...] = ()  # a step that waits for its masks
        self._no_blocks: dict[str, Any] = {}
        self._zeros = functools.cache(lambda device, shape, dtype: jax.device_put(np.zeros(shape, dtype), device))
        self.reset()

    @property
    def state(self) -> DeviceState:
        return DeviceState(**self._state)

    def reset(self) -> None:
        """Empties the pool and the slots. No step may be running."""
        self._state = {"weights": (weights := self._state["weights"])}  # there is no room for two pools
        self._state = DeviceState(weights, *self._run("empty_state", 0))._asdict()

    def start(self, plan: StepPlan) -> Callable[[], StepResult]:
        """Sends a step to the device and returns at once. A masked one then needs `sample`, before anything else."""
        sent: list[Callable[[], StepResult]] = []
        encoded = run_encoding(self._run, plan, self.limits, self.on_first_device)
        result, *begun = run_forward(self._run, plan, self.blocks)
        self._unsampled = sent, plan, result if encoded is None else result._replace(encoded=encoded), *begun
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

    def on_first_device(self, tree: Any) -> Any:
        """The other devices get zeros. So does that one, if the leaves are only shapes."""

        def upload(leaf: Any) -> jax.Array:
            is_shape = isinstance(leaf, jax.ShapeDtypeStruct)
            return self.devices.upload(
                self._zeros(device, leaf.shape, leaf.dtype) if number or is_shape else leaf
                for number, device in self.devices.local.items()
            )

        return jax.tree.map(upload, tree)

    def _no_block(self, move: Move) -> Any:
        if move.cargo not in self._no_blocks:
            self._no_blocks[move.cargo] = self.on_first_device(shapes_of(move, self.programs.cache, self.limits))
        return self._no_blocks[move.cargo]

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

    def _blank_block(self, move: Move) -> Any:
        devices, shapes = self.devices, shapes_of(move, self.programs.cache, self.limits)
        return jax.tree.map(
            lambda like: devices.upload([np.zeros(like.shape, like.dtype)] * len(devices.local)), shapes
        )
