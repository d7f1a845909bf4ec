"""Kimi Delta Attention (KDA), which keeps a state for each request in place of a row for each token."""

import jax
import jax.numpy as jnp
from flax import nnx

from ..config import Config, Delta
from ..recurrence import States
from ..step import ForwardBatch, Memory, Position, delta_heads
from .parameters import Norm, Stack, Table, projection


class DeltaAttention(nnx.Module):
    def __init__(self, stack: Stack, config: Config, shape: Delta) -> None:
        heads = delta_heads(shape, stack.layout)
        self.shape, self.heads, width = shape, heads.share, heads * shape.dim
        # All but the gate is what a log keeps of a row.
        logged = dict.fromkeys(("q_proj", "k_proj", "v_proj"), width) | {"f_a_proj": shape.dim, "b_proj": heads}
        gate = {"g_proj": width} if shape.has_full_gate else {"g_a_proj": shape.dim}
        self.inputs = projection(stack, config.hidden, logged | gate)
        self.taps = Table(stack, {f"{part}_conv1d.weight": (width, shape.taps) for part in "qkv"})
        self.decay_up = projection(stack, shape.dim, {"f_b_proj": width})
        self.decay_bias, self.log_rates = Table(stack, {"dt_bias": (width,)}), Table(stack, {"A_log": (heads,)})
        self.gate_up = None if shape.has_full_gate else projection(stack, shape.dim, {"g_b_proj": width})
        self.norm = Norm(stack, "o_norm", shape.dim, config.norm_eps)
        self.out = projection(stack, width, {"o_proj": config.hidden})

    def __call__(self, x: jax.Array, memory: Memory, at: Position, step: ForwardBatch) -> tuple[jax.Array, Memory]:
        plan, states, scratch = step.recurrence, memory.pool.states, memory.pool.scratch
        assert plan and states and scratch and scratch.log is not None
        where, layer, width = (at.stack, step.count, step.kernels), at.model - at.paged, self.heads * self.shape.dim
        rows, gates = jnp.split(self.inputs(x, *where), [scratch.log.shape[-1]], axis=1)
        joined, history, log = plan.join(rows, states.history, scratch.log, layer)

        convolved = (self._convolve(joined, plan.windows, part * width, at.stack) for part in range(3))
        decays, betas = jnp.split(joined[plan.windows[-1], 3 * width :], [self.shape.dim], axis=1)
        decays = self._log_decays(self.decay_up(decays, at.stack, plan.count, step.kernels, jnp.float32), at.stack)
        out, matrices = plan.advance(
            *convolved, decays, jax.nn.sigmoid(betas.astype(jnp.float32)), states.matrices, layer
        )

        gates = self.gate_up(gates, *where) if self.gate_up else gates
        out = self.norm(out[plan.new], at.stack, jnp.float32).reshape(len(x), -1)
        out = self.out((out * jax.nn.sigmoid(gates.astype(jnp.float32))).astype(x.dtype), *where)
        pool = memory.pool._replace(states=States(matrices, history), scratch=scratch._replace(log=log))
        return self.out.source.split.reduce(out, x.dtype), memory._replace(pool=pool)

    def _convolve(self, joined: jax.Array, windows: jax.Array, start: int, layer: jax.Array) -> jax.Array:
        """[E, heads, dim], of the columns from `start`."""
        own = slice(start, start + self.heads * self.shape.dim)
        terms = [joined[rows, own] * self.taps[layer][own, tap] for tap, rows in enumerate(windows)]
        return jax.nn.silu(sum(terms[1:], terms[0])).astype(joined.dtype).reshape(-1, self.heads, self.shape.dim)

    def _log_decays(self, projected: jax.Array, layer: jax.Array) -> jax.Array:
        biased = (projected + self.decay_bias[layer]).reshape(len(projected), self.heads, -1)
        rates, floor = jnp.exp(self.log_rates[layer])[:, None], self.shape.floor
        return -rates * jax.nn.softplus(biased) if floor is None else floor * jax.nn.sigmoid(rates * biased)
