"""Grouped-query attention."""

import jax
import jax.numpy as jnp

from ...kernels import fp8
from ...kernels.paged_attention import Heads
from ...kernels.pages import PAGE_SIZE, Pages
from ..config import Config, GroupedQuery
from ..module import Module
from ..step import ForwardBatch, Memory, Position, kv_heads, query_heads
from .parameters import Norm, Stack, projection, widen


class GroupedQueryAttention(Module):
    def __init__(self, stack: Stack, config: Config, shape: GroupedQuery, inputs: int) -> None:
        self.shape, self.kv_heads = shape, kv_heads(shape, stack.layout)
        queries, kv = query_heads(config, stack.layout) * shape.dim, self.kv_heads * shape.dim
        self.qkv = projection(stack, inputs, {"q_proj": queries, "k_proj": kv, "v_proj": kv}, bias=shape.qkv_bias)
        self.query_norm = Norm(stack, "q_norm", shape.dim, config.norm_eps) if shape.qk_norm else None
        self.key_norm = Norm(stack, "k_norm", shape.dim, config.norm_eps) if shape.qk_norm else None
        self.out = projection(stack, queries, {"o_proj": config.hidden}, bias=shape.out_bias)

    def __call__(self, x: jax.Array, memory: Memory, at: Position, step: ForwardBatch) -> tuple[jax.Array, Memory]:
        assert isinstance(step.heads, Heads) and isinstance(memory.pool.kv, Pages) and step.rotate
        qkv = self.qkv(x, at.stack, step.count, step.kernels).reshape(len(x), -1, self.shape.dim)
        queries, keys, values = jnp.split(qkv, [step.heads.queries, step.heads.queries + step.heads.kv], axis=1)
        if self.query_norm and self.key_norm:
            queries, keys = self.query_norm(queries, at.stack), self.key_norm(keys, at.stack)
        queries, keys = step.rotate(queries), step.rotate(keys)
        rows = widen(jnp.stack([keys, values], axis=1), step.heads.dim)
        kv = memory.pool.kv.write(at.paged, *jnp.divmod(step.places, PAGE_SIZE), rows, self._stretches(keys, queries))
        attended = step.attend(widen(queries, step.heads.dim), kv, at.paged).out
        attended = attended[..., : self.shape.dim].reshape(len(x), -1)
        out = self.out.source.split.reduce(self.out(attended, at.stack, step.count, step.kernels), x.dtype)
        return out, Memory(memory.pool._replace(kv=kv), None)

    def _stretches(self, keys: jax.Array, queries: jax.Array) -> jax.Array:
        """[T, 2, KV heads], for FP8 pages. Copies of a head choose together, so that pages are the same on any mesh."""
        errors = fp8.score_errors(keys, queries.reshape(*keys.shape[:2], -1, self.shape.dim))
        of_keys = jnp.asarray(fp8.STRETCHES)[jnp.argmin(self.kv_heads.reduce_copies(errors), axis=-1)]
        return jnp.stack([of_keys, jnp.ones_like(of_keys)], axis=1)
