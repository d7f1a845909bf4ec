"""Compiles, from shapes alone, everything that a plan can ask for: it follows warm-up's plans through step.py."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ....kernels.program_cache import kept
from ....sharding.devices import GRAPH_OPTIONS, Devices
from ..plan import Move, StepPlan
from ..scheduler.packing import fit
from .programs import Programs
from .state import SIGNATURES, DeviceState
from .step import (
    Blocks,
    decode_plans,
    padding_plans,
    padding_step,
    part_of,
    run_encoding,
    run_forward,
    run_sampling,
    shapes_of,
)

Key = tuple[str, int]  # a name, and a bucket or other variant
Compiled = dict[Key, Any]
Program = tuple[Any, tuple[Any, ...]]  # jitted, and the shapes of its arguments


class Compiler:
    def __init__(self, programs: Programs, devices: Devices) -> None:
        self._programs, self._devices, self._limits = programs, devices, programs.limits
        self._lowered, self._results = Compiled(), dict[Key, Any]()  # so that nothing is traced or lowered twice

    def forward(self, bucket: int) -> Program:
        return self.prefill_step(bucket)["forward"]

    def prefill_step(self, bucket: int) -> dict[str, Program]:
        """The programs of a step that samples nothing."""
        return self._collect(padding_step(self._limits, bucket, 0), graph=False)

    def decode_step(self, bucket: int) -> dict[str, Program]:
        """Every program that a decode step of this size may run, each as one CUDA graph."""
        rows = fit(min(bucket, self._limits.sampled_rows), self._limits.row_buckets)
        return self._collect(padding_step(self._limits, bucket, rows), graph=True)

    def compile_all(self) -> Compiled:
        return self._kept(graphs=False)

    def compile_graphs(self) -> Compiled:
        """The programs of decode steps again, each as one CUDA graph."""
        return self._kept(graphs=True)

    def encoding_step(self) -> dict[str, Program]:
        """The tower's programs."""
        plan = dataclasses.replace(padding_step(self._limits, 0, 0), encodes=padding_plans(self._limits)[0].encodes)
        return self._collect(plan, graph=False)

    def _collect(self, plan: StepPlan, graph: bool) -> dict[str, Program]:
        found: dict[str, Program] = {}
        self._follow([plan], lambda key, program: found.update({key[0]: program}), graph)
        del found["empty_state"]
        return found

    def _kept(self, *, graphs: bool) -> Compiled:
        """Sampling is kept apart, as it is the same for every model of a vocabulary, in every precision."""
        programs, compiled = self._programs, Compiled()
        for key in programs.model_key, None:
            compile = functools.partial(self._compile, key is not None, graphs)
            if programs.kernels.name == "interpret":  # its programs call back into this process
                compiled |= compile()
            else:
                compiled |= kept(("engine", programs.key, key, graphs), self._devices.all, compile)
            self._results |= {name: program.out_info for name, program in compiled.items()}
        return compiled

    def _compile(self, of_model: bool, graphs: bool) -> Compiled:
        futures: dict[Key, Future] = {}
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads:

            def add(key: Key, program: Program) -> None:
                if SIGNATURES[key[0]].of_model != of_model or key in futures or (graphs and key[0] == "empty_state"):
                    return
                if key not in self._lowered:
                    self._lowered[key] = program[0].lower(*program[1])
                self._results[key] = self._lowered[key].out_info
                futures[key] = threads.submit(self._lowered[key].compile, GRAPH_OPTIONS if graphs else None)

            self._follow((decode_plans if graphs else padding_plans)(self._limits), add)
        return {key: future.result() for key, future in futures.items()}

    def _follow(self, plans: Iterable[StepPlan], visit: Callable[[Key, Program], None], graph: bool = False) -> None:
        devices, limits, state = self._devices, self._limits, {}

        def stage(key: Key, *arguments: Any) -> Any:
            signature, shapes = SIGNATURES[key[0]], tuple(map(self._shape, arguments))
            function = functools.partial(getattr(self._programs, key[0]), *key[1:] * signature.sized)
            uploaded = [isinstance(argument, np.ndarray) for argument in arguments]
            jitted = devices.jit(function, donated=len(signature.updates), uploaded=uploaded, graph=graph)
            visit(key, (jitted, shapes))
            if key not in self._results:
                self._results[key] = jitted.trace(*shapes).out_info
            return jax.tree.map(
                lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=devices.each), self._results[key]
            )

        def run(name: str, size: int, *arguments: Any) -> Any:
            return SIGNATURES[name].call(functools.partial(stage, (name, size)), state, arguments)

        state |= DeviceState(devices.shapes(self._programs.weight_shapes), *run("empty_state", 0))._asdict()

        def block(move: Move) -> Any:
            return devices.shapes(shapes_of(move, self._programs.cache, limits))

        blocks = Blocks(block, lambda *_: None, block, lambda *_: None, devices.shapes)
        for plan in (part_of(plan, self._programs) for plan in plans):
            relay = devices.shapes(self._programs.relay_shapes(plan.bucket))
            masks = devices.shapes(jax.ShapeDtypeStruct((limits.ranks, plan.rows, limits.mask_words), jnp.int32))
            run_encoding(run, plan, limits, blocks)
            run_sampling(run, plan, blocks, *run_forward(run, plan, blocks, relay), masks)

    def _shape(self, argument: Any) -> Any:
        if isinstance(argument, np.ndarray):
            return jax.ShapeDtypeStruct(argument.shape, argument.dtype, sharding=self._devices.same)
        return argument
