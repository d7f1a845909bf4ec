"""What a gated MLP makes of its gate and up projections."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax


@dataclass(frozen=True)
class Activation:
    """SwiGLU, gate * sigmoid(gate) * up, unless a field says otherwise."""

    limit: float | None = None  # first the gate is cut above this, and up on both sides
    bounds: tuple[float, float] | None = None  # SiTU: outside the sigmoid, gate and up become bound * tanh(x / bound)

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        """In float32. The Hopper kernel traces this too."""
        if self.limit is not None:
            gate, up = jnp.minimum(gate, self.limit), jnp.maximum(jnp.minimum(up, self.limit), -self.limit)
        opening = lax.logistic(gate)
        if self.bounds is not None:
            gate, up = (bound * lax.tanh(x * (1 / bound)) for x, bound in zip((gate, up), self.bounds, strict=True))
        return gate * opening * up

    def of_halves(self, outputs: jax.Array) -> jax.Array:
        """The gate is the first half of the last axis."""
        return self(*jnp.split(outputs.astype(jnp.float32), 2, axis=-1)).astype(outputs.dtype)


SWIGLU = Activation()
