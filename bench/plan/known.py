"""The shapes of the main Kimi and GLM models, so that planning for them needs no download."""

from typing import Any

FP8 = {"quantization_config": {"quant_method": "fp8"}}
INT4 = {
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "config_groups": {"experts": {"weights": {"type": "int", "num_bits": 4}}},
    }
}
MXFP4 = {
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "config_groups": {"experts": {"weights": {"type": "float", "num_bits": 4, "group_size": 32}}},
    }
}
COMMON = {"num_experts_per_tok": 8, "n_shared_experts": 1, "rms_norm_eps": 1e-5}
LATENT = COMMON | {
    "num_attention_heads": 64,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "moe_intermediate_size": 2048,
}
YARN = {"type": "yarn", "factor": 64, "mscale": 1, "mscale_all_dim": 1, "original_max_position_embeddings": 4096}

KIMI = LATENT | {
    "model_type": "kimi_k2",
    "num_hidden_layers": 61,
    "first_k_dense_replace": 1,
    "vocab_size": 163_840,
    "hidden_size": 7168,
    "intermediate_size": 18_432,
    "n_routed_experts": 384,
    "routed_scaling_factor": 2.827,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "max_position_embeddings": 262_144,
    "rope_theta": 50_000,
    "rope_scaling": YARN | {"beta_fast": 32},
}
MOON_VIT = {
    "patch_size": 14,
    "init_pos_emb_height": 64,
    "init_pos_emb_width": 64,
    "vt_hidden_size": 1152,
    "vt_intermediate_size": 4304,
    "vt_num_attention_heads": 16,
    "vt_num_hidden_layers": 27,
}
K3_VIT = MOON_VIT | {"vt_hidden_size": 1024, "vt_intermediate_size": 4096, "vt_num_attention_heads": 12}
K3_VIT |= {"qkv_hidden_size": 1536}
GLM_VIT = {"depth": 24, "hidden_size": 1024, "num_heads": 16, "intermediate_size": 4096}
GLM_VIT |= {"projection_intermediate_size": 10_240}
KIMI_K2 = KIMI | {"rope_scaling": YARN | {"beta_fast": 1}}
KIMI_EAGLE = KIMI_K2 | {  # a draft head: one dense layer of K2's widths
    "architectures": ["Eagle3DeepseekV2ForCausalLM"],
    "num_hidden_layers": 1,
    "draft_vocab_size": KIMI["vocab_size"],
    "eagle_aux_hidden_state_layer_ids": [2, 30, 58],
}
GLM_5 = LATENT | {
    "num_nextn_predict_layers": 1,
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 78,
    "first_k_dense_replace": 3,
    "vocab_size": 154_880,
    "hidden_size": 6144,
    "intermediate_size": 12_288,
    "n_routed_experts": 256,
    "routed_scaling_factor": 2.5,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
    "max_position_embeddings": 202_752,
    "rope_theta": 1e6,
}
GLM_5_2 = GLM_5 | {
    "index_topk_freq": 4,
    "index_skip_topk_offset": 3,
    "index_share_for_mtp_iteration": True,
    "max_position_embeddings": 2**20,
    "rope_theta": 8e6,
}
GLM_4_7 = COMMON | {
    "num_nextn_predict_layers": 1,
    "model_type": "glm4_moe",
    "num_hidden_layers": 92,
    "first_k_dense_replace": 3,
    "vocab_size": 151_552,
    "hidden_size": 5120,
    "intermediate_size": 12_288,
    "moe_intermediate_size": 1536,
    "n_routed_experts": 160,
    "routed_scaling_factor": 2.5,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "attention_bias": True,
    "use_qk_norm": True,
    "max_position_embeddings": 202_752,
    "rope_theta": 1e6,
}
GLM_4_5_AIR = GLM_4_7 | {
    "num_hidden_layers": 46,
    "first_k_dense_replace": 1,
    "hidden_size": 4096,
    "intermediate_size": 10_944,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 128,
    "routed_scaling_factor": 1,
    "use_qk_norm": False,
    "max_position_embeddings": 131_072,
}


def _kda(heads: int, layers: range, paged: list[int], **fields: Any) -> dict[str, Any]:
    lists = {"kda_layers": [layer for layer in layers if layer not in paged], "full_attn_layers": paged}
    shape = {"num_heads": heads, "head_dim": 128, "short_conv_kernel_size": 4}
    return {"num_hidden_layers": len(layers), "linear_attn_config": shape | lists | fields}


