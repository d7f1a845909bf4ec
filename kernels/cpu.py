"""The kernels in C++, called through the XLA FFI."""

import ctypes
from collections.abc import Sequence
from functools import partial

import jax

from .backend import Kernels
from .cache_write.reference import cache_write
from .delta_rule.cpu import delta_rule
from .depth_attention.reference import depth_attention
from .grouped_matmul import unfused
from .grouped_matmul.cpu import arrange, grouped_matmul
from .latent_attention.cpu import latent_attention
from .native.build import THIS_CPU, BuildError, build
from .page_rounding.cpu import round_pages
from .paged_attention.cpu import paged_attention
from .read_streams.reference import read_streams
from .routing.reference import choose_experts, sort_by_expert
from .sparse_attention.cpu import sparse_attention
from .token_selection.cpu import token_selection

__all__ = ["BuildError", "kernels"]


def kernels(target: Sequence[str] = THIS_CPU) -> Kernels:
    """Builds the library with the compiler flags in `target`, unless it is cached, and registers it with XLA."""
    try:
        path = build(target)
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(f"cannot store or load the library: {error}") from None

    def register(operation: str) -> str:
        name = f"ascua-{path.stem}-{operation}"
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[operation]), platform="cpu")
        return name

    library.instruction_set.restype = ctypes.c_char_p
    return Kernels(
        name=f"cpu ({library.instruction_set().decode()})",
        grouped_matmul=partial(unfused.grouped_matmul, partial(grouped_matmul, register("grouped_matmul"))),
        arrange=arrange,
        choose_experts=choose_experts,
        sort_by_expert=sort_by_expert,
        cache_write=cache_write,
        paged_attention=partial(paged_attention, register("paged_attention")),
        latent_attention=partial(latent_attention, register("latent_attention")),
        sparse_attention=partial(sparse_attention, register("sparse_attention")),
        depth_attention=depth_attention,
        read_streams=read_streams,
        token_selection=partial(token_selection, register("token_selection")),
        round_pages=partial(round_pages, register("round_pages")),
        delta_rule=partial(delta_rule, register("delta_rule")),
    )
