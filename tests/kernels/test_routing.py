"""Choosing and sorting experts, by every implementation, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ascua.kernels import samples
from ascua.kernels.grouped_matmul.hopper_visits import list_visits, tile_rows
from ascua.kernels.routing import Router, Tally
from support.backends import backend

ROUTERS = {
    "kimi": Router(384, 8, 2.827),
    "granite": Router(32, 8),
    "k3": Router(896, 16, 1.0),
    "odd sizes": Router(10, 3, 1.0),
}
pytestmark = pytest.mark.parametrize("name", ["reference", "hopper"])


@pytest.mark.parametrize("case", ROUTERS)
def test_the_best_experts_are_chosen_and_weighed(name, case):
    router, tokens, real = ROUTERS[case], 110, 105
    logits, biases = samples.random_logits(np.random.default_rng(1), tokens, router)
    logits = logits.at[:20].set(jnp.round(logits[:20] - 3)).at[real:].set(jnp.nan)  # ties, and all below zero
    if biases is not None:
        biases = jnp.round(biases, 1)
    choose = jax.jit(backend(name).choose_experts, static_argnums=4)
    shares, chosen = map(np.asarray, choose(logits, biases, jnp.int32(1), jnp.asarray([real]), router))

    scores = np.exp(np.asarray(logits[:real], np.float64))
    scores = scores if biases is None else scores / (1 + scores)
    best = np.argsort(-scores - (0 if biases is None else np.asarray(biases[1])), kind="stable")[:, : router.per_token]
    scores = np.take_along_axis(scores, best, axis=1)
    assert np.array_equal(chosen[:real], best) and np.all(chosen[real:] == -1)
    np.testing.assert_allclose(shares[:real], scores / scores.sum(1, keepdims=True) * (router.sigmoid_scale or 1), 1e-5)


@pytest.mark.parametrize(
    ("case", "tokens", "first", "own"), [("kimi", 8, 0, 384), ("kimi", 300, 48, 48), ("odd sizes", 50, 5, 5)]
)
def test_each_own_choice_gets_a_row_in_its_group(name, case, tokens, first, own):
    chosen = np.array(samples.random_experts(np.random.default_rng(0), tokens, ROUTERS[case]))
    chosen[:, 0] = np.where((chosen == first + 1).any(axis=1), chosen[:, 0], first + 1)  # every token takes this one
    chosen[tokens // 2] = -1
    tally = Tally(jax.new_ref(jnp.full(3 * own, -1)), jnp.int32(1))
    groups, places = jax.jit(backend(name).sort_by_expert, static_argnums=2)(chosen, first, own, tally)

    is_own, places = (chosen >= first) & (chosen < first + own), np.asarray(places)
    assert np.array_equal(groups.sizes, np.bincount(chosen[is_own] - first, minlength=own))
    assert np.array_equal(tally.sizes[...], np.pad(groups.sizes, own, constant_values=-1))
    assert np.array_equal(np.sort(places[is_own]), np.arange(is_own.sum())) and np.all(places[~is_own] == -1)
    assert np.array_equal(np.repeat(np.arange(own), groups.sizes)[places[is_own]], chosen[is_own] - first)
    assert np.array_equal(np.asarray(groups.sources)[places[is_own]], np.nonzero(is_own)[0])
    if name == "hopper":
        (total,), table = list_visits(groups.sizes, chosen.size, tile_rows(chosen.size, own))
        assert groups.visits.total[0] == total and np.array_equal(groups.visits.table[:, :total], table[:, :total])
