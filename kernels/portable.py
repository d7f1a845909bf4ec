"""The kernels in plain JAX that serve on any GPU. Where a reference neither loops nor branches, it is one of them."""

import dataclasses

from . import reference
from .backend import Kernels
from .delta_rule.portable import delta_rule
from .grouped_matmul.portable import grouped_matmul
from .latent_attention.portable import latent_attention
from .paged_attention.portable import paged_attention
from .sparse_attention.portable import sparse_attention
from .token_selection.portable import token_selection


def kernels() -> Kernels:
    return dataclasses.replace(
        reference.kernels(),
        name="portable",
        grouped_matmul=grouped_matmul,
        paged_attention=paged_attention,
        latent_attention=latent_attention,
        sparse_attention=sparse_attention,
        token_selection=token_selection,
        delta_rule=delta_rule,
    )
