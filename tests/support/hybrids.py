"""What releases.py needs for the families with recurrent layers: their configs, tensors and names. Only NumPy."""

import re

import numpy as np

KDA = {"num_heads": 4, "head_dim": 32, "short_conv_kernel_size": 4}
KIMI_LINEAR = {
    "model_type": "kimi_linear",
    "num_hidden_layers": 5,
    "linear_attn_config": KDA | {"kda_layers": [1, 3, 5], "full_attn_layers": [2, 4]},
    "q_lora_rank": None,
    "mla_use_nope": True,
    "moe_router_activation_func": "sigmoid",
    "pad_token_id": None,
}
KIMI_K3 = KIMI_LINEAR | {
    "linear_attn_config": KIMI_LINEAR["linear_attn_config"] | {"gate_lower_bound": -5.0, "use_full_rank_gate": True},
    "q_lora_rank": 64,
    "mla_use_output_gate": True,
    "hidden_act": "situ",
    "activation_situ_beta": 1.5,  # both small enough to matter
    "activation_situ_linear_beta": 2.5,
    "attn_res_block_size": 2,
    "routed_expert_hidden_size": 96,
    "latent_moe_use_norm": True,
    "n_shared_experts": 2,
}
DSA = {"index_num_heads": 32, "index_head_dim": 128, "index_topk": 64, "index_rope_dim": 0, "dsa_layers": [2, 4]}
KIMI_K31 = KIMI_K3 | {"dsa_config": DSA | {"index_k_norm_type": "layernorm"}}
FLASH = {
    "model_type": "glm5_next_text",
    "num_hidden_layers": 5,
    "linear_attn_config": KDA | {"kda_layers": [0, 2, 4], "full_attn_layers": [1, 3], "gate_lower_bound": -5.0},
    "layer_types": (["linear_attention", "deepseek_sparse_attention"] * 3)[:5],
    "mlp_layer_types": ["dense", *["sparse"] * 4],
    "qk_rope_head_dim": 0,
    "swiglu_limit": 1.5,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 64,
    "index_kpool": 4,
    "num_nextn_predict_layers": 1,
    "pad_token_id": None,
}
WRAPPERS = {"glm-5.3-flash": "glm5_next", "kimi-k3": "kimi_k3", "kimi-k3.1": "kimi_k31"}
NAMES = ("kimi-linear", *WRAPPERS)
KIMI_FIELDS = {
    "n_routed_experts": "num_experts",
    "num_experts_per_tok": "num_experts_per_token",
    "n_shared_experts": "num_shared_experts",
    "n_group": "num_expert_group",
    "norm_topk_prob": "moe_renormalize",
}
IN_FLOAT32 = r"A_log|dt_bias|hc_\w+_(base|scale)"

# Other sizes than any real model's, as changes to a release.
ODD_KDA = {"num_heads": 3, "head_dim": 20, "short_conv_kernel_size": 3}
ODD_WIDTHS = {"hidden_size": 72, "q_lora_rank": 24, "kv_lora_rank": 40, "qk_nope_head_dim": 12, "v_head_dim": 10}
ODD = {
    "glm-5.3-flash": ODD_WIDTHS
    | {"hc_mult": 3, "hc_sinkhorn_iters": 2, "hc_eps": 0.01, "index_kpool": 8, "index_topk": 24, "index_head_dim": 24}
    | {"linear_attn_config": FLASH["linear_attn_config"] | ODD_KDA | {"gate_lower_bound": -2.0}},
    "kimi-k3.1": ODD_WIDTHS
    | {"attn_res_block_size": 3, "latent_moe_use_norm": False, "qk_rope_head_dim": 8, "n_shared_experts": 0}
    | {"dsa_config": KIMI_K31["dsa_config"] | {"index_head_dim": 24, "index_topk": 20, "dsa_layers": [1, 2, 5]}}
    | {"linear_attn_config": ODD_KDA | {"kda_layers": [3, 4], "full_attn_layers": [1, 2, 5]}},
}


def is_recurrent(config, layer):
    first = config["model_type"] == "kimi_linear"
    return layer + first in config.get("linear_attn_config", {}).get("kda_layers", ())


