"""The operations that read pages, on a batch of like sequences whose pages lie scattered over the pool."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...kernels import samples
from ...kernels.backend import Kernels
from ...kernels.batch import Batch
from ...kernels.check import choice_error, row_error
from ...kernels.latent_attention import LatentHeads, LatentPages
from ...kernels.paged_attention import Heads
from ...kernels.pages import PAGE_SIZE, Pages
from ...kernels.token_selection import IndexHeads
from .matmul import SMALLEST_BUCKET
from .problem import Call, Demand, Problem, bytes_of

KvDtype = Literal["bf16", "fp8"]
KV_DTYPES = {"bf16": jnp.bfloat16, "fp8": jnp.float8_e4m3fn}


class Sample(NamedTuple):
    batch: Batch
    used: jax.Array  # [pages, PAGE_SIZE]
    queries: jax.Array
    more: tuple[jax.Array, ...]  # the operation's other inputs


@dataclass(frozen=True)
class Paging(Problem):
    kv_dtype: KvDtype
    streams: int
    new: int  # tokens of each
    context: int

    @property
    @abstractmethod
    def query_shape(self) -> tuple[int, int]: ...

    @property
    @abstractmethod
    def pair_flops(self) -> int:
        """For a new token and one that it sees."""

    @property
    def tokens(self) -> int:
        return self.streams * self.new

    def seen(self) -> np.ndarray:
        """How many tokens each new one of a stream attends to."""
        return np.arange(self.context - self.new, self.context) + 1

    def more(self, rng: np.random.Generator, batch: Batch) -> tuple[jax.Array, ...]:
        return ()

    def sample(self) -> Sample:
        rng, padding = np.random.default_rng(0), max(SMALLEST_BUCKET - self.tokens, 0)
        batch, used = samples.random_batch(rng, [(self.new, self.context)] * self.streams, padding)
        queries = samples.random_rows(rng, batch, self.query_shape, jnp.bfloat16)
        return Sample(batch, jnp.asarray(used), queries, self.more(rng, batch))

    def pages(self, sample: Sample, row: tuple[int, ...]) -> Pages:
        return samples.pages_on_device(sample.used, row, KV_DTYPES[self.kv_dtype])

    def error(self, sample: Sample, got: np.ndarray, want: np.ndarray) -> float:
        return row_error(got, want, self.tokens)

    def demand(self, layer: Any, sms: int) -> Demand:
        rows = self.streams * min(self.context, int(self.seen().sum()))
        read = rows * token_bytes(layer) + 2 * self.tokens * math.prod(self.query_shape)
        return Demand(read, self.streams * int(self.seen().sum()) * self.pair_flops)

    def tunings(self, layer: Any, sms: int) -> dict[str, dict[str, Any]]:
        """A page is a tile, so what is left to choose is how many pieces the work is cut into."""
        other = max(sms // 8, 1) if self.tokens == 1 else 2 * sms
        return {f"blocks for {other} SMs": {"sms": other}}


def token_bytes(layer: Any) -> int:
    return bytes_of(layer) // (jax.tree.leaves(layer)[0].shape[1] * PAGE_SIZE)


@dataclass(frozen=True)
class PagedAttention(Paging):
    operation = "paged_attention"

    heads: Heads

    @property
    def query_shape(self) -> tuple[int, int]:
        return self.heads.queries, self.heads.dim

    @property
    def pair_flops(self) -> int:
        return 4 * self.heads.queries * self.heads.dim

    def layer(self, kernels: Kernels, sample: Sample) -> Pages:
        return self.pages(sample, self.heads.cached_row)

    def bind(self, kernels: Kernels, sample: Sample, **tuning: Any) -> Call:
        attend = kernels.paged_attention(sample.batch, self.heads, **tuning)
        return lambda inputs, pages, layer: attend(inputs.queries, pages, layer).out


@dataclass(frozen=True)
class LatentAttention(Paging):
    operation = "latent_attention"

    heads: LatentHeads

    @property
    def query_shape(self) -> tuple[int, int]:
        return self.heads.queries, self.heads.latent + self.heads.rotary

    @property
    def pair_flops(self) -> int:
        return 2 * self.heads.queries * (2 * self.heads.latent + self.heads.rotary)

    def layer(self, kernels: Kernels, sample: Sample) -> LatentPages:
        latents, rotary = self.pages(sample, (self.heads.latent,)), self.heads.rotary
        return LatentPages(latents, self.pages(sample, (rotary,)) if rotary else None)

    def bind(self, kernels: Kernels, sample: Sample, **tuning: Any) -> Call:
        attend = kernels.latent_attention(sample.batch, self.heads, **tuning)
        return lambda inputs, pages, layer: attend(inputs.queries, pages, layer).out


@dataclass(frozen=True)
class SparseAttention(LatentAttention):
    operation = "sparse_attention"

    top: int

    def seen(self) -> np.ndarray:
        return np.minimum(super().seen(), self.top)

    def more(self, rng: np.random.Generator, batch: Batch) -> tuple[jax.Array, ...]:
        return samples.random_choice(rng, batch, self.top)

    def bind(self, kernels: Kernels, sample: Sample, **tuning: Any) -> Call:
        attend = kernels.sparse_attention(sample.more[1], self.heads, **tuning)
        return lambda inputs, pages, layer: attend(inputs.queries, pages, layer, inputs.more[0]).out


@dataclass(frozen=True)
class TokenSelection(Paging):
    operation = "token_selection"

    heads: IndexHeads

    @property
    def query_shape(self) -> tuple[int, int]:
        return self.heads.queries, self.heads.dim

    @property
    def pair_flops(self) -> int:
        return 2 * self.heads.queries * self.heads.dim // self.heads.pool

    def more(self, rng: np.random.Generator, batch: Batch) -> tuple[jax.Array, ...]:
        return (samples.random_rows(rng, batch, (self.heads.queries,), jnp.float32),)

    def layer(self, kernels: Kernels, sample: Sample) -> Pages:
        is_complete = sample.used[:, self.heads.pool - 1 :: self.heads.pool]
        return self.pages(sample._replace(used=is_complete), (self.heads.dim,))

    def bind(self, kernels: Kernels, sample: Sample, **tuning: Any) -> Call:
        select = kernels.token_selection(sample.batch, self.heads, **tuning)
        return lambda inputs, pages, layer: select(inputs.queries, inputs.more[0], pages, layer)

    def error(self, sample: Sample, got: np.ndarray, want: np.ndarray) -> float:
        return choice_error(got, want, sample.batch, self.heads)
