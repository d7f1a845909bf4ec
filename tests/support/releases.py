"""Small random models of each Kimi and GLM family, on disk as their publishers write them. It needs only NumPy."""

import json
import re

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from ascua.tests.support import hybrids, packing, tiny

COMMON = {
    "vocab_size": 259,
    "hidden_size": 160,  # so that FP8 blocks are ragged
    "intermediate_size": 160,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "rms_norm_eps": 1e-2,  # far from that of Kimi's latent norms
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "eos_token_id": tiny.END,
}
LATENT = COMMON | {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 64,
    "v_head_dim": 64,
}
YARN = {"type": "yarn", "factor": 32.0, "mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 256}
KIMI = LATENT | {"model_type": "kimi_k2", "rope_theta": 50_000.0, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
ODD_WIDTHS = {"kv_lora_rank": 40, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 10, "hidden_size": 72}
GLM_4 = COMMON | {
    "model_type": "glm4_moe",
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "attention_bias": True,
    "partial_rotary_factor": 0.5,
    "rope_theta": 1e6,
    "num_nextn_predict_layers": 1,
}
GLM_5 = LATENT | {
    "model_type": "glm_moe_dsa",
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "num_nextn_predict_layers": 1,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 64,
}


def compressed(kind, bits):
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {"any": {"weights": {"type": kind, "num_bits": bits}}},
    }


FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
EXPERTS, MLPS, MATRICES = r"\.experts\.", r"mlp\..*_proj", r"(?<!weights)_proj|indexer\.w[qk]"
FLASH_MATRICES = rf"{MLPS}|(q_a|q_b|kv_a)_proj|[135]\.self_attn\.o_proj"  # not KDA's, kv_b_proj or the indexer's
MXFP4 = {
    "quant_method": "compressed-tensors",
    "format": "mxfp4-pack-quantized",
    "config_groups": {"group_0": {"weights": {"type": "float", "num_bits": 4, "group_size": 32, "symmetric": True}}},
}
RELEASES = {  # config, quantization_config, what is quantised, and how
    "kimi-k2": (KIMI | {"rope_scaling": YARN | {"beta_fast": 1.0, "beta_slow": 1.0}}, FP8, MATRICES, packing.block_fp8),
    "kimi-k2.5": (KIMI | {"rope_scaling": YARN | {"beta_fast": 32.0}}, compressed("int", 4), EXPERTS, packing.int4),
    "moonlight": (
        KIMI | ODD_WIDTHS | {"model_type": "deepseek_v3", "q_lora_rank": None, "n_shared_experts": 2},
        None,
        None,
        None,
    ),
    "glm-4.5-air": (GLM_4 | {"use_qk_norm": False}, compressed("float", 4), EXPERTS, packing.compressed_nvfp4),
    "glm-4.7": (GLM_4 | {"use_qk_norm": True}, compressed("float", 8), MATRICES, packing.channel_fp8),
    "glm-4.7-flash": (
        LATENT | {"model_type": "glm4_moe_lite", "rope_theta": 1e6, "num_nextn_predict_layers": 1},
        None,
        None,
        None,
    ),
    "glm-5": (GLM_5, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, MLPS, packing.nvfp4),
    "glm-5.2": (
        GLM_5 | {"num_hidden_layers": 8, "head_dim": 192, "indexer_types": (["full", "shared", "shared"] * 3)[:8]},
        FP8,
        MATRICES,
        packing.block_fp8,
    ),
    "kimi-linear": (LATENT | hybrids.KIMI_LINEAR, None, None, None),
    "glm-5.3-flash": (LATENT | hybrids.FLASH, FP8, FLASH_MATRICES, packing.block_fp8),
    "kimi-k3": (LATENT | hybrids.KIMI_K3, MXFP4, EXPERTS, packing.mxfp4),
    "kimi-k3.1": (LATENT | hybrids.KIMI_K31, MXFP4, EXPERTS, packing.mxfp4),
}


def attention_shapes(config, has_indexer):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    if "kv_lora_rank" not in config:
        dim, shapes = config["head_dim"], {}
        for name, count in [("q", heads), ("k", config["num_key_value_heads"]), ("v", config["num_key_value_heads"])]:
            shapes |= {f"{name}_proj.weight": (count * dim, hidden), f"{name}_proj.bias": (count * dim,)}
        norms = {"q_norm.weight": (dim,), "k_norm.weight": (dim,)} if config["use_qk_norm"] else {}
        return shapes | norms | {"o_proj.weight": (hidden, heads * dim)}
    rank, low = config["kv_lora_rank"], config["q_lora_rank"]
    plain, rotary, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    shapes = {
        "kv_a_proj_with_mqa.weight": (rank + rotary, hidden),
        "kv_a_layernorm.weight": (rank,),
        "kv_b_proj.weight": (heads * (plain + value), rank),
        "o_proj.weight": (hidden, heads * value),
        "q_b_proj.weight" if low else "q_proj.weight": (heads * (plain + rotary), low or hidden),
    }
    if low:
        shapes |= {"q_a_proj.weight": (low, hidden), "q_a_layernorm.weight": (low,)}
    if has_indexer:
        own = config.get("dsa_config", config)
        count, dim = own.get("index_n_heads") or own["index_num_heads"], own["index_head_dim"]
        shapes |= {"indexer.wq_b.weight": (count * dim, low), "indexer.wk.weight": (dim, hidden)}
        shapes |= {"indexer.k_norm.weight": (dim,), "indexer.k_norm.bias": (dim,)}
        shapes |= {"indexer.weights_proj.weight": (count, hidden)}
    return shapes | hybrids.added_to_attention(config)


def layer_shapes(config, layer):
    hidden, width, experts = config["hidden_size"], config["moe_intermediate_size"], config["n_routed_experts"]
    has_indexer = "index_topk" in config and config.get("indexer_types", ["full"] * 9)[layer] == "full"
    shapes = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    attention = attention_shapes(config, has_indexer or "dsa_config" in config)
    attention = hybrids.delta_shapes(config) if hybrids.is_recurrent(config, layer) else attention
    shapes |= {f"self_attn.{name}": shape for name, shape in attention.items()} | hybrids.added_to_layer(config, layer)
    widths = {"mlp": config["intermediate_size"]}
    if layer >= config["first_k_dense_replace"]:
        widths = {f"mlp.experts.{expert}": width for expert in range(experts)}
        widths["mlp.shared_experts"] = width * config["n_shared_experts"]
        shapes |= {"mlp.gate.weight": (experts, hidden), "mlp.gate.e_score_correction_bias": (experts,)}
    for name, size in ((name, size) for name, size in widths.items() if size):
        inputs = config.get("routed_expert_hidden_size", hidden) if ".experts." in name else hidden
        shapes |= {f"{name}.{part}_proj.weight": (size, inputs) for part in ("gate", "up")}
        shapes[f"{name}.down_proj.weight"] = (inputs, size)
    return {f"model.layers.{layer}.{name}": shape for name, shape in shapes.items()}


def make_release(name, **changes):
    """The tensors on disk, and the float32 weights that they stand for."""
    config, _, quantised, pack = RELEASES[name]
    config = config | changes
    shapes = dict.fromkeys(
        ["model.embed_tokens.weight", "lm_head.weight"], (config["vocab_size"], config["hidden_size"])
    )
    shapes["model.norm.weight"] = (config["hidden_size"],)
    shapes |= hybrids.bank_shapes(config, "model.output_attn")
    for layer in range(config["num_hidden_layers"]):
        shapes |= layer_shapes(config, layer)

    rng, on_disk, weights = np.random.RandomState(0), {}, {}
    for key, shape in shapes.items():
        tensor = hybrids.harshen(key, tiny.random_tensor(rng, key, shape).astype(np.float32))
        if pack and len(shape) == 2 and re.search(quantised, key):
            packed, weights[key] = pack(tensor)
            on_disk |= {key.removesuffix("weight") + suffix: array for suffix, array in packed.items()}
        else:
            on_disk[key] = _as_published(name, key, tensor)
            weights[key] = on_disk[key].astype(np.float32)
    return on_disk, weights


def _as_published(name, key, tensor):
    if "correction_bias" in key and name != "kimi-linear":
        return tensor / 3 + 64  # like the real ones, these would all be equal in bfloat16
    is_exact = re.search(hybrids.IN_FLOAT32, key) or (name.startswith("kimi-k3") and re.search("conv1d|o_norm", key))
    return tensor if is_exact else tensor.astype(ml_dtypes.bfloat16)


def write_release(folder, name, more_tensors=(), **changes):
    config, quantisation, *_ = RELEASES[name]
    tensors, junk = make_release(name, **changes)[0], np.ones(7, ml_dtypes.bfloat16)
    config = config | changes | {"quantization_config": quantisation}
    if config.get("num_nextn_predict_layers"):
        tensors[f"model.layers.{config['num_hidden_layers']}.enorm.weight"] = junk
    tensors.update(more_tensors)
    if name == "kimi-k2":
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = junk
    if name == "kimi-k2.5":
        config = {"model_type": "kimi_k25", "text_config": config}
        tensors = {f"language_model.{key}": tensor for key, tensor in tensors.items()}
        tensors |= {"vision_tower.patch_embed.proj.weight": junk, "mm_projector.pre_norm.bias": junk}
    if name in hybrids.NAMES:
        config = hybrids.published_config(name, config)
        tensors = {hybrids.published_name(name, key): tensor for key, tensor in tensors.items()}
    if name in hybrids.WRAPPERS:
        tensors["model.visual.merger.proj.weight" if name.startswith("glm") else "mm_projector.proj.0.weight"] = junk

    folder.mkdir(parents=True, exist_ok=True)
    # Dealt in turn, so that a matrix and its scales lie in different files.
    weight_map = {key: f"model-{index % 3 + 1}-of-3.safetensors" for index, key in enumerate(tensors)}
    for shard in set(weight_map.values()):
        save_file({key: tensors[key] for key in tensors if weight_map[key] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))
    tiny.write_tokenizer(folder)
    return folder
