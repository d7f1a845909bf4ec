"""The feed-forward half of a layer: one gated MLP, or a routed choice of many."""

import jax
import jax.numpy as jnp
from flax import nnx

from ...kernels.backend import Kernels
from ...kernels.grouped_matmul import Groups
from ...kernels.grouped_matmul.activation import Activation
from ...kernels.routing import Router
from ...sharding.layout import Shard
from ..config import Config, Routing
from ..exchange import own_experts
from ..step import ForwardBatch
from .parameters import ONE, Norm, Role, Stack, Table, projection


class MLP(nnx.Module):
    def __init__(
        self, stack: Stack, config: Config, hidden: int, width: Shard, role: Role, experts: Shard = ONE
    ) -> None:
        self.activation = Activation(config.gate_limit, config.gate_bounds)
        self.gate_up = projection(stack, hidden, {"gate_proj": width, "up_proj": width}, role, experts=experts)
        self.down = projection(stack, width, {"down_proj": hidden}, role, experts=experts)
        self.split = self.down.source.split

    def __call__(self, x: jax.Array, layer: jax.Array, step: ForwardBatch) -> jax.Array:
        return self.split.reduce(self.part(self.split.gather(x), layer, step), x.dtype)

    def part(self, rows: jax.Array, layer: jax.Array, step: ForwardBatch, groups: Groups | None = None) -> jax.Array:
        """This device's part of the result, for rows that have been gathered."""
        if groups is None:  # the padding of several ranks is not all at the end, so it is computed too
            groups = Groups(step.count if self.split.ranks == 1 else jnp.full(1, len(rows)))
        inner = self.gate_up.gated(rows, layer, groups, step.kernels, self.activation)
        return self.down(inner, layer, groups._replace(sources=None), step.kernels)


class Experts(nnx.Module):
    """Each device sees every token, and computes those that chose its experts. So no skew can drop one."""

    def __init__(self, stack: Stack, config: Config, routing: Routing) -> None:
        layout, hidden = stack.layout, config.hidden
        self.routing, self.own = routing, own_experts(routing, layout)
        self.router = projection(stack, hidden, {"gate": routing.experts}, "exact")
        bias = {"gate.e_score_correction_bias": (routing.experts,)}
        self.bias = Table(stack, bias) if routing.sigmoid_scale else None
        width, shared = (
            layout.spread("expert_width", routing.width),
            layout.spread("shared_width", routing.shared_width),
        )
        self.routed = MLP(
            stack.within("experts.{expert}"), config, routing.latent or hidden, width, "experts", self.own
        )
        self.shared = MLP(stack.within("shared_experts"), config, hidden, shared, "dense") if shared.size else None
        self.latent = LatentSpace(stack, config, routing) if routing.latent else None

    def __call__(self, x: jax.Array, layer: jax.Array, step: ForwardBatch) -> tuple[jax.Array, jax.Array]:
        """Also gives how many rows this device's experts had."""
        exchange, kernels = step.exchange, step.kernels
        assert exchange
        own, where = exchange.take(x), (layer, exchange.count, kernels)
        biases = self.bias and self.bias.values.get_value()
        logits = self.router(own, *where, jnp.float32)
        choices = kernels.choose_experts(logits, biases, layer, exchange.count, router_of(self.routing))
        rows, shares, chosen = map(exchange.gather, (own, *choices))
        inputs = exchange.gather(self.latent.down(own, *where)) if self.latent else rows
        groups, places = kernels.sort_by_expert(chosen, exchange.first_expert, self.own.share)
        mixed = _mix(self.routed.part(inputs, layer, step, groups), places, shares)

        # If the shared expert is on the same devices, the two need only one set of collectives.
        is_beside = self.shared and self.shared.split.spans == exchange.split.spans
        beside = [self.shared.part(rows, layer, step)] if self.shared and is_beside else []
        if self.latent:
            mixed, *beside = (exchange.reduce(part, x.dtype) for part in (mixed, *beside))
            mixed = exchange.join(sum(beside, self.latent.restore(mixed.astype(x.dtype), *where)))
        else:
            mixed = exchange.join(exchange.reduce(sum(beside, mixed), x.dtype))
        return mixed + self.shared(x, layer, step) if self.shared and not is_beside else mixed, groups.sizes.sum()


class LatentSpace(nnx.Module):
    """A narrower one, in which the routed experts work. To cut its matrices would take two more collectives a layer."""

    def __init__(self, stack: Stack, config: Config, routing: Routing) -> None:
        self.down = projection(stack, config.hidden, {"routed_expert_down_proj": routing.latent})
        self.norm = Norm(stack, "routed_expert_norm", routing.latent, config.norm_eps) if routing.norms_latent else None
        self.up = projection(stack, routing.latent, {"routed_expert_up_proj": config.hidden})

    def restore(self, mixed: jax.Array, layer: jax.Array, count: jax.Array, kernels: Kernels) -> jax.Array:
        """Takes the sum over all devices' experts, as the norm is of that."""
        return self.up(self.norm(mixed, layer) if self.norm else mixed, layer, count, kernels)


def router_of(routing: Routing) -> Router:
    return Router(routing.experts, routing.per_token, routing.sigmoid_scale, routing.skew)


def _mix(results: jax.Array, places: jax.Array, shares: jax.Array) -> jax.Array:
    """Choice by choice, XLA makes one pass of it. For a sum along an axis, a CPU first writes out every term."""
    choices = zip(places.T, shares.T, strict=True)
    terms = [jnp.where(place[:, None] >= 0, results[place] * share[:, None], 0) for place, share in choices]
    return sum(terms[1:], terms[0])
