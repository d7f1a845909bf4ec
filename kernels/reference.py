"""The kernels in plain JAX, written to be plainly right. The others are judged by them."""

from functools import partial

from .backend import Kernels
from .cache_write.reference import cache_write
from .delta_rule.reference import delta_rule
from .depth_attention.reference import depth_attention
from .grouped_matmul import unfused
from .grouped_matmul.reference import arrange, grouped_matmul
from .latent_attention.reference import latent_attention
from .paged_attention.reference import paged_attention
from .read_streams.reference import read_streams
from .routing.reference import choose_experts, sort_by_expert
from .sparse_attention.reference import sparse_attention
from .token_selection.reference import token_selection

_GROUPED_MATMUL = partial(unfused.grouped_matmul, grouped_matmul)


def kernels() -> Kernels:
    return Kernels(
        name="reference",
        grouped_matmul=_GROUPED_MATMUL,
        arrange=arrange,
        choose_experts=choose_experts,
        sort_by_expert=sort_by_expert,
        cache_write=cache_write,
        paged_attention=paged_attention,
        latent_attention=latent_attention,
        sparse_attention=sparse_attention,
        depth_attention=depth_attention,
        read_streams=read_streams,
        token_selection=token_selection,
        delta_rule=delta_rule,
    )
