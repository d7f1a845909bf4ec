"""The engine's process of stand_in.py: the real loop, with a scheduler as large as on a GPU, over a stand-in device."""

import json
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...checkpoints.folder import read_config
from ...kernels.pages import PAGE_SIZE
from ...server.engine.hosts import Hosts
from ...server.engine.messages import MAX_TOP_LOGPROBS
from ...server.engine.options import Options
from ...server.engine.plan import DRAFTS, KEPT, OFFERED, Limits, Ranked, StepPlan, StepResult
from ...server.engine.process import worker
from ...server.engine.process.core import Device, EngineCore
from ...server.engine.process.opening import open_model
from ...server.engine.process.startup import choose_mesh, load_runner, start_machine
from ...server.engine.runner.runner import Runner
from ...server.engine.runner.step import padding_step
from ...server.engine.scheduler.scheduler import Scheduler
from ..plan.known import INT4, KIMI

SLOTS, CONTEXT, STEP_TOKENS = 256, 131_072, 8192
ACCEPTED = 2  # about what published draft heads reach
# A program's dispatch costs by its number of arrays, which Kimi has whatever its widths and depth.
NARROW_KIMI = KIMI | INT4 | {"num_hidden_layers": 2, "num_attention_heads": 1, "vocab_size": 32, "n_routed_experts": 8}
NARROW_KIMI |= dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size"], 64)
NARROW_KIMI |= dict.fromkeys(["q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"], 64)


class StandIn:
    """Draws random tokens, and takes `seconds` for each step. Like a GPU, it works while the host does.

    With drafts, every request always has some, and up to ACCEPTED of them are right. SIGUSR1 pauses or resumes it.
    """

    def __init__(self, limits: Limits, seconds: float) -> None:
        shape = 101, 1, SLOTS, DRAFTS + max(limits.drafts, 1)
        self._sampled = np.random.default_rng(0).integers(limits.vocab, size=shape, dtype=np.int32)
        self._sampled[..., OFFERED] = 32 * bool(limits.drafts)
        self._tags_match, self._seconds, self._free_at, self._steps = np.ones((1, SLOTS), bool), seconds, 0.0, 0
        self._row_starts = {size: _row_starts(limits, size) for size in (0, *limits.token_buckets)}
        top = np.random.default_rng(0).integers(limits.vocab, size=(1, SLOTS, MAX_TOP_LOGPROBS), dtype=np.int32)
        self._ranked = Ranked(np.full((1, SLOTS), -1.1, np.float32), top, np.full(top.shape, -1.1, np.float32))
        self._is_paused = False
        signal.signal(signal.SIGUSR1, lambda *_: setattr(self, "_is_paused", not self._is_paused))

    def start(self, plan: StepPlan) -> Callable[[], StepResult]:
        while self._is_paused:
            time.sleep(0.1)
        self._steps += 1
        self._free_at = done = max(self._free_at, time.monotonic()) + self._seconds
        sampled, starts = self._sampled[self._steps % len(self._sampled)], plan.upload[0, self._row_starts[plan.bucket]]
        sampled[0, starts[:-1] % SLOTS, KEPT] = np.clip(starts[1:] - starts[:-1], 1, 1 + ACCEPTED)
        ranked = self._ranked if plan.logprobs else None
        result = StepResult(self._tags_match, sampled[:, : plan.rows], ranked, [self._ranked] * len(plan.scored))

        def wait() -> StepResult:
            if (left := done - time.monotonic()) > 0:
                time.sleep(left)
            return result

        return wait

    def awaits_masks(self) -> bool:
        return time.monotonic() >= self._free_at

    def sample(self, masks: np.ndarray) -> None:
        """It heeds no mask, so a constrained request can be given only one token."""


def _row_starts(limits: Limits, bucket: int) -> np.ndarray:
    """Where they are in an upload."""
    return limits.unpack(np.arange(sum(limits.upload_sizes(bucket))), bucket).row_starts


class Recorded:
    """Also has the real runner dispatch each step, as padding, and writes a line of what the step cost the host."""

    def __init__(self, device: Device, record: Path, hosts: Hosts) -> None:
        self._runner = _narrow_runner(hosts)
        self._device, self._record, self._resumed, self._dispatch = device, record.open("w", buffering=1), 0.0, 0.0
        self._padding = padding_step(self._runner.limits, SLOTS, 0).upload

    def start(self, plan: StepPlan) -> Callable[[], StepResult]:
        print(time.monotonic(), _python_seconds() - self._resumed, self._dispatch, file=self._record)
        padded = replace(plan, bucket=SLOTS, rows=plan.rows and SLOTS, upload=self._padding)
        drawn, self._resumed, began = self._device.start(plan), _python_seconds(), time.thread_time()
        real = self._runner.start(padded)
        self._dispatch = time.thread_time() - began

        def wait() -> StepResult:
            result, began = drawn(), time.thread_time()
            real()
            self._dispatch += time.thread_time() - began
            return result

        return wait


def _narrow_runner(hosts: Hosts) -> Runner:
    """With one bucket, so that it compiles quickly."""
    options = Options(random_weights=True, max_running=SLOTS, max_step_tokens=SLOTS, kv_tokens=1024)
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "config.json")).write_text(json.dumps(NARROW_KIMI))
        machine = start_machine(config := read_config(path), options, hosts)
        checkpoint, whole = open_model(path, config, options)
    chosen, kernels = choose_mesh(whole, options, machine)
    footprint = replace(
        chosen.footprint, limits=replace(chosen.footprint.limits, smallest_bucket=SLOTS, more_buckets=())
    )
    return load_runner(checkpoint, replace(chosen, footprint=footprint), kernels).runners[0]


def _python_seconds() -> float:
    """The CPU time of the threads that share the interpreter's lock. XLA's are the device."""
    return sum(time.clock_gettime(time.pthread_getcpuclockid(each.ident or 0)) for each in threading.enumerate())


def start_stand_in(model: str, folder: Path, options: Options, hosts: Hosts) -> tuple[EngineCore, int]:
    seconds, record, vocab = float(sys.argv[1]), sys.argv[2], read_config(folder).vocab
    sizes = SLOTS * CONTEXT // PAGE_SIZE, SLOTS, CONTEXT, STEP_TOKENS
    limits = Limits(vocab, PAGE_SIZE, *sizes, smallest_bucket=8, bucket_ratio=2, drafts=options.drafts)
    device, scheduler = StandIn(limits, seconds), Scheduler(limits, 600, step_seconds=np.ones(STEP_TOKENS + 1))
    return EngineCore(scheduler, Recorded(device, Path(record), hosts) if record else device), 0


if __name__ == "__main__":
    worker.main(start_stand_in)
