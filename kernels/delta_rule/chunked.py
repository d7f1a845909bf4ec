"""The delta rule in plain JAX, a chunk of rows at a time.

With G the running sum of log-decays in a chunk, let <a_i, b_j> be the sum over keys of a_i b_j exp(G_i - G_j). Then
the updates u solve a triangular system, u_i + beta_i sum_{j<i} <k_i, k_j> u_j = beta_i (v_i - S @ (k_i exp G_i)),
most of which needs no state S. No exponent is ever positive.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..products import product
from . import Advance, DeltaHeads, Rows, Runs, gathering
from .reference import unit
from .schedule import LEGS, Schedule, chunks_in_legs

CHUNK = 64  # rows
FASTEST_DECAY = -128  # a log-decay below it leaves just as little: nothing


class Chunk(NamedTuple):
    """All that one head's rows do, whatever state S they meet. The Hopper kernels keep the same."""

    updates: Any  # [values, rows]: u, if S were zero
    erasers: Any  # [rows, keys]: u = updates + S @ erasers.T
    queries: Any  # [rows, keys], decayed from the chunk's start
    scores: Any  # [rows, rows]: out.T = S @ queries.T + u @ scores.T
    keys: Any  # [rows, keys], decayed to the chunk's end
    decays: Any  # [keys]: the next state is S * decays + u @ keys


def delta_rule(runs: Runs, rows: int, heads: DeltaHeads) -> Advance:
    """The reference by chunks: one run and one chunk at a time."""
    schedule = Schedule.of(runs, jnp.ones(len(runs.sources), bool))

    @gathering
    def advance(inputs: Rows, states: jax.Array, layer: jax.Array) -> tuple[jax.Array, jax.Array]:
        return advance_runs(schedule, Turn(1, 1, CHUNK), inputs, jnp.zeros_like(inputs.values), states, layer)

    return advance


class Turn(NamedTuple):
    """What is prepared at once: so many chunks of so many runs."""

    runs: int
    chunks: int
    height: int  # the rows of a chunk
    is_enough: bool = False  # no run has more chunks


def advance_runs(
    schedule: Schedule, turn: Turn, inputs: Rows, out: jax.Array, states: jax.Array, layer: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Fills in the schedule's rows of `out`."""
    used = slice(inputs.keys.shape[2])

    def add_chunk(carried: Any, step: tuple[Chunk, jax.Array]) -> tuple[Any, jax.Array]:
        (state, states), (chunk, targets) = carried, step
        result, state = jax.vmap(jax.vmap(_meet))(chunk, state)
        places = jnp.where(targets >= 0, targets, states.shape[1])
        return (state, states.at[layer, places, :, used, used].set(state, mode="drop")), result

    def add_runs(group: jax.Array, carried: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        own = group * turn.runs + jnp.arange(turn.runs)
        edges, sources, targets = (each.at[own].get(mode="fill", fill_value=-1) for each in schedule[1:])
        counts = jnp.maximum(chunks_in_legs(edges, turn.height), 1)  # an empty leg too may store the state

        def add_turn(index: jax.Array | int, carried: Any) -> Any:
            (out, *carried), chunks = carried, index * turn.chunks + jnp.arange(turn.chunks)
            find = jax.vmap(lambda chunk: jax.vmap(_find, (0, 0, 0, None, None))(edges, counts, targets, chunk, turn))
            rows, stored = find(chunks)  # [chunks, runs, height] and [chunks, runs]
            rows = jnp.where(rows >= 0, rows, len(out))
            taken = Rows(*(each.at[rows].get(mode="fill", fill_value=0) for each in inputs))
            prepared = jax.vmap(jax.vmap(jax.vmap(_prepare, 1)))(taken)
            carried, results = lax.scan(add_chunk, tuple(carried), (prepared, stored))
            return out.at[rows].set(results.swapaxes(2, 3).astype(out.dtype), mode="drop"), *carried

        out, states = carried
        state = jnp.where((sources >= 0)[:, None, None, None], states[layer, sources, :, used, used], 0)
        turns = 1 if turn.is_enough else -(-counts.sum(axis=1).max() // turn.chunks)
        out, _, states = lax.fori_loop(0, turns, add_turn, (out, state, states))
        return out, states

    return lax.fori_loop(0, -(-schedule.count[0] // turn.runs), add_runs, (out, states))


def _find(
    edges: jax.Array, counts: jax.Array, targets: jax.Array, chunk: jax.Array, turn: Turn
) -> tuple[jax.Array, jax.Array]:
    """The rows of one run's chunk, and where the state goes after it. Both are -1 where there is none."""
    ends = jnp.cumsum(counts)
    leg = jnp.sum(chunk >= ends[: LEGS - 1])
    rows = edges[leg] + (chunk - ends[leg] + counts[leg]) * turn.height + jnp.arange(turn.height)
    return jnp.where(rows < edges[leg + 1], rows, -1), jnp.where(chunk == ends[leg] - 1, targets[leg], -1)


def _prepare(rows: Rows) -> Chunk:
    """For one head. Rows of zeros do nothing."""
    (height, dim), keys, betas = rows.keys.shape, unit(rows.keys), rows.betas[:, None]
    queries, log_decays = unit(rows.queries) * dim**-0.5, jnp.maximum(rows.log_decays, FASTEST_DECAY)
    # Whole numbers add up exactly, so a fast decay does not swamp the slow ones after it.
    whole, rest = jnp.cumsum(jnp.round(log_decays), axis=0), jnp.cumsum(log_decays - jnp.round(log_decays), axis=0)
    is_seen = jnp.tri(height, dtype=bool)[..., None]
    between = jnp.exp(jnp.where(is_seen, (whole[:, None] - whole) + (rest[:, None] - rest), -jnp.inf))
    overlaps, scores = (jnp.sum(each[:, None] * keys * between, axis=2) for each in (keys, queries))
    from_start, to_end = jnp.exp(whole + rest), jnp.exp((whole[-1] - whole) + (rest[-1] - rest))
    wanted = betas * jnp.concatenate([rows.values, -keys * from_start], axis=1)
    solved = lax.linalg.triangular_solve(betas * overlaps, wanted, left_side=True, lower=True, unit_diagonal=True)
    return Chunk(solved[:, :dim].T, solved[:, dim:], queries * from_start, scores, keys * to_end, from_start[-1])


def _meet(chunk: Chunk, state: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The rows' results, and the state after them."""
    updates = chunk.updates + product("vk,rk->vr", state, chunk.erasers)
    out = product("vk,rk->rv", state, chunk.queries) + product("vj,rj->rv", updates, chunk.scores)
    return out, state * chunk.decays + product("vr,rk->vk", updates, chunk.keys)
