"""Routing in plain JAX."""

import jax
import jax.numpy as jnp

from ..grouped_matmul import Groups
from . import Router, Tally


def choose_experts(
    logits: jax.Array, biases: jax.Array | None, layer: jax.Array, count: jax.Array, router: Router
) -> tuple[jax.Array, jax.Array]:
    """All in float32: real biases differ in their third digit."""
    scores = logits if router.sigmoid_scale is None else jax.nn.sigmoid(logits)
    merit = scores if biases is None else scores + biases[layer].astype(jnp.float32)
    if router.skew:
        merit -= router.skew * merit.std(-1, keepdims=True) * jnp.log1p(jnp.arange(router.experts))
    _, chosen = jax.lax.top_k(merit, router.per_token)
    shares = jnp.take_along_axis(scores, chosen, axis=1)
    chosen = jnp.where(jnp.arange(len(logits))[:, None] < count, chosen, -1)
    if router.sigmoid_scale is None:
        return jax.nn.softmax(shares), chosen
    return shares / (shares.sum(-1, keepdims=True) + 1e-20) * router.sigmoid_scale, chosen


def sort_by_expert(
    chosen: jax.Array, first: jax.Array, experts: int, tally: Tally | None = None
) -> tuple[Groups, jax.Array]:
    # Padding and other devices' choices go to an expert past the last, so they sort to the end and join no group.
    is_own = (chosen >= first) & (chosen < first + experts)
    groups = jnp.where(is_own, chosen - first, experts).ravel()
    order = jnp.argsort(groups)
    sizes = jnp.sum(groups[:, None] == jnp.arange(experts), axis=0, dtype=jnp.int32)
    if tally:
        tally.sizes[jax.ds(tally.layer * experts, experts)] = sizes
    places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
    return Groups(sizes, order // chosen.shape[1]), jnp.where(is_own, places.reshape(chosen.shape), -1)
