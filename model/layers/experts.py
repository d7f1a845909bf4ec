"""The feed-forward half of a layer: one gated MLP, or a routed choice of many."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from ...kernels.backend import Kernels
from ...kernels.grouped_matmul import Groups
from ...kernels.grouped_matmul.activation import Activation
from ...kernels.routing import Router, Tally
from ...sharding.layout import Shard
from ...sharding.traffic import gathering, joining, reducing
from ..config import Config, Routing
from ..exchange import Traffic, add_rows, own_slots, strategy_of
from ..module import Module
from ..step import ForwardBatch
from .parameters import ONE, Norm, Role, Stack, Table, layer_of, projection


class MLP(Module):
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


class Experts(Module):
    """Each device computes the rows that chose its experts, however many they are. So no skew can drop one."""

    def __init__(self, stack: Stack, config: Config, routing: Routing) -> None:
        layout, hidden, strategy = stack.layout, config.hidden, strategy_of(stack.layout)
        strategy.check(layout)
        self.routing, self.layout, self.own = routing, layout, own_slots(routing, layout)
        self.router = projection(stack, hidden, {"gate": routing.experts}, "exact")
        bias = {"gate.e_score_correction_bias": (routing.experts,)}
        self.bias = Table(stack, bias) if routing.sigmoid_scale else None
        numbers = map(layer_of, stack.prefixes if layout.placement else ())
        self.held = tuple(layout.placement.held(number, routing.experts, self.own.split.ways) for number in numbers)
        each = replace(stack.within("experts.{expert}"), held=self.held)
        width = layout.spread("expert_width", routing.width)
        self.routed = MLP(each, config, routing.latent or hidden, width, "experts", self.own)
        width = (layout if strategy.gathers_all else layout.without("dp")).spread("shared_width", routing.shared_width)
        self.shared = MLP(stack.within("shared_experts"), config, hidden, width, "dense") if width.size else None
        # If the shared expert's rows come anyway, the two need only one set of collectives.
        self.is_beside = bool(self.shared) and strategy.gathers_all and width.split.spans == self.routed.split.spans
        self.latent = LatentSpace(stack, config, routing) if routing.latent else None

    def __call__(self, x: jax.Array, layer: jax.Array, step: ForwardBatch, tally: Tally | None) -> jax.Array:
        """`tally` is told how many rows each of this device's slots had."""
        exchange, kernels = step.exchange, step.kernels
        assert exchange
        own, where = exchange.take(x), (layer, exchange.count, kernels)
        with jax.named_scope("routing"):
            biases = self.bias and self.bias.values.get_value()
            logits = self.router(own, *where, jnp.float32)
            shares, chosen = kernels.choose_experts(logits, biases, layer, exchange.count, router_of(self.routing))
            chosen = slots_of(chosen, np.array(self.held), layer, exchange.turns) if self.held else chosen
        with jax.named_scope("dispatch"):
            inputs = [self.latent.down(own, *where), *[own] * self.is_beside] if self.latent else [own]
            arrived = exchange.send(inputs, shares, chosen)
        with jax.named_scope("routing"):
            groups, places = kernels.sort_by_expert(arrived.chosen, exchange.first_slot, self.own.share, tally)
        with jax.named_scope("experts"):
            mixed = add_rows(self.routed.part(arrived.rows[0], layer, step, groups), places, arrived.shares)
        with jax.named_scope("shared_expert"):
            beside = [self.shared.part(arrived.rows[-1], layer, step)] if self.shared and self.is_beside else []
            apart = [self.shared(x, layer, step)] if self.shared and not self.is_beside else []
        with jax.named_scope("combine"):
            # One array comes back: with a latent space, the shared expert's columns follow the routed ones'.
            parts = jnp.concatenate([mixed, *beside], axis=1) if self.latent else sum(beside, mixed)
            mixed = arrived.back(parts.astype(x.dtype) if exchange.split.spans else parts)
            if self.latent:
                latents, shared = jnp.split(mixed, [self.routing.latent], axis=1)
                mixed = self.latent.restore(latents.astype(x.dtype), *where)
                mixed = mixed + shared if beside else mixed
            return sum(apart, exchange.join(mixed))

    def traffic(self, tokens: float, value_bytes: int) -> Traffic:
        """Of one layer, if each rank has so many rows: the strategy's, and then what every strategy leaves to do."""
        strategy, split, tp = strategy_of(self.layout), self.routed.split, self.layout.mesh.tp
        hidden, is_stretched = self.router.inputs * value_bytes, strategy.stretches(split, tp)
        row = self.routing.latent * value_bytes + hidden * self.is_beside if self.latent else hidden
        own = strategy.traffic(self.routing, self.layout, tokens / tp if is_stretched else tokens, row)
        more = joining(split, tokens * hidden) * is_stretched
        if self.shared and not self.is_beside:
            more += gathering(self.shared.split, tokens * hidden) + reducing(self.shared.split, tokens * hidden)
        return own._replace(collectives=[*own.collectives, *more], launches=own.launches + bool(self.held))


class LatentSpace(Module):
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


def slots_of(chosen: jax.Array, held: np.ndarray, layer: jax.Array, turns: jax.Array) -> jax.Array:
    """The slots of the chosen experts. `held` is [layers, slots], and rows take `turns` among an expert's copies."""
    copies = np.array([np.bincount(own) for own in held])
    tables = np.argsort(held, axis=1), copies.cumsum(axis=1) - copies, copies
    by_expert, firsts, counts = (jnp.asarray(table, jnp.int32) for table in tables)
    slots = by_expert[layer, firsts[layer, chosen] + turns[:, None] % counts[layer, chosen]]
    return jnp.where(chosen >= 0, slots, -1)