KIMI_HYBRID = LATENT | {
    "first_k_dense_replace": 1,
    "vocab_size": 163_840,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "mla_use_nope": True,
    "max_position_embeddings": 2**20,
}
KIMI_LINEAR = KIMI_HYBRID | {
    "model_type": "kimi_linear",
    **_kda(32, range(1, 28), [*range(4, 25, 4), 27]),
    "hidden_size": 2304,
    "num_attention_heads": 32,
    "intermediate_size": 9216,
    "moe_intermediate_size": 1024,
    "n_routed_experts": 256,
    "routed_scaling_factor": 2.446,
}
K3_PAGED = [*range(4, 93, 4), 93]
KIMI_K3 = KIMI_HYBRID | {
    "model_type": "kimi_linear",
    **_kda(96, range(1, 94), K3_PAGED, gate_lower_bound=-5, use_full_rank_gate=True),
    "hidden_size": 7168,
    "num_attention_heads": 96,
    "q_lora_rank": 1536,
    "mla_use_output_gate": True,
    "intermediate_size": 33_792,
    "moe_intermediate_size": 3072,
    "n_routed_experts": 896,
    "num_experts_per_tok": 16,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1,
    "routed_expert_hidden_size": 3584,
    "latent_moe_use_norm": True,
    "attn_res_block_size": 12,
    "hidden_act": "situ",
    "activation_situ_beta": 4,
    "activation_situ_linear_beta": 25,
}
K3_INDEXER = {"index_num_heads": 32, "index_head_dim": 128, "index_topk": 2048, "dsa_layers": K3_PAGED}
GLM_5_3_FLASH = LATENT | {
    **_kda(64, range(45), [*range(3, 45, 4)], gate_lower_bound=-5),
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 3,
    "vocab_size": 154_880,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "n_routed_experts": 288,
    "routed_scaling_factor": 2.5,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 256,
    "qk_rope_head_dim": 0,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
    "index_kpool": 4,
    "index_share_for_mtp_iteration": True,
    "max_position_embeddings": 2**20,
}


def _seeing(family: str, text: dict[str, Any], tower: dict[str, Any]) -> dict[str, Any]:
    return {"model_type": family, "text_config": text, "vision_config": tower}


KIMI_K2_5 = _seeing("kimi_k25", KIMI | INT4, MOON_VIT)
KNOWN: dict[str, dict[str, Any]] = {
    "moonshotai/Kimi-K2-Instruct-0905": KIMI_K2 | FP8,
    "moonshotai/Kimi-K2-Thinking": KIMI_K2 | INT4,
    "moonshotai/Kimi-K2.5": KIMI_K2_5,
    "moonshotai/Kimi-K2.6": KIMI_K2_5,
    "moonshotai/Kimi-K2.7-Code": KIMI_K2_5,
    "moonshotai/Kimi-Linear-48B-A3B-Instruct": KIMI_LINEAR,
    "moonshotai/Kimi-K3": _seeing("kimi_k3", KIMI_K3 | MXFP4, K3_VIT),
    "moonshotai/Kimi-K3.1-Pro": _seeing("kimi_k31", KIMI_K3 | {"dsa_config": K3_INDEXER} | MXFP4, K3_VIT),
    "zai-org/GLM-4.5-Air": GLM_4_5_AIR,
    "zai-org/GLM-4.7": GLM_4_7,
    "zai-org/GLM-5": GLM_5,
    "zai-org/GLM-5-FP8": GLM_5 | FP8,
    "zai-org/GLM-5.1": GLM_5,
    "zai-org/GLM-5.2": GLM_5_2,
    "zai-org/GLM-5.2-FP8": GLM_5_2 | FP8,
    "zai-org/GLM-5.3": GLM_5_2 | FP8,
    "zai-org/GLM-5.3-BF16": GLM_5_2,
    "zai-org/GLM-5.3-Flash": _seeing("glm5_next", GLM_5_3_FLASH | FP8, GLM_VIT),
}
EAGLE_HEAD = "lightseekorg/kimi-k2.6-eagle3-mla"  # taken to have the shapes of K2.5's
KNOWN_HEADS = dict.fromkeys((EAGLE_HEAD, "lightseekorg/kimi-k2.5-eagle3-mla"), KIMI_EAGLE)


def known_name(name: str) -> str | None:
    """The full one, of a name in any case, and with or without the publisher."""
    every = KNOWN | KNOWN_HEADS
    return next((full for full in every if name.lower() in (full.lower(), full.lower().split("/")[1])), None)


def known_config(name: str) -> dict[str, Any] | None:
    return (KNOWN | KNOWN_HEADS).get(known_name(name) or "")
