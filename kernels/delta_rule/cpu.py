"""The delta rule for CPUs: the call to cpu.cc, which divides the work itself."""

import jax
import jax.numpy as jnp

from . import Advance, DeltaHeads, Rows, Runs, gathering

MOST_LANES = 16  # of a vector, on any instruction set


def delta_rule(handler: str, runs: Runs, rows: int, heads: DeltaHeads) -> Advance:
    @gathering
    def advance(inputs: Rows, states: jax.Array, layer: jax.Array) -> tuple[jax.Array, jax.Array]:
        inputs = inputs.widened(heads.dim + -heads.dim % MOST_LANES)
        shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in (inputs.values, states)]
        call = jax.ffi.ffi_call(handler, shapes, input_output_aliases={0: 1})
        out, states = call(states, layer, jnp.int32(heads.dim), *inputs, *runs)
        return out[..., : heads.dim], states

    return advance
