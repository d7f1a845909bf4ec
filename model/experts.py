"""The feed-forward half of a layer: one gated MLP, or a routed choice of many."""

import jax
import jax.numpy as jnp
from flax import nnx

from .config import Routing
from .parameters import Role, Stack, Table, projection
from .step import Step


class MLP(nnx.Module):
    def __init__(self, stack: Stack, hidden: int, width: int, role: Role, experts: int = 1) -> None:
        self.gate_up = projection(stack, hidden, {"gate_proj": width, "up_proj": width}, role, experts=experts)
        self.down = projection(stack, width, {"down_proj": hidden}, role, experts=experts)

    def __call__(self, x: jax.Array, layer: jax.Array, step: Step, group_sizes: jax.Array | None = None) -> jax.Array:
        sizes = step.count if group_sizes is None else group_sizes
        gate, up = jnp.split(self.gate_up(x, layer, sizes, step.kernels).astype(jnp.float32), 2, axis=-1)
        return self.down((jax.nn.silu(gate) * up).astype(x.dtype), layer, sizes, step.kernels)


class Experts(nnx.Module):
    def __init__(self, stack: Stack, hidden: int, routing: Routing) -> None:
        self.routing = routing
        self.router = projection(stack, hidden, {"gate": routing.experts}, "exact")
        bias = {"gate.e_score_correction_bias": (routing.experts,)}
        self.bias = Table(stack, bias) if routing.sigmoid_scale else None
        self.routed = MLP(stack.within("experts.{expert}"), hidden, routing.width, "experts", routing.experts)
        width = routing.shared_width
        self.shared = MLP(stack.within("shared_experts"), hidden, width, "dense") if width else None

    def __call__(self, x: jax.Array, layer: jax.Array, step: Step) -> jax.Array:
        shares, chosen = self._route(self.router(x, layer, step.count, step.kernels, jnp.float32), layer)
        # Padding chooses an expert past the last, so it sorts to the end and joins no group.
        chosen = jnp.where(step.positions[:, None] < 0, self.routing.experts, chosen).ravel()
        order = jnp.argsort(chosen)
        group_sizes = jnp.sum(chosen[:, None] == jnp.arange(self.routing.experts), axis=0, dtype=jnp.int32)
        out = self.routed(x[order // self.routing.per_token], layer, step, group_sizes)
        places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
        mixed = jnp.sum(out[places.reshape(shares.shape)] * shares[..., None], axis=1)
        return mixed + self.shared(x, layer, step) if self.shared else mixed

    def _route(self, logits: jax.Array, layer: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each token's shares and experts, [T, per token]. All in float32: real biases differ in their third digit."""
        if self.bias is None or self.routing.sigmoid_scale is None:
            best, chosen = jax.lax.top_k(logits, self.routing.per_token)
            return jax.nn.softmax(best), chosen
        scores = jax.nn.sigmoid(logits)
        _, chosen = jax.lax.top_k(scores + self.bias[layer], self.routing.per_token)
        shares = jnp.take_along_axis(scores, chosen, axis=1)  # the bias chooses, but does not weigh
        return shares / (shares.sum(-1, keepdims=True) + 1e-20) * self.routing.sigmoid_scale, chosen
