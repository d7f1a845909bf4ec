"""The delta rule, whose states are updated in place in a deep stack."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...kernels import reference, samples
from ...kernels.backend import Kernels
from ...kernels.check import TOLERANCE, delta_error
from ...kernels.delta_rule import DeltaHeads, Rows, Runs
from .device import host_seconds, kernels_for, own_device
from .kernel import COMPILER_OPTIONS, KernelCase, Size
from .problem import layers_past
from .workers import Json, Run


@dataclass(frozen=True)
class DeltaCase:
    name: str
    heads: DeltaHeads
    runs: int
    length: int  # of each run, whose state is stored before its last row
    size: Size

    operation, limits = "delta_rule", KernelCase.limits

    def sample(self) -> tuple[Runs, Rows]:
        runs = samples.runs_of([(self.length, run, (0, self.length - 1), (-1, run)) for run in range(self.runs)])
        return runs, samples.random_delta_rows(np.random.default_rng(0), runs, self.runs * self.length, self.heads)

    def states(self, is_deep: bool = True) -> jax.Array:
        """Zeros but for the last layer, so an index that wraps round meets wrong values."""
        last = jax.random.normal(jax.random.key(0), (self.runs, self.heads.count, self.heads.dim, self.heads.dim))
        layers = max(layers_past(last, self.size.elements), self.size.calls + 1) if is_deep else 2
        return jnp.zeros((layers, *last.shape)).at[-1].set(last)

    def advance_layers(
        self, kernels: Kernels, calls: int, states: jax.Array, runs: Runs, rows: Rows
    ) -> tuple[jax.Array, jax.Array]:
        """The last few. Gives the last one's results."""
        advance, first = kernels.delta_rule(runs, len(rows.keys), self.heads), len(states) - calls
        return lax.fori_loop(
            first, len(states), lambda layer, so_far: advance(*rows, so_far[1], layer), (rows.values, states)
        )

    def prepare(self) -> Run:
        kernels, sample, fill = kernels_for(own_device()), self.sample(), jax.jit(self.states, static_argnums=0)
        advance = jax.jit(functools.partial(self.advance_layers, kernels, self.size.calls), donate_argnums=0)
        program = advance.lower(jax.eval_shape(self.states), *sample).compile(COMPILER_OPTIONS)
        want = jax.jit(functools.partial(self.advance_layers, reference.kernels(), 1))(fill(False), *sample)
        return functools.partial(self.run, fill.lower(True).compile(), program, sample, jax.device_get(want))

    def run(self, fill: Any, program: Any, sample: tuple[Runs, Rows], want: Any) -> Iterator[Json]:
        out, states = program(fill(), *sample)
        error = delta_error((np.asarray(out), np.stack([states[0], states[-1]])), want)

        def call() -> jax.Array:
            nonlocal states
            out, states = program(states, *sample)
            return out

        seconds = host_seconds(call, self.size.repeats)[1] / self.size.calls
        verdict = {"status": "passed"} if error <= TOLERANCE else {"status": "failed", "reason": "the results differ"}
        yield verdict | {"error": error if math.isfinite(error) else None, "clock": "host", "seconds": seconds}
