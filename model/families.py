"""Reads each family's published config.json."""

from dataclasses import replace
from typing import Any

from . import hybrids
from .config import Config, GroupedQuery, Head, Indexer, Latent, LayerKind, Rope, Routing
from .fields import Fields
from .layers.rope import latent_logit_gain, parse_rope

LATENT_FAMILIES = ("deepseek_v3", "glm4_moe_lite", "glm_moe_dsa", "kimi_k2", "kimi_k25")
FAMILIES = ("glm4_moe", "granitemoe", "idefics3", "llama", *LATENT_FAMILIES, *hybrids.FAMILIES)
WRAPPERS = ("glm5_next", "idefics3", "kimi_k25", "kimi_k3", "kimi_k31")  # the decoder's fields are in text_config

# What transformers takes for a field that a config leaves out, where that is not the same in every family.
DEEPSEEK = {"first_k_dense_replace": 3, "n_shared_experts": 1, "routed_scaling_factor": 2.5}
GLM = DEEPSEEK | {"rms_norm_eps": 1e-5, "num_nextn_predict_layers": 1}
KIMI_LINEAR = DEEPSEEK | {"first_k_dense_replace": 1, "routed_scaling_factor": 2.446}
KIMI_LINEAR |= {"rms_norm_eps": 1e-5, "max_position_embeddings": 2**20}
DEFAULTS = dict.fromkeys(LATENT_FAMILIES, DEEPSEEK) | {
    "glm4_moe": GLM | {"first_k_dense_replace": 1, "routed_scaling_factor": 1},
    "glm4_moe_lite": GLM | {"first_k_dense_replace": 1, "routed_scaling_factor": 1.8},
    "glm_moe_dsa": GLM,
    "glm5_next": GLM | {"max_position_embeddings": 2**20, "index_kpool": 16},
    "kimi_linear": KIMI_LINEAR,
    **dict.fromkeys(("kimi_k3", "kimi_k31"), KIMI_LINEAR | {"n_shared_experts": 2, "routed_scaling_factor": 1}),
}


def parse_config(raw: Any, layers: int | None = None) -> Config:
    """With `layers`, the model ends after that many."""
    fields = Fields(raw, "the config")
    family = fields.raw.get("model_type")
    if family not in FAMILIES:
        raise ValueError(f"model_type {family!r} is not supported; Ascua serves {', '.join(sorted(FAMILIES))}")
    own = fields.section("text_config") if family in WRAPPERS else fields
    if family == "idefics3":  # SmolVLM
        own.require(model_type=(family := "llama"))
    fields = Fields({**DEFAULTS.get(family, {}), **own.given}, "the config")
    is_hybrid = family in hybrids.FAMILIES
    if family in hybrids.KIMI:
        fields = hybrids.with_kimi_names(fields)
    else:
        fields.require(hidden_act="silu")
    fields.require(mlp_bias=False)

    stored = fields.count("num_hidden_layers")
    if layers and layers > stored:
        raise ValueError(f"--layers is {layers}, but the model has {stored}")
    norm_eps = fields.number("rms_norm_eps", 1e-6)
    # Moonshot's code fixes that of the latent norms. So does transformers for GLM, but Z.ai trains with the config's.
    latent_eps = norm_eps if family.startswith("glm") else 1e-6
    if is_hybrid:
        attention, rope = _latent(fields, latent_eps, fields.count("qk_rope_head_dim", 0)), None
    elif family in LATENT_FAMILIES:
        attention, rope = read_latent(fields, latent_eps)
    else:
        attention, rope = read_grouped_query(fields, family)
    routing, has_experts = _routing(fields, family, stored)
    is_recurrent = hybrids.recurrent_layers(fields, family, stored) if is_hybrid else [False] * stored
    indexer, has_indexer = _indexer(fields, family, is_recurrent)
    config = Config(
        family=family,
        vocab=fields.count("vocab_size"),
        hidden=fields.count("hidden_size"),
        max_context=fields.count("max_position_embeddings", 2048),
        norm_eps=norm_eps,
        tied_head=fields.switch("tie_word_embeddings"),
        layers=tuple(map(LayerKind, has_experts, has_indexer, is_recurrent))[:layers],
        unused_layers=range(layers or stored, stored + fields.count("num_nextn_predict_layers", 0)),
        rope=rope,
        attention=attention,
        indexer=indexer,
        mlp_width=fields.count("intermediate_size"),
        routing=routing,
        embedding_scale=fields.number("embedding_multiplier", 1),
        residual_scale=fields.number("residual_multiplier", 1),
        logit_scale=1 / fields.number("logits_scaling", 1),
    )
    if is_hybrid:
        config = (hybrids.read_kimi if family in hybrids.KIMI else hybrids.read_glm)(fields, config)
    if not (family.startswith("glm") and fields.count("num_nextn_predict_layers", 0)):
        return config
    alone = replace(config, layers=(LayerKind(has_experts=True, has_indexer=bool(indexer)),), delta=None, residual=None)
    shares_choice = bool(indexer) and fields.switch("index_share_for_mtp_iteration")
    return replace(config, mtp=Head(alone, f"model.layers.{stored}.", shares_choice))


