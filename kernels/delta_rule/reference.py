"""The delta rule in plain JAX, a row at a time."""

import jax
import jax.numpy as jnp
from jax import lax

from . import EPS, Advance, DeltaHeads, Rows, Runs, gathering


def delta_rule(runs: Runs, rows: int, heads: DeltaHeads) -> Advance:
    @gathering
    def advance(inputs: Rows, states: jax.Array, layer: jax.Array) -> tuple[jax.Array, jax.Array]:
        queries, keys, values, log_decays, betas = inputs
        q, k, used = unit(queries) * heads.dim**-0.5, unit(keys), slice(heads.dim)

        def add_row(row: jax.Array, carried: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            out, state = carried
            state = state * jnp.exp(log_decays[row])[:, None]
            update = betas[row][:, None] * (values[row] - jnp.sum(state * k[row][:, None], axis=2))
            state += update[:, :, None] * k[row][:, None]
            return out.at[row].set(jnp.sum(state * q[row][:, None], axis=2).astype(out.dtype)), state

        def add_run(run: jax.Array, carried: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            (out, states), source, done = carried, runs.sources[run], runs.starts[run]
            state = jnp.where(source >= 0, states[layer, source, :, used, used], 0)
            for stop, target in zip(runs.starts[run] + runs.stops[run], runs.targets[run], strict=True):
                (out, state), done = lax.fori_loop(done, stop, add_row, (out, state)), stop
                place = jnp.where(target >= 0, target, states.shape[1])
                states = states.at[layer, place, :, used, used].set(state, mode="drop")
            return lax.fori_loop(done, runs.starts[run + 1], add_row, (out, state))[0], states

        return lax.fori_loop(0, len(runs.sources), add_run, (jnp.zeros_like(values), states))

    return advance


def unit(rows: jax.Array) -> jax.Array:
    """In float32."""
    rows = rows.astype(jnp.float32)
    return rows * lax.rsqrt(jnp.sum(rows * rows, axis=-1, keepdims=True) + EPS)
