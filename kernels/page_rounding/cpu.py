"""For CPUs, where XLA's rounding takes longer than all the rest of a transfer: the call to cpu.cc."""

import jax
import jax.numpy as jnp

from ..pages import Pages


def round_pages(handler: str, part: Pages, pages: jax.Array) -> Pages:
    shape = len(part.values), len(pages), *part.values.shape[2:]
    shapes = jax.ShapeDtypeStruct(shape, jnp.uint8), jax.ShapeDtypeStruct(shape[:-1], jnp.bfloat16)
    return Pages(*jax.ffi.ffi_call(handler, shapes)(part.values, pages))
