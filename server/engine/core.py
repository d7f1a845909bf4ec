"""The loop that keeps the host one step ahead of the device."""

from collections.abc import Callable
from typing import Protocol

from .messages import Capacity, Output
from .plan import StepPlan, StepResult
from .scheduler import Scheduler


class Device(Protocol):
    def start(self, plan: StepPlan) -> Callable[[], StepResult]: ...


class Core:
    def __init__(self, scheduler: Scheduler, device: Device) -> None:
        self.scheduler, self._device = scheduler, device
        self._running: Callable[[], StepResult] | None = None

    @property
    def capacity(self) -> Capacity:
        limits = self.scheduler.limits
        return Capacity(
            limits.vocab, limits.max_context, limits.slots * limits.ranks, limits.pages * limits.ranks, limits.page_size
        )

    @property
    def is_busy(self) -> bool:
        return bool(self.scheduler.sequences or self._running)

    def step(self) -> list[Output]:
        """Sends the next step, then waits for the one before it."""
        outputs = self.scheduler.expire()
        plan = self.scheduler.plan()
        previous, self._running = self._running, self._device.start(plan) if plan else None
        return outputs + self.scheduler.commit(previous()) if previous else outputs
