"""The feed-forward half of a layer: one gated MLP, or a routed choice of many."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from ...kernels.grouped_matmul import Groups
from ...kernels.grouped_matmul.activation import Activation
from ...kernels.routing import Router
from ...sharding.layout import Shard
from ..config import Config, Routing
from ..step import ForwardBatch
from .parameters import ONE, Norm, Role, Stack, Table, projection, widen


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
        groups = groups or _all_rows(rows, step)
        inner = self.gate_up.gated(rows, layer, groups, step.kernels, self.activation)
        return self.down(inner, layer, groups._replace(sources=None), step.kernels)


class Experts(nnx.Module):
    """Each device sees every token, and computes those that chose its experts. So no skew can drop one."""

    def __init__(self, stack: Stack, config: Config, routing: Routing) -> None:
        layout, hidden = stack.layout, config.hidden
        self.routing, self.own = routing, layout.divide("experts", routing.experts, "experts")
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

    def __call__(self, x: jax.Array, layer: jax.Array, step: ForwardBatch) -> tuple[jax.Array, jax.Array]:
        """Also gives how many rows this device's experts had."""
        split, kernels = self.routed.split, step.kernels
        logits = self.router(x, layer, step.count, kernels, jnp.float32)
        biases = self.bias and self.bias.values.get_value()
        choices = kernels.choose_experts(logits, biases, layer, step.count, router_of(self.routing))
        rows, shares, chosen = map(split.gather, (x, *choices))
        groups, places = kernels.sort_by_expert(chosen, self.own.start(), self.own.share)
        mixed, load = self._part(rows, layer, step, groups, places, shares), groups.sizes.sum()
        if self.shared and self.shared.split.spans == split.spans:  # then the two need only one set of collectives
            return split.reduce(mixed + self.shared.part(rows, layer, step), x.dtype), load
        mixed = split.reduce(mixed, x.dtype)
        return mixed + self.shared(x, layer, step) if self.shared else mixed, load

    def _part(
        self,
        rows: jax.Array,
        layer: jax.Array,
        step: ForwardBatch,
        groups: Groups,
        places: jax.Array,
        shares: jax.Array,
    ) -> jax.Array:
        """This device's part of the routed experts' sum."""
        return _mix(self.routed.part(rows, layer, step, groups), places, shares)


class LatentExperts(Experts):
    """The routed experts work in a narrower space. The matrices to and from it are cut among the same devices."""

    def __init__(self, stack: Stack, config: Config, routing: Routing) -> None:
        super().__init__(stack, config, routing)
        layout = replace(stack.layout, rules=stack.layout.rules | {"latent_width": self.routed.split.spans})
        self.width = layout.spread("latent_width", routing.latent)
        self.to_latent = projection(stack, config.hidden, {"routed_expert_down_proj": self.width})
        self.norm = Norm(stack, "routed_expert_norm", routing.latent, config.norm_eps) if routing.norms_latent else None
        self.from_latent = projection(stack, self.width, {"routed_expert_up_proj": config.hidden})

    def _part(
        self,
        rows: jax.Array,
        layer: jax.Array,
        step: ForwardBatch,
        groups: Groups,
        places: jax.Array,
        shares: jax.Array,
    ) -> jax.Array:
        width, axes, where = self.width, self.routed.split.spans, (layer, _all_rows(rows, step), step.kernels)
        latents = self.to_latent(rows, *where)
        latents = lax.all_gather(latents, axes, axis=1, tiled=True)[:, : width.size] if axes else latents
        mixed = super()._part(latents, layer, step, groups, places, shares).astype(rows.dtype)
        mixed = lax.psum(mixed, axes) if axes else mixed  # the norm is of the whole sum
        mixed = widen(self.norm(mixed, layer) if self.norm else mixed, width.share * width.split.ways)
        return self.from_latent(lax.dynamic_slice_in_dim(mixed, width.start(), width.share, axis=1), *where)


def router_of(routing: Routing) -> Router:
    return Router(routing.experts, routing.per_token, routing.sigmoid_scale, routing.skew)


def _all_rows(rows: jax.Array, step: ForwardBatch) -> Groups:
    """The padding of several ranks is not all at the end, so it is computed too."""
    return Groups(step.count if len(rows) == len(step.places) else jnp.full(1, len(rows)))


def _mix(results: jax.Array, places: jax.Array, shares: jax.Array) -> jax.Array:
    """Choice by choice, XLA makes one pass of it. For a sum along an axis, a CPU first writes out every term."""
    choices = zip(places.T, shares.T, strict=True)
    terms = [jnp.where(place[:, None] >= 0, results[place] * share[:, None], 0) for place, share in choices]
    return sum(terms[1:], terms[0])
