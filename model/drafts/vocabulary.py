"""The tokens that a head from another folder drafts from. They may be fewer than the model's."""

import jax
import jax.numpy as jnp

from ..config import Head
from ..layers.parameters import Stack, Table, projection
from ..module import Module


class Vocabulary(Module):
    def __init__(self, top: Stack, head: Head, vocab: int) -> None:
        """`vocab` is the model's."""
        config, self.vocab = head.config, vocab
        logits = {"lm_head": top.layout.spread("head_vocab", config.vocab)}
        self.head = projection(top, config.hidden, logits) if head.has_logits else None
        self.offsets = Table(top, {"d2t": (config.vocab,)}) if config.vocab != vocab else None  # to the model's ids

    def spread(self, logits: jax.Array) -> jax.Array:
        """Its own logits, over the model's vocabulary."""
        if not self.offsets:
            return logits
        ids = jnp.arange(logits.shape[1]) + self.offsets[0].astype(jnp.int32)
        return jnp.full((len(logits), self.vocab), -jnp.inf).at[:, ids].set(logits, mode="drop")
