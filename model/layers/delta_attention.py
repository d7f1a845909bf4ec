"""Kimi Delta Attention (KDA), which keeps a state for each request in place of a row for each token."""

import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.scipy.linalg import block_diag

from ...sharding.layout import Shard
from ..config import Config, Delta
from ..module import Module
from ..recurrence import States
from ..step import ForwardBatch, Memory, Position, delta_heads
from .parameters import Linear, Norm, Source, Stack, Table, projection


class DeltaAttention(Module):
    def __init__(self, stack: Stack, config: Config, shape: Delta) -> None:
        heads = delta_heads(shape, stack.layout)
        self.shape, self.heads, width = shape, heads.share, heads * shape.dim
        narrow = "f" if shape.has_full_gate else "fg"  # of low rank: the decay, and maybe the gate
        outputs: dict[str, int | Shard] = {f"{name}_a_proj": shape.dim for name in narrow}
        outputs |= {f"{name}_proj": width for name in ("qkvg" if shape.has_full_gate else "qkv")}
        self.inputs = projection(stack, config.hidden, outputs | {"b_proj": heads})
        self.inputs.pad_outputs(64)  # for the next product to read in place, as a slice would take a launch
        self.up = _block_diagonal(stack, [f"{name}_b_proj.weight" for name in narrow], shape.dim, width)
        self.taps = _taps(stack, width, shape.taps)
        self.decay_bias, self.rates = Table(stack, {"dt_bias": (width,)}), Table(stack, {"A_log": (heads,)})
        self.rates.source = replace(self.rates.source, to_groups=jnp.exp)  # once, as in a step it would take a launch
        self.norm = Norm(stack, "o_norm", shape.dim, config.norm_eps)
        self.out = projection(stack, width, {"o_proj": config.hidden})

    def __call__(self, x: jax.Array, memory: Memory, at: Position, step: ForwardBatch) -> tuple[jax.Array, Memory]:
        plan, states, scratch = step.recurrence, memory.pool.states, memory.pool.scratch
        assert plan and states and scratch and scratch.log is not None
        where, width = (at.stack, step.count, step.kernels), self.heads * self.shape.dim
        projected, is_full = self.inputs(x, *where), self.shape.has_full_gate
        ends = itertools.accumulate([self.up.inputs, 3 * width, is_full * width, self.heads])
        _, qkv, gates, betas, _ = jnp.split(projected, list(ends), axis=1)
        # A matrix by head reads the start of its rows.
        decays, widened_gates = jnp.split(self.up.by_head(projected[:, None], *where)[:, 0], [width], axis=1)
        rows, gates = jnp.concatenate([qkv, decays, betas], axis=1), gates if is_full else widened_gates

        joined, history, log = plan.join(rows, states.history, scratch.log, at.recurrent)
        queries, keys, values = (self._convolve(joined, plan.windows, part * width, at.stack) for part in range(3))
        decays = self._log_decays(joined[plan.windows[-1], 3 * width : 4 * width], at.stack)
        betas = jax.nn.sigmoid(joined[plan.windows[-1], 4 * width :].astype(jnp.float32))
        out, matrices = plan.advance(queries, keys, values, decays, betas, states.matrices, at.recurrent)

        out = self.norm(out[plan.new], at.stack, jnp.float32).reshape(len(x), -1)
        out = self.out((out * jax.nn.sigmoid(gates.astype(jnp.float32))).astype(x.dtype), *where)
        pool = memory.pool._replace(states=States(matrices, history), scratch=scratch._replace(log=log))
        return self.out.source.split.reduce(out, x.dtype), memory._replace(pool=pool)

    def _convolve(self, joined: jax.Array, windows: jax.Array, start: int, layer: jax.Array) -> jax.Array:
        """[E, heads, dim], of the columns from `start`."""
        own = slice(start, start + self.heads * self.shape.dim)
        terms = [joined[rows, own] * self.taps[layer, tap, own] for tap, rows in enumerate(windows)]
        return jax.nn.silu(sum(terms[1:], terms[0])).astype(joined.dtype).reshape(-1, self.heads, self.shape.dim)

    def _log_decays(self, projected: jax.Array, layer: jax.Array) -> jax.Array:
        biased = (projected + self.decay_bias[layer]).reshape(len(projected), self.heads, -1)
        rates, floor = self.rates[layer][:, None], self.shape.floor
        return -rates * jax.nn.softplus(biased) if floor is None else floor * jax.nn.sigmoid(rates * biased)


def _taps(stack: Stack, width: Shard, taps: int) -> Table:
    """[taps, channels], which is not as published: a GPU then reads each tap in one piece."""
    table = Table(stack, {f"{part}_conv1d.weight": (width, taps) for part in "qkv"})
    table.source = replace(table.source, to_groups=_transposed)
    table.values.set_value(jax.eval_shape(_transposed, table.values.get_value()))
    return table


def _transposed(matrices: jax.Array) -> jax.Array:
    return matrices.mT


def _block_diagonal(stack: Stack, names: list[str], inputs: int, outputs: Shard) -> Linear:
    """Small matrices with inputs of their own, as one product."""
    parts, count = tuple((name, (outputs, Shard.of(inputs))) for name in names), len(names)
    source = Source(stack, parts, "exact", to_groups=lambda matrix: block_diag(*jnp.split(matrix, count))[None])
    return Linear(source, count * inputs, count * outputs.share, 1)
