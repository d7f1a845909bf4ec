"""Reads what only the families with recurrent layers have in their configs. None of them has rope."""

from dataclasses import replace

from .config import Blocks, Config, Delta, Indexer, Latent, Streams
from .fields import Fields

KIMI = ("kimi_linear", "kimi_k3", "kimi_k31")
FAMILIES = ("glm5_next", *KIMI)
KIMI_NAMES = {  # Moonshot's for familiar fields
    "max_position_embeddings": "model_max_length",
    "n_group": "num_expert_group",
    "n_routed_experts": "num_experts",
    "n_shared_experts": "num_shared_experts",
    "norm_topk_prob": "moe_renormalize",
    "num_experts_per_tok": "num_experts_per_token",
    "scoring_func": "moe_router_activation_func",
}
PAGED_TYPES = ("full_attention", "indexed_attention", "deepseek_sparse_attention")
POOLS = (1, 2, 4, 8, 16, 32, 64)  # a pool must not cross a page


def with_kimi_names(fields: Fields) -> Fields:
    """transformers saves the number of experts under a third name."""
    saved = {"n_routed_experts": "num_local_experts"} if "num_local_experts" in fields.raw else {}
    return fields.with_aliases(KIMI_NAMES if "num_experts" in fields.raw else KIMI_NAMES | saved)


def recurrent_layers(fields: Fields, family: str, layers: int) -> list[bool]:
    """As in transformers, layer_types prevails over the lists, which Kimi counts from 1 and GLM from 0."""
    if (types := fields.raw.get("layer_types")) is not None:
        if not isinstance(types, list) or len(types) < layers:
            raise ValueError(f"layer_types must hold a type for each of the {layers} layers")
        if unknown := [each for each in types if each not in ("linear_attention", *PAGED_TYPES)]:
            raise ValueError(f"layer_types holds {unknown[0]!r}, which is not supported")
        return [each == "linear_attention" for each in types[:layers]]
    lists, numbers = fields.section("linear_attn_config"), range(family in KIMI, layers + (family in KIMI))
    recurrent = lists.numbers("kda_layers")
    if sorted(recurrent + lists.numbers("full_attn_layers")) != list(numbers):
        raise ValueError(f"kda_layers and full_attn_layers must hold each of {numbers[0]} to {numbers[-1]} once")
    return [number in recurrent for number in numbers]


def read_kimi(fields: Fields, config: Config) -> Config:
    """Kimi-Linear is K3 with all of these left out."""
    assert config.routing and isinstance(config.attention, Latent)
    fields.require(mla_use_nope=True)
    latent, block = fields.count("routed_expert_hidden_size", 0), fields.count("attn_res_block_size", 0)
    if latent and config.routing.per_token == 1:  # K3's code then leaves the expert's weight unnormalised
        raise ValueError(f"{fields.name('num_experts_per_tok')} = 1 is not supported with latent experts")
    bounds = None
    if fields.raw.get("hidden_act") == "situ":
        bounds = fields.number("activation_situ_beta", 1), fields.number("activation_situ_linear_beta")
    else:
        fields.require(hidden_act="silu")
    return replace(
        config,
        attention=replace(config.attention, is_gated=fields.switch("mla_use_output_gate")),
        routing=replace(config.routing, latent=latent, norms_latent=fields.switch("latent_moe_use_norm")),
        delta=_delta(fields, config, None),
        residual=Blocks(block) if block else None,
        gate_bounds=bounds,
    )


def read_glm(fields: Fields, config: Config) -> Config:
    fields.require(mla_use_nope=True, qk_rope_head_dim=0, mhc=True)
    streams = Streams(fields.count("hc_mult", 4), fields.count("hc_sinkhorn_iters", 20), fields.number("hc_eps", 1e-6))
    floor = fields.given.get("linear_lower_bound", -5)
    if "linear_attn_config" in fields.raw:
        section = fields.section("linear_attn_config")
        floor = section.given.get("gate_lower_bound", floor)
        floor = -5 if floor is None and section.switch("safe_gate", True) else floor
    delta = _delta(fields, config, floor)
    return replace(config, delta=delta, residual=streams, gate_limit=fields.number("swiglu_limit", 10))


def glm_pool(fields: Fields) -> int:
    fields.require(index_kpool_compress=True, index_kpool_always_select_tail=True)
    if (pool := fields.count("index_kpool")) not in POOLS:
        raise ValueError(f"index_kpool = {pool} is not supported: it must divide a page's {POOLS[-1]} tokens")
    return pool


def kimi_indexer(fields: Fields, has_pages: list[bool]) -> Indexer:
    """Its norm has the epsilon that vLLM and SGLang give it."""
    if "dsa_config" not in fields.raw:
        raise ValueError("dsa_config is missing")
    own = fields.section("dsa_config")
    own.require(index_rope_dim=0, index_k_norm_type="layernorm", index_topk_freq=1)
    fields.count("q_lora_rank")  # its queries are made from the latent ones
    if sorted(own.numbers("dsa_layers")) != [number for number, paged in enumerate(has_pages, 1) if paged]:
        raise ValueError("dsa_layers must be the same as full_attn_layers")
    heads, dim, top = map(own.count, ("index_num_heads", "index_head_dim", "index_topk"))
    return Indexer(heads, dim, top, norm_eps=fields.number("rms_norm_eps"))


def _delta(fields: Fields, config: Config, floor: float | None) -> Delta | None:
    """Publishers put its fields in linear_attn_config, which prevails, and transformers saves them beside it."""
    if not any(kind.is_recurrent for kind in config.layers):
        return None
    own = fields.section("linear_attn_config")

    def count(nested: str, flat: str) -> int:
        return fields.count(flat) if flat in fields.raw and nested not in own.raw else own.count(nested)

    floor, taps = own.raw.get("gate_lower_bound", floor), count("short_conv_kernel_size", "linear_conv_kernel_dim")
    if floor is not None and not (type(floor) in (int, float) and -1e30 < floor < 0):
        raise ValueError(f"gate_lower_bound must be a negative number, not {floor!r}")
    if taps < 2:
        raise ValueError(f"short_conv_kernel_size = {taps} is not supported")
    heads, dim = count("num_heads", "linear_num_heads"), count("head_dim", "linear_head_dim")
    return Delta(heads, dim, taps, floor, own.switch("use_full_rank_gate"))
