"""Small random DSpark heads and their targets, on disk as their publishers write them. It needs only NumPy."""

import json

import numpy as np
from safetensors.numpy import save_file

from ascua.tests.support import heads, releases

HIDDEN, VOCABULARY = heads.HIDDEN, heads.VOCABULARY
LAYERS = heads.EAGLE_COMMON | {"num_hidden_layers": 2, "max_position_embeddings": 8192}
MARKOV = {"mask_token_id": 257, "markov_rank": 24, "markov_head_type": "vanilla", "enable_confidence_head": True}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 256, "rope_theta": 50_000.0}
K3 = {
    **LAYERS,
    **MARKOV,
    **{key: value for key, value in releases.LATENT.items() if key.endswith(("_rank", "_head_dim", "value_heads"))},
    "architectures": ["K3DSparkModel"],
    "model_type": "k3_dspark",
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    "draft_vocab_size": VOCABULARY,
    "target_layer_ids": [0, 2, 3],
}
CAUSAL = K3 | {  # as K3.1's preview is
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.0, "attn_factor": 0.7426},
    "dflash_config": {"causal": True},
    "block_size": 7,
    "target_layer_ids": [0, 1],
}
QWEN = LAYERS | {"model_type": "qwen3", "num_key_value_heads": 2, "head_dim": 64, "layer_types": ["full_attention"] * 2}
SPECFORGE = QWEN | {
    "architectures": ["DSparkDraftModel"],
    "block_size": 3,
    "rope_parameters": YARN,
    "dflash_config": MARKOV | {"projector_type": "dspark", "target_layer_ids": [1, 2, 4]},
}
SPECULATORS = MARKOV | {
    "architectures": ["DSparkDraftModel"],
    "speculators_model_type": "dspark",
    "transformer_layer_config": QWEN | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    "aux_hidden_state_layer_ids": [1, 4],
    "block_size": 4,
    "sample_from_anchor": False,
    "draft_vocab_size": 120,
}
FULL_SIZE = K3 | {  # K3's own, as other servers' tests describe it
    **{"hidden_size": 7168, "intermediate_size": 14336, "num_hidden_layers": 5, "num_attention_heads": 64},
    **{"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128},
    **{"vocab_size": 163_840, "draft_vocab_size": 163_840, "mask_token_id": 163_837, "markov_rank": 256},
    "target_layer_ids": [2, 23, 47, 71, 89],
}
CASES = {  # the head's config, its target, and the layers whose inputs it reads
    "k3": (K3, "kimi-k3", [1, 3, 4]),
    "causal": (CAUSAL, "kimi-k2.5", [1, 2]),
    "specforge": (SPECFORGE, "kimi-k3", [2, 3, 5]),
    "speculators": (SPECULATORS, "glm-5.3-flash", [1, 4]),
}


def make_head(name):
    """Its tensors on disk."""
    config, _, taps = CASES[name]
    own, vocabulary = config.get("transformer_layer_config", config), config.get("draft_vocab_size", VOCABULARY)
    attention, width = releases.attention_shapes(own | {"use_qk_norm": True}, False), own["intermediate_size"]
    layer = {f"self_attn.{key}": shape for key, shape in attention.items() if not key.endswith("bias")}
    layer |= {f"mlp.{part}_proj.weight": (width, HIDDEN) for part in ("gate", "up")}
    layer |= {f"{norm}_layernorm.weight": (HIDDEN,) for norm in ("input", "post_attention")}
    layer["mlp.down_proj.weight"] = HIDDEN, width
    shapes = {f"layers.{number}.{key}": layer[key] for number in range(own["num_hidden_layers"]) for key in layer}
    join, *norms = (
        ("context_proj", "context_norm", "final_norm") if "kv_lora_rank" in own else ("fc", "hidden_norm", "norm")
    )
    shapes |= {f"{join}.weight": (HIDDEN, len(taps) * HIDDEN)} | {f"{norm}.weight": (HIDDEN,) for norm in norms}
    rank = MARKOV["markov_rank"]
    shapes |= {"markov_head.markov_w1.weight": (VOCABULARY, rank), "markov_head.markov_w2.weight": (vocabulary, rank)}
    shapes |= {"confidence_head.proj.weight": (1, HIDDEN + rank), "confidence_head.proj.bias": (1,)}
    rng = np.random.RandomState(1)
    if vocabulary == VOCABULARY:
        return heads.random_tensors(shapes | {"embed_tokens.weight": (VOCABULARY, HIDDEN)}, rng)
    return heads.random_tensors(shapes | {"lm_head.weight": (vocabulary, HIDDEN)}, rng) | heads.token_maps(
        vocabulary, rng
    )


def write_case(folder, name, **changes):
    """The target's folder, and the head's."""
    (config, target, _), head = CASES[name], folder / "head"
    head.mkdir(parents=True)
    (head / "config.json").write_text(json.dumps(config | changes))
    save_file(make_head(name), head / "model.safetensors")
    return releases.write_release(folder / "target", target), head