def read_grouped_query(fields: Fields, family: str) -> tuple[GroupedQuery, Rope]:
    kv_heads = fields.count("num_key_value_heads", fields.count("num_attention_heads"))
    heads = fields.count("num_attention_heads", unit=kv_heads)
    dim = fields.count("head_dim", fields.count("hidden_size") // heads)
    bias, is_glm = fields.switch("attention_bias"), family == "glm4_moe"
    scale = fields.number("attention_multiplier", 1) if family == "granitemoe" else dim**-0.5
    attention = GroupedQuery(heads, kv_heads, dim, scale, bias, bias and not is_glm, fields.switch("use_qk_norm"))
    return attention, parse_rope(fields, dim, interleaved=False, share=0.5 if is_glm else 1)


def read_latent(fields: Fields, norm_eps: float) -> tuple[Latent, Rope]:
    fields.require(partial_rotary_factor=1)
    attention = _latent(fields, norm_eps, fields.count("qk_rope_head_dim"), latent_logit_gain(fields))
    return attention, parse_rope(fields, attention.rotary_dim, interleaved=fields.switch("rope_interleave", True))


def _latent(fields: Fields, norm_eps: float, rotary: int, gain: float = 1) -> Latent:
    """head_dim and num_key_value_heads mean nothing here, and differ between releases of one shape."""
    fields.require(attention_bias=False)
    plain = fields.count("qk_nope_head_dim")
    return Latent(
        heads=fields.count("num_attention_heads"),
        query_rank=fields.count("q_lora_rank", 0),
        rank=fields.count("kv_lora_rank"),
        plain_dim=plain,
        rotary_dim=rotary,
        value_dim=fields.count("v_head_dim"),
        scale=(plain + rotary) ** -0.5 * gain,
        norm_eps=norm_eps,
    )


def _routing(fields: Fields, family: str, layers: int) -> tuple[Routing | None, list[bool]]:
    """Also gives which layers have experts."""
    if family == "llama":
        return None, [False] * layers
    if family == "granitemoe":
        experts, per_token = fields.count("num_local_experts", 8), fields.count("num_experts_per_tok", 2)
        routing, has_experts = Routing(experts, per_token, fields.count("intermediate_size")), [True] * layers
    else:
        fields.require(scoring_func="sigmoid", topk_method="noaux_tc", norm_topk_prob=True, moe_layer_freq=1)
        if fields.raw.get("n_group") != fields.raw.get("topk_group"):  # or every group is kept
            fields.require(n_group=1)
        width = fields.count("moe_intermediate_size")
        routing = Routing(
            experts=fields.count("n_routed_experts"),
            per_token=fields.count("num_experts_per_tok"),
            width=width,
            shared_width=width * fields.count("n_shared_experts", 0),
            sigmoid_scale=fields.number("routed_scaling_factor", 1),
        )
        dense = fields.count("first_k_dense_replace", 0)
        listed = fields.each_layer("mlp_layer_types", layers, "dense", "sparse")
        has_experts = listed or [layer >= dense for layer in range(layers)]
    if routing.per_token > routing.experts:
        name = fields.name("num_experts_per_tok")
        raise ValueError(f"{name} is {routing.per_token}, but there are {routing.experts} experts")
    return routing, has_experts


def _indexer(fields: Fields, family: str, is_recurrent: list[bool]) -> tuple[Indexer | None, list[bool]]:
    """Also gives which layers have one."""
    layers, has_pages = len(is_recurrent), [not each for each in is_recurrent]
    if family == "kimi_k31" or (family in hybrids.KIMI and "dsa_config" in fields.raw):
        return hybrids.kimi_indexer(fields, has_pages), has_pages
    if family not in ("glm_moe_dsa", "glm5_next"):
        return None, [False] * layers
    if family == "glm_moe_dsa":
        fields.require(rope_interleave=True, indexer_rope_interleave=True)
    fields.count("q_lora_rank")  # its queries are made from the latent ones
    period, offset = fields.count("index_topk_freq", 1), fields.count("index_skip_topk_offset", 2)
    has_indexer = (
        fields.each_layer("indexer_types", layers, "shared", "full")
        or fields.each_layer("index_topk_pattern", layers, "S", "F", may_end_early=True)  # as in vLLM
        or [max(layer - offset + 1, 0) % period == 0 for layer in range(layers)]
    )
    if any(has_pages) and not has_indexer[has_pages.index(True)]:
        raise ValueError("indexer_types must begin with 'full': the first layer has no choice to reuse")
    pool = hybrids.glm_pool(fields) if family == "glm5_next" else 1
    heads, dim, top = (
        fields.count("index_n_heads"),
        fields.count("index_head_dim"),
        fields.count("index_topk", unit=pool),
    )
    return Indexer(heads, dim, top, pool), [own and paged for own, paged in zip(has_indexer, has_pages, strict=True)]