def delta_shapes(config):
    own, hidden = config["linear_attn_config"], config["hidden_size"]
    heads, dim = own["num_heads"], own["head_dim"]
    shapes = {f"{part}_proj.weight": (heads * dim, hidden) for part in "qkv"}
    shapes |= {f"{part}_conv1d.weight": (heads * dim, 1, own["short_conv_kernel_size"]) for part in "qkv"}
    for part in "f" if own.get("use_full_rank_gate") else "fg":
        shapes |= {f"{part}_a_proj.weight": (dim, hidden), f"{part}_b_proj.weight": (heads * dim, dim)}
    if own.get("use_full_rank_gate"):
        shapes["g_proj.weight"] = (heads * dim, hidden)
    is_k3, is_kimi = "attn_res_block_size" in config, config["model_type"] == "kimi_linear"
    shapes |= {"A_log": (128,) if is_k3 else (1, 1, heads, 1) if is_kimi else (heads,), "dt_bias": (heads * dim,)}
    return shapes | {"b_proj.weight": (heads, hidden), "o_norm.weight": (dim,), "o_proj.weight": (hidden, heads * dim)}


def added_to_attention(config):
    hidden, shapes = config["hidden_size"], {}
    if config.get("mla_use_output_gate"):
        shapes["g_proj.weight"] = (config["num_attention_heads"] * config["v_head_dim"], hidden)
    if pool := config.get("index_kpool"):
        shapes["indexer.index_kpool_compress_ape"] = (pool, config["index_head_dim"])
        shapes["indexer.index_kpool_compress_gate"] = (config["index_head_dim"], hidden)
    return shapes


def added_to_layer(config, layer):
    hidden, shapes = config["hidden_size"], {}
    if (streams := config.get("hc_mult")) and layer < len(config["layer_types"]):  # the MTP layer has one stream
        width = (2 + streams) * streams
        for site in ("hc_attn", "hc_ffn"):
            shapes |= {f"{site}_fn": (width, streams * hidden), f"{site}_base": (width,), f"{site}_scale": (3,)}
    if (latent := config.get("routed_expert_hidden_size")) and layer >= config["first_k_dense_replace"]:
        shapes["mlp.routed_expert_down_proj.weight"] = (latent, hidden)
        shapes["mlp.routed_expert_up_proj.weight"] = (hidden, latent)
        shapes |= {"mlp.routed_expert_norm.weight": (latent,)} if config["latent_moe_use_norm"] else {}
    return shapes | bank_shapes(config, "self_attention", "mlp")


def bank_shapes(config, *sites):
    parts = {"norm": (config["hidden_size"],), "proj": (1, config["hidden_size"])}
    sites = sites if "attn_res_block_size" in config else ()
    return {f"{site}_res_{part}.weight": shape for site in sites for part, shape in parts.items()}


def harshen(key, tensor):
    """Real heads range from forgetting nothing to a log-decay of thousands in one token."""
    if key.endswith("A_log"):
        return np.resize(np.float32([6.5, -7, 0, -2]), tensor.shape) + tensor
    return tensor * (8 if key.endswith("dt_bias") else 4 if re.search("hc_.*_(base|scale)|_ape", key) else 1)


def published_config(name, config):
    if name == "kimi-linear":
        config = {key.replace("max_position_embeddings", "model_max_length"): value for key, value in config.items()}
    if name.startswith("kimi"):
        config = {KIMI_FIELDS.get(key, key): value for key, value in config.items()}
    if name == "kimi-linear":
        return config
    outside = {"quantization_config": config.pop("quantization_config", None)} if name.startswith("glm") else {}
    return {"model_type": WRAPPERS[name], "text_config": config} | outside


def published_name(name, key):
    if name.startswith("glm"):
        return re.sub(r"^model\.", "model.language_model.", key)
    key = re.sub(r"mlp\.(?=gate\.|experts|shared|routed)", "block_sparse_moe.", key)
    for number, part in enumerate(("gate", "down", "up"), 1):
        key = re.sub(rf"(?<=\d)\.{part}_proj", f".w{number}", key)
    return key if name == "kimi-linear" else f"language_model.{key}"
