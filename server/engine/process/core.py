"""The one loop. It keeps the host a step ahead of the device, for a server and for `ascua.Engine` alike."""

import contextlib
import math
import queue
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol, cast

import numpy as np

from ..messages import NO_TOWER, Capacity, Output
from ..plan import StepPlan, StepResult
from ..scheduler.masks import MaskQuery
from ..scheduler.scheduler import Scheduler
from .matchers import Answers, Matchers

if TYPE_CHECKING:
    from ..expert_load import ExpertLoad

MASK_SECONDS = 0.002  # that the device may stand idle for masks, while other requests wait
POLL_SECONDS = 0.001
SAVING_SECONDS = 10.0  # that an exit waits for pages on their way to disk or a store


class Device(Protocol):
    def start(self, plan: StepPlan) -> Callable[[], StepResult]:
        """Sends a step, but of a masked one only the forward pass. Calling the result waits for the whole step."""
        ...


class MaskingDevice(Protocol):
    def awaits_masks(self) -> bool:
        """Whether that forward pass has ended."""
        ...

    def sample(self, masks: np.ndarray) -> None:
        """Sends the rest."""
        ...


class EngineCore:
    """For one thread at a time, but for `defer`."""

    def __init__(
        self,
        scheduler: Scheduler,
        device: Device,
        announce: Callable[[StepPlan], None] | None = None,
        image_limit: str = NO_TOWER,
        mesh: str = "",
    ) -> None:
        """`announce` gives each plan to the other hosts. `image_limit` and `mesh` are Capacity's."""
        self._image_limit, self._mesh = image_limit, mesh
        self.scheduler, self._device, self._announce = scheduler, device, announce
        self.ask_for_masks: Callable[[list[MaskQuery]], None] = Matchers(self.deliver_masks).ask
        self.expert_load: ExpertLoad | None = None  # to add steps' counts to
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._running = deque[Callable[[], StepResult]]()
        self.ahead = scheduler.limits.stages  # the plans that are sent beyond the one that is waited for
        self._lacks_masks = False  # the last of them does
        self._is_stalled = False  # the last step could do nothing: its requests wait for pages or masks from elsewhere
        self._failures: list[Output] = []

    @property
    def capacity(self) -> Capacity:
        limits = self.scheduler.limits
        return Capacity(
            limits.vocab,
            limits.max_context,
            limits.slots * limits.ranks,
            limits.pages * limits.ranks,
            limits.page_size,
            limits.ranks,
            limits.role,
            lookahead=limits.lookahead,
            max_patches=limits.images.max_patches if limits.images else 0,
            image_limit=self._image_limit,
            mesh=self._mesh,
        )

    @property
    def is_busy(self) -> bool:
        return bool(self.scheduler.sequences or self._running)

    def defer(self, call: Callable[[], object]) -> None:
        """From any thread, to the loop's."""
        self._inbox.put(call)

    def deliver_masks(self, answers: Answers) -> None:
        """From any thread."""
        self.defer(lambda: self._set_masks(answers))

    def step(self, idle_seconds: float = POLL_SECONDS) -> list[Output]:
        """Sends the next step, then waits for the oldest. With nothing to do, it waits for what is deferred."""
        scheduler = self.scheduler
        self._run_deferred(0 if self.is_busy and not self._is_stalled else idle_seconds)
        if self._lacks_masks:
            self._send_masks(cast(MaskingDevice, self._device))
        outputs, self._failures = self._failures + scheduler.expire(), []
        plan = scheduler.plan() if scheduler.may_run_ahead else None
        if plan and self._announce:
            self._announce(plan)
        if plan:
            self._running.append(self._device.start(plan))
        self._lacks_masks, self._is_stalled = bool(plan and plan.is_masked), not self._running
        if self._lacks_masks and scheduler.limits.stages > 1:  # there, requests wait for their masks between steps
            self._send_masks(cast(MaskingDevice, self._device))
        if len(self._running) > (self.ahead if plan else 0):
            outputs += scheduler.commit(result := self._running.popleft()())
            if self.expert_load and result.load is not None:
                self.expert_load.add(result.load)
        self._send_queries()
        scheduler.connector.poll()
        return outputs

    def finish(self) -> None:
        """Ends every request, and waits for the steps that are running and for pages that are being saved."""
        for id in list(self.scheduler.sequences):
            self.scheduler.end(id)
        for _ in range(self.ahead):
            self.step(0)
        self.settle()

    def settle(self) -> None:
        """Takes the steps that save pages, unless a request comes."""
        scheduler, deadline = self.scheduler, time.monotonic() + SAVING_SECONDS
        while (
            not scheduler.sequences and (self._running or scheduler.connector.is_saving) and time.monotonic() < deadline
        ):
            self.step()

    def _send_masks(self, device: MaskingDevice) -> None:
        """It waits while the forward pass runs, and for as long as that holds up nobody. So a lone request repeats."""
        deadline = math.inf
        while awaited := self.scheduler.count_awaited_masks():
            if len(self.scheduler.sequences) > awaited and device.awaits_masks():
                deadline = min(deadline, time.monotonic() + MASK_SECONDS)
            if time.monotonic() > deadline:
                break
            self._run_deferred(POLL_SECONDS)
        device.sample(self.scheduler.take_masks())
        self._lacks_masks = False

    def _run_deferred(self, seconds: float) -> None:
        """All that has come, or comes first within `seconds`."""
        if seconds:
            with contextlib.suppress(queue.Empty):
                self._inbox.get(timeout=seconds)()
        while not self._inbox.empty():
            self._inbox.get()()
        self._send_queries()

    def _send_queries(self) -> None:
        if queries := self.scheduler.mask_queries:
            self.ask_for_masks(queries.copy())
            queries.clear()

    def _set_masks(self, answers: Answers) -> None:
        for id, answer in answers.items():
            if isinstance(answer, bytes):
                self.scheduler.set_masks(id, answer)
            elif id in self.scheduler.sequences:
                self.scheduler.end(id)
                self._failures.append(Output(id, finish="grammar", reason=answer))
