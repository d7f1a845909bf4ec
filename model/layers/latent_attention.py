"""Multi-head latent attention (MLA), dense or sparse.

The cache holds each token's latent and never its keys and values. So the matrix that would expand latents is applied
on the other side: to queries before attention, and to the result after it. Only for long chunks does it pay to
expand them for a moment, if the kernels can.

Under context parallelism a device has that matrix for all the heads that it attends with. So what travels is queries
and values, which are a third as wide as latents.
"""

import jax
import jax.numpy as jnp

from ...kernels.attended import Attended
from ...kernels.cache_write import Part
from ...kernels.latent_attention import LatentHeads, LatentPages
from ...kernels.prefill_attention import Expansion
from ...sharding.layout import Shard
from ..config import Config, Indexer, Latent
from ..module import Module
from ..step import Choice, ForwardBatch, Memory, Pool, Position, attending_heads, query_heads
from .parameters import Linear, Norm, Source, Stack, Table, projection, widen


class LatentAttention(Module):
    def __init__(self, stack: Stack, config: Config, shape: Latent, indexer: Indexer | None, inputs: int) -> None:
        self.shape, heads = shape, query_heads(config, stack.layout)
        queries, rank = heads * (shape.plain_dim + shape.rotary_dim), shape.query_rank
        first = {"g_proj": heads * shape.value_dim} if shape.is_gated else {}
        first |= {"q_a_proj": rank} if rank else {"q_proj": queries}
        self.down = projection(stack, inputs, first | {"kv_a_proj_with_mqa": shape.rank + shape.rotary_dim})
        self.query_norm = Norm(stack, "q_a_layernorm", rank, shape.norm_eps) if rank else None
        self.query_up = projection(stack, rank, {"q_b_proj": queries}) if rank else None
        self.latent_norm = Norm(stack, "kv_a_layernorm", shape.rank, shape.norm_eps)
        self.keys_to_latents, self.latents_to_values = _split_by_head(
            stack, shape, attending_heads(config, stack.layout)
        )
        self.out = projection(stack, heads * shape.value_dim, {"o_proj": config.hidden})
        self.indexer = TokenIndexer(stack.within("indexer"), config.hidden, rank, indexer) if indexer else None

    def __call__(self, x: jax.Array, memory: Memory, at: Position, step: ForwardBatch) -> tuple[jax.Array, Memory]:
        shape, (pool, chosen) = self.shape, memory
        assert isinstance(pool.kv, LatentPages)
        down = self.down(x, at.stack, step.count, step.kernels)
        first = down.shape[1] - shape.rank - shape.rotary_dim
        parts = [Part(pool.kv.latents, first, shape.rank, norm=self.latent_norm.of_layer(at.stack))]
        if pool.kv.rotary:
            parts.append(Part(pool.kv.rotary, first + shape.rank, shape.rotary_dim, rotation=step.rotate))
        latents, *rotary = step.kernels.cache_write(down, parts, at.paged, step.places)
        kv = LatentPages(latents, rotary[0] if rotary else None)
        pool, (gates, queries) = pool._replace(kv=kv), jnp.split(down[:, :first], [shape.is_gated * self.out.inputs], 1)
        if self.query_norm and self.query_up:
            queries = self.query_norm(queries, at.stack)
            if self.indexer and step.select:
                pool, chosen = self.indexer(x, queries, pool, at, step)
            queries = self.query_up(queries, at.stack, step.count, step.kernels)

        queries = queries.reshape(len(x), -1, shape.plain_dim + shape.rotary_dim)
        turned = _rotate(queries[..., shape.plain_dim :], step)
        if step.attend_expanded or step.group.ways > 1:
            queries = step.group.gather(jnp.concatenate([queries[..., : shape.plain_dim], turned], axis=-1), axis=1)
            turned = (
                queries if shape.rotary_dim == 64 and shape.plain_dim % 64 == 0 else queries[..., shape.plain_dim :]
            )
        latent = self.keys_to_latents.by_head(queries, at.stack, step.absorbed_count, step.kernels)
        attended, lse = _attend(latent, turned, kv, chosen, at, step)
        values = self.latents_to_values.by_head(attended, at.stack, step.absorbed_count, step.kernels)
        if step.attend_expanded:
            expanded = step.attend_expanded(queries, kv, at.paged, self._expansion(at.stack))
            is_absorbed = jnp.isneginf(expanded.lse)
            values = jnp.where(is_absorbed[..., None], values, expanded.out)
            lse = jnp.where(is_absorbed, lse, expanded.lse)
        values = step.group.merge(Attended(values, lse), step.kernels.merge_parts).reshape(len(x), -1)
        if shape.is_gated:
            values = (values * jax.nn.sigmoid(gates.astype(jnp.float32))).astype(x.dtype)
        out = self.out(values, at.stack, step.count, step.kernels)
        return self.out.source.split.reduce(out, x.dtype), Memory(pool, chosen)

    def _expansion(self, layer: jax.Array) -> Expansion:
        keys, values = (each.weights.get_value().values for each in (self.keys_to_latents, self.latents_to_values))
        return Expansion(keys, values, layer)


