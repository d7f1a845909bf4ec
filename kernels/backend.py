"""One implementation of every operation."""

from collections.abc import Callable
from dataclasses import dataclass

from .cache_write import CacheWrite
from .delta_rule import DeltaRule
from .depth_attention import DepthAttention
from .grouped_matmul import GroupedMatmul
from .latent_attention import LatentAttention
from .merge_parts import MergeParts
from .merge_parts.reference import merge_parts
from .page_rounding import RoundPages
from .page_rounding.reference import round_pages
from .paged_attention import PagedAttention
from .prefill_attention import PrefillAttention, take_none
from .read_streams import ReadStreams
from .routing import ChooseExperts, SortByExpert
from .sparse_attention import SparseAttention
from .token_selection import TokenSelection
from .weights import Weights


@dataclass(frozen=True, kw_only=True)
class Kernels:
    name: str
    grouped_matmul: GroupedMatmul
    # Reorders weights for grouped_matmul, once, as they are loaded. Every array keeps its leading L and G axes.
    arrange: Callable[[Weights], Weights]
    choose_experts: ChooseExperts
    sort_by_expert: SortByExpert
    cache_write: CacheWrite
    paged_attention: PagedAttention
    latent_attention: LatentAttention
    # It reads plain weights as they were loaded, so only kernels whose `arrange` leaves those alone can have one.
    prefill_attention: PrefillAttention = take_none
    sparse_attention: SparseAttention
    depth_attention: DepthAttention
    read_streams: ReadStreams
    merge_parts: MergeParts = merge_parts
    token_selection: TokenSelection
    delta_rule: DeltaRule
    round_pages: RoundPages = round_pages
