"""Each strategy alone. `vmap` stands in for the devices, so that there can be 32."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from ascua.kernels import cpu
from ascua.model.config import Routing
from ascua.model.dispatch import STRATEGIES, all_to_all
from ascua.model.exchange import strategy_of
from ascua.sharding.layout import Layout
from ascua.sharding.mesh import Mesh
from ascua.sharding.ragged import emulated
from support import releases, shapes

KIMI, ROWS, WIDTH = Routing(384, 8, 2048), 16, 7168


def exchange(monkeypatch, layout, chosen, width):
    """Each expert multiplies by its number. Gives the rows, their results, and the bytes that each device sent."""
    devices, sent = layout.mesh.dp, []

    def counting(function, share):
        return lambda rows, *more, **named: sent.append(share * rows.nbytes) or function(rows, *more, **named)

    def ragged(rows, room, slices, axes, longest):
        sent.append(slices.sizes.at[lax.axis_index("dp")].set(0).sum() * rows[0].nbytes)
        out = jnp.full((room, *rows.shape[1:]), jnp.nan, rows.dtype)
        return emulated(rows, out, *slices, axis_name=axes, longest=longest)

    def device(rows, chosen):
        own = strategy_of(layout)(KIMI, layout, ROWS, jnp.full(1, ROWS))
        arrived = own.send(rows, jnp.ones(chosen.shape), chosen)
        is_own = (arrived.chosen >= own.first_slot) & (arrived.chosen < own.first_slot + own.slots.share)
        gains = (is_own * arrived.chosen * arrived.shares).sum(axis=1, keepdims=True) / layout.mesh.etp
        return arrived.back(jnp.where(is_own.any(axis=1, keepdims=True), arrived.rows * gains, 0)), sum(sent)

    monkeypatch.setattr(all_to_all, "ragged_all_to_all", ragged)
    monkeypatch.setattr(lax, "all_gather", counting(lax.all_gather, devices - 1))
    monkeypatch.setattr(lax, "psum_scatter", counting(lax.psum_scatter, 1 - 1 / devices))
    rows = np.random.default_rng(0).random((devices, ROWS, width), np.float32)
    rank = jax.vmap(device, axis_name="tp")
    found = jax.jit(jax.vmap(rank, axis_name="dp"))(rows[:, None], chosen[:, None])
    monkeypatch.undo()
    np.testing.assert_allclose(found[0][:, 0], rows * np.maximum(chosen, 0).sum(axis=2, keepdims=True), rtol=1e-5)
    return np.asarray(found[1][:, 0])


def at_random(devices):
    return np.random.default_rng(1).random((devices, ROWS, KIMI.experts)).argsort()[..., : KIMI.per_token]


def test_all_to_all_moves_under_two_fifths_at_dp_32_and_each_knows_its_traffic(monkeypatch):
    width, sent = WIDTH // 2, {}  # in float32, so as many bytes as Kimi's rows
    for name in STRATEGIES:
        layout = Layout(Mesh(dp=32, ep=32), dispatch=name)
        sent[name] = exchange(monkeypatch, layout, at_random(32), width).mean()
        stated = strategy_of(layout).traffic(KIMI, layout, ROWS, 4 * width).collectives
        assert sum(each.sent for each in stated) == pytest.approx(sent[name], rel=0.02)
    print(sent)  # for the docs
    assert sent["all-to-all"] < 0.4 * sent["all-gather"]


@pytest.mark.parametrize("ep", [16, 4])
def test_no_skew_drops_a_token_and_a_row_goes_to_a_device_once(monkeypatch, ep):
    """Every row takes the first device's experts, but for those that go to as many as they can, and padding."""
    chosen = np.broadcast_to(np.arange(8), (16, ROWS, 8)).copy()
    chosen[1], chosen[2, 5:], chosen[3] = np.arange(8) * 48, -1, -1
    sent = exchange(monkeypatch, Layout(Mesh(dp=16, ep=ep), dispatch="all-to-all"), chosen, 4)
    choices = 15 * ROWS * 8 * 8
    assert sent[15] - choices == (ROWS * 16 // ep + ROWS * (ep == 4)) * 16  # and results for device 1, if it has any


def test_the_emulation_gives_the_result_of_the_example_in_jaxs_manual():
    given = [[1, 2, 2], [3, 4, 0]], [[0] * 4] * 2, [[0, 1]] * 2, [[1, 2], [1, 1]], [[0, 0], [1, 2]], [[1, 1], [2, 1]]
    run = jax.vmap(lambda *own: emulated(*own, axis_name=("dp",), longest=3), axis_name="dp")
    assert jax.jit(run)(*map(np.array, given)).tolist() == [[1, 3, 0, 0], [2, 2, 4, 0]]


def test_a_profile_would_name_the_parts_of_a_step(tmp_path):
    """test_full_size_dispatch.py has the collectives."""
    _, decoder = shapes.describe(tmp_path, releases.KIMI, kernels := cpu.kernels())
    step, arguments = shapes.forward_step(decoder, kernels, shapes.limits_of(decoder, kv_tokens=64), 1)
    names = re.findall(r'op_name="([^"]*)"', jax.jit(step).lower(*arguments).compile().as_text() or "")
    scopes = {scope for name in names for scope in name.split("/")[:-1]}
    assert scopes >= {"embedding", "attention", "mlp", "routing", "experts", "shared_expert", "combine"}