class TokenIndexer(Module):
    """Chooses the tokens that each query attends to, by a small attention of its own.

    It is never sharded: a score sums over its heads, so cutting them would add up a score for every cached token.
    """

    def __init__(self, stack: Stack, hidden: int, query_rank: int, shape: Indexer) -> None:
        self.heads = shape.heads
        self.queries = projection(stack, query_rank, {"wq_b": shape.heads * shape.dim})
        names = ["wk.weight", "index_kpool_compress_gate"] if shape.pool > 1 else ["wk.weight"]
        parts = tuple((name, (Shard.of(shape.dim), Shard.of(hidden))) for name in names)
        self.keys = Linear(Source(stack, parts, "dense"), hidden, len(parts) * shape.dim, 1)
        self.gate_bias = Table(stack, {"index_kpool_compress_ape": (shape.pool, shape.dim)}) if shape.pool > 1 else None
        self.key_norm = Norm(stack, "k_norm", shape.dim, shape.norm_eps, centred=True)
        self.head_weights = projection(stack, hidden, {"weights_proj": shape.heads}, "exact")

    def __call__(
        self, x: jax.Array, query_latents: jax.Array, pool: Pool, at: Position, step: ForwardBatch
    ) -> tuple[Pool, Choice]:
        assert step.select and pool.index_keys
        where = at.stack, step.count, step.kernels
        keys, norm, pages = self.keys(x, *where), self.key_norm.of_layer(at.stack), pool.index_keys
        if step.pooling:
            assert pool.scratch and pool.scratch.rings is not None
            members, rings = step.pooling.gather(keys, pool.scratch.rings, at.indexers)
            keys, norm = self._pool(members, at.stack), None
            pool = pool._replace(scratch=pool.scratch._replace(rings=rings))
        part = Part(pages, 0, keys.shape[1], norm, step.rotate)
        (pages,) = step.kernels.cache_write(keys, [part], at.indexers, step.index_places)
        queries = _rotate(self.queries(query_latents, *where).reshape(len(x), self.heads, -1), step)
        queries = widen(queries, pages.values.shape[-1])
        # The published scores also have two constant factors, which change no ranking.
        chosen = step.select(queries, self.head_weights(x, *where, jnp.float32), pages, at.indexers)
        return pool._replace(index_keys=pages), chosen

    def _pool(self, members: jax.Array, layer: jax.Array) -> jax.Array:
        """Each channel is a weighted mean of the members' normed keys."""
        assert self.gate_bias
        keys, gates = jnp.split(members.astype(jnp.float32), 2, axis=-1)
        weights = jax.nn.softmax(gates + self.gate_bias[layer][:, None], axis=0)
        return jnp.sum(weights * self.key_norm(keys, layer), axis=0).astype(members.dtype)


def _rotate(heads: jax.Array, step: ForwardBatch) -> jax.Array:
    return step.rotate(heads) if step.rotate else heads


def _split_by_head(stack: Stack, shape: Latent, heads: Shard) -> tuple[Linear, Linear]:
    """kv_b_proj, whose rows are each head's keys and then its values. The keys are transposed, so it is dequantised."""
    parts = (("kv_b_proj.weight", (heads * (shape.plain_dim + shape.value_dim), Shard.of(shape.rank))),)

    def keys(matrix: jax.Array) -> jax.Array:
        return matrix.reshape(heads.share, -1, shape.rank)[:, : shape.plain_dim].swapaxes(1, 2)

    def values(matrix: jax.Array) -> jax.Array:
        return matrix.reshape(heads.share, -1, shape.rank)[:, shape.plain_dim :]

    return (
        Linear(Source(stack, parts, "exact", to_groups=keys), shape.plain_dim, shape.rank, heads.share),
        Linear(Source(stack, parts, "exact", to_groups=values), shape.rank, shape.value_dim, heads.share),
    )


def _attend(
    latent: jax.Array, rotary: jax.Array, kv: LatentPages, chosen: Choice | None, at: Position, step: ForwardBatch
) -> Attended:
    """`latent` and `rotary` are the two parts of the queries."""
    assert isinstance(step.heads, LatentHeads)
    queries = jnp.concatenate([widen(latent, step.heads.latent), widen(rotary, step.heads.rotary)], axis=-1)
    return step.attend(queries, kv, at.paged, *([] if chosen is None else [chosen]))
